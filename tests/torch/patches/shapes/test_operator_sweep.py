"""Each of torch's operator samples, traced with dynamic sizes and compared with eager and stock."""

import itertools
from collections import defaultdict
from contextlib import suppress

import pytest
import sympy
import torch
from torch._decomp import core_aten_decompositions, decomposition_table, meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._inductor import decomposition, lowering
from torch._subclasses import fake_impls, fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import dimwise.torch
from dimwise.torch.shape_env.tracing_mode import use_declared_minimums
from support.size_ranges import Model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
aten = torch.ops.aten

NOT_SWEPT = ("_", "fft", "special", "linalg", "masked.", "sparse", "signal", "jiterator", "torch.")
RANDOM = """empty rand dropout normal bernoulli uniform rrelu cauchy exponential geometric
multinomial fractional lowrank multi_head scaled_dot"""
UNTRACEABLE = """allclose equal corrcoef cov ctc_loss gaussian_nll_loss resize_ histogram
histogramdd to_sparse geqrf as_strided"""
STILL_GUARDING = """split chunk unsafe_split unsafe_chunk unbind unbind_copy tensor_split squeeze
squeeze_copy narrow expand expand_copy broadcast_to float kron gradient hash_tensor resize_as_
fractional_max_pool3d linear_cross_entropy adaptive_max_pool2d adaptive_max_pool3d grid_sampler_2d
diff isin take_along_dim cdist cosine_similarity interpolate log_normal randn_like pinverse prelu"""
"""docs/guards.md gives the reason for each."""
STILL_GUARDING_IN_PLACE = "squeeze resize_as_ addr log_normal"
EXTRA_CALLS = [
    lambda: aten.copy(torch.randn(3, 4), torch.randn(3, 4)),
    lambda: aten.slice_copy(torch.randn(5, 4), 0, 1, 3),
    lambda: aten.pad_sequence([torch.randn(3, 4), torch.randn(5, 4)]),
]
"""Calls of replaced operators that no OpInfo sample reaches."""
TOLERANCES = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True, "check_dtype": False}


@pytest.fixture(scope="module")
def op_infos():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")]


def get_short_name(info):
    return info.name.rpartition(".")[2]


def is_swept(info):
    return not info.name.startswith(NOT_SWEPT) and get_short_name(info) not in UNTRACEABLE.split()


def is_random(name):
    return any(word in name for word in RANDOM.split())


def collect_tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def get_arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def generate_samples(info, **options):
    return itertools.islice(info.sample_inputs("cpu", torch.float32, **options), 40)


def select_arguments(candidates):
    """The first and the last of the candidates with the most dimensions that can vary."""
    found = []
    for arguments in candidates:
        inputs = collect_tensors(arguments)
        if inputs and all(0 < t.numel() < 20000 and t.layout is torch.strided for t in inputs):
            found.append((sum(size > 1 for size in inputs[0].shape), arguments))
    best = [arguments for rank, arguments in found if rank == max(rank for rank, _ in found)]
    return best[:1] + best[1:][-1:]


def bind_arguments(operator, arguments):
    """Returns `operator` as a function of the tensors in `arguments`, and those tensors."""

    def call_operator(*tensors):
        supply = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(supply), arguments)
        return collect_tensors(operator(*args, **kwargs))

    return call_operator, [tensor.detach().contiguous() for tensor in collect_tensors(arguments)]


def run_on_copies(function, inputs):
    """Returns the results, and the inputs as the function has left them."""
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    return list(function(*copies)), copies


def generate_smaller_inputs(function, inputs):
    """Inputs with each size made 1, or one less, that eager takes; and its outcome."""
    for size in sorted({size for tensor in inputs for size in tensor.shape if size > 1}):
        for new in {1, size - 1}:
            sliced = [t[tuple(slice(new if n == size else n) for n in t.shape)] for t in inputs]
            try:
                expected = run_on_copies(function, sliced)
            except RuntimeError, ValueError, IndexError, AssertionError:
                continue
            yield sliced, expected


