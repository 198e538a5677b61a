"""Sizes of 0 and 1 stay symbolic, and the one graph is right at them."""

import io
from itertools import product

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from dimwise.torch.patches.inductor.reindexing import _make_flat_reindexer
from dimwise.torch.shape_env.tracing_mode import use_declared_minimums
from support.size_ranges import (
    Model,
    check_aoti,
    check_compile,
    check_export,
    compare,
    export,
    flags,
    self_attention,
    trials,
)

pytestmark = pytest.mark.usefixtures("plugin")


def tokens(batch, length):
    return torch.randn(batch, length, 8)


@pytest.mark.parametrize("strict", [False, True])
def test_attention_exports_from_an_example_of_one_token(strict):
    dims = {0: Dim("b", min=1, max=8), 1: Dim("n", min=1, max=32)}
    sizes = [(1, 1), (3, 7), (1, 32), (8, 1)]
    check_export(Model(self_attention, nn.Linear(8, 24)), tokens, sizes, dims, strict=strict)


def test_a_program_from_an_example_of_one_is_general_after_loading():
    model = Model(self_attention, nn.Linear(8, 24))
    tried = trials(model, tokens, [(1, 1), (3, 7), (8, 1)])
    dims = {0: Dim("b", min=1, max=8), 1: Dim("n", min=1, max=32)}
    torch.export.save(export(model, tried[0][0], [dims]), file := io.BytesIO())
    compare(torch.export.load(file).run_decompositions().module(), tried)


def test_a_cache_exports_from_an_empty_example():
    def attend(past, new):
        keys = torch.cat([past, new], 1)
        return (new @ keys.mT).softmax(-1) @ keys, past.flatten(1) * 2

    def make(n):
        return tokens(2, n), tokens(2, 1)

    check_export(Model(attend), make, [0, 1, 2, 9], {1: Dim("past", max=9)}, None)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2)], ids=["heads", "channels last"])
@pytest.mark.parametrize("length", [None, 1])
def test_inductor_gives_a_cat_of_one_part_the_strides_of_eager(order, length):
    def grow(x):
        part = x[:, :length].permute(order)
        starts = x.new_empty(0), part[:, :, :0]
        return *(torch.cat([start, part], 2) for start in starts), torch.cat([part], 2)

    compiled = torch.compile(grow, dynamic=True)
    for x in torch.randn(3, 5, 2, 4), torch.randn(2, 3, 4, 6):
        torch.testing.assert_close(compiled(x), grow(x), check_stride=True)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)])
def test_rms_norm_of_heads_needs_one_graph(order):
    def normalised(x):
        heads = x.unflatten(2, (2, 4)).permute(order)
        return F.rms_norm(heads, heads.shape[-1:]).reshape(-1)

    sizes = [(3, 5), (1, 4), (2, 1), (1, 1)]
    check_compile(Model(normalised), tokens, sizes, graphs=1)
    check_export(Model(normalised), tokens, sizes, {0: Dim("b", min=1), 1: Dim("n", min=1)})


def test_rms_norm_checks_the_shape_that_it_is_given():
    compiled = torch.compile(lambda x: F.rms_norm(x, (8,)), backend="aot_eager", dynamic=True)
    compiled(tokens(3, 5)[None])
    with pytest.raises(RuntimeError):
        compiled(torch.ones(1, 3, 5, 7))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("place", [(..., slice(1, 7, 3)), (..., 2), (slice(None), 0), (0, ..., 1)])
def test_assigning_to_a_part_needs_one_graph(place, backend):
    def assign(x):
        y = x + 1
        y[place] = x[place] * 2
        y[place] += x[0, 0, 0]
        return y.reshape(-1)

    sizes = [(3, 5), (1, 4), (2, 1), (1, 1)]
    check_compile(Model(assign), tokens, sizes, backend, graphs=1)
    check_export(Model(assign), tokens, sizes, {0: Dim("b", min=1), 1: Dim("n", min=1)})


def test_an_empty_batch_stays_symbolic():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    model = Model(lambda net, x: net(x), net)
    check_export(model, lambda b: torch.randn(b, 3, 4, 4), [0, 1, 5], {0: Dim("b", max=5)})


