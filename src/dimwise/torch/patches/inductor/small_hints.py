"""Prevents Inductor from seeing a hint of 0 or 1 for a symbolic size.

Inductor sorts loop variables by their hints, treats a hint of 1 as a fact, and tunes kernels for
the hint. Such a size may be derived, as `n - 1` is in a call with `n == 2`. Where Dynamo can
recompile, the size is guarded, as in torch. Elsewhere Inductor tunes for larger valid sizes.
Remove this patch when Inductor's generated code is correct for any hints.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._inductor.codegen import simd
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental import _config
from torch.utils._pytree import tree_leaves

from dimwise.expr.logic import all_of, at_least, equals
from dimwise.expr.node import Expr
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.sym_nodes import get_cached_expr

_tuning_hints: WeakKeyDictionary[ShapeEnvAdapter, dict[Expr, int]] = WeakKeyDictionary()


def get_tuning_hint(adapter: ShapeEnvAdapter, symbol: Expr) -> int | None:
    """Returns the value of `symbol` for which Inductor tunes; None if it depends on data."""
    hints = _tuning_hints.get(adapter)
    return hints[symbol] if hints and symbol in hints else adapter.get_hint(symbol)


def _find_small_sizes(module: Any) -> Iterator[Any]:
    """Yields each symbolic tensor size in `module` and its subgraphs whose hint is 0 or 1."""
    for submodule in module.modules():
        for node in submodule.graph.nodes if isinstance(submodule, torch.fx.GraphModule) else ():
            value = node.meta.get("val")
            for tensor in [value] if isinstance(value, torch.Tensor) else tree_leaves(value):
                for size in tensor.shape if isinstance(tensor, torch.Tensor) else ():
                    if isinstance(size, torch.SymInt) and get_cached_expr(size.node) is not None:
                        if size.node.hint in (0, 1):
                            yield size


def _find_marked_symbols(env: Any) -> set[Any]:
    """Returns the sympy symbols of `env` that `mark_dynamic` forbids specializing."""
    return {
        symbol
        for size, constraint in tables.find_constrained_sizes(env)
        if not constraint.warn_only
        for symbol in size.node.expr.free_symbols
    }


def _raise_hints(adapter: ShapeEnvAdapter, sizes: list[Expr]) -> dict[Expr, int]:
    """Returns symbol values that satisfy the guards of `adapter` and make `sizes` at least 2.

    A size that cannot reach 2 together with the earlier ones, such as `n % 2`, is unconstrained.
    For example, with `n` traced at 2, the size `n - 1` gives `n` a value of 3 or more.
    """
    symbols = dict.fromkeys(symbol for size in sizes for symbol in symbols_of(size))
    prover = adapter.fact_store.guarded.get_context(*sizes).prover
    guards = [
        adapter.apply_replacements(guard) for guard in adapter.fact_store.get_enforced_guards()
    ]
    others = {
        s: adapter.get_hint(s) for guard in guards for s in symbols_of(guard) if s not in symbols
    }
    goals = [at_least(size, 2) for size in sizes]
    goals += [equals(symbol, hint) for symbol, hint in others.items() if hint is not None]
    # A symbol keeps its hint where it can, because the example shows which sizes matter.
    hints = {symbol: adapter.get_hint(symbol) or 0 for symbol in symbols}
    goals += [equals(symbol, max(hint, 2)) for symbol, hint in hints.items()]
    goals += [at_least(symbol, hint) for symbol, hint in hints.items()]
    accepted: list[Expr] = []
    point = None
    for goal in goals:
        if (found := prover.find_point(all_of([*accepted, goal]))) is not None:
            accepted, point = [*accepted, goal], found
    integers = [*symbols, *(symbol for symbol, hint in others.items() if hint is not None)]
    return {} if point is None else {symbol: point.integer(symbol) for symbol in integers}


def _remove_small_hints(adapter: ShapeEnvAdapter, module: Any) -> None:
    """Guards on each size of `module` with a hint below 2, or else sets the tuning hints."""
    can_recompile = not (adapter.exported or adapter.is_lowering or _config.backed_size_oblivious)
    sizes = {size.node.term.current: size for size in _find_small_sizes(module)}
    marked = _find_marked_symbols(adapter.env) if sizes else set()
    unguarded = []
    for cached, size in sizes.items():
        if can_recompile and marked.isdisjoint(size.node.expr.free_symbols):
            bool(size == size.node.hint)
        elif cached.value is None:
            unguarded.append(cached.node)
    hints = (
        _raise_hints(adapter, [*map(adapter.apply_replacements, unguarded)]) if unguarded else {}
    )
    if hints != _tuning_hints.get(adapter, {}):
        _tuning_hints[adapter] = hints
        adapter.caches.expire_tables(CacheLifetime.REPLACEMENT)


def register_patches(patches: PatchSet) -> None:
    """Adds the patches that remove small hints and order loop variables to `patches`."""
    original_run = patches.original(GraphLowering, "run")
    original_sort = patches.original(simd.IterationRangesRoot, "vars_and_sizes")

    @patches.replace(GraphLowering)
    def run(self: Any, *args: Any) -> Any:
        """Removes the hints below 2 before lowering a top-level graph."""
        if not hasattr(self, "parent") and (adapter := get_adapter(self.sizevars.shape_env)):
            _remove_small_hints(adapter, self.module)
        return original_run(self, *args)

    @patches.replace(simd.IterationRangesRoot)
    def vars_and_sizes(self: Any, index: Any) -> Any:
        """Orders the variables of `index` by divisibility if a length still has a hint below 2."""
        sizevars: Any = V.graph.sizevars
        found = (V.kernel.range_tree_nodes.get(symbol) for symbol in index.free_symbols)
        entries = [entry for entry in found if entry and entry.root is self]
        lengths = [n.length for n in self.nodes.values() if sympy.sympify(n.length).free_symbols]
        if len(entries) < 2 or all(sizevars.optimization_hint(length) > 1 for length in lengths):
            return original_sort(self, index)
        ranks = {
            entry.divisor: sum(
                sizevars.statically_known_multiple_of(entry.divisor, other.divisor)
                for other in entries
            )
            for entry in entries
        }
        # The original reads hints only for its sort key: of a divisor, and whether a length is 1.
        # A length that is proved to be 1 must sort first, because it leaves two divisors equal.
        sizes = {size for entry in entries for size in (entry.divisor, entry.length)}
        units = {size for size in sizes if sizevars.statically_known_equals(size, 1)}
        sizevars.optimization_hint = lambda size: 1 if size in units else 1 + ranks.get(size, 1)
        try:
            return original_sort(self, index)
        finally:
            del sizevars.optimization_hint
