"""Gives Inductor's `cat` eager's layout, so that its result satisfies the same guards.

torch turns a `cat` with one non-empty operand into a copy with that operand's strides. A cache that
starts empty then has other strides after its first step, and causes a recompilation. Remove this
patch when torch's decomposition returns eager's strides.
"""

from typing import Any

import torch
from torch import _prims_common
from torch._inductor import decomposition

from dimwise.torch.install.operator_tables import set_decomposition
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of Inductor's `cat` decomposition to `patches`."""
    original = patches.original(decomposition, "cat")

    def cat(tensors: Any, dim: int = 0) -> Any:
        """Returns the concatenation of `tensors` along `dim`, in eager's memory format."""
        result = original(tensors, dim)
        if result is NotImplemented or not get_guard_elision_env(*result.shape):
            return result
        formats = {*map(_prims_common.suggest_memory_format, tensors)}
        memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
        return result.clone(memory_format=memory_format)  # a later pass removes a redundant copy

    set_decomposition(patches, torch.ops.aten.cat.default, original, cat)
