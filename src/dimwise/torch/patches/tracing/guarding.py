"""Decides branches on symbolic values without sympy. torch adds the guards for the others."""

import logging
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

from dimwise.expr.node import BOOL, EQ
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.caches import Cache, CacheLifetime
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.queries import (
    decide_predicate,
    decide_with_min_size_two,
    eliminate_unbacked_symbols,
    find_deciding_limits,
    is_decided_by_ranges,
    requires_min_size_two,
)
from dimwise.torch.shape_env.sym_nodes import SymNode, get_cached_expr
from dimwise.torch.source_locations import is_called_by_model

SymBool: Any = torch.SymBool
_IS_DATA_DEPENDENT: Cache[CachedExpr, bool] = Cache(
    "predicates that depend on data", CacheLifetime.NEW_FACT
)


def _decide_node(node: Any, purpose: QueryPurpose = QueryPurpose.PROOF) -> bool | None:
    """Returns the truth value of the SymNode `node` for `purpose`, or None if it is unknown.

    An unknown predicate is passed to torch, where a rule may take the branch without a guard.
    """
    cached = get_cached_expr(node)
    if cached is None or cached.node.sort != BOOL:
        return None
    if (answer := decide_predicate(cached, purpose)) is None:
        answer = cached.adapter.decide_in_scope(cached)
    return cached.current.choice if answer is None else answer


def _is_data_dependent(node: Any) -> bool:
    """Returns whether torch cannot guard on the undecided `node`, and has nothing to log."""
    cached = get_cached_expr(node)
    if cached is None or node._hint is not None:
        return False
    cache: dict[CachedExpr, bool] = cached.adapter.caches.get_table(_IS_DATA_DEPENDENT)
    if cached not in cache:
        remainder = eliminate_unbacked_symbols(cached.current, QueryPurpose.PROOF)
        cache[cached] = not cached.adapter.is_hinted(remainder) and not remainder.has_floats()
    return cache[cached] and not symbolic_shapes.log.isEnabledFor(logging.INFO)


def _guard_on_minimums(cached: CachedExpr) -> bool | None:
    """Returns the value of `cached` if `size >= 2`, or None; guards on each required minimum."""
    adapter = cached.adapter
    answer, minimums = decide_with_min_size_two(cached)
    for minimum in minimums:
        adapter.env.evaluate_expr(adapter.write_sympy(minimum))
        if adapter.exported:  # torch assumes the minimum in export, and adds no guard
            adapter.defer_guard(minimum)
    return answer


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of torch's functions that evaluate a SymBool to `patches`."""
    original_guard_bool = patches.original(SymNode, "guard_bool")
    original_expect_true = patches.original(SymNode, "expect_true")
    is_suppressed = patches.original(symbolic_shapes.ShapeEnv, "_suppress_guards_tls")
    original_guard_or = patches.original(symbolic_shapes, "_guard_or")
    original_static = patches.original(symbolic_shapes, "_static_eval_sym_bool")

    @patches.replace(SymNode)
    def guard_bool(self: Any, file: str, line: int) -> Any:
        """Returns the decided truth value, and calls torch's original if there is none.

        `file` and `line` are as in torch's original.
        """
        cached = self.term
        if cached is not None and cached.answer is not None:
            return cached.answer
        answer = _decide_node(self)
        if answer is not None:
            return answer
        if self._hint is None and self.term is not None and self.pytype is bool:
            if (answer := _guard_on_minimums(self.term.current)) is not None:
                return answer
            # torch assumes that int(u / 2) is u // 2. A runtime assert enforces that.
            for limit in map(
                self.term.adapter.write_sympy, find_deciding_limits(self.term.current)
            ):
                self.shape_env.guard_or_defer_runtime_assert(limit, "floats round larger integers")
        return original_guard_bool(self, file, line)

    @patches.replace(SymNode)
    def bool_(self: Any) -> Any:
        """Returns the proved truth value, or else the result of `guard_bool`."""
        cached = self.term
        return guard_bool(self, "", 0) if cached is None or cached.answer is None else cached.answer

    @patches.replace(SymNode)
    def expect_true(self: Any, file: str, line: int) -> Any:
        """Returns True for a check that is known to hold, and otherwise torch's result.

        It defers a guard if the proof requires `size >= 2`. `file` and `line` are as in torch's
        original.
        """
        purpose = QueryPurpose.CHECK if self._hint is None else QueryPurpose.PROOF
        if not _decide_node(self, purpose):
            return original_expect_true(self, file, line)
        cached = self.term.current
        if cached.adapter.exported and requires_min_size_two(cached) and not is_suppressed():
            # Eager raises where it fails, so the program must. torch's own equations are the
            # exception: sizes that differ may still broadcast.
            if not (cached.node.op == EQ or is_decided_by_ranges(cached)) or is_called_by_model():
                cached.adapter.defer_guard(cached.node)
        return True

    def guard_or_default(node: Any, *, default: bool) -> Any:
        """Returns the truth value of `node`, or `default` if it depends on data."""
        answer = _decide_node(node)
        if answer is not None:
            return answer
        return default if _is_data_dependent(node) else original_guard_or(SymBool(node), default)

    @patches.replace(SymNode)
    def guard_or_false(self: Any, file: str, line: int) -> Any:
        """Returns the truth value, or False if it depends on data.

        `file` and `line` are as in torch's original.
        """
        cached = self.term
        if cached is not None and cached.answer is not None:
            return cached.answer
        return guard_or_default(self, default=False)

    @patches.replace(SymNode)
    def guard_or_true(self: Any, file: str, line: int) -> Any:
        """Returns the truth value, or True if it depends on data.

        `file` and `line` are as in torch's original.
        """
        cached = self.term
        if cached is not None and cached.answer is not None:
            return cached.answer
        return guard_or_default(self, default=True)

    @patches.replace(symbolic_shapes)
    def _guard_or(a: Any, default: bool) -> Any:
        """Returns the truth value of `a`, or `default` if it depends on data."""
        if a is True or a is False:
            return a
        if type(a) is not SymBool or not isinstance(node := a.node, SymNode):
            return original_guard_or(a, default)
        cached = node.term
        if cached is not None and cached.answer is not None:
            return cached.answer
        return guard_or_default(node, default=default)

    @patches.replace(symbolic_shapes)
    def _static_eval_sym_bool(x: Any) -> Any:
        """Returns the truth value of the SymBool `x` without a guard, or None if it is unknown."""
        cached = get_cached_expr(x.node) if type(x) is SymBool else None
        if cached is None:
            return original_static(x)
        if (answer := decide_predicate(cached, QueryPurpose.PROOF)) is None:
            answer = cached.adapter.decide_in_scope(cached)
        return original_static(x) if answer is None and cached.has_floats() else answer

    @patches.replace(SymNode)
    def statically_known_true(self: Any, file: str, line: int) -> Any:
        """Returns whether the predicate is proved true, without a guard.

        `file` and `line` are as in torch's original.
        """
        cached = self.term
        if cached is not None and cached.answer is not None:
            return cached.answer
        return symbolic_shapes.statically_known_true(SymBool(self))
