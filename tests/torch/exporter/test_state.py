"""Export leaves no state behind, and rejects state that the graph does not carry."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import dimwise.torch
from dimwise.torch import CoverageError

DIMS = {0: Dim("n", min=2, max=12)}
WINDOWS = {}
call_count = 0
pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached_length = 8
        self.register_buffer("frequencies", torch.ones(4), persistent=False)

    def forward(self, x):
        if x.shape[0] > 8:
            self.frequencies, self.cached_length = torch.ones(4) * 8 / x.shape[0], x.shape[0]
        elif self.cached_length > 8:
            self.frequencies, self.cached_length = torch.ones(4), 8
        return x * self.frequencies


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        return x - self.mean


@dataclasses.dataclass(slots=True)
class Position:
    step: int = 0


class SlotCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = Position()

    def forward(self, x):
        self.position.step += 1
        return x + self.position.step


class ClassCounter(nn.Module):
    step = 0

    def forward(self, x):
        ClassCounter.step += 1
        return x + self.step


class GlobalCounter(nn.Module):
    def forward(self, x):
        global call_count
        call_count += 1
        return x + call_count


@pytest.mark.parametrize(
    ("create_module", "name"),
    [
        (Rotary, "self.cached_length"),
        (lambda: nn.Sequential(RunningMean()), "self.0.mean"),
        (SlotCounter, "self.position.step"),
        (ClassCounter, "ClassCounter.step"),
        (GlobalCounter, "call_count"),
    ],
)
def test_write_that_a_later_call_reads_is_named(create_module, name):
    module = create_module()
    with pytest.raises(CoverageError, match=f"a call writes .*{name}.* a later call reads"):
        dimwise.torch.export(module, (torch.randn(5, 4),), dynamic_shapes=(DIMS,))
    assert (ClassCounter.step, call_count, getattr(module, "position", Position()).step) == (
        0,
        0,
        0,
    )


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.step, self.longest, self.log = function, 0, 0, []
        self.counts, self.average = {"calls": 0}, torch.zeros(())

    def forward(self, x):
        return self.function(self, x)


def end_warm_up(self, x):
    self.step += 1
    return x * 2 if self.step > 1000 else x


def end_warm_up_after_type_check(self, x):
    self.counts["calls"] += 1
    return x * 2 if isinstance(self.counts["calls"], int) and self.counts["calls"] > 1000 else x


def read_log_length(self, x):
    self.log.append(1)
    return x * 2 if len(self.log) > 1000 else x


def read_slow_average(self, x):
    self.average = self.average + 1e-9
    return x + self.average


def read_step_for_rare_data(self, x):
    self.step += 1
    return x * self.step if x.sum() > 1e9 else x + 1


def read_longest_input(self, x):
    scale = 2 if self.longest > 100 else 1
    self.longest = max(self.longest, x.shape[0])
    return x * scale


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (end_warm_up, "self.step"),
        (end_warm_up_after_type_check, "self.counts"),
        (read_log_length, "self.log"),
        (read_slow_average, "self.average"),
        (read_step_for_rare_data, "self.step"),
        (read_longest_input, "self.longest"),
    ],
)
def test_state_that_changes_a_much_later_result_is_named(function, name):
    module = Stateful(function)
    with pytest.raises(CoverageError, match=f"{name}.* does not carry"):
        dimwise.torch.export(
            module, (torch.randn(5, 4),), dynamic_shapes=({0: Dim("n", min=2, max=200)},)
        )
    assert (module.step, module.log, module.counts) == (0, [], {"calls": 0})


def test_counters_and_logs_that_no_call_reads_are_accepted():
    def collect_statistics(self, x):
        self.step += 1
        self.counts["calls"] += 1
        self.log.append(x.shape[1])
        return x * 2

    module, x = Stateful(collect_statistics), torch.randn(7, 4)
    program = dimwise.torch.export(module, (torch.randn(5, 4),), dynamic_shapes=(DIMS,))
    torch.testing.assert_close(program.module()(x), x * 2)
    assert (module.step, module.log, module.counts) == (0, [], {"calls": 0})


def test_buffer_assigned_in_root_module_is_carried():
    run = dimwise.torch.export(RunningMean(), (torch.randn(5, 4),), dynamic_shapes=(DIMS,)).module()
    eager = RunningMean()
    for x in torch.randn(3, 4), torch.randn(7, 4):
        torch.testing.assert_close(run(x), eager(x))


def test_initialization_hook_and_global_cache_are_restored(model):
    def initialize_scale(module, inputs):
        module.scale = 0.5
        module._forward_pre_hooks.clear()

    def forward(layer, x):
        if "hann" not in WINDOWS:
            WINDOWS["hann"] = torch.hann_window(4)
        x = layer(x) * layer.scale * WINDOWS["hann"]
        return x * 2 if x.shape[0] > 8 else x + 1

    layer = nn.Linear(4, 4)
    layer.scale = 1.0
    layer.register_forward_pre_hook(initialize_scale)
    module = model(forward, layer)
    program = module.export(torch.randn(5, 4), DIMS)
    assert (WINDOWS, layer.scale, len(layer._forward_pre_hooks)) == ({}, 1.0, 1)
    module.check(program, [(5, 4), (9, 4)])
