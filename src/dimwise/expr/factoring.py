"""Dividing one polynomial by another, and finding factors."""

from typing import Final

from dimwise.expr.integers import gcd
from dimwise.expr.node import CONST, NONLINEAR, ONE, PRODUCT, SUM, ZERO, Expr, constant
from dimwise.expr.polynomial import (
    Terms,
    add,
    combination,
    content,
    factors_of,
    from_factors,
    multiply,
    scale,
    shrink,
    size,
    terms_of,
)

_MAX_CACHED_SPLITS: Final = 8


def without(factors: list[Expr], removed: list[Expr]) -> list[Expr] | None:
    """The ordered atoms `factors` less `removed`, or None if one of those is not there."""
    if len(removed) > len(factors):
        return None
    rest: list[Expr] = []
    taken = 0
    for factor in factors:
        if taken < len(removed) and removed[taken] is factor:
            taken += 1
        else:
            rest.append(factor)
    return rest if taken == len(removed) else None


def _shared(a: list[Expr], b: list[Expr]) -> list[Expr]:
    both: list[Expr] = []
    taken = 0
    for factor in a:
        while taken < len(b) and b[taken].hash < factor.hash:
            taken += 1
        if taken < len(b) and b[taken] is factor:
            both.append(factor)
            taken += 1
    return both


def common_atoms(e: Expr, *, but_constant: bool = False) -> list[Expr]:
    """The atoms that divide every term."""
    if (e.const != 0 and not but_constant) or e.op == CONST:
        return []
    common = factors_of(e.term(0))
    for index in range(1, len(e.coefs)):
        common = _shared(common, factors_of(e.term(index)))
        if not common:
            break
    return common


def split_by(e: Expr, term: Expr, coef: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `e == q*coef*term + r`, where `q` takes every term that can be divided."""
    if e.mask & term.mask != term.mask:
        return ZERO, e
    if coef != 1 or not e.flags & NONLINEAR:
        return _split(e, term, coef)
    splits = e.cached_splits
    if splits is None:
        splits = e.cached_splits = {}
    elif term in splits:
        return splits[term]
    quotient, rest = _split(e, term, 1)
    if rest is not e and len(splits) < _MAX_CACHED_SPLITS:
        splits[term] = quotient, rest
    return quotient, rest


def _split(e: Expr, term: Expr, coef: int) -> tuple[Expr, Expr]:
    quotient, rest = Terms(), Terms(e.const)
    removed = factors_of(term)
    for index in range(len(e.coefs)):
        own, own_coef = e.term(index), e.coefs[index]
        left = None
        if own.mask & term.mask == term.mask and own_coef % coef == 0:
            left = without(factors_of(own), removed)
        if left is None:
            rest.add_term(own, own_coef)
        else:
            quotient.add(from_factors(left), own_coef // coef)
    if len(rest.terms) == len(e.coefs):
        return ZERO, e
    return quotient.build(), rest.build()


def _leading(e: Expr) -> int:
    """The index of the greatest term by degree, then by atoms: an order that products keep."""
    best = 0
    for index in range(1, len(e.coefs)):
        a, b = factors_of(e.term(index)), factors_of(e.term(best))
        position = 0
        while len(a) == len(b) and a[position] is b[position]:
            position += 1
        if len(a) > len(b) or (len(a) == len(b) and a[position].hash < b[position].hash):
            best = index
    return best


def long_division(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """`(q, r)` with `x == q*d + r`, for a non-constant `d`. `q` is 0 unless `r` is shorter."""
    if x.mask & d.mask != d.mask or size(x) < size(d) - 1:
        return ZERO, x
    if size(d) == 1:
        return split_by(x, d.term(0), d.coefs[0])
    lead = _leading(d)
    quotient, rest = ZERO, x
    for _ in range(16):
        step = split_by(rest, d.term(lead), d.coefs[lead])[0]
        if step is ZERO:
            break
        quotient = add(quotient, step)
        rest = combination(rest, 1, multiply(step, d), -1, 0)
        if size(rest) > 4 * size(x) + 8:
            break
    return (quotient, rest) if size(rest) < size(x) else (ZERO, x)


def exact_quotient(x: Expr, d: Expr) -> Expr | None:
    """The polynomial `q` with `x == q*d`, if one is found."""
    if d is ZERO:
        return None
    if x is d:
        return ONE
    if d.op == CONST:
        return shrink(x, d.const) if gcd(content(x), x.const) % d.const == 0 else None
    quotient, rest = long_division(x, d)
    return quotient if rest is ZERO else None


def factorize(e: Expr) -> list[Expr]:
    """Factors whose product is `e`: a constant, then atoms and sums. They may not be prime."""
    if e.op == CONST:
        return [e]
    common = gcd(content(e), e.const)
    if e.const <= 0 and all_negative(e):
        common = -common
    factors = [constant(common)]
    rest = shrink(e, common)
    if rest.op != SUM:
        return factors + factors_of(rest)
    if rest.flags & NONLINEAR:
        for factor in common_atoms(rest):
            factors.append(factor)
            rest = split_by(rest, factor, 1)[0]
    while rest.flags & NONLINEAR and size(rest) <= 64:
        found = _sum_factor(rest)
        if found is None:
            break
        factors.append(found[0])
        rest = found[1]
    return factors + [rest]


def _sum_factor(e: Expr) -> tuple[Expr, Expr] | None:
    """Two non-constant factors, if `e == a*x + b` for an atom `x` and `a`'s core divides `b`."""
    for candidate in factors_of(e.term(_leading(e))):
        slope = split_by(e, candidate, 1)[0]
        for factor in common_atoms(slope):
            slope = split_by(slope, factor, 1)[0]
        if slope.op != SUM or size(slope) == 1:
            continue
        slope = shrink(slope, gcd(content(slope), slope.const))
        if all_negative(slope):
            slope = scale(slope, -1)
        other = exact_quotient(e, slope)
        if other is not None and other.op != CONST:
            return other, slope
    return None


def all_negative(e: Expr) -> bool:
    for coef in e.coefs:
        if coef > 0:
            return False
    return True


def atoms_of(e: Expr) -> list[Expr]:
    """The distinct atoms of a polynomial."""
    if not e.flags & NONLINEAR:
        return terms_of(e)
    atoms = e.cached_atoms
    if atoms is None:
        found: dict[Expr, None] = {}
        for term in terms_of(e):
            for factor in factors_of(term):
                found[factor] = None
        atoms = e.cached_atoms = list(found)
    return atoms


def count_terms_with(e: Expr, atom: Expr) -> int:
    """How many terms of a sum have the atom as a factor."""
    count = 0
    for term in e.args:
        if term is atom:
            count += 1
        elif term.op == PRODUCT:
            for factor in term.args:
                if factor is atom:
                    count += 1
                    break
    return count
