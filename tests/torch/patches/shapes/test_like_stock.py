"""Results, errors and generated code that stock torch gets right stay right with the plug-in."""

import io
import itertools
import math
import numbers
import operator

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import LocalSource
from torch._dynamo.testing import CompileCounter
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.torch.patches.shapes.predicates import Predicate, classify_node
from support.size_ranges import (
    Model,
    check_compile,
    check_executorch,
    check_export,
    compare,
    export,
    trials,
)

pytestmark = pytest.mark.usefixtures("plugin")


def make_rows(row_count):
    return torch.randn(row_count, 4)


def check_onnx(model, make_inputs, sizes, *dims):
    onnxruntime = pytest.importorskip("onnxruntime")
    references = trials(model, make_inputs, sizes)
    program = torch.onnx.export(model, references[0][0], dynamic_shapes={"inputs": dims})
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    name = session.get_inputs()[0].name
    compare(lambda x: torch.tensor(session.run(None, {name: x.numpy()})[0]), references)


# Symbols and hints


@pytest.mark.parametrize(
    ("dynamic", "sizes", "graph_count"),
    [(True, [3, 1, 5], 1), (True, [1, 3, 1, 5], 2), (None, [3, 5, 1, 7], 3)],
)
def test_size_one_shares_only_a_graph_that_dynamic_true_traced(dynamic, sizes, graph_count):
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x * 2, backend=counter, dynamic=dynamic)
    for size in sizes:
        compiled(make_rows(size))
    assert counter.frame_count == graph_count


class LoweringFinished(Exception):
    pass


@pytest.fixture
def lowered_hints(monkeypatch):
    """Stops Inductor after lowering, and collects the hint of each output size that can vary."""
    hints = []

    def collect_hints(graph):
        sizevars = V.graph.sizevars
        for size in (size for output in graph.graph_outputs for size in output.get_size()):
            if not sizevars.statically_known_equals(size, sizevars.guarding_hint_or_throw(size)):
                hints.append(sizevars.optimization_hint(size))
        monkeypatch.setattr(GraphLowering, "codegen", stop_lowering)  # for the plug-in's retry
        stop_lowering(graph)

    def stop_lowering(graph):
        raise LoweringFinished

    monkeypatch.setattr(GraphLowering, "codegen", collect_hints)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield hints


def lower_with_compile(function, x):
    torch.compile(function, dynamic=True)(x)


def lower_size_obliviously(function, x):
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        lower_with_compile(function, x)


def lower_to_package(function, x):
    dims = {0: Dim("rows", min=1, max=64), 1: Dim("columns", min=1, max=64)}
    torch._inductor.aoti_compile_and_package(export(Model(function), (x,), [dims]))


@pytest.mark.parametrize(
    ("lower", "shape", "expected"),
    [
        (lower_with_compile, (2, 7), [7]),
        (lower_size_obliviously, (2, 1), [2, 2]),
        (lower_to_package, (2, 1), [2, 2]),
        (lower_to_package, (2, 7), [2, 7]),
    ],
)
def test_inductor_sees_no_hint_below_two(lowered_hints, lower, shape, expected):
    with pytest.raises(Exception, match="LoweringFinished"):
        lower(lambda x: x[1:] * 2, torch.randn(shape))
    assert lowered_hints == expected


def test_a_call_at_batch_one_does_not_tune_the_kernel_for_later_batches(monkeypatch):
    sources = []
    monkeypatch.setattr(GraphLowering, "save_output_code", sources.append)
    compiled = torch.compile(lambda x: F.gelu(x).tanh())
    with torch._inductor.config.patch({"cpp.threads": 2}):
        for batch in 256, 1, 255:
            compiled(torch.randn(batch, 256))
    assert "#pragma omp parallel" in sources[-1]


# Rules


@pytest.mark.parametrize(
    ("build_predicate", "expected"),
    [
        (lambda n, m: n - 63 == 1, Predicate.UNIT),
        (lambda n, m: n == 64, Predicate.EQUALITY),
        (lambda n, m: n % 8 == 0, Predicate.REMAINDER),
        (lambda n, m: n - 3 > 0, Predicate.EMPTY),
        (lambda n, m: n * m - 9 < 2, Predicate.UNIT),
        (lambda n, m: n <= 128, Predicate.ORDER),
        (lambda n, m: n / m > 1.5, Predicate.OTHER),
        (lambda n, m: torch.sym_not((n - 5 != 1) | (n < m)), Predicate.UNIT | Predicate.ORDER),
    ],
)
def test_a_predicate_is_classified_as_it_was_written(build_predicate, expected):
    env = ShapeEnv()
    n, m = (
        env.create_symintnode(env.create_symbol(hint, LocalSource(name)), hint=hint)
        for name, hint in {"n": 64, "m": 7}.items()
    )
    assert classify_node(build_predicate(n, m).node) == expected


