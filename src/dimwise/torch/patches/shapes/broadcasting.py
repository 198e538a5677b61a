"""Sizes that are equal broadcast alike whether or not they are 1. A real broadcast is guarded."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch
from torch import _prims, _refs
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.operator_tables import set_decomposition
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env.facts import is_exporting
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, get_hint

aten: Any = torch.ops.aten
_INDEX_PUTS = {aten.index_put, aten.index_put_, aten._unsafe_index_put, aten._index_put_impl_}


def guard_broadcast(sizes: Iterable[Any]) -> None:
    """Guards on how `sizes`, those of several operands in one dimension, broadcast.

    Afterwards each is known to be 1 or known to equal the others, so torch's path for
    data-dependent sizes, which assumes that they are equal, is right.
    """
    candidates = [size for size in sizes if type(size) is not int or size != 1]
    if len(candidates) < 2 or get_guard_elision_env(*candidates) is None:
        return
    candidates = [size for size in candidates if not statically_known_true(size == 1)]
    # `x[:1]` is meant to broadcast: to equate its length with that of `x` would fix that at 1.
    candidates = [
        size
        for size in candidates
        if not (get_hint(size) == 1 and statically_known_true(size <= 1) and bool(size == 1))
    ]
    backed = [size for size in candidates if get_hint(size) is not None]
    # torch asserts equality with a data-dependent size, which is wrong for a size of 1.
    if len(backed) < len(candidates) and not _config.backed_size_oblivious:
        for size in backed:
            bool(size == 1)
    if backed:
        common = next((size for size in backed if get_hint(size) != 1), backed[0])
        for size in backed:
            if size is not common:
                bool(size == (common if get_hint(size) == get_hint(common) else 1))


def _guard_shapes(shapes: Iterable[Any]) -> None:
    """Guards on how `shapes` broadcast in each dimension."""
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        guard_broadcast(sizes)


def _guard_index_put(mode: Any, tensor: Any, indices: Any, values: Any) -> None:
    """Guards on how `values` broadcast to `tensor[indices]`, which the meta function omits.

    Export keeps the operator whole, and Inductor passes a boolean mask to ATen, which checks it.

    `mode` is the fake tensor mode of the operands.
    """
    tensors = [tensor, values, *(index for index in indices if index is not None)]
    env = get_guard_elision_env(*(size for operand in tensors for size in operand.shape))
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors[2:])
    if env is not None and values.ndim and not has_mask and not is_exporting(env):
        with mode:
            _guard_shapes([aten.index.Tensor(tensor, indices).shape, values.shape])


def register_patches(patches: PatchSet) -> None:
    """Adds a guard on each real broadcast, and the rules that rely on it, to `patches`."""
    enable_rules(patches, rules.BROADCAST_SHAPES, rules.EXPAND_OPERAND, rules.POINTWISE_META)
    original_dispatch = patches.original(FakeTensorMode, "dispatch")
    original_shapes = patches.original(_refs, "_broadcast_shapes")
    original_pair = patches.original(fake_impls, "infer_size")
    original_expand = patches.original(_refs, "expand")
    original_prim = patches.original(_prims.broadcast_in_dim, "prim_meta_impl")

    @patches.replace(FakeTensorMode)
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Returns the result of `func`, with a guard on how `args` broadcast.

        The guard applies if `func` is pointwise or an `index_put`. `types` and `kwargs` are as in
        torch's original.
        """
        if torch.Tag.pointwise in getattr(func, "tags", ()):
            _guard_shapes(arg.shape for arg in args if isinstance(arg, FakeTensor))
        elif getattr(func, "overloadpacket", None) in _INDEX_PUTS:
            _guard_index_put(self, *args[:3])
        return original_dispatch(self, func, types, args, kwargs)

    @patches.replace(_refs)
    def _broadcast_shapes(*_shapes: Any) -> Any:
        """Returns the broadcast of `_shapes`, after guarding on it."""
        shapes = [
            (shape,) if isinstance(shape, (int, torch.SymInt)) else shape for shape in _shapes
        ]
        _guard_shapes(shape for shape in shapes if isinstance(shape, (tuple, list)))
        return original_shapes(*_shapes)

    @patches.replace(fake_impls)
    def infer_size(a: Any, b: Any) -> Any:
        """Returns the broadcast of the shapes `a` and `b`, after guarding on it."""
        if a is not b:
            _guard_shapes((a, b))
        return original_pair(a, b)

    @patches.replace(_refs)
    def expand(a: Any, *shape: Any, implicit: bool = False) -> Any:
        """Returns `a` expanded to `shape`, after guarding on the broadcast.

        `implicit` is as in torch's original.
        """
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        for size, target_size in zip(reversed(a.shape), reversed(sizes)):
            if get_hint(target_size) != -1:
                guard_broadcast((target_size, size))
        return original_expand(a, *shape, implicit=implicit)

    set_decomposition(patches, aten.expand.default, original_expand, expand)

    @patches.replace(_prims.broadcast_in_dim)
    def prim_meta_impl(a: Any, shape: Any, broadcast_dimensions: Any) -> Any:
        """Returns the metadata of `a` broadcast to `shape`, after guarding on the broadcast.

        `broadcast_dimensions` is as in torch's original.
        """
        for size, axis in zip(a.shape, broadcast_dimensions):
            if axis < len(shape):
                guard_broadcast((size, shape[axis]))
        return original_prim(a, shape, broadcast_dimensions)
