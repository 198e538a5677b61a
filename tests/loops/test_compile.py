"""Bounds checks, compiled code, and the checks before a call."""

import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dimwise as dw
from dimwise.loops import ArgumentError, BoundsError, IntegerOverflowError, parse
from support.kernels import NAMESPACE, as_python

ADD = """
def add(n: size, m: size, x: f32[n, m], y: f32[n, m], out: f32[n, m]):
    assert m % 2 == 0
    for i in range(n):
        for j in range(m):
            out[i, j] = x[i, j] + y[i, j]
"""
GATHER = """
def gather(n: size, m: size, x: f32[m], where: i64[n], out: f32[n]):
    for i in range(n):
        out[i] = x[where[i]] if where[i] != -1 else 0
"""


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(scope="module")
def add():
    return parse(ADD).optimize().compile()


def test_sizes_are_inferred_or_given(add):
    x, out = ones(3, 4), ones(3, 4)
    x.flags.writeable = False
    add(x, x, out)
    add(3, 4, x, out.copy(), out)
    add(x, out=out, y=out.copy(), m=4)
    assert (out == 4).all()
    add(ones(0, 4), ones(0, 4), ones(0, 4))


def unaligned():
    return np.frombuffer(bytearray(49), np.float32, offset=1).reshape(3, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda out: (ones(3, 4), np.ones((3, 4)), out), "y must have dtype float32, not float64"),
        (lambda out: (ones(3, 4).astype(">f4"), ones(3, 4), out), "x must have dtype"),
        (lambda out: (ones(12), ones(3, 4), out), "x must have 2 dimension"),
        (lambda out: (ones(3, 4), ones(3, 2), out), r"y must have the shape \[n, m\], which is"),
        (lambda out: (ones(4, 3).T, ones(3, 4), out), r"x must have the strides \(4, 1\)"),
        (lambda out: (ones(3, 4)[::-1], ones(3, 4), out), "x must have the strides"),
        (lambda out: (ones(4, 3), ones(4, 3), out.reshape(4, 3)), "assert m % 2 == 0 fails"),
        (lambda out: (out, ones(3, 4), out), "x and out overlap"),
        (lambda out: (ones(2, 4), out[1:], out[:2]), "y and out overlap"),
        (lambda out: (ones(3, 4), ones(3, 4), np.broadcast_to(out, (3, 4))), "read-only"),
        (lambda out: (unaligned(), ones(3, 4), out), "not aligned"),
        (lambda out: ([[1.0]], ones(3, 4), out), "x must be a NumPy array, not list"),
        (lambda out: (ones(3, 4), out), "out is missing"),
        (lambda out: (2, 4, ones(3, 4), ones(3, 4), out), "when n = 2"),
        (lambda out: (3.0, 4, ones(3, 4), ones(3, 4), out), "n must be an integer"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(add, make, message):
    add(ones(3, 4), ones(3, 4), ones(3, 4))
    out = ones(3, 4)
    with pytest.raises(ArgumentError, match=message):
        add(*make(out))
    assert (out == 1).all()


def test_strides_from_sizes_and_views_that_interleave():
    run = parse("""
        def f(n: size, s: int, t: size, gain: f32, x: f32[n + 1].strides(s), y: f32[n].strides(t)):
            for i in range(n):
                y[i] = (x[i + 1] - x[i]) * gain
    """).compile()
    memory = np.arange(9, dtype=np.float32)
    run(0.5, memory[::-2], memory[1::2])
    assert memory.tolist() == [0, -1, 2, -1, 4, -1, 6, -1, 8]
    run(1, memory[:2], memory[4:5])
    assert memory[4] == -1
    with pytest.raises(ArgumentError, match="two elements one"):
        run(1, ones(3), np.lib.stride_tricks.as_strided(ones(1), (2,), (0,)))
    with pytest.raises(ArgumentError, match=r"x must have the shape \[n \+ 1\]"):
        run(1, ones(0), ones(0))
    with pytest.raises(ArgumentError, match="gain must be a number"):
        run("1", ones(3), ones(2))


def test_channels_last():
    kernel = parse("""
        def relu(n: size, c: size, h: size, w: size, x: f32[n, c, h, w], out: f32[n, c, h, w]):
            for b in range(n):
                for k in range(c):
                    for i in range(h):
                        for j in range(w):
                            out[b, k, i, j] = max(x[b, k, i, j], 0)
    """).optimize(strides={"out": "channels_last"})
    assert kernel.loops == ["b", "i", "j", "k"]
    run = kernel.compile()
    for n, c, h, w in [(2, 35, 4, 37), (1, 1, 3, 1), (2, 3, 0, 1)]:
        x = np.random.default_rng(0).standard_normal((n, c, h, w), np.float32)
        out = np.empty((n, h, w, c), np.float32).transpose(0, 3, 1, 2)
        run(x, out)
        assert (out == np.maximum(x, 0)).all()


@pytest.mark.parametrize("mask", [False, True])
def test_four_billion_iterations_split_and_count(mask):
    kernel = parse("""
        def count(out: i64[2]):
            for i in range(4_000_000_000):
                out[0] += 1
                out[1] = i
    """).split("i", 1_000_003, mask)
    assert f"range({3999 + mask})" in str(kernel)
    out = np.zeros(2, np.int64)
    # The mask becomes a bound, so that the C compiler can count without looping.
    (kernel.split_at("i_inner") if mask else kernel).compile()(out)
    assert out.tolist() == [4_000_000_000, 3_999_999_999]


def test_sizes_of_any_magnitude():
    run = parse("def f(n: size, out: i64[1]):\n    out[0] = (n * n * n) % 1000").compile()
    out = np.zeros(1, np.int64)
    for n in (2_000_001, 3_000_001, 2**40 + 1, 7):
        run(out, n=n)
        assert out[0] == n**3 % 1000
    with pytest.raises(IntegerOverflowError, match="n = 4611686018427387904"):
        run(out, n=2**62)
    with pytest.raises(ArgumentError, match="64 bits"):
        run(out, n=2**64)
    with pytest.raises(ArgumentError, match="pass it as n="):
        run(out)
    with pytest.raises(ArgumentError, match="n must not be negative"):
        run(out, n=-1)
    assert "n**3 < 2**63" in run.source


class TestBounds:
    def test_each_access_is_proved_or_has_an_overrun(self):
        kernel = parse("""
            def f(n: size, m: size, x: f32[n], out: f32[m]):
                for i in range(m):
                    out[i] = x[2 * i]
        """)
        load, store = kernel.check_bounds()
        assert (store.subject, store.status, load.status) == ("out[i]", "proved", "overrun")
        assert load.iteration["i"] < load.sizes["m"] and 2 * load.iteration["i"] >= load.sizes["n"]
        with pytest.raises(BoundsError, match=r"x\[2\*i\] is out of range at i = \d+ when n = "):
            kernel.compile()
        run = kernel.compile(bounds="check")
        run(ones(5), ones(3))
        with pytest.raises(BoundsError, match="at i = 2 when n = 4, m = 3"):
            run(ones(4), ones(3))

    def test_proved_kernels_have_no_checks(self):
        assert "dw_fail" not in parse(ADD).to_c() + parse(GATHER).to_c(bounds="trust")

    @pytest.mark.parametrize("optimize", [False, True])
    def test_an_indirect_index_is_checked_where_it_is_used(self, optimize):
        kernel = parse(GATHER).optimize() if optimize else parse(GATHER)
        assert [f.subject for f in kernel.check_bounds() if f.status != "proved"] == ["x[index]"]
        run, x = kernel.compile(), np.arange(1, 4, dtype=np.float32)
        where, out = np.resize([2, -1, 0], 300_000), ones(300_000)
        run(x, where, out)
        assert out[-3:].tolist() == [3, 0, 1]
        run(ones(0), np.array([-1]), out[:1])
        for bad in (3, -2, 2**63 - 1, -(2**63)):
            where[200_000] = bad
            with pytest.raises(BoundsError, match=f"at i = 200000, index = {bad} when"):
                run(x, where, out)

    def test_ranges_and_arithmetic_from_data(self):
        run = parse("""
            def rows(n: size, m: size, ends: i64[n + 1], x: f32[m], out: f32[n]):
                for i in range(n):
                    out[i] = 0
                    for p in range(ends[i], ends[i + 1]):
                        out[i] += x[2 * p]
        """).optimize().compile()  # fmt: skip
        out = ones(3)
        run(np.array([0, 2, 2, 3]), np.arange(5, dtype=np.float32), out)
        assert out.tolist() == [2, 0, 4]
        with pytest.raises(BoundsError, match="out of range"):
            run(np.array([0, 2, 2, 4]), ones(5), out)
        with pytest.raises(BoundsError, match="out of range"):
            run(np.array([-(2**63), 1 - 2**63, 0, 0]), ones(5), out)

    def test_divisors_need_their_own_proof(self):
        source = "def f(n: size, m: size, x: f32[m], y: f32[n]):\n for i in range(n):\n  y[i] = "
        kernel = parse(source + "x[i % m]")
        with pytest.raises(BoundsError, match="i % m divides by zero at i = 0 when n = 1, m = 0"):
            kernel.compile()
        with pytest.raises(BoundsError, match="divides by zero"):
            kernel.optimize().compile(bounds="check")(ones(0), ones(2))
        for guarded in ("x[i % m] if m > 0 else 0", "m > 0 and i % m == 0", "i // m if m else 0"):
            assert "dw_fail" not in parse(source + guarded).optimize().to_c()

    def test_a_temporary_that_cannot_be_allocated(self):
        kernel = parse("""
            def f(n: size, out: f32[1]):
                t = zeros(n - 1, f32)
                for i in range(n - 1):
                    out[0] += t[i]
        """)
        assert "the shape of t is negative when n = 0" in map(str, kernel.check_bounds())
        with pytest.raises(MemoryError, match="no memory for t"):
            kernel.compile(bounds="check")(ones(1), n=2**58)


SAMPLES = {
    "f32": [0.0, -0.0, 0.1, -2.5, 3.0, 1e30, math.inf, math.nan],
    "f64": [0.0, 0.1, -2.5, 3.0, 16777217.0, -1e200, -math.inf, math.nan],
    "i32": [0, 1, -1, 7, -9, 33, 2**31 - 1, -(2**31)],
    "i64": [0, 2, -1, -7, 64, 2**31 + 5, 2**63 - 1, -(2**63)],
    "bool": [False, True] * 4,
}
BINARY = [f"{{}} {op} {{}}" for op in "+ - * / // % < >= == != & | ^ << >>".split()]
BINARY += [f"{name}({{}}, {{}})" for name in ("maximum", "minimum", "min", "max", "copysign")]
UNARY = ["-{}", "~{}", "not {}", "abs({})", "sqrt({})", "floor({})", "rint({})", "isnan({})"]
UNARY += ["f32({})", "i32({})", "i64({})", "bool({})", "float({}) * 0.1", "where(i > 3, {}, 2)"]
INEXACT = [f"{name}({{}})" for name in ("exp", "log1p", "tanh", "arccos", "erf", "math.log")]
INEXACT += ["{} ** 2", "{} ** 3", "{} ** 0.5", "hypot({}, 2)", "arctan2(1, {})"]


@pytest.mark.parametrize("exact", [True, False])
def test_operators_on_every_pair_of_types_match_numpy(exact):
    left = [f"x_{dtype}[i]" for dtype in SAMPLES]
    right = [f"x_{dtype}[j]" for dtype in SAMPLES] + ["3", "0.1", "(j - 4)"]
    values = [form.format(a) for form in (UNARY if exact else INEXACT) for a in [*left, "(i - 4)"]]
    if exact:
        pairs = [(a, b) for k, a in enumerate(left) for b in right[k:]] + [("(i - 4)", "x_f32[j]")]
        values += [form.format(a, b) for form in BINARY for a, b in pairs]
        # Python would return this operand as it is, where a kernel rounds it to the other's type.
        values = [v for v in values if v not in ("min(x_f32[i], 0.1)", "max(x_f32[i], 0.1)")]
    arrays = [np.array(numbers, NAMESPACE[dtype]) for dtype, numbers in SAMPLES.items()]
    params = ", ".join(f"x_{dtype}: {dtype}[8]" for dtype in SAMPLES)
    scope = {**NAMESPACE, "math": math, "erf": math.erf}
    scope |= {f"x_{dtype}": array for dtype, array in zip(SAMPLES, arrays)}

    def accepted(value):
        try:
            return parse(f"def f(i: int, j: int, {params}, y: f64[1]): y[0] = {value}")
        except dw.ParseError:
            return None

    values = [value for value in values if accepted(value)]
    assert len(values) > (400 if exact else 50)
    lines = [f"  out[{k}, i, j] = {value}" for k, value in enumerate(values)]
    header = f"def f({params}, out: f64[{len(values)}, 8, 8]):\n for p in range(64):\n"
    kernel = parse(header + "  i = p // 8\n  j = p % 8\n" + "\n".join(lines))
    assert str(parse(kernel.to_python())) == str(kernel)
    out = np.empty((len(values), 8, 8))
    run = kernel.compile(bounds="trust")
    run(*arrays, out)
    for value, found in zip(values, out):
        code = compile(value, "<value>", "eval")
        for i, j in itertools.product(range(8), range(8 if "j" in value else 1)):
            try:
                with np.errstate(all="ignore"):
                    expected = float(eval(code, scope, {"i": i, "j": j}))
            except ArithmeticError, ValueError, TypeError:
                continue  # where Python raises, any value will do
            assert found[i, j] == pytest.approx(expected, 0 if exact else 1e-6, 0, True), (
                value,
                i,
                j,
            )


def test_names_cannot_break_the_c():
    names = ["double", "restrict", "NULL", "expf", "dw_fail", "dw_min", "größe", "_Bool", "int64_t"]
    names += ["double_", "v_NULL", "linux", "EXIT_FAILURE", "uint8_t", "free", "__func__", "I"]
    source = f"""
def main({", ".join(f"{name}: size" for name in names)}, malloc: f32[4], size_t: i64[4]):
    "*/ #include </nonexistent>"
    NAN = empty(double + 4, f32)
    for static in range(4):
        NAN[static] = exp(malloc[size_t[static]]) + {" + ".join(f"min({n}, 1)" for n in names)}
    for goto in range(4):
        malloc[goto] = NAN[goto]
"""
    x = np.zeros(4, np.float32)
    parse(source).compile()(*range(len(names)), x, np.arange(4))
    assert (x == len(names)).all()


def test_threads_of_both_kinds_give_the_serial_result(tmp_path):
    source = """
def product(n: size, m: size, k: size, a: f32[n, k], b: f32[k, m], out: f32[n, m]):
    for i in range(n):
        for j in range(m):
            total = f32(0)
            for p in range(k):
                total += a[i, p] * b[p, j]
            out[i, j] = total
"""
    a, b = (np.random.default_rng(0).random(s, np.float32) for s in [(170, 150), (150, 145)])
    expected = sum(a[:, p, None] * b[p] for p in range(150))

    def run(_):
        out = ones(170, 145)
        parse(source).optimize().compile()(a, b, out)
        return out

    with ThreadPoolExecutor(3) as pool:
        assert all((out == expected).all() for out in pool.map(run, range(3)))
    np.savez(tmp_path / "data", a, b, expected)
    script = (
        "import sys, numpy as np, dimwise.loops as loops\n"
        "a, b, expected = np.load(sys.argv[1]).values(); out = np.empty_like(expected)\n"
        f"loops.parse({source!r}).optimize().compile()(a, b, out)\n"
        "assert (out == expected).all()"
    )
    env = {**os.environ, "OMP_NUM_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path / "data.npz"], env=env, check=True)


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(1, n):\n  for j in range(2, m): y[i, j] = x[j, i] * 2 + z[j, i] + x[j, i]",
        "for i in range(n):\n  for j in range(m):\n   s = x[j, i]\n   if s > 0: y[i, j] += s",
        "for i in range(n):\n  for j in range(m): y[i, j] = x[j, i - 1] if i else 0",
        "for j in range(m):\n  for i in range(1, n): r[j] = r[j] * 0.5 + x[j, i] - z[j, i - 1]",
        "for j in range(m):\n  for i in range(1, n): x[j, i] += x[j, i - 1]",
        *[
            f"for j in range(m):\n  t = f32({first})\n  for i in range(1, n): t = {new}\n  r[j] = t"
            for first, new in [
                ("-inf", "max(t, -abs(z[j, i]) * x[j, i] * x[j, i])"),
                ("2", "min(t, copysign(z[j, i], x[j, i]) if z[j, i] == 0 else 1)"),
                ("-inf", "max(z[j, i], t)"),
                ("-inf", "maximum(t, z[j, i] + x[j, i])"),
            ]
        ],
    ],
)
def test_machine_schedules_change_no_bit(body):
    source = (
        f"def f(n: size, m: size, x: f32[m, n], z: f32[m, n], y: f32[n, m], r: f32[m]):\n {body}"
    )
    run, random = parse(source).optimize().compile(), np.random.default_rng(0)
    for n, m in [(0, 20), (16, 16), (33, 9), (70, 37), (5, 50)]:
        found = [random.standard_normal(s, np.float32) for s in [(m, n), (m, n), (n, m), m]]
        found[1][random.random((m, n)) < 0.03] = 0
        found[1][random.random((m, n)) < 0.01] = np.nan
        expected = [array.copy() for array in found]
        as_python(source)(n, m, *expected)
        run(*found)
        assert [repr(a.tolist()) for a in found] == [repr(a.tolist()) for a in expected], (n, m)


def test_machine_schedules_leave_dependent_loops_alone():
    source = """
def f(n: size, a: f32[n, n], b: f32[n, n], sums: f32[n]):
    for i in range(1, n):
        for j in range(n - 1):  # vector
            a[i, j] = a[i - 1, j + 1] + b[j, i]
    for i in range(1, n):
        total = sums[i - 1]
        for j in range(n):
            total += a[i, j]
        sums[i] = total
    for i in range(1, n):
        for j in range(n):  # parallel, vector
            b[i, j] += b[i - 1, j]
"""
    found = [np.random.default_rng(0).random(s, np.float32) for s in [(70, 70), (70, 70), 70]]
    expected = [array.copy() for array in found]
    as_python(source)(70, *expected)
    parse(source).compile()(*found)
    assert all((a == b).all() for a, b in zip(found, expected))
