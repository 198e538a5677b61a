import copy
import itertools
import operator
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

import dimwise as dw
from dimwise.queries.answer import Answerer
from dimwise.queries.schema import Query

SAMPLE = Path(__file__).parents[2] / "examples" / "queries.jsonl"


def given(facts):
    ctx = dw.Context()
    for fact in filter(None, facts.split(";")):
        ctx.assume(fact)
    return ctx


@pytest.mark.parametrize(
    ("facts", "claim", "answer"),
    [
        ("", "n//2 + (n + 1)//2 == n", True),
        ("n % 8 == 0", "n % 4 == 0", True),
        ("n % 8 == 0", "n % 16 == 0", None),
        ("n % 4 == 1; n % 6 == 3", "n % 12 == 9", True),
        ("a < b; b < c", "a < c", True),
        ("a + b >= 0; c - a >= 0", "b + c >= 0", True),
        ("a != b; a <= b", "a < b", True),
        ("a == 2*b + 1", "a == 4*c", False),
        ("0 <= i < m; 0 <= j < n", "i*n + j < m*n", True),
        ("0 <= i < m; 0 <= j <= n", "i*n + j < m*n", None),
        ("c >= 1", "p % c < c", True),
        ("c <= -1", "p % c > c", True),
        ("", "p % c < c", None),
        ("0 <= x < a*b; a >= 1", "x // a < b", True),
        ("a >= 2; b >= 2", "a*b == a", False),
        ("a >= 2; b >= 0", "a*b == 1", False),
        ("", "min(a, b)*max(a, b) == a*b", True),
        ("", "abs(a) >= a", True),
        ("a*b == 6", "a == oo and b == 2 or a == 2", None),
        ("4*a >= c*c; c >= 14", "a*a + (a if c <= a else b) <= 2500", None),
        ("b <= 1; c <= 2", "9*c + (c if c <= b else b) <= 19", True),
        ("a*b >= -2; b >= 5", "a >= 0", True),
        ("0 <= a <= 99", "int(a / 49 * 49.0) == a", None),
        ("m >= 1", "m*(n//4) <= 4*m*((n + 12)//16)", True),
        ("", "(n*n + n) % 2 == 0", True),
        ("", "n*n % 4 == 3", False),
        ("a >= 0; b >= 2", "a % (max(a, 0)*b) == 0", False),
        ("", "a*a >= 0", True),
        ("a == 1 or a == 4", "a != 2", True),
        ("a >= 0; a % b == 0", "a // b * b == a", True),
        ("b >= 0", "b != 0 and a // b * b <= a", None),
        ("b >= 0", "b == 0 or a % b < b", True),
        ("0 <= a <= 1000; 1 <= b <= 9", "int(a / b) == a // b", True),
        ("0 <= a; 1 <= b <= 9", "int(a / b) == a // b", None),
        ("-9 <= a <= 9; 1 <= b <= 9", "int(a / b) == a // b", None),
        ("n >= 2", "round(0.7 * n) <= n", True),
        ("n >= 1", "floor(log2(n)) >= 0", True),
        ("n >= 0", "2**n > n", True),
        ("a >= 0; b >= 0", "a & b <= a | b", True),
        ("a >= 1; b >= 1", "IsNonOverlappingAndDenseIndicator(a, b, 1, a) == 1", True),
        ("a >= 0; b >= 0", "IsNonOverlappingAndDenseIndicator(a, b, 1, a) == 1", None),
    ],
)
def test_decide(facts, claim, answer):
    assert given(facts).decide(claim) is answer


@pytest.mark.parametrize(
    ("facts", "text", "expected"),
    [
        ("a >= 2", "a - a % 8", (0, None)),
        ("16 <= n <= 512", "n - n % 16", (16, 512)),
        ("a >= 0; b >= 0; a + b <= 2048", "2*a + b", (0, 4096)),
        ("a >= 0", "min(a, 3000) - min(max(a - 5, 0), 3000)", (0, 5)),
        ("0 <= i < n; n <= 10", "n - i", (1, 10)),
        ("a >= 2; b >= 2", "a*b - a", (2, None)),
        ("1 <= a <= 3", "a / 2", (0.5, 1.5)),
        ("1 <= a <= 2", "round(a / 3, 1)", (0.3, 0.7)),
        ("", "a > 0", (0, 1)),
        ("", "a", (None, None)),
    ],
)
def test_bounds(facts, text, expected):
    assert given(facts).bounds(text) == expected


def test_a_long_sum_is_bounded_by_a_fact_about_it():
    ctx = dw.Context()
    parts = [ctx.symbol(f"u{k}", min=0) for k in range(300)]
    ctx.assume(dw.sum(parts) == ctx.symbol("b", max=64))
    assert ctx.bounds(4 * dw.sum(parts[1:])) == (0, 256)


def test_a_hint_is_neither_a_proof_nor_a_bound():
    ctx = dw.Context()
    n = ctx.symbol("n", min=0, hint=8)
    assert ctx.decide(n == 8) is None
    assert ctx.bounds(n).upper is None