def trace_function(function, inputs, min_dynamic_size=2):
    mode = fake_tensor.FakeTensorMode(
        shape_env=ShapeEnv(tracked_fakes=[]), allow_non_fake_inputs=True
    )
    fakes = []
    for position, tensor in enumerate(inputs):
        kinds = [
            DimDynamic.DYNAMIC if size >= min_dynamic_size else DimDynamic.STATIC
            for size in tensor.shape
        ]
        context, source = StatelessSymbolicContext(kinds), LocalSource(f"x{position}")
        with use_declared_minimums():
            fakes.append(mode.from_tensor(tensor.clone(), source=source, symbolic_context=context))
    symbols = [[getattr(n, "node", None) and n.node.expr for n in fake.shape] for fake in fakes]
    with mode, enable_python_dispatcher():
        graph = make_fx(function, decomposition_table=core_aten_decompositions())(*fakes)
    return graph, symbols, mode.shape_env.guards


def capture_error(function, *args):
    """Returns the first line of the exception that the call raises, or None."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    return None


class GuardSweep:
    """Runs traced samples at smaller sizes. Where the guards accept one, it must equal eager."""

    def __init__(self):
        self.guarding, self.failures, self.comparison_count = set(), {}, 0

    def check_sample(self, info, function, inputs):
        if error := capture_error(self._compare, info, function, inputs):
            self.failures[info.full_name] = error

    def _compare(self, info, function, inputs):
        graph, symbols, guards = trace_function(function, inputs)
        for sliced, expected in generate_smaller_inputs(function, inputs):
            pairs = (pair for row, t in zip(symbols, sliced) for pair in zip(row, t.shape))
            point = {symbol: sympy.Integer(size) for symbol, size in pairs if symbol is not None}
            if not all(guard.expr.xreplace(point) is sympy.true for guard in guards):
                self.guarding.add(get_short_name(info))
            elif not is_random(info.name):
                torch.testing.assert_close(run_on_copies(graph, sliced), expected, **TOLERANCES)
                self.comparison_count += 1


def test_only_the_listed_operators_guard(plugin, op_infos):
    sweep = GuardSweep()
    for info in filter(is_swept, op_infos):
        for arguments in select_arguments(map(get_arguments, generate_samples(info))):
            sweep.check_sample(info, *bind_arguments(info.op, arguments))
    assert sweep.failures == {}
    assert sweep.guarding == set(STILL_GUARDING.split())
    assert sweep.comparison_count >= 1500


def test_in_place_variants_equal_eager(plugin, op_infos):
    sweep = GuardSweep()
    for info in filter(is_swept, op_infos):
        if info.inplace_variant is not None:
            samples = (sample for sample in generate_samples(info) if not sample.broadcasts_input)
            for arguments in select_arguments(map(get_arguments, samples))[-1:]:
                function, inputs = bind_arguments(info.inplace_variant, arguments)
                if capture_error(run_on_copies, function, inputs) is None:
                    sweep.check_sample(info, function, inputs)
    assert sweep.failures == {}
    assert sweep.guarding == set(STILL_GUARDING_IN_PLACE.split())
    assert sweep.comparison_count >= 300


def test_inputs_that_stock_tracing_refuses_are_refused(op_infos):
    def trace_and_run(function, inputs):
        run_on_copies(trace_function(function, inputs, min_dynamic_size=0)[0], inputs)

    refused = {}
    for info in op_infos:
        error_inputs = info.error_inputs("cpu") if info.error_inputs_func else None
        for index, error_input in enumerate(error_inputs or ()):
            function, inputs = bind_arguments(info.op, get_arguments(error_input.sample_input))
            is_invalid = capture_error(run_on_copies, function, inputs)  # copies do not overlap
            if inputs and is_invalid and capture_error(trace_function, function, inputs):
                refused[info.full_name, index] = function, inputs
    with dimwise.torch.enabled(check=True):
        accepted = [key for key, call in refused.items() if not capture_error(trace_and_run, *call)]
    assert accepted == []
    assert len(refused) >= 400


def read_operator_tables():
    """Each implementation that torch's Python tables hold, by operator and table."""
    tables = [decomposition_table, meta_table, decomposition.decompositions, lowering.lowerings]
    tables.append(fake_impls.op_implementations_dict)
    entries = {(op, id(table)): value for table in tables for op, value in table.items()}
    packets = [getattr(aten, name) for name in list(aten)]
    for op in (getattr(packet, name) for packet in packets for name in packet.overloads()):
        entries |= {(op, key): value for key, value in op.py_kernels.items()}
        entries |= {(op, key): value for key, value in op.python_key_table.items()}
    return entries


