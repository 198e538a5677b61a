"""Reading kernels: from text, from functions, from the builder and on the command line."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

import dimwise as dw
from dimwise import loops
from dimwise.cli.main import main
from dimwise.loops import f32, size
from support.kernels import as_python

DOUBLE = """\
def double(n: size, x: f32[n], out: f32[n]):
    for i in range(n):  # parallel, vector
        out[i] = x[i] * 2
"""
SHIFT = 0.25


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("while n: pass", "line 2: a kernel cannot contain `while n:`"),
        ("return x", "cannot contain"),
        ("x[0] = open('f')", "cannot contain `'f'`"),
        ("x[0] = print(1)", "`print` is not a function"),
        ("x[0] = y", "`y` is not a parameter"),
        ("x[0, 0] = 1", "x has 1 dimension"),
        ("x[0:2] = 1", "cannot contain"),
        ("x[0.5] = 1", "where an integer belongs"),
        ("x[n > 0] = 1", "where an integer belongs"),
        ("x[0] = x", "x is an array"),
        ("x[n // 0] = 1", "division by zero"),
        ("n = 3", "cannot change"),
        ("for n in range(3): pass", "n is in use"),
        ("for i in range(0, n, n): pass", "constant other than 0"),
        ("for i in x: pass", "for i in range"),
        ("for i in range(n): i += 1", "cannot change"),
        ("for i in range(n): s = x[i]\n    x[0] = s", "line 3: s may have no value"),
        ("for i in range(n): pass\n    x[i] = 0", "i may have no value"),
        ("if n: s = 1.0\n    x[0] = s", "s may have no value"),
        ("s = x[0]\n    s += f64(1)", "now f32 and now f64"),
        ("x[0] = x[0] if n else i32(1)", "now f32 and now i32"),
        ("x[0] = (x[0] > 0) + (x[1] > 0)", "convert a bool"),
        ("x[0] = x[0] or 1", "take bools"),
        ("x[0] = x[0] & 1", "takes integers"),
        ("x[0] = 2 ** n", "needs a constant"),
        ("assert x[0] > 0", "about sizes"),
        ("for i in range(n): assert n > 0", "outside loops"),
        ("t = empty(n, complex)", "is not a type"),
        ("x[0] = (", "line 2"),
        ("x[0] = 1\0", "null"),
    ],
)
def test_what_is_not_a_kernel_gets_a_message(body, message):
    with pytest.raises(dw.ParseError, match=message):
        loops.parse(f"def f(n: size, x: f32[n]):\n    {body}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no function"),
        ("def f(x): pass", "x needs a type"),
        ("def f(x: f32[q]): pass", "`q` is not a parameter"),
        ("def f(max: size): pass", "another name"),
        ("def f(n: size = 1): pass", "no defaults"),
        ("def f(x: f32[2].strides(1, 2)): pass", "2 stride"),
        ("def f(n: size): pass\ndef g(n: size): pass", "name one of: f, g"),
        ("from mine import exp\ndef f(x: f32[1]): x[0] = exp(1)", "not a function"),
        ("K = 1\nK += 1\ndef f(x: f32[1]): x[0] = K", "not a parameter"),
    ],
)
def test_bad_signatures_and_modules(source, message):
    with pytest.raises(dw.ParseError, match=message):
        loops.parse(source)


def test_asserts_that_cannot_hold():
    with pytest.raises(dw.ContradictionError):
        loops.parse("def f(n: size):\n    assert n > 3\n    assert n < 2")


@pytest.mark.parametrize(
    "body",
    [
        "x[0] = " + "(" * 200_000 + "1" + ")" * 200_000,
        "x[0] = " + "x[0] + " * 50_000 + "1",
        "x[0] = " + "-" * 100_000 + "1",
        "x[0] = 9 ** 9 ** 9 ** 9",
        "x[0] = 1 << 10**15",
        "x[0] = " + "9" * 10_000,
        "if n == 0: pass\n" + "    elif n == 1: pass\n" * 200,
        "x[0] = " + "max(" + "x[0], " * 1000 + "1)",
        "x[0] = " + "(x[0] < " * 60 + "x[0]" + " < x[0])" * 60,
        "pass\n" * 300_000,
    ],
    ids=lambda body: body[:12],
)
def test_input_past_a_limit_is_refused(body):
    with pytest.raises((dw.LimitError, dw.ParseError)):
        loops.parse(f"def f(n: size, x: f32[n]):\n    {body}")


def test_nothing_is_executed(tmp_path):
    mark = tmp_path / "ran"
    assert loops.parse(f"open({str(mark)!r}, 'w')\n{DOUBLE}").name == "double"
    assert not mark.exists()


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + DOUBLE,
        DOUBLE.replace("\n", "\r\n"),
        DOUBLE.replace("    ", "\t"),
        "\n# note\n" + "".join("    " + line for line in DOUBLE.splitlines(True)),
        DOUBLE.replace("f32[n]", "'np.float32[n]'"),
        "TWO = 2\ndef helper(a): return a\n" + DOUBLE.replace("* 2", "* TWO"),
    ],
)
def test_source_as_people_save_it(source):
    assert str(loops.parse(source)) == DOUBLE


def test_variables_take_their_type_from_later_lines():
    kernel = loops.parse("""
        def f(n: size, x: f32[n], out: f64[2]):
            total = 0
            for i in range(n):
                if x[i] > 0:
                    term = x[i]
                else:
                    term = 0.1
                total += term
            out[0] = total
            out[-1] = n
    """)
    assert "total = f32(0)" in str(kernel) and "term = f32(0.1)" in str(kernel)
    assert "out[1] = n" in str(kernel)


def test_the_decorator_reads_globals_and_closures():
    gain = 3

    @loops.kernel
    def shifted(n: size, x: f32[n], out: f32[n]):  # noqa: F821
        """A docstring."""
        for i in range(len(x)):
            out[i] = math.sqrt(x[i]) * gain + np.tanh(x[i]) + SHIFT

    assert "out[i] = float(sqrt(f64(x[i]))) * 3 + tanh(x[i]) + 0.25" in str(shifted)
    with pytest.raises(dw.InputError, match="not available"):
        loops.kernel(as_python(DOUBLE))


def test_the_builder():
    b = loops.Builder("softmax")
    n, m = b.size("n"), b.size("m")
    x, heat = b.array("x", f32, (n, m)), b.scalar("heat", "f32")
    b.require(m >= 1)
    top = b.reduce("top", (n,), (m,), lambda i, j: x[i, j], op="max")
    e = b.compute("e", (n, m), lambda i, j: np.exp((x[i, j] - top[i]) / heat))
    total = b.reduce("total", (n,), (m,), lambda i, j: e[i, j])
    b.compute("out", (n, m + 1), lambda i, j: b.select(j < m, e[i, j] / total[i], -1), output=True)
    b.reduce("hits", (), (n, m), lambda i, j: (i < j) & (0 < x[i, j]), output=True)
    kernel = b.build().optimize()

    data = np.random.default_rng(0).standard_normal((11, 5), np.float32)
    out, hits = np.empty((11, 6), np.float32), np.empty((), np.int64)
    kernel.compile()(data, 2, out, hits)
    expected = np.exp(data / 2) / np.exp(data / 2).sum(1, keepdims=True)
    np.testing.assert_allclose(out, np.pad(expected, [(0, 0), (0, 1)], constant_values=-1), 1e-5)
    assert hits == np.triu(data > 0, 1).sum()

    with pytest.raises(dw.UndecidedError, match="select"):
        b.compute("bad", (n,), lambda i: max(top[i], 0))
    for name in ("x", "a: size): pass #", "for"):
        with pytest.raises(dw.InputError):
            b.size(name)


def test_the_command(tmp_path, capsys):
    file = tmp_path / "kernels.py"
    file.write_bytes(("\ufeff" + DOUBLE.replace("  # parallel, vector", "")).encode())
    assert main(["loops", str(file)]) == 0
    assert capsys.readouterr().out.endswith(DOUBLE)
    assert main(["loops", str(file), "--emit", "c"]) == 0
    assert "out[i] = x[i] * 2.0f;" in capsys.readouterr().out

    file.write_text(DOUBLE.replace("x[i]", "x[i + 1]"))
    assert main(["loops", str(file)]) == 1
    assert "in double, x[i + 1] is out of range at i = 0 when n = 1" in capsys.readouterr().err
    for content, message in [(b"def f(:", "line 1"), (DOUBLE.encode("utf-16"), "not UTF-8")]:
        file.write_bytes(content)
        assert main(["loops", str(file)]) == 2
        assert message in capsys.readouterr().err


def test_output_does_not_depend_on_the_hash_seed():
    script = (
        "import random; from dimwise.loops import parse\n"
        "from support.kernels import random_kernel\n"
        "for k in range(3): print(parse(random_kernel(random.Random(k))).optimize().to_c())"
    )
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for seed in "12"
    ]
    assert outputs[0] == outputs[1]