def test_a_float_without_a_range_may_be_nan():
    ctx = dw.Context()
    x, y = ctx.symbol("x", real=True), ctx.symbol("y", min=0, max=1, real=True)
    assert ctx.decide((x < 0.0) | (x >= 0.0)) is None
    assert ctx.decide(y * y <= 1.0) is True


@pytest.mark.parametrize(
    ("facts", "last", "culprits"),
    [
        ("a < b; z > 0; b < c", "c < a", {"a < b", "b < c", "c < a"}),
        ("n % 2 == 0; n >= 0", "n % 4 == 1", {"n % 2 == 0", "n % 4 == 1"}),
        ("n > 5", "n < 3 or n == 4", {"n >= 6", "n < 3 or n == 4"}),
        ("a > 0", "False", {"False"}),
    ],
)
def test_a_contradiction_names_its_facts_and_changes_nothing(facts, last, culprits):
    ctx = given(facts)
    before = [str(fact) for fact in ctx.facts]
    with pytest.raises(dw.ContradictionError) as caught:
        ctx.assume(last)
    assert set(caught.value.facts) == {dw.parse(text) for text in culprits}
    assert all(str(fact) in str(caught.value) for fact in caught.value.facts)
    assert [str(fact) for fact in ctx.facts] == before
    assert ctx.decide(last) is False


def test_a_long_cycle_is_a_contradiction():
    ctx = dw.Context()
    names = [ctx.symbol(f"v{k}") for k in range(300)]
    for low, high in itertools.pairwise(names):
        ctx.assume(low <= high)
    assert ctx.decide(names[0] <= names[-1]) is True
    with pytest.raises(dw.ContradictionError, match="more facts"):
        ctx.assume(names[-1] < names[0])


def test_lazy_facts_are_used_and_checked_when_needed():
    ctx = dw.Context()
    ctx.assume_lazily(["a >= 0", "a < b", "a % 2 == 0", "a % 4 == 1", "b < c"])
    assert ctx.decide("a > -1") is True
    with pytest.raises(dw.ContradictionError, match="a % 4 == 1"):
        ctx.decide("a < c")
    assert ctx.decide("a < c") is True


def test_scopes():
    ctx = dw.Context()
    n = ctx.symbol("n", min=0)
    assert ctx.decide(n >= 1) is None
    with ctx.loop("i", n) as i:
        assert (ctx.decide(n >= 1), ctx.decide(i < n)) == (True, True)
        with ctx.assuming(n <= 4):
            m = ctx.symbol("m", max=9)
            assert ctx.bounds(i) == (0, 3)
    assert (ctx.decide(n >= 1), ctx.decide(i >= 0), ctx.decide(m < 10)) == (None, None, True)
    with pytest.raises(dw.ContradictionError), ctx.loop("i", -n):
        pass
    with pytest.raises(KeyError), ctx.assuming(n == 3):
        raise KeyError
    assert ctx.bounds(n) == (0, None)


def test_a_loop_variable_cannot_be_reused_by_an_earlier_scope_object():
    ctx = dw.Context()
    first, second = ctx.loop("i", 2), ctx.loop("i", 9)
    with first, pytest.raises(dw.InputError, match="in use"), second:
        pass


def test_a_new_fact_revives_an_open_question():
    ctx = given("a < b")
    assert ctx.decide("a < c") is None
    ctx.assume("b < c")
    assert ctx.decide("a < c") is True


def test_explain():
    ctx = dw.Context()
    n = ctx.symbol("n", min=16, max=512)
    ctx.assume(n % 8 == 0)
    assert str(ctx.explain(n % 4 == 0)) == "n % 4 == 0 is always true, given n % 8 == 0"
    assert ctx.explain(n < 9).facts == (n >= 16,)
    either = ctx.explain(n % 16 == 0)
    assert (either.true_at["n"] % 16, either.false_at["n"] % 16) == (0, 8)
    hard = given("a > 0; b > 0; c > 0").explain("a**3 + b**3 != c**3")
    assert "ran out of steps" in str(hard)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda ctx: ctx.decide("n + 1"), dw.SortError),
        (lambda ctx: ctx.assume(None), dw.SortError),
        (lambda ctx: ctx.symbol("a b"), dw.InputError),
        (lambda ctx: ctx.symbol("n", min=0.5), dw.InputError),
        (lambda ctx: ctx.symbol("n", min=3, max=2), dw.ContradictionError),
        (lambda ctx: [ctx.symbol("n"), ctx.symbol("n", real=True)], dw.InputError),
        (lambda ctx: ctx.loop("i", "i + 1"), dw.InputError),
        (lambda ctx: ctx.pop(), dw.InputError),
    ],
)
def test_misuse(call, error):
    with pytest.raises(error):
        call(dw.Context())


def test_a_context_copies_and_pickles():
    ctx = given("n % 8 == 0")
    ctx.symbol("n", min=1)
    for other in (copy.deepcopy(ctx), pickle.loads(pickle.dumps(ctx))):
        other.assume("n < 20")
        assert (other.bounds("n"), other.simplify("n % 4").constant()) == ((8, 16), 0)
    assert ctx.bounds("n") == (8, None)


