"""Finds a point that no path covers yet, or proves that there is none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tqdm.auto import tqdm

from dimwise import Expr
from dimwise.expr.logic import negation
from dimwise.expr.node import AND
from dimwise.expr.traversal import divisors_of
from dimwise.shapes import pruning
from dimwise.torch.domain.size_set import Point, SizeSet, format_point


@dataclass(frozen=True, eq=False)
class Guard:
    """A predicate on the sizes that a trace assumed."""

    predicate: Expr
    line: str = ""
    """`file.py:12: if n > 8:`; empty if no line of the model created the guard."""
    specialized_size: Expr | None = None
    """The expression that the guard specializes to one value, if any."""
    is_from_operator: bool = False
    """Whether a torch operator created the guard, and not the model's own Python code."""


@dataclass(frozen=True, eq=False)
class Uncovered:
    """A set of sizes that no path covers."""

    condition: Expr
    size: Point | None
    """A point of the set; None if none was found, but the set was not proved empty either."""
    line: str
    """The line of the model at which these sizes diverge from the traced paths."""

    def __str__(self) -> str:
        """Returns the condition, an example point and the source line."""
        example = (
            "no size found, but not proved empty"
            if self.size is None
            else f"as at {format_point(self.size)}"
        )
        return f"{self.condition}, {example}" + (f"\n      {self.line}" if self.line else "")


def prune_guards(space: SizeSet, guards: Iterable[Guard]) -> list[Guard]:
    """Returns irredundant guards that admit the same points of `space` as `guards`.

    Each guard is first split into its conjuncts, preceded by a guard that each divisor is nonzero,
    so that negating the results in order partitions the rest of `space`. A conjunct is skipped if
    it holds given the earlier ones: unlike the prover, a `SizeSet` decides predicates on floats.
    """
    conjuncts: dict[Expr, Guard] = {}
    region = space
    for guard in guards:
        predicate = guard.predicate
        nonzero_checks = [divisor != 0 for divisor in divisors_of(predicate)]
        for conjunct in nonzero_checks + (predicate.args if predicate.op == AND else [predicate]):
            if not region.can_prove(conjunct):
                conjuncts.setdefault(conjunct, replace(guard, predicate=conjunct))
                region = region.create_subset(conjunct)
    if space.context is None or region.context is None:
        return list(conjuncts.values())
    return [conjuncts[kept] for kept in pruning.prune_guards(space.context, list(conjuncts))]


def get_guard_lines(guards: Iterable[Guard]) -> tuple[str, ...]:
    """Returns the distinct source lines of `guards`, in order."""
    return tuple(dict.fromkeys(guard.line for guard in guards if guard.line))


class CoverageWorklist:
    """The uncovered points, as disjoint conjunctions, which are easy to prove and to read.

    For example, covering `[n > 8, n % 2 == 0]` leaves the two regions `n <= 8` and
    `n > 8 and n % 2 != 0`: one for each guard, on which that guard is the first to fail.
    """

    def __init__(self, space: SizeSet) -> None:
        """Creates a worklist in which all of `space` is uncovered."""
        self.space = space
        self._regions: list[tuple[SizeSet, list[Guard]]] = [(space, [])]
        self._first_specializations: dict[tuple[str, Expr], int] = {}

    def mark_covered(self, guards: list[Guard]) -> None:
        """Removes the points that satisfy all of `guards`."""
        regions = []
        for region, prefix in self._regions:
            if region.create_subset(*(guard.predicate for guard in guards)).is_empty:
                regions.append((region, prefix))
                continue
            for guard in guards:
                if not region.can_prove(guard.predicate):
                    negated = replace(guard, predicate=negation(guard.predicate))
                    regions.append((region.create_subset(negated.predicate), [*prefix, negated]))
                    region, prefix = region.create_subset(guard.predicate), [*prefix, guard]
        self._regions = regions

    def _find_next_point(self) -> Point | None:
        """Returns a small uncovered point. Sizes 0 and 1 come last: their traces cover least."""
        points = [region.find_extreme_point(preferred_minimum=2) for region, _ in self._regions]
        return min(
            (point for point in points if point is not None),
            key=lambda point: (sum(max(2 - n, 0) for n in point.values()), sum(point.values())),
            default=None,
        )

    def iterate_points(self, first_point: Point, description: str) -> Iterator[Point]:
        """Yields `first_point` and then uncovered points; the caller must cover each in turn.

        A long run shows a progress bar with `description`.
        """
        point: Point | None = first_point
        with tqdm(desc=description, unit=" traces", delay=5, leave=False, disable=None) as progress:
            while point is not None:
                progress.total = progress.n + len(self._regions)
                progress.set_postfix_str(format_point(point), refresh=False)
                yield point
                progress.update()
                point = self._find_next_point()

    def list_uncovered_regions(self) -> list[Uncovered]:
        """Returns the remaining regions, each with a pruned condition and its smallest point."""
        results = []
        for region, guards in self._regions:
            predicates = (guard.predicate for guard in prune_guards(self.space, guards))
            condition = SizeSet(self.space.ranges, predicates).condition
            line = next((guard.line for guard in reversed(guards) if guard.line), "")
            results.append(Uncovered(condition, region.find_extreme_point(), line))
        return results

    def detect_specialization(self, guards: list[Guard], max_value_count: int) -> str | None:
        """Returns an error message if one of `guards` specializes a size in every trace, or None.

        The size must have more than `max_value_count` uncovered values. `if n == 3` specializes `n`
        in one trace only; `range(n)` and `int(n)` specialize it to another value in each.
        """
        predicates = {guard.predicate for guard in guards}
        for guard in guards:
            if (size := guard.specialized_size) is None:
                continue
            value = self.space.create_subset(guard.predicate).compute_bounds(size).lower or 0
            first_value = self._first_specializations.setdefault((guard.line, size), value)
            if first_value == value or (size != first_value) in predicates:
                continue
            if self._count_values(size, max_value_count) > max_value_count:
                return (
                    f"this line turns {size} into a Python int, so that each of its "
                    f"values, more than {max_value_count}, would need a trace of its own:\n"
                    f"      {guard.line}"
                )
        return None

    def _count_values(self, expression: Expr, limit: int) -> int:
        """Returns the number of uncovered values of `expression`, capped at `limit + 1`."""
        values: set[int] = set()
        for region, _ in self._regions:
            region = region.create_subset(*(expression != value for value in values))
            while len(values) <= limit and (point := region.point) is not None:
                value = expression.evaluate({s: point[s.name] for s in expression.free_symbols})
                values.add(value)
                region = region.create_subset(expression != value)
        return len(values)