def test_the_stride_of_a_dimension_of_one_is_not_taken_from_the_example():
    example = torch.randn(4, 5, 3).permute(2, 0, 1)[None]
    program = export(Model(lambda x: x * 2), (example,), [{0: Dim("b", min=1, max=4)}])
    assert program.graph.find_nodes(op="placeholder")[0].meta["val"].stride() == (60, 1, 15, 3)


def test_at_declared_minimums_the_same_test_is_a_guard():
    model = Model(lambda x: x * 2 if x.shape[1] > 1 else x)
    with use_declared_minimums():
        program = export(model, (tokens(2, 5),), [{1: Dim.AUTO}])
    assert [bounds.lower for bounds in program.range_constraints.values()] == [2]


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and x.ndim == 3)


def test_is_causal_is_a_bool_at_length_one():
    check_compile(Model(causal), tokens, [(2, 1), (1, 1), (3, 5), (1, 4)], graphs=2)
    check_export(Model(causal), tokens, [(1, 1), (3, 1)], {0: Dim("b", min=1), 1: Dim.AUTO})


def test_code_that_needs_an_int_gets_the_one_that_torch_would_give():
    def by_table(x):
        return x * {1: 3.0, 10: 5.0}[x[:10].shape[0]]

    check_export(Model(by_table), torch.randn, [1], {0: Dim.AUTO})
    check_export(Model(by_table), torch.randn, [20, 11], {0: Dim.AUTO})


@pytest.mark.parametrize("order", [1, -1])
def test_a_real_broadcast_is_guarded(order):
    def make(a, b):
        return torch.randn(a, 3), torch.randn(b, 3)

    def combine(x, y):
        return x + y, torch.where(x > 0, x, y), torch.einsum("ij,ij->j", x, y)

    sizes = [(4, 4), (1, 1), (1, 4), (1, 5), (4, 1)][::order]
    check_compile(Model(combine), make, sizes, graphs=3)


def test_squeeze_is_guarded():
    check_compile(Model(lambda x: x.squeeze(0) + 1), lambda n: torch.randn(n, 3), [4, 1], graphs=2)


def test_is_contiguous_is_answered_as_in_eager():
    model = Model(lambda x: x + (1 if x.mT.is_contiguous() else 2))
    check_compile(model, torch.randn, [(3, 4), (1, 4), (3, 1), (5, 2)], graphs=3)


@pytest.mark.parametrize(("dynamic", "graph_count"), [(True, 1), (None, 2)])
def test_a_range_given_to_mark_dynamic_serves_a_batch_of_one(dynamic, graph_count):
    counter = torch._dynamo.testing.CompileCounter()
    doubled = torch.compile(lambda x: x * 2, backend=counter, dynamic=dynamic)
    tested = torch.compile(
        lambda x: x * 2 if x.shape[0] != 1 else x, backend="eager", dynamic=dynamic
    )
    for batch in (4, 1):
        x = torch.randn(batch, 3)
        torch._dynamo.mark_dynamic(x, 0, min=1, max=8)
        assert torch.equal(doubled(x), x * 2)
        if batch > 1:
            assert torch.equal(tested(x), x * 2)
    assert counter.frame_count == graph_count
    assert torch.equal(tested(torch.ones(1, 3)), torch.ones(1, 3))


def test_gradients_need_one_graph():
    linear = nn.Linear(8, 24)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: self_attention(linear, x), backend=counter, dynamic=True)
    for size in [(3, 7), (1, 5), (2, 1)]:
        x = tokens(*size).requires_grad_()
        got, expected = (
            torch.autograd.grad(y.sum(), [x, linear.weight])
            for y in (compiled(x), self_attention(linear, x))
        )
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_the_general_paths_take_empty_inputs():
    def all_of_them(norm, project, x, keep):
        rows, steps = x[keep], x[:, keep]
        return norm(rows), rows.roll((3, -9), (0, 1)), rows.roll(2), self_attention(project, steps)

    model = Model(all_of_them, nn.BatchNorm1d(8), nn.Linear(8, 24))
    check_export(model, lambda k: (tokens(8, 8), flags(k)), [3, 0, 1, 8])
    check_compile(model, lambda k: (tokens(8, 8), flags(k)), [3, 0, 1])


