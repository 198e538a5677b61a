"""Facts as linear constraints, with each atom and each product of atoms as an unknown."""

from typing import Final, final

from dimwise.errors import DivisionByZeroError, LimitError, UndefinedError
from dimwise.expr.division import expand_remainders
from dimwise.expr.factoring import without
from dimwise.expr.integers import gcd, is_too_large, mul
from dimwise.expr.limits import MAX_BITS
from dimwise.expr.node import CONST, DIV, GROUP, MOD, PRODUCT, Expr
from dimwise.expr.polynomial import (
    affine,
    content,
    factors_of,
    from_factors,
    has_term,
    multiply,
    scale,
    shift,
    shrink,
    subtract,
    terms_of,
)
from dimwise.prove.facts import Facts
from dimwise.prove.interval import EVERYTHING, Interval
from dimwise.prove.lemmas import between_quotients, lemmas_of
from dimwise.prove.simplex import Tableau

_TERM_COST: Final = 60
_OVERDRAFT: Final = 20_000
_MAX_NEW_PRODUCTS: Final = 8
_DISTANT: Final = 1 << 16
"""A product of two limits past this says next to nothing, in numbers that slow every pivot."""


def _cost(term: Expr) -> int:
    return _TERM_COST * (1 + len(term.args) // 16)


@final
class Relaxation:
    """Every expression given to it must be defined. `feasible` is cleared for good on a clash."""

    def __init__(self, facts: Facts, tableau: Tableau) -> None:
        self.facts = facts
        self.tableau = tableau
        self.feasible = True
        self.unknowns: dict[Expr, int] = {}
        # Terms with an unknown or with a remainder in them, and the range last required of each.
        self.tracked: dict[Expr, Interval] = {}
        self.fresh: list[Expr] = []
        self.required: set[Expr] = set()
        # The constraints that are worth multiplying by a factor.
        self.sources: list[Expr] = []

    def copy(self) -> Relaxation:
        other = Relaxation(self.facts, self.tableau.copy())
        other.unknowns = self.unknowns.copy()
        other.tracked = self.tracked.copy()
        other.required = self.required.copy()
        other.sources = self.sources.copy()
        return other

    def _track(self, term: Expr) -> None:
        if term not in self.tracked:
            self.tracked[term] = EVERYTHING
            self.fresh.append(term)

    def _linear(self, p: Expr) -> Expr:
        """`p` over terms that all have an unknown."""
        linear = expand_remainders(p)
        if linear is not p:
            for term in terms_of(p):
                self._track(term)
        for term in terms_of(linear):
            if term not in self.unknowns:
                self.unknowns[term] = self.tableau.new_unknown()
                self._track(term)
        return linear

    def define(self, p: Expr) -> int:
        """A new unknown that equals `p`."""
        linear = self._linear(p)
        unknowns = [self.unknowns[term] for term in terms_of(linear)]
        return self.tableau.define(unknowns, linear.coefs, linear.const)

    def require(self, p: Expr, *, is_source: bool) -> bool:
        """Adds `p >= 0`, and says whether that is new."""
        if self.tableau.effort.steps < -_OVERDRAFT:  # leaving a constraint out is always safe
            return False
        linear = self._linear(p)
        if linear.op == CONST:
            self.feasible &= linear.const >= 0
            return linear.const < 0
        linear = shrink(linear, content(linear))
        if linear in self.required:
            return False
        self.required.add(linear)
        if is_source and len(linear.coefs) > 1:
            self.sources.append(linear)
        self.feasible = self.feasible and self.tableau.restrict(self.define(linear))
        return True

    def refresh(self) -> None:
        """Looks at every term again, as the facts have grown."""
        self.fresh = list(self.tracked)

    def complete(self) -> None:
        """Adds the ranges and definitions of the terms met so far, and of those that they hold."""
        effort = self.tableau.effort
        while self.fresh and self.feasible and effort.steps > 0:
            term = self.fresh.pop()
            effort.steps -= _cost(term)
            self._describe(term)

    def _describe(self, term: Expr) -> None:
        ranges = self.facts.ranges
        before, values = self.tracked[term], ranges.of(term)
        self.tracked[term] = values
        self._linear(term)
        if values.has_lo and not before.at_least(values.lo):
            self.require(shift(term, -values.lo), is_source=term.op == MOD)
        if values.has_hi and not before.at_most(values.hi):
            self.require(affine(term, -1, values.hi), is_source=term.op == MOD)
        if term.op == PRODUCT:
            for factor in term.args:
                self._track(factor)
        elif term.args:
            for lemma in lemmas_of(ranges, term, term):
                self.require(lemma, is_source=True)
            if term.op == DIV and before is EVERYTHING:
                for other in list(self.unknowns):
                    for lemma in between_quotients(term, other):
                        self.require(lemma, is_source=True)
        if term.op != GROUP:
            gap = subtract(term, self.restated(term))
            if gap.op != CONST:
                self.require(gap, is_source=False)
                self.require(scale(gap, -1), is_source=False)

    def restated(self, term: Expr) -> Expr:
        """An equal expression. A fixed value would say nothing new of the term's operands."""
        rewriter = self.facts.rewriter
        if not self.facts.ranges.of(term).is_point():
            return rewriter.rewrite(term)
        try:
            return rewriter.unfold(term)
        except DivisionByZeroError, UndefinedError:
            return term

    def multiply_constraints(self, vertex: Vertex) -> bool:
        """Adds products of two constraints that the vertex breaks; says whether there were any."""
        ranges = self.facts.ranges
        lemmas: list[Expr] = []
        tried: set[Expr] = set()
        for whole in list(self.unknowns):
            if whole.op != PRODUCT or len(lemmas) >= _MAX_NEW_PRODUCTS:
                continue
            for part in self.unknowns:
                left = None
                if part is not whole and part.mask & whole.mask == part.mask:
                    left = without(whole.args, factors_of(part))
                if left is None:
                    continue
                factor = from_factors(left)
                if vertex.scaled(whole) * vertex.scale == vertex.scaled(part) * vertex.scaled(
                    factor
                ):
                    continue
                constraints = range_constraints(part, ranges.of(part))
                constraints += [s for s in self.sources if has_term(s, part)]
                for multiplier in range_constraints(factor, ranges.of(factor)):
                    for constraint in constraints:
                        if min(multiplier.const, constraint.const) > _DISTANT:
                            continue
                        self.tableau.effort.steps -= _cost(whole)
                        if self.tableau.effort.steps < -_OVERDRAFT:
                            return False
                        lemma = multiply(constraint, multiplier)
                        if lemma not in tried and vertex.scaled(lemma) < 0:
                            tried.add(lemma)
                            lemmas.append(lemma)
        added = False
        for lemma in lemmas:
            added |= self.require(lemma, is_source=False)
        return added


def range_constraints(e: Expr, values: Interval) -> list[Expr]:
    constraints = [shift(e, -values.lo)] if values.has_lo else []
    if values.has_hi:
        constraints.append(affine(e, -1, values.hi))
    return constraints


@final
class Vertex:
    """The values at a vertex, all multiplied by `scale` to make them integers."""

    def __init__(self, unknowns: dict[Expr, int], tableau: Tableau) -> None:
        self.scale = 1
        self.fractional: list[Expr] = []
        for term, unknown in unknowns.items():
            top, bottom = tableau.value(unknown)
            if top % bottom != 0:
                self.fractional.append(term)
                self.scale *= bottom // gcd(self.scale, bottom)
        self.values: dict[Expr, int] = {}
        for term, unknown in unknowns.items():
            top, bottom = tableau.value(unknown)
            self.values[term] = mul(self.scale, top) // bottom

    def scaled(self, p: Expr) -> int:
        """The value of a polynomial. A term with no unknown is estimated from its atoms."""
        p = expand_remainders(p)
        total = mul(p.const, self.scale)
        for index in range(len(p.coefs)):
            term = p.term(index)
            value = self.values.get(term)
            if value is None:
                value = self.scale
                for factor in factors_of(term):
                    value = value * self.values.get(factor, 0) // self.scale
                    if is_too_large(value):
                        raise LimitError(f"a value has more than {MAX_BITS} bits")
            total += mul(p.coefs[index], value)
        return total

    def floor(self, p: Expr) -> int:
        return self.scaled(p) // self.scale
