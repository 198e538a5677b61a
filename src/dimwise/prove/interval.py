"""Sets of integers described by two ends and a congruence, and their arithmetic."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from dimwise.expr.integers import gcd, mul
from dimwise.expr.limits import MAX_BITS

_HUGE_BITS: Final = MAX_BITS // 2
_HUGE: Final = 1 << _HUGE_BITS


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Interval:
    """The integers from `lo` to `hi` that equal `offset` modulo `step`. Never empty.

    An end that is absent has its flag cleared and is 0. A single value has step 0.
    """

    def __init__(self, lo: int, hi: int, step: int, offset: int, *, has_lo: bool, has_hi: bool):
        self.lo: Final = lo
        self.has_lo: Final = has_lo
        self.hi: Final = hi
        self.has_hi: Final = has_hi
        self.step: Final = step
        self.offset: Final = offset

    def is_point(self) -> bool:
        return self.step == 0

    def is_bounded(self) -> bool:
        return self.has_lo and self.has_hi

    def at_least(self, value: int) -> bool:
        return self.has_lo and self.lo >= value

    def at_most(self, value: int) -> bool:
        return self.has_hi and self.hi <= value

    def contains(self, value: int) -> bool:
        if (self.has_lo and value < self.lo) or (self.has_hi and value > self.hi):
            return False
        return self.step <= 1 or value % self.step == self.offset

    def nearest(self, value: int, *, upward: bool = True) -> int:
        """The member next to `value`, above or below it where there is a choice."""
        if self.at_least(value):
            return self.lo
        if self.at_most(value):
            return self.hi
        if upward:
            return value + (self.offset - value) % self.step
        return value - (value - self.offset) % self.step


EVERYTHING: Final = Interval(0, 0, 1, 0, has_lo=False, has_hi=False)
_SMALL_POINTS: Final = [Interval(n, n, 0, n, has_lo=True, has_hi=True) for n in range(65)]


def point(value: int) -> Interval:
    if 0 <= value <= 64:
        return _SMALL_POINTS[value]
    return Interval(value, value, 0, value, has_lo=True, has_hi=True)


def above(lo: int) -> Interval:
    return Interval(lo, 0, 1, 0, has_lo=True, has_hi=False)


def below(hi: int) -> Interval:
    return Interval(0, hi, 1, 0, has_lo=False, has_hi=True)


def between(lo: int, hi: int) -> Interval:
    return span(lo, hi, 1, 0, has_lo=True, has_hi=True)


def span(lo: int, hi: int, step: int, offset: int, *, has_lo: bool, has_hi: bool) -> Interval:
    """An interval known to have a member, with its ends moved inward onto the congruence."""
    # Repeated squaring would otherwise make the numbers grow without limit.
    if lo.bit_length() + hi.bit_length() + step.bit_length() > _HUGE_BITS:
        if abs(lo) > _HUGE:
            lo, has_lo = _HUGE, has_lo and lo > 0
        if abs(hi) > _HUGE:
            hi, has_hi = -_HUGE, has_hi and hi < 0
        if step > _HUGE or (step == 0 and abs(offset) > _HUGE):
            step = 1
    if step == 0:
        return point(offset)
    if step == 1:
        offset = 0
    else:
        offset %= step
        lo += (offset - lo) % step
        hi -= (hi - offset) % step
    if has_lo and has_hi and lo >= hi:
        return point(lo)
    lo, hi = lo if has_lo else 0, hi if has_hi else 0
    return Interval(lo, hi, step, offset, has_lo=has_lo, has_hi=has_hi)


def meet(a: Interval, b: Interval) -> Interval | None:
    """The common members: `a` itself if `b` excludes none of it, None if there are none."""
    if a.step == 0:
        return a if b.contains(a.lo) else None
    if b.step == 0:
        return b if a.contains(b.lo) else None
    raises = b.has_lo and not a.at_least(b.lo)
    lowers = b.has_hi and not a.at_most(b.hi)
    step, offset = a.step, a.offset
    if b.step > 1:
        common = gcd(step, b.step)
        if (b.offset - offset) % common != 0:
            return None
        if common != b.step:  # the Chinese remainder theorem
            cycle = b.step // common
            offset += step * ((b.offset - offset) // common * pow(step // common, -1, cycle))
            step *= cycle
    if not raises and not lowers and step == a.step:
        return a
    lo, has_lo = (b.lo if raises else a.lo), raises or a.has_lo
    hi, has_hi = (b.hi if lowers else a.hi), lowers or a.has_hi
    if has_lo and has_hi and lo + (offset - lo) % step > hi:
        return None
    return span(lo, hi, step, offset, has_lo=has_lo, has_hi=has_hi)


def hull(a: Interval, b: Interval) -> Interval:
    step = gcd(gcd(a.step, b.step), a.offset - b.offset)
    has_lo, has_hi = a.has_lo and b.has_lo, a.has_hi and b.has_hi
    return span(min(a.lo, b.lo), max(a.hi, b.hi), step, a.offset, has_lo=has_lo, has_hi=has_hi)


def image(a: Interval, factor: int, amount: int) -> Interval:
    """The values of `factor*x + amount`."""
    if factor == 1 and amount == 0:
        return a
    lo, hi = mul(factor, a.lo) + amount, mul(factor, a.hi) + amount
    offset = mul(factor, a.offset) + amount
    if factor >= 0:
        return span(lo, hi, factor * a.step, offset, has_lo=a.has_lo, has_hi=a.has_hi)
    return span(hi, lo, -factor * a.step, offset, has_lo=a.has_hi, has_hi=a.has_lo)


def preimage(a: Interval, factor: int, amount: int) -> Interval | None:
    """The `x` for which `factor*x + amount` is in `a`; `factor` is not 0."""
    if factor < 0:
        return preimage(image(a, -1, 0), -factor, -amount)
    if factor == 1:
        return image(a, 1, -amount)
    hit = meet(a, Interval(0, 0, factor, amount % factor, has_lo=False, has_hi=False))
    if hit is None:
        return None
    lo, hi = (hit.lo - amount) // factor, (hit.hi - amount) // factor
    step = hit.step // factor if hit.step % factor == 0 else 1
    return span(lo, hi, step, (hit.offset - amount) // factor, has_lo=hit.has_lo, has_hi=hit.has_hi)


def plus(a: Interval, b: Interval) -> Interval:
    has_lo, has_hi = a.has_lo and b.has_lo, a.has_hi and b.has_hi
    return span(
        a.lo + b.lo,
        a.hi + b.hi,
        gcd(a.step, b.step),
        a.offset + b.offset,
        has_lo=has_lo,
        has_hi=has_hi,
    )


def times(a: Interval, b: Interval) -> Interval:
    if a.step == 0:
        return image(b, a.lo, 0)
    if b.step == 0:
        return image(a, b.lo, 0)
    step = gcd(a.step * b.step, gcd(a.step * b.offset, b.step * a.offset))
    offset = a.offset * b.offset
    if b.at_least(0):
        # An end of `a` that points away from zero meets the far end of `b`.
        lo, has_lo = mul(a.lo, b.lo if a.lo >= 0 else b.hi), a.has_lo and (a.lo >= 0 or b.has_hi)
        hi, has_hi = mul(a.hi, b.lo if a.hi <= 0 else b.hi), a.has_hi and (a.hi <= 0 or b.has_hi)
        return span(lo, hi, step, offset, has_lo=has_lo, has_hi=has_hi)
    if b.at_most(0):
        return times(image(a, -1, 0), image(b, -1, 0))
    if a.at_least(0) or a.at_most(0):
        return times(b, a)
    bounded = a.is_bounded() and b.is_bounded()
    lo, hi = min(a.lo * b.hi, a.hi * b.lo), max(a.lo * b.lo, a.hi * b.hi)
    return span(lo, hi, step, offset, has_lo=bounded, has_hi=bounded)


def magnitude(a: Interval) -> Interval:
    if a.at_least(0):
        return a
    if a.at_most(0):
        return image(a, -1, 0)
    return span(0, max(-a.lo, a.hi), 1, 0, has_lo=True, has_hi=a.is_bounded())


def power(a: Interval, exponent: int) -> Interval:
    """The values of `x ** exponent`, for a positive exponent. A square is not negative."""
    if exponent == 1:
        return a
    root = magnitude(power(a, exponent // 2))
    return times(times(root, root), a) if exponent % 2 else times(root, root)


def quotient(x: Interval, d: Interval) -> Interval:
    """The values of `x // d` where `d` is not 0."""
    if not d.at_least(1):
        positive, negative = meet(d, above(1)), meet(d, below(-1))
        if negative is None:
            return EVERYTHING if positive is None else quotient(x, positive)
        flipped = quotient(image(x, -1, 0), image(negative, -1, 0))
        return flipped if positive is None else hull(flipped, quotient(x, positive))
    # A greater divisor moves the quotient toward 0, or toward -1 from below.
    lo = x.lo // d.lo if x.lo < 0 else x.lo // d.hi if d.has_hi else 0
    hi = x.hi // d.lo if x.hi >= 0 else x.hi // d.hi if d.has_hi else -1
    step = x.step // d.lo if d.step == 0 and x.step % d.lo == 0 else 1
    return span(lo, hi, step, x.offset // d.lo, has_lo=x.has_lo, has_hi=x.has_hi)


def remainder(x: Interval, d: Interval) -> Interval:
    """The values of `x % d` where `d` is not 0."""
    if not d.at_least(1):
        positive, negative = meet(d, above(1)), meet(d, below(-1))
        if negative is None:
            return EVERYTHING if positive is None else remainder(x, positive)
        flipped = image(remainder(image(x, -1, 0), image(negative, -1, 0)), -1, 0)
        return flipped if positive is None else hull(flipped, remainder(x, positive))
    # The remainder differs from x by a multiple of whatever divides every d.
    step = gcd(x.step, gcd(d.step, d.offset))
    hi, has_hi = d.hi - 1, d.has_hi
    if x.at_least(0) and x.has_hi and not (has_hi and hi <= x.hi):
        hi, has_hi = x.hi, True
    result = span(0, hi, step, x.offset, has_lo=True, has_hi=has_hi)
    if x.is_bounded() and x.hi - x.lo < d.lo:
        whole = quotient(x, d)
        if whole.step == 0:
            return meet(result, plus(x, image(d, -whole.lo, 0))) or result
    return result


def greater(a: Interval, b: Interval) -> Interval:
    """The values of `max(x, y)`."""
    if b.has_hi and a.at_least(b.hi):
        return a
    if a.has_hi and b.at_least(a.hi):
        return b
    lo = b.lo if b.has_lo and not a.at_least(b.lo) else a.lo
    step = gcd(gcd(a.step, b.step), a.offset - b.offset)
    return span(
        lo,
        max(a.hi, b.hi),
        step,
        a.offset,
        has_lo=a.has_lo or b.has_lo,
        has_hi=a.has_hi and b.has_hi,
    )


def lesser(a: Interval, b: Interval) -> Interval:
    """The values of `min(x, y)`."""
    return image(greater(image(a, -1, 0), image(b, -1, 0)), -1, 0)


def raised(base: Interval, exponent: Interval) -> Interval:
    """The values of `base ** exponent`; all integers unless both are non-negative."""
    if not exponent.at_least(0) or not base.at_least(0):
        return EVERYTHING
    least = 0
    if base.lo > 0:
        least = base.lo ** min(exponent.lo, MAX_BITS // base.lo.bit_length())
    has_hi = base.has_hi and exponent.has_hi and base.hi.bit_length() * exponent.hi <= MAX_BITS
    most = max(1, base.hi**exponent.hi) if has_hi else 0
    return span(
        least, most, least if base.step == 0 and least > 0 else 1, 0, has_lo=True, has_hi=has_hi
    )


def bitwise(name: str, a: Interval, b: Interval) -> Interval:
    """The values of `bit_and`, `bit_or` or `bit_xor`."""
    if name == "bit_and" and (a.at_least(0) or b.at_least(0)):
        # Clearing bits cannot raise a non-negative operand.
        if not a.at_least(0) or (b.at_least(0) and b.has_hi and not a.at_most(b.hi)):
            a = b
        return span(0, a.hi, 1, 0, has_lo=True, has_hi=a.has_hi)
    bounded = a.is_bounded() and b.is_bounded()
    limit = 1 << max(a.hi, b.hi, ~a.lo, ~b.lo).bit_length()
    if a.at_least(0) and b.at_least(0):
        return span(
            max(a.lo, b.lo) if name == "bit_or" else 0, limit - 1, 1, 0, has_lo=True, has_hi=bounded
        )
    return span(-limit, limit - 1, 1, 0, has_lo=bounded, has_hi=bounded)
