"""Wherever its guards admit an input, a traced program does what Python does there."""

import itertools
import math
import operator
import random
import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import dimwise as dw

INTEGERS = [-2, -1, 0, 1, 4, 8, 2000]
FLOATS = [-2.5, -1.0, -0.0, 0.0, 0.5, 3.0, 800.0, 1e300, math.inf, math.nan]


def outcome(program, *arguments):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return program(*arguments)
    except (ZeroDivisionError, OverflowError, ValueError) as error:
        return next(
            k for k in (ZeroDivisionError, OverflowError, ValueError) if isinstance(error, k)
        )


def check(program, first=INTEGERS, second=INTEGERS):
    points = list(itertools.product(first, second))
    for hints in points:
        env = dw.ShapeEnv()
        values = [
            env.size(name, hint, min=None) if type(hint) is int else env.backed_float(name, hint)
            for name, hint in zip("ab", hints)
        ]
        traced, admits = outcome(program, *values), env.compile_guards()
        assert admits(*hints), hints
        for a, b in filter(lambda point: admits(*point), points):
            got = traced.expr.evaluate(a=a, b=b) if isinstance(traced, dw.SymValue) else traced
            assert repr(got) == repr(outcome(program, a, b)), (hints, a, b, env.guards)


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: a in {4, 8},
        lambda a, b: len({a, b}),
        lambda a, b: {4: "x"}.get(a + b - 4),
        lambda a, b: {True: "x"}.get(a < b),
        lambda a, b: (a, b) in {(4, 8)},
        lambda a, b: f"{a:03d} {b:.1f}",
        operator.floordiv,
        operator.mod,
        operator.truediv,
        lambda a, b: a * b // b,
        lambda a, b: (0 // b, 7)[1],
        lambda a, b: 7 // (a < b),
        dw.ceil_div,
        operator.rshift,
        operator.lshift,
        lambda a, b: a ** dw.min(b, 3),
        lambda a, b: a**-1,
        lambda a, b: a**0.5,
        lambda a, b: 2.0**b,
        lambda a, b: 2 ** abs(a) * 0.5,
        lambda a, b: dw.sqrt(a),
        lambda a, b: dw.log(a),
        lambda a, b: dw.exp(a),
        lambda a, b: a == Fraction(4),
        lambda a, b: Decimal(8) == a,
        lambda a, b: a * Fraction(1, 2),
    ],
)
def test_integers(program):
    check(program)


@pytest.mark.parametrize(
    "program",
    [
        operator.truediv,
        operator.mod,
        operator.pow,
        lambda a, b: a**2,
        lambda a, b: math.floor(a),
        lambda a, b: int(a),
        lambda a, b: dw.sqrt(a),
        lambda a, b: dw.exp(a),
        lambda a, b: math.copysign(1, a),
        lambda a, b: f"{a:.1f}",
        lambda a, b: a in {0.5, 3},
    ],
)
def test_floats(program):
    check(program, FLOATS, [-2.5, 0.0, 2.0, math.nan])


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: a * np.int32(2**30),
        lambda a, b: np.int32(2**30) * a,
        lambda a, b: np.uint8(200) + abs(a) % 200,
        lambda a, b: np.float32(0.1) * a,
        lambda a, b: a / np.float64(0),
        lambda a, b: a // np.int64(0),
        lambda a, b: np.True_ + a,
        lambda a, b: bool(a < np.int8(3)),
        lambda a, b: np.ones(2, "f4") * a,
        lambda a, b: a * np.ones(2, "i1"),
        lambda a, b: np.prod([a, b]),
    ],
)
def test_numpy_keeps_its_own_arithmetic(program):
    check(program, second=[3])


def test_guards_take_numpy_integers():
    env = dw.ShapeEnv()
    assert env.size("a", 4) * env.size("b", 4) < 2**31 - 1
    admits = env.compile_guards()
    assert not admits(np.int32(70000), b=np.int32(70000)) and admits(np.int8(100), np.int8(100))


def test_division_guards_no_more_than_its_divisor():
    env = dw.ShapeEnv()
    a, b, u = env.size("a", 6), env.size("b", 3), env.unbacked("u", min=0)
    with env.suppress_guards():
        a // b
    with env.context.assuming(b >= 1):
        a // b
    assert math.ceil(a * 2.0 + a**0.5) is not None and env.guards == []
    assert a.expr // b is not None and [str(guard) for guard in env.guards] == ["b != 0"]
    assert a % u is not None and str(env.runtime_asserts[-1]) == "u != 0"
    assert str(a // dw.parse("k")) == "a//k" and str(env.runtime_asserts[-1]) == "u != 0"
    env.check(b == 3)
    with pytest.raises(ZeroDivisionError):
        a // (u * (b - 3))


def test_an_expression_is_a_key_that_guards_nothing():
    env = dw.ShapeEnv()
    b = env.size("b", 8)
    assert {b.expr: 1}[(b + 0).expr] == 1 and f"{b}" == "b" and env.guards == []
    with pytest.raises(dw.DataDependentError):
        hash(env.unbacked())


def test_sorting():
    env, numbers = dw.ShapeEnv(), random.Random(0)
    hints = numbers.sample(range(1, 10**4), 40)
    assert [size.hint for size in sorted(env.size(None, hint) for hint in hints)] == sorted(hints)
    assert len(env.guards) == 39 and env.compile_guards()(*[2 * hint for hint in hints])
