"""Saved programs equal eager in runtimes whose faults the generated graph must avoid."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan
from torch.export import Dim

from support.function_model import Model
from support.python_programs.routes import build_aoti_package, load_program

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = [(n, 4) for n in range(1, 10)]


def lower_to_onnx(program):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda x: torch.tensor(session.run(None, {"inputs_0": x.numpy()})[0])


def lower_to_executorch(program):
    exir = pytest.importorskip("executorch.exir")
    runtime = pytest.importorskip("executorch.runtime").Runtime.get()
    loaded = runtime.load_program(exir.to_edge(program).to_executorch().buffer)
    return lambda x: loaded.load_method("forward").execute([x])[0]


def lower_to_aoti(program):
    torch.export.save(program, archive := io.BytesIO())
    return build_aoti_package(archive.getvalue())


def lower_to_core_aten(program):
    return program.run_decompositions().module()


def check_lowered(function, lower, layers=(), shapes=SHAPES):
    model = Model(function, *layers)
    program = model.export(torch.randn(9, 4), {0: Dim("n", min=1, max=200)})
    torch.export.save(program, archive := io.BytesIO())
    model.check(lower(load_program(archive.getvalue())), shapes)


@pytest.mark.slow
def test_result_of_a_cond_survives_the_next_one():
    def branch_twice(x):
        first = x.sin() if x.sum() > 0 else x.cos()
        second = x.exp() if x[0, 0] > 0 else x.tanh()
        return first - second

    check_lowered(branch_twice, lower_to_executorch)


def test_loop_body_views_its_carry_and_a_weight():
    def run_recurrence(weight, x):
        state = torch.ones(4)
        for row in x:
            state = (state.view(2, 2) @ weight.view(2, 2)).view(4).tanh() + row
        return state

    check_lowered(run_recurrence, lower_to_executorch, [torch.randn(4)])


@pytest.mark.slow
@pytest.mark.parametrize("lower", [lower_to_onnx, lower_to_executorch])
def test_division_of_negative_sizes_rounds_down(lower):
    def divide_sizes(x):
        n = x.shape[0]
        return x + -n % 4 + 10 * ((3 - n) // 4) + 100 * (7 // (2 * n - 9)) + 7 % (2 * n - 9)

    check_lowered(divide_sizes, lower)


@pytest.mark.slow
def test_branch_returns_an_empty_tensor():
    check_lowered(lambda x: x[1:] * 2 if x.shape[0] % 3 else x + 1, lower_to_executorch)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [lower_to_onnx, lower_to_executorch])
def test_loop_with_varying_shapes_and_no_iteration(lower):
    def sum_prefixes(x):
        y = x[0] * 2
        for i in range(1, x.shape[0]):
            y = y.sin() + x[:i].sum(0) * (i / 8)
        return y

    check_lowered(sum_prefixes, lower)


def test_branch_writes_to_a_list_of_tensors():
    def add_in_branch(x):
        first, second = x * 2, x * 3
        if x.shape[0] > 4:
            torch._foreach_add_([first, second], 1.0)
        return first * second

    check_lowered(add_in_branch, lower_to_core_aten)


@pytest.mark.slow
def test_onnx_raises_where_single_precision_changes_a_size():
    model = Model(lambda x: x[: int(x.shape[0] * 0.7)] * 2)
    run = lower_to_onnx(model.export(torch.randn(9, 4), {0: Dim("n", min=4, max=200)}))
    model.check(run, [(n, 4) for n in (4, 10, 89, 91, 100)])
    with pytest.raises(Exception, match="out of data bounds"):
        run(torch.randn(90, 4))


@pytest.mark.slow
def test_scan_of_the_model_views_its_carry():
    def run_step(state, row):
        state = (state.view(2, 2).sin().view(4) + row).tanh()
        return state, state.clone()

    check_lowered(lambda x: scan(run_step, torch.ones(4), x)[1], lower_to_executorch)


@pytest.mark.slow
def test_scan_of_the_model_raises_in_executorch_where_its_carry_would_broadcast():
    model = Model(lambda x: scan(lambda c, r: ((c + r).sin(), (c + r).sum()), x[0].clone(), x)[1])
    dims = {0: Dim("n", min=1, max=100), 1: Dim("m", min=1, max=4)}
    run = lower_to_executorch(model.export(torch.randn(5, 3), dims))
    model.check(run, [(3, 4)])
    with pytest.raises(RuntimeError):
        run(torch.randn(3, 1))


def take_clamped_slices(x):
    slices = x[:2], x[2:], x[-2:], x[-12:], x[3:7], x[:12], x[1:-1:2], x[: x.shape[0] // 2 + 2]
    updated = x.clone()
    updated[-3:] += 1
    columns = x.t().contiguous()
    inner = [part.softmax(1).t() for part in (columns[:, :12], columns[:, -11:], columns[:, :3])]
    columns = columns.clone()
    columns[:, :10] *= 2
    return torch.cat([*slices, *inner, columns.t(), updated, x[:10] if len(x) > 10 else x * 2])


def pool_and_take_diagonals(x):
    image = x[None, None]
    results = [
        F.adaptive_avg_pool2d(image, (3, 2)),
        F.adaptive_avg_pool1d(x.t()[None], 5),
        *F.adaptive_max_pool2d(image, (4, 3), return_indices=True),
        x.diagonal(),
        x.diagonal(1, 1, 0),
        x.diagonal(-2),
    ]
    return torch.cat([result.flatten().float() for result in results])


@pytest.mark.parametrize("function", [take_clamped_slices, pool_and_take_diagonals])
@pytest.mark.parametrize(
    "lower",
    [
        lower_to_core_aten,
        *(
            pytest.param(lower, marks=pytest.mark.slow)
            for lower in (lower_to_aoti, lower_to_onnx, lower_to_executorch)
        ),
    ],
)
def test_operators_that_lowering_would_specialize_serve_each_size(lower, function):
    check_lowered(function, lower, shapes=[(n, 4) for n in range(1, 16)])


@pytest.mark.parametrize(
    "lower", [lower_to_core_aten, pytest.param(lower_to_onnx, marks=pytest.mark.slow)]
)
def test_any_of_no_elements_is_false(lower):
    def count_positive_tests(x):
        return (x[1:] > 0).any().float() + (x[1:] > 0).any(0, keepdim=True) + x[x > 9].any()

    check_lowered(count_positive_tests, lower)


def test_clamps_of_a_slice_are_in_its_arguments():
    program = Model(lambda x: x[:8]).export(torch.randn(5, 4), {0: Dim("n", min=2, max=20)})
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    assert node.args[3].target is torch.sym_min


def test_integer_carry_raises_before_it_overflows():
    def double_per_row(x):
        power = 1
        for _ in x:
            power *= 2
        return x + power % 7

    model = Model(double_per_row)
    run = model.export(torch.randn(5, 4), {0: Dim("n", min=1, max=200)}).module()
    model.check(run, [(1, 4), (40, 4)])
    with pytest.raises(IndexError):
        run(torch.randn(70, 4))


@pytest.mark.slow
def test_rounded_float_size_is_right_in_executorch():
    check_lowered(
        lambda x: x.repeat(int(x.shape[0] * 0.7) + 1, 1), lower_to_executorch, (), [(9, 4), (90, 4)]
    )


@pytest.mark.parametrize(
    "lower",
    [
        lower_to_core_aten,
        pytest.param(lower_to_onnx, marks=pytest.mark.slow),
        pytest.param(lower_to_executorch, marks=pytest.mark.slow),
    ],
)
def test_rounded_sizes_are_saved(lower):
    def round_sizes(x):
        ratio = (x.shape[0] - 5) * 0.25
        return x + round(ratio) + 10 * math.floor(ratio) + 100 * math.ceil(ratio)

    check_lowered(round_sizes, lower, shapes=[(n, 4) for n in range(1, 13)])


def test_range_that_stock_lowering_would_specialize_is_widened_and_still_enforced():
    model = Model(lambda x: x[::2].softmax(0))
    program = model.export(torch.randn(3, 4), {0: Dim("n", min=1, max=3)})
    assert all(bounds.upper > 3 for bounds in program.range_constraints.values())
    model.check(program, SHAPES[:3])
    with pytest.raises(AssertionError, match="<= 3"):
        program.module()(torch.randn(4, 4))
