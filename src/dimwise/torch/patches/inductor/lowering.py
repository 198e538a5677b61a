"""Makes Inductor lower a graph without adding the guards that tracing elided.

Under `torch.compile` each would cause a recompilation, and an AOTInductor package would reject a
size. The workarounds for adaptive pools and for `bool()` of a sympy relation can be removed when
torch's lowerings accept symbolic sizes there.
"""

import sys
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.fx_passes import reinplace
from torch._inductor.virtualized import V
from torch.utils._sympy import functions

from dimwise.torch.install.operator_tables import set_entry
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.policies import UnprovedError
from dimwise.torch.patches.shapes.pooling import compute_ceil_mode_padding
from dimwise.torch.patches.shapes.rule_dispatch import call_with_rule, enable_rules
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import read_expression
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.queries import decide_predicate
from dimwise.torch.shape_env.tracing_mode import is_dynamic

aten: Any = torch.ops.aten
Min: Any = functions.Min
Max: Any = functions.Max


def _clamp_index(index: Any, lower_bound: Any, upper_bound: Any) -> Any:
    """Returns `index` clamped to `[lower_bound, upper_bound]`, with no redundant Min or Max."""
    is_at_most = V.graph.sizevars.statically_known_leq
    index = (
        index
        if is_at_most(lower_bound, index)
        else lower_bound
        if is_at_most(index, lower_bound)
        else Max(index, lower_bound)
    )
    return (
        index
        if is_at_most(index, upper_bound)
        else upper_bound
        if is_at_most(upper_bound, index)
        else Min(index, upper_bound)
    )


def _patch_expand(patches: PatchSet) -> None:
    """Adds to `patches` the guard on a broadcast that an operator's meta function did not check."""
    original = patches.original(ir.ExpandView, "_normalize_size")

    @patches.replace(ir.ExpandView)
    def _normalize_size(x: Any, new_size: Any) -> Any:
        """Returns the size of `x` expanded to `new_size`. torch compares only their hints."""
        sizevars = V.graph.sizevars
        for old, new in zip(reversed(x.get_size()), reversed(new_size)):
            if old != new and old != 1 and new != -1 and is_dynamic(old, new):
                if tables.has_hint(sizevars.shape_env, is_equal := sympy.Eq(old, new)):
                    is_traced_equal = tables.evaluate_at_hints(sizevars.shape_env, is_equal)
                    sizevars.evaluate_expr(is_equal if is_traced_equal else sympy.Eq(old, 1))
        return original(x, new_size)


def _patch_slices(patches: PatchSet) -> None:
    """Adds the guard-free lowering of slices to `patches`."""
    enable_rules(patches, rules.LOWERED_SLICE)
    original = patches.original(ir.SliceView, "normalize_start_end")

    def normalize_start_end(cls: Any, x: Any, dim: int, start: Any, end: Any) -> Any:
        """Returns `start` and `end` clamped to dimension `dim` of `x`, without a guard."""
        size = x.get_size()[dim]
        if not is_dynamic(size, start, end):
            return original(x, dim, start, end)
        first = (
            0 if start is None else _clamp_index(cls.handle_negative_index(start, size), 0, size)
        )
        return first, size if end is None else _clamp_index(
            cls.handle_negative_index(end, size), first, size
        )

    patches.set(ir.SliceView, "normalize_start_end", classmethod(normalize_start_end))


