import itertools
import pickle
import random
import subprocess
import sys

import pytest
import sympy
from torch.utils._sympy import functions

import dimwise as dw
from dimwise.sympy import ConversionError, from_sympy, to_sympy
from support.scale import SEED, cases

A, B, C = SYMBOLS = sympy.symbols("a b c", integer=True)
OPERATORS = ["{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "min({}, {})", "max({}, {})"]


def random_text(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["a", "b", "c", "a", "b", "(2*c)", "2", "3", "6", "12", "-3", "1"])
    operands = [random_text(rng, depth - 1) for _ in range(2)]
    return f"({rng.choice(OPERATORS).format(*operands)})"


def random_expressions(count):
    rng = random.Random(SEED)
    while count:
        text = random_text(rng, 3)
        if rng.random() < 0.3:
            text += f" {rng.choice(['<', '<=', '==', '!=', '>'])} {random_text(rng, 2)}"
        try:
            yield dw.parse(text), rng
        except ZeroDivisionError:
            continue
        count -= 1


def value(form, point):
    result = form.xreplace({symbol: sympy.Integer(point[symbol.name]) for symbol in SYMBOLS}).doit()
    return bool(result) if result.is_Boolean else int(result)


def assert_same_values(e, form, points):
    for point in points:
        try:
            expected = e.evaluate(point)
        except ZeroDivisionError:
            continue
        assert value(form, point) == expected, (e, form, point)


@pytest.mark.fuzz
@pytest.mark.parametrize("for_torch", [False, True])
def test_forms_mean_the_same_and_convert_back(for_torch):
    for e, rng in random_expressions(cases(150)):
        form = to_sympy(e, torch=for_torch)
        points = [{name: rng.randint(-9, 9) for name in "abc"} for _ in range(4)]
        assert_same_values(e, form, points)
        back = from_sympy(form)
        assert_same_values(back, form, points)


@pytest.mark.fuzz
def test_torch_forms_stay_right_when_torch_evaluates_them_again():
    for e, rng in random_expressions(cases(150)):
        context = dw.Context()
        ranges = {name: rng.choice([(1, 9), (0, 9), (-9, 9), (-9, -1)]) for name in "abc"}
        for name, (low, high) in ranges.items():
            context.symbol(name, min=low, max=high)
        try:
            form = pickle.loads(pickle.dumps(to_sympy(e, torch=True, context=context)))
        except ZeroDivisionError:  # torch has noticed a divisor that is always 0
            form = sympy.nan
        points = [{name: rng.randint(*ends) for name, ends in ranges.items()} for _ in range(4)]
        assert_same_values(e, form, points)


@pytest.mark.parametrize(
    "text",
    ["a // 2 // -3", "a // 2 // b", "(2*a + 2) * (2*b) % 12", "max(2*a, 2*b) % 6", "a % -b"],
)
def test_forms_that_stock_rules_get_wrong(text):
    e = dw.parse(text)
    form = pickle.loads(pickle.dumps(to_sympy(e, torch=True)))
    grid = itertools.product([-7, -1, 0, 4, 7], [-3, 1, 5])
    assert_same_values(e, form, [{"a": a, "b": b, "c": 0} for a, b in grid])


@pytest.mark.parametrize(
    "form",
    [
        3 * A * B**2 - C + 7,
        sympy.Add(*sympy.symbols("u:30", integer=True)),
        2 * functions.FloorDiv(A + 1, 2) * B + functions.Max(A, B, 4),
        functions.PythonMod(A, 8) - functions.Min(A, C),
        sympy.Eq(A, 1),
        sympy.Ge(A, 0),
        sympy.Piecewise((1, sympy.Eq(A, 1)), (0, True)),
        functions.TruncToInt(functions.IntTrueDiv(A, B)),
        functions.ToFloat(A) * 0.5,
        functions.BitwiseFn_bitwise_and(A, 5),
    ],
    ids=str,
)
def test_round_trip_gives_sympys_canonical_form(form):
    e = from_sympy(form)
    assert to_sympy(e, torch=True) == form
    assert from_sympy(to_sympy(e, torch=True)) is e


def test_unsigned_remainder_needs_both_signs():
    context = dw.Context()
    a, b = context.symbol("a", min=0), context.symbol("b")
    assert to_sympy(a % 8, torch=True, context=context) == functions.Mod(A, 8)
    assert type(to_sympy(a % b, torch=True, context=context)) is functions.PythonMod
    assert type(to_sympy(b % 8, torch=True, context=context)) is functions.PythonMod


def test_plain_sympy_spellings():
    n = sympy.Symbol("n", positive=True)
    m = sympy.Symbol("m")
    assert from_sympy(sympy.floor(m / 2 + sympy.Rational(1, 3))) is dw.parse("(3*m + 2) // 6")
    assert from_sympy(sympy.ceiling(m / 4)) is dw.parse("(m + 3) // 4")
    assert from_sympy(functions.ModularIndexing(A, 4, 3)) is dw.parse("a // 4 % 3")
    assert to_sympy(dw.parse("m % 3 + 1"), [m]) == sympy.Mod(m, 3) + 1
    assert from_sympy(n + 1).evaluate(n=0.5) == 1.5


@pytest.mark.parametrize("form", [A / 2, 1 / A, sympy.sin(A), sympy.Function("f")(A)], ids=str)
def test_what_has_no_counterpart_is_refused(form):
    with pytest.raises(ConversionError):
        from_sympy(form)


def test_floats_need_torchs_classes():
    with pytest.raises(ConversionError, match="torch=True"):
        to_sympy(dw.parse("a / b"))


def test_plain_expressions_need_no_torch():
    code = (
        "import sys, dimwise, dimwise.sympy as s; e = dimwise.parse('max(n // 2, n % 3)');"
        "assert s.from_sympy(s.to_sympy(e)) is e and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
