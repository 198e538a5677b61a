"""Index-set splitting, so that a condition goes: `split_at("i")`.

Before::

    for i in range(m + n):
        out[i] = x[i] if i < n else y[i - n]

After::

    for i in range(n):
        out[i] = x[i]
    for i in range(n, m + n):
        out[i] = y[i - n]

Legal if the cut is known before the loop: the iterations keep their order.
"""

from collections.abc import Iterator
from dataclasses import replace

from dimwise.expr.division import floordiv
from dimwise.expr.extrema import extremum
from dimwise.expr.factoring import split_by
from dimwise.expr.logic import any_of, is_comparison, less_equal
from dimwise.expr.node import CONST, GE, LE, MAX, MIN, ZERO, Expr, constant
from dimwise.expr.polynomial import affine, shift
from dimwise.expr.traversal import postorder
from dimwise.index.context import Context
from dimwise.loops.analysis.scopes import holds
from dimwise.loops.ir.nodes import Block, Loop
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
    binders,
    mentions_any,
    own_expressions,
    statements,
)
from dimwise.loops.transforms.simplify import Simplifier
from dimwise.shapes.domain import defined


def cuts_of(ctx: Context, loop: Loop, conditions: list[Expr]) -> Iterator[list[Expr]]:
    """For each comparison `c*var + fixed` among them, the values of `var` at which it changes."""
    varying = binders((loop,))
    for test in postorder(conditions):
        if is_comparison(test):
            slope, rest = split_by(test.args[0], loop.var, 1)
            if slope.op != CONST or slope is ZERO or mentions_any(rest, varying):
                continue
            if holds(ctx, defined(rest)):
                bounds = {GE: [test.const], LE: [test.const + 1]}.get(test.op)
                cuts = [_cut(slope.const, rest, b) for b in bounds or [test.const, test.const + 1]]
                yield cuts if slope.const > 0 else cuts[::-1]


def _cut(slope: int, rest: Expr, bound: int) -> Expr:
    """The least `var` from which on `slope*var + rest >= bound` keeps one outcome."""
    if slope > 0:
        return floordiv(affine(rest, -1, bound + slope - 1), constant(slope))
    return shift(floordiv(shift(rest, -bound), constant(-slope)), 1)


def own_cuts(ctx: Context, loop: Loop) -> list[Expr] | None:
    """The cuts of the first comparison in the loop's body that changes within its range."""
    exprs = [e for statement in statements(loop.body) for e in own_expressions(statement) if e.args]
    for cuts in cuts_of(ctx, loop, exprs):
        if not all(
            holds(ctx, any_of([less_equal(c, loop.start), less_equal(loop.stop, c)])) for c in cuts
        ):
            return cuts
    return None


def partition(
    ctx: Context, loop: Loop, cuts: list[Expr], names: Names, *, keep_loops: bool
) -> Block:
    """Loops over the consecutive parts of the range, each simplified. `cuts` must not descend."""
    starts = [loop.start, *[extremum(MAX, [cut, loop.start]) for cut in cuts]]
    stops = [*[extremum(MIN, [cut, loop.stop]) for cut in cuts], loop.stop]
    pieces = [
        replace(
            loop, start=start, stop=stop, body=Substitution({}, names, copy=k > 0).block(loop.body)
        )
        for k, (start, stop) in enumerate(zip(starts, stops))
    ]
    return Simplifier(ctx, names, keep_loops=keep_loops).block(tuple(pieces))
