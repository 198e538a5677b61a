"""Choosing a convolution's back end needs no guard where each one gives the same layout."""

from typing import Any

import torch
from torch import _prims_common

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import call_with_rule
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env


def _has_one_output_layout(image: Any, weight: Any, groups: Any) -> bool:
    """Returns whether every back end for `image`, `weight` and `groups` gives the same layout."""
    if image.device.type not in ("cpu", "cuda"):
        return False
    formats = {*map(_prims_common.suggest_memory_format, (image, weight))}
    if formats == {torch.contiguous_format}:
        return True
    # oneDNN and the native 2-D kernels keep channels last. NNPACK, which is tried only without
    # oneDNN, does not; nor do the native 3-D kernels, or groups that run one by one.
    onednn: Any = torch.backends.mkldnn
    runs_in_one_call = groups == 1 or any(side != 1 for side in weight.shape[2:])
    return (
        image.is_cpu
        and image.ndim == 4
        and onednn.is_available()
        and onednn.enabled
        and runs_in_one_call
    )


def register_patches(patches: PatchSet) -> None:
    """Adds the rules for a convolution's back end and memory format to `patches`."""
    original_select = patches.original(torch._C, "_select_conv_backend")
    original_format = patches.original(torch._C, "_conv_determine_backend_memory_format")

    def select_backend(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the back end for `input` and `weight`, with no guard where layouts agree.

        `args` and `kwargs` are as in torch's original.
        """
        is_dynamic = not args and get_guard_elision_env(*input.shape) and not input.is_mkldnn
        if is_dynamic and _has_one_output_layout(input, weight, kwargs["groups"]):
            return call_with_rule(
                rules.CONVOLUTION_BACKEND, original_select, input, weight, **kwargs
            )
        return original_select(input, weight, *args, **kwargs)

    def determine_memory_format(*args: Any) -> Any:
        """Returns the output's memory format for `args`, as it is for generic sizes."""
        return call_with_rule(rules.CONVOLUTION_FORMAT, original_format, *args)

    patches.set(torch._C, "_select_conv_backend", select_backend)
    patches.set(torch._C, "_conv_determine_backend_memory_format", determine_memory_format)
