"""Loop fusion: `fuse("i", "j")`.

Before::

    for i in range(n):
        x[i] = 1
    for j in range(n):
        y[j] = x[j]

After::

    for i in range(n):
        x[i] = 1
        y[i] = x[i]

Legal if the extents are equal and there is no fusion-preventing dependence.
"""

from dimwise.expr.extrema import extremum
from dimwise.expr.logic import equal, negation
from dimwise.expr.node import MAX, TRUE, ZERO, Expr
from dimwise.expr.polynomial import add, subtract
from dimwise.index.context import Context
from dimwise.loops.analysis.dependences import contested, fusion_preventing
from dimwise.loops.analysis.scopes import Frames, holds
from dimwise.loops.errors import TransformError, listing
from dimwise.loops.ir.nodes import Alloc, Block, Loop
from dimwise.loops.ir.walk import Names, Substitution


def same_count(a: Loop, b: Loop) -> Expr:
    if a.extent is b.extent:
        return TRUE
    return equal(extremum(MAX, [a.extent, ZERO]), extremum(MAX, [b.extent, ZERO]))


def fused(a: Loop, b: Loop, names: Names) -> Loop:
    index = add(a.var, subtract(b.start, a.start))
    return Loop(a.var, a.start, a.stop, a.body + Substitution({b.var: index}, names).block(b.body))


def gathered(block: Block, first: int, second: int, loop: Loop) -> Block | None:
    """The block with `loop` for two statements. None if those between keep the two apart."""
    before, between, after = block[:first], block[first + 1 : second], block[second + 1 :]
    if not any(contested(block[second], statement) for statement in between):
        allocs = tuple(s for s in between if isinstance(s, Alloc))
        return (*before, *allocs, loop, *[s for s in between if s not in allocs], *after)
    if not any(contested(block[first], statement) for statement in between):
        return (*before, *between, loop, *after)
    return None


def fuse(
    ctx: Context, outer: Frames, block: Block, a: Loop, b: Loop, names: Names
) -> tuple[Block, Loop]:
    """The new block, and the loop in it that took the place of both."""
    action = f"fuse the loops over {a.var} and {b.var}"
    if not holds(ctx, same_count(a, b)):
        point = ctx.witness(negation(same_count(a, b)))
        raise TransformError(
            f"cannot {action}: could not prove that the extents {a.extent} and {b.extent} are equal"
            + (f"; they differ at {listing(point)}" if point else "")
        )
    if clash := fusion_preventing(ctx, a, b, subtract(b.start, a.start)):
        raise clash.error(ctx, action, outer)
    loop = fused(a, b, names)
    result = gathered(block, block.index(a), block.index(b), loop)
    if result is None:
        raise TransformError(
            f"cannot {action}: could not prove that either can pass the statements between them"
        )
    return result, loop
