"""Answers Inductor's repeated queries on the emptiness and contiguity of a layout."""

from typing import Any

from torch._inductor import ir

from dimwise.expr.infix import EQUAL
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.index_reader import cache_per_shape_env, get_current_env
from dimwise.torch.patches.inductor.static_queries import prove_comparison
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime


def _patch_emptiness(patches: PatchSet, owner: Any) -> None:
    """Adds a replacement of `owner.is_zero_elements` to `patches`."""
    original = patches.original(owner, "is_zero_elements")

    @patches.replace(owner)
    def is_zero_elements(self: Any) -> Any:
        """Returns whether the element count is proved to be 0."""
        result = prove_comparison(get_current_env(), EQUAL, self.get_numel(), 0)
        return original(self) if result is None else result


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the emptiness and contiguity queries to `patches`."""
    original_contiguous = patches.original(ir, "is_contiguous_strides_for_shape")
    _patch_emptiness(patches, ir.IRNode)
    _patch_emptiness(patches, ir.Buffer)

    @cache_per_shape_env(CacheLifetime.NEW_FACT)
    def is_contiguous(adapter: ShapeEnvAdapter, stride: Any, shape: Any) -> Any:
        """Returns whether torch finds `stride` contiguous for `shape`."""
        return original_contiguous(stride, shape)

    @patches.replace(ir)
    def is_contiguous_strides_for_shape(stride: Any, shape: Any) -> Any:
        """Returns the original's result for `stride` and `shape`, cached."""
        result = is_contiguous(get_current_env(), tuple(stride), tuple(shape))
        return original_contiguous(stride, shape) if result is None else result
