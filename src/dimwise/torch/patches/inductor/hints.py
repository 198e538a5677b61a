"""Evaluates sizes and strides at their hints, for Inductor's heuristics."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor import config
from torch._inductor.sizevars import SizeVarAllocator
from torch.fx.experimental import _size_hinting
from torch.utils._sympy.symbol import SymT, symbol_is_type

from dimwise.expr.evaluate import Point
from dimwise.expr.factoring import long_division
from dimwise.expr.node import INT, Expr
from dimwise.expr.polynomial import add, multiply
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.index_reader import cache_per_shape_env, get_index_reader
from dimwise.torch.patches.inductor.small_hints import get_tuning_hint
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime


def _build_hint_point(
    get_hint: Callable[[Expr], int | None], e: Expr, zeros: set[Expr]
) -> Point | None:
    """Returns the point with `zeros` at 0 and the other symbols of `e` at `get_hint(symbol)`.

    Returns None if a symbol has no hint.
    """
    values = {symbol: 0 if symbol in zeros else get_hint(symbol) for symbol in symbols_of(e)}
    return None if None in values.values() else Point(values)


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _evaluate_hint(adapter: ShapeEnvAdapter, expression: Any, is_for_tuning: bool) -> int | None:
    """Returns `expression` at its hints (tuning hints if `is_for_tuning`); None if it has none."""
    e = adapter.apply_replacements(get_index_reader(adapter).read(expression))
    get_hint = partial(get_tuning_hint, adapter) if is_for_tuning else adapter.get_hint
    point = _build_hint_point(get_hint, e, set()) if e.sort == INT else None
    return None if point is None else point.integer(e)


def _apply_equalities(adapter: ShapeEnvAdapter, e: Expr) -> Expr | None:
    """Returns `e` rewritten with the preferred side of each equality asserted in `adapter`.

    Equal sizes then get the same estimate: given `u*v == m`, `4*u*v + 1` becomes `4*m + 1`. Returns
    None if the rewrite needs more than a polynomial division.
    """
    reader = get_index_reader(adapter)
    for replaced, preferred in _size_hinting._get_unbacked_replacements(adapter.env).items():
        divisor = adapter.apply_replacements(reader.read_integer(replaced))
        symbols = {symbol for symbol in symbols_of(divisor) if adapter.get_hint(symbol) is None}
        if symbols and symbols.issubset(symbols_of(e)):
            quotient, remainder = long_division(e, divisor)
            if not symbols.isdisjoint(symbols_of(remainder) + symbols_of(quotient)):
                return None
            e = add(
                multiply(quotient, adapter.apply_replacements(reader.read_integer(preferred))),
                remainder,
            )
    return e


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _estimate_value(
    adapter: ShapeEnvAdapter, expression: Any, fallback: int, overrides: Any
) -> int | None:
    """Returns an estimate of the data-dependent `expression`, or None to defer to torch.

    Each unbacked symbol takes its value from the pairs in `overrides`, or else `fallback` clamped
    to the symbol's bounds.
    """
    e = _apply_equalities(
        adapter, adapter.apply_replacements(get_index_reader(adapter).read_integer(expression))
    )
    if e is None:
        return None
    user_hints, values = dict(overrides), {}
    for symbol in symbols_of(e):
        original, value = adapter.reader.symbols[symbol], get_tuning_hint(adapter, symbol)
        if original not in tables.get_ranges(adapter.env):
            return None
        if value is None:
            lower, upper = adapter.get_traced_bounds(symbol)
            value = fallback if lower is None else max(fallback, lower)
            value = int(user_hints.get(original, value if upper is None else min(value, upper)))
        values[symbol] = value
    return Point(values).integer(e)


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _compute_stride_hints(
    adapter: ShapeEnvAdapter, index: Any, variables: tuple[Any, ...], support: tuple[Any, ...]
) -> list[int] | None:
    """Returns the change in `index` as each of `variables` goes from 0 to 1, at the tuning hints.

    The loop variables in `support` and indirect indices are 0. Returns None if a size has no hint.
    """
    reader = get_index_reader(adapter)
    e = adapter.apply_replacements(reader.read_integer(index))
    loops = {reader.read_variable(variable) for variable in support if variable != 0}
    indirect = {s for s in symbols_of(e) if symbol_is_type(reader.symbols[s], SymT.INDIRECT)}
    point = _build_hint_point(partial(get_tuning_hint, adapter), e, loops | indirect)
    if point is None:
        return None
    origin, strides = point.integer(e), []
    for variable in variables:
        unit_step = (
            {} if variable == 0 or reader.read(variable) in indirect else {reader.read(variable): 1}
        )
        strides.append(Point({**point.values, **unit_step}).integer(e) - origin)
    return strides


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the hint methods of `SizeVarAllocator` to `patches`."""
    patches.require(_size_hinting, "_get_unbacked_replacements")
    # Not None inside a scope in which torch takes all estimates from one assignment.
    get_consistent_hints = patches.original(_size_hinting, "_current_consistent_hints")
    original_hint = patches.original(SizeVarAllocator, "optimization_hint")
    original_guarding = patches.original(SizeVarAllocator, "guarding_hint_or_throw")
    original_strides = patches.original(SizeVarAllocator, "stride_hints")

    @cache_per_shape_env(CacheLifetime.NEW_FACT)
    def estimate_value(
        adapter: ShapeEnvAdapter, sizevars: Any, e: Any, fallback: int, overrides: object
    ) -> Any:
        """Returns the engine's estimate of `e`, or else that of `sizevars` for `fallback`."""
        value = _estimate_value(adapter.env, e, fallback, overrides)
        return original_hint(sizevars, e, fallback) if value is None else value

    @patches.replace(SizeVarAllocator)
    def optimization_hint(self: Any, expr: Any, fallback: int | None = None) -> Any:
        """Returns `expr` at the tuning hints, with unbacked symbols near `fallback`."""
        value = expr if type(expr) is int else _evaluate_hint(self.shape_env, expr, True)
        if value is None and get_consistent_hints() is None:
            default = config.unbacked_symint_fallback if fallback is None else fallback
            overrides = tuple(self.var_to_hint_override.items())
            value = estimate_value(self.shape_env, self, expr, default, overrides)
        return original_hint(self, expr, fallback) if value is None else value

    @patches.replace(SizeVarAllocator)
    def guarding_hint_or_throw(self: Any, expr: Any) -> Any:
        """Returns `expr` at the traced sizes; torch raises if it depends on data."""
        value = expr if type(expr) is int else _evaluate_hint(self.shape_env, expr, False)
        return original_guarding(self, expr) if value is None else value

    @patches.replace(SizeVarAllocator)
    def stride_hints(self: Any, index: Any, vars: Any, support_vars: Any = None) -> Any:
        """Returns the stride of each of `vars` in `index`, at the tuning hints."""
        strides = _compute_stride_hints(
            self.shape_env, index, tuple(vars), tuple(support_vars or vars)
        )
        return original_strides(self, index, vars, support_vars) if strides is None else [*strides]
