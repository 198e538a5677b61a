"""Integers that come from rounding floats, related back to the integers they were made from."""

import math
from typing import Final, final

from dimwise.expr.division import ceildiv, floordiv
from dimwise.expr.node import CALL, CONST, FLOAT, ONE, Expr, constant
from dimwise.expr.polynomial import combination, multiply
from dimwise.prove.interval import Interval, span
from dimwise.prove.ranges import Ranges

_EXACT: Final = (1 << 53) - 1
_SLACK: Final = 1 << 48  # a few roundings change a value by less than one part in this


def is_rounding(e: Expr) -> bool:
    return e.op == CALL and e.args[0].sort == FLOAT and len(e.args) == 1 and e.sort != FLOAT


def _fits(ranges: Ranges, e: Expr) -> bool:
    values = ranges.of(e)
    return values.at_least(-_EXACT) and values.at_most(_EXACT)


@final
class _Fraction:
    """A float that is `top / bottom` but for the rounding of `inexact` operations."""

    def __init__(self, top: Expr, bottom: Expr, inexact: int) -> None:
        self.top: Final = top
        self.bottom: Final = bottom
        self.inexact: Final = inexact


def _source(e: Expr) -> _Fraction | None:
    """What the rounding `e` is taken of."""
    found = e.cached_number
    if found is None:
        found = e.cached_number = _fraction(e.args[0], 3) or False
    return found if isinstance(found, _Fraction) else None


def _fraction(f: Expr, depth: int) -> _Fraction | None:
    if f.op == CONST:
        if not math.isfinite(f.real) or not 2.0**-64 <= abs(f.real) <= 2.0**64:
            return None
        top, bottom = f.real.as_integer_ratio()
        return _Fraction(constant(top), constant(bottom), 0)
    if f.op != CALL or depth == 0:
        return None
    if f.name == "float":
        return _Fraction(f.args[0], ONE, 0)
    if f.name == "truediv":
        return _Fraction(f.args[0], f.args[1], 1)
    if f.name != "fmul" and f.name != "fdiv":
        return None
    left, right = _fraction(f.args[0], depth - 1), _fraction(f.args[1], depth - 1)
    # Dividing by a tiny quotient would magnify what it lost to underflow.
    if left is None or right is None or (f.name == "fdiv" and right.bottom.op != CONST):
        return None
    a, b = (right.top, right.bottom) if f.name == "fmul" else (right.bottom, right.top)
    inexact = left.inexact + right.inexact + 1
    return _Fraction(multiply(left.top, a), multiply(left.bottom, b), inexact)


def as_integer_arithmetic(ranges: Ranges, e: Expr) -> Expr:
    """`floor(a / b)` as `a // b` and the like, or `e` itself.

    With `|a|, |b| < 2**53`, one rounding cannot carry `a / b` onto or across an integer.
    """
    fraction = _source(e)
    if fraction is None or fraction.inexact > 1:
        return e
    a, b = fraction.top, fraction.bottom
    # Non-zero factors are no larger than their product, so they were converted exactly too.
    if not _fits(ranges, a) or not _fits(ranges, b) or ranges.of(b).at_most(0):
        return e
    if b is ONE:
        return a
    rounding = e.name
    if rounding == "trunc" and ranges.of(b).at_least(0):
        values = ranges.of(a)
        rounding = "floor" if values.at_least(0) else "ceil" if values.at_most(0) else rounding
    return floordiv(a, b) if rounding == "floor" else ceildiv(a, b) if rounding == "ceil" else e


def scaled_source(ranges: Ranges, e: Expr) -> tuple[Expr, int] | None:
    """`(a, b)` if `e` rounds nearly `a / b`, for `a >= 0` and a constant `b > 0`."""
    fraction = _source(e)
    if fraction is None:
        return None
    a, b = fraction.top, fraction.bottom
    if b.op != CONST or not 0 < b.const < 1 << 256 or not ranges.of(a).at_least(0):
        return None
    return a, b.const


def _window(e: Expr, b: int) -> tuple[int, int, int]:
    """`(u, low, high)` with `2*(S - 1)*a + low <= u*e <= 2*(S + 1)*a + high`, for the slack `S`."""
    halves = 2 if e.name == "ceil" else 1 if e.name == "round" else 0  # how far `e` may round up
    half = b * _SLACK
    return 2 * half, (halves - 2) * half + (halves == 0), halves * half - (halves == 2)


def rounding_lemmas(ranges: Ranges, e: Expr) -> list[Expr]:
    """Polynomials that are not negative and pin `e` near its source."""
    source = scaled_source(ranges, e)
    if source is None:
        return []
    unit, low, high = _window(e, source[1])
    return [
        combination(source[0], 2 * (_SLACK + 1), e, -unit, high),
        combination(source[0], -2 * (_SLACK - 1), e, unit, -low),
    ]


def unrounded_range(ranges: Ranges, e: Expr, values: Interval) -> tuple[Expr, Interval] | None:
    """The source of `e`, and where it lies if `e` is in `values`."""
    source = scaled_source(ranges, e)
    if source is None:
        return None
    unit, low, high = _window(e, source[1])
    lo = -((high - unit * values.lo) // (2 * (_SLACK + 1)))
    hi = (unit * values.hi - low) // (2 * (_SLACK - 1)) if values.has_hi else 0
    return source[0], span(
        lo, max(lo, hi) if values.has_lo else hi, 1, 0, has_lo=values.has_lo, has_hi=values.has_hi
    )
