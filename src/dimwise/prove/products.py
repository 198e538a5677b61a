"""Bounds one product by another that a fact limits, factor by factor.

Compilers limit each tensor's number of elements, and then ask the same of a tensor derived from
it. If `b*h*w <= c`, then `b * (h//2) * ((w + 1)//2) <= c * 1/2 * 3/4` for `w >= 2`.
"""

from typing import Final, final

from dimwise.expr.node import CONST, DIV, EQ, LE, PRODUCT, Expr
from dimwise.expr.polynomial import factors_of
from dimwise.expr.traversal import symbols_of
from dimwise.prove.facts import Facts
from dimwise.prove.ranges import Ranges

_MAX_LIMITS: Final = 16
_MAX_TERMS: Final = 16
_MAX_DEGREE: Final = 12


@final
class _Line:
    """`slope*base + low <= scale*atom <= slope*base + high`, for a positive slope and scale."""

    def __init__(self, atom: Expr) -> None:
        self.base = atom
        self.slope, self.low, self.high, self.scale = 1, 0, 0, 1
        while self.base.op == DIV and self.base.args[1].op == CONST and self.scale < 1 << 60:
            x, d = self.base.args[0], self.base.args[1].const
            if len(x.coefs) != 1 or x.coefs[0] < 0:
                break
            # x - d + 1 <= d*(x // d) <= x, for d > 0
            self.low = self.low * d + self.slope * (x.const - d + 1)
            self.high = self.high * d + self.slope * x.const
            self.slope *= x.coefs[0]
            self.scale *= d
            self.base = x.term(0)


def _ratio(ranges: Ranges, f: Expr, g: Expr) -> tuple[int, int]:
    """A fraction `(p, q)` with `q*f <= p*g`, for a positive `g`; `q` is 0 if none is found."""
    if f is g:
        return 1, 1
    if f.mask != g.mask:
        return 0, 0
    if f.op == DIV and g.op == DIV and f.args[0] is g.args[0]:
        a, b = f.args[1], g.args[1]
        if a.op == CONST and b.op == CONST and a.const % b.const == 0:  # f == g // (a/b)
            return b.const, a.const
    top, bottom = _Line(f), _Line(g)
    values = ranges.of(top.base)
    least = bottom.slope * values.lo + bottom.low
    if top.base is not bottom.base or not values.has_lo or least <= 0:
        return 0, 0
    # A ratio of two lines is monotonic, so it is greatest at the start or in the limit.
    start = top.slope * values.lo + top.high
    if start * bottom.slope > top.slope * least:
        return start * bottom.scale, least * top.scale
    return top.slope * bottom.scale, bottom.slope * top.scale


def _within(ranges: Ranges, term: Expr, limited: Expr, limit: int) -> int | None:
    """The most that `term` can be where `limited <= limit`. No factor of either is below 1."""
    spare = limited.args.copy()
    top, bottom = limit, 1
    for factor in factors_of(term):
        for index in range(len(spare)):
            p, q = _ratio(ranges, factor, spare[index])
            if q != 0:
                top, bottom = top * p, bottom * q
                spare.pop(index)
                break
        else:
            values = ranges.of(factor)
            if not values.has_hi:
                return None
            top *= values.hi
    for factor in spare:
        bottom *= ranges.of(factor).lo
    return top // bottom


def _is_positive(ranges: Ranges, term: Expr) -> bool:
    """Whether each factor is at least 1."""
    factors = factors_of(term)
    for factor in factors:
        if not ranges.of(factor).at_least(1):
            return False
    return len(factors) <= _MAX_DEGREE


def _greatest(facts: Facts, term: Expr) -> int | None:
    ranges = facts.ranges
    values = ranges.of(term)
    best = values.hi if values.has_hi else None
    if term.op == PRODUCT and _is_positive(ranges, term):
        for fact in facts.about(symbols_of(term)[0])[-_MAX_LIMITS:]:
            if (fact.op == LE or fact.op == EQ) and fact.args[0].op == PRODUCT:
                # The fact may be older than others that simplify it.
                limited = facts.rewriter.rewrite(fact.args[0])
                if limited.op == PRODUCT and _is_positive(ranges, limited):
                    found = _within(ranges, term, limited, fact.const)
                    if found is not None and (best is None or found < best):
                        best = found
    return best


def ceiling(facts: Facts, p: Expr) -> int | None:
    """An upper bound of a polynomial, term by term."""
    if len(p.coefs) > _MAX_TERMS:
        return None
    total = p.const
    for index, coef in enumerate(p.coefs):
        term = p.term(index)
        values = facts.ranges.of(term)
        end = _greatest(facts, term) if coef > 0 else values.lo if values.has_lo else None
        if end is None:
            return None
        total += coef * end
    return total
