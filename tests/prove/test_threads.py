"""Threads that share a context."""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dimwise as dw


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def elsewhere(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result(timeout=60)


def test_answers_are_right(pool):
    ctx, numbers = dw.Context(), random.Random(1)
    ctx.assume("0 <= a <= 20 and 1 <= b <= 20 and a + b <= 30")
    points = [(a, b) for a in range(21) for b in range(1, 21) if a + b <= 30]

    def text(depth):
        if not depth:
            return numbers.choice(["a", "b", str(numbers.randint(1, 9))])
        sign = numbers.choice(["+", "-", "*", "//", "%"])
        return f"({text(depth - 1)} {sign} {text(numbers.randrange(depth))})"

    questions = {}
    while len(questions) < 150:
        with contextlib.suppress(ZeroDivisionError):
            function = eval("lambda a, b: " + (e := text(3)))
            questions[e] = min(function(*point) for point in points)

    def ask(e):
        with ctx.assuming("a >= 15"):
            ctx.simplify(e)
        lower = ctx.bounds(e).lower
        return not ctx.decide(f"{e} > {questions[e]}") and (lower is None or lower <= questions[e])

    assert all(pool.map(ask, questions))


def test_a_scope_belongs_to_its_thread():
    ctx = dw.Context()
    n = ctx.symbol("n", min=0)

    def same_loop():
        with ctx.loop("i", 3) as i:
            return ctx.bounds(i)

    with ctx.assuming(n >= 64), ctx.loop("i", 10) as i:
        assert elsewhere(lambda: (ctx.decide(n >= 64), len(ctx.facts))) == (None, 1)
        assert elsewhere(same_loop) == (0, 2)
        elsewhere(lambda: ctx.symbol("i", 0, 1))
        assert ctx.bounds(i) == (0, 9) and ctx.decide(n >= 64)
        with pytest.raises(dw.InputError, match="no scope"):
            elsewhere(ctx.pop)
    assert ctx.bounds(i) == (0, 1)


def test_a_scope_ends_with_its_thread():
    ctx = dw.Context()
    for _ in range(20):  # thread ids are reused
        assert elsewhere(lambda: ctx.decide("n >= 64")) is None
        elsewhere(lambda: (ctx.push(), ctx.assume("n >= 64")))


def test_a_scope_may_be_left_on_another_thread():
    ctx = dw.Context()

    def generator():
        with ctx.assuming("n >= 64"):
            yield

    next(inside := generator())
    assert ctx.decide("n >= 64")
    elsewhere(inside.close)
    assert ctx.decide("n >= 64") is None
    with pytest.raises(dw.InputError, match="thread"):
        elsewhere(ctx.assuming("n >= 64").__enter__)


def test_facts_outside_scopes_reach_every_thread():
    ctx = dw.Context()
    with ctx.assuming("n <= 3"):
        elsewhere(lambda: (ctx.assume("n >= 8"), ctx.assume_lazily(["m >= n + n//2"])))
        assert ctx.decide("n <= 3")
    assert ctx.decide("m >= 12") and elsewhere(lambda: ctx.decide("m >= 12"))


def test_of_facts_that_contradict_each_other_one_wins(pool):
    def fix(ctx, value):
        with contextlib.suppress(dw.ContradictionError):
            ctx.assume(f"n == {value}")
            return value

    for _ in range(100):
        ctx = dw.Context()
        (winner,) = [value for value in pool.map(fix, [ctx] * 4, range(1, 5)) if value]
        assert set(pool.map(ctx.bounds, "nnnn")) == {ctx.bounds("n")} == {(winner, winner)}
