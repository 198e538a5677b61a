"""Each piece of advice in `summary()` is applied as printed, and must stop the recompiles."""

import re
import types
from contextlib import ExitStack

import pytest
import torch

OFFSET = 0


class Holder(torch.nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


def read_global(x):
    return x + OFFSET


def set_global(n):
    global OFFSET
    OFFSET = n
    return (torch.ones(2),)


def create_batch_norm(n):
    return (torch.nn.BatchNorm1d(n),)


def create_builtin_holder(n):
    module = torch.nn.Identity()
    module.table = torch.ones(n)
    return (module,)


CASES = {
    "input": (lambda x: x + 1, lambda n: (torch.ones(n),)),
    "parameter": (lambda x: x + 1, lambda n: (torch.nn.Parameter(torch.ones(n)),)),
    "layer_parameter": (lambda m: m.weight + 1, create_batch_norm),
    "layer_buffer": (lambda m: m.running_mean + 1, create_batch_norm),
    "layer_tensor": (lambda m: m.table + 1, create_builtin_holder),
    "module_buffer": (lambda m: m.x + 1, lambda n: (Holder(x=torch.nn.Buffer(torch.ones(n))),)),
    "module_integer": (lambda m: torch.ones(2) + m.count, lambda n: (Holder(count=n),)),
    "object_integer": (
        lambda state: torch.ones(2) + state.count,
        lambda n: (types.SimpleNamespace(count=n),),
    ),
    "global_integer": (read_global, set_global),
}


def find_causes(plugin, function, create_args, sizes, **options):
    """Returns the cause of each recompile of `function` when it is called at `sizes`."""
    torch._dynamo.reset()
    known_count = sum(len(entry.graphs) for entry in plugin.summary().functions)
    compiled = torch.compile(function, backend="eager", **options)
    for size in sizes:
        compiled(*create_args(size))
    graphs = [graph for entry in plugin.summary().functions for graph in entry.graphs]
    return [graph.cause for graph in graphs[known_count + 1 :]]


@pytest.mark.parametrize("name", CASES)
def test_advice_stops_the_recompiles(plugin, name):
    (cause,) = find_causes(plugin, *CASES[name], [3, 4])
    assert list(cause.changed.values()) == [(3, 4)]
    settings = re.findall(r'(torch\.[\w.]+)\.(\w+) = (True|False|".*")', cause.condition)
    options = {"dynamic": True} if "dynamic=True" in cause.condition else {}
    with ExitStack() as stack:
        for config, key, value in settings:
            stack.enter_context(eval(config).patch({key: eval(value)}))
        assert find_causes(plugin, *CASES[name], [3, 4, 5], **options) == []


def test_advice_for_a_size_of_one(plugin):
    (cause,) = find_causes(plugin, *CASES["input"], [1, 4], dynamic=True)
    assert "a first call with a size of 2 or more" in cause.condition
    assert find_causes(plugin, *CASES["input"], [4, 1], dynamic=True) == []


def test_advice_for_a_marked_tensor(plugin):
    def create_args(n):
        torch._dynamo.mark_static(x := torch.ones(n), 0)
        return (x,)

    (cause,) = find_causes(plugin, lambda x: x + 1, create_args, [3, 4], dynamic=True)
    assert "remove mark_static" in cause.condition
