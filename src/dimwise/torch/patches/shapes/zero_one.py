"""Creates the symbol of a dynamic size: its lower bound, and whether an equal size shares it.

Under `torch.compile`, a size of 0 or 1 is a constant, as in torch. With `dynamic=True`, a larger
one becomes a symbol from 1 up. In export, a size is a symbol whatever its example is.
"""

import traceback
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StrictMinMaxConstraint
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.facts import is_exporting
from dimwise.torch.shape_env.tracing_mode import (
    can_elide_guards,
    generalized_sizes,
    get_torch_values,
    is_at_declared_minimums,
    is_size_source,
)

Max: Any = functions.Max
_CONTROL_FLOW = torch._higher_order_ops.__path__[0]


def _is_tracing_subgraph(env: Any) -> bool:
    """Returns whether `env` is the one in which Dynamo traces a branch or loop body for export."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return not env.trace_asserts and any(file.startswith(_CONTROL_FLOW) for file in files)


def _choose_lower_bound(env: Any, example_size: int) -> int | None:
    """Returns the lower bound of a new symbol of `env`, or None to leave it to torch.

    `example_size` is the symbol's value in the traced call.
    """
    if not (is_exporting(env) or is_at_declared_minimums.get()):
        is_all_dynamic = not torch._dynamo.config.assume_static_by_default
        return 1 if is_all_dynamic and example_size >= 2 else None
    # Models that test `n > 1` export only because torch assumes it of a larger example.
    if example_size < 2 or is_at_declared_minimums.get() or _is_tracing_subgraph(env):
        return min(example_size, 1)
    return None


def _set_lower_bound(env: Any, symbol: Any, lower_bound: int) -> None:
    """Narrows the range of `symbol` in `env` to start at `lower_bound`."""
    env._update_var_to_range(symbol, ValueRanges(lower_bound, int_oo))


def _find_dense_order(sizes: list[int], strides: list[int]) -> list[int] | None:
    """Returns the contiguous or channels-last order, innermost first, of `sizes` and `strides`.

    Returns None if the layout is neither.
    """
    rank = len(sizes)
    orders = [[*reversed(range(rank))]]
    if rank in (4, 5):
        orders.append([1, *reversed(range(2, rank)), 0])
    for order in orders:
        expected = 1
        for axis in order:
            if sizes[axis] > 1 and strides[axis] != expected:
                break
            expected *= max(sizes[axis], 1)
        else:
            return order
    return None


def register_patches(patches: PatchSet) -> None:
    """Adds the creation of size symbols, and of their strides, to `patches`."""
    patches.require(ShapeEnv, "_update_var_to_range")
    enable_rules(patches, rules.SUBGRAPH_OPERANDS)
    original_create = patches.original(ShapeEnv, "create_symbol")
    original_strides = patches.original(ShapeEnv, "_compute_symbolic_stride")
    original_guards = patches.original(ShapeEnv, "produce_guards_verbose")

    @patches.replace(ShapeEnv)
    def create_symbol(
        self: Any,
        val: Any,
        source: Any,
        dynamic_dim: Any = DimDynamic.DUCK,
        constraint_dim: Any = None,
        positive: bool | None = True,
        do_not_specialize_zero_one: bool = False,
        symbolic_context: Any = None,
    ) -> Any:
        """Returns the symbol or constant for the example value `val` of `source`.

        `dynamic_dim`, `constraint_dim`, `positive`, `do_not_specialize_zero_one` and
        `symbolic_context` are as in torch's original.
        """
        lower_bound = None
        # The sizes of a view's base only describe its storage.
        if type(val) is int and can_elide_guards(self) and "._base" not in source.name:
            is_layout = isinstance(source, TensorPropertySource) and not is_size_source(source)
            if dynamic_dim is DimDynamic.DUCK and not is_layout:
                dynamic_dim = DimDynamic.DYNAMIC
                seen = vars(self).setdefault("example_sizes", set())
                generalized_sizes.equal_count += val in seen
                seen.add(val)
            is_backed = dynamic_dim is not DimDynamic.UNBACKED
            if is_size_source(source) and is_backed and do_not_specialize_zero_one:
                # torch's symbol is positive, though its range starts at 0. Inductor needs the sign,
                # so Dynamo guards it; an exported program keeps the range, and loses the sign.
                lower_bound = 0 if is_exporting(self) else min(val, 1)
            elif is_size_source(source) and is_backed:
                lower_bound = _choose_lower_bound(self, val)
                is_declared = isinstance(constraint_dim, StrictMinMaxConstraint)
                if lower_bound is None and val < 2 and is_declared and val in constraint_dim.vr:
                    # torch would report its own specialization as a violation of the range.
                    symbolic_context.constraint_sizes[source.idx] = None
        symbol = original_create(
            self,
            val,
            source,
            dynamic_dim,
            constraint_dim,
            None if lower_bound == 0 else positive,
            do_not_specialize_zero_one or lower_bound is not None,
            symbolic_context,
        )
        if lower_bound is not None and isinstance(symbol, sympy.Symbol):
            _set_lower_bound(self, symbol, lower_bound)
            is_constant_in_torch = val < 2 and not do_not_specialize_zero_one
            if is_constant_in_torch and (constraint_dim is None or constraint_dim.warn_only):
                generalized_sizes.constant_count += 1
                get_torch_values(self)[symbol] = sympy.Integer(val)
        return symbol

    @patches.replace(ShapeEnv)
    def _compute_symbolic_stride(
        self: Any, source: Any, size: Any, ex_size: Any, ex_stride: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns dense strides for `size` in export. `ex_stride` is arbitrary at a 0 or 1.

        `source`, `ex_size`, `args` and `kwargs` are as in torch's original.
        """
        small = [n for n, symbol in zip(ex_size, size) if symbol.is_Symbol and n in (0, 1)]
        is_export = small and can_elide_guards(self) and is_exporting(self)
        if is_export and (order := _find_dense_order(ex_size, ex_stride)) is not None:
            strides, stride = [*size], sympy.S.One
            for axis in order:
                strides[axis] = stride
                stride *= size[axis] if ex_size[axis] else Max(1, size[axis])
            return strides
        return original_strides(self, source, size, ex_size, ex_stride, *args, **kwargs)

    @patches.replace(ShapeEnv)
    def produce_guards_verbose(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the guards. One that only excludes 1 violates no declared range, as in torch.

        `args` and `kwargs` are as in torch's original.
        """
        has_declared_range = any(
            isinstance(constraint, StrictMinMaxConstraint)
            for context in kwargs.get("input_contexts") or ()
            for constraint in getattr(context, "constraint_sizes", None) or ()
        )
        if has_declared_range and can_elide_guards(self) and not is_at_declared_minimums.get():
            for guard in tables.get_guards(self):
                predicate = self.replace(guard.expr)
                if len(predicate.free_symbols) == 1:
                    (symbol,) = predicate.free_symbols
                    if (
                        tables.get_ranges(self)[symbol].lower == 1
                        and predicate.subs(symbol, 1) is sympy.false
                    ):
                        _set_lower_bound(self, symbol, 2)
        return original_guards(self, *args, **kwargs)
