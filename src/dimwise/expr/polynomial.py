"""Sums and products of integer expressions, as sparse polynomials over atoms."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import LimitError
from dimwise.expr.integers import gcd, mul
from dimwise.expr.limits import MAX_EXPONENT
from dimwise.expr.node import (
    CONST,
    GROUP,
    INT,
    ONE,
    PRODUCT,
    SUM,
    ZERO,
    Expr,
    atom,
    constant,
    hash_of,
    intern,
)

MAX_EXPANSION: Final = 256
"""A product of sums is multiplied out only if that gives at most this many terms."""
_MAX_MOVED: Final = 256
_SIGNS: Final = [[], [1], [-1], [1, 1], [1, -1], [-1, 1], [-1, -1]]


@final
@mypyc_attr(acyclic=True)
class Terms:
    """A polynomial under construction."""

    def __init__(self, const: int = 0) -> None:
        self.terms: list[Expr] = []
        self.coefs: list[int] = []
        self.const = const
        self.cancelled = False
        # Terms that belong inside a long list, which would have to move for each.
        self.late: dict[Expr, int] | None = None

    def add_term(self, term: Expr, coef: int) -> None:
        """Adds `coef * term`, where the term is an atom or a product of atoms."""
        terms = self.terms
        low, high = 0, len(terms)
        if high == 0 or terms[high - 1].hash < term.hash:
            terms.append(term)
            self.coefs.append(coef)
        elif high > _MAX_MOVED:
            if self.late is None:
                self.late = {}
            self.late[term] = self.late.get(term, 0) + coef
        else:
            while low < high:
                middle = (low + high) >> 1
                if terms[middle].hash < term.hash:
                    low = middle + 1
                else:
                    high = middle
            if terms[low] is term:
                coef += self.coefs[low]
                self.coefs[low] = coef
            else:
                terms.insert(low, term)
                self.coefs.insert(low, coef)
        if coef == 0:
            self.cancelled = True

    def add(self, e: Expr, factor: int) -> None:
        """Adds `factor * e`."""
        self.const += mul(factor, e.const)
        if e.op != SUM:
            if e.op != CONST:
                self.add_term(e, factor)
        elif factor == 1 and not self.terms:
            self.terms = e.args.copy()
            self.coefs = e.coefs.copy()
        else:
            coefs = e.coefs
            for index, term in enumerate(e.args):
                self.add_term(term, mul(factor, coefs[index]))

    def _merge(self, late: dict[Expr, int]) -> None:
        terms, coefs, start = self.terms, self.coefs, 0
        self.terms, self.coefs = [], []
        for term in sorted(late, key=hash_of):
            end = start
            while terms[end].hash < term.hash:  # no late term comes after the last
                end += 1
            self.terms += terms[start:end]
            self.coefs += coefs[start:end]
            is_there = terms[end] is term
            coef = late[term] + (coefs[end] if is_there else 0)
            start = end + 1 if is_there else end
            if coef != 0:
                self.terms.append(term)
                self.coefs.append(coef)
        self.terms += terms[start:]
        self.coefs += coefs[start:]

    def build(self) -> Expr:
        """The finished polynomial. Nothing may be added afterwards."""
        if self.late is not None:
            self._merge(self.late)
        terms, coefs = self.terms, self.coefs
        if self.cancelled:
            terms = [terms[index] for index in range(len(terms)) if coefs[index] != 0]
            coefs = [coef for coef in coefs if coef != 0]
        return _sum(terms, coefs, self.const)


def _sum(terms: list[Expr], coefs: list[int], const: int) -> Expr:
    if not terms:
        return constant(const)
    if const == 0 and len(terms) == 1 and coefs[0] == 1:
        return terms[0]
    return intern(SUM, INT, terms, _shared(coefs), const, "")


def _shared(coefs: list[int]) -> list[int]:
    """The commonest lists exist once, which leaves the cycle collector fewer to walk."""
    if len(coefs) > 2:
        return coefs
    position = 0
    for coef in coefs:
        if coef != 1 and coef != -1:
            return coefs
        position = 2 * position + (1 if coef == 1 else 2)
    return _SIGNS[position]


def terms_of(e: Expr) -> list[Expr]:
    """The terms that `e.coefs` multiply."""
    return e.args if e.op == SUM or e.op == CONST else [e]


def has_term(e: Expr, term: Expr) -> bool:
    for own in terms_of(e):
        if own is term:
            return True
    return False


def factors_of(term: Expr) -> list[Expr]:
    """The atoms of a term, in order; none for the constant 1."""
    return term.args if term.op == PRODUCT or term.op == CONST else [term]


def size(e: Expr) -> int:
    """The number of terms, a non-zero constant included."""
    return len(e.coefs) + (0 if e.const == 0 else 1)


def combination(a: Expr, a_factor: int, b: Expr, b_factor: int, const: int) -> Expr:
    """`a_factor*a + b_factor*b + const`."""
    result = Terms(const)
    if len(a.coefs) >= len(b.coefs):
        result.add(a, a_factor)
        result.add(b, b_factor)
    else:
        result.add(b, b_factor)
        result.add(a, a_factor)
    return result.build()


def add(a: Expr, b: Expr) -> Expr:
    return shift(a, b.const) if b.op == CONST else combination(a, 1, b, 1, 0)


def subtract(a: Expr, b: Expr) -> Expr:
    return shift(a, -b.const) if b.op == CONST else combination(a, 1, b, -1, 0)


def shift(e: Expr, amount: int) -> Expr:
    """`e + amount`."""
    return affine(e, 1, amount)


def scale(e: Expr, factor: int) -> Expr:
    """`factor * e`."""
    return affine(e, factor, 0)


def affine(e: Expr, factor: int, amount: int) -> Expr:
    """`factor*e + amount`."""
    if factor == 1:
        return e if amount == 0 else _sum(terms_of(e), e.coefs, e.const + amount)
    if factor == 0:
        return constant(amount)
    coefs = [mul(factor, coef) for coef in e.coefs]
    return _sum(terms_of(e), coefs, mul(factor, e.const) + amount)


def shrink(e: Expr, divisor: int) -> Expr:
    """`e // divisor`, where the divisor divides every coefficient but perhaps the constant."""
    if divisor == 1:
        return e
    return _sum(terms_of(e), [coef // divisor for coef in e.coefs], e.const // divisor)


def total(operands: list[Expr]) -> Expr:
    """The sum of any number of operands."""
    result = Terms()
    for operand in operands:
        result.add(operand, 1)
    return result.build()


def content(e: Expr) -> int:
    """The greatest common divisor of the coefficients, leaving out the constant."""
    common = 0
    for coef in e.coefs:
        common = gcd(common, coef)
        if common == 1:
            break
    return common


def key_of(e: Expr) -> Expr:
    """The `key` in `e == key_scale(e)*key + e.const`, shared by all affine images of `e`."""
    if e.op != SUM:
        return e
    if len(e.args) == 1:
        return e.args[0]
    key = e.cached_key
    if key is None:
        factor = key_scale(e)
        if factor == 1 and e.const == 0:
            return e
        key = _sum(e.args, e.coefs if factor == 1 else [coef // factor for coef in e.coefs], 0)
        e.cached_key = key
    return key


def key_scale(e: Expr) -> int:
    return content(e) if e.coefs[0] > 0 else -content(e)


def _merged(a: list[Expr], b: list[Expr]) -> list[Expr]:
    if not a or not b:
        return a or b
    if len(a) + len(b) > MAX_EXPONENT:
        raise LimitError(f"a product has more than {MAX_EXPONENT} symbolic factors")
    if a[-1].hash <= b[0].hash:
        return a + b
    result: list[Expr] = []
    taken = 0
    for factor in a:
        while taken < len(b) and b[taken].hash < factor.hash:
            result.append(b[taken])
            taken += 1
        result.append(factor)
    while taken < len(b):
        result.append(b[taken])
        taken += 1
    return result


def _term(factors: list[Expr]) -> Expr:
    if not factors:
        return ONE
    return factors[0] if len(factors) == 1 else atom(PRODUCT, factors)


def from_factors(factors: list[Expr]) -> Expr:
    """The product of some of one term's atoms, still in order."""
    for factor in factors:
        if factor.op == GROUP:
            return product([f.args[0] if f.op == GROUP else f for f in factors])
    return _term(factors)


