"""Compiled kernels at the edges of their integers and floats."""

import math

import numpy as np
import pytest

import dimwise as dw
from dimwise.loops import BoundsError, IntegerOverflowError, parse
from dimwise.loops.ir.dtypes import FLOAT_FUNCTIONS
from support.kernels import as_python

PARAMS = "n: size, w: i64[n], v: i32[n], f: f64[n], x: i64[16], out: i64[n], real: f64[n]"
HASHES = [2**62 + 12345, 2**63 - 7, 2**63 - 1, -(2**63), -1, 0, 5]


def source_of(body):
    return f"import math\ndef k({PARAMS}):\n " + body.replace("LOOP", "for i in range(n):\n ")


def results(function, w=HASHES, f=0.5):
    n, w = len(w), np.array(w, "i8")
    arrays = w, w.astype("i4") * 3, np.full(n, f), np.arange(16), np.zeros(n, "i8"), np.zeros(n)
    with np.errstate(all="ignore"):
        function(n, *arrays)
    return repr([array.tolist() for array in arrays])


def test_a_bounds_check_does_not_overflow():
    run = parse("""
        def k(n: size, m: size, c: size, x: f64[n], w: f64[m], at: i64[c], out: f64[n - m + 1]):
            assert 1 <= m <= n
            for i in range(c):
                out[at[i]] = x[0] * w[0]
    """).compile()
    memory = np.zeros(40)
    for index in (2**63 - 1, 2**63 - 4, -(2**63)):
        with pytest.raises(BoundsError):
            run(np.ones(20), np.ones(4), np.array([index]), memory[8:25])
    assert not memory.any()


def test_a_parallel_loop_with_a_wild_range_stops_at_once():
    source = "def k(n: size, ends: i64[2], x: f32[n]):\n for i in range(ends[0], ends[1]): x[i] = 1"
    run, x = parse(source).parallel("i").compile(), np.zeros(3_000_000, np.float32)
    for ends in ([0, 2**62], [-(2**62), 5]):
        with pytest.raises(BoundsError):
            run(np.array(ends), x)
    run(np.array([2**63 - 1, -(2**63)]), x)
    run(np.array([0, len(x)]), x)
    assert x.all()


@pytest.mark.parametrize(
    "body",
    [
        "LOOP h = int(w[i]); out[i] = x[h % 14 // 2 * 5 % 7] + 100 * x[h % 8 // 2]",
        "LOOP h = int(w[i]); out[i] = x[(h % n + i) % n] + 100 * x[(h * h + 3 * h) % 16]",
        "LOOP out[i] = (1 << 11 * i + 3) % 1000003 + (int(w[i]) * 2**62 >> 70)",
        "LOOP out[i] = (i * 6364136223846793005 + 2**64 - 1) % 2**64 // 2",
        "h = 1\n LOOP h = (h * 1099511628211 + int(w[i])) % (2**61 - 1); out[i] = h",
        "h = 0\n LOOP h = h * 1000003 + v[i]; out[i] = h",
        "h = 1\n LOOP h += v[i]; h *= 1000003; out[i] = h",
        "LOOP h = int(w[i])\n  for j in range(h - 2 * (h > 0), h + 1): out[i] += j % 5",
        "h = 1\n LOOP h = h * 1099511628211 % (2**61 - 1); out[i] = h\n h /= 3\n LOOP real[i] = h",
        "t = 0\n LOOP t += max(f[i], 1); t = t * 2 + f[i]; real[i] = t",
        "LOOP out[i] = math.floor(int(w[i]))",
        "LOOP for j in range(min(n // 2 + 1, 9) + (n // 2 + 1) % 5): x[j] += i",
        "LOOP real[i] = (int(w[i]) - 2) / 3 + (1 / (1 << 16 * i))",
        "LOOP out[i] = int(int(w[i]) < float(2**63)) + 2 * int(w[i] < 2**63 + i)",
        "LOOP real[i] = f32(int(w[i]) % 2**39 + 2**62 + 2**38 - 12344)",
        "LOOP out[i] = int(w[i]) * 4 if -9 < w[i] < 9 else 7 // int(w[i])",
    ],
)
def test_large_integers_give_pythons_result(body):
    source = source_of(body)
    for kernel in (parse(source), parse(source).optimize()):
        assert results(kernel.compile()) == results(as_python(source))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("LOOP out[i] = (1 << 30 * i) % 1000003", IntegerOverflowError),
        ("p = 1\n LOOP p *= 1000 * (i + 1); real[i] = 1 / p", IntegerOverflowError),
        ("best = 1 << 40\n LOOP best = min(best, v[i]); out[i] = best", IntegerOverflowError),
        ("best = 2**31 - 1\n LOOP out[i] = best + 1; best = min(best, v[i])", IntegerOverflowError),
        ("LOOP out[i] = (v[i] if w[i] == 0 else i) * 2**30", IntegerOverflowError),
        ("LOOP out[i] = v[i] + i * 2**30", IntegerOverflowError),
        ("LOOP out[i] = -int(w[i])", IntegerOverflowError),
        ("LOOP out[i] = int(w[i]) // -1", IntegerOverflowError),
        ("LOOP v[i] = w[i]", IntegerOverflowError),
        ("t = empty(n, i32)\n LOOP t[i] = w[i]\n LOOP out[i] = t[i]", IntegerOverflowError),
        ("LOOP out[i] = f[i] * 1e30", IntegerOverflowError),
        ("LOOP out[i] = int(f[i] * nan)", dw.UndefinedError),
        ("LOOP out[i] = 1 << i - 1", dw.UndefinedError),
        ("LOOP out[i] = 7 % int(w[i])", ZeroDivisionError),
        ("assert n\n h = int(w[0])\n t = zeros(h, f64)\n LOOP real[i] = t[i % 2]", OverflowError),
    ],
)
def test_an_integer_that_cannot_be_kept_raises(body, error):
    kernel = parse(source_of(body))
    for form in (kernel,) if "zeros" in body else (kernel, kernel.optimize()):
        with pytest.raises(error):
            results(form.compile())


