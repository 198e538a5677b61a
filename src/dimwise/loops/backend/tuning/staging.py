"""One tile of a nest that reads across rows, by way of a copy on the stack.

There the rows have a constant length, so the C compiler transposes them within vectors.
"""

from typing import Final

from dimwise.expr.node import ZERO, Expr, constant
from dimwise.expr.polynomial import add, shift, subtract
from dimwise.loops.analysis.accesses import Access, accesses, stride_estimate
from dimwise.loops.ir import values
from dimwise.loops.ir.nodes import (
    Alloc,
    Block,
    Buffer,
    Load,
    Loop,
    Statement,
    Store,
    Value,
)
from dimwise.loops.ir.walk import (
    Names,
    Rewriter,
    Substitution,
    has_loop,
    statements,
)

ROWS: Final = 16
# The tile has a copy of the body for each row.
_MAX_COST: Final = 40


def read_across(inner: Loop, outer_var: Expr) -> list[Access]:
    """The accesses that are contiguous in the outer loop, and jump in the inner."""
    return [
        access
        for access in accesses(inner.body, inner.reads | inner.writes)
        if stride_estimate(access, outer_var) == 1
        and stride_estimate(access, inner.var) >= 2 * ROWS
    ]


def can_stage(inner: Loop, loads: list[Access]) -> bool:
    """Only what every iteration reads, and none writes, can be read beforehand."""
    work = sum(1 + values.cost(statement.operand) for statement in statements(inner.body))
    if not loads or work > _MAX_COST or has_loop(inner.body):
        return False
    return not any(access.frames or access.buffer in inner.writes for access in loads)


def staged(inner: Loop, outer_var: Expr, row: Expr, loads: list[Access], names: Names) -> Block:
    """`inner`, of constant extent, for each of `ROWS` values of the outer variable from `row` on.

    Each iteration of `inner` sees those in their order.
    """
    width, rows = inner.extent, constant(ROWS)
    lane, step = names.symbol("lane"), names.symbol("step")
    column = add(inner.start, lane)
    result: list[Statement] = []
    staging = _Staging()
    for access in loads:
        if staging.load(load := Load(access.buffer, access.indices)) is load:
            tile = Buffer(names.fresh(f"{load.buffer.name}_tile"), load.dtype, (width, rows))
            place = subtract(inner.var, inner.start), subtract(outer_var, row)
            staging.tiles.append((access, Load(tile, place)))
            source = Substitution({outer_var: add(row, step), inner.var: column}, names).value(load)
            copy = Loop(step, ZERO, rows, (Store(tile, (lane, step), source),), vector=True)
            result += Alloc(tile), Loop(lane, ZERO, width, (copy,))
    body = staging.block(inner.body)
    places = ({outer_var: shift(row, k), inner.var: column} for k in range(ROWS))
    copies = [s for place in places for s in Substitution(place, names, copy=True).block(body)]
    return *result, Loop(lane, ZERO, width, tuple(copies), vector=True)


class _Staging(Rewriter):
    """Reads from the tiles in place of the arrays."""

    def __init__(self) -> None:
        self.tiles: list[tuple[Access, Load]] = []

    def load(self, load: Load) -> Value:
        for access, staged in self.tiles:
            if access.buffer is load.buffer and values.same_indices(access.indices, load.indices):
                return staged
        return load
