"""No answer is contradicted by a point that meets the facts."""

import itertools
import operator
import random

import pytest

import dimwise as dw
from dimwise.prove.chaining import Chainer
from dimwise.prove.lemmas import between_quotients
from dimwise.prove.products import ceiling
from dimwise.prove.search import Search
from support.random_cases import (
    NAMES,
    World,
    function_of,
    fuzz,
    integer,
    mixed,
    parsed,
    predicate,
    real,
    same,
)


def check_decision(world, text):
    if (claim := parsed(text)) is not None and (answer := world.ctx.decide(claim)) is not None:
        for point, value in world.values(text):
            assert value == answer, point


@fuzz(1200)
def test_decide(choices):
    check_decision(World(choices), predicate(choices, choices.between(1, 3)))


@fuzz(1200)
def test_claims_that_fail_only_just_are_never_proved(choices):
    world, text = World(choices), integer(choices, choices.between(1, 3))
    values = [value for _, value in world.values(text)]
    if values and (e := parsed(text)) is not None:
        assert not world.ctx.proves(e > min(values))
        assert not world.ctx.proves(e < max(values))
        assert not world.ctx.proves(e != choices.pick(*values[:50]))


@fuzz(1200)
def test_each_method_is_sound_without_witnesses_to_cover_for_it(choices):
    world, text = World(choices), integer(choices, choices.between(1, 3))
    values = [value for _, value in world.values(text)]
    if not values or (e := parsed(text)) is None:
        return
    facts = world.ctx.prover.store
    for reached in (e <= min(values), e >= max(values), e == choices.pick(*values[:50])):
        assert not Chainer(facts).proves(~reached), reached
        search = Search(facts, reached, None, 50_000)
        search.run(reached)
        assert not search.is_complete, reached


@fuzz(300)
def test_lemmas_between_quotients(choices):
    p, q = (dw.parse(f"(a + {choices.below(4)}) // {choices.pick(4, 8, 6, 12)}") for _ in "pq")
    for lemma in between_quotients(p, q):
        assert all(lemma.evaluate(a=a) >= 0 for a in range(-24, 24))


@fuzz(600)
def test_one_product_bounded_by_another(choices):
    def factor(name):
        if choices.one_in(3):
            return name
        slope, offset = choices.pick(1, 1, 3, 2, -1), choices.pick(0, 1, -1, 3, 7)
        inner = choices.pick(name, name, f"({name} + 1)//3", f"{name} % 5")
        return f"(({slope}*({inner}) + {offset})//{choices.pick(2, 4, 3, 8)})"

    def product():
        return "*".join(factor(choices.pick(name, name, name, "a")) for name in NAMES)

    ctx, starts = dw.Context(), [choices.pick(2, 1, 4, 9, 0, -2) for _ in NAMES]
    for name, start in zip(NAMES, starts):
        ctx.symbol(name, min=start)
    fact = f"{product()} <= {choices.pick(60, 200, 1000)}"
    text = f"{product()} + {choices.pick(0, 1, -1)}*{factor('a')}*{factor('b')}"
    holds, value = function_of(fact), function_of(text)
    axes = [[start + step for step in (0, 1, 2, 3, 5, 8, 13, 30, 99)] for start in starts]
    values = [value(point) for point in itertools.product(*axes) if holds(point)]
    if values:
        ctx.assume(fact)
        most = ceiling(ctx.prover.store, dw.parse(text))
        assert most is None or most >= max(values), (fact, text)


@pytest.mark.parametrize(
    ("fact", "claim"),
    [
        ("4*b*(3*h//2)*(3*w//2) < 2**31", "16*b*(3*h//4)*(3*w//4) < 2**31"),
        ("b*c*(3*h//2)*(3*w//2) < 2**31", "2*b*c*w*(h//2 + 1) < 2**31"),
    ],
)
def test_a_derived_tensor_fits_int32_too(fact, claim):
    ctx = dw.Context()
    for name in "bchw":
        ctx.symbol(name, min=6)
    ctx.assume(fact)
    assert ctx.decide(claim) is True


@pytest.mark.parametrize("seed", range(4))
def test_sums_whose_terms_share_factors(seed):
    rng = random.Random(seed)
    for _ in range(60):
        ctx = dw.Context()
        lows = [rng.randint(-3, 3) for _ in range(3)]
        ends = [(low, low + rng.randint(1, 3)) for low in lows]
        names = [ctx.symbol(name, *end) for name, end in zip("xyz", ends)]
        common = dw.prod(rng.choices(names, k=rng.randint(1, 2)))
        terms = [
            rng.randint(-3, 3) * dw.prod(rng.choices(names, k=rng.randint(0, 2))) for _ in "123"
        ]
        e = common * dw.sum(terms) + rng.randint(-3, 3)
        points = itertools.product(*[range(low, high + 1) for low, high in ends])
        values = {e.evaluate(dict(zip("xyz", point))) for point in points}
        for bound in (min(values), min(values) + 1, max(values), max(values) + 1, 0):
            for compare in (operator.ge, operator.eq):
                outcomes = {compare(value, bound) for value in values}
                answer = ctx.decide(compare(e, bound))
                assert answer is None or outcomes == {answer}


