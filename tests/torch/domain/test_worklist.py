"""Pruned guards and uncovered regions, against enumeration."""

import random

import pytest

import dimwise as dw
from dimwise.torch.domain.size_set import SizeSet, evaluate_at_point
from dimwise.torch.domain.worklist import CoverageWorklist, Guard, prune_guards

SPACE = SizeSet({dw.parse("n"): dw.Range(0, 12), dw.parse("m"): dw.Range(0, 6)})
POINTS = [{"n": n, "m": m} for n in range(13) for m in range(7)]
TEMPLATES = ["n > {}", "n != {}", "m <= {}", "n % 2 == {} % 2", "n + m > {}", "m * m != {}"]
TEMPLATES += ["n // m >= {}", "n % (m - 1) != {}", "n * 0.7 > {}", "n >= 2 and m != {}"]


def is_admitted(guards, point):
    return all(evaluate_at_point(guard.predicate, point) for guard in guards)


def test_implied_guards_are_dropped_and_lines_are_kept():
    texts = ["n > 2", "n > 8 and m < 4", "n != 5"]
    guards = [Guard(dw.parse(text), f"line {index}") for index, text in enumerate(texts)]
    pruned = {guard.predicate: guard.line for guard in prune_guards(SPACE, guards)}
    assert pruned == {dw.parse("n > 8"): "line 1", dw.parse("m < 4"): "line 1"}


@pytest.mark.parametrize("seed", range(4))
def test_a_path_and_its_uncovered_regions_partition_the_space(seed):
    generator = random.Random(seed)
    for _ in range(25):
        texts = [text.format(generator.randint(0, 5)) for text in generator.sample(TEMPLATES, 4)]
        guards = [Guard(dw.parse(text)) for text in texts]
        pruned, worklist = prune_guards(SPACE, guards), CoverageWorklist(SPACE)
        if not any(is_admitted(guards, point) for point in POINTS):
            continue
        worklist.mark_covered(pruned)
        conditions = [region.condition for region in worklist.list_uncovered_regions()]
        for point in POINTS:
            expected = is_admitted(guards, point)
            assert is_admitted(pruned, point) == expected, (texts, point)
            region_count = sum(bool(evaluate_at_point(c, point)) for c in conditions)
            assert region_count == (not expected), (texts, point)
