"""Answers the ShapeEnv queries that add no guard: static evaluation, replacements and ranges."""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise.errors import DivisionByZeroError, LimitError, UndefinedError
from dimwise.expr.node import BOOL, CONST, FLOAT, INT, SYMBOL, Expr, boolean
from dimwise.expr.operators import as_expr
from dimwise.expr.substitution import substitute
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter, read_expression
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.caches import Cache, CacheLifetime
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.lazy_context import LazyContext
from dimwise.torch.shape_env.queries import (
    compute_bounds,
    decide_in_context,
    decide_predicate,
    eliminate_unbacked_symbols,
    select_context,
)

_OPTIONS = {"unbacked_only", "compute_hint", "axioms", "var_to_range"}
_CALLER_CONTEXT: Cache[None, tuple[Any, LazyContext]] = Cache(
    "the context of the last caller's premises", CacheLifetime.NEW_FACT
)


def _get_caller_context(adapter: ShapeEnvAdapter, axioms: Any, ranges: Any) -> LazyContext:
    """Returns the context for a query with its own `axioms` or `ranges`, such as Inductor's.

    These include copies of the facts of `adapter`, which count only if generated code may use them.
    """
    if ranges is None and not axioms:
        return adapter.torch_ranges
    # Consecutive queries have the same arguments, so one context is cached.
    cache, env = adapter.caches.get_table(_CALLER_CONTEXT), adapter.env
    if None not in cache or cache[None][0] != (axioms, ranges):
        overrides = {s: values for s, values in ranges or () if values != env.var_to_range.get(s)}
        copied = {guard.expr for guard in env.guards}
        copied.update(ra.expr for batch in env.deferred_runtime_asserts.values() for ra in batch)
        lazy_context = adapter.create_context(
            adapter.override_bounds(overrides), [a for a in axioms or () if a not in copied]
        )
        if axioms is None or not copied.isdisjoint(axioms):
            lazy_context.pending += adapter.fact_store.get_enforced_guards()
        cache[None] = (axioms, ranges), lazy_context
    return cache[None][1]


def _substitute_hints(adapter: ShapeEnvAdapter, expression: Expr) -> Expr:
    """Returns `expression` with each symbol that has a hint in `adapter` replaced by it."""
    env, values = adapter.env, {}
    for symbol in symbols_of(expression):
        original = adapter.reader.symbols[symbol]
        hint = env.backed_var_to_val.get(original, env.real_tensor_prop_unbacked_vals.get(original))
        if hint is not None:
            values[symbol] = as_expr(float(hint) if symbol.sort == FLOAT else int(hint))
    return substitute(expression, values)


def _evaluate_statically(
    cached: CachedExpr,
    unbacked_only: bool = False,
    compute_hint: bool = False,
    axioms: Any = None,
    var_to_range: Any = None,
) -> Any:
    """Returns the constant value of `cached` in sympy form, or None if it is unknown.

    The options are those of torch's `_maybe_evaluate_static`. With `unbacked_only`, an unknown
    value gives the simplified expression. `compute_hint` substitutes the hints first.
    `axioms` and `var_to_range` are the caller's premises.
    """
    adapter: ShapeEnvAdapter = cached.adapter
    if compute_hint:
        cached = adapter.intern_node(_substitute_hints(adapter, cached.node))
    node, purpose = cached.node, adapter.purpose
    has_premises = axioms is not None or var_to_range is not None
    if node.op == CONST:
        return cached.to_sympy()
    if has_premises:
        lazy_context = _get_caller_context(adapter, axioms, var_to_range)
    else:
        lazy_context = select_context(cached, purpose)
    if node.sort == BOOL:
        if has_premises:
            answer = decide_in_context(adapter, lazy_context, node)
        else:
            answer = decide_predicate(cached, purpose)
        if answer is not None:
            return adapter.write_sympy(boolean(answer))
    elif node.sort == INT:
        if has_premises:
            lower, upper = lazy_context.get_context(node).bounds(node)
        else:
            lower, upper = compute_bounds(adapter, lazy_context, node, purpose)
        if lower is not None and lower == upper:
            return sympy.Integer(lower)
    if not unbacked_only:
        return None
    if has_premises or node.sort == FLOAT:
        return cached.to_sympy()
    return eliminate_unbacked_symbols(cached, purpose).to_sympy()


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the ShapeEnv's static queries to `patches`."""
    original_evaluate = patches.original(ShapeEnv, "_maybe_evaluate_static")
    original_bound = patches.original(ShapeEnv, "bound_sympy")

    @patches.replace(ShapeEnv)
    def _maybe_evaluate_static(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the static value of `expr` or None, from the engine or else from torch.

        `args` and `kwargs` are as in torch's original.
        """
        cached = read_expression(self, expr)
        if cached is None or args or not _OPTIONS.issuperset(kwargs):
            if get_adapter(self) is not None:  # torch's cache is not invalidated by every new fact
                original_evaluate.cache_clear()
            return original_evaluate(self, expr, *args, **kwargs)
        # torch keeps ranges for float symbols, and the engine does not.
        if cached.current.has_floats() and cached.node.op != SYMBOL:
            original_evaluate.cache_clear()
            result = original_evaluate(self, expr, **{**kwargs, "unbacked_only": False})
            if result is not None:
                return result
        try:
            return _evaluate_statically(cached.current, **kwargs)
        except DivisionByZeroError, UndefinedError, LimitError:  # as when a divisor's hint is 0
            return original_evaluate(self, expr, **kwargs)

    def replace_with_resolver(name: str) -> None:
        """Replaces the ShapeEnv method `name` by one that only applies replacements."""
        original = patches.original(ShapeEnv, name)

        @patches.replace(ShapeEnv, name)
        def apply_replacements(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
            """Returns the sympy `expr` with the ShapeEnv's replacements applied.

            torch's original gets `args` and `kwargs` if the engine cannot handle `expr`.
            """
            cached = read_expression(self, expr)
            if cached is None or cached.has_floats():
                return original(self, expr, *args, **kwargs)
            return expr if cached.current is cached else cached.current.to_sympy()

    replace_with_resolver("replace")
    # torch simplifies a guard by all the others, and by itself. Replacements alone are safe.
    replace_with_resolver("simplify")

    @patches.replace(ShapeEnv)
    def bound_sympy(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the range of the integer `expr`, computed by the engine from torch's ranges.

        `args` and `kwargs` are as in torch's original.
        """
        cached = None if any(args) or any(kwargs.values()) else read_expression(self, expr)
        if (
            cached is None
            or cached.node.sort != INT
            or cached.node.op == SYMBOL
            or cached.has_floats()
        ):
            return original_bound(self, expr, *args, **kwargs)
        lower, upper = compute_bounds(
            cached.adapter, cached.adapter.torch_ranges, cached.node, QueryPurpose.PROOF
        )
        return ValueRanges(-int_oo if lower is None else lower, int_oo if upper is None else upper)
