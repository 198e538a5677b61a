"""A slice is clamped to its tensor by `min` and `max`, not by a guard."""

import sys
from typing import Any

import sympy
import torch
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy.functions import Max, Min

from dimwise.torch.install.operator_tables import set_decomposition, set_entry
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.sym_nodes import get_cached_expr
from dimwise.torch.shape_env.tracing_mode import (
    can_elide_guards,
    generalized_sizes,
    get_guard_elision_env,
    get_hint,
    get_torch_values,
    is_at_declared_minimums,
    sym_max,
    sym_min,
)

aten: Any = torch.ops.aten


def _select_extremum(function: Any, left: Any, right: Any) -> Any:
    """Returns `function(left, right)`, an extremum that the exporter's branch may decide."""
    if is_at_declared_minimums.get():
        for smaller, larger in (left, right), (right, left):
            cached = get_cached_expr(getattr(smaller <= larger, "node", None))
            if cached is not None and cached.adapter.decide_in_scope(cached):
                return smaller if function is sym_min else larger
    return function(left, right)


def _clamp_bound(index: Any, size: Any) -> Any:
    """Returns the slice bound `index` clamped to `[0, size]`. Only its sign is guarded."""
    if index < 0:
        return _select_extremum(sym_max, index + size, 0)
    if type(index) is int and index in (0, sys.maxsize):
        return size if index else 0
    return _select_extremum(sym_min, index, size)


def _compute_extent(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """Returns the first index and the length of `[start:end]` in a dimension of `size`."""
    first = 0 if start is None else _clamp_bound(start, size)
    if end is None or statically_known_true(end == sys.maxsize):
        return first, size - first
    last = _clamp_bound(end, size)
    is_from_start = type(first) is int and first == 0
    return first, last if is_from_start else _select_extremum(sym_max, last - first, 0)


def _has_closed_form(tensor: Any, dim: int, start: Any, end: Any, step: Any) -> bool:
    """Returns whether `_compute_slice` applies to `[start:end:step]` of `tensor` along `dim`.

    torch has its own closed forms for bounds that depend on data, and it raises the errors.
    """
    if not -tensor.ndim <= dim < tensor.ndim or tensor.is_quantized:
        return False
    numbers = [n for n in (tensor.shape[dim], start, end, step) if n is not None]
    return (
        bool(get_guard_elision_env(*numbers))
        and None not in map(get_hint, numbers)
        and bool(step > 0)
    )


def _record_clamps(length: Any) -> None:
    """Records, for each `Min` and `Max` in `length`, the operand that stock torch selects."""
    if isinstance(length, torch.SymInt) and (clamps := length.node.expr.atoms(Min, Max)):
        generalized_sizes.constant_count += 1
        env = length.node.shape_env
        values = get_torch_values(env)
        for clamp in clamps - values.keys():
            # On a tie, torch keeps the constant bound of the slice.
            operands = sorted(clamp.args, key=lambda operand: not operand.is_number)
            select = min if isinstance(clamp, Min) else max
            values[clamp] = select(operands, key=lambda e: tables.evaluate_at_hints(env, e))


def _compute_slice(tensor: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    """Returns the view `[start:end:step]` of `tensor` along `dim`, with symbolic clamps."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    first, length = _compute_extent(sizes[dim], start, end)
    offset = tensor.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (length + step - 1) // step, strides[dim] * step
    _record_clamps(length)
    return tensor.as_strided(sizes, strides, offset)


def _guard_clamps(env: Any, predicate: Any) -> None:
    """Guards in `env` on each order of a clamp's operands that `predicate` implies.

    `min(n, 512) == n` implies `n <= 512`, which narrows a range, and which torch's messages and
    suggested fixes can read.
    """
    for clamp in sorted(predicate.atoms(Min, Max), key=sympy.default_sort_key):
        if len(clamp.args) == 2:
            for side in (sympy.Le(*clamp.args), sympy.Ge(*clamp.args)):
                if env._maybe_evaluate_static(sympy.Or(sympy.Not(predicate), side)) is sympy.true:
                    env.evaluate_expr(side)


def register_patches(patches: PatchSet) -> None:
    """Adds the closed form of slices to `patches`."""
    patches.require(fake_impls, "slice_forward")
    original_meta = patches.original(decompositions, "slice_forward")
    operator = aten.slice.Tensor
    original_fake = fake_impls.op_implementations_dict[operator]

    def compute_meta_slice(
        self: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
    ) -> Any:
        """Returns the slice `[start:end:step]` of the meta tensor `self` along `dim`."""
        arguments = self, dim, start, end, step
        return (_compute_slice if _has_closed_form(*arguments) else original_meta)(*arguments)

    def compute_fake_slice(
        mode: Any,
        func: Any,
        self: Any,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: Any = 1,
    ) -> Any:
        """Returns the slice `[start:end:step]` of the fake tensor `self` along `dim`.

        `mode` is the fake tensor mode, and `func` the operator.
        """
        arguments = self, dim, start, end, step
        return (
            _compute_slice(*arguments)
            if _has_closed_form(*arguments)
            else original_fake(mode, func, *arguments)
        )

    def compute_fake_slice_copy(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of `func(*args, **kwargs)`, a `slice_copy`, in the fake `mode`.

        torch's meta kernel would branch on the bounds.
        """
        if not get_guard_elision_env(*args[0].shape, *args[1:], *kwargs.values()):
            return NotImplemented
        with mode:
            return compute_fake_slice(mode, operator, *args, **kwargs).clone(
                memory_format=torch.contiguous_format
            )

    set_entry(patches, fake_impls.op_implementations_dict, operator, compute_fake_slice)
    set_entry(
        patches, fake_impls.op_implementations_dict, aten.slice_copy.Tensor, compute_fake_slice_copy
    )
    set_decomposition(patches, operator, original_meta, compute_meta_slice)

    original_guard = patches.original(ShapeEnv, "evaluate_expr")

    @patches.replace(ShapeEnv)
    def evaluate_expr(
        self: Any, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns the guarded value of `orig_expr`, after guarding on the clamps that it implies.

        `hint`, `args` and `kwargs` are as in torch's original.
        """
        if (
            isinstance(orig_expr, (sympy.Eq, sympy.Ne))
            and type(hint) is bool
            and can_elide_guards(self)
        ):
            if orig_expr.has(Min, Max) and self._maybe_evaluate_static(orig_expr) is None:
                _guard_clamps(self, orig_expr if hint else sympy.Not(orig_expr))
        return original_guard(self, orig_expr, hint, *args, **kwargs)