def test_isin_selects_its_algorithm_by_size():
    sources = []

    def record_source(module, example_inputs):
        sources.append(module.code)
        return module

    backend = aot_autograd(fw_compiler=record_source, decompositions=select_decomp_table())
    compiled = torch.compile(lambda x, y: torch.isin(x, y), backend=backend, dynamic=True)
    for count in 4, 2000:
        compiled(torch.arange(3000), torch.arange(count))
    assert ["sort" in source for source in sources] == [False, True]


# Errors


RAISING_AT_ONE = {
    "truediv": lambda n: 1 / (n - 1),
    "float truediv": lambda n: 2.5 / (n * 0.5 - 0.5),
    "floordiv": lambda n: 12 // (n - 1),
    "mod": lambda n: (n + 4) % (n - 1),
    "negative power": lambda n: (n - 1) ** -1,
    "inverse root": lambda n: (n - 1) ** -0.5,
    "log2": lambda n: math.log2(n - 1),
    "sqrt": lambda n: math.sqrt(n - 2),
    "acos": lambda n: math.acos(2 / n),
    "shift": lambda n: 64 >> (n - 2),
}


@pytest.mark.parametrize("compute", RAISING_AT_ONE.values(), ids=RAISING_AT_ONE)
def test_an_arithmetic_error_reaches_the_handler(compute):
    def scale(x):
        try:
            return x * compute(x.shape[0])
        except ArithmeticError, ValueError:
            return x - 1

    compiled = torch.compile(scale, backend="aot_eager", dynamic=True)
    for x in map(make_rows, [3, 1, 5]):
        torch.testing.assert_close(compiled(x), scale(x))


def test_inductor_raises_on_a_division_by_zero():
    compiled = torch.compile(lambda x: x * (1 / (x.shape[0] - 1)), dynamic=True)
    compiled(make_rows(3))
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        compiled(make_rows(1))


def test_an_exported_division_rejects_a_zero_divisor_outside_a_branch():
    def divide(x):
        return x / 2 * (1 / (x.shape[0] - 1))

    def divide_if_long(x):
        return torch.cond(x.shape[0] > 1, divide, lambda x: x / 2, (x,))

    dims = {0: Dim("n", min=1, max=9)}
    program = check_export(Model(divide), make_rows, [3, 2, 9], dims)
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(make_rows(1))
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        check_export(Model(divide_if_long), make_rows, [3, 1], dims)


def test_an_exported_handler_runs_only_at_the_size_that_raises():
    def scale(x):
        try:
            return x * (1 / (x.shape[0] - 1))
        except ZeroDivisionError:
            return x * 0

    program = check_export(Model(scale), make_rows, [1], {0: Dim.AUTO})
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(make_rows(2))


