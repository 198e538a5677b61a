import random
import shutil
import subprocess

import pytest

import dimwise as dw
from support.programs import (
    EDGES,
    NAMES,
    context_around,
    ladder,
    random_point,
    random_pool,
    staircase,
    value_at,
)
from support.scale import SEED, cases

a, b, c = (dw.parse(name) for name in NAMES)


def check(tmp_path, programs, compiler="cc", bits=64):
    """Runs each `(expression, context, points)`. Any overflow or division by 0 ends the program."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source, calls, expected = [dw.C_HELPERS, "#include <stdio.h>"], [], []
    for index, (e, ctx, points) in enumerate(programs):
        code = dw.to_c(e, ctx, bits=bits)
        kind, spec = ("double", "%a") if e.sort == 2 else ("long long", "%lld")
        parameters = ", ".join(f"int{bits}_t {name}" for name in NAMES)
        source += [code.helpers, f"{kind} f{index}({parameters}) {{", *code.lines]
        source.append(f"return {code.result}; }}")
        for point in points:
            arguments = ", ".join(dw.to_c(value).result for value in point)
            calls.append(f'printf("{spec}\\n", f{index}({arguments}));')
            expected.append((e, point, value_at(e, point)))
    path = tmp_path / ("main.c" if compiler == "cc" else "main.cpp")
    path.write_text("\n".join([*source, "int main(void) {", *calls, "return 0; }"]))
    flags = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"]
    subprocess.run([compiler, *flags, path, "-o", tmp_path / "main", "-lm"], check=True)
    output = subprocess.run([tmp_path / "main"], check=True, capture_output=True, text=True)
    for line, (e, point, value) in zip(output.stdout.split(), expected, strict=True):
        got = float.fromhex(line) if e.sort == 2 else int(line)
        assert got == value, (str(e), point)


@pytest.mark.fuzz
@pytest.mark.parametrize("bits", [32, 64])
def test_code_that_fits_equals_python_and_never_overflows(tmp_path, bits):
    rng, programs = random.Random(SEED + bits), []
    fits = dw.fits_int32 if bits == 32 else dw.fits_int64
    while len(programs) < cases(200):
        e, point = random_pool(rng, 7, floats=True)[-1], random_point(rng)
        ctx = context_around(rng, point)
        if all(-(2 ** (bits - 1)) <= value < 2 ** (bits - 1) for value in point):
            if value_at(e, point) is not None and fits(e, ctx):
                programs.append((e, rng.choice([ctx, None]), [point]))
    check(tmp_path, programs, bits=bits)


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_helpers_at_the_edges(tmp_path, compiler):
    points = [(x, d, 0) for x in EDGES for d in EDGES if d != 0]
    fitting = [point for point in points if point[:2] != (-(2**63), -1)]
    programs = [(e, None, points) for e in [a % b, a / b, a < b * 1.0, a * 1.0 <= b]]
    check(tmp_path, [*programs, (a // b, None, fitting)], compiler)


def test_literals_are_wide_enough(tmp_path):
    programs = [2**30 * dw.where(a > 0, 4, 0), dw.max(a, -(2**63)), a - 2**63, a >= -(2**63)]
    check(tmp_path, [(e, None, [(1, 0, 0)]) for e in programs])
    with pytest.raises(dw.LimitError, match="64 bits"):
        dw.to_c(a + 2**63)


def test_branches_keep_their_divisions_and_overflows(tmp_path):
    points = [(5, 0, 0), (-77, 1, 0), (12345, 100, 0), (9, -4, 0)]
    cube = (1000 * a * a * a + 2000 * a * a + 3000 * a + 1) // 7
    guarded = dw.where(a < 100, dw.max(cube, 5) + cube, 0)
    programs = [(ladder(200), None, points), (staircase(200), None, points)]
    check(tmp_path, [*programs, (guarded, None, [(2**40, 0, 0), (3, 0, 0)])])


def test_bare_operators_need_a_proof():
    ctx = dw.Context()
    n = ctx.symbol("n", min=1)
    with ctx.loop("i", 4 * n) as i:
        assert dw.to_c(i // n + i % 3, ctx).result == "i % 3 + i/n"
        assert dw.to_c((4 * n - 1 - i) // 3, ctx).result.count("dw_") == 0
        assert dw.to_c((i - n) % 3, ctx).result == "dw_mod(i - n, 3)"
        assert dw.to_c(i // (n - 2), ctx).result == "dw_floordiv(i, n - 2)"
    assert dw.to_c(a // 2).result == "dw_floordiv(a, 2)"
    assert "dw_floordiv" in dw.to_c(a // 2).helpers
    assert "dw_mod" not in dw.to_c(a // 2).helpers


def test_names_are_safe():
    ctx = dw.Context()
    symbols = [ctx.symbol(name) for name in ["int", "int_", "dw_mod", "größe", "INT64_MAX"]]
    names = dw.to_c(dw.sum(symbols)).names
    assert [names[s] for s in symbols] == [
        "int__",
        "int_",
        "v_dw_mod",
        "gru00f6u00dfe",
        "v_INT64_MAX",
    ]


def test_what_has_no_c_form_is_refused():
    with pytest.raises(dw.InputError, match="no exact form"):
        dw.to_c(round(a / b, 2))


def test_fits_int32_looks_at_every_step():
    ctx = dw.Context()
    m, n = ctx.symbol("m", min=1, max=2**20), ctx.symbol("n", min=1, max=2**20)
    zero = ctx.symbol("z", min=0, max=0)
    assert dw.fits_int32([m + n, m // n, m < n], ctx)
    for e in [m * n // 2**20, m * n % 7, m * n * zero, m * n > 5, 4096 * m - 4096 * n]:
        assert not dw.fits_int32(e, ctx)
    ctx.assume(m * n <= 2**31 - 1)
    with ctx.loop("i", m) as i, ctx.loop("j", n) as j:
        assert dw.fits_int32(i * n + j, ctx)
        assert not dw.fits_int32(i * n + j + 2, ctx)


def test_what_a_comparison_computes_does_not_depend_on_the_names():
    ctx = dw.Context()
    p, q = ctx.symbol("p", min=0, max=2**31 - 1), ctx.symbol("q", min=0, max=2**31 - 1)
    for claim in (p == q + 5, q == p + 5):
        plain = dw.to_c(claim, ctx).result
        swapped = dw.to_c(claim, ctx, names={"p": "q", "q": "p"}).result
        assert swapped.translate(str.maketrans("pq", "qp")) == plain
        assert dw.fits_int32(claim, ctx) == ("+" not in plain)
