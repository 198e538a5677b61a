"""Pools take any size: `ceil_mode` has a closed form, and a 1-D pool is a 2-D pool of one row."""

from typing import Any

import torch
from torch import _meta_registrations

from dimwise.torch.install.operator_tables import COMPOSITE, set_kernel
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, sym_min

aten: Any = torch.ops.aten


def compute_ceil_mode_padding(kernel: Any, pad: Any, stride: Any, dilation: Any) -> Any:
    """Returns the end padding with which rounding down gives the output size of `ceil_mode`.

    The last window must not start in the padding, which limits `pad + stride - 1` to one less than
    the dilated `kernel`. The kernel's elements are `dilation` apart.
    """
    return sym_min(pad + stride - 1, dilation * (kernel - 1))


def register_patches(patches: PatchSet) -> None:
    """Adds the closed form of `ceil_mode`, and the kernel of `max_pool1d`, to `patches`."""
    original = patches.original(_meta_registrations, "pooling_output_shape_pad_lr")

    @patches.replace(_meta_registrations)
    def pooling_output_shape_pad_lr(
        inputSize: Any,
        kernelSize: Any,
        pad_l: Any,
        pad_r: Any,
        stride: Any,
        dilation: Any,
        ceil_mode: bool,
    ) -> Any:
        """Returns the output size for `inputSize`, by one formula under `ceil_mode`.

        `kernelSize`, `pad_l`, `pad_r`, `stride` and `dilation` are as in torch's original.
        """
        if ceil_mode and get_guard_elision_env(inputSize):
            pad_r, ceil_mode = compute_ceil_mode_padding(kernelSize, pad_r, stride, dilation), False
        return original(inputSize, kernelSize, pad_l, pad_r, stride, dilation, ceil_mode)

    def max_pool1d(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns `max_pool1d(tensor, *args, **kwargs)`, without specializing the length."""
        if (
            get_guard_elision_env(*tensor.shape)
            and tensor.ndim in (2, 3)
            and not tensor.is_quantized
        ):
            # Not `decompose`, which returns NotImplemented for an operator that export preserves.
            return aten.max_pool1d_with_indices.default._op_dk(COMPOSITE, tensor, *args, **kwargs)[
                0
            ]
        return aten.max_pool1d.default._op_dk(COMPOSITE, tensor, *args, **kwargs)

    set_kernel(patches, aten.max_pool1d.default, COMPOSITE, max_pool1d)