def _patch_pools(patches: PatchSet) -> None:
    """Adds the guard-free lowerings of pooling operators to `patches`."""
    original_size = patches.original(lowering, "pooling_size")

    @patches.replace(lowering)
    def pooling_size(
        x: Any,
        i: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        *,
        dilation: Any = None,
    ) -> Any:
        """Returns the output size for input size `x`, with `ceil_mode` expressed as padding."""
        if not ceil_mode or not is_dynamic(x):
            return original_size(x, i, kernel_size, stride, padding, ceil_mode, dilation=dilation)
        pad = compute_ceil_mode_padding(
            kernel_size[i], padding[i], stride[i], dilation[i] if dilation else 1
        )
        padded_size = x + pad - padding[i]
        size, _ = original_size(
            padded_size, i, kernel_size, stride, padding, ceil_mode=False, dilation=dilation
        )
        return size, True

    def add_dynamic_fallback(operator: Any) -> None:
        """Makes the adaptive pool `operator` call ATen for dynamic sizes.

        Inductor unrolls the window, which specializes the input's size and fails on a dynamic one.
        """
        original = lowering.lowerings[operator]
        fallback = patches.original(lowering, "fallback_handler")(
            operator, add_to_fallback_set=False
        )

        def lower_pool(x: Any, output_size: Any) -> Any:
            """Lowers the pool of `x`, to ATen if a spatial size or `output_size` is dynamic."""
            return (fallback if is_dynamic(*x.get_size()[-2:], *output_size) else original)(
                x, output_size
            )

        set_entry(patches, lowering.lowerings, operator, lower_pool)

    patches.require(lowering, "_adaptive_avg_pool2d adaptive_max_pool2d")
    add_dynamic_fallback(aten._adaptive_avg_pool2d.default)
    add_dynamic_fallback(aten.adaptive_max_pool2d.default)


def _patch_squeeze(patches: PatchSet) -> None:
    """Adds the entry checks for `squeeze` in an AOTInductor package to `patches`."""

    def add_entry_check(operator: Any) -> None:
        """Makes an AOTInductor package reject a size of 1 that `operator` would remove in eager.

        Export assumes that a dynamic size is at least 2, so the graph keeps the dimension.
        """
        original = lowering.lowerings[operator]

        def lower_squeeze(x: Any, dim: Any = None) -> Any:
            """Lowers the squeeze of `x`, and defers a guard `size != 1` for each dynamic `dim`."""
            sizes = x.get_size()
            dims = range(len(sizes)) if dim is None else [dim] if isinstance(dim, int) else dim
            for size in (sizes[axis] for axis in dims if sizes and V.graph.aot_mode):
                predicate = sympy.Ne(size, 1, evaluate=False)
                if is_dynamic(size) and (
                    cached := read_expression(V.graph.sizevars.shape_env, predicate)
                ):
                    if cached.adapter.is_hinted(cached) and decide_predicate(
                        cached, QueryPurpose.BRANCH
                    ):
                        cached.adapter.defer_guard(cached.current.node)
            return original(x, dim)

        set_entry(patches, lowering.lowerings, operator, lower_squeeze)

    patches.require(lowering, "squeeze")
    for operator in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
        add_entry_check(operator)


def _patch_overlap(patches: PatchSet) -> None:
    """Adds the guard-free overlap test of the reinplacing pass to `patches`."""
    original = patches.original(reinplace, "compute_overlapping_tensors")

    def compute_overlapping_tensors(tensors: Any) -> Any:
        """Returns the indices of the `tensors` that overlap; all of them if that is undecided."""
        try:
            return call_with_rule(rules.INPLACE_OVERLAP, original, tensors)
        except UnprovedError:
            return set(range(len(tensors)))

    patches.set(
        reinplace, "compute_overlapping_tensors", compute_overlapping_tensors, everywhere=False
    )


def _patch_raw_comparisons(patches: PatchSet) -> None:
    """Adds a replacement of `sympy.Rel.__bool__` to `patches`."""
    original = sympy.Rel.__bool__

    def __bool__(self: Any) -> Any:
        """Guards on a comparison such as `if size > 25` in a lowering, where sympy would raise."""
        code = sys._getframe(1).f_code
        if code.co_filename == lowering.__file__ and "TypeError" not in code.co_names:
            env = V.graph.sizevars.shape_env
            if tables.has_hint(env, self):
                return bool(env.evaluate_expr(self))
        return original(self)

    patches.set(sympy.Rel, "__bool__", __bool__)


def register_patches(patches: PatchSet) -> None:
    """Adds the rules and replacements that elide guards during lowering to `patches`."""
    enable_rules(patches, rules.LOWERED_BROADCAST, rules.EMPTY_CAT_OPERAND, rules.REDUNDANT_COPY)
    enable_rules(patches, rules.PACKAGE_ALGORITHMS, rules.PACKAGE_TUNING, rules.FUSION_AT_SIZE_ONE)
    _patch_expand(patches)
    _patch_slices(patches)
    _patch_pools(patches)
    _patch_squeeze(patches)
    _patch_overlap(patches)
    _patch_raw_comparisons(patches)
