"""Lowers models with the real ExecuTorch, runs them in its runtime and compares with eager."""

import contextlib
import copy
import itertools

import pytest

pytest.importorskip("executorch.exir")

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir import to_edge_transform_and_lower as to_delegated_edge
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.memory_planning import Verifier
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim, export

import dimwise.torch
from dimwise.errors import InputError, SortError
from dimwise.executorch import MemoryPlanner, backend_config
from dimwise.memory import Plan

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def edge(model, example, rows=None):
    model = model if isinstance(model, nn.Module) else Function(model)
    program = export(model, (example,), dynamic_shapes=None if rows is None else ({0: rows},))
    return to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))


def arenas(lowered, method=0):
    return lowered.executorch_program.execution_plan[method].non_const_buffer_sizes


def assert_runs_like(model, lowered, inputs):
    program = Runtime.get().load_program(lowered.buffer)
    method = program.load_method("forward")
    for x in inputs:
        expected = model(x.clone())
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        torch.testing.assert_close(list(method.execute([x])), expected, atol=1e-4, rtol=1e-4)


def specs(lowered):
    nodes = lowered.exported_program().graph.nodes
    found = [node.meta.get("spec") for node in nodes]
    return {spec for spec in found if getattr(spec, "mem_offset", None) is not None}


