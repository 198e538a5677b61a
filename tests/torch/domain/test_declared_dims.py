"""The reader of `dynamic_shapes`, and the two views that are derived from it."""

import re

import pytest
import torch
from torch.export import Dim

import dimwise as dw
from dimwise.torch.diagnostics.dim_declaration import Declaration
from dimwise.torch.domain.declared_dims import (
    AffineMap,
    build_dynamic_shapes,
    match_affine,
    read_dynamic_shapes,
)
from dimwise.torch.domain.shape_spec import DynamicShapeSpec, solve_for_root


def add_inputs(x, y=0):
    return x + y


def test_nested_inputs_get_sources_roots_and_affine_maps():
    n = Dim("n", min=2, max=9)
    arguments = {"x": torch.ones(4, 3), "past": [None, {"k": torch.ones(5, 9)}], "count": 7}
    shapes = {
        "count": Dim.DYNAMIC,
        "past": [None, {"k": {-1: 2 * n + 1, 0: Dim.STATIC}}],
        "x": (n, 3),
    }
    dims = read_dynamic_shapes(arguments, shapes)
    assert [(dim.input_index, dim.axis, dim.label, dim.root, dim.from_root) for dim in dims] == [
        (0, 0, "x.shape[0]", ("n", (2, 9), 4), (1, 0)),
        (2, 1, "past[1]['k'].shape[1]", ("n", (2, 9), 4), (2, 1)),
        (3, None, "count", ("count", (0, None), 7), (1, 0)),
    ]
    rebuilt = build_dynamic_shapes(arguments, [(d.input_index, d.axis, d.spec) for d in dims])
    assert read_dynamic_shapes(arguments, rebuilt) == dims


@pytest.mark.parametrize(
    ("spec", "example", "declared_lower", "search_lower"),
    [
        (Dim.AUTO, 5, 0, 1),
        (Dim.DYNAMIC(max=9), 5, 0, 1),
        (Dim.AUTO, 0, 0, 0),
        (Dim.AUTO(min=0), 5, 0, 0),
        (Dim.AUTO(min=3), 5, 3, 3),
        (Dim("n"), 5, 0, 0),
    ],
)
def test_only_the_search_raises_an_undeclared_minimum(spec, example, declared_lower, search_lower):
    call = add_inputs, (torch.ones(example),), {}, ({0: spec},)
    assert [variable.lower for variable in Declaration(*call).variables.values()] == [
        declared_lower
    ]
    assert [bounds.lower for bounds in DynamicShapeSpec(*call).ranges.values()] == [search_lower]


def test_a_negative_integer_input_starts_at_its_example():
    (dim,) = read_dynamic_shapes({"shift": -3}, (Dim.DYNAMIC,))
    assert dim.root == ("shift", (-3, None), -3)


def test_generated_names_do_not_collide():
    arguments = {"x": [torch.ones(2)], "x_0": torch.ones(3), "y": torch.ones(4)}
    dims = read_dynamic_shapes(arguments, ([[Dim.AUTO]], [Dim.AUTO], [Dim("x_0_dim0")]))
    assert [dim.root.name for dim in dims] == ["x_0_dim0_", "x_0_dim0__", "x_0_dim0"]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ((5, None), "x.shape[0] is declared as 5, but is 4 in the example"),
        ((Dim("n", max=3), None), "the example has n=4, but n is declared 0 to 3"),
        ((None, 2 * Dim("n")), "x.shape[1] is declared as 2*n, but is 7 at n=3"),
        ((Dim("n"), Dim("n", max=9) + 3), "different ranges: at least 0, and 0 to 9"),
    ],
)
def test_a_contradictory_declaration_is_rejected(specs, message):
    with pytest.raises(dw.InputError, match=re.escape(message)):
        read_dynamic_shapes({"x": torch.ones(4, 7)}, (specs,))


def test_only_increasing_affine_expressions_match():
    n, m = dw.parse("n"), dw.parse("m")
    assert match_affine(3 * n - 2) == AffineMap(3, -2)
    assert solve_for_root(3 * n - 2, m).evaluate({m: 13}) == 5
    assert [match_affine(e) for e in (n * n, n // 2, 9 - n, n + m, 4 // n)] == [None] * 5


def test_keyword_inputs_are_matched_in_signature_order():
    kwargs = {"y": torch.ones(6), "x": torch.ones(3)}
    n = Dim("n", min=1, max=8)
    spec = DynamicShapeSpec(add_inputs, (), kwargs, {"x": [n], "y": [2 * n]})
    _, generated = spec.generate_inputs({"n": 5})
    assert (len(generated["x"]), len(generated["y"])) == (5, 10)
    assert {name: dims[0].max for name, dims in spec.build_independent_dims().items()} == {
        "x": 8,
        "y": 16,
    }


def test_make_inputs_with_a_wrong_size_is_rejected():
    spec = DynamicShapeSpec(add_inputs, (torch.ones(3),), {}, ([Dim("n")],))
    expected = "make_inputs(n=5) returned x.shape[0] == 7; expected 5"
    with pytest.raises(dw.InputError, match=re.escape(expected)):
        spec.validate_inputs(torch.ones(7), {"n": 5})
