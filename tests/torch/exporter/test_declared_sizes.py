"""A declared size is served or is an error, in each form that `torch.export.export` accepts."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.dynamic_spec import ShapesSpec, ShapeVar, TensorSpec

import dimwise.torch
from dimwise import InputError
from dimwise.torch import CoverageError


def test_named_size_with_one_value_is_an_error(model):
    module = model(lambda x: x.view(2, 3))
    with pytest.raises(CoverageError, match=r"n is declared dynamic, but only n=6 runs(.|\n)*view"):
        module.export(torch.randn(6), {0: Dim("n", min=2, max=9)})


def test_automatic_size_that_only_tracing_specializes_is_an_error(model):
    module = model(lambda x: x * len(str(x.shape[0])))
    with pytest.raises(CoverageError, match="inputs_0_dim0"):
        module.export(torch.randn(2, 2), {0: Dim.AUTO}, max_traces=2)


def test_automatic_size_of_a_weight_is_static(model):
    module = model(lambda linear, x: linear(x), nn.Linear(4, 4))
    module.check(module.export(torch.randn(5, 4), [Dim.AUTO] * 2), [(1, 4), (9, 4)])


def test_minimums_are_enforced_after_loading(model):
    module = model(lambda x, start: x * 2 if start == 0 else x + start)
    program = module.export((torch.randn(4), 3), {0: Dim("n", min=2)}, Dim.DYNAMIC)
    torch.export.save(program, file := io.BytesIO())
    run = torch.export.load(file).module()
    assert run(torch.zeros(2), 1).tolist() == [1, 1]
    for size, start in (1, 1), (2, 0):
        with pytest.raises(AssertionError, match="Guard failed"):
            run(torch.zeros(size), start)


class Biased(nn.Module):
    def forward(self, x, **kwargs):
        return x + kwargs["bias"][::2] if x.shape[0] > 4 else x


def check_biased(shapes):
    example = {"bias": torch.randn(6), "x": torch.randn(3)}
    run = dimwise.torch.export(Biased(), (), example, dynamic_shapes=shapes).module()
    for size in 1, 8:
        kwargs = {"bias": torch.randn(2 * size), "x": torch.randn(size)}
        torch.testing.assert_close(run(**kwargs), Biased()(**kwargs))


def test_flat_keys_for_keyword_arguments():
    rows = Dim("rows", min=1, max=8)
    check_biased({"x": {0: rows}, "bias": {0: 2 * rows}})


def test_shapes_spec():
    rows = ShapeVar("rows", min=1, max=8)
    params = {"x": TensorSpec([rows]), "**kwargs": {"bias": TensorSpec([2 * rows])}}
    check_biased(ShapesSpec(params))


def test_axis_out_of_range(model):
    with pytest.raises(InputError, match=r"axis 2 is out of range for inputs\[0\], of rank 2"):
        model(torch.sin).export(torch.randn(3, 4), {2: Dim("n")})