def peak(lowered):
    planned = [spec for spec in specs(lowered) if not hasattr(spec, "_base")]
    return max(
        sum(s.allocated_memory for s in planned if s.lifetime[0] <= time <= s.lifetime[1])
        for time in {spec.lifetime[0] for spec in planned}
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(16, 48), nn.Linear(16, 40), nn.Linear(40, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).split(16, 1)
        x = x + (q @ k.t()).softmax(1) @ v
        return x + self.down(self.up(x).relu()).view(-1, 4, 4).tanh().view(-1, 16)


def test_the_arena_shrinks_to_the_peak_and_every_size_runs():
    model, rows = Attention(), Dim("rows", min=1, max=33)
    stock = edge(model, torch.randn(4, 16), rows).to_executorch()
    lowered = edge(model, torch.randn(4, 16), rows).to_executorch(backend_config())
    assert arenas(lowered) == [0, peak(lowered)]
    assert arenas(lowered)[1] < arenas(stock)[1]
    assert_runs_like(model, lowered, [torch.randn(n, 16) for n in (1, 9, 33)])
    program = lowered.exported_program()
    verifier = Verifier(program.graph_module, True, True, True, program.graph_signature)
    assert verifier.verify_storage_reuse() > 0


@pytest.mark.parametrize("rows", [Dim("rows"), Dim.AUTO, Dim.DYNAMIC], ids=["named", "auto", "dyn"])
def test_a_dim_with_no_maximum_is_an_error_that_names_it(rows):
    with pytest.raises(InputError, match=r"dim 0 of input 'x'.* has no maximum.*max="):
        edge(torch.sin, torch.randn(4, 3), rows).to_executorch(backend_config())


def test_a_data_dependent_size_with_no_maximum_is_an_error():
    def model(x):
        n = x.item()
        torch._check(n >= 0)
        return torch.ones(n)

    with pytest.raises(InputError, match=r"no maximum.*torch\._check"):
        edge(model, torch.tensor(3)).to_executorch(backend_config())


def test_a_data_dependent_size_is_bounded():
    def model(x):
        return x[x > 0] * 2

    lowered = edge(model, torch.randn(4), Dim("n", max=12)).to_executorch(backend_config())
    assert_runs_like(model, lowered, [torch.ones(1), torch.randn(7), torch.ones(12)])


def test_a_size_that_grows_as_the_input_shrinks():
    def model(x):
        return torch.cat([x, torch.ones(16 - x.shape[0])])

    lowered = edge(model, torch.randn(4), Dim("n", min=1, max=9)).to_executorch(backend_config())
    assert_runs_like(model, lowered, [torch.randn(n) for n in (1, 4, 9)])


def test_a_bound_is_tighter_than_interval_arithmetic():
    def model(x):
        return torch.ones(x.shape[0] - x.shape[0] // 4 + 16)

    lowered = edge(model, torch.randn(8), Dim("n", min=4, max=40)).to_executorch(backend_config())
    assert sorted(spec.shape for spec in specs(lowered)) == [[40], [46]]
    assert_runs_like(model, lowered, [torch.randn(n) for n in (4, 39, 40)])


def test_the_settings_of_a_given_config_are_kept():
    planning = MemoryPlanningPass(alignment=256, alloc_graph_input=False)
    algorithm = planning.memory_planning_algo
    base = ExecutorchBackendConfig(memory_planning_pass=planning, segment_alignment=256)
    config = backend_config(base, remove_view_copy=False)
    assert (config.segment_alignment, config.remove_view_copy) == (256, False)
    assert base.memory_planning_pass.memory_planning_algo is algorithm

    model = Attention()
    lowered = edge(model, torch.randn(3, 16)).to_executorch(config)
    assert {spec.mem_offset % 256 for spec in specs(lowered)} == {0}
    assert arenas(lowered) == [0, peak(lowered)]
    assert_runs_like(model, lowered, [torch.randn(3, 16)])


def test_passes_by_method_name():
    shared = MemoryPlanningPass(alignment=64)
    passes = backend_config(memory_planning_pass={"a": shared, "b": shared}).memory_planning_pass
    assert passes["a"] is passes["b"]
    assert passes["a"].alignment == 64
    assert isinstance(passes.get("unlisted", None).memory_planning_algo, MemoryPlanner)
    with pytest.raises(SortError, match="MemoryPlanningPass"):
        backend_config(memory_planning_pass=lambda module: module)


class Pools(MemoryPlanningPass):
    arena = 3

    def run(self, graph_module, graph_signature=None):
        for node in graph_module.graph.find_nodes(op="placeholder"):
            node.meta["spec"].mem_id = self.arena
        return super().run(graph_module, graph_signature)


def test_a_preset_arena_is_obeyed():
    def model(x):
        return x.sin() + x

    lowered = edge(model, torch.randn(8)).to_executorch(
        backend_config(memory_planning_pass=Pools())
    )
    assert arenas(lowered) == [0, 64, 0, 32]
    assert_runs_like(model, lowered, [torch.randn(8)])

    reserved = Pools()
    reserved.arena = 0
    with pytest.raises(InputError, match="reserved"):
        edge(model, torch.randn(8)).to_executorch(backend_config(memory_planning_pass=reserved))


def test_in_place_results_share_their_base_and_keep_it_alive():
    def model(x):
        kept = torch.maximum(torch.maximum(x.sin(), x), x.cos())
        return (x.cos().exp().tanh() - x.sinh()) / kept

    config = backend_config(reinplace_extra_ops=frozenset({edge_ops.edge.aten.maximum.default}))
    lowered = edge(model, torch.randn(64)).to_executorch(config)
    pairs = [(spec, spec.inplace_base) for spec in specs(lowered) if spec.inplace_base]
    assert pairs
    assert all(spec.mem_offset == base.mem_offset for spec, base in pairs)
    assert_runs_like(model, lowered, [torch.rand(64) + 0.5])


def test_a_tensor_lives_on_through_an_in_place_operator():
    def model(x):
        kept = x.sin().index_put((torch.arange(2),), x[:2])
        return x.cos().exp().tanh().sinh() + kept

    lowered = edge(model, torch.randn(64)).to_executorch(backend_config(run_reinplace_pass=True))
    assert "index_put_" in str(lowered.exported_program().graph)
    assert_runs_like(model, lowered, [torch.randn(64)])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_(x.sin())
        return (self.total * 2).cos().exp()


@pytest.mark.parametrize("shared", [False, True])
def test_mutable_state_survives_between_calls(shared):
    model = Counter()
    config = backend_config(memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=shared))
    lowered = edge(copy.deepcopy(model), torch.randn(8)).to_executorch(config)
    assert len(arenas(lowered)) == 2 + shared
    assert_runs_like(model, lowered, [torch.randn(8) for _ in range(3)])


def signed(rows):
    return [sign * (torch.rand(n, 4) + 0.1) for sign in (1, -1) for n in rows]


def test_the_result_of_one_cond_survives_the_next():
    def model(x):
        first = torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos(), (x,))
        second = torch.cond(x.sum() < 0, lambda x: x.exp() + 1, lambda x: x.tanh(), (x,))
        return (first.view(-1, 2, 2) - second.sinh().cosh().view(-1, 2, 2)).abs()

    lowered = edge(model, torch.randn(3, 4), Dim("n", max=8)).to_executorch(backend_config())
    assert_runs_like(model, lowered, signed((2, 5, 8)))


def test_nested_conds():
    def inner(x):
        return torch.cond(x.amax() > 0.5, lambda x: x.sin().exp(), lambda x: x.clone(), (x,))

    def model(x):
        chosen = torch.cond(x.sum() > 0, inner, lambda x: x.clone(), (x.tanh(),))
        return x.cos().exp().sin() * chosen

    lowered = edge(model, torch.randn(3, 4)).to_executorch(backend_config())
    assert_runs_like(model, lowered, [*signed((3,)), torch.full((3, 4), 0.1)])


def test_a_body_takes_room_only_while_it_is_needed():
    def model(x):
        rows = torch._higher_order_ops.map(lambda row, x: (row * x).sin().sum(0), x, x.cos())
        return rows.repeat(8, 1).exp().sum(0)

    stock = edge(model, torch.randn(5, 4)).to_executorch()
    lowered = edge(model, torch.randn(5, 4)).to_executorch(backend_config())
    assert arenas(lowered) == [0, peak(lowered)]
    assert arenas(lowered)[1] < arenas(stock)[1]
    assert_runs_like(model, lowered, [torch.randn(5, 4)])


