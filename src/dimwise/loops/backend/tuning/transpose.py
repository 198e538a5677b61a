"""Transposing nests in square tiles, so that they use a cache line before losing it."""

from dataclasses import replace
from typing import Final

from dimwise.expr.extrema import extremum
from dimwise.expr.node import CONST, MIN, ZERO, Expr, constant
from dimwise.expr.polynomial import add, shift
from dimwise.expr.substitution import substitute
from dimwise.loops.analysis.accesses import Access, accesses
from dimwise.loops.backend.tuning.shapes import is_fixed, remainder, whole_groups
from dimwise.loops.backend.tuning.staging import ROWS, can_stage, read_across, staged
from dimwise.loops.ir.nodes import (
    Block,
    Loop,
    Prefetch,
)
from dimwise.loops.ir.walk import (
    Names,
    has_loop,
)

_TILE: Final = 32


def tiled(outer: Loop, names: Names) -> Block | None:
    inner = outer.body[0]
    if len(outer.body) > 1 or not isinstance(inner, Loop) or has_loop(inner.body):
        return None
    if not inner.marked or not is_fixed(inner, outer.var):
        return None
    if not (loads := read_across(inner, outer.var)):
        return None
    is_short = any(loop.extent.op == CONST and loop.extent.const < ROWS for loop in (outer, inner))
    if is_short or not can_stage(inner, loads):
        return _plain_tiles(outer, inner, names)
    rest = _plain_tiles(remainder(outer, ROWS), inner, names)
    return _staged_tiles(outer, inner, loads, names), *rest


def _plain_tiles(outer: Loop, inner: Loop, names: Names) -> Block:
    tiles, body = [], inner.body
    for loop in (inner, outer):
        corner = names.symbol(f"{loop.var.name}_tile")
        stop = extremum(MIN, [shift(corner, _TILE), loop.stop])
        body = (Loop(loop.var, corner, stop, body, vector=loop.vector and loop is inner),)
        tiles.append(Loop(corner, loop.start, loop.stop, (), loop.parallel, step=_TILE))
    for loop in tiles:
        body = (replace(loop, body=body),)
    return body


def _staged_tiles(outer: Loop, inner: Loop, loads: list[Access], names: Names) -> Loop:
    row, column = (names.symbol(f"{loop.var.name}_tile") for loop in (outer, inner))
    line = names.symbol("line")

    def hint(access: Access, outer_index: Expr, inner_index: Expr) -> Prefetch:
        ahead = extremum(MIN, [shift(inner_index, ROWS), shift(inner.stop, -1)])
        place = {outer.var: outer_index, inner.var: ahead}
        return Prefetch(access.buffer, tuple(substitute(index, place) for index in access.indices))

    # The processor does not foresee so many streams at once, so it is told of the next tile.
    stores = [
        a for a in accesses(inner.body, inner.writes) if a.writes and a.indices and not a.frames
    ]
    hints = [hint(load, shift(row, ROWS - 1), add(column, line)) for load in loads]
    hints += [hint(store, add(row, line), shift(column, ROWS - 1)) for store in stores]
    tile = staged(
        replace(inner, start=column, stop=shift(column, ROWS)), outer.var, row, loads, names
    )
    body = Loop(line, ZERO, constant(ROWS), tuple(hints)), *tile
    columns = whole_groups(replace(inner, parallel=False), column, ROWS, body)
    edge = Loop(outer.var, row, shift(row, ROWS), (remainder(inner, ROWS),))
    return whole_groups(outer, row, ROWS, (columns, edge))
