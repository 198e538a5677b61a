"""Objects that the model can reach keep their identity, and stored views keep their storage."""

import types
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

import dimwise.torch
from dimwise import InputError
from dimwise.torch import UnsupportedCallError
from dimwise.torch.domain.object_inputs import flatten_declared_call


class Marker:
    def __init__(self):
        self.rank = 1


class State:
    DONE = Marker()

    def __init__(self, mode):
        self.mode = mode

    @property
    def is_empty(self):
        return self.mode is EMPTY


EMPTY, PAIR = Marker(), namedtuple("Pair", "first second")(1, 2)
settings = types.ModuleType("settings")
settings.PAUSED = Marker()
OWN, KEY = Marker(), Marker()


def create_model(forward):
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    model.marker = OWN
    return model


def export_requests(model, run_request):
    with dimwise.torch.record_calls(model) as calls:
        for size in 2, 3:
            run_request(model, torch.ones(size, 2))
    return dimwise.torch.export_calls(calls)


@pytest.mark.parametrize(
    ("sentinel", "forward"),
    [
        (EMPTY, lambda self, x, state: x + (state.mode is EMPTY)),
        (EMPTY, lambda self, x, state: x + state.is_empty),
        (EMPTY, lambda self, x, state, *, other=EMPTY: x + (state.mode is other)),
        (OWN, lambda self, x, state: x + (state.mode == self.marker)),
        (State.DONE, lambda self, x, state: x + (state.mode in {state.DONE})),
        (settings.PAUSED, lambda self, x, state: x + (state.mode is settings.PAUSED)),
        (PAIR, lambda self, x, state: x + (state.mode is PAIR)),
        (KEY, lambda self, x, state: x + (state.mode in state.table)),
    ],
)
def test_a_sentinel_keeps_its_identity(sentinel, forward):
    state = State(sentinel)
    state.table = {KEY: None}
    call = flatten_declared_call(create_model(forward), (torch.zeros(1), state), None)
    assert call.run_example()["output"].item() == 1


def test_a_sentinel_selects_the_program():
    def finish_state(self, x, state):
        is_empty, state.mode = state.is_empty, State.DONE
        return x + is_empty

    model, x = create_model(finish_state), torch.zeros(1, 2)
    run = export_requests(model, lambda m, x: [m(x, State(s)) for s in (EMPTY, Marker())]).module()
    assert run(x, State(Marker())).tolist() == [[0, 0]]
    state = State(EMPTY)
    assert run(x, state).tolist() == [[1, 1]]
    assert state.mode is State.DONE
    with pytest.raises(UnsupportedCallError, match="the model's own object"):
        run(x, state)


def test_a_shared_object_with_tensors_is_traced_in_place_and_restored():
    def add_to_own_state(self, x, state):
        if state is self.state:
            state.mode = state.mode + x.sum()
        return x * state.mode

    model = create_model(add_to_own_state)
    model.state = State(torch.zeros(()))
    run = export_requests(model, lambda m, x: m(x, m.state)).module()
    assert model.state.mode.item() == 10
    assert run(torch.ones(1, 2), model.state).tolist() == [[12, 12]]
    total = model.state.mode
    compiled, args = torch.compile(model, backend="eager"), (torch.ones(1, 2), model.state)
    dimwise.torch.warm_up(compiled, args)
    assert model.state.mode is total


def test_an_argument_that_the_model_only_stores_is_not_shared():
    def keep_state(self, x, state):
        self.last_state = state
        return x + 1

    model = create_model(keep_state)
    with dimwise.torch.record_calls(model) as calls:
        for state in State(None), State(None):
            model(torch.ones(1), state)
            model(torch.ones(1, 1), state)
    assert len(calls) == 2


def store_views(self, x, cache):
    cache.tail, cache.flat, cache.dense = x[1:].T, x.reshape(-1), x.contiguous()
    return x * 2


@pytest.mark.parametrize("has_copying_runtime", [False, True])
def test_stored_views_share_memory_where_eager_does(has_copying_runtime):
    model = create_model(store_views)
    exported = export_requests(model, lambda m, x: m(x, SimpleNamespace()))
    module = exported.programs["model"].module()
    runtimes = {"model": lambda x: module(x.clone())} if has_copying_runtime else None
    for width, columns in (2, slice(None)), (4, slice(2)), (4, slice(None, None, 2)):
        results = []
        for function in model, exported.module(runtimes=runtimes):
            storage, cache = torch.zeros(4, width), SimpleNamespace()
            function(storage[:, columns], cache)
            storage += 1
            results.append(vars(cache))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x.contiguous()[1:], lambda self, x: x.contiguous().add_(1) * 2],
    ids=["view", "write"],
)
def test_strides_that_decide_between_a_view_and_a_copy_are_rejected(forward):
    run = export_requests(create_model(forward), lambda m, x: m(x)).module()
    with pytest.raises(UnsupportedCallError, match="x does not have the strides"):
        run(torch.ones(3, 4)[:, :2])


def test_a_written_view_that_a_branch_selects_is_rejected():
    def update_window(self, x, cache):
        cache.window.add_(1)
        cache.window = x[:1] if x.shape[0] > 5 else x[:1] * 2

    with pytest.raises(InputError, match=r"cache\.window shares memory with x"):
        export_requests(
            create_model(update_window), lambda m, x: m(x, SimpleNamespace(window=torch.ones(1, 2)))
        )
