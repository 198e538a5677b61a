"""Derives axioms, ranges and replacements from a ShapeEnv's new guard or runtime assert."""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise.expr.logic import is_comparison
from dimwise.expr.node import BOOL, CONST, DIV, EQ, GE, LE, MOD, NE, SUM, SYMBOL, Expr
from dimwise.expr.polynomial import combination, factors_of, terms_of
from dimwise.expr.traversal import mentions, symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import (
    ShapeEnvAdapter,
    get_adapter,
    live_adapters,
    read_expression,
)
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.facts import is_in_subgraph
from dimwise.torch.source_locations import walk_frames

_MAX_SOLVED_SYMBOLS = 5
"""The same limit as torch's: a fact with more symbols narrows no range."""


def _read_fact(env: Any, expr: Any) -> CachedExpr | None:
    """Returns the `CachedExpr` of `expr` in `env` if it is a predicate on integers, else None."""
    cached = read_expression(env, expr)
    return None if cached is None or cached.node.sort != BOOL or cached.has_floats() else cached


def _refine_symbol_ranges(adapter: ShapeEnvAdapter, fact: Expr) -> None:
    """Narrows the range in `adapter` of each symbol for which the comparison `fact` is solvable."""
    if is_comparison(fact) and fact.op != NE and len(symbols_of(fact)) <= _MAX_SOLVED_SYMBOLS:
        lower, upper = None if fact.op == LE else fact.const, None if fact.op == GE else fact.const
        _propagate_bounds(adapter, fact.args[0], lower, upper)


def _propagate_bounds(
    adapter: ShapeEnvAdapter, node: Expr, lower: int | None, upper: int | None
) -> None:
    """Propagates `lower <= node <= upper` through sums and quotients, as torch's solver does.

    For example, with `n <= 64`, the fact `(u + 3) // 4 - n <= 0` gives `(u + 3) // 4 <= 64`, then
    `u + 3 <= 259`, and narrows the range of `u` in `adapter` to `u <= 256`.
    """
    if node.op == SYMBOL:
        _narrow_range(adapter, node, lower, upper)
    elif node.op == DIV and node.args[1].op == CONST and (divisor := node.args[1].const) > 0:
        if adapter.env.prefer_deferred_runtime_asserts_over_guards:
            if adapter.is_hinted(adapter.intern_node(node)):
                return  # export would reject the narrower range; an assert was requested
        lower = None if lower is None else lower * divisor
        _propagate_bounds(
            adapter, node.args[0], lower, None if upper is None else (upper + 1) * divisor - 1
        )
    elif node.op == SUM:
        for term, sign in zip(terms_of(node), node.coefs):
            rest = combination(node, 1, term, -sign, 0)
            if abs(sign) != 1 or any(mentions(rest, symbol) for symbol in symbols_of(term)):
                continue
            rest_lower, rest_upper = adapter.enforced_ranges.compute_rough_bounds(rest)
            low = None if lower is None or rest_upper is None else sign * (lower - rest_upper)
            high = None if upper is None or rest_lower is None else sign * (upper - rest_lower)
            _propagate_bounds(adapter, term, *((low, high) if sign > 0 else (high, low)))


def _narrow_range(
    adapter: ShapeEnvAdapter, symbol: Expr, lower: int | None, upper: int | None
) -> None:
    """Intersects torch's range of `symbol` with `[lower, upper]`, where that is enforced.

    `adapter` belongs to the ShapeEnv that has the range.
    """
    env, original, hint = adapter.env, adapter.reader.symbols[symbol], adapter.get_hint(symbol)
    old = env.var_to_range.get(original)
    if old is None or (hint is not None and adapter.is_lowering):
        return  # nothing would enforce the new range of an input
    low = old.lower if lower is None or lower <= old.lower else lower
    high = old.upper if upper is None or upper >= old.upper else upper
    if (low is not old.lower or high is not old.upper) and low <= high:
        if hint is None or (low <= hint <= high and not _is_asserted_in_subgraph(adapter)):
            env._update_var_to_range(original, ValueRanges(low, high))
            # Specializing it would turn the subgraph's asserts into guards on the inputs.
            narrowed = env.var_to_range[original]
            if narrowed.is_singleton() and not _is_asserted_in_subgraph(adapter):
                env._set_replacement(original, narrowed.lower, "range_refined_to_singleton")


