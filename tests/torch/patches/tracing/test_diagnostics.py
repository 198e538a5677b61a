"""Export rejects the declarations that upstream torch rejects, and its suggested fixes work."""

import pytest
import torch
from torch._dynamo.exc import UserError
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes as refine_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from support.size_ranges import Model
from support.torch_models import export

pytestmark = pytest.mark.usefixtures("plugin")


def make_branch_function(predicate):
    return lambda x: x + 1 if predicate(x.shape[0]) else x - 1


SPECIALIZING = {
    "trunc": lambda x: x.new_ones(int(x.shape[0] / 1)),
    "scaled": lambda x: x.new_ones(int(x.shape[0] * 1.5)),
    "slice": lambda x: x[2:] + torch.ones(4),
    "clamp": lambda x: x[:20] + torch.ones(6),
    "inequalities": make_branch_function(lambda n: 5 < n < 7),
    "float inequalities": make_branch_function(lambda n: 5.5 < n * 1.0 < 6.5),
    "square": make_branch_function(lambda n: 30 < n * n < 40),
    "modulus": make_branch_function(lambda n: n % 6 == 0 and n < 10),
}


@pytest.mark.parametrize(
    ("name", "strict"), [*((name, False) for name in SPECIALIZING), ("slice", True)]
)
def test_dynamic_raises_for_a_size_with_one_valid_value(name, strict):
    with pytest.raises(UserError, match=r"specialized it to be a constant \(6\)"):
        export(SPECIALIZING[name], torch.ones(6), Dim.DYNAMIC, strict=strict)


def test_dynamic_accepts_a_size_with_two_valid_values():
    program = export(lambda x: x.new_ones(int(x.shape[0] / 2)), torch.ones(6), Dim.DYNAMIC)
    assert program.module()(torch.ones(7)).shape == (3,)


def test_dynamic_raises_if_its_range_contains_one_valid_value():
    with pytest.raises(ValueError, match="inferred a static shape of 6"):
        export(make_branch_function(lambda n: n % 6 == 0), torch.ones(6), Dim.DYNAMIC(max=10))


@pytest.mark.parametrize("example", [0, 1])
@pytest.mark.parametrize("hint", [Dim.DYNAMIC, Dim.AUTO], ids=["dynamic", "auto"])
def test_a_hint_raises_for_an_example_outside_its_range(hint, example):
    with pytest.raises(ValueError, match="conflicting with the inferred min/max range"):
        export(torch.neg, torch.ones(example), hint(min=2, max=8))


def test_dynamic_accepts_an_example_of_one_inside_its_range():
    program = export(torch.neg, torch.ones(1), Dim.DYNAMIC(min=1, max=8))
    assert program.module()(torch.ones(5)).shape == (5,)


FIXABLE = {
    "two equations": (lambda a, b: a - b[3:], [(5, 7), (8, 7)], {}),
    "reversed": (lambda a, b: b - a[3:], [(8,), (5,)], {}),
    "ranges": (lambda a, b: a - b[3:], [(5,), (8,)], {"min": 3, "max": 16}),
    "chain": (lambda a, b, c: a + b[3:] + c[7:], [(5,), (8,), (12,)], {}),
    "both sliced": (lambda a, b: a[4:] + b[:-6], [(9, 2), (11, 2)], {}),
    "multiple": (lambda a, b: torch.cat([a, a]) + b[4:], [(5,), (14,)], {}),
    "example of 0": (torch.neg, [(0,)], {"min": 4}),
    "example of 1": (torch.neg, [(1,)], {"min": 2}),
}


@pytest.mark.parametrize("name", FIXABLE)
def test_suggested_fixes_export_after_one_refinement(name):
    function, shapes, limits = FIXABLE[name]
    model, inputs = Model(function), tuple(map(torch.randn, shapes))
    dims = tuple(
        tuple(Dim(f"d{index}_{axis}", **limits) for axis in range(len(shape)))
        for index, shape in enumerate(shapes)
    )
    with pytest.raises(UserError) as caught:
        torch.export.export(model, inputs, dynamic_shapes={"inputs": dims})
    refined = refine_shapes(caught.value.msg, {"inputs": dims})
    program = torch.export.export(model, inputs, dynamic_shapes=refined)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize("dims", [None, [{0: Dim("rows")}]], ids=["static", "dynamic"])
def test_export_works_inside_a_fake_mode(dims):
    with FakeTensorMode(shape_env=ShapeEnv(tracked_fakes=[])):
        model, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
        program = torch.export.export(model, (x,), dynamic_shapes=dims)
    rows, columns = program.graph.output_node().args[0][0].meta["val"].shape
    assert (isinstance(rows, torch.SymInt), columns) == (dims is not None, 2)
