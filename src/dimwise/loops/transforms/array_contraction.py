"""Privatising and contracting a temporary: `shrink("t")`.

Before::

    t = empty((n,), f32)
    for i in range(n):
        t[i] = exp(x[i])
        y[i] = t[i] * t[i]

After::

    for i in range(n):
        t = exp(x[i])
        y[i] = t * t

It moves into each loop in which no iteration reads what another wrote, and is cut to the window
that is used there.
"""

from bisect import bisect_left
from typing import Final

from dimwise.expr.extrema import extremum
from dimwise.expr.logic import all_of, at_least, less
from dimwise.expr.node import MAX, ONE, ZERO, Expr
from dimwise.expr.polynomial import shift, subtract
from dimwise.expr.substitution import substitute
from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import Access, accesses, estimate, within
from dimwise.loops.analysis.dependences import Conflict, carried, conflict, pairs_of, primed
from dimwise.loops.analysis.inverse import is_covered
from dimwise.loops.analysis.scopes import Frames, blocks_of, holds, holds_within, inside, with_block
from dimwise.loops.errors import TransformError
from dimwise.loops.ir import values
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, Loop, Statement, reads_of
from dimwise.loops.ir.walk import Rewriter, binders, mentions_any
from dimwise.shapes.domain import defined

# The stores before a load that may be tried together, to show that they write what it reads.
_MAX_COVERING: Final = 64


def shrink(ctx: Context, outer: Frames, block: Block, buffer: Buffer) -> Block:
    """For a block that allocates the buffer, in a context with the facts of `outer`."""
    if buffer.scalar and sum(s.touches(buffer) for s in block) > 1:
        raise TransformError(f"cannot shrink {buffer.name}: it is one value, shared by statements")
    # A smaller buffer could hide an overrun that the bounds check would have reported.
    for access in accesses(block, {buffer}) if buffer.shape else ():
        if not holds_within(ctx, access.frames, within(access.indices, buffer.shape)):
            raise TransformError(
                f"cannot shrink {buffer.name}: could not prove that {access} is in range"
            )
    rest = tuple(s for s in block if not (isinstance(s, Alloc) and s.buffer is buffer))
    return _sink(ctx, outer, rest, buffer, freed=False)


def _sink(ctx: Context, outer: Frames, block: Block, buffer: Buffer, *, freed: bool) -> Block:
    """`freed` is whether the move so far has parted iterations that shared the buffer."""
    users = [position for position, statement in enumerate(block) if statement.touches(buffer)]
    if not users:
        return block
    first, obstacle = users[0], None
    statement = block[first]
    holders = [b for b in blocks_of(statement) if any(inner.touches(buffer) for inner in b[2])]
    if len(users) == 1 and len(holders) == 1 and buffer not in reads_of(statement.operand):
        if isinstance(statement, Loop):
            obstacle = _sharing(ctx, statement, buffer)
            if obstacle is None and not freed:
                freed = carried(ctx, statement, {buffer}) is not None
        if obstacle is None:
            field, frame, inner = holders[0]
            with inside(ctx, frame):
                inner = _sink(ctx, (*outer, frame), inner, buffer, freed=freed)
            return (*block[:first], with_block(statement, field, inner), *block[first + 1 :])
    cut = _Cut(ctx, block, buffer)
    if not cut.is_smaller and not freed:
        if obstacle is not None:
            raise obstacle.error(ctx, f"shrink {buffer.name}", outer)
        raise TransformError(
            f"cannot shrink {buffer.name}: could not prove that less of it is enough"
        )
    return (*block[:first], Alloc(cut.new), *cut.block(block[first:]))


def _sharing(ctx: Context, loop: Loop, buffer: Buffer) -> Conflict | None:
    """Evidence that one iteration may read what another wrote."""
    found = accesses((loop,), {buffer})
    apart = [(loop.var, loop.var)]
    flows = pairs_of([a for a in found if a.writes], [b for b in found if not b.writes], apart)
    order = less(loop.var, primed(loop.var))
    clash = conflict(ctx, flows, order, apart, concurrent=True)
    if clash is None:
        return None
    # That is harmless if each iteration writes the element afresh before it reads it.
    found = accesses(loop.body, {buffer})
    stores = [store for store in found if store.writes]
    tops = [store.top for store in stores]
    for load in found:
        if not load.writes:
            earlier = stores[: bisect_left(tops, load.top)][-_MAX_COVERING:]
            with inside(ctx, loop):
                if not is_covered(ctx, load, earlier):
                    return clash
    return None


class _Cut(Rewriter):
    """Finds, for each dimension, a window that holds every access in the block."""

    def __init__(self, ctx: Context, block: Block, buffer: Buffer) -> None:
        self.ctx = ctx
        self.old = buffer
        self.varying = binders(block)
        self.found = accesses(block, {buffer})
        self.windows = [self._window(dim) for dim in range(len(buffer.shape))]
        shape = tuple(extent for _, extent in self.windows if extent is not ONE)
        self.is_smaller = len(shape) < len(buffer.shape) or not values.same_indices(
            shape, buffer.shape
        )
        self.new = Buffer(buffer.name, buffer.dtype, shape, scalar=not shape)

    def _window(self, dim: int) -> tuple[Expr, Expr]:
        whole = ZERO, self.old.shape[dim]
        indices = [access.indices[dim] for access in self.found]
        if all(index is indices[0] for index in indices):
            if not mentions_any(indices[0], self.varying):
                return indices[0], ONE
        ends = [end for access in self.found for end in _corners(access, access.indices[dim])]
        if any(mentions_any(end, self.varying) for end in ends):
            return whole
        low = min(ends, key=lambda end: estimate(subtract(end, ends[0])))
        high = max(ends, key=lambda end: estimate(subtract(end, ends[0])))
        extent = self.ctx.simplify(shift(subtract(high, low), 1))
        if not holds(self.ctx, all_of([defined(low), defined(extent)])):
            return whole
        if holds(self.ctx, less(whole[1], shift(extent, 1))):
            return whole
        for access, index in zip(self.found, indices):
            if not holds_within(
                self.ctx, access.frames, within((subtract(index, low),), (extent,))
            ):
                return whole
        is_natural = holds(self.ctx, at_least(extent, 0))
        return low, extent if is_natural else extremum(MAX, [extent, ZERO])

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        if buffer is not self.old:
            return buffer, indices
        pairs = zip(indices, self.windows)
        return self.new, tuple(subtract(i, low) for i, (low, extent) in pairs if extent is not ONE)

    def statement(self, statement: Statement) -> Block:
        return super().statement(statement) if statement.touches(self.old) else (statement,)


def _corners(access: Access, index: Expr) -> list[Expr]:
    """The index at the iterations where it is likely to be least and greatest."""
    corners = []
    for direction in (-1, 1):
        corner = index
        for loop in reversed(access.loops):
            slope = estimate(corner, {loop.var: 2}) - estimate(corner, {loop.var: 1})
            end = shift(loop.stop, -1) if slope * direction > 0 else loop.start
            corner = substitute(corner, {loop.var: end})
        corners.append(corner)
    return corners