def test_a_divisor_is_guarded_within_a_range_given_to_mark_dynamic():
    compiled = torch.compile(lambda x: x * (1 / (x.shape[0] // 4)), backend="aot_eager")
    torch._dynamo.mark_dynamic(x := make_rows(9), 0, min=2, max=100)
    torch.testing.assert_close(compiled(x), x / 2)


def test_inductor_checks_how_the_values_of_index_put_broadcast():
    def assign_columns(y, index, values):
        result = y.clone()
        result[:, index] = values
        return result

    compiled = torch.compile(assign_columns, dynamic=True)
    for count in 5, 1:
        inputs = torch.zeros(3, 8), torch.arange(5), torch.randn(3, count)
        torch.testing.assert_close(compiled(*inputs), assign_columns(*inputs))
    with pytest.raises(RuntimeError):
        compiled(torch.zeros(3, 8), torch.arange(5), torch.randn(3, 2))


def test_index_put_sums_the_gradient_of_values_that_broadcast():
    def assign_rows(x, y):
        return y.index_put((torch.arange(y.shape[0]),), x[1:]).square().sum()

    compiled = torch.compile(assign_rows, backend="aot_eager", dynamic=True)
    for row_count in 4, 2:
        x, y = make_rows(row_count).requires_grad_(), make_rows(3)
        actual, expected = (torch.autograd.grad(f(x, y), x) for f in (compiled, assign_rows))
        torch.testing.assert_close(actual, expected)


def test_take_along_dim_rejects_int32_indices():
    compiled = torch.compile(lambda x, i: x.take_along_dim(i, 1), backend="aot_eager", dynamic=True)
    x, indices = make_rows(3), torch.zeros(3, 2, dtype=torch.int64)
    compiled(x, indices)
    with pytest.raises(RuntimeError):
        compiled(x, indices.int())


@pytest.mark.parametrize("combine", [operator.mul, lambda w, y: torch.where(y > 1, w, y)])
def test_a_size_of_one_broadcasts_against_a_data_dependent_size(combine):
    def make_inputs(length):
        return torch.randn(length), torch.tensor([1.0, 2.0, 3.0, -1.0])

    check_compile(Model(lambda weights, x: combine(weights, x[x > 0])), make_inputs, [3, 1])


# Aliasing and layouts


@pytest.mark.parametrize("views", [[(1, 0), (2, 1), (3, 2)], [(3, 0), (1, 0), (3, 1), (4, 3)]])
def test_aliased_inputs_move_within_their_buffer(views):
    def update_cache(cache, row):
        row.add_(1)
        return cache.sum(1)

    def make_views(length, index):
        buffer = torch.zeros(6, 4)
        return buffer[:length], buffer[index : index + 1]

    compiled = torch.compile(update_cache, backend="aot_eager", dynamic=True)
    for view in views:
        torch.testing.assert_close(compiled(*make_views(*view)), update_cache(*make_views(*view)))


def test_a_write_to_a_later_aliased_input_guards_an_earlier_copy():
    def flatten_then_negate(x, alias):
        flat = alias.t().reshape(-1)
        x.mul_(-1)
        return flat + 0

    def make_views(row_count):
        buffer = torch.arange(32.0).view(8, 4)
        return buffer[:5], buffer[1 : 1 + row_count]

    compiled = torch.compile(flatten_then_negate, backend="aot_eager", dynamic=True)
    for row_count in 2, 1:
        expected = flatten_then_negate(*make_views(row_count))
        torch.testing.assert_close(compiled(*make_views(row_count)), expected)


INSPECTIONS = {
    "as_strided": lambda view, copy: copy.as_strided((2,), (1,), 0) + 0,
    "storage_offset": lambda view, copy: copy + copy.storage_offset(),
    "stride": lambda view, copy: copy + copy.stride(0),
    "dim_order": lambda view, copy: copy + (view.t().dim_order() == (0, 1)),
    "base": lambda view, copy: copy + (copy._base is None),
    "identity": lambda view, copy: copy + (1 if copy is view else 2),
}


@pytest.mark.parametrize("inspect", INSPECTIONS.values(), ids=INSPECTIONS)
@pytest.mark.parametrize(("start", "sizes"), [(0, [3, 1]), (1, [2, 4])])
def test_inspecting_a_contiguous_result_sees_eagers_storage(inspect, start, sizes):
    model = Model(lambda x: inspect(view := x[start:, 2:], view.contiguous()))
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    compare(compiled, trials(model, make_rows, sizes))


def test_a_reshape_that_is_a_view_only_of_a_square_has_eagers_strides():
    compiled = torch.compile(lambda x: x.mT.reshape(x.shape) + 1, backend="aot_eager", dynamic=True)
    for x in torch.randn(3, 5), torch.randn(4, 4):
        torch.testing.assert_close(compiled(x), x.mT.reshape(x.shape) + 1, check_stride=True)


def test_a_reshape_that_is_a_permuted_view_at_size_one_has_eagers_strides():
    def swap_axes(x):
        return x.movedim(1, 2).reshape(x.shape[2], x.shape[0], x.shape[1]) + 1

    compiled = torch.compile(swap_axes, backend="aot_eager", dynamic=True)
    for x in torch.randn(2, 3, 6), torch.randn(1, 3, 6):
        assert compiled(x)[:, 0].stride() == swap_axes(x)[:, 0].stride()


ENLARGING = {
    "stack": lambda x: torch.stack([x, x], 1),
    "cat of rows": lambda x: torch.cat([x * x, x * x], 2),
    "pool": lambda x: F.max_pool2d(x * x, 2, 1, 1),
    "conv": lambda x: F.conv2d(x * x, x.new_ones(3, x.shape[1], 1, 1), padding=1),
}


@pytest.mark.parametrize("enlarge", ENLARGING.values(), ids=ENLARGING)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 2, 1), (0, 2, 1, 3)], ids=str)
def test_a_graph_serves_only_the_unit_sizes_that_keep_its_memory_format(enlarge, order):
    def flatten_twice(x):
        y = enlarge(x)
        return y.reshape(-1) + 0, y.movedim(1, -1).reshape(-1) + 0

    compiled = torch.compile(flatten_twice, backend="aot_eager", dynamic=True)
    for index, shape in enumerate(itertools.product([2], [3, 1], [4, 1], [5, 1])):
        x = torch.empty_permuted(shape, order).normal_()
        with torch.compiler.set_stance("eager_on_recompile" if index else "default"):
            torch.testing.assert_close(compiled(x), flatten_twice(x))


