"""Sets of sizes, with two main queries: find a point, and prove a predicate at every point."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from dimwise import Context, DimwiseError, Expr, Range, to_function
from dimwise.expr.logic import all_of, negation
from dimwise.expr.node import FLOAT, TRUE
from dimwise.expr.traversal import divisors_of

type Point = dict[str, int]
"""A value for each declared size, by name."""

_MAX_ENUMERATED_POINTS = 2_000_000


def evaluate_at_point(expression: Expr, point: Point) -> int | float | bool | None:
    """Returns the value of `expression` at `point`, or None if it is undefined there."""
    values = {symbol.name: point[symbol.name] for symbol in expression.free_symbols}
    try:
        value: int | float | bool = expression.evaluate(values)
    except DimwiseError:
        return None
    return value


def format_point(point: Point) -> str:
    """Returns `point` as text, such as `n=4, m=2`."""
    return ", ".join(f"{name}={value}" for name, value in point.items())


class SizeSet:
    """An immutable set of points."""

    def __init__(self, ranges: Mapping[Expr, Range], facts: Iterable[Expr] = ()) -> None:
        """Creates the set of points within `ranges` that satisfy all of `facts`."""
        self.ranges = ranges
        self.facts = tuple(fact for fact in facts if fact is not TRUE)
        self._proof_cache: dict[Expr, bool] = {}

    def create_subset(self, *facts: Expr) -> SizeSet:
        """Returns the subset that also satisfies `facts`."""
        return SizeSet(self.ranges, self.facts + facts)

    @cached_property
    def condition(self) -> Expr:
        """The conjunction of the facts."""
        return all_of(list(self.facts))

    @cached_property
    def context(self) -> Context | None:
        """A context with the ranges and facts, or None if they contradict each other."""
        context = Context()
        for symbol, (lower, upper) in self.ranges.items():
            context.declare(symbol, lower, upper)
        return context if all(map(context.prover.try_assume, self.facts)) else None

    def compute_bounds(self, expression: Expr) -> Range:
        """Returns bounds of `expression` on this set; 0 to 0 if the facts are contradictory."""
        return Range(0, 0) if self.context is None else self.context.bounds(expression)

    def simplify_expression(self, expression: Expr) -> Expr:
        """Returns a simpler expression that equals `expression` on this set."""
        return expression if self.context is None else self.context.simplify(expression)

    @cached_property
    def bounding_box(self) -> dict[Expr, Range]:
        """The bounding box: the bounds of each symbol on this set."""
        return {symbol: self.compute_bounds(symbol) for symbol in self.ranges}

    def has_point(self, point: Point) -> bool:
        """Returns whether `point`, which must be within the ranges, satisfies the facts."""
        return bool(evaluate_at_point(self.condition, point))

    @cached_property
    def _witness(self) -> Point | bool:
        """A point of the set; else False if the set is proved empty, and True if unknown."""
        if self.context is None:
            return False
        if (witness := self.context.witness()) is not None:
            return self._complete_point(witness)
        if SizeSet(self.ranges)._run_prover(negation(self.condition)):
            return False
        return self._enumerate_points()

    def _complete_point(self, values: Mapping[str, int]) -> Point:
        """Returns `values` with each missing symbol at its lower bound."""
        return {s.name: values.get(s.name, lower or 0) for s, (lower, _) in self.ranges.items()}

    def _run_prover(self, predicate: Expr) -> bool:
        """Returns whether the prover alone, with no enumeration, proves `predicate`."""
        return self.context is None or self.context.proves(predicate)

    def _enumerate_points(self) -> Point | bool:
        """Returns the first point of the set, False if it has none, or True if the box is too big.

        This decides conditions that the prover cannot, such as those on floats.
        """
        symbols = self.condition.free_symbols
        bounds = [self.bounding_box[symbol] for symbol in symbols]
        axes = [range(lower or 0, upper + 1) for lower, upper in bounds if upper is not None]
        if len(axes) < len(symbols) or math.prod(map(len, axes)) > _MAX_ENUMERATED_POINTS:
            return True
        is_member = to_function(self.condition, symbols, undefined=True)
        for values in itertools.product(*axes):
            if is_member(*values):
                return self._complete_point({s.name: value for s, value in zip(symbols, values)})
        return False

    @property
    def is_empty(self) -> bool:
        """Whether the set is proved to have no point."""
        return self._witness is False

    @property
    def point(self) -> Point | None:
        """A point of the set, or None if none was found."""
        return self._witness if isinstance(self._witness, dict) else None

    def can_prove(self, predicate: Expr) -> bool:
        """Returns whether `predicate` is proved to be defined and true at every point."""
        if predicate is TRUE:
            return True
        if predicate not in self._proof_cache:
            if self.point is not None and not evaluate_at_point(predicate, self.point):
                self._proof_cache[predicate] = False
            else:
                self._proof_cache[predicate] = self.can_prove_defined(predicate) and (
                    self._run_prover(predicate) or self.create_subset(negation(predicate)).is_empty
                )
        return self._proof_cache[predicate]

    def can_prove_defined(self, expression: Expr) -> bool:
        """Returns whether each divisor in `expression` is proved nonzero at every point."""
        return all(self.can_prove(divisor != 0) for divisor in divisors_of(expression))

    def _substitute_constants(self, expression: Expr) -> Expr:
        """Returns `expression` with each symbol that has a single value replaced by that value."""
        bounds = {symbol: self.bounding_box[symbol] for symbol in expression.free_symbols}
        constants = {symbol: lower for symbol, (lower, upper) in bounds.items() if lower == upper}
        return expression.substitute(constants)

    def can_prove_equal(self, left: Expr, right: Expr) -> bool:
        """Returns whether `left` and `right` are proved to have the same value at every point."""
        if left is right:
            return True
        if left.sort != right.sort or not (
            self.can_prove_defined(left) and self.can_prove_defined(right)
        ):
            return False
        if left.sort != FLOAT:
            return self.can_prove(left == right)
        try:  # `==` does not distinguish -0.0 from 0.0
            return self._substitute_constants(left) is self._substitute_constants(right)
        except DimwiseError:
            return False

    def find_extreme_point(
        self, *, preferred_minimum: int = 0, maximized: Iterable[Expr] = ()
    ) -> Point | None:
        """Returns the point that maximizes the symbols in `maximized`, then minimizes the others.

        Each size is at least `preferred_minimum` where the set allows it.
        Returns None if no point is found.
        """
        region, maximized = self, set(maximized)
        for symbol in self.ranges if preferred_minimum else ():
            if (self.ranges[symbol].lower or 0) < preferred_minimum:
                region = region._try_fact(symbol >= preferred_minimum) or region
        for symbol in sorted(self.ranges, key=lambda symbol: symbol not in maximized):
            region = region._minimize_symbol(symbol, -1 if symbol in maximized else 1)
        return region.point

    def _try_fact(self, fact: Expr) -> SizeSet | None:
        """Returns the subset that satisfies `fact`, or None if no point of it is found."""
        region = self.create_subset(fact)
        return None if region.point is None else region

    def _minimize_symbol(self, symbol: Expr, sign: int) -> SizeSet:
        """Returns the subset on which `sign * symbol` is minimal, found by binary search."""
        bound = self.compute_bounds(symbol)[0 if sign > 0 else 1]
        if self.point is None or bound is None:
            return self
        low, high = sign * bound, sign * self.point[symbol.name]
        middle = low  # the bound is nearly always attained
        while low < high:
            region = self._try_fact(sign * symbol <= middle)
            if region is None or region.point is None:
                low = middle + 1
            else:
                high = sign * region.point[symbol.name]
            middle = (low + high) // 2
        return self._try_fact(symbol == sign * high) or self
