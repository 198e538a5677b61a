"""Generates an input of any shape from an example input."""

import math
from collections.abc import Sequence
from typing import Any

import torch

_MAX_ELEMENT_COUNT = 1 << 28
_MAX_TRACED_ELEMENT_COUNT = 1 << 20
"""A program keeps its traced inputs as examples for later tools, so small ones are filled."""


def can_fill_shape(shape: Sequence[int]) -> bool:
    """Returns whether a tensor of `shape` is small enough to be initialized and run."""
    return math.prod(shape) <= _MAX_ELEMENT_COUNT


def get_dim_order(example: torch.Tensor) -> list[int]:
    """Returns the dimensions of the strided `example` in memory order, outermost first."""
    order = sorted(range(example.dim()), key=example.stride().__getitem__, reverse=True)
    return sorted(order) if example.is_contiguous() or 0 in example.stride() else order


def resize_input(example: Any, shape: list[int], *, is_traced: bool = False) -> Any:
    """Returns a new tensor of `shape` with the dtype, device and dimension order of `example`.

    The values of `example` are truncated or tiled, so token ids and masks stay valid. A tensor that
    is too large to fill stays uninitialized, as only its shape is used; with `is_traced`, so does
    any large tensor. An `example` that is not a plain strided tensor is returned unchanged.
    """
    if type(example) is not torch.Tensor or example.layout != torch.strided:
        return example
    order = get_dim_order(example)
    result = torch.empty_permuted(shape, order, dtype=example.dtype, device=example.device)
    if is_traced and result.numel() > max(example.numel(), _MAX_TRACED_ELEMENT_COUNT):
        return result.requires_grad_(example.requires_grad)
    if example.numel() == 0 and example.is_floating_point():
        result.copy_(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    elif example.numel() == 0:
        result.zero_()
    elif can_fill_shape(shape):
        values = example.detach()
        for dim, size in sorted(enumerate(shape), key=lambda pair: pair[1] - example.size(pair[0])):
            index = torch.arange(size, device=example.device) % example.size(dim)
            values = values.index_select(dim, index)
        result.copy_(values)
    return result.requires_grad_(example.requires_grad)
