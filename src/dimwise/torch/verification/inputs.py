"""Generates the inputs of `verify` and `warm_up`, and randomizes the values that tiling repeats."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise import InputError
from dimwise.torch.domain.input_generation import resize_input
from dimwise.torch.domain.shape_spec import DynamicShapeSpec, Inputs
from dimwise.torch.domain.size_set import Point, evaluate_at_point
from dimwise.torch.exporter.tracing import tracer
from dimwise.torch.exporter.tracing.tracer import MakeInputs


def create_inputs(spec: DynamicShapeSpec, point: Point, make_inputs: MakeInputs | None) -> Inputs:
    """Returns new inputs for `spec` at `point`, from `make_inputs` or else from the example.

    Raises `InputError` if a dynamic input is of a kind that cannot be resized.
    """
    leaves, structure = pytree.tree_flatten(tracer.create_inputs(spec, point, make_inputs))
    for axis, expression in spec.axes.items():
        size, leaf = int(evaluate_at_point(expression, point) or 0), leaves[axis.leaf_index]
        if axis.dim is None or axis.get_size(leaves) == size:
            continue
        has_own_dispatch = type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if has_own_dispatch or leaf.layout != torch.strided or vars(leaf):
            raise InputError(
                f"cannot resize an input of type {type(leaf).__name__} and layout {leaf.layout}; "
                "pass make_inputs"
            )
        shape = [*leaf.shape[: axis.dim], size, *leaf.shape[axis.dim + 1 :]]
        resized = resize_input(leaf.as_subclass(torch.Tensor), shape)
        leaves[axis.leaf_index] = resized.as_subclass(type(leaf))
    inputs: Inputs = pytree.tree_unflatten(leaves, structure)
    return inputs


def _can_randomize(example: Any) -> bool:
    """Returns whether `example` is a nonempty dense tensor of finite real numbers."""
    is_dense = torch.is_tensor(example) and example.layout == torch.strided and not example.is_meta
    if not is_dense or example.is_complex() or example.is_quantized or example.numel() == 0:
        return False
    return bool(example.detach().double().isfinite().all())


def _is_mask(values: torch.Tensor) -> bool:
    """Returns whether `values` may be a mask: 0 and 1, or at most two distinct floats."""
    if values.is_floating_point():
        return bool(((values == values.min()) | (values == values.max())).all())
    return values.dtype == torch.bool or bool(((values == 0) | (values == 1)).all())


class InputRandomizer:
    """Replaces the repeated values of tiled inputs by random ones in the range of the example's.

    With equal rows, an artefact that mixes rows incorrectly still matches. Masks stay tiled, so
    that they stay valid. If every input may be a mask, such as `torch.ones(4, 3)`, the first
    floating-point one is data.
    """

    def __init__(self, spec: DynamicShapeSpec, seed: int) -> None:
        """Prepares to draw values like those of the example in `spec`, with `seed`."""
        self._spec, self._seed = spec, seed
        indices = {axis.leaf_index for axis in spec.axes}
        values = {
            index: leaf.detach().as_subclass(torch.Tensor).flatten().cpu()
            for index, leaf in enumerate(spec.leaves)
            if _can_randomize(leaf)
        }
        self._values = {i: x for i, x in values.items() if i in indices and not _is_mask(x)}
        if not self._values:
            floats = [i for i, x in values.items() if i in indices and x.is_floating_point()]
            self._values = {i: torch.linspace(0.125, 1, 16) for i in floats[:1]}

    def randomize_inputs(self, inputs: Inputs) -> Inputs:
        """Overwrites the part of each of `inputs` outside the example's shape; returns `inputs`."""
        leaves, generator = pytree.tree_leaves(inputs), torch.Generator().manual_seed(self._seed)
        for index, values in self._values.items():
            leaf, example = leaves[index], self._spec.leaves[index]
            if leaf is example:
                continue
            leaf = leaf.detach()
            for dim, size in enumerate(example.shape):
                if leaf.size(dim) > size:
                    repeated = leaf.narrow(dim, size, leaf.size(dim) - size)
                    repeated.copy_(_draw_values(values, repeated.shape, generator))
                    leaf = leaf.narrow(dim, 0, size)
        return inputs


def _draw_values(values: torch.Tensor, shape: Any, generator: torch.Generator) -> torch.Tensor:
    """Returns a tensor of `shape` like the flat `values`, drawn with `generator`.

    A float lies between two of `values`. An integer is one of them, so that a token id stays
    valid, or at most their value if they are all equal.
    """
    first = values[torch.randint(len(values), shape, generator=generator)]
    if values.is_floating_point():
        second = values[torch.randint(len(values), shape, generator=generator)]
        return first.lerp(second, torch.rand(shape, generator=generator).to(values.dtype))
    if 1 < (largest := int(values.max())) == int(values.min()):
        return torch.randint(largest, shape, generator=generator) + 1
    return first
