"""Nearest resizing calls ATen where a fractional factor may keep or exactly double a size.

There, some ATen kernels ignore the factor and others apply it. Which one runs depends on the
device, rank, layout and output size, and the backward kernels choose independently of the forward
ones, so no index formula equals eager. torch's decomposition always applies the factor. Remove this
patch when all of ATen's kernels do too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import decompositions, meta_table
from torch._inductor import decomposition, lowering
from torch._inductor.virtualized import V
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.operator_tables import (
    COMPOSITE,
    set_decomposition,
    set_entry,
    set_kernel,
)
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_hint

aten: Any = torch.ops.aten
_AUTOGRAD = torch._C.DispatchKey.Autograd
_compute_output_size: Any = decompositions.upsample_compute_output_size
_make_fallback_handler: Any = lowering.fallback_handler


def _is_compiling() -> bool:
    """Returns whether a graph is being compiled.

    It is False in export and its decompositions, whose consumers expect core ATen operators.
    """
    has_context = torch._guards.TracingContext.try_get() is not None
    return V.aot_compilation is True or (has_context and not torch.compiler.is_exporting())


def _can_ignore_scale(input_size: Any, output_size: Any, scale: float | None) -> bool:
    """Returns whether `output_size` can be 1 or 2 times `input_size` while `scale` is not.

    With one input element, every kernel reads that element, so the result is False.
    """
    if scale is None or scale <= 0 or statically_known_true(input_size <= 1):
        return False
    # floor(n * scale) == k * n needs 0 <= n * (scale - k) < 1, where n is at least 2.
    return any(
        0 < scale - k < 0.5 and not statically_known_true(output_size != k * input_size)
        for k in (1, 2)
    )


def _is_aten_required(
    x: Any, output_size: Sequence[Any], *scales: Any, **named_scales: Any
) -> bool:
    """Returns whether resizing `x` to `output_size` must call ATen, which may ignore a scale.

    `scales` and `named_scales` are the operator's remaining positional and keyword arguments.
    """
    if not _is_compiling() or x.ndim != len(output_size) + 2:
        return False
    axes = "dhw"[-len(output_size) :]
    omitted = [named_scales.get(f"scales_{axis}", named_scales.get("scales")) for axis in axes]
    all_scales = [*scales, *omitted[len(scales) :]]
    return any(map(_can_ignore_scale, x.shape[2:], output_size, all_scales))


def _decompose_vec(
    operator: Any, original: Any, x: Any, output_size: Any, scale_factors: Any
) -> Any:
    """Resizes `x` by `operator` if ATen may ignore `scale_factors`, and else by `original`."""
    if scale_factors:
        sizes = _compute_output_size(x.shape, output_size, scale_factors)
        if _is_aten_required(x, sizes, *scale_factors):
            return operator(x, sizes, *scale_factors)
    return original(x, output_size, scale_factors)


def _decompose_default(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the decomposition `original` applied to `args`; NotImplemented if ATen must run."""
    return NotImplemented if _is_aten_required(*args, **kwargs) else original(*args, **kwargs)


def _dispatch_autograd(operator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the autograd kernel of `operator` if ATen must run on `args`, and else `original`."""
    if _is_aten_required(*args, **kwargs):
        return operator._op_dk(_AUTOGRAD, *args, **kwargs)
    return original(*args, **kwargs)


def _make_fake_output(
    mode: Any, _: Any, x: Any, output_size: Any, *args: Any, **kwargs: Any
) -> Any:
    """Returns the fake result of resizing `x` to `output_size`; NotImplemented if `x` has hints.

    torch's meta function guards on whether a data-dependent size is 0. The kernel checks that.
    """
    if None not in map(get_hint, x.shape):
        return NotImplemented
    with mode:
        shape, layout = (*x.shape[:2], *output_size), suggest_memory_format(x)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _make_fake_gradient(
    mode: Any, operator: Any, grad: Any, output_size: Any, input_size: Any, *_: Any, **__: Any
) -> Any:
    """Returns a fake gradient of shape `input_size`; NotImplemented if torch can compute it.

    Only a 2-D `operator` has a meta function that accepts symbolic sizes.
    """
    sizes = (*grad.shape, *input_size)
    is_static = not any(isinstance(size, torch.SymInt) for size in sizes)
    if is_static or (operator in meta_table and None not in map(get_hint, sizes)):
        return NotImplemented
    with mode:
        layout = suggest_memory_format(grad) if grad.ndim == 4 else torch.contiguous_format
        return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=layout)


def _patch_forward(patches: PatchSet, packet: Any) -> None:
    """Adds the kernels and decompositions for the overloads of `packet` to `patches`."""
    operator = packet.default
    for key in COMPOSITE, _AUTOGRAD:
        kernel = partial(_decompose_vec, operator, packet.vec.py_kernels[key])
        set_kernel(patches, packet.vec, key, kernel)
    original = decomposition.decompositions[operator]
    set_decomposition(patches, operator, original, partial(_decompose_default, original))
    set_kernel(patches, operator, COMPOSITE, partial(_decompose_default, original))
    set_kernel(patches, operator, _AUTOGRAD, partial(_dispatch_autograd, operator, original))
    set_entry(patches, op_implementations_dict, operator, _make_fake_output)


def register_patches(patches: PatchSet) -> None:
    """Adds the ATen fallbacks of the nearest resizing operators to `patches`."""
    patches.require(decompositions, "upsample_compute_output_size")
    for name in "upsample_nearest", "_upsample_nearest_exact":
        for rank in 1, 2, 3:
            packet = getattr(aten, f"{name}{rank}d")
            backward = getattr(aten, f"{name}{rank}d_backward").default
            _patch_forward(patches, packet)
            set_entry(patches, op_implementations_dict, backward, _make_fake_gradient)
            # Inductor's own lowerings specialize every size. The strides select ATen's kernel.
            for operator in packet.default, backward:
                handler = _make_fallback_handler(operator, add_to_fallback_set=False)
                set_entry(patches, lowering.lowerings, operator, handler)
                constraints = lowering._maybe_layout_constraints
                set_entry(patches, constraints, operator, lowering.constrain_to_fx_strides)
