"""Ranges of floats. Rounding to nearest is monotone, so basic operations are run on the ends."""

import math
import sys
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import DimwiseError
from dimwise.expr.functions import apply
from dimwise.prove.interval import Interval, span

_LARGEST: Final = sys.float_info.max
_EXACT: Final = 1 << 53
# An end this large stands for an integer with no end that was converted to a float.
_VAST: Final = 2.0**512


@final
@mypyc_attr(acyclic=True)
class FloatInterval:
    """The floats from `lo` to `hi`, infinities included, and NaN as well if `nan`."""

    def __init__(self, lo: float, hi: float, *, nan: bool) -> None:
        self.lo: Final = lo
        self.hi: Final = hi
        self.nan: Final = nan

    def is_finite(self) -> bool:
        return not self.nan and -_LARGEST <= self.lo and self.hi <= _LARGEST


ANY_FLOAT: Final = FloatInterval(-math.inf, math.inf, nan=True)


def exactly(value: float) -> FloatInterval:
    return ANY_FLOAT if math.isnan(value) else FloatInterval(value, value, nan=False)


def _clamped(value: int) -> float:
    return float(value) if value.bit_length() < 1024 else _LARGEST if value > 0 else -_LARGEST


def converted(a: Interval) -> FloatInterval:
    """The values of `float(x)`, which is undefined where it would overflow."""
    lo = _clamped(a.lo) if a.has_lo else -_LARGEST
    hi = _clamped(a.hi) if a.has_hi else _LARGEST
    return FloatInterval(min(lo, _VAST), max(hi, -_VAST), nan=False)


def enclosing(a: Interval) -> FloatInterval:
    """A range around integers that are not rounded."""
    rounded = converted(a)
    lo = rounded.lo if abs(a.lo) <= _EXACT and a.has_lo else math.nextafter(rounded.lo, -math.inf)
    hi = rounded.hi if abs(a.hi) <= _EXACT and a.has_hi else math.nextafter(rounded.hi, math.inf)
    return FloatInterval(lo, hi, nan=False)


def rounded_to_integer(name: str, a: FloatInterval) -> Interval:
    """The values of `floor`, `ceil`, `trunc` or `round`, which a NaN leaves undefined."""
    has_lo, has_hi = abs(a.lo) < _VAST, abs(a.hi) < _VAST
    lo = apply(name, [a.lo]) if has_lo else 0
    hi = apply(name, [a.hi]) if has_hi else 0
    return span(lo, hi, 1, 0, has_lo=has_lo, has_hi=has_hi)


def ratio(a: Interval, b: Interval) -> FloatInterval:
    """The values of `x / y` for integers, where `y` is not 0."""
    if not a.at_least(0) or not b.at_least(0) or max(a.hi, a.lo).bit_length() > 1000:
        x, y = enclosing(a), enclosing(b)
        if b.at_least(1) or b.at_most(-1):
            return widened(function("fdiv", [x, y]))
        return FloatInterval(-max(-x.lo, x.hi), max(-x.lo, x.hi), nan=False)
    lo: Any = a.lo
    hi: Any = a.hi
    return FloatInterval(
        lo / b.hi if b.hi > 0 else 0.0, hi / max(b.lo, 1) if a.has_hi else _LARGEST, nan=False
    )


def widened(a: FloatInterval) -> FloatInterval:
    """Room for the error of a library function, which keeps the sign of its exact result."""
    lo, hi = a.lo, a.hi
    for _ in range(4):
        lo, hi = math.nextafter(lo, -math.inf), math.nextafter(hi, math.inf)
    return FloatInterval(
        max(lo, 0.0) if a.lo >= 0 else lo, min(hi, 0.0) if a.hi < 0 else hi, nan=a.nan
    )


def function(name: str, args: list[FloatInterval]) -> FloatInterval:
    """The values of a float function of floats."""
    a, b = args[0], args[-1]
    if name == "fneg":
        return FloatInterval(-a.hi, -a.lo, nan=a.nan)
    if name == "fabs":
        return FloatInterval(max(a.lo, -a.hi, 0.0), max(-a.lo, a.hi), nan=a.nan)
    if name == "sqrt":
        return FloatInterval(math.sqrt(max(a.lo, 0.0)), math.sqrt(max(a.hi, 0.0)), nan=a.nan)
    if any(arg.nan for arg in args):
        return ANY_FLOAT
    if name == "fmin" or name == "fmax":
        return FloatInterval(
            apply(name, [x.lo for x in args]), apply(name, [x.hi for x in args]), nan=False
        )
    if name == "log" or name == "log2":
        return _logarithm(name, a)
    if name == "round_decimal" and b.lo == b.hi and a.is_finite() and 0 <= b.lo < 400:
        return FloatInterval(round(a.lo, int(b.lo)), round(a.hi, int(b.lo)), nan=False)
    if name == "exp":
        return widened(FloatInterval(math.exp(min(a.lo, 709.0)), _exp_or_infinity(a.hi), nan=False))
    if name == "fmod" and a.is_finite() and b.lo >= 0:
        return FloatInterval(0.0, b.hi, nan=False)
    if name == "fpow" and a.lo > 0 and a.is_finite() and b.is_finite():
        corners = _corners(name, a, b)
        return FloatInterval(0.0, math.inf, nan=False) if corners.nan else widened(corners)
    if name == "fadd" or name == "fsub" or (name == "fdiv" and (b.lo > 0 or b.hi < 0)):
        return _corners(name, a, b)
    if name == "fmul":
        # Zero times infinity can hide between the corners.
        if (a.is_finite() or b.lo > 0 or b.hi < 0) and (b.is_finite() or a.lo > 0 or a.hi < 0):
            return _corners(name, a, b)
    return ANY_FLOAT


def _exp_or_infinity(value: float) -> float:
    return math.exp(value) if value < 709 else math.inf


def _corners(name: str, a: FloatInterval, b: FloatInterval) -> FloatInterval:
    """For a function that is monotone in each operand over these ranges."""
    lo, hi = math.inf, -math.inf
    for x in _ends(a):
        for y in _ends(b):
            try:
                value: float = apply(name, [x, y])
            except DimwiseError:
                return ANY_FLOAT
            if math.isnan(value):
                return ANY_FLOAT
            lo, hi = min(lo, value), max(hi, value)
    return FloatInterval(lo, hi, nan=False)


def _ends(a: FloatInterval) -> list[float]:
    return [a.lo] if a.lo == a.hi else [a.lo, a.hi]


def _logarithm(name: str, a: FloatInterval) -> FloatInterval:
    if a.hi <= 0:
        return ANY_FLOAT
    lo = apply(name, [a.lo]) if a.lo > 0 else -math.inf
    hi = apply(name, [a.hi])
    wide = widened(FloatInterval(lo, hi, nan=False))
    # An exact result is a float, and rounding cannot carry a neighbour's result across it.
    lo_exact = a.lo == 1 or (name == "log2" and math.frexp(a.lo)[0] == 0.5)
    hi_exact = a.hi == 1 or (name == "log2" and math.frexp(a.hi)[0] == 0.5)
    return FloatInterval(lo if lo_exact else wide.lo, hi if hi_exact else wide.hi, nan=False)
