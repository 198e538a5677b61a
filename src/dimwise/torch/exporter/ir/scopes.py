"""The set of sizes and loop indices at which a block runs."""

from collections.abc import Iterable, Mapping

from dimwise import Expr, Range
from dimwise.expr.node import TRUE
from dimwise.torch.domain.size_set import Point, SizeSet


class Scope(SizeSet):
    """A `SizeSet` that shares its subsets, as each layer of a model repeats the same queries.

    It proves nothing about a data symbol.
    """

    def __init__(self, ranges: Mapping[Expr, Range], facts: Iterable[Expr] = ()) -> None:
        """Creates the set of points within `ranges` that satisfy all of `facts`."""
        super().__init__(ranges, facts)
        self._subsets: dict[tuple[Expr, ...], Scope] = {}
        self._points: dict[int, Point | None] = {}

    def create_subset(self, *facts: Expr) -> Scope:
        """Returns the subset that also satisfies `facts`."""
        facts = tuple(fact for fact in facts if fact is not TRUE)
        if facts and facts not in self._subsets:
            self._subsets[facts] = Scope(self.ranges, self.facts + facts)
        return self._subsets[facts] if facts else self

    def add_index(self, index: Expr, trip_count: Expr) -> Scope:
        """Returns this set with the symbol `index`, from 0 to `trip_count - 1`."""
        upper = self.compute_bounds(trip_count).upper
        ranges = {**self.ranges, index: Range(0, None if upper is None else upper - 1)}
        return Scope(ranges, (*self.facts, index < trip_count))

    def has_symbols(self, expression: Expr) -> bool:
        """Returns whether each symbol of `expression` is a size or an index of this set."""
        return all(symbol in self.ranges for symbol in expression.free_symbols)

    def can_prove(self, predicate: Expr) -> bool:
        """Returns whether `predicate` is proved to be defined and true at every point."""
        if (known := self._proof_cache.get(predicate)) is not None:
            return known
        return self.has_symbols(predicate) and super().can_prove(predicate)

    def can_prove_equal(self, left: Expr, right: Expr) -> bool:
        """Returns whether `left` and `right` are proved to have the same value at every point."""
        return left is right or (
            self.has_symbols(left)
            and self.has_symbols(right)
            and super().can_prove_equal(left, right)
        )

    def simplify_expression(self, expression: Expr) -> Expr:
        """Returns a simpler expression that equals `expression` on this set."""
        return (
            super().simplify_expression(expression) if self.has_symbols(expression) else expression
        )

    def find_extreme_point(
        self, *, preferred_minimum: int = 0, maximized: Iterable[Expr] = ()
    ) -> Point | None:
        """As in `SizeSet`, but searches only the symbols that a fact constrains."""
        if maximized := list(maximized):
            return super().find_extreme_point(
                preferred_minimum=preferred_minimum, maximized=maximized
            )
        if preferred_minimum not in self._points:
            constrained = set(self.condition.free_symbols)
            ranges = {s: bounds for s, bounds in self.ranges.items() if s in constrained}
            point = SizeSet(ranges, self.facts).find_extreme_point(
                preferred_minimum=preferred_minimum
            )
            defaults = {
                s.name: max(
                    lower or 0,
                    preferred_minimum if upper is None else min(preferred_minimum, upper),
                )
                for s, (lower, upper) in self.ranges.items()
            }
            self._points[preferred_minimum] = None if point is None else defaults | point
        return self._points[preferred_minimum]
