"""Describes the strides of a tensor apart from its sizes, to reproduce them at other sizes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch


class MemoryLayout(NamedTuple):
    """A dense tensor with permuted dimensions, of which some were then sliced or expanded."""

    order: tuple[int, ...]
    """The dimensions that are not expanded, outermost first."""
    sliced_dims: tuple[int, ...] = ()
    """The dimensions along which the storage is longer than the tensor."""
    has_offset: bool = False
    """Whether the slices start after the first element of the storage."""

    def compute_strides(
        self, shape: Sequence[Any], gap: Any, maximum: Callable[[Any, int], Any] = max
    ) -> list[Any]:
        """Returns the strides for `shape`, if each sliced dimension is `gap` longer in storage.

        `maximum` is `max` for the type of the sizes.
        """
        strides, stride = [0] * len(shape), 1
        for dim in reversed(self.order):
            strides[dim] = stride
            stride *= shape[dim] + gap if dim in self.sliced_dims else maximum(shape[dim], 1)
        return strides

    def compute_offset(self, strides: Sequence[Any], gap: Any) -> Any:
        """Returns the storage offset for `strides` and `gap`."""
        return sum(strides[dim] * gap for dim in self.sliced_dims if self.has_offset)

    def copy_tensor(self, tensor: torch.Tensor, gap: int) -> torch.Tensor:
        """Returns a copy of `tensor` with this layout and `gap`; an expanded row is repeated."""
        values = tensor.detach()
        for dim in set(range(tensor.dim())) - set(self.order):
            values = values.narrow(dim, 0, min(tensor.size(dim), 1))
        strides = self.compute_strides(tensor.shape, gap)
        offset = self.compute_offset(strides, gap)
        span = sum(stride * max(size - 1, 0) for size, stride in zip(tensor.shape, strides))
        storage = values.new_empty(offset + span + 1)
        storage.as_strided(values.shape, strides, offset).copy_(values)
        result = values.new_empty(0).set_(storage.untyped_storage(), offset, tensor.shape, strides)
        return result.requires_grad_(tensor.requires_grad)


def read_memory_layout(tensor: torch.Tensor) -> MemoryLayout | None:
    """Returns the layout of `tensor`; None if it is not strided, overlaps itself or has a step."""
    if tensor.layout != torch.strided:
        return None
    shape, strides = tensor.shape, tensor.stride()
    dims = (dim for dim in range(tensor.dim()) if strides[dim])
    order = sorted(dims, key=lambda dim: (-strides[dim], shape[dim] <= 1))
    if order and strides[order[-1]] != 1:
        return None
    sliced_dims = []
    for outer, inner in pairwise(order):
        extent, remainder = divmod(strides[outer], strides[inner])
        if remainder or extent < shape[inner]:
            return None
        if extent > max(shape[inner], 1):
            sliced_dims.append(inner)
    has_offset = bool(sliced_dims and tensor.storage_offset())
    return MemoryLayout(tuple(order), tuple(sliced_dims), has_offset)
