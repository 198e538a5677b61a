"""`constraints=` prunes the search, and the program checks it on entry."""

import io

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.dynamic_spec import ShapesSpec, ShapeVar, TensorSpec

import dimwise.torch
from dimwise import InputError
from dimwise.torch.domain.shape_spec import DynamicShapeSpec


class Masked(torch.nn.Module):
    def forward(self, past, x, mask):
        return torch.cat([past, x]) * mask if mask.shape[0] > 1 else x * 2


class Windowed(torch.nn.Module):
    def forward(self, window, seen):
        return window * seen


def create_inputs(*sizes):
    return tuple(torch.randn(size) for size in sizes)


def reload_module(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


SHAPES = {0: Dim("cached")}, {0: Dim("length", min=1)}, {0: Dim("total", max=32)}
SUM = "total == cached + length"
REJECTIONS = AssertionError, RuntimeError


def test_an_equation_eliminates_a_size_and_keeps_its_bounds():
    spec = DynamicShapeSpec(Masked(), create_inputs(3, 2, 5), {}, SHAPES, [SUM, "length <= 8"])
    assert list(map(str, spec.axes.values())) == ["cached", "length", "cached + length"]
    assert list(map(str, spec.region.facts)) == ["cached + length <= 32", "length <= 8"]


def test_export_checks_constraints_on_entry():
    model, options = Masked(), {"dynamic_shapes": SHAPES, "constraints": [SUM, "length <= 8"]}
    program = dimwise.torch.export(model, create_inputs(3, 2, 5), **options)
    run = reload_module(program)
    for sizes in (0, 1, 1), (0, 8, 8), (31, 1, 32):
        inputs = create_inputs(*sizes)
        torch.testing.assert_close(run(*inputs), model(*inputs))
    for sizes in (3, 2, 1), (3, 9, 12), (30, 3, 33):
        with pytest.raises(REJECTIONS):
            run(*create_inputs(*sizes))


def test_an_integer_takes_a_named_dim_and_a_clamp():
    model, shapes = Windowed(), ({0: Dim("window", min=1)}, Dim("seen", min=1))
    options = {"dynamic_shapes": shapes, "constraints": "window == min(seen, 4)"}
    run = reload_module(dimwise.torch.export(model, (torch.randn(3), 3), **options))
    for window, seen in (1, 1), (4, 4), (4, 9):
        inputs = torch.randn(window), seen
        torch.testing.assert_close(run(*inputs), model(*inputs))
    with pytest.raises(REJECTIONS):
        run(torch.randn(1), 3)


def test_make_inputs_gets_the_eliminated_size():
    def make_inputs(cached, length, total):
        return create_inputs(cached, length, total)

    model, options = Masked(), {"dynamic_shapes": SHAPES, "constraints": SUM}
    example = create_inputs(3, 2, 5)
    points = dimwise.torch.verify(model.forward, model, example, **options)
    assert {"cached": 0, "length": 1} in points
    compiled = torch.compile(model, dynamic=True, backend="eager")
    dimwise.torch.warm_up(compiled, example, make_inputs=make_inputs, **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*create_inputs(20, 7, 27))


def test_a_shapes_spec_becomes_constraints():
    cached, length = ShapeVar("cached"), ShapeVar("length", min=1)
    sizes = {"past": cached, "x": length, "mask": cached + length}
    params = {name: TensorSpec([size]) for name, size in sizes.items()}
    shapes = ShapesSpec(params, assumptions=[length % 2 == 0])
    spec = DynamicShapeSpec(Masked(), create_inputs(3, 2, 5), {}, shapes)
    assert list(map(str, spec.axes.values())) == ["cached", "length", "cached + length"]
    assert spec.region.has_point({"cached": 0, "length": 4})
    assert not spec.region.has_point({"cached": 0, "length": 3})


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ("total == cached + width", "names width; the declared sizes are cached, length, total"),
        ("total == cached", "is false for the example"),
        ("cached + length", "is not a comparison"),
    ],
)
def test_invalid_constraint(constraint, message):
    with pytest.raises(InputError, match=message):
        DynamicShapeSpec(Masked(), create_inputs(3, 2, 5), {}, SHAPES, constraint)
