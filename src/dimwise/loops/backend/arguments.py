"""Infers a kernel's sizes from its arrays, and checks all that the proofs took for granted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dimwise.errors import DivisionByZeroError
from dimwise.expr.evaluate import Point
from dimwise.expr.factoring import split_by
from dimwise.expr.node import SYMBOL, Expr
from dimwise.expr.traversal import mentions, symbols_of
from dimwise.loops.errors import ArgumentError, circumstances, listing
from dimwise.loops.ir.dtypes import NUMPY_NAMES
from dimwise.loops.ir.nodes import Buffer, Program
from dimwise.loops.limits import INT64

type Array = np.ndarray[Any, Any]


class Binder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.arrays = [buffer for buffer in program.buffers if not buffer.scalar]
        self.layouts = [buffer.layout() for buffer in self.arrays]
        self.dtypes = [np.dtype(NUMPY_NAMES[buffer.dtype]) for buffer in self.arrays]
        self.written = [any(buffer in s.writes for s in program.body) for buffer in self.arrays]
        self.symbols = [size.symbol for size in program.sizes]

    def bind(self, arrays: list[Array], given: dict[str, int]) -> dict[str, int]:
        for buffer, dtype, array in zip(self.arrays, self.dtypes, arrays):
            if array.dtype != dtype:
                raise ArgumentError(f"{buffer.name} must have dtype {dtype}, not {array.dtype}")
            if array.ndim != len(buffer.shape):
                raise ArgumentError(
                    f"{buffer.name} must have {len(buffer.shape)} dimension(s), "
                    f"but has the shape {array.shape}"
                )
        known = {symbol: given[symbol.name] for symbol in self.symbols if symbol.name in given}
        try:
            self._infer(arrays, known)
            sizes = {symbol.name: known[symbol] for symbol in self.symbols}
            self._check(arrays, Point(known), sizes)
        except DivisionByZeroError:
            found = listing({symbol.name: n for symbol, n in known.items()})
            raise ArgumentError(f"a shape or an assert divides by zero when {found}") from None
        return sizes

    def _equations(self, arrays: list[Array], *, telling: bool) -> Iterator[tuple[Expr, int]]:
        """A stride is `telling` if there is a second element to step to."""
        for buffer, array in zip(self.arrays, arrays):
            if telling:
                yield from zip(buffer.shape, array.shape)
            for stride, extent, step in zip(buffer.strides or (), array.shape, array.strides):
                if (extent > 1 and array.size > 0) == telling:
                    yield stride, (step if telling else abs(step)) // array.itemsize

    def _infer(self, arrays: list[Array], known: dict[Expr, int]) -> None:
        equations = list(self._equations(arrays, telling=True))
        for e, value in equations:
            if e.op == SYMBOL:
                known.setdefault(e, value)
        if len(known) < len(self.symbols):
            equations += self._equations(arrays, telling=False)
            while any(_solve(e, value, known) for e, value in equations):
                pass
        for symbol in self.symbols:
            if symbol not in known:
                raise ArgumentError(
                    f"the arrays do not determine {symbol}: pass it as {symbol}=..."
                )

    def _check(self, arrays: list[Array], point: Point, sizes: dict[str, int]) -> None:
        for buffer, layout, written, array in zip(self.arrays, self.layouts, self.written, arrays):
            shape = tuple([point.integer(extent) for extent in buffer.shape])
            if shape != array.shape:
                raise ArgumentError(
                    f"{buffer.name} must have the shape {list(buffer.shape)}, which is {shape}"
                    f"{circumstances({}, sizes)}, but has {array.shape}"
                )
            if array.size:
                _check_strides(buffer, [point.integer(stride) for stride in layout], array)
                if written and buffer.strides is not None and _may_overlap_itself(array):
                    raise ArgumentError(
                        f"{buffer.name} is written, but its strides may make two elements one"
                    )
        for size in self.program.sizes:
            value = sizes[size.name]
            if not (-INT64 if size.signed else 0) <= value < INT64:
                kind = "fit in 64 bits" if size.signed or value > 0 else "not be negative"
                raise ArgumentError(f"{size.name} must {kind}, but is {value}")
        for fact in self.program.facts:
            if not point.truth(fact):
                raise ArgumentError(f"assert {fact} fails{circumstances({}, sizes)}")


def _solve(e: Expr, value: int, known: dict[Expr, int]) -> bool:
    """Finds the one unknown of `e == value`, if `e` is linear in it. A wrong guess fails later."""
    unknown = [symbol for symbol in symbols_of(e) if symbol not in known]
    if len(unknown) != 1:
        return False
    slope, rest = split_by(e, unknown[0], 1)
    point = Point(known)
    if mentions(slope, unknown[0]) or mentions(rest, unknown[0]) or point.integer(slope) == 0:
        return False
    known[unknown[0]] = (value - point.integer(rest)) // point.integer(slope)
    return True


def _check_strides(buffer: Buffer, wanted: list[int], array: Array) -> None:
    for extent, stride, step in zip(array.shape, wanted, array.strides):
        # No index ever multiplies the stride of a dimension of size 1, so it may be anything.
        if extent > 1 and step != stride * array.itemsize:
            found = tuple(step // array.itemsize for step in array.strides)
            advice = "; copy it with numpy.ascontiguousarray, or declare its strides"
            raise ArgumentError(
                f"{buffer.name} must have the strides {tuple(wanted)}, in elements, but has {found}"
                + (advice if buffer.strides is None else "")
            )


def _may_overlap_itself(array: Array) -> bool:
    reach = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape)):
        if extent > 1 and step < reach:
            return True
        reach += step * (extent - 1)
    return False
