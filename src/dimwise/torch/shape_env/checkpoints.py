"""Returns a ShapeEnv to an earlier state, and changes the hints of its symbols."""

from collections.abc import Mapping
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.torch.shape_env.adapter import get_adapter

_HINT_READERS = ("size_hint", "guarding_hint_or_throw", "_maybe_evaluate_static")


def count_asserts(env: Any) -> int:
    """Returns the number of runtime asserts of `env`."""
    return int(env.num_deferred_runtime_asserts)


def count_cached_results(env: Any) -> int:
    """Returns the number of entries in the fake tensor cache of `env`."""
    return len(env.fake_tensor_cache)


def set_hints(env: Any, hints: Mapping[Any, int]) -> None:
    """Gives the sympy symbols in `hints` those values in `env`. Existing SymNodes keep theirs."""
    env.backed_var_to_val.update({symbol: sympy.Integer(hint) for symbol, hint in hints.items()})
    for name in _HINT_READERS:
        getattr(ShapeEnv, name).cache_clear()


class ShapeEnvCheckpoint:
    """The facts of a ShapeEnv at one time. Symbols that are created later stay declared."""

    def __init__(self, env: Any) -> None:
        """Saves the facts of `env`."""
        self._env, self._assert_count = env, count_asserts(env)
        self._asserts = {key: len(batch) for key, batch in env.deferred_runtime_asserts.items()}
        self._ranges, self._divisible = dict(env.var_to_range), set(env.divisible)
        self._replacements, self._axioms = dict(env.replacements), dict(env.axioms)
        self._cache_size = len(env.fake_tensor_cache)

    def restore_facts(self, valid_count: int | None = None) -> None:
        """Discards the asserts, ranges and cached fake tensor results since the checkpoint.

        The first `valid_count` cached results stay, if the caller knows that they are still right.
        """
        env = self._env
        env.pending_fresh_unbacked_symbols.clear()
        while len(env.fake_tensor_cache) > max(self._cache_size, valid_count or 0):
            env.fake_tensor_cache.popitem()
        ShapeEnv.guard_or_defer_runtime_assert.cache_clear()
        if (
            count_asserts(env) == self._assert_count
            and len(env.replacements) == len(self._replacements)
            and all(env.var_to_range[symbol] is bounds for symbol, bounds in self._ranges.items())
        ):
            return
        asserts = env.deferred_runtime_asserts
        env.deferred_runtime_asserts = {key: asserts[key][:n] for key, n in self._asserts.items()}
        env.num_deferred_runtime_asserts, env.divisible = self._assert_count, set(self._divisible)
        # The methods of dict bypass the adapter, which rebuilds its state once at the end.
        dict.update(env.var_to_range, self._ranges)
        for table, saved in (env.replacements, self._replacements), (env.axioms, self._axioms):
            dict.clear(table)
            dict.update(table, saved)
        env._version_counter += 1
        env._replacements_version_counter += 1
        env._var_to_range_version_counter += 1
        if (adapter := get_adapter(env)) is not None:
            adapter.unexpanded_axioms = [a for a in adapter.unexpanded_axioms if a in self._axioms]
            adapter.replaced_by.clear()
            adapter.retract_facts()
        self._cache_size = 0
