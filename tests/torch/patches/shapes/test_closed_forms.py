"""Slices, pools and other operators have one formula for all sizes, in tracing and in Inductor."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.source import LocalSource, TensorProperty, TensorPropertySource
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.torch.shape_env.tracing_mode import use_declared_minimums
from support.size_ranges import Model, check_aoti, check_compile, check_export, export

pytestmark = pytest.mark.usefixtures("plugin")
BOUNDS = [None, -5, -1, 0, 2, 6]


def sized(y):
    """Uses the traced size as well as the values."""
    return y.reshape(y.shape[0] * y.shape[1]) + y.shape[1]


def slices(x, bounds=BOUNDS):
    ends = itertools.product(bounds, bounds)
    return [sized(x[:, start : end : 1 + i % 3]) for i, (start, end) in enumerate(ends)]


def pools(x):
    settings = [(2, 2, 0), (2, 2, 1), (3, 2, 1), (1, 3, 0), (3, 3, 1)]
    found = [F.max_pool2d(x, *setting, ceil_mode=True) for setting in settings]
    found += [F.avg_pool2d(x, *setting, ceil_mode=True) for setting in settings]
    found += [F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True), F.max_pool1d(x.mT, 2, 2, ceil_mode=True)]
    return [sized(y[0].mT) for y in found]


def rows(n):
    return torch.randn(3, n)


def image(height):
    return torch.randn(2, height, 5)


def test_slices_export_from_length_one():
    check_export(Model(slices), rows, [4, *range(1, 9)], {1: Dim("n", min=1, max=8)})


def test_slices_compile_to_one_graph():
    def take_slices(x):
        return [sized(y) for y in (x[:, :-3], x[:, -3:], x[:, :2], x[:, 2:], x[:, 2:-3:2])]

    check_compile(Model(take_slices), rows, [9, 1, 2, 3, 4, 7], graphs=1)


def test_a_slice_that_cannot_reach_past_the_end_has_no_clamp():
    def trimmed(x):
        n = x.shape[1]
        longer = F.pad(x, (3, 0))[:, :n], F.pad(x, (0, -n % 4))[:, :n]
        return *longer, x[:, : 2 * n - 3], x[:, : n * n // 4]

    program = check_export(Model(trimmed), rows, [9, 4, 2, 3], {1: Dim("n", min=2, max=64)})
    lengths = [node.meta["val"].shape[1] for node in program.graph.output_node().args[0]]
    assert ["Min" in str(length) for length in lengths] == [False, False, True, True]
    check_compile(Model(trimmed), rows, [9, 4, 2, 3], backend="inductor", graphs=1)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (3, 2, 1, 0), (0, 1, 2, 3)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_pad_that_may_add_nothing_can_be_reshaped(order, sign):
    def padded(x):
        y = F.pad(x[..., 1:].permute(order), (0, sign * (x.shape[0] % 2)))
        return y.reshape(-1) + 1, y.permute(0, 2, 3, 1).reshape(-1) + 1

    def make(n):
        return torch.randn(n, 3, 4, 6)

    check_compile(Model(padded), make, [5, 4, 3])
    check_export(Model(padded), make, [5, 4, 3], {0: Dim.AUTO})


def test_the_gradient_of_a_pad_can_be_reshaped():
    def loss(x):
        padded = F.pad(x.view(-1, 3, 4), (0, x.shape[0] % 3))
        return (padded.transpose(0, 1).contiguous().sin()).sum()

    compiled = torch.compile(loss, backend="aot_eager", dynamic=True)
    for n in 5, 6, 4:
        x = torch.randn(n, 12, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, loss)))


def test_a_table_that_is_too_short_narrows_the_range():
    model = Model(lambda table, x: x + table[: x.shape[1]], torch.randn(16))
    program = export(model, (rows(5),), [{1: Dim.AUTO}])
    assert [bounds.upper for bounds in program.range_constraints.values()] == [16]


def test_pools_that_round_up():
    check_export(Model(pools), image, [7, *range(2, 10)], {1: Dim("h", min=2, max=9)})


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence(side):
    def pad(*sequences):
        return nn.utils.rnn.pad_sequence(sequences, padding_value=7, padding_side=side)

    def make(a, b):
        return torch.randn(a, 2), torch.randn(b, 2)

    check_compile(Model(pad), make, [(3, 5), (5, 3), (1, 1)], graphs=1)


def test_single_operators_need_one_graph():
    def operators(x):
        resized = F.interpolate(x[None], x.shape[0], mode="linear", align_corners=True)
        products = torch.einsum("...i,ji->...j", x, x), torch.baddbmm(x[:1, :1], x[None], x.T[None])
        return F.normalize(x), resized, *products

    check_compile(Model(operators), torch.randn, [(3, 4), (1, 4), (3, 1), (2, 2)], graphs=1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_give_eagers_strides_with_one_graph(layout):
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 2))
    traced = []

    def backend(graph, inputs):
        traced.append(graph.graph.output_node().all_input_nodes[0].meta["example_value"])
        return graph

    compiled = torch.compile(net, backend=backend, dynamic=True)
    for size in [(2, 4, 9, 8), (1, 4, 3, 5), (17, 4, 5, 5), (1, 4, 90, 90)]:
        assert compiled(torch.randn(size).to(memory_format=layout)).is_contiguous(
            memory_format=layout
        )
    assert [y.is_contiguous(memory_format=layout) for y in traced] == [True]


def everything(conv, x):
    return slices(x[0].T, [None, -3, 2]), pools(x), conv(x[:, None]).flatten(1).sum(1)


@pytest.mark.slow
def test_inductor_compiles_one_graph():
    model = Model(everything, nn.Conv2d(1, 2, 3, padding=1))
    sizes = [(3, 6), (1, 2), (2, 3), (17, 9)]
    check_compile(model, lambda b, h: torch.randn(b, h, 5), sizes, "inductor", graphs=1)


@pytest.mark.slow
@pytest.mark.parametrize("example", [(3, 6), (1, 2)])
def test_aot_inductor_is_right_at_both_ends(example):
    model = Model(everything, nn.Conv2d(1, 2, 3, padding=1))
    dims = {0: Dim("b", min=1, max=17), 1: Dim("h", min=2, max=500)}
    sizes = [example, (1, 2), (2, 3), (17, 500)]
    check_aoti(model, lambda b, h: torch.randn(b, h, 5), sizes, dims)


@pytest.mark.slow
def test_the_choice_of_summation_is_guarded():
    check_compile(Model(lambda x: x.sum(1)), rows, [9000, 5, 1, 4097], "inductor", graphs=2)


def test_inductor_broadcasts_to_a_batch_of_one():
    model = Model(lambda bias, x: x[:, :3] + bias, torch.randn(1))
    check_compile(model, torch.randn, [(4, 5), (1, 2)], "inductor", graphs=1)


def test_the_last_row_of_a_feature_map_broadcasts():
    def normalise(x):
        y = F.avg_pool2d(x, 2).cumsum(1).mT
        return y / (y[:, :, -1:] + 9)

    check_export(Model(normalise), image, [8, 4, 9], {1: Dim.AUTO})


def test_inductor_orders_strides_without_a_guard():
    env = ShapeEnv(tracked_fakes=[])
    source = TensorPropertySource(LocalSource("x"), TensorProperty.SIZE, 0)
    with use_declared_minimums():
        n = env.create_symbol(5, source)
    assert torch._inductor.utils.argsort_sym(env, [8 * n, 1, 8]) == [1, 2, 0]
    assert not env.guards
