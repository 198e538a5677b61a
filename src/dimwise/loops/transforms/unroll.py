"""Unrolling: `unroll("i")`.

Before::

    for i in range(2):
        x[i] = i

After::

    x[0] = 0
    x[1] = 1

Legal if the extent is a constant.
"""

from dimwise.expr.polynomial import shift
from dimwise.index.context import Context
from dimwise.loops.errors import TransformError
from dimwise.loops.ir.nodes import Block, Loop
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
    statements,
)
from dimwise.loops.limits import MAX_COPIES


def unroll(ctx: Context, loop: Loop, names: Names) -> Block:
    least, most = ctx.bounds(loop.extent)
    if most is None or (least != most and most > 0):
        raise TransformError(
            f"cannot unroll the loop over {loop.var}: its extent {loop.extent} is not a constant; "
            "split it first"
        )
    if most * max(1, sum(1 for _ in statements(loop.body))) > MAX_COPIES:
        raise TransformError(
            f"cannot unroll the loop over {loop.var} into more than {MAX_COPIES} statements"
        )
    copies = (
        Substitution({loop.var: shift(loop.start, k)}, names, copy=k > 0) for k in range(most)
    )
    return tuple(statement for copy in copies for statement in copy.block(loop.body))