def test_training_batch_norm_keeps_its_shortcut():
    norm = nn.BatchNorm1d(8)
    compiled = torch.compile(lambda x: norm(x[2:]), backend="aot_eager", dynamic=True)
    for batch in (5, 2):
        compiled(tokens(batch, 8))
    assert norm.running_mean.isfinite().all()


@pytest.mark.parametrize("of_input", [False, True])
def test_evaluating_batch_norm_has_a_gradient_for_an_empty_input(of_input):
    norm = nn.BatchNorm1d(8).eval().requires_grad_(not of_input)
    compiled = torch.compile(lambda x: norm(x[2:]), backend="aot_eager", dynamic=True)
    for batch in (5, 2):
        x = torch.randn(batch, 8, requires_grad=of_input)
        wanted, results = x if of_input else norm.bias, (compiled(x), norm(x[2:]))
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), wanted) for y in results))


def test_make_fx_keeps_the_rules_of_torch():
    graph = make_fx(lambda x: x * 2, tracing_mode="symbolic")(torch.randn(1, 3, 3))
    one, rows, columns = graph.graph.find_nodes(op="placeholder")[0].meta["val"].shape
    assert type(one) is int
    assert rows.node.expr == columns.node.expr


def test_the_variance_of_one_value_has_eagers_gradient():
    compiled = torch.compile(lambda x: x.var(0).sum(), backend="aot_eager", dynamic=True)
    for batch in (3, 1):
        x = torch.randn(batch, 4, requires_grad=True)
        got, expected = (torch.autograd.grad(y, x) for y in (compiled(x), x.var(0).sum()))
        torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize(
    "enlarge",
    [nn.ConvTranspose2d(4, 4, 2), nn.Conv2d(4, 4, 1, padding=1), nn.Upsample(scale_factor=2)],
)
def test_one_pixel_with_channels_last_may_be_enlarged_in_either_layout(enlarge):
    def flat(enlarge, x):
        return enlarge(x.permute(0, 3, 1, 2) + 1).permute(0, 2, 3, 1).reshape(-1, 4)

    check_compile(Model(flat, enlarge), lambda h, w: torch.randn(2, h, w, 4), [(3, 5), (1, 1)])


def test_a_tensor_subclass_takes_a_size_of_one():
    model = Model(lambda x: (x.mT.reshape(-1) * 2).sum())
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    for size in [(1, 3), (3, 3), (4, 2)]:
        x = TwoTensor(torch.randn(size), torch.randn(size))
        torch.testing.assert_close(compiled(x).b, model(x).b)


@pytest.mark.slow
def test_aot_inductor_is_right_at_a_minimum_of_one():
    def programs(table, project, x):
        n = x.shape[1]
        return (
            x[:, 1:].sum(1),
            x[:, :2].mean(1),
            x[:, -3:].flatten(1),
            x[:, 1:-1] + 1,
            x[:, ::2] * 2,
            torch.cat([x[:, 1:], x[:, :1]], 1),
            x.diff(dim=1),
            x.roll(2, 1),
            x.flip(1).cumsum(1),
            x.mT.contiguous().view(-1, n).softmax(-1),
            x + table[:n],
            (x @ x.mT).triu(1),
            x.repeat(1, 2, 1)[:, 1:],
            F.pad(x, (0, 0, 2, -1)),
            F.interpolate(x.mT, 3, mode="linear", align_corners=True),
            F.interpolate(table.T[None], n, mode="linear", align_corners=True),
            F.max_pool1d(x.mT, 2, 2, ceil_mode=True),
            F.normalize(x, dim=1),
            x.topk(min(2, n), 1).values,
            x.var(1, correction=0),
            x.slice_scatter(x[:, :2] * 0, 1, 0, 2),
            self_attention(project, x),
        )

    model = Model(programs, torch.randn(16, 8), nn.Linear(8, 24))
    dims = {0: Dim("b", min=1, max=4), 1: Dim("n", min=1, max=16)}
    check_aoti(model, tokens, [(3, 7), (1, 1), (2, 1), (1, 2), (4, 16)], dims)


