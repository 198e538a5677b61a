import itertools
import random

import pytest

import dimwise as dw
from dimwise.shapes.domain import requirements
from dimwise.shapes.pruning import prune_guards
from support.scale import SEED, cases


def pruned(*guards, low=0):
    ctx = dw.Context()
    for name in "abc":
        ctx.symbol(name, min=low)
    before = [str(fact) for fact in ctx.facts]
    result = [str(guard) for guard in prune_guards(ctx, [ctx.parse(text) for text in guards])]
    assert [str(fact) for fact in ctx.facts] == before
    return result


@pytest.mark.parametrize(
    ("guards", "expected"),
    [
        (["a >= 0"], []),
        (["a > 2", "b > 1", "a > 7", "a > 7"], ["b >= 2", "a >= 8"]),
        (["a % 2 == 0", "a % 8 == 0"], ["a % 8 == 0"]),
        (["a < c", "a < b", "b < c"], ["a < b", "b < c"]),
        (["a == b", "b == c", "a == c"], ["b == c", "a == c"]),
        (["b != 0", "a // b > 0"], ["b != 0", "a//b >= 1"]),
        (["b != 0", "a // b > 0", "b > 4"], ["b >= 5", "a//b >= 1"]),
        (["b != 0", "a >= 1", "a // b > 0", "a // b > 2"], ["b != 0", "a//b >= 3"]),
        (["a >= 1", "a // b > 2"], ["a//b >= 3"]),
        (["a // b >= 0"], ["a//b >= 0"]),
        (["c >= 1", "b >= c", "a // b > 0"], ["c >= 1", "c <= b", "a//b >= 1"]),
    ],
)
def test_only_needed_guards_stay(guards, expected):
    assert pruned(*guards) == expected


def test_a_guard_that_divides_may_itself_protect():
    guards = ["b != 0", "a//b != 0", "c//(a//b) >= 1"]
    assert pruned(*guards, low=None) == guards


def outcome(guards, point):
    try:
        return all(guard.evaluate(point) for guard in guards)
    except ZeroDivisionError, dw.UndefinedError:
        return None


@pytest.mark.parametrize(
    "text",
    [
        "a // (b % c)",
        "a // b if c > 0 else a % c",
        "a > 0 or a // b > 0 or b // c > 0",
        "a > 0 and b / c > 0.5",
        "2**a + sqrt(b) + log(c)",
    ],
)
def test_requirements_hold_exactly_where_there_is_a_value(text):
    e = dw.parse(text)
    for values in itertools.product(range(-2, 3), repeat=3):
        point = dict(zip("abc", values))
        assert outcome(requirements(e), point) is (outcome([e], point) is not None)


def random_guard(rng):
    x, y, z = (rng.choice("abc") for _ in range(3))
    k = rng.choice([2, 3, 4])
    left = rng.choice([x, x, f"{x} + {y}", f"{x} % {k}", f"{x} // {y}", f"{x} % {y}", f"{x}*{y}"])
    right = rng.choice([0, 0, rng.randint(-3, 4), z])
    return dw.parse(f"{left} {rng.choice(['<', '<=', '>', '>=', '!=', '!=', '=='])} {right}")


@pytest.mark.fuzz
def test_pruned_guards_admit_the_same_points_and_stay_protected():
    rng = random.Random(SEED)
    box = [dict(zip("abc", values)) for values in itertools.product(range(-2, 4), repeat=3)]
    dropped = 0
    for _ in range(cases(60)):
        ctx = dw.Context()
        for name in "abc":
            ctx.symbol(name, -2, 3)
        hint = rng.choice(box)
        guards = [g for g in (random_guard(rng) for _ in range(12)) if outcome([g], hint)]
        kept = prune_guards(ctx, guards)
        dropped += len(guards) - len(kept)
        before = [outcome(guards, point) for point in box]
        after = [outcome(kept, point) for point in box]
        assert [bool(x) for x in before] == [bool(x) for x in after], (guards, kept)
        assert None in before or None not in after, (guards, kept)
    assert dropped > 0
