"""Single operators that branch on a size, each with the path that is right for all sizes."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch._decomp import decompositions
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.operator_tables import COMPOSITE, set_kernel, set_mode_rule
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.broadcasting import guard_broadcast
from dimwise.torch.patches.shapes.rule_dispatch import call_with_rule, enable_rules
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, sym_max

aten: Any = torch.ops.aten
_META, _PYTHON = torch._C.DispatchKey.Meta, torch._C.DispatchKey.Python


def _decompose_einsum(equation: str, tensors: Any, **options: Any) -> Any:
    """Returns `einsum(equation, tensors, **options)`, with a guard only on each real broadcast."""
    sizes_by_label: dict[str | int, list[Any]] = defaultdict(list)
    for term, tensor in zip(equation.replace(" ", "").partition("->")[0].split(","), tensors):
        before, _, after = term.partition("...")
        unnamed = range(tensor.ndim - len(before) - len(after), 0, -1)
        labels: list[str | int] = [*before, *unnamed, *after]
        for label, size in zip(labels, tensor.shape):
            sizes_by_label[label].append(size)
    for sizes in sizes_by_label.values():
        guard_broadcast(sizes)
    original = aten.einsum.default._op_dk
    return call_with_rule(rules.EINSUM, original, COMPOSITE, equation, tensors, **options)


def _compute_copy_meta(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the metadata of a copy into `target`, with no guard unless a stride may be 0.

    `args` and `kwargs` are the operator's other arguments.
    """
    original = partial(aten.copy.default._op_dk, _META, target, *args, **kwargs)
    has_no_zero_stride = all(statically_known_true(stride != 0) for stride in target.stride())
    return call_with_rule(rules.COPY_OVERLAP, original) if has_no_zero_stride else original()


def _functionalize_split(mode: Any, tensor: Any, split_size: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns `tensor.split(split_size)`, for ONNX as a list of sizes if that is symbolic.

    It can go once onnxscript's optimizer accepts a scalar split size that is not a constant.

    `mode` is the functionalization mode; `args` and `kwargs` are the operator's other arguments.
    """
    with mode:
        if get_guard_elision_env(split_size) and torch.onnx.is_in_onnx_export():
            return decompositions.split(tensor, split_size, *args, **kwargs)
        return aten.split.Tensor._op_dk(_PYTHON, tensor, split_size, *args, **kwargs)


def register_patches(patches: PatchSet) -> None:
    """Adds the rules and general paths of single operators to `patches`."""
    enable_rules(patches, rules.SMALL_INPUT_SHORTCUTS, rules.SPECIAL_ARGUMENTS)
    enable_rules(patches, rules.SMALL_DIMENSION_SHORTCUTS, rules.RMS_NORM_LAYOUT)
    set_kernel(patches, aten.einsum.default, COMPOSITE, _decompose_einsum)
    set_kernel(patches, aten.copy.default, _META, _compute_copy_meta)
    set_mode_rule(patches, aten.split.Tensor, FunctionalTensorMode, _functionalize_split)
    original_scale = patches.original(decompositions, "_compute_scale")

    @patches.replace(decompositions)
    def _compute_scale(in_size: Any, out_size: Any, align_corners: bool, scale: Any = None) -> Any:
        """Returns the scale from `in_size` to `out_size`. Any scale is right for one pixel.

        `align_corners` and `scale` are as in torch's original.
        """
        if align_corners and get_guard_elision_env(out_size):
            return (in_size - 1) / sym_max(out_size - 1, 1)
        return original_scale(in_size, out_size, align_corners, scale)