@pytest.mark.slow
def test_aot_inductor_refuses_a_size_that_squeeze_would_drop():
    model, dims = Model(lambda x: x.squeeze().sum(0)), {0: Dim("n", min=1, max=4)}
    with pytest.raises(RuntimeError, match="compiled for sizes with"):
        check_aoti(model, lambda n: torch.randn(n, 3), [3, 4, 1], dims)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_resizing_refuses_an_empty_image_as_eager_does(mode):
    def doubled(x):
        return F.interpolate(x[None, None, :, 2:], scale_factor=2.0, mode=mode)

    compiled = torch.compile(doubled, backend="aot_eager", dynamic=True)
    compiled(torch.ones(4, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x := torch.randn(1, 3)), doubled(x))
    for function in doubled, compiled:
        with pytest.raises(RuntimeError):
            function(torch.ones(4, 2))


@pytest.mark.slow
def test_a_library_from_an_example_whose_strides_tie():
    model = Model(lambda x: F.avg_pool2d(x.roll(4, 0)[None], 3, 8, 1)[0])
    dims = {0: Dim.AUTO(min=2, max=16), 1: Dim.AUTO(min=1, max=12)}
    check_aoti(model, torch.randn, [(3, 7), (16, 12), (2, 9), (9, 2)], dims)


REFUSING = {
    "reshape": lambda x: x.reshape(x.shape[1], -1),
    "view": lambda x: x.contiguous().view(-1, x.shape[1], 1),
    "unflatten": lambda x: x.unflatten(1, (x.shape[1], -1)),
    "avg_pool1d": lambda x: F.avg_pool1d(x, 2, 1, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(x[None], 2, 1, 1),
    "max_pool1d": lambda x: F.max_pool1d(x[:, None], 2, 1, 1),
    "max_pool2d": lambda x: F.max_pool2d(x[:, None, None], 2, 1, 1, return_indices=True)[0],
    "nearest": lambda x: F.interpolate(x[:, None], scale_factor=2.0),
    "bilinear": lambda x: F.interpolate(x[None, None], scale_factor=2.0, mode="bilinear"),
    "no -1": lambda x: x.reshape(x.shape[1], x.shape[0]),
}


@pytest.mark.parametrize("name", REFUSING)
def test_a_decomposed_program_refuses_an_empty_operand_where_eager_does(name):
    model = Model(lambda x: REFUSING[name](x[:, 1:]))
    program = export(model, (torch.ones(4, 7),), [{1: Dim.AUTO}]).run_decompositions().module()
    torch.testing.assert_close(program(x := torch.randn(4, 3)), model(x))
    if name == "no -1":
        assert program(torch.ones(4, 1)).shape == (0, 4)
        return
    for function in model, program:
        with pytest.raises((RuntimeError, AssertionError)):
            function(torch.ones(4, 1))


def scaled(x, y, k):
    torch._check((count := k.item()) >= y.shape[0] // 2)
    return x * (100 if count != 0 else 1)


def test_an_exported_question_about_data_refuses_the_size_that_leaves_it_open():
    inputs = torch.ones(3), torch.ones(9), torch.tensor(5)
    program = export(Model(scaled), inputs, [{0: Dim.AUTO}, {0: Dim.AUTO}, None]).module()
    assert program(torch.ones(1), torch.ones(2), torch.tensor(1))[0] == 100
    with pytest.raises(AssertionError, match="Guard failed"):
        program(torch.ones(3), torch.ones(1), torch.tensor(0))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_question_about_data_guards_on_the_size_that_decides_it(fullgraph):
    counter = torch._dynamo.testing.CompileCounter()
    compiled = torch.compile(scaled, backend=counter, dynamic=True, fullgraph=fullgraph)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for rows, length in (3, 9), (1, 2):
            assert compiled(torch.ones(rows), torch.ones(length), torch.tensor(5))[0] == 100
        assert counter.frame_count == 1
        if not fullgraph:
            assert compiled(torch.ones(3), torch.ones(1), torch.tensor(0))[0] == 1


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bool, marks=pytest.mark.slow)])
def test_a_kernel_reads_nothing_of_an_empty_last_part(dtype):
    def joined(x, y):
        return F.pad(x, (2, 0)), torch.cat([y.flip(1), x * x], 1).roll(1, 0)

    def make(width):
        return torch.randn(4, width).to(dtype), torch.randn(4, 3).to(dtype)

    check_compile(Model(joined), make, [21, 0, 5], backend="inductor")


