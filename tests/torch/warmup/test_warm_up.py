import itertools
import re

import pytest
import torch
from torch.export import Dim

import dimwise
import dimwise.torch
from dimwise.torch import CoverageError, UnsupportedTorchError, warm_up
from dimwise.torch.warmup import dynamo_guards
from support.function_model import Model

DIMS = {0: Dim("n", min=1, max=24), 1: Dim("m", min=0, max=9)}
ALL_SHAPES = list(itertools.product(range(1, 25), range(10)))


def branch_on_sizes(x):
    return (x[::2] if x.shape[0] > 20 else x) * (2 if x.shape[1] % 8 == 0 else 3)


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=16):
        yield


def assert_no_recompile(compiled, function, shapes):
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in map(torch.randn, shapes):
            torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("dynamic", [True, None])
def test_nothing_recompiles_afterwards(dynamic, plugin):
    graphs = []
    compiled = torch.compile(
        branch_on_sizes, backend=lambda g, _: graphs.append(g) or g, dynamic=dynamic
    )
    sizes = warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))
    assert sizes[0] == {"n": 5, "m": 6} and len(sizes) == len(graphs)
    assert_no_recompile(compiled, branch_on_sizes, ALL_SHAPES)


def test_without_the_plugin_on_a_module_that_was_already_called():
    m = Model(branch_on_sizes)
    compiled = torch.compile(m, backend="eager", dynamic=True)
    compiled(torch.randn(22, 8))
    warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes={"inputs": (DIMS,)})
    assert_no_recompile(compiled, m, ALL_SHAPES)


def test_the_recompile_limit_is_reported(plugin):
    compiled = torch.compile(branch_on_sizes, backend="eager", dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        with pytest.raises(CoverageError, match=r"recompile_limit \(2\)") as caught:
            warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))
    assert caught.value.uncovered[0].size is not None


def test_a_static_function_is_reported_before_its_cache_is_full():
    graphs = []
    compiled = torch.compile(
        branch_on_sizes, backend=lambda g, _: graphs.append(g) or g, dynamic=False
    )
    with pytest.raises(CoverageError, match="recompile_limit"):
        warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))
    assert len(graphs) == 2


def test_sizes_at_which_the_function_raises_are_skipped(plugin):
    def f(x):
        return x.view(-1, 4) + 1

    compiled = torch.compile(f, backend="eager", dynamic=True)
    sizes = warm_up(compiled, (torch.randn(8),), dynamic_shapes=({0: Dim("n", min=1)},))
    assert all(size["n"] % 4 == 0 for size in sizes)
    assert_no_recompile(compiled, f, range(4, 100, 4))


def test_the_caller_supplies_inputs_and_keywords(plugin):
    def f(x, *, last):
        return x[last] * (2 if x.shape[0] > 9 else 3)

    def make_inputs(n):
        return (torch.randn(n),), {"last": torch.tensor([n - 1])}

    compiled = torch.compile(f, backend="eager", dynamic=True)
    shapes = {"x": {0: Dim("n", min=1, max=30)}, "last": None}
    sizes = warm_up(compiled, *make_inputs(20), dynamic_shapes=shapes, make_inputs=make_inputs)
    assert sizes == [{"n": 20}, {"n": 2}]
    with pytest.raises(dimwise.InputError, match="n=20"):
        warm_up(
            compiled, *make_inputs(20), dynamic_shapes=shapes, make_inputs=lambda n: make_inputs(3)
        )


def test_a_graph_break_requires_a_call_at_every_size(plugin):
    def f(x):
        y = x.repeat(2)
        torch._dynamo.graph_break()
        return y + 1 if y.shape[0] > 30 else y - 1

    compiled = torch.compile(f, backend="eager", dynamic=True)
    warm_up(compiled, (torch.randn(5),), dynamic_shapes=({0: Dim("n", min=1, max=40)},))
    assert_no_recompile(compiled, f, range(1, 41))
    with pytest.raises(CoverageError, match="graph breaks"):
        warm_up(compiled, (torch.randn(5),), dynamic_shapes=({0: Dim("n")},))


def test_only_compiled_functions_are_warmed_up():
    with pytest.raises(dimwise.InputError, match=r"torch\.compile"):
        warm_up(branch_on_sizes, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))


