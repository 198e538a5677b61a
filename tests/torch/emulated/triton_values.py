"""Triton kernels equal eager after a first call with several sizes of 1.

Inductor's `IterationRangesRoot.vars_and_sizes` sorts loop variables by their hints. Two hints of 1
tie, and the iteration order of a set breaks the tie, so the result depends on PYTHONHASHSEED.
"""

import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from support.triton_interpreter import enable_triton_interpreter

FUNCTIONS = {
    "roll": lambda x: x.roll(1, 1),
    "flip": lambda x: x.flip(1),
    "add_first_token": lambda x: x + x[:, :1],
}


@pytest.fixture(autouse=True)
def interpret_kernels(plugin):
    with enable_triton_interpreter():
        yield


@pytest.mark.parametrize("first_shape", [(1, 1, 1), (8, 1, 1)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_after_sizes_of_one(name, first_shape):
    compiled = torch.compile(FUNCTIONS[name], dynamic=True)
    for shape in first_shape, (4, 6, 8), first_shape:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), FUNCTIONS[name](x))


def test_transposed_operand_after_five_sizes_of_one():
    def add_transposed(x, y):
        return y + x.permute(4, 3, 2, 1, 0)

    compiled = torch.compile(add_transposed, dynamic=True)
    for shape in (1, 1, 1, 1, 1), (2, 3, 4, 5, 6):
        inputs = torch.randn(shape), torch.randn(shape[::-1])
        torch.testing.assert_close(compiled(*inputs), add_transposed(*inputs))


def test_values_after_derived_sizes_of_one():
    def roll_tail(x):
        return x[:, 1:, 1:].roll(1, 1) + 1

    compiled = torch.compile(roll_tail, dynamic=True)
    for x in torch.randn(8, 2, 2), torch.randn(4, 6, 8):
        torch.testing.assert_close(compiled(x), roll_tail(x))


def test_values_with_a_derived_size_that_is_proved_to_be_one():
    def pool(x):
        pooled = torch.nn.functional.avg_pool2d(x, 3, 2, 1)
        return pooled, pooled.sum(3), pooled.repeat(1, 2, 1, 1), x * (x.size(3) // (x.size(2) - 1))

    x = torch.randn(4, 5, 2, 3).to(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.compile(pool, dynamic=True)(x), pool(x))


def increment_values(pointer, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(pointer + index, tl.load(pointer + index, index < count) + 1, index < count)


def test_a_user_kernel_writes_through_contiguous_as_in_eager():
    kernel = JITFunction(increment_values)
    kernel.run = InterpretedFunction(increment_values).run

    def update_columns(x):
        columns = x[:, :2].contiguous()
        kernel[(1,)](columns, columns.numel(), BLOCK=16)
        return columns + x[:, :2]

    compiled = torch.compile(update_columns, backend="aot_eager", dynamic=True)
    for x in torch.randn(3, 4), torch.randn(1, 4):
        torch.testing.assert_close(compiled(x.clone()), update_columns(x))


def test_reduction_over_a_row_count_that_is_proved_to_be_one():
    def sum_tail(x):
        return x[: x.size(0) // 2][2:].sum(1)

    x = torch.randn(7, 9)
    torch.testing.assert_close(torch.compile(sum_tail, dynamic=True)(x), sum_tail(x))