def answers(lines):
    answerer = Answerer()
    return [answerer.answer(msgspec.json.decode(line, type=Query)) for line in lines]


def test_threads_and_other_work_do_not_change_answers():
    lines = SAMPLE.read_text().splitlines()[::3]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(answers, [lines] * 8))
    finally:
        sys.setswitchinterval(interval)
    assert results == [answers(lines[::-1])[::-1]] * 8


def test_output_is_the_same_for_every_hash_seed_and_in_the_interpreted_build():
    def output(**variables):
        command = [sys.executable, "-m", "dimwise", "run", SAMPLE]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)

    source = str(SAMPLE.parents[1] / "src")
    assert output(PYTHONHASHSEED="1").stdout == output(PYTHONHASHSEED="2", PYTHONPATH=source).stdout


def test_the_log_names_rules_and_steps(caplog):
    ctx = dw.Context()
    ctx.assume("0 <= i < n and n <= m")
    ctx.decide("n >= 0")
    assert not caplog.messages
    with caplog.at_level("DEBUG", "dimwise"):
        ctx.decide("n >= 1"), ctx.decide("i < m"), ctx.decide("i > 3"), ctx.simplify("i % n")
    assert {
        "n >= 1 is True, by ranges",
        "i < m is True, by chaining",
        "i >= 4 is None, by witnesses",
        "known_quotient: i % n -> i",
    } <= set(caplog.messages)


def test_long_numbers_count_against_the_budget():
    ctx = dw.Context()
    a, b = ctx.symbol("a", min=0), ctx.symbol("b", min=16, max=512)
    ctx.assume(b < a)
    assert ctx.decide(a**b < 2 * a) is not True
    assert ctx.decide(ctx.symbol("c", min=2**3000) ** 4000 < a) is None
    with pytest.raises(dw.LimitError):
        (2**13000 * a) ** 4000
    n = ctx.symbol("n", min=2**7000)
    ctx.assume(n != 2**7000)
    assert ctx.decide(n > 2**7000 + 1) is None


def test_symbols_declared_in_nested_scopes_outlive_them():
    ctx = dw.Context()
    for k in range(50):
        ctx.push()
        ctx.assume(ctx.symbol(f"y{k}", min=k) <= 100)
        ctx.symbol(f"y{k // 2}", max=200 - k) if k > 25 else None
    for k in reversed(range(50)):
        assert ctx.decide(f"y{k} <= 100")
        ctx.pop()
        assert ctx.bounds(f"y{k}") == (k, 199 - 2 * k if 13 <= k < 25 else None)


@pytest.mark.parametrize("hinted", [False, True])
def test_answers_under_many_facts_match_the_shortest_paths(hinted):
    rng, count = random.Random(hinted), 30
    ctx = dw.Context()
    x = [ctx.symbol(f"x{k}", hint=3 * k if hinted else None) for k in range(count)]
    gap = {(k, k): 0 for k in range(count)}  # x[j] - x[i] >= gap[i, j]
    for _ in range(90):
        (i, j), least = sorted(rng.sample(range(count), 2)), rng.randrange(3)
        ctx.assume(x[j] - x[i] >= least)
        gap[i, j] = max(least, gap.get((i, j), 0))
    for k, i, j in itertools.product(range(count), repeat=3):
        if (i, k) in gap and (k, j) in gap:
            gap[i, j] = max(gap.get((i, j), 0), gap[i, k] + gap[k, j])
    for _ in range(60):
        i, j = sorted(rng.sample(range(count), 2))
        least = rng.randrange(5)
        with ctx.assuming(*[x[j] >= 0] * rng.randrange(2)):
            assert ctx.decide(x[j] - x[i] >= least) is (least <= gap.get((i, j), -1) or None)


@pytest.mark.parametrize("seed", range(20))
def test_a_long_sum_narrows_its_terms_exactly(seed):
    rng, ctx = random.Random(seed), dw.Context()
    ends = [sorted(rng.sample(range(-9, 30), 2)) for _ in range(20)]
    coefs = [rng.choice([-3, -1, 1, 2]) for _ in ends]
    names = [ctx.symbol(f"v{k}", low, high) for k, (low, high) in enumerate(ends)]
    room = rng.randrange(40)
    least = sum(min(coef * low, coef * high) for coef, (low, high) in zip(coefs, ends))
    ctx.assume(dw.sum(map(operator.mul, coefs, names)) <= least + room)
    for name, coef, (low, high) in zip(names, coefs, ends):
        reach = min(room // abs(coef), high - low)
        assert ctx.rough_bounds(name) == ((low, low + reach) if coef > 0 else (high - reach, high))


def test_the_latest_of_many_running_sums_is_bounded():
    ctx, used = dw.Context(), 0
    for k in range(60):
        used += ctx.symbol(f"u{k}", min=0)
        ctx.assume(used <= ctx.symbol("total", max=4096))
    assert ctx.bounds(used) == (0, 4096)
