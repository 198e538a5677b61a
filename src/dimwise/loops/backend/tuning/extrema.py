"""The least or greatest float of a contiguous run, found in the lanes of a vector.

Order decides only which zero or which NaN wins, so for those results the written loop runs too.
"""

from dataclasses import replace
from typing import Final

from dimwise.expr.logic import at_least
from dimwise.expr.node import CONST, ZERO, Expr, constant
from dimwise.expr.polynomial import add, shift
from dimwise.expr.traversal import mentions
from dimwise.loops.backend.tuning.shapes import strides_of, whole_groups
from dimwise.loops.ir import values
from dimwise.loops.ir.dtypes import F32, F64
from dimwise.loops.ir.nodes import (
    Alloc,
    Apply,
    Buffer,
    Const,
    If,
    Index,
    Load,
    Loop,
    Statement,
    Store,
    Value,
    reads_of,
)
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
    has_check,
)

_LANES: Final = 16
# `min` and `max` pass over a NaN on their right in any order; the other two always keep it.
_EXTREMA: Final = ("min", "max", "minimum", "maximum")


def in_lanes(loop: Loop, names: Names) -> Statement | None:
    """For a loop that is all one `top = max(top, ...)`."""
    store = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(store, Store) or not isinstance(value := store.value, Apply):
        return None
    dtype, op = store.buffer.dtype, value.op
    if op not in _EXTREMA or dtype not in (F32, F64) or value.dtype is not dtype:
        return None
    old, operand = value.args
    if not values.same_element(old, store) or store.buffer in reads_of(operand):
        return None
    if any(mentions(index, loop.var) for index in store.indices) or has_check(loop.body):
        return None
    if any(stride > 1 for (stride,) in strides_of(loop, loop.var)):
        return None
    if loop.extent.op == CONST and loop.extent.const < 2 * _LANES:
        return None

    lane, first = names.symbol("lane"), names.symbol(f"{loop.var.name}_group")
    parts = Buffer(names.fresh("parts"), dtype, (constant(_LANES),))
    best = Buffer(names.fresh("best"), dtype, scalar=True)
    part, found = Load(parts, (lane,)), Load(best, ())

    def each_lane(new: Value) -> Loop:
        return Loop(lane, ZERO, constant(_LANES), (Store(parts, (lane,), new),), vector=True)

    def group_at(start: Expr) -> Loop:
        element = Substitution({loop.var: add(start, lane)}, names).value(operand)
        return each_lane(values.apply(op, part, element))

    is_settled = values.apply(">", values.apply("abs", found), Const(0.0))
    body = (
        Alloc(parts),
        Alloc(best),
        each_lane(old),
        whole_groups(replace(loop, parallel=False), first, _LANES, (group_at(first),)),
        group_at(shift(loop.stop, -_LANES)),  # it does no harm to meet an element twice
        Store(best, (), old),
        Loop(lane, ZERO, constant(_LANES), (Store(best, (), values.apply(op, found, part)),)),
        If(is_settled, (Store(store.buffer, store.indices, found),), (loop,)),
    )
    return If(Index(at_least(loop.extent, 2 * _LANES)), body, (loop,))
