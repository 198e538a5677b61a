"""A pad has one layout, whether or not it turns out to add anything.

Eager keeps the input's strides where no amount is positive. A trace of symbolic amounts predicts
contiguous strides, and so makes views that fail there. The two agree for an input in that order.
"""

from typing import Any

import torch
from torch import _meta_registrations, _prims_common
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.operator_tables import set_mode_rule
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env

_PAD: Any = torch.ops.aten.constant_pad_nd.default


def _has_ordered_strides(tensor: Any, layout: torch.memory_format) -> bool:
    """Returns whether the strides of `tensor` are known to be in the order of `layout`."""
    axes = list(zip(tensor.shape, tensor.stride()))
    if layout is not torch.contiguous_format:
        axes.append(axes.pop(1))
    span = 1
    for size, stride in reversed(axes):
        if not statically_known_true(size == 1):
            if not statically_known_true(stride >= span):
                return False
            span = size * stride
    return True


def _functionalize_pad(mode: Any, tensor: Any, pad: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns `tensor` padded by `pad`, copied first if its layout would depend on `pad`.

    `mode` is the functionalization mode; `args` and `kwargs` are the operator's other arguments.
    """
    with mode:
        is_plain = type(tensor) is FunctionalTensor and get_guard_elision_env(*pad)
        if is_plain and not any(statically_known_true(amount > 0) for amount in pad):
            layout = _prims_common.suggest_memory_format(tensor)
            if not _has_ordered_strides(tensor, layout):
                tensor = tensor.clone(memory_format=layout)
        return _PAD._op_dk(torch._C.DispatchKey.Python, tensor, pad, *args, **kwargs)


def register_patches(patches: PatchSet) -> None:
    """Adds the functionalization rule of `constant_pad_nd` to `patches`."""
    patches.require(_meta_registrations, "_constant_pad_nd_meta")
    set_mode_rule(patches, _PAD, FunctionalTensorMode, _functionalize_pad)
