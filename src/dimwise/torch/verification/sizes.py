"""Selects the sizes at which `verify` compares: boundaries, random sizes, or all of a region."""

import itertools
import math
from collections.abc import Iterable, Iterator
from random import Random

from dimwise import Expr
from dimwise.expr.node import AND
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.domain.size_set import Point, SizeSet

_MAX_EXHAUSTIVE_POINTS = 64
_RANDOM_POINT_COUNT = 8


def deduplicate_points(points: Iterable[Point | None]) -> list[Point]:
    """Returns the distinct items of `points` that are not None, in order."""
    return list({tuple(sorted(p.items())): p for p in points if p is not None}.values())


def limit_domain(spec: DynamicShapeSpec, points: Iterable[Point | None]) -> SizeSet:
    """Returns the sizes of `spec`, with each unbounded range cut past the example and `points`."""
    points = deduplicate_points(points)
    limits = [
        s <= max(4 * spec.example[s.name], *(2 * point[s.name] for point in points), 4)
        for s, (_, upper) in spec.ranges.items()
        if upper is None
    ]
    return spec.region.create_subset(*limits)


def _find_corners(size_set: SizeSet, symbols: Iterable[Expr]) -> Iterator[Point | None]:
    """Yields the smallest point of `size_set`, then one that maximizes each of `symbols`."""
    yield size_set.find_extreme_point()
    for symbol in symbols:
        yield size_set.find_extreme_point(maximized=[symbol])


def select_boundary_points(domain: SizeSet, conditions: list[Expr]) -> list[Point]:
    """Returns the bounds of `domain`, and the boundaries of each of `conditions`.

    For `1 <= n <= 24` and the condition `n > 20`, `n` is 1, 24, 2, 21 and 20.
    """
    points = [*_find_corners(domain, domain.ranges), domain.find_extreme_point(preferred_minimum=2)]
    for condition in conditions:
        region = domain.create_subset(condition)
        points += _find_corners(region, condition.free_symbols)
        points.append(region.find_extreme_point(preferred_minimum=2))
    conjuncts = [p for c in conditions for p in (c.args if c.op == AND else [c]) if p.free_symbols]
    for predicate in dict.fromkeys(p for conjunct in conjuncts for p in (conjunct, ~conjunct)):
        points += _find_corners(domain.create_subset(predicate), predicate.free_symbols)
    return deduplicate_points(points)


def enumerate_points(region: SizeSet, max_count: int) -> list[Point] | None:
    """Returns every point of `region`; None if its bounding box has more than `max_count`."""
    box = region.bounding_box
    axes = [range(lower or 0, upper + 1) for lower, upper in box.values() if upper is not None]
    if len(axes) < len(box) or math.prod(axis.stop - axis.start for axis in axes) > max_count:
        return None
    names = [symbol.name for symbol in box]
    points = (dict(zip(names, values)) for values in itertools.product(*axes))
    return [] if region.is_empty else list(filter(region.has_point, points))


def sample_points(domain: SizeSet, seed: int) -> list[Point]:
    """Returns every point of a small bounded `domain`, or else random points drawn with `seed`.

    Each size is log-uniform, so that most points are cheap to run.
    """
    if (points := enumerate_points(domain, _MAX_EXHAUSTIVE_POINTS)) is not None:
        return points
    generator, points = Random(seed), []
    for _ in range(100 * _RANDOM_POINT_COUNT):
        point = {}
        for symbol, (lower, upper) in domain.bounding_box.items():
            value_count = (upper or 0) - (lower or 0) + 1
            # The shift by 4 spreads the draws that would repeat the smallest sizes.
            offset = int(4 * (value_count / 4 + 1) ** generator.random()) - 4
            point[symbol.name] = (lower or 0) + min(offset, value_count - 1)
        if domain.has_point(point) and point not in points:
            points.append(point)
        if len(points) == _RANDOM_POINT_COUNT:
            break
    return points