def _expand(a: Expr, b: Expr) -> Expr:
    result = Terms()
    if a.const != 0:
        result.add(b, a.const)
    for i in range(len(a.coefs)):
        term, coef = a.term(i), a.coefs[i]
        if b.const != 0:
            result.add_term(term, mul(coef, b.const))
        factors = factors_of(term)
        for j in range(len(b.coefs)):
            result.add_term(_term(_merged(factors, factors_of(b.term(j)))), mul(coef, b.coefs[j]))
    return result.build()


def multiply(a: Expr, b: Expr) -> Expr:
    if a.op == CONST:
        return scale(b, a.const)
    return scale(a, b.const) if b.op == CONST else product([a, b])


def product(operands: list[Expr]) -> Expr:
    """The product of any number of operands."""
    coef = 1
    atoms: list[Expr] = []
    sums: list[Expr] = []
    for operand in operands:
        if operand.op == CONST:
            coef = constant(mul(coef, operand.const)).const  # refuses a runaway integer early
        elif size(operand) == 1:
            if operand.coefs[0] != 1:
                coef = constant(coef * operand.coefs[0]).const
            atoms = _merged(atoms, factors_of(operand.term(0)))
        else:
            sums.append(operand)
    if coef == 0:
        return ZERO
    if sums and not _expands(atoms, sums):
        for operand in sums:
            common = gcd(content(operand), operand.const) * (1 if operand.coefs[0] > 0 else -1)
            coef = constant(coef * common).const
            atoms = _merged(atoms, [atom(GROUP, [shrink(operand, common)])])
        sums = []
    result = scale(_term(atoms), coef)
    for operand in sums:
        result = scale(operand, result.const) if result.op == CONST else _expand(result, operand)
    return result


def _expands(atoms: list[Expr], sums: list[Expr]) -> bool:
    for factor in atoms:
        if factor.op == GROUP:
            return False
    count = 1
    for operand in sums:
        count *= size(operand)
        if count > MAX_EXPANSION:
            return len(sums) == 1
    return True
