"""Adds dimwise's source and the facts that it uses to the keys of torch's disk caches."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from torch._inductor.codecache import FxGraphCache, FxGraphHashDetails
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import dimwise
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter


class _IncompleteGuards(list[Any]):
    """A list of guards that omits a guard on which the graph may depend."""


@cache
def _hash_sources() -> str:
    """Returns a hash of dimwise's source, as torch's own cache key has one of torch's."""
    sources = sorted(Path(dimwise.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _select_checkable_guards(adapter: ShapeEnvAdapter, symints: Any) -> list[Any]:
    """Returns the guards of `adapter` that can be checked from the graph arguments `symints`.

    The engine combines facts, so a guard that relates an argument to another symbol matters too. If
    such a guard does not follow from the ranges, the result is an `_IncompleteGuards`.
    """
    arguments = {symint.node.expr for symint in symints}
    kept, is_complete = [], True
    for guard in adapter.env.guards:
        cached = adapter.read_sympy(guard.expr)
        if cached is None:
            symbols = guard.expr.free_symbols
        else:
            symbols = {adapter.reader.symbols[symbol] for symbol in symbols_of(cached.current.node)}
        if symbols <= arguments:
            kept.append(guard)
        elif cached is not None and not symbols.isdisjoint(arguments):
            is_complete = is_complete and adapter.torch_ranges.get_context(cached.node).proves(
                cached.current.node
            )
    return kept if is_complete else _IncompleteGuards(kept)


def _format_data_facts(env: Any) -> list[str]:
    """Returns the asserts and data-dependent ranges of `env`, and related guards, as text.

    torch stores only guards with a cache entry. A backward graph contains none of the asserts that
    its forward graph ran, but may be lowered under them.
    """
    predicates = [ra.expr for batch in env.deferred_runtime_asserts.values() for ra in batch]
    asserted_symbols = {symbol for predicate in predicates for symbol in predicate.free_symbols}
    predicates += [
        guard.expr
        for guard in env.guards
        if not asserted_symbols.isdisjoint(guard.expr.free_symbols)
    ]
    ranges = [
        f"{symbol} in {values}"
        for symbol, values in env.var_to_range.items()
        if symbol in asserted_symbols or symbol not in env.backed_var_to_val
    ]
    return sorted({*map(str, predicates), *ranges})


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that compute cache keys and cache guards to `patches`."""
    original_details = patches.original(FxGraphHashDetails, "__init__")
    original_pruned = patches.original(ShapeEnv, "get_pruned_guards")
    original_expression = patches.original(ShapeEnv, "produce_guards_expression")

    @patches.replace(FxGraphHashDetails, "__init__")
    def initialize_details(self: Any, *args: Any, **kwargs: Any) -> None:
        """Extends the key, so that graphs compiled with and without the plug-in never match.

        `args` and `kwargs` are as in torch's original.
        """
        original_details(self, *args, **kwargs)
        env = FxGraphCache._get_shape_env()
        facts = [] if env is None else _format_data_facts(env)
        self.dimwise = _hash_sources(), sorted(statistics.skipped), facts

    @patches.replace(ShapeEnv)
    def get_pruned_guards(self: Any, symints: Any) -> Any:
        """Returns the guards that are checkable from `symints`, after replacements."""
        adapter = get_adapter(self)
        if adapter is None:
            return original_pruned(self, symints)
        return _select_checkable_guards(adapter, symints)

    @patches.replace(ShapeEnv)
    def produce_guards_expression(self: Any, placeholders: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the guard code for `placeholders`, which is "False" for incomplete guards.

        `args` and `kwargs` are as in torch's original.
        """
        if isinstance(kwargs.get("guards"), _IncompleteGuards):
            return "False"  # the entry is never reused
        return original_expression(self, placeholders, *args, **kwargs)