def test_a_deferred_equation_of_quotients_leaves_the_declared_ranges():
    model = Model(lambda x, y: F.avg_pool1d(x[None], 2) + F.avg_pool1d(y[None], 2))
    program = torch.export.export(
        model,
        (torch.ones(7), torch.ones(6)),
        dynamic_shapes=(({0: Dim("n", min=4, max=9)}, {0: Dim("m", min=6, max=12)}),),
        prefer_deferred_runtime_asserts_over_guards=True,
    ).module()
    inputs = torch.randn(8), torch.randn(9)
    torch.testing.assert_close(program(*inputs), model(*inputs))
    with pytest.raises(RuntimeError):
        program(torch.ones(4), torch.ones(12))


def test_the_assert_of_a_branch_runs_beside_an_empty_tensor():
    def prefix(x, k):
        torch._check((count := k[0].item()) >= 0)
        torch._check(count <= x.shape[0])
        return x.narrow(0, 0, count).sum()

    def shifted(x, y, k):
        rest = x[y.shape[0] :]
        return (rest + torch.cond(k[0] > 0, prefix, lambda x, k: x.sum(), (rest, k))).roll(3)

    compiled = torch.compile(shifted, dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert compiled(torch.ones(4), torch.ones(9), torch.tensor([0])).shape == (0,)
        with pytest.raises(RuntimeError):
            compiled(torch.ones(4), torch.ones(9), torch.tensor([2]))


@pytest.mark.slow
def test_a_library_takes_an_empty_view_at_an_offset():
    model = Model(lambda x: (tail := x[:, -2:], tail @ tail.t()))
    check_aoti(model, torch.randn, [(5, 7), (0, 7), (16, 12)], {0: Dim.AUTO, 1: Dim.AUTO})


@pytest.mark.slow
def test_a_library_takes_a_view_whose_stride_order_depends_on_its_size():
    model = Model(lambda x: (x[:2][:, 1::4], x[:, ::5] @ x[:, ::5].t()))
    dims = {0: Dim.AUTO(min=4, max=16), 1: Dim.AUTO(min=2, max=12)}
    check_aoti(model, torch.randn, [(9, 3), (4, 12), (16, 2), (5, 5)], dims)


def test_inductor_broadcasts_a_computed_tensor_in_one_graph():
    model = Model(lambda x: x * x.sin()[:, :1] + torch.arange(x.shape[1]))
    sizes = [(4, 5), (3, 1), (1, 7)]
    check_compile(model, torch.randn, sizes, backend="inductor", graphs=1)


def in_rows(x, y):
    skipped = (x.shape[0] + 4) // 3
    return F.pad(y[skipped:], (0, -skipped % 2)).view(-1, 4)


@pytest.mark.parametrize("check", [pytest.param(check_aoti, marks=pytest.mark.slow), check_compile])
def test_a_reshape_from_an_example_of_one_row(check):
    options = [{0: Dim.AUTO}] * 2 if check is check_aoti else ["inductor"]
    sizes = [(9, 8), (9, 16), (5, 10)]
    check(Model(in_rows), lambda n, m: (torch.randn(n), torch.randn(m)), sizes, *options)


@pytest.mark.parametrize(
    ("old", "new"), [((6, 4), (3, 8)), ((2, 1, 9), (3, 2, 3)), ((12,), (4, 3))]
)
def test_reshaping_through_the_flat_index(old, new):
    reindex = _make_flat_reindexer([*map(sympy.Integer, old)], [*map(sympy.Integer, new)])
    indices = [reindex([*map(sympy.Integer, index)]) for index in product(*map(range, new))]
    assert indices == list(product(*map(range, old)))
