"""Calls that a program would serve wrongly are refused, or get a program of their own."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import dimwise.torch
from dimwise import InputError
from dimwise.torch import UnsupportedCallError


def create_model(forward):
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def export_requests(model, run_request):
    with dimwise.torch.record_calls(model) as calls:
        for size in 2, 3:
            run_request(model, torch.arange(1.0, size + 1))
    return dimwise.torch.export_calls(calls).module()


def add_in_place(self, cache):
    cache.keys.add_(1)
    return cache.values * 2


def test_a_written_input_must_not_overlap_another():
    model, x = create_model(add_in_place), torch.zeros(4, 2)
    with pytest.raises(InputError, match=r"cache\.values shares memory"):
        export_requests(model, lambda m, x: m(SimpleNamespace(keys=x, values=x[1:])))
    run = export_requests(model, lambda m, x: m(SimpleNamespace(keys=x, values=x + 1)))
    with pytest.raises(UnsupportedCallError, match=r"cache\.values shares memory"):
        run(SimpleNamespace(keys=x[:, 0], values=x[:, 0]))
    run(SimpleNamespace(keys=x[:, 0], values=x[:, 1]))
    assert x.tolist() == [[1, 0]] * 4


def test_keyword_order_and_autocast_are_checked():
    model = create_model(lambda self, **parts: torch.cat([*parts.values()]))
    run, x = export_requests(model, lambda m, x: m(b=x, a=-x)), torch.ones(2)
    assert run(b=x, a=-x).tolist() == [1, 1, -1, -1]
    with pytest.raises(UnsupportedCallError, match="a is passed before b"):
        run(a=-x, b=x)
    with torch.autocast("cpu"), pytest.raises(UnsupportedCallError, match="expected off"):
        run(b=x, a=-x)


def test_the_tensors_of_a_partial_function_are_inputs():
    model = create_model(lambda self, x, function: function(x))
    run = export_requests(model, lambda m, x: m(x, partial(torch.mul, other=x + 1)))
    assert run(torch.ones(1), partial(torch.mul, other=torch.tensor([7.0]))).item() == 7
    with pytest.raises(InputError, match=r"list\.append of a mutable container"):
        export_requests(model, lambda m, x: m(x, [].append))


def test_a_module_argument_must_not_change():
    def count_call(self, x, state):
        state.count += 1
        return x + 1

    state = torch.nn.Module()
    state.count = 0
    with pytest.raises(InputError, match=r"assigns state\.count"):
        export_requests(create_model(count_call), lambda m, x: m(x, state))
    assert state.count == 2
    model = create_model(lambda self, x, state: x * state.count)
    run = export_requests(model, lambda m, x: m(x, state))
    assert run(torch.ones(1), state).item() == 2
    state.count = 3
    with pytest.raises(UnsupportedCallError, match=r"state\.count was assigned"):
        run(torch.ones(1), state)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("is_in_place", [False, True])
def test_state_that_passes_between_groups(is_in_place):
    def add_offset(self, x, is_prefill):
        if is_prefill:
            self.offset = self.offset.copy_(x.sum()) if is_in_place else x.sum()
            self.last_rank = [x.dim()]
        return x + self.offset

    def run_request(function, x):
        function(x, True)
        return function(x, False)

    model = create_model(add_offset)
    model.register_buffer("offset", torch.zeros(()))
    if is_in_place:
        assert run_request(export_requests(model, run_request), torch.ones(5)).tolist() == [6] * 5
    else:
        with pytest.raises(InputError, match=r"assign .*self\.offset"):
            export_requests(model, run_request)
