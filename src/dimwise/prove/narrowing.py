"""Pushes a range down an expression: if `2*n + m <= 10` and `m >= 4`, then `n <= 3`."""

from typing import Final, final

from dimwise.expr.integers import gcd, mul
from dimwise.expr.node import CONST, DIV, GROUP, MAX, MIN, MOD, PRODUCT, SUM, Expr
from dimwise.expr.polynomial import key_of, key_scale
from dimwise.prove import interval
from dimwise.prove.interval import Interval, above, below, image, meet, preimage, span
from dimwise.prove.ranges import Ranges
from dimwise.prove.rounding import is_rounding, unrounded_range
from dimwise.prove.trail import Trail

_MAX_DEPTH: Final = 12
_FEW_TERMS: Final = 16
_RUNAWAY_BITS: Final = 512


@final
class Narrower:
    """Each method takes an expression that is defined, and returns False on a contradiction."""

    def __init__(self, ranges: Ranges, trail: Trail) -> None:
        self.ranges = ranges
        self.trail = trail
        self.changed: list[Expr] = []
        self.only_lowered = True
        """Whether all that has `changed` is upper ends, of ranges that are not negative."""

    def narrow(self, e: Expr, allowed: Interval, depth: int = 0) -> bool:
        if e.op == CONST:
            return allowed.contains(e.const)
        if depth > 0 and max(allowed.lo.bit_length(), allowed.hi.bit_length()) > _RUNAWAY_BITS:
            return True  # facts that square each other's bounds in turn
        key = key_of(e)
        if key is not e:
            inner = preimage(allowed, key_scale(e), e.const)
            return inner is not None and self.narrow(key, inner, depth)
        ranges = self.ranges
        before = ranges.of(e)
        values = meet(before, allowed)
        if values is not None and ranges.excluded:
            values = self._without_excluded(e, values)
        if values is None:
            return False
        if values is not before:
            self.trail.put(ranges.known, e, values)
            is_lowered = (
                before.at_least(0) and values.lo == before.lo and values.step == before.step
            )
            self.only_lowered = is_lowered and (self.only_lowered or not self.changed)
            self.changed.append(e)
            if e.args:
                ranges.computed[e] = values
                ranges.has_sums |= e.op == SUM
        if not e.args or depth > _MAX_DEPTH:
            return True
        # What was known already may say more of the operands than it did then.
        if values is before and (depth > 2 or e not in ranges.known):
            return True
        return self._operands(e, values, depth + 1)

    def _without_excluded(self, e: Expr, values: Interval | None) -> Interval | None:
        excluded = self.ranges.excluded.get(e)
        # Each value is stepped over once: an end too large to keep comes back where it was.
        for _ in range(0 if excluded is None else len(excluded)):
            if values is None:
                break
            if values.has_lo and self.ranges.is_excluded(e, values.lo):
                values = meet(values, above(values.lo + 1))
            elif values.has_hi and self.ranges.is_excluded(e, values.hi):
                values = meet(values, below(values.hi - 1))
            else:
                break
        return values

    def _operands(self, e: Expr, values: Interval, depth: int) -> bool:
        op = e.op
        if op == SUM:
            return self._terms(e, values, depth)
        if op == PRODUCT:
            return self._factors(e, values, depth)
        if op == DIV:
            return self._dividend(e.args[0], e.args[1], values, depth)
        if op == MOD:
            return self._remainder(e.args[0], e.args[1], values, depth)
        if op == MIN or op == MAX:
            return self._extremum(e, values, depth)
        if is_rounding(e):
            source = unrounded_range(self.ranges, e, values)
            return source is None or self.narrow(source[0], source[1], depth)
        return op != GROUP or self.narrow(e.args[0], values, depth)

    def _terms(self, e: Expr, values: Interval, depth: int) -> bool:
        """Each term is the total less the others."""
        terms, coefs = e.args, e.coefs
        if len(terms) > _FEW_TERMS:
            terms, coefs, values = self._tight_terms(e, values)
        count = len(terms)
        if count == 0:
            return True
        parts = [image(self.ranges.of(terms[i]), -coefs[i], 0) for i in range(count)]
        later = [values] * count
        for index in range(count - 1, 0, -1):
            later[index - 1] = interval.plus(later[index], parts[index])
        earlier = parts[0]
        for index in range(count):
            allowed = later[0]
            if index > 0:
                allowed = interval.plus(later[index], earlier)
                earlier = interval.plus(earlier, parts[index])
            if allowed.has_lo or allowed.has_hi or allowed.step != 1:
                term = preimage(allowed, coefs[index], 0)
                if term is None or not self.narrow(terms[index], term, depth):
                    return False
        return True

    def _tight_terms(self, e: Expr, values: Interval) -> tuple[list[Expr], list[int], Interval]:
        """The terms of a long sum that its range may narrow, and the range left for their sum.

        A term is left out if the others can make room for all of its values.
        """
        whole = self.ranges.from_operands(e)
        room: int | None = None
        if values.has_hi and whole.has_lo:
            room = values.hi - whole.lo
        if values.has_lo and whole.has_hi and (room is None or whole.hi - values.lo < room):
            room = whole.hi - values.lo
        terms: list[Expr] = []
        coefs: list[int] = []
        least = most = step = offset = 0
        for index, term in enumerate(e.args):
            coef, own = e.coefs[index], self.ranges.of(term)
            if own.is_bounded() and (room is None or abs(coef) * (own.hi - own.lo) <= room):
                least += mul(coef, own.lo if coef > 0 else own.hi)
                most += mul(coef, own.hi if coef > 0 else own.lo)
                step, offset = gcd(mul(coef, own.step), step), offset + mul(coef, own.offset)
            else:
                terms.append(term)
                coefs.append(coef)
        others = span(-most, -least, step, -offset, has_lo=True, has_hi=True)
        return terms, coefs, interval.plus(values, others)

    def _factors(self, e: Expr, values: Interval, depth: int) -> bool:
        """Each factor is the product divided exactly by the others."""
        if len(e.args) > 16:
            return True
        for index, factor in enumerate(e.args):
            others = self.ranges.product(e.args[:index] + e.args[index + 1 :])
            if values.contains(0) and others.contains(0):
                continue
            rounded_up = image(interval.quotient(image(values, -1, 0), others), -1, 0)
            allowed = meet(interval.quotient(values, others), rounded_up)
            if allowed is None or not self.narrow(factor, allowed, depth):
                return False
        return True

    def _dividend(self, x: Expr, d: Expr, values: Interval, depth: int) -> bool:
        """For d > 0, `q*d <= x <= (q + 1)*d - 1`."""
        divisors = self.ranges.of(d)
        if not divisors.at_least(1):
            return True
        low = interval.times(values, divisors)
        high = interval.times(image(values, 1, 1), divisors)
        return self.narrow(
            x, span(low.lo, high.hi - 1, 1, 0, has_lo=low.has_lo, has_hi=high.has_hi), depth
        )

    def _remainder(self, x: Expr, d: Expr, values: Interval, depth: int) -> bool:
        divisors = self.ranges.of(d)
        if values.at_least(1) and not self.narrow(d, above(values.lo + 1), depth):
            return False
        if not divisors.is_point() or divisors.lo < 1:
            # A greater divisor would have left a positive x whole.
            own = self.ranges.of(x)
            if values.has_hi and own.has_hi and own.at_least(max(values.hi, 0) + 1):
                return self.narrow(d, below(own.hi), depth)
            return True
        # x is the remainder plus a multiple of d; its ends move in until their remainders fit.
        modulus, own = divisors.lo, self.ranges.of(x)
        lo = own.lo + (values.lo - own.lo) % modulus
        hi = own.hi - (own.hi - values.hi) % modulus
        has_lo = own.has_lo and not values.lo <= own.lo % modulus <= values.hi
        has_hi = own.has_hi and not values.lo <= own.hi % modulus <= values.hi
        if has_lo and has_hi and lo > hi:
            return False
        step = gcd(values.step, modulus)
        return self.narrow(
            x, span(lo, hi, step, values.offset, has_lo=has_lo, has_hi=has_hi), depth
        )

    def _extremum(self, e: Expr, values: Interval, depth: int) -> bool:
        """No operand passes the result, and if only one can reach it, that one is the result."""
        is_max = e.op == MAX
        limit = span(
            values.lo,
            values.hi,
            1,
            0,
            has_lo=values.has_lo and not is_max,
            has_hi=values.has_hi and is_max,
        )
        candidates: list[Expr] = []
        for arg in e.args:
            if not self.narrow(arg, limit, depth):
                return False
            if meet(self.ranges.of(arg), values) is not None:
                candidates.append(arg)
        return len(candidates) > 1 or (
            len(candidates) == 1 and self.narrow(candidates[0], values, depth)
        )
