"""The rewrite of a Triton kernel's size arithmetic to 32 bits, on kernel text."""

import random

import pytest

from dimwise.torch.patches.inductor.triton.launcher import compute_multiplier
from dimwise.torch.patches.inductor.triton.narrowing import (
    INT32_MAX,
    KernelArguments,
    narrow_kernel,
)
from dimwise.torch.patches.inductor.triton.versions import evaluate_bound
from support.scale import SEED, cases

SIZES = frozenset({"ks0", "ks1"})
ARGUMENTS = KernelArguments(frozenset({"in_ptr0"}), SIZES | {"xnumel"}, SIZES, ("x",), False)
HEADER = "xindex = xoffset\nx0 = xindex + ks0\n"
QUOTIENT = "y = ({}.to(tl.uint64) * multiplier0 >> shift0).to(tl.int32)"


def test_multiplier_gives_the_quotient():
    rng = random.Random(SEED)
    divisors = [2**bit + step for bit in range(1, 31) for step in (-1, 0, 1)] + [INT32_MAX]
    for divisor in divisors + [
        rng.randrange(1, 2 ** rng.randint(1, 31)) for _ in range(cases(500))
    ]:
        multiplier, shift = compute_multiplier(divisor)
        assert -(2**31) <= multiplier < 0
        last_multiple = INT32_MAX // divisor * divisor
        for dividend in 0, divisor - 1, divisor, last_multiple - 1, last_multiple, INT32_MAX:
            assert dividend * (multiplier + 2**32) >> shift == dividend // divisor


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("y = tl.load(in_ptr0 + ks1 * x0)", "y = tl.load(in_ptr0 + ks1 * x0)"),
        ("y = x0 + ks1 * tmp0", "y = x0.to(tl.int64) + ks1.to(tl.int64) * tmp0"),
        ("y = (ks0 * ks1).to(tl.float32)", "y = (ks0 * ks1).to(tl.float32)"),
        ("y = x0.to(tl.float64, bitcast=True)", "y = x0.to(tl.int64).to(tl.float64, bitcast=True)"),
        ("y = x0 + 4294967296", "y = x0.to(tl.int64) + 4294967296"),
        ("y = (x0 - 1) // ks1", "y = (x0 - 1) // ks1"),
        ("y = x0 // (2 * ks1)", QUOTIENT.format("(x0.to(tl.uint32) // 4 * 4)")),
        ("y = x0 // (2 + ks1)", QUOTIENT.format("x0.to(tl.uint32)")),
        ("y = ks0\ny = y * ks1", "y = ks0.to(tl.int64)\ny = y * ks1.to(tl.int64)"),
    ],
)
def test_rewritten_statement(statement, expected):
    assert narrow_kernel(HEADER + statement, ARGUMENTS, {"ks1"}, 4).body.endswith(HEADER + expected)


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice(["xindex", "x0", "ks0", "ks1", "3", "(-1)", "64"])
    left, right = (generate_expression(rng, rng.randrange(depth)) for _ in range(2))
    return f"({left} {rng.choice(['+', '-', '*', '*', '//', '%', '<'])} {right})"


def test_bounds_cover_random_expressions():
    rng = random.Random(SEED)
    for _ in range(cases(500)):
        text = f"{generate_expression(rng, 3)} + ks1"
        narrowing = narrow_kernel(f"{HEADER}use({text})", ARGUMENTS, (), 4)
        values = {name: rng.randint(1, 30) for name in sorted(ARGUMENTS.integers)}
        bounds = [evaluate_bound(b, values) for b in (*narrowing.bounds, *narrowing.arguments)]
        for index in range(values["xnumel"]):
            try:
                value = eval(text, values | {"xindex": index, "x0": index + values["ks0"]})
            except ZeroDivisionError:
                continue
            assert abs(value) <= max(64, *bounds), (text, values)
