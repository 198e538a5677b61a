"""`export`, `verify`, `warm_up` and `suggest_dims` take objects that are no pytrees."""

import types

import pytest
import torch
from torch.export import Dim, ShapesCollection
from torch.fx.experimental.dynamic_spec import ObjectSpec, ShapeVar, TensorSpec
from torch.fx.experimental.dynamic_spec import ShapesSpec as Spec
from torch.utils import _pytree as pytree

import dimwise.torch
from dimwise import InputError
from dimwise.torch.domain.object_inputs import flatten_declared_call


class State(types.SimpleNamespace):
    pass


class Accumulator(torch.nn.Module):
    def forward(self, x, state):
        state.count += x.shape[0]
        if x.shape[0] > 8:
            state.total = state.total + x.sum()
        return x * state.scale + state.count


def create_inputs(n=3, state_count=5):
    return torch.randn(n), State(total=torch.ones(2), count=state_count, scale=2)


SHAPES = {"x": {0: Dim("n", min=1, max=16)}, "state": {"count": Dim.DYNAMIC(max=9)}}


def test_export_returns_what_any_path_changes():
    model, args, registered_types = Accumulator(), create_inputs(), set(pytree.SUPPORTED_NODES)
    program = dimwise.torch.export(model, args, dynamic_shapes=SHAPES, make_inputs=create_inputs)
    assert set(pytree.SUPPORTED_NODES) == registered_types
    assert args[1].count == 5
    assert program.graph_signature.user_inputs == ("x", "state_total", "state_count")
    for size in 1, 12:
        x, state = create_inputs(size, 7)
        actual = program.module()(x, state.total, state.count)
        output = model(x, state)
        expected = {"output": output, "new_state_total": state.total, "new_state_count": 7 + size}
        torch.testing.assert_close(actual, expected)
    dimwise.torch.verify(program, model, args, dynamic_shapes=SHAPES)


def test_verify_finds_a_lost_update():
    def run_without_update(x, state):
        return Accumulator()(x, State(**vars(state)))

    with pytest.raises(dimwise.torch.VerificationError, match="new_state_count"):
        dimwise.torch.verify(run_without_update, Accumulator(), create_inputs())


def test_warm_up_tells_equal_integers_apart():
    class Threshold(torch.nn.Module):
        def forward(self, state):
            state.count += 1
            return state.total * 2 if state.count > state.limit else state.total

    compiled = torch.compile(Threshold(), dynamic=True, backend="eager")
    args = (State(total=torch.ones(2), count=6, limit=6),)
    dimwise.torch.warm_up(compiled, args, dynamic_shapes={"state": {"count": Dim.DYNAMIC}})
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in 1, 5, 6, 100:
            compiled(State(total=torch.ones(2), count=count, limit=6))


def test_suggested_dims_use_the_flat_names():
    model, args = Accumulator(), create_inputs()
    suggested = dimwise.torch.suggest_dims(model, args)
    assert list(suggested) == ["x", "state_total"]
    call = flatten_declared_call(model, args, None, suggested)
    assert call.dynamic_shapes == tuple(suggested.values())


def test_each_form_of_dynamic_shapes():
    model, args, rows = Accumulator(), create_inputs(), Dim("rows")
    collection = ShapesCollection()
    collection[args[1].total] = {0: rows}
    spec = Spec({"state": ObjectSpec({"total": TensorSpec([ShapeVar("rows")])})})
    for shapes in collection, spec, (None, {"total": {0: rows}}), {"state_total": {0: rows}}:
        x, total = flatten_declared_call(model, args, None, shapes).dynamic_shapes
        assert (x, total[0].__name__) == (None, "rows")
    with pytest.raises(InputError, match=r"keys among \['total', 'count', 'scale'\]"):
        flatten_declared_call(model, args, None, {"state": {"totals": {0: rows}}})


def test_a_structure_that_depends_on_a_size_is_an_error():
    class Growing(torch.nn.Module):
        def forward(self, x, state):
            state.last = x if x.shape[0] > 8 else None
            return x + 1

    with pytest.raises(dimwise.DimwiseError, match=r"state\.last is a tensor"):
        dimwise.torch.export(Growing(), create_inputs(), dynamic_shapes={"x": SHAPES["x"]})
