"""Bounds of a polynomial whose terms share atoms, which term-by-term ranges overestimate.

If `p == a*x + b` and `a >= 0`, then `p >= a*lo + b` for the least value `lo` of `x`. So
`n*m - n` is at least 2 for `n, m >= 2`, though it is the difference of two unbounded terms.
"""

from typing import Final, final

from dimwise.expr.factoring import atoms_of, common_atoms, count_terms_with, split_by, without
from dimwise.expr.integers import is_too_large, mul
from dimwise.expr.node import NO_ARGS, NONLINEAR, SUM, Expr
from dimwise.expr.polynomial import combination, factors_of, scale
from dimwise.prove.interval import Interval, above, below, image, meet, plus, point, times
from dimwise.prove.ranges import Ranges

_STEPS: Final = 24
_MAX_TERMS: Final = 300


@final
class _Descent:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.steps = _STEPS

    def least(self, p: Expr) -> int | None:
        values = self.ranges.of(p)
        best = values.lo if values.has_lo else None
        if not _overestimated(self.ranges, p):
            return best
        for x in atoms_of(p):
            if count_terms_with(p, x) == 1:
                continue
            if self.steps == 0:
                break
            self.steps -= 1
            slope, rest = split_by(p, x, 1)
            found = self._at_corner(self.ranges.of(x), slope, rest)
            if found is not None:
                return found if best is None else max(best, found)
        return best

    def _at_corner(self, x: Interval, slope: Expr, rest: Expr) -> int | None:
        if x.has_lo and self._is_nonnegative(slope):
            return self.least(combination(slope, x.lo, rest, 1, 0))
        if x.has_hi and self._is_nonnegative(scale(slope, -1)):
            return self.least(combination(slope, x.hi, rest, 1, 0))
        if x.is_bounded():
            low = self.least(combination(slope, x.lo, rest, 1, 0))
            high = None if low is None else self.least(combination(slope, x.hi, rest, 1, 0))
            if low is not None and high is not None:
                return min(low, high)
        return None

    def _is_nonnegative(self, p: Expr) -> bool:
        values = self.ranges.of(p)
        if values.at_least(0) or values.at_most(-1):
            return values.at_least(0)
        least = self.least(p)
        return least is not None and least >= 0


def _overestimated(ranges: Ranges, p: Expr) -> bool:
    """False where all terms grow together, so that their ranges add up exactly."""
    if p.op != SUM or not p.flags & NONLINEAR or not 1 < len(p.args) <= _MAX_TERMS:
        return False
    for coef in p.coefs:
        if (coef > 0) != (p.coefs[0] > 0):
            return True
    for term in p.args:
        for factor in factors_of(term):
            if not ranges.of(factor).at_least(0):
                return True
    return False


def _factored(ranges: Ranges, p: Expr) -> Interval:
    """The range of a sum with its terms' common atoms taken out, as `n*(m - 1)` for `n*m - n`.

    It builds no nodes, and so is tried before the corners.
    """
    values, common = ranges.of(p), common_atoms(p, but_constant=True)
    if not common:
        return values
    rest = point(0)
    for index, term in enumerate(p.args):
        others = ranges.product(without(factors_of(term), common) or NO_ARGS)
        rest = plus(rest, image(others, p.coefs[index], 0))
    return meet(values, image(times(rest, ranges.product(common)), 1, p.const)) or values


def is_at_least(ranges: Ranges, p: Expr, bound: int) -> bool:
    values = ranges.of(p)
    if values.at_least(bound) or values.at_most(bound - 1) or not _overestimated(ranges, p):
        return values.at_least(bound)
    values = _factored(ranges, p)
    if values.at_least(bound) or values.at_most(bound - 1):
        return values.at_least(bound)
    least = _Descent(ranges).least(p)
    return least is not None and least >= bound


def corner_range(ranges: Ranges, p: Expr) -> Interval:
    values = ranges.of(p)
    if _overestimated(ranges, p):
        least = _Descent(ranges).least(p)
        if least is not None:
            values = meet(values, above(least)) or values
        least = _Descent(ranges).least(scale(p, -1))
        if least is not None:
            values = meet(values, below(-least)) or values
    return values


def corner_range_toward(ranges: Ranges, p: Expr, bound: int) -> Interval:
    """The range of `p` with only one end improved: the one that may pass `bound`.

    That is the lower end if `p` is above `bound` where each atom is nearest to 0.
    """
    values = ranges.of(p)
    if not _overestimated(ranges, p):
        return values
    values = _factored(ranges, p)
    if values.at_least(bound + 1) or values.at_most(bound - 1):
        return values
    probe = p.const
    for index in range(len(p.args)):
        term = p.coefs[index]
        for factor in factors_of(p.args[index]):
            term = mul(term, ranges.of(factor).nearest(0))
            if is_too_large(term):
                return values
        probe += term
    sign = 1 if probe > bound else -1
    least = _Descent(ranges).least(scale(p, sign))
    if least is None:
        return values
    return meet(values, above(least) if sign > 0 else below(-least)) or values