def _is_asserted_in_subgraph(adapter: ShapeEnvAdapter) -> bool:
    """Returns whether `adapter` is processing an assert in a branch or a loop body.

    Such a fact may be false for an input on which that subgraph does not run.
    """
    files = (frame.f_code.co_filename for frame in walk_frames())
    return adapter.purpose is QueryPurpose.CHECK and is_in_subgraph(files)


def _can_cause_replacement(fact: Expr) -> bool:
    """Returns whether `fact` is an equation without `//` and `%`, which may replace a symbol."""
    return fact.op == EQ and not any(
        atom.op in (DIV, MOD) for part in terms_of(fact.args[0]) for atom in factors_of(part)
    )


def _expand_axioms() -> None:
    """Stores the implications that torch looks up, for ShapeEnvs that outlive the plug-in."""
    for adapter in list(live_adapters):
        env = adapter.env
        while adapter.unexpanded_axioms:
            if (axiom := adapter.unexpanded_axioms.pop()) in env.axioms and axiom.is_Relational:
                env.axioms.update(env.get_implications(axiom))


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that process a new fact to `patches`."""
    patches.require(ShapeEnv, "_update_var_to_range _find")
    original_implications = patches.original(ShapeEnv, "get_implications")
    original_guard_rel = patches.original(ShapeEnv, "_maybe_guard_rel")
    original_refine = patches.original(ShapeEnv, "_refine_ranges")
    original_set = patches.original(ShapeEnv, "_set_replacement")
    patches.on_uninstall(_expand_axioms)

    @patches.replace(ShapeEnv)
    def get_implications(self: Any, e: Any) -> Any:
        """Returns the predicate `e` as its only implication, as the engine derives the others."""
        cached = _read_fact(self, e)
        if cached is None:
            return original_implications(self, e)
        if e not in self.axioms:
            cached.adapter.unexpanded_axioms.append(e)
        return ((e, sympy.true),)

    @patches.replace(ShapeEnv)
    def _maybe_guard_rel(self: Any, expr: Any) -> None:
        """Narrows ranges from `expr`, and calls torch's original if it may replace a symbol."""
        cached = _read_fact(self, expr)
        if cached is None or isinstance(expr, sympy.And) or _can_cause_replacement(cached.node):
            original_guard_rel(self, expr)
        else:
            _refine_symbol_ranges(cached.adapter, cached.current.node)

    @patches.replace(ShapeEnv)
    def _refine_ranges(self: Any, expr: Any) -> None:
        """Narrows ranges from `expr` without sympy's solver, and no input's range in lowering."""
        cached = _read_fact(self, expr)
        if cached is None:
            adapter = get_adapter(self)
            is_lowering = adapter is not None and adapter.is_lowering
            symbols = [symbol for symbol in expr.free_symbols if symbol.is_integer]
            if symbols and not (is_lowering and any(s in self.backed_var_to_val for s in symbols)):
                original_refine(self, expr)
        else:
            _refine_symbol_ranges(cached.adapter, cached.current.node)

    @patches.replace(ShapeEnv)
    def _set_replacement(self: Any, a: Any, tgt: Any, msg: str) -> None:
        """Replaces `a` by `tgt`, and shortens all chains to one step, as Inductor requires.

        `msg` is as in torch's original.
        """
        original_set(self, a, tgt, msg)
        adapter = get_adapter(self)
        if adapter is not None and a in self.replacements and msg != "find":
            for symbol in tgt.free_symbols:
                adapter.replaced_by.setdefault(symbol, []).append(a)
            chained = [a]
            for symbol in chained:
                self._find(symbol)
                chained += [s for s in adapter.replaced_by.get(symbol, ()) if s not in chained]