def find_replaced_operators():
    with dimwise.torch.enabled():
        patched = read_operator_tables()
    stock = read_operator_tables()
    changed = {op for (op, table), value in patched.items() if stock.get((op, table)) is not value}
    return {op for op in changed if isinstance(op, torch._ops.OpOverload)}


class CallRecorder(TorchDispatchMode):
    """Records the arguments of `operators`. In inference mode, that includes composite ones."""

    def __init__(self, operators):
        super().__init__()
        self.operators, self.calls, self.call_count = operators, defaultdict(list), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator in self.operators:
            self.call_count += 1
            with torch.inference_mode(mode=False):
                copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            self.calls[operator].append(copies)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
            with self:
                return operator._op_dk(composite, *args, **kwargs)
        return operator(*args, **kwargs)


def record_calls(operators, op_infos):
    recorder = CallRecorder(operators)
    for info in op_infos:
        if info.name.startswith(NOT_SWEPT):
            continue
        earlier_count = recorder.call_count
        for args, kwargs in list(map(get_arguments, generate_samples(info))):
            with suppress(Exception), torch.inference_mode(), recorder:
                info.op(*args, **kwargs)
        if recorder.call_count > earlier_count and info.supports_autograd:
            for args, kwargs in map(get_arguments, generate_samples(info, requires_grad=True)):
                with suppress(Exception):
                    loss = collect_tensors(info.op(*args, **kwargs))[0].sum()
                    with recorder:
                        loss.backward()
    with torch.inference_mode(), recorder:
        for call in EXTRA_CALLS:
            call()
    return recorder.calls


def check_route(route, function, inputs):
    """The converted program must equal eager at each size that the exported program accepts."""
    dims = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in inputs)
    program = torch.export.export(
        Model(function).eval(), tuple(map(torch.clone, inputs)), dynamic_shapes={"inputs": dims}
    )
    guarded, converted = program.module(), route(program)
    example = inputs, run_on_copies(function, inputs)
    for sliced, (expected, _) in [example, *generate_smaller_inputs(function, inputs)]:
        if sliced is inputs or capture_error(run_on_copies, guarded, sliced) is None:
            torch.testing.assert_close(run_on_copies(converted, sliced)[0], expected, **TOLERANCES)


def decompose_program(program):
    return program.run_decompositions({}).module()


def convert_to_onnx(program):
    return torch.onnx.export(program, verbose=False)


@pytest.fixture(scope="module")
def replaced_calls(op_infos):
    operators = find_replaced_operators()
    calls = record_calls(operators, op_infos)
    selected = {str(op): (op, select_arguments(calls[op])) for op in operators}
    return dict(sorted(selected.items()))


def test_each_replaced_operator_has_a_sample(replaced_calls):
    assert [name for name, (_, samples) in replaced_calls.items() if not samples] == []
    assert "aten.cdist.default" in replaced_calls


@pytest.mark.parametrize(("route", "min_count"), [(decompose_program, 70), (convert_to_onnx, 20)])
def test_replaced_operators_convert_wherever_stock_does(replaced_calls, route, min_count):
    if route is convert_to_onnx:
        pytest.importorskip("onnxruntime")
    failures, success_count = {}, 0
    for name, (operator, samples) in replaced_calls.items():
        for arguments in samples[-1:] if route is convert_to_onnx else samples:
            call = bind_arguments(operator, arguments)
            with dimwise.torch.enabled(check=True):
                error = capture_error(check_route, route, *call)
            success_count += error is None
            if error and capture_error(check_route, route, *call) is None:
                failures[name] = error
    assert failures == {}
    assert success_count >= min_count
