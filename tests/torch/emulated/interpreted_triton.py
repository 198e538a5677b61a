"""Triton code from Inductor and from dimwise's printer, run on Triton's interpreter."""

import random
import runpy

import pytest
import torch
import triton.language
from torch._inductor.utils import run_and_get_code

import dimwise as dw
from support.programs import fitting_int64, value_at
from support.scale import SEED, cases
from support.triton_interpreter import enable_triton_interpreter
from support.view_programs import check_random_programs, numbered

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(out, inputs):
    a = tl.load(inputs + 0).to(tl.int{})
    b = tl.load(inputs + 1).to(tl.int{})
    c = tl.load(inputs + 2).to(tl.int{})
    {}
"""


@pytest.fixture(params=[False, True], ids=["pointers", "block_pointers"])
def use_block_pointers(request, plugin):
    """Enables Inductor's Triton back end on CPU tensors, with each kind of addressing."""
    if request.param and not hasattr(triton.language, "advance"):
        pytest.skip("this Triton has no block pointers")
    options = {"triton.use_block_ptr": request.param, "triton.prefer_nd_tiling": request.param}
    with enable_triton_interpreter(), torch._inductor.config.patch(options):
        yield request.param


def test_strided_view_is_loaded_as_a_block(use_block_pointers):
    x = numbered(9, 7, 12)[:, 1:, ::2]
    result, (code,) = run_and_get_code(torch.compile(lambda x: x + 1, dynamic=True), x)
    assert "@triton.jit" in code and ("make_block_ptr(in_" in code) == use_block_pointers
    torch.testing.assert_close(result, x + 1)


@pytest.mark.parametrize("seed", range(SEED, SEED + cases(1)))
def test_random_view_programs_equal_eager(use_block_pointers, seed):
    check_random_programs(seed, 12)


def test_pointwise_kernel_fuses_into_reduction(plugin):
    """Inductor fuses them only if it proves `a * b > a` for the sizes."""
    compiled = torch.compile(lambda x, y: (total := x + y, total.pow(2).sum(-1)), dynamic=True)
    with enable_triton_interpreter():
        _, (code,) = run_and_get_code(compiled, torch.randn(5, 7, 9), torch.randn(5, 7, 9))
    assert code.count(".run(") == 1


def test_printed_code_equals_python(tmp_path):
    rng = random.Random(SEED)
    for index, (expression, point, context) in enumerate(fitting_int64(rng, cases(300))):
        code = dw.to_triton(expression, rng.choice([context, None]))
        body = "\n    ".join([*code.lines, f"tl.store(out, {code.result})"])
        widths = [32 if -(2**31) <= value < 2**31 else 64 for value in point]
        (path := tmp_path / f"kernel{index}.py").write_text(KERNEL.format(*widths, body))
        output = torch.zeros(1, dtype=torch.int64)
        runpy.run_path(path)["kernel"][(1,)](output, torch.tensor(point))
        assert output.item() == value_at(expression, point), (body, point)
