"""Whether `contiguous` or `reshape` copies is as in eager, wherever a program can tell."""

import pytest
import torch
from torch.export import Dim

from support.size_ranges import Model, check_compile, export

pytestmark = pytest.mark.usefixtures("plugin")
COPIES = {
    "contiguous": lambda x: x.mT.contiguous(),
    "reshape": lambda x: x.mT.reshape(-1),
    "flatten of a slice": lambda x: x[:, :3].flatten(),
    "copy of a copy": lambda x: x.mT.contiguous().mT.contiguous(),
}
SIZES = [(3, 4), (1, 4), (3, 1), (2, 3), (5, 2)]


def write_to_copy(copy, x):
    y = x + 0
    copy(y).add_(1)
    return y


def write_to_source(copy, x):
    y = x + 0
    z = copy(y)
    torch._foreach_mul_([y], 2)
    return z + 0


def write_to_input(copy, x):
    copy(x).zero_()
    return x.sum()


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "program"),
    [*zip(COPIES, [write_to_copy, write_to_source, write_to_input, write_to_source])],
)
def test_a_write_shows_in_both_or_in_one_as_in_eager(name, program, order):
    copy = COPIES[name]
    compiled = torch.compile(lambda x: program(copy, x), backend="aot_eager", dynamic=True)
    for size in SIZES[:4][::order]:
        x = torch.randn(size)
        given = x.clone()
        torch.testing.assert_close((compiled(given), given), (program(copy, x), x))


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_result_shares_memory_with_the_input_as_in_eager(copy):
    compiled = torch.compile(copy, backend="aot_eager", dynamic=True)
    for size in SIZES:
        x = torch.randn(size)
        assert (compiled(x).data_ptr() == x.data_ptr()) == (copy(x).data_ptr() == x.data_ptr())


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_that_nothing_can_tell_from_a_view_needs_one_graph(copy):
    check_compile(Model(lambda x: copy(x * 2)), torch.randn, SIZES, graphs=1)


@pytest.mark.parametrize("example", [2, 3])
def test_an_exported_write_refuses_the_size_where_eager_differs(example):
    model = Model(lambda x: write_to_copy(lambda y: y[1:].mT.contiguous(), x))
    program = export(model, (torch.randn(example, 4),), [{0: Dim.AUTO}])
    x = torch.randn(example, 4)
    torch.testing.assert_close(program.run_decompositions().module()(x), model(x))
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(torch.randn(5 - example, 4))


def test_a_write_is_seen_in_inference_mode():
    def twice(x):
        return write_to_copy(COPIES["reshape"], x) + (x + 0).mT.reshape(-1).sum()

    with torch.inference_mode():
        check_compile(Model(lambda x: twice((x + 0).mT.reshape(-1).view_as(x))), torch.randn, SIZES)


def test_a_write_to_a_fresh_result_needs_no_guard():
    model = Model(lambda x: torch.cat([x.mT.contiguous(), x.mT]).add_(1))
    check_compile(model, torch.randn, SIZES, graphs=1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_reshape_that_is_a_view_only_for_some_new_shapes(order):
    def f(x):
        return x[:, :4].reshape(4, -1)

    compiled = torch.compile(f, backend="aot_eager", dynamic=True)
    for rows in [5, 4, 8, 2][::order]:
        x = torch.randn(rows, 7)
        assert (compiled(x).data_ptr() == x.data_ptr()) == (rows == 4)


def test_channels_last_is_a_view_as_in_eager():
    def f(x):
        return x.contiguous(memory_format=torch.channels_last)

    compiled = torch.compile(f, backend="aot_eager", dynamic=True)
    for size in [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 3, 1, 5)]:
        x = torch.randn(size)
        assert (compiled(x).data_ptr() == x.data_ptr()) == (f(x).data_ptr() == x.data_ptr())


def test_a_reshape_is_a_view_where_guards_imply_a_size_of_one():
    def f(x, y):
        row = y.topk(min(3, x.shape[0])).values.expand(4, -1)
        return row, row.reshape(-1), x[:, 1::3]

    compiled = torch.compile(f, backend="aot_eager", dynamic=True)
    for rows in (2, 1, 5):
        inputs = torch.ones(rows, rows), torch.ones(8)
        assert compiled(*inputs)[1].stride() == f(*inputs)[1].stride()
