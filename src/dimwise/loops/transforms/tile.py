"""Tiling: `tile(["i", "j"], [8, 8])`.

Before::

    for i in range(n):
        for j in range(m):
            out[j, i] = x[i, j]

After::

    for i_tile in range((n + 7)//8):
        for j_tile in range((m + 7)//8):
            for i in range(8*i_tile, min(n, 8*i_tile + 8)):
                for j in range(8*j_tile, min(m, 8*j_tile + 8)):
                    out[j, i] = x[i, j]

Legal if no two iterations that swap places meet in an element that one of them writes.
"""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.extrema import extremum
from dimwise.expr.logic import all_of, equal, equals, less
from dimwise.expr.node import MIN, ZERO, Expr
from dimwise.expr.polynomial import add, multiply, subtract
from dimwise.expr.substitution import substitute
from dimwise.index.context import Context
from dimwise.loops.analysis.dependences import conflict, pairs_of, primed, shared_accesses
from dimwise.loops.analysis.scopes import Frames, holds
from dimwise.loops.ir.nodes import Loop
from dimwise.loops.ir.walk import (
    Names,
)
from dimwise.loops.transforms.nests import (
    ceil_div,
    check_factor,
    check_hoisting,
    nested,
)


def tile(ctx: Context, outer: Frames, nest: list[Loop], factors: list[Expr], names: Names) -> Loop:
    """The loops over tiles go outside; those within a tile stop at the edge."""
    action = f"tile the loops over {', '.join(loop.var.name for loop in nest)}"
    tiles, within = [], []
    for position, (loop, factor) in enumerate(zip(nest, factors)):
        check_factor(ctx, loop, factor)
        check_hoisting(ctx, loop, nest[:position], action)
        var = names.symbol(f"{loop.var.name}_tile")
        tiles.append(
            Loop(var, ZERO, ctx.simplify(ceil_div(loop.extent, factor)), (), loop.parallel)
        )
        start = add(loop.start, multiply(var, factor))
        stop = add(start, factor)
        if not holds(ctx, equals(mod(loop.extent, factor), 0)):
            stop = extremum(MIN, [stop, loop.stop])
        within.append(Loop(loop.var, start, stop, (), vector=loop.vector))
    # Two iterations swap if they first differ in `a`, and their tiles first differ in a later `b`.
    rounds = [floordiv(subtract(loop.var, loop.start), f) for loop, f in zip(nest, factors)]
    copy = {loop.var: primed(loop.var) for loop in nest}
    found = shared_accesses(nest[0], nest[-1].body)
    for a, first in enumerate(nest):
        for b in range(a + 1, len(nest)):
            swapped = all_of(
                [equal(loop.var, primed(loop.var)) for loop in nest[:a]]
                + [equal(tile, substitute(tile, copy)) for tile in rounds[a:b]]
                + [less(first.var, primed(first.var)), less(primed(nest[b].var), nest[b].var)]
                + [less(substitute(rounds[b], copy), rounds[b])]
            )
            apart = [(first.var, first.var), (nest[b].var, nest[b].var)]
            if clash := conflict(ctx, pairs_of(found, found, apart), swapped, apart):
                raise clash.error(ctx, action, outer)
    return nested(tiles + within, nest[-1].body)