@pytest.mark.parametrize(
    "body",
    [
        "LOOP out[i] = min(f32(f[i]), 2**24 + 1)",
        "LOOP out[i] = 2**53 + 1 if i else 0.5",
        "h = 1\n LOOP out[i] = h; h = h * 1099511628211 % (2**61 - 1) if i < 5 else 0.5",
        "t = 0\n LOOP t += int(w[i]) if i < 5 else f[i]; out[i] = t",
    ],
)
def test_an_integer_that_a_float_type_would_change_is_refused(body):
    with pytest.raises(dw.ParseError, match="exact"):
        parse(source_of(body))


def test_small_integers_need_no_checks():
    body = "LOOP h = int(w[i]); out[i] = int(v[i]) * 3 + (h >> 8) + int(v[i] + i) + x[h % 16]"
    assert "dw_fail" not in parse(source_of(body)).optimize().to_c()


SPECIALS = [0.0, -0.0, -0.5, 0.5, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e38, -1e38, 1e-45]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_special_floats_agree_in_a_vector_its_tail_and_numpy(dtype):
    values = [f"{f}({'a, b' if arity == 2 else 'a'})" for f, arity in FLOAT_FUNCTIONS.items()]
    values += [f"a ** {power}" for power in ("b", 0.5, -0.5, 1, -1, 2, 3, 0.25, 1.5, 0)]
    values += ["maximum(a, b)", "minimum(a, b)", "max(a, b)", "min(a, b)", "a // b", "a % b"]
    values += ["0 - a", "a + 0", "-(a - b)", "abs(a) * b", "f64(i64(a))", "f64(i32(a))", "erf(a)"]
    values += [f"math.{name}(f64(a)) if abs(a) < 9 else 0" for name in ("trunc", "floor", "ceil")]
    lines = [
        f" for i in range(n): a = x[i]; b = y[i]; out[{k}, i] = {v}" for k, v in enumerate(values)
    ]
    header = f"def k(n: size, x: {dtype}[n], y: {dtype}[n], out: f64[{len(values)}, n]):"
    source = "from math import erf\nimport math\n" + "\n".join([header, *lines])
    kernel = parse(source)
    for loop in kernel.loops:
        kernel = kernel.vector(loop)
    run, python = kernel.compile(), as_python(source)
    for a in SPECIALS:
        for b in SPECIALS:
            x, y = (np.full(67, number, f"float{dtype[1:]}") for number in (a, b))
            found, expected = np.empty((len(values), 67)), np.empty((len(values), 1))
            run(x, y, found)
            with np.errstate(all="ignore"):
                python(1, x, y, expected)
            signs = (np.signbit(found) == np.signbit(expected)) | np.isnan(expected)
            same = np.isclose(found, expected, 1e-6, 2e-45, equal_nan=True) & signs
            assert same.all(), (a, b, [v for v, row in zip(values, same) if not row.all()])


def test_floor_division_of_f32_rounds_as_numpys():
    x, y = np.random.default_rng(0).random((2, 500), np.float32) * np.float32([[1e8], [7]])
    source = (
        "def k(n: size, x: f32[n], y: f32[n], q: f32[n]):\n for i in range(n): q[i] = x[i] // y[i]"
    )
    parse(source).compile()(x, y, q := np.empty_like(x))
    assert (q == x // y).all()


def stepping(lines):
    steps = "".join(f"  j{k + 1} = j{k} + 1 if j{k} + 1 < n else 0\n" for k in range(lines))
    return f"LOOP j0 = i\n{steps}  out[i] = w[j{lines}]"


def chained(lines):
    steps = [
        f"t{k + 1} = empty(n, i64)\n LOOP t{k + 1}[i] = t{k}[(i * i + i // 2) % n]"
        for k in range(lines)
    ]
    return "\n ".join([*steps, f"LOOP out[i] = t{lines}[i]"]).replace("t0[", "w[")


def guarded(lines):
    return (
        "LOOP out[i] = " + "".join(f"x[i + {k}] if w[i] == {k} else " for k in range(lines)) + "0"
    )


def congruential(lines):
    steps = "".join(f"  j{k + 1} = (j{k} * 1103515245 + 12345) % n\n" for k in range(lines))
    return f"LOOP j0 = i\n{steps}  out[i] = w[j{lines}]"


@pytest.mark.parametrize("body", [stepping, chained, guarded, congruential])
def test_code_grows_with_the_source(body):
    short, long = (parse(source_of(body(lines))).optimize() for lines in (15, 60))
    assert len(long.to_c()) < 6 * len(short.to_c()) and len(str(long)) < 6 * len(str(short))
    assert results(short.compile()) == results(as_python(source_of(body(15))))
