"""Preserves export's errors for a dynamic size with one valid value, or an invalid example.

torch raises them once a size is a constant. With the plug-in, an example of 0 or 1 stays a symbol,
and so does a size that a guard such as `max(0, n - 2) == 4` specializes.
"""

from typing import Any

import sympy
import torch
from torch._export import non_strict_utils
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimDynamic, RelaxedUnspecConstraint, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.queries import has_single_value
from dimwise.torch.shape_env.tables import get_guards, get_hints, has_declared_range


def _find_dynamic_symbols(placeholders: Any, contexts: Any) -> list[Any]:
    """Returns the symbols of the sizes and integers that are declared `Dim.DYNAMIC`.

    `placeholders` are the inputs, and `contexts` their symbolic contexts.
    """
    declared: list[tuple[Any, Any]] = []
    for value, context in zip(placeholders, contexts or ()):
        if isinstance(value, torch.Tensor):
            declared += zip(value.shape, getattr(context, "constraint_sizes", None) or ())
        else:
            declared.append((value, getattr(context, "constraint", None)))
    symbols = {
        symbol
        for size, constraint in declared
        if isinstance(size, torch.SymInt) and isinstance(constraint, RelaxedUnspecConstraint)
        if not constraint.warn_only
        for symbol in size.node.expr.free_symbols
    }
    return sorted(symbols, key=str)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that validate declared dimensions to `patches`."""
    original_create = patches.original(ShapeEnv, "create_symbol")
    original_produce = patches.original(ShapeEnv, "produce_guards_verbose")
    original_constrain = patches.original(
        non_strict_utils, "_constrain_user_specified_dimhint_range"
    )

    @patches.replace(ShapeEnv)
    def create_symbol(
        self: Any,
        val: Any,
        source: Any,
        dynamic_dim: Any = DimDynamic.DUCK,
        constraint_dim: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Returns the symbol for `val`, or a constant for a 0 or 1 outside `constraint_dim`.

        torch then suggests a fix. `source`, `dynamic_dim`, `args` and `kwargs` are as in torch's
        original.
        """
        if has_declared_range(constraint_dim) and type(val) is int:
            if val in (0, 1) and val not in constraint_dim.vr:
                return original_create(self, val, source, dynamic_dim, constraint_dim)
        return original_create(self, val, source, dynamic_dim, constraint_dim, *args, **kwargs)

    @patches.replace(ShapeEnv)
    def produce_guards_verbose(self: Any, placeholders: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's guards for `placeholders`.

        It specializes each `Dim.DYNAMIC` size that has one valid value. `args` and `kwargs` are as
        in torch's original.
        """
        adapter = get_adapter(self)
        if adapter is not None and adapter.exported and get_guards(self):
            for symbol in _find_dynamic_symbols(placeholders, kwargs.get("input_contexts")):
                if has_single_value(adapter, symbol):
                    self._set_replacement(symbol, get_hints(self)[symbol], "single_value")
        return original_produce(self, placeholders, *args, **kwargs)

    @patches.replace(non_strict_utils)
    def _constrain_user_specified_dimhint_range(
        symint: Any,
        hint: Any,
        dim: Any,
        range_constraints: Any,
        shape_env: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Returns torch's result for `symint`, narrowed to `hint` where that conflicts with `dim`.

        `range_constraints`, `shape_env`, `args` and `kwargs` are as in torch's original.
        """
        adapter = get_adapter(shape_env)
        has_range = dim.min is not None or dim.max is not None
        if adapter is not None and has_range and isinstance(symint, torch.SymInt):
            size, example = symint.node.expr, symint.node.hint
            declared = ValueRanges(dim.min or 0, int_oo if dim.max is None else dim.max)
            if example in declared:
                is_dynamic = dim.type == Dim.DYNAMIC.type
                is_conflict = is_dynamic and has_single_value(adapter, size, dim.min, dim.max)
            else:
                is_conflict = example in (0, 1)
            if is_conflict and not isinstance(size, sympy.Number):
                range_constraints[size] = ValueRanges(example, example)
        return original_constrain(symint, hint, dim, range_constraints, shape_env, *args, **kwargs)
