import math
import random

import pytest

import dimwise as dw
from support.programs import NAMES, ladder, random_point, random_pool, staircase, value_at
from support.scale import SEED, cases

a, b, c = (dw.parse(name) for name in NAMES)


def run(code, **values):
    exec(code.helpers + "\n".join(code.lines), values)
    return [eval(result, values) for result in code.results]


@pytest.mark.fuzz
def test_source_and_functions_agree_with_evaluation():
    rng = random.Random(SEED)
    for _ in range(cases(150)):
        roots = random_pool(rng, 10, floats=True)[-2:]
        codes = [dw.to_python(roots), dw.to_python(roots, share=False)]
        function = dw.to_function(roots, ["a", b, c])
        assert not codes[1].lines
        for _ in range(8):
            point = random_point(rng)
            expected = [value_at(root, point) for root in roots]
            if None in expected:
                with pytest.raises(dw.DimwiseError):
                    function(*point)
                continue
            assert list(function(*point)) == expected, (roots, point)
            for code in codes:
                assert run(code, **dict(zip(NAMES, point))) == expected, (roots, point)


def test_shared_parts_are_named_once():
    q = (a + 1) // b
    assert str(dw.to_python([q * c, q + 2])) == "t0 = (a + 1)//b\nc*t0\nt0 + 2"


def test_a_division_stays_behind_its_guard():
    q = a // b
    for e in [dw.where(b != 0, q * q + q, 0), (b != 0) & (q > 1) & (q % 7 < 5)]:
        code = dw.to_python(e)
        assert code.lines == []
        assert not run(code, a=1, b=0)[0]


def test_a_long_part_of_a_branch_is_named_under_its_condition():
    q = (1000 * a * c + 2000 * a + 3000 * c + 1) // b
    code = dw.to_python(dw.where(b == 0, -1, dw.max(q, 3) + q))
    assert str(code).count("//") == 1
    assert run(code, a=1, b=0, c=1) == [-1]
    assert run(code, a=1, b=2, c=1) == [6000]


@pytest.mark.parametrize("build", [ladder, staircase])
def test_deep_expressions(build):
    e = build(1000)
    code, function = dw.to_python(e), dw.to_function(e)
    assert len(str(code)) < 400_000
    for point in [(5, 0, 0), (-77, 1, 0), (12345, 500, 0), (9, -4, 0)]:
        assert run(code, a=point[0], b=point[1]) == [function(*point[:2])] == [value_at(e, point)]


def test_long_expressions():
    symbols = [dw.parse(f"s{i}") for i in range(5000)]
    values = {f"s{i}": i % 7 - 3 for i in range(5000)}
    roots = [dw.sum(symbols) - 4, dw.max(symbols), dw.sum(symbols) < 3, symbols[1] ** 4000]
    expected = [sum(values.values()) - 4, 3, True, 2**4000]
    assert run(dw.to_python(roots), **values) == expected
    assert list(dw.to_function(roots)(**values)) == expected


def test_runaway_values_are_refused():
    e = a
    for _ in range(100):
        e = (e * e + 1) // 3
    assert dw.to_function(e)(1) == 0
    with pytest.raises(dw.LimitError):
        dw.to_function(e)(10)
    with pytest.raises(dw.LimitError):
        dw.to_function(a**b)(9, 9**9)
    with pytest.raises(dw.LimitError):
        dw.to_python(ladder(100), share=False)


def test_names_never_clash():
    e = dw.parse("x + x") + dw.min(dw.Context().symbol("min"), dw.parse("t0//2 + (t0//2)**2"))
    code = dw.to_python(e, names={"x": "min_ + 1"})
    assert run(code, min_=1, min__=50, t0=6) == [16]
    assert dw.to_function(e)(min=50, t0=6, x=2) == 16
    assert dw.to_python(2 * a, names={a: "x.size(0)"}).result == "2*x.size(0)"


def test_float_parameters_and_constants():
    x = dw.Context().symbol("x", real=True)
    assert repr(dw.to_function(x)(3)) == "3.0"
    assert run(dw.to_python([dw.max(x, -math.inf), dw.sqrt(x)]), x=4.0) == [4.0, 2.0]
    assert math.isnan(dw.to_function(x + math.nan)(1.0))


def test_errors():
    with pytest.raises(dw.DivisionByZeroError):
        dw.to_function("a // b")(1, 0)
    with pytest.raises(dw.UndefinedError):
        dw.to_function(a**b)(2, -1)
    with pytest.raises(dw.InputError, match="b is not among"):
        dw.to_function(a + b, [a])
    with pytest.raises(dw.InputError, match="twice"):
        dw.to_function(a, [a, "a"])
    with pytest.raises(dw.SortError):
        dw.to_function(a, [a + 1])
    assert dw.to_function(a // b > 0, undefined=False)(1, 0) is False
    assert dw.to_function([])() == ()


def test_a_function_takes_numpy_integers_without_wrapping():
    np = pytest.importorskip("numpy")
    function = dw.to_function("a * b")
    assert function(np.int32(70000), np.int32(70000)) == 70000**2
    with pytest.raises(dw.SortError, match="integer"):
        function(2.5, 1)
