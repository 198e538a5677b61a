"""Strip-mining: `split("i", 4)`.

Before::

    for i in range(n):
        x[i] = 1

After::

    for i_outer in range(n//4):
        for i_inner in range(4):
            x[i_inner + 4*i_outer] = 1
    for i_tail in range(4*(n//4), n):
        x[i_tail] = 1

Legal if the factor is positive: the iterations keep their order.
"""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.logic import equals, less
from dimwise.expr.node import ZERO, Expr
from dimwise.expr.polynomial import add, multiply
from dimwise.index.context import Context
from dimwise.loops.analysis.scopes import holds
from dimwise.loops.ir.nodes import Block, If, Index, Loop
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
)
from dimwise.loops.transforms.nests import (
    ceil_div,
    check_factor,
    trip_count,
)


def split(ctx: Context, loop: Loop, factor: Expr, names: Names, *, mask: bool) -> Block:
    """The last, partial round is a loop of its own, or else is masked by a condition."""
    check_factor(ctx, loop, factor)
    name, count = loop.var.name, trip_count(ctx, loop)
    outer, inner = names.symbol(f"{name}_outer"), names.symbol(f"{name}_inner")
    index = add(loop.start, add(multiply(outer, factor), inner))
    body = Substitution({loop.var: index}, names).block(loop.body)
    rounds = floordiv(count, factor)
    tail: Block = ()
    if not holds(ctx, equals(mod(count, factor), 0)):
        if mask:
            rounds, body = ceil_div(count, factor), (If(Index(less(index, loop.stop)), body),)
        else:
            var = names.symbol(f"{name}_tail")
            rest = Substitution({loop.var: var}, names, copy=True).block(loop.body)
            start = ctx.simplify(add(loop.start, multiply(rounds, factor)))
            tail = (Loop(var, start, loop.stop, rest, vector=loop.vector),)
    lanes = Loop(inner, ZERO, factor, body, vector=loop.vector)
    return (Loop(outer, ZERO, ctx.simplify(rounds), (lanes,), parallel=loop.parallel), *tail)