def test_a_greater_divisor_may_give_the_same_quotient():
    ctx = dw.Context()
    a, b = ctx.symbol("a", min=4), ctx.symbol("b", min=1)
    ctx.assume(b * (a // 3) <= 100)
    assert ctx.bounds(b * (a // 4)) == (1, 100)


def test_a_multiplied_out_divisor_keeps_its_sign():
    ctx = dw.Context()
    i, n, m = ctx.symbol("i", min=0), ctx.symbol("n", 1, 9), ctx.symbol("m", min=2)
    assert ctx.rough_bounds(i // (n * m - n) + i % (n * m - n)).lower == 0
    assert ctx.rough_bounds(i // (n * m - 3 * n)).lower is None


def test_a_lemma_whose_slope_may_be_zero_cancels_nothing():
    ctx = dw.Context()
    m, x = ctx.symbol("m", min=0), ctx.symbol("x")
    ctx.assume(m * x >= m)
    assert not Chainer(ctx.prover.store).proves(x >= 1)
    with ctx.assuming(m >= 1):
        assert Chainer(ctx.prover.store).proves(x >= 1)


@fuzz(1200)
def test_bounds(choices):
    world = World(choices)
    text = choices.pick(integer, integer, integer, real)(choices, choices.between(1, 3))
    if (e := parsed(text)) is None:
        return
    for low, high in (world.ctx.rough_bounds(e), world.ctx.bounds(e)):
        for point, value in world.values(text):
            assert low is None or not value < low, (point, low)
            assert high is None or not value > high, (point, high)


@fuzz(400)
def test_integers_among_floats_keep_their_value(choices):
    world, text = World(choices), mixed(choices, 2)
    world.assume(f"{text} {choices.pick('<', '>', '!=')} {choices.pick('a', 'float(a)')}", choices)
    if (e := parsed(text)) is None:
        return
    assert dw.parse(str(e)) is e
    (low, high), simple = world.ctx.bounds(e), function_of(str(world.ctx.simplify(e)))
    for point, value in world.values(text):
        assert same(e.evaluate(dict(zip(NAMES, point))), value), point
        assert same(simple(point), value), point
        assert not (low is not None and value < low) and not (high is not None and value > high)


@fuzz(300)
def test_scopes_leave_nothing_behind(choices):
    world = World(choices)
    claim, outside = predicate(choices, 2), world.points
    world.ctx.push()
    world.assume(choices.pick(claim, predicate(choices, 1)), choices)
    check_decision(world, claim)
    world.ctx.pop()
    world.points = outside
    check_decision(world, claim)


@fuzz(300)
def test_explanations_are_true(choices):
    world, text = World(choices), predicate(choices, 2)
    if (claim := parsed(text)) is None:
        return
    explanation = world.ctx.explain(claim)
    for outcome, point in ((True, explanation.true_at), (False, explanation.false_at)):
        if point is not None:
            assert claim.evaluate(point) is outcome
            assert all(fact.evaluate(point) for fact in world.ctx.facts)
    if explanation.answer is not None:
        given = function_of(" and ".join(f"({fact})" for fact in explanation.facts) or "True")
        value = function_of(text)
        for point in World(choices).points:
            assert given(point) is not True or value(point) is not (not explanation.answer)


@fuzz(400)
def test_float_symbols(choices):
    ctx, special = dw.Context(), [float("nan"), float("inf"), -float("inf"), -0.0, 1e308, 5e-324]
    axes = []
    for name in NAMES:
        low, high = choices.pick((None, None), (0.0, None), (-1.5, 2.0), (0.5, 0.75), (None, -1.0))
        ctx.symbol(name, low, high, real=True)
        values = [*special, -3.0, -1.5, -1.0, 0.0, 0.5, 0.6, 0.75, 1.0, 2.0, 7.5]
        axes.append(
            [v for v in values if (low is None or v >= low) and (high is None or v <= high)]
        )

    def term(depth):
        if depth == 0:
            return choices.pick(*NAMES, "0.0", "1.5", "(-2.0)")
        if choices.one_in(3):
            return f"{choices.pick('abs', '-', 'sqrt', 'log2')}({term(depth - 1)})"
        form = choices.pick("({} + {})", "({} * {})", "({} - {})", "({} / {})", "max({}, {})")
        return form.format(term(depth - 1), term(depth - 1))

    def comparison():
        text = f"{term(choices.below(3))} {choices.pick('<', '<=', '==', '!=')} {term(0)}"
        return choices.pick(text, f"not {text}")

    fact, claim = comparison(), comparison()
    holds, value = function_of(fact), function_of(claim)
    points = [(a, b, c) for a in axes[0] for b in axes[1] for c in axes[2]]
    points = [point for point in points if holds(point) is True]
    try:
        ctx.assume(fact)
        answer = ctx.decide(claim)
    except dw.ContradictionError:
        assert not points, fact
    except dw.DivisionByZeroError, dw.UndefinedError:
        return
    else:
        assert answer is None or all(value(p) is not (not answer) for p in points), (fact, claim)
