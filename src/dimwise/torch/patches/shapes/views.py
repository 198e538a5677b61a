"""A view whose strides can be proved needs no guard."""

import math
from typing import Any

import torch
from torch import _prims_common, _refs
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env


def register_patches(patches: PatchSet) -> None:
    """Adds the rule and the replacement for views to `patches`."""
    enable_rules(patches, rules.VIEW_STRIDES)
    original = patches.original(_refs, "_reshape_view_helper")
    check = patches.original(torch, "_check")
    extract_shape = patches.original(_prims_common, "extract_shape_from_varargs")
    infer_size = patches.original(_prims_common, "infer_size")
    make_contiguous_strides = patches.original(_prims_common, "make_contiguous_strides_for")
    compute_strides = patches.original(fake_impls, "_compute_stride")

    @patches.replace(_refs)
    def _reshape_view_helper(a: Any, *shape: Any, allow_copy: bool) -> Any:
        """Returns a view of `a` with `shape`, with no guard if its strides are proved.

        `allow_copy` is as in torch's original.
        """
        sizes = extract_shape(shape, validate=False)
        if a.ndim and sizes and get_guard_elision_env(*a.shape, *sizes, *a.stride()):
            sizes = infer_size(sizes, a.numel())
            check(a.numel() == math.prod(sizes), lambda: f"cannot view {a.shape} as {sizes}")
            strides = compute_strides(a.shape, a.stride(), sizes, size_oblivious=True)
            if strides is None and statically_known_true(torch.ops.aten.sym_is_contiguous(a)):
                strides = make_contiguous_strides(sizes)
            if strides is not None:
                return a.as_strided(sizes, strides)
        return original(a, *shape, allow_copy=allow_copy)
