"""Runs the reductions of several rows side by side. Each still adds in its written order."""

from itertools import groupby
from typing import Final

from dimwise.expr.node import CONST, ZERO, Expr, constant
from dimwise.expr.polynomial import add
from dimwise.loops.backend.tuning.shapes import is_fixed, remainder, strides_of, whole_groups
from dimwise.loops.backend.tuning.staging import ROWS, can_stage, read_across, staged
from dimwise.loops.ir.dtypes import FLOATS
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, Loop, Statement
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
    has_loop,
    mentions_any,
    statements,
    with_blocks,
)

_LANES: Final = 8
_CONTIGUOUS_LANES: Final = 32


def _is_chain(statement: Statement, var: Expr) -> bool:
    """Whether this is a serial float loop, which waits on its own result in each iteration."""
    return (
        isinstance(statement, Loop)
        and is_fixed(statement, var)
        and not statement.marked
        and not any(
            isinstance(inner, Loop) and inner.marked for inner in statements(statement.body)
        )
        and any(buffer.dtype in FLOATS for buffer in statement.reads & statement.writes)
    )


def interleaved(loop: Loop, names: Names) -> Block | None:
    """Runs the reductions of several iterations side by side, in the lanes of a vector."""
    chains = [s for s in loop.body if isinstance(s, Loop) and _is_chain(s, loop.var)]
    shapes = [e for s in statements(loop.body) if isinstance(s, Alloc) for e in s.buffer.shape]
    if not chains or any(mentions_any(extent, {loop.var}) for extent in shapes):
        return None
    contiguous = all(stride <= 1 for chain in chains for (stride,) in strides_of(chain, loop.var))
    width = _CONTIGUOUS_LANES if contiguous else _LANES
    if loop.extent.op == CONST and loop.extent.const < width:
        return None
    group = names.symbol(f"{loop.var.name}_group")
    body = _Lanes(loop.var, group, width, names).jam(loop.body)
    main = whole_groups(loop, group, width, body)
    return main, remainder(loop, width)


class _Lanes(Substitution):
    """Gives each lane its own copy of the temporaries that outlive one loop over the lanes."""

    def __init__(self, var: Expr, group: Expr, width: int, names: Names) -> None:
        self.var = var
        self.lane = names.symbol("lane")
        self.width = constant(width)
        self.widened: dict[Buffer, Buffer] = {}
        super().__init__({var: add(group, self.lane)}, names)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        if buffer in self.widened:
            return self.widened[buffer], (self.lane, *self.indices(indices))
        return super().element(buffer, indices)

    def jam(self, block: Block) -> Block:
        if not any(_is_chain(statement, self.var) for statement in block):
            return (self._each_lane(block),)
        result: list[Statement] = []
        for old in [statement.buffer for statement in block if isinstance(statement, Alloc)]:
            self.widened[old] = Buffer(old.name, old.dtype, (self.width, *old.shape))
            result.append(Alloc(self.widened[old]))
        work = [statement for statement in block if not isinstance(statement, Alloc)]
        for chained, group in groupby(work, lambda statement: _is_chain(statement, self.var)):
            if chained:
                result += [s for loop in group for s in self._staged(with_blocks(loop, self.jam))]
            else:
                result.append(self._each_lane(tuple(group)))
        return tuple(result)

    def _staged(self, chain: Statement) -> Block:
        """Reads a tile at a time, where the lanes would gather one element from each row."""
        assert isinstance(chain, Loop)
        lanes = chain.body[0]
        if len(chain.body) > 1 or not isinstance(lanes, Loop) or lanes.var is not self.lane:
            return (chain,)
        loads = read_across(lanes, chain.var)
        if not can_stage(lanes, loads) or (chain.extent.op == CONST and chain.extent.const < ROWS):
            return (chain,)
        first = self.names.symbol(f"{chain.var.name}_group")
        tile = staged(lanes, chain.var, first, loads, self.names)
        return whole_groups(chain, first, ROWS, tile), remainder(chain, ROWS)

    def _each_lane(self, block: Block) -> Loop:
        return Loop(self.lane, ZERO, self.width, self.block(block), vector=not has_loop(block))
