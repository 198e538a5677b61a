"""The speed patches produce the same results as torch does without them."""

import copy
import linecache
import operator
import pickle
import runpy
import traceback

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import Dim

import dimwise.torch


def trace_module():
    return fx.symbolic_trace(lambda x: torch.cat([x + 1, x * 2]))


def find_node(module, name):
    return next(node for node in module.graph.nodes if node.name == name)


EDITS = {
    "target": lambda m: setattr(find_node(m, "add"), "target", operator.sub),
    "argument": lambda m: find_node(m, "add").update_arg(1, 1.0),
    "keyword": lambda m: find_node(m, "cat").update_kwarg("dim", -1),
    "use in a list": lambda m: find_node(m, "mul").replace_all_uses_with(find_node(m, "add")),
    "order": lambda m: find_node(m, "add").prepend(find_node(m, "mul")),
    "name": lambda m: setattr(find_node(m, "add"), "name", "total"),
    "type": lambda m: setattr(find_node(m, "x"), "type", torch.Tensor),
    "hook": lambda m: m.graph.on_generate_code(lambda _: lambda body: ["pass\n", *body]),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_code_follows_each_change_to_a_graph(edit):
    def generate_sources():
        module = trace_module()
        before = module.code
        edit(module)
        return before, module.recompile().src

    expected = generate_sources()
    with dimwise.torch.enabled():
        assert generate_sources() == expected
    assert expected[0] != expected[1]


def test_graphs_with_the_same_code_have_distinct_filenames_and_can_be_copied(plugin):
    first, second = trace_module(), trace_module()
    assert first.forward.__code__.co_filename != second.forward.__code__.co_filename
    with pytest.raises(TypeError) as failure:
        second.forward(None)
    assert traceback.extract_tb(failure.tb)[-1].filename == second.forward.__code__.co_filename
    for duplicate in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert duplicate(torch.ones(1)).tolist() == [2, 2]


class Layer(nn.Module):
    def forward(self, x):
        return x.sin() + x.cos()


def test_nodes_keep_their_stacks_and_histories():
    model = nn.Sequential(Layer(), Layer())

    def collect_metadata():
        graphs = []
        torch._dynamo.reset()
        torch.compile(model, backend=lambda gm, _: graphs.append(gm.graph) or gm)(torch.ones(3))
        program = torch.export.export(model, (torch.ones(3),)).run_decompositions()
        sources = [s for n in program.graph.nodes for s in n.meta.get("from_node", ())]
        histories = [(s.name, [older.name for older in s.from_node]) for s in sources]
        # Only the frames of the model: torch's own include the plug-in's wrappers.
        exported = [n.stack_trace and n.stack_trace.splitlines()[-2:] for n in program.graph.nodes]
        return [n.stack_trace for n in graphs[0].nodes], exported, histories

    expected = collect_metadata()
    with dimwise.torch.enabled():
        assert collect_metadata() == expected


def test_a_stack_trace_shows_the_current_source(plugin, tmp_path):
    path = tmp_path / "edited.py"
    for call in "x.sin()", "x.tanh()":
        path.write_text(f"def forward(self, x):\n    return {call}\n")
        linecache.checkcache(str(path))
        model = type("Edited", (nn.Module,), {"forward": runpy.run_path(path)["forward"]})()
        program = torch.export.export(model, (torch.ones(3),))
        assert call in program.graph.output_node().args[0][0].stack_trace


@pytest.mark.parametrize("inference", [False, True])
def test_a_cached_fake_tensor_has_the_metadata_of_a_real_one(plugin, inference):
    def collect_properties(x):
        views = x.t(), x[1:], torch.ops.aten._unsafe_view(x, [-1]), x.conj().t(), x.t() + 1
        storage = x.untyped_storage()._cdata
        return [
            (t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_inference(), t._version)
            + (t.untyped_storage()._cdata == storage, t.untyped_storage().nbytes(), t.device)
            for t in views[: 4 if inference else 5]
        ]

    x = torch.ones(3, 4, dtype=torch.cfloat)
    with torch.inference_mode(inference):
        expected = collect_properties(x)
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
        with torch.inference_mode(inference):
            assert [collect_properties(fake), collect_properties(fake)] == [expected, expected]


def test_a_cached_fake_tensor_has_the_attributes_and_mode_of_a_new_one(plugin):
    for _ in range(2):
        with FakeTensorMode() as mode:
            x = torch.empty(3, 4)
            results = [x.sin() for _ in range(3)]
        results[1].extra = 1
        assert vars(results[2]) == vars(FakeTensor(mode, torch.empty(3, device="meta"), x.device))
        assert results[2].t_().shape == (4, 3) and results[1].shape == (3, 4)


def test_a_symbolic_float_promotes_as_a_plain_one_and_keeps_its_value(plugin):
    def apply_factor(x, factor):
        return x * factor, x.half() + factor, x.float() / factor, torch.tensor(2.0) * factor

    compiled = torch.compile(apply_factor, backend="aot_eager", dynamic=True, fullgraph=True)
    for factor in 0.5, 3.0:
        torch.testing.assert_close(
            compiled(torch.arange(5), factor), apply_factor(torch.arange(5), factor)
        )


def test_dynamo_reads_each_size_once(plugin):
    def run_layers(x):
        for _ in range(5):
            x = x.view(*x.shape[:-1], 2, -1).sin().flatten(-2).view(x.size()) * x.size(-2)
        return x

    graphs = []
    compiled = torch.compile(run_layers, backend=lambda gm, _: graphs.append(gm.graph) or gm)
    marked = torch.randn(3, 5, 8)
    torch._dynamo.mark_dynamic(marked, [0, 1])
    for x in marked, torch.randn(7, 2, 8):
        torch.testing.assert_close(compiled(x), run_layers(x))
    (graph,) = graphs
    assert sum(n.target == "size" for n in graph.nodes) <= 2


def reshape_in_place(x):
    y = x + 1
    before = y.shape
    y.unsqueeze_(0).transpose_(1, 2)
    return before, y.shape, y.size(-1), x.size(dim=None), x.size(dim=1)


def read_sizes_across_graph_break(x):
    first, second = x.shape, (x * 2).shape
    torch._dynamo.graph_break()
    return first, second, x.new_ones(second), first == second, second.numel()


def read_unbacked_sizes(x):
    selected = x[x[:, 0] > 0]
    return (
        selected.shape,
        selected.t().size(1),
        torch.cat([selected, x]).shape[0],
        selected.new_ones(selected.shape),
    )


def read_sizes_in_branch(x):
    rows = x.shape[0]
    y = torch.cond(x.sum() > 0, lambda t: t * t.shape[0], lambda t: t + t.size(1), (x,))
    return y * y.shape[1], rows


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "function",
    [reshape_in_place, read_sizes_across_graph_break, read_unbacked_sizes, read_sizes_in_branch],
)
def test_shared_sizes_have_the_values_and_types_of_eager(plugin, function, backend):
    compiled = torch.compile(function, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for shape in (4, 4), (3, 5), (1, 2), (6, 1):
            x = torch.arange(shape[0] * shape[1]).view(shape) - 2.0
            actual, expected = compiled(x), function(x)
            assert [*map(type, actual)] == [*map(type, expected)]
            torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_onnx_optimizer_gives_the_same_graph():
    pytest.importorskip("onnxscript")

    class Halves(nn.Module):
        def forward(self, x):
            return (x[..., :4] * x[..., 4:]).transpose(0, 1).transpose(1, 2).relu().relu()

    def export_operators(skip):
        with dimwise.torch.enabled(skip=skip):
            shapes = ({0: Dim.AUTO},)
            x = torch.ones(3, 2, 8)
            program = torch.onnx.export(Halves(), (x,), dynamic_shapes=shapes, verbose=False)
        return [node.op_type for node in program.model.graph]

    assert export_operators([]) == export_operators(["speed.onnx_rules"])
    assert export_operators([]).count("Transpose") == 1


def split_jagged(values, lengths):
    sizes = lengths.tolist()
    for size in sizes:
        torch._check(size >= 0)
    parts = values.split(sizes, -1)
    return torch.stack([part.sum() for part in parts]), parts[-1], parts[9] * 2


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_split_into_many_lengths_reads_each_part_at_its_offset(plugin, cpp_wrapper):
    options = {"cpp_wrapper": cpp_wrapper}
    compiled = torch.compile(split_jagged, dynamic=True, fullgraph=True, options=options)
    for lengths in (torch.arange(18) % 4 + 1, torch.arange(18) % 3 * 5):
        values = torch.randn(2, int(lengths.sum()))
        torch.testing.assert_close(compiled(values, lengths), split_jagged(values, lengths))
    with pytest.raises(RuntimeError):
        compiled(values, lengths + 1)