# Sizes that are an `int` in stock torch


OBSERVATIONS = {
    "isinstance": lambda n: isinstance(n, int),
    "abstract class": lambda n: isinstance(2 * n + 1, numbers.Integral),
    "float": lambda n: isinstance(n / 2, float),
    "str": lambda n: str(n) == "2",
    "format": lambda n: f"{n:03d}" == "002",
    "hash": lambda n: n in {2: None},
    "max": lambda n: isinstance(max(n, 0), int),
    "identity": lambda n: (n == 2) is True,
    "numpy": lambda n: numpy.array([n, 3]).dtype == numpy.int64,
    "type": pytest.param(lambda n: type(n) is int, marks=pytest.mark.retries),
}


@pytest.mark.parametrize("observe", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_python_sees_the_length_of_a_slice_as_an_int(observe):
    model = Model(lambda x: x + 1 if observe(x[:2].shape[0]) else x - 1)
    check_export(model, make_rows, [5, 2, 9], {0: Dim.AUTO})


def test_isinstance_does_not_specialize_an_example_of_one():
    model = Model(lambda x: x + 1 if isinstance(x.size(0), int) else x - 1)
    check_export(model, make_rows, [1, 4], {0: Dim.AUTO})


@pytest.mark.parametrize("strict", [False, True])
def test_rounding_the_length_of_a_slice_can_be_saved(strict):
    model = Model(lambda x: x[: math.ceil(x[:8].shape[0] * 0.3)] + 1)
    references = trials(model, make_rows, [12, 8])
    program = export(model, references[0][0], [{0: Dim.DYNAMIC}], strict=strict)
    torch.export.save(program, archive := io.BytesIO())
    compare(torch.export.load(archive).module(), references)


# Other runtimes


def test_onnx_keeps_both_branches_of_a_test_for_one():
    def center_rows(x):
        return torch.cond(x.shape[0] > 1, lambda x: x - x.mean(0), lambda x: x.clone(), (x,))

    check_onnx(Model(center_rows), make_rows, [1, 3], {0: Dim.DYNAMIC})


def test_onnx_converts_max_pool1d_with_a_dynamic_batch():
    model = Model(lambda layers, x: layers(x), nn.Sequential(nn.Conv1d(3, 4, 3), nn.MaxPool1d(2)))
    check_onnx(model, lambda batch: torch.randn(batch, 3, 8), [2, 5], {0: Dim.DYNAMIC})


def test_onnx_converts_a_chunk_of_a_dynamic_dim():
    model = Model(lambda x: x.repeat(2, 1).chunk(2)[1] + 1)
    check_onnx(model, make_rows, [3, 1, 6], {0: Dim.DYNAMIC})


def test_onnx_rejects_other_values_of_a_specialized_size():
    model = Model(lambda x: x + math.log(x.shape[0] - 1))
    with pytest.raises(Exception, match=r"(?s)invalid dimensions for input.*Got: 5 Expected: 9"):
        check_onnx(model, make_rows, [9, 5], {0: Dim.AUTO, 1: Dim.AUTO})


def test_onnx_converts_take_along_dim():
    check_onnx(Model(lambda x: x.take_along_dim(x.argsort(0), 0)), make_rows, [5], {0: Dim.AUTO})


def test_executorch_plans_an_unbounded_auto_dim_of_one_for_its_example():
    check_executorch(Model(lambda x: x + 1), make_rows, [1], {0: Dim.AUTO})


def test_size_oblivious_size_may_be_zero(plugin):
    compiled = torch.compile(lambda x: x.sum() + x[1:].shape[0], dynamic=True, backend="eager")
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        assert [compiled(torch.zeros(n)).item() for n in (3, 0)] == [2, 0]


def test_slice_of_one_broadcasts_at_an_example_of_one():
    dims = {0: Dim("n", min=1, max=9)}
    check_export(Model(lambda x: x + x[:1]), make_rows, [1, 2, 9], dims)