def test_a_cond_inside_a_map_and_a_scan_after_it():
    def step(row):
        return torch.cond(row.sum() > 0, lambda r: r.sin(), lambda r: r.cos().exp(), (row,)) * 2

    def model(x):
        rows = torch._higher_order_ops.map(step, x)
        total, steps = torch._higher_order_ops.scan(lambda c, r: (c + r, c * r), x[0].sin(), rows)
        return total.exp(), steps + rows

    lowered = edge(model, torch.randn(5, 4)).to_executorch(backend_config())
    assert_runs_like(model, lowered, [torch.randn(5, 4)])


def test_a_search_that_goes_badly_still_matches_stock(monkeypatch):
    def stacked(buffers, budget):
        *offsets, size = itertools.accumulate([b.size for b in buffers], initial=0)
        return Plan(tuple(buffers), {b.id: o for b, o in zip(buffers, offsets)}, size, 0, False)

    monkeypatch.setattr("dimwise.executorch.planning.plan", stacked)
    model, x = Attention(), torch.randn(4, 16)
    lowered = edge(model, x).to_executorch(backend_config())
    assert arenas(lowered)[1] <= arenas(edge(model, x).to_executorch())[1]
    assert_runs_like(model, lowered, [x])


def test_xnnpack_gets_its_padding():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU())
    program = export(model, (torch.randn(4, 8),), dynamic_shapes=({0: Dim("n", max=16)},))
    delegated = to_delegated_edge(program, partitioner=[XnnpackPartitioner()])
    lowered = delegated.to_executorch(backend_config())
    assert arenas(lowered) == [0, 16 * (8 + 24) * 4 + 64]
    assert_runs_like(model, lowered, [torch.randn(n, 8) for n in (1, 7, 16)])


def test_empty_tensors():
    def model(x):
        return torch.cat([x[:0].sin(), x.cos()]), x[:0].exp()

    lowered = edge(model, torch.randn(4, 3)).to_executorch(backend_config())
    assert_runs_like(model, lowered, [torch.randn(4, 3)])


@pytest.mark.parametrize("with_plugin", [False, True])
def test_a_guard_made_while_lowering_shrinks_no_plan(with_plugin):
    with dimwise.torch.enabled() if with_plugin else contextlib.nullcontext():
        program = edge(torch.sin, torch.ones(5), Dim("n", min=1, max=1000))
        (rows,) = program.exported_program().graph.find_nodes(op="placeholder")[0].meta["val"].shape
        assert rows < 16 and 192 * rows <= 2048
        lowered = program.to_executorch(backend_config())
    assert_runs_like(torch.sin, lowered, [torch.randn(1), torch.randn(1000)])


def test_a_size_that_lowering_has_fixed_is_named():
    program = edge(torch.sin, torch.ones(5), Dim("rows", max=1000))
    int(program.exported_program().graph.find_nodes(op="placeholder")[0].meta["val"].shape[0])
    with pytest.raises(InputError, match="fixed rows at 5"):
        program.to_executorch(backend_config())


def test_the_result_of_a_cond_survives_an_in_place_operator():
    def f(x):
        y = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
        y = y.index_put((torch.tensor([0]),), torch.full((1, 8), 5.0))
        a = x.exp()
        return a * a.tanh() + y

    x = torch.arange(64.0).view(8, 8) / 64
    assert_runs_like(f, edge(f, x).to_executorch(backend_config(run_reinplace_pass=True)), [x, -x])


def test_the_default_verifier_accepts_a_clamped_size():
    def f(x):
        return x[:3] + torch.arange(x[:3].shape[0])

    with dimwise.torch.enabled():
        program = export(Function(f), (torch.ones(5),), dynamic_shapes=({0: Dim("n", max=9)},))
        assert torch.sym_min in [node.target for node in program.graph.nodes]
        lowered = to_edge(program).to_executorch(backend_config())
    assert_runs_like(f, lowered, [torch.randn(2), torch.randn(9)])


def test_a_remainder_of_sizes_has_the_sign_of_its_divisor():
    def f(x):
        n = x.shape[0]
        return x + (n - 20) % 3, x + n % -3, x + -n % 8, x + n % 4

    lowered = edge(f, torch.ones(7, 2), Dim.AUTO(max=30)).to_executorch(backend_config())
    assert_runs_like(f, lowered, [torch.ones(n, 2) for n in (2, 7, 10, 24, 30)])


def test_rolling_an_empty_tensor_divides_no_size_by_zero():
    def f(x):
        return x[::4].roll(2, 0)

    with dimwise.torch.enabled(check=True):
        program = edge(f, torch.ones(50, 2), Dim("n", min=0, max=60))
        assert " % " not in program.exported_program().graph_module.code
        lowered = program.to_executorch(backend_config())
    assert_runs_like(f, lowered, [torch.randn(n, 2) for n in (1, 5, 9, 60)])