def test_unreadable_guard_text_is_an_error(monkeypatch):
    monkeypatch.setattr(dynamo_guards, "_GUARD_LINE", re.compile("another format"))
    compiled = torch.compile(branch_on_sizes, backend="eager", dynamic=True)
    with pytest.raises(UnsupportedTorchError, match="text of Dynamo's guards"):
        warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))


def test_size_guards_of_an_unknown_kind_are_read(monkeypatch):
    monkeypatch.setattr(dynamo_guards, "_VALUE_GUARD_KINDS", ())
    compiled = torch.compile(branch_on_sizes, backend="eager", dynamic=True)
    warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))
    assert_no_recompile(compiled, branch_on_sizes, ALL_SHAPES)


def test_a_changed_guard_printer_is_an_error(monkeypatch):
    monkeypatch.setattr(torch._dynamo.guards.GuardManagerWrapper, "__str__", lambda self: "")
    compiled = torch.compile(branch_on_sizes, backend="eager", dynamic=True)
    with pytest.raises(UnsupportedTorchError, match=r"GuardManagerWrapper\.__str__ differs"):
        warm_up(compiled, (torch.randn(5, 6),), dynamic_shapes=(DIMS,))


ROWS = {0: Dim("n", min=1, max=20)}


def scale_long_input(x):
    return x * 2 if x.shape[0] > 12 else x + 1


def warm_up_and_call_each_size(compiled, create_inputs):
    example = create_inputs(10)
    warm_up(compiled, example, dynamic_shapes={"inputs": (ROWS,) * len(example)})
    with torch.compiler.set_stance("fail_on_recompile"):
        return [compiled(*create_inputs(n)).shape[0] for n in range(1, 21)]


@pytest.mark.parametrize(
    ("function", "hook"),
    [
        (scale_long_input, lambda module, inputs: inputs[0].float()),
        (lambda x, is_long: x + is_long, lambda _, inputs: (inputs[0], inputs[0].shape[0] > 12)),
    ],
)
def test_arguments_that_a_hook_computes_are_covered(function, hook):
    compiled = torch.compile(Model(function), backend="eager", dynamic=True)
    compiled.register_forward_pre_hook(hook)
    row_counts = warm_up_and_call_each_size(compiled, lambda n: (torch.randn(n, 4).double(),))
    assert row_counts == list(range(1, 21))


def test_graphs_that_a_later_call_invalidates_are_compiled_again():
    class GrowingTable(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.table = 12, torch.ones(12, 4)

        def forward(self, *inputs):
            (x,) = inputs
            if x.shape[0] > self.length:
                self.length, self.table = 32, torch.ones(32, 4)
            return x * self.table[: x.shape[0]] * (2 if x.shape[0] > 4 else 3)

    compiled = torch.compile(GrowingTable(), backend="eager", dynamic=True)
    assert warm_up_and_call_each_size(compiled, lambda n: (torch.randn(n, 4),))[-1] == 20


def test_a_tensor_that_is_passed_twice_stays_one_tensor():
    model = Model(lambda query, key: scale_long_input(query) + key)
    compiled = torch.compile(model, backend="eager", dynamic=True)
    assert warm_up_and_call_each_size(compiled, lambda n: (torch.randn(n, 4),) * 2)[-1] == 20


def test_an_example_that_is_not_dense_needs_make_inputs():
    compiled = torch.compile(scale_long_input, backend="eager", dynamic=True)
    with pytest.raises(dimwise.InputError, match="make_inputs"):
        warm_up(compiled, (torch.randn(10, 8)[:, :4],), dynamic_shapes=(ROWS,))


def test_a_guard_of_an_unknown_kind_proves_nothing(monkeypatch):
    compiled = torch.compile(scale_long_input, backend="eager", dynamic=True)
    args, shapes = (torch.randn(10, 4),), ({0: Dim("n", min=1)},)
    assert warm_up(compiled, args, dynamic_shapes=shapes)
    monkeypatch.setattr(dynamo_guards, "_SIZE_INDEPENDENT_KINDS", ())
    with pytest.raises(CoverageError, match="only a call at each size"):
        warm_up(compiled, args, dynamic_shapes=shapes)


def test_shape_guards_in_cpp_are_covered():
    model = Model(lambda x: x * 2 if x.shape[0] % 3 else x + 1)
    compiled = torch.compile(model, backend="eager", dynamic=True)
    with torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=True):
        assert warm_up_and_call_each_size(compiled, lambda n: (torch.randn(n, 4),))[-1] == 20
