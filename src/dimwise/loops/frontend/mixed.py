"""Values that are a Python integer in some runs and a NumPy number in others.

Types are static, so `i if c else x[i]` takes the type of `x`. Where Python would hold the plain
integer, its arithmetic does not wrap. This follows which plain integers a value may be, and has
arithmetic that could take one out of the type checked instead of wrapped. A float type rounds, so
there it is an error to keep such a result in a variable, where the rounding would add up.
"""

from itertools import product
from typing import Final

import numpy as np

from dimwise.errors import DimwiseError, ParseError
from dimwise.expr.node import CONST, constant
from dimwise.loops.ir import values
from dimwise.loops.ir.dtypes import (
    F32,
    F64,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    NUMPY_NAMES,
    DType,
    strong,
)
from dimwise.loops.ir.nodes import Index, Value

type Plain = frozenset[int | None]
"""The Python integers that a value may be. None stands for any."""

NEVER: Final[Plain] = frozenset()
_ANY: Final[Plain] = frozenset([None])
_MAX_TRACKED: Final = 4
_MAX_STEP: Final = 16
# Each type holds all integers below this.
_LIMITS: Final = {I32: 1 << 31, I64: 1 << 63, F32: 1 << 24, F64: 1 << 53, FLOAT: 1 << 53}
_CHOICES: Final = ("select", "min", "max")
_MAY_OVERFLOW: Final = ("+", "-", "*", "**", "<<", "neg", "abs")


def either(a: Plain, b: Plain) -> Plain:
    both = a | b
    return _ANY if None in both or len(both) > _MAX_TRACKED else both


def check_exact(value: Value, dtype: DType) -> None:
    """Refuses an integer constant that would change by taking a float type."""
    if dtype in FLOATS and isinstance(value, Index) and value.expr.op == CONST:
        number = value.expr.const
        with np.errstate(over="ignore"):
            rounded = (
                np.dtype(NUMPY_NAMES[strong(dtype)]).type(number) if abs(number) < 1 << 1023 else 0
            )
        if float(rounded) != number:
            raise ParseError(
                f"an integer constant is not exact in {dtype.value}, whose type it takes here: "
                f"round it with {dtype.value}()"
            )


class MixedValues:
    def __init__(self) -> None:
        self._plain: dict[Value, Plain] = {}
        self._rounded: set[Value] = set()

    def plain(self, value: Value) -> Plain:
        if value.dtype is not INT:
            return self._plain.get(value, NEVER)
        is_constant = isinstance(value, Index) and value.expr.op == CONST
        return frozenset([value.expr.const]) if isinstance(value, Index) and is_constant else _ANY

    def note(self, value: Value, plain: Plain) -> Value:
        if plain and value.dtype in (I32, I64, *FLOATS):
            self._plain[value] = either(self.plain(value), plain)
        return value

    def _is_small(self, value: Value) -> bool:
        return all(number is not None and abs(number) <= _MAX_STEP for number in self.plain(value))

    def check_kept(self, name: str, value: Value, dtype: DType) -> None:
        """Refuses to keep in a variable what Python may hold more exactly."""
        check_exact(value, dtype)
        if value in self._rounded:
            raise ParseError(
                f"{name} is {dtype.value}, but may hold integers that Python keeps exact: "
                f"convert the integers with {dtype.value}()"
            )

    def apply(self, op: str, *args: Value) -> Value:
        """As `values.apply`, for one of Python's own operators or functions."""
        result = values.apply(op, *args)
        if op in _CHOICES:
            for arg in args[-2:]:
                check_exact(arg, result.dtype)
            if not self._rounded.isdisjoint(args[-2:]):
                self._rounded.add(result)
            return self.note(result, either(*map(self.plain, args[-2:])))
        if result.dtype not in _LIMITS or op == "/" or not all(map(self.plain, args)):
            return result
        plain, limit = NEVER, _LIMITS[result.dtype]
        for numbers in product(*map(self.plain, args)):
            number = _result(op, numbers)
            fits = number is not None and -limit <= number < limit
            plain = either(plain, frozenset([number]) if fits else _ANY)
        if result.dtype in FLOATS:
            # Counting in small steps would take millions of them to pass the limit.
            counts = op in ("+", "-") and any(self._is_small(arg) for arg in args)
            grows = None in plain and op in _MAY_OVERFLOW and not counts
            if grows or not self._rounded.isdisjoint(args):
                self._rounded.add(result)
        elif None in plain and op in _MAY_OVERFLOW:
            exact = values.apply(op, *[values.cast(arg, INT) for arg in args])
            result = values.cast(exact, result.dtype)
        return self.note(result, plain)


def _result(op: str, numbers: tuple[int | None, ...]) -> int | None:
    known = [Index(constant(number)) for number in numbers if number is not None]
    if len(known) < len(numbers):
        return 0 if op == "*" and 0 in numbers else None
    try:
        result = values.apply(op, *known)
    except DimwiseError:
        return None
    return result.expr.const if isinstance(result, Index) and result.expr.op == CONST else None
