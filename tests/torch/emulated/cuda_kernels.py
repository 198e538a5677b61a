"""Kernel selection and launch grids on an emulated H100, against those for static shapes."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx

from support.cuda.emulation import emulate_cuda, record_launches


@pytest.fixture(autouse=True)
def block_counts(plugin):
    with emulate_cuda(), record_launches() as block_counts, torch.no_grad():
        yield block_counts


def make_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda", dtype=dtype)


def trace_attention(inputs, *, dynamic):
    """Returns the attention kernel's name and the number of pads in the traced graph."""
    sources = []

    def record_source(module, example_inputs):
        sources.append(module.code)
        return module

    def compute_attention(*tensors):
        return F.scaled_dot_product_attention(*tensors)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=record_source)
    torch.compile(compute_attention, dynamic=dynamic, backend=backend)(*inputs)
    kernels = re.findall(r"_scaled_dot_product_(\w+?)_attention", sources[-1])
    return next(iter(kernels), "math"), sources[-1].count("pad_nd.default")


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        pytest.param([(4, 8, 128, 64)] * 3, torch.float32, id="float32"),
        pytest.param([(4, 8, 128, 64)] * 3 + [(4, 1, 128, 128)], torch.bfloat16, id="mask"),
        pytest.param([(4, 8, 100, 64)] * 3, torch.bfloat16, id="unpadded_head_size"),
    ],
)
def test_attention_with_symbolic_head_size(shapes, dtype):
    inputs = [make_tensor(*shape, dtype=dtype) for shape in shapes]
    expected = trace_attention(inputs, dynamic=False)
    assert expected[0] != "math"
    assert trace_attention(inputs, dynamic=True) == expected


def test_split_reduction_compiles_after_batch_size_one():
    """Inductor's split reduction fails an assertion if the hint of a symbolic size is 1."""
    errors = []

    def compute_deviation(x):
        return (x - x.mean(-1, keepdim=True)).abs().amax((1, 2))

    def compile_graph(module, example_inputs):
        try:
            return compile_fx(module, example_inputs)
        except Exception as error:
            errors.append(error)
            raise

    compiled = torch.compile(compute_deviation, dynamic=True, backend=compile_graph)
    for batch_size in 1, 8:
        assert compiled(make_tensor(batch_size, 512, 768, dtype=torch.float32)).shape == (
            batch_size,
        )
    assert not errors


@pytest.mark.parametrize(("row_counts", "dynamic"), [([1, 65536], True), ([4096, 1, 65536], None)])
def test_batch_sum_is_parallel_after_batch_size_one(block_counts, row_counts, dynamic):
    def count_blocks(row_counts, dynamic):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: x.float().sum(0), dynamic=dynamic)
        for row_count in row_counts:
            block_counts.clear()
            compiled(make_tensor(row_count, 768))
        return max(block_counts)

    assert 2 * count_blocks(row_counts, dynamic) >= count_blocks(row_counts[-1:], False)
