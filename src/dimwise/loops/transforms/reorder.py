"""Loop interchange: `reorder("j", "i")`.

Before::

    for i in range(n):
        for j in range(m):
            out[j, i] = x[j, i]

After::

    for j in range(m):
        for i in range(n):
            out[j, i] = x[j, i]

Legal if no two iterations that swap places meet in an element that one of them writes.
"""

from dimwise.expr.logic import all_of, equal, less
from dimwise.index.context import Context
from dimwise.loops.analysis.dependences import conflict, pairs_of, primed, shared_accesses
from dimwise.loops.analysis.scopes import Frames
from dimwise.loops.ir.nodes import Loop
from dimwise.loops.transforms.nests import (
    check_hoisting,
    nested,
)


def reorder(ctx: Context, outer: Frames, nest: list[Loop], order: list[Loop]) -> Loop:
    """Puts the loops of a perfect nest, outermost first, in another order."""
    action = f"reorder the loops as {', '.join(loop.var.name for loop in order)}"
    for position, loop in enumerate(order):
        check_hoisting(
            ctx, loop, [p for p in nest[: nest.index(loop)] if p in order[position:]], action
        )
    found = shared_accesses(nest[0], nest[-1].body)
    # Two iterations swap if the first variable in which they differ is `a` now and `b` afterwards.
    for a in nest:
        for b in nest[nest.index(a) + 1 :]:
            if order.index(b) < order.index(a):
                fixed = nest[: nest.index(a)] + order[: order.index(b)]
                swapped = all_of(
                    [equal(loop.var, primed(loop.var)) for loop in fixed]
                    + [less(a.var, primed(a.var)), less(primed(b.var), b.var)]
                )
                apart = [(a.var, a.var), (b.var, b.var)]
                if clash := conflict(ctx, pairs_of(found, found, apart), swapped, apart):
                    raise clash.error(ctx, action, outer)
    return nested(order, nest[-1].body)
