"""Tells the adapter the purpose of torch's queries, and when torch stores a runtime assert."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.expr.node import CONST
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.fact_store import QueryPurpose


def _call_with_purpose(
    adapter: ShapeEnvAdapter, purpose: QueryPurpose, method: Any, *args: Any, **kwargs: Any
) -> Any:
    """Returns `method(*args, **kwargs)` on the ShapeEnv of `adapter`, with `purpose` set."""
    previous, adapter.purpose = adapter.purpose, purpose
    try:
        return method(adapter.env, *args, **kwargs)
    finally:
        adapter.purpose = previous


def _restate_stale_asserts(adapter: ShapeEnvAdapter) -> None:
    """Adds the stale asserts of `adapter` again, over the symbols that the graph now uses.

    Proofs may depend on them, so they must be emitted.
    """
    while adapter.stale_asserts:
        cached = adapter.intern_node(adapter.stale_asserts.pop()).current
        if cached.node.op != CONST and not adapter.is_hinted(cached):
            adapter.env.guard_or_defer_runtime_assert(
                cached.to_sympy(), "restated after a replacement"
            )


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that set the query purpose to `patches`."""
    patches.require(ShapeEnv, "evaluate_expr _inner_evaluate_expr")
    original_evaluate = patches.original(ShapeEnv, "_evaluate_expr")
    original_assert = patches.original(ShapeEnv, "guard_or_defer_runtime_assert")
    original_specialize = patches.original(ShapeEnv, "patch_source_specialization")

    @patches.replace(ShapeEnv)
    def _evaluate_expr(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's result for `args` and `kwargs`, with the purpose `BRANCH`."""
        adapter = get_adapter(self)
        if adapter is None:
            return original_evaluate(self, *args, **kwargs)
        return _call_with_purpose(adapter, QueryPurpose.BRANCH, original_evaluate, *args, **kwargs)

    @patches.replace(ShapeEnv)
    def guard_or_defer_runtime_assert(self: Any, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's result for `orig_expr` with the purpose `CHECK`; reads new asserts.

        `args` and `kwargs` are as in torch's original.
        """
        adapter = get_adapter(self)
        if adapter is None:
            return original_assert(self, orig_expr, *args, **kwargs)
        holds = _call_with_purpose(
            adapter, QueryPurpose.CHECK, original_assert, orig_expr, *args, **kwargs
        )
        adapter.read_asserts([None, *getattr(orig_expr, "free_symbols", ())])
        _restate_stale_asserts(adapter)
        return holds

    @patches.replace(ShapeEnv)
    @contextmanager
    def patch_source_specialization(self: Any, source: Any, check_fn: Any) -> Iterator[None]:
        """Also makes the adapter assume `check_fn` of the size at `source`, within the block."""
        adapter = get_adapter(self)
        size = self.create_symintnode(self.source_to_var[source.name], hint=None)
        condition = check_fn(size)
        with original_specialize(self, source, check_fn):
            if adapter is None or not isinstance(condition, torch.SymBool):
                yield
            else:
                with adapter.assume_axioms([condition.node._expr]):
                    yield
