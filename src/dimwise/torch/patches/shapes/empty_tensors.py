"""Omits the shortcuts for empty inputs where the general path is also right for them."""

from functools import partial
from typing import Any

import torch
from torch import _refs
from torch._decomp import decompositions
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from dimwise.torch.install.operator_tables import COMPOSITE, set_decomposition, set_kernel
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import call_with_rule
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.facts import is_exporting
from dimwise.torch.shape_env.queries import decide_predicate
from dimwise.torch.shape_env.sym_nodes import get_cached_expr
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, get_hint, sym_max

aten: Any = torch.ops.aten


def _may_be_zero(size: Any) -> bool:
    """Returns whether `size` is symbolic and not known to be nonzero."""
    return bool(get_guard_elision_env(size)) and not statically_known_true(size != 0)


def _may_run_empty(tensor: Any) -> bool:
    """Returns whether `tensor` may be empty at run time, also at sizes that export assumes away."""
    element_count = tensor.numel()
    if not get_guard_elision_env(element_count):
        return False
    term = get_cached_expr((element_count != 0).node)
    return term is None or not decide_predicate(term, QueryPurpose.CODE)


def _decompose_batch_norm(*args: Any) -> Any:
    """Returns `batch_norm(*args)`, with a guard on an empty input only where one is needed.

    In training, the general path would put the mean of no elements into running statistics. Its
    backward kernel divides by the number of elements.
    """
    tensor, training = args[0], args[5]
    env = get_guard_elision_env(*tensor.shape)
    has_gradient = torch.is_grad_enabled() and any(
        t.requires_grad for t in args[:3] if t is not None
    )
    if training or not tensor.is_cpu or (has_gradient and env and not is_exporting(env)):
        bool(tensor.numel() == 0)
    return call_with_rule(rules.EMPTY_BATCH, aten.batch_norm.default._op_dk, COMPOSITE, *args)


def _decompose_attention(*args: Any, **kwargs: Any) -> Any:
    """Returns `scaled_dot_product_attention(*args, **kwargs)`.

    The fused kernels take no empty input. That is guarded, or they are not used.
    """
    original = partial(aten.scaled_dot_product_attention.default._op_dk, COMPOSITE, *args, **kwargs)
    if any(tensor.is_nested or tensor.ndim < 2 for tensor in args[:3]):
        return original()
    rule = rules.CPU_ATTENTION if args[0].is_cpu else rules.EMPTY_BATCH
    maybe_zero_sizes = [size for tensor in args[:3] for size in tensor.shape if _may_be_zero(size)]
    lengths = [size for tensor in args[:3] if _may_be_zero(size := tensor.shape[-2])]
    cannot_guard = 0 in map(get_hint, maybe_zero_sizes) or None in map(get_hint, lengths)
    if cannot_guard and torch._C._get_math_sdp_enabled():
        with sdpa_kernel(SDPBackend.MATH):
            return call_with_rule(rule, original)
    for size in maybe_zero_sizes:
        guard_or_false(size == 0)
    return original() if cannot_guard else call_with_rule(rule, original)


def _decompose_roll(tensor: Any, shifts: Any, dims: Any) -> Any:
    """Returns `tensor` rolled by `shifts` along `dims`. torch would divide by a size of 0."""
    if not dims:
        return _decompose_roll(tensor.flatten(), shifts, [0]).view(tensor.shape)
    for shift, dim in zip(shifts, dims):
        size = tensor.shape[dim]
        period = sym_max(size, 1)
        # ExecuTorch's `remainder` keeps the sign of an integer, as `fmod` does.
        sources = torch.fmod(torch.arange(size, device=tensor.device) - shift, period) + period
        tensor = tensor.index_select(dim, torch.fmod(sources, period))
    return tensor


def register_patches(patches: PatchSet) -> None:
    """Adds the general paths of `batch_norm`, attention and `roll` to `patches`."""
    set_kernel(patches, aten.batch_norm.default, COMPOSITE, _decompose_batch_norm)
    set_kernel(patches, aten.scaled_dot_product_attention.default, COMPOSITE, _decompose_attention)
    original_roll = patches.original(_refs, "roll")

    def roll(a: Any, shifts: Any, dims: Any = ()) -> Any:
        """Returns `a` rolled by `shifts` along `dims`, on one path for all sizes."""
        if _may_run_empty(a) and len(shifts) == max(len(dims), 1):
            return _decompose_roll(a, shifts, dims)
        return original_roll(a, shifts, dims)

    set_decomposition(patches, aten.roll.default, original_roll, roll)
    original_nearest = patches.original(decompositions, "_compute_upsample_nearest_indices")

    @patches.replace(decompositions)
    def _compute_upsample_nearest_indices(
        input: Any, output_size: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns the indices, under a guard that `input` is not empty, which eager rejects.

        `output_size`, `args` and `kwargs` are as in torch's original.
        """
        for size in (*input.shape[2:], *output_size):
            if (env := get_guard_elision_env(size)) and not is_exporting(env):
                guard_or_false(size == 0)
        return original_nearest(input, output_size, *args, **kwargs)
