"""Computes the range of an index, which Inductor uses to drop bounds checks and narrow integers."""

from typing import Any

import sympy
from torch._inductor import bounds, index_propagation, utils
from torch._inductor.codegen import common
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.inductor.index_reader import (
    cache_per_shape_env,
    get_current_env,
    get_index_reader,
)
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.cross_check import build_range_predicate, check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _compute_range(
    adapter: ShapeEnvAdapter, expression: Any, symbol_ranges: tuple[tuple[Any, Any], ...]
) -> Any:
    """Returns the `ValueRanges` of `expression` under `symbol_ranges`; None to defer to torch."""
    reader, table = get_index_reader(adapter), tables.get_ranges(adapter.env)
    overrides = {symbol: values for symbol, values in symbol_ranges if values != table.get(symbol)}
    # An indirect index may be given a range that contradicts its symbol's sign assumption.
    if any(not values.is_int or values.lower < 0 for values in overrides.values()):
        return None

    e, symbol_bounds = reader.read_integer(expression), adapter.override_bounds(overrides)
    lower, upper = values = adapter.create_context(symbol_bounds).compute_rough_bounds(e)
    if statistics.is_checking:
        check_at_samples(
            adapter, build_range_predicate(e, values), QueryPurpose.CODE, get_bounds=symbol_bounds
        )
    return ValueRanges(-int_oo if lower is None else lower, int_oo if upper is None else upper)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `bound_sympy` in Inductor's modules to `patches`."""
    original = patches.original(bounds, "bound_sympy")

    def bound_sympy(expr: Any, ranges: Any = None) -> Any:
        """Returns the range of `expr` under `ranges`, by the engine's interval arithmetic."""
        values = None
        if isinstance(expr, sympy.Expr) and expr.args:
            symbol_ranges = tuple(
                (s, ranges[s]) for s in expr.free_symbols if ranges and s in ranges
            )
            values = _compute_range(get_current_env(), expr, symbol_ranges)
        return original(expr, ranges) if values is None else values

    for module in (bounds, common, index_propagation, utils):
        patches.require(module, "bound_sympy")
        patches.set(module, "bound_sympy", bound_sympy, everywhere=False)
