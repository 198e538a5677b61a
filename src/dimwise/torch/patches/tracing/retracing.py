"""Handles a retrace of a graph over a ShapeEnv that has all the facts of the first trace.

An assert is active only once the new trace reaches it. An assert that runs before the graph uses
its value may still resolve a slice for which the first trace had to create a symbol.
"""

from typing import Any

import torch
from torch._inductor.graph import GraphLowering
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree

from dimwise.expr.node import SYMBOL
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.facts import get_binding_index


def _is_resolved(adapter: ShapeEnvAdapter, old: Any, value: Any) -> bool:
    """Returns whether `value`, which had its own symbol `old`, now consists of earlier symbols.

    `adapter` belongs to the ShapeEnv of both.
    """
    cached = adapter.read_sympy(value.node._expr) if isinstance(value, torch.SymInt) else None
    if cached is None or value.node._expr.is_Piecewise:  # torch unpacks a boolean itself
        return False
    if cached.node.op != SYMBOL or value.node._expr in adapter.env.unbacked_renamings:
        return True
    return get_binding_index(cached.node) < get_binding_index(adapter.reader.read(old))


class _NodeWithBindings:
    """The attributes of an FX node that `rebind_unbacked` reads, with a subset of its bindings."""

    def __init__(self, node: Any, bindings: dict[Any, Any]) -> None:
        """Copies the operator of `node`, with `bindings` as its unbacked bindings."""
        self.op, self.target = node.op, node.target
        self.meta = {"unbacked_bindings": bindings}


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that track the binding of unbacked symbols to `patches`."""
    original_rebind = patches.original(symbolic_shapes, "rebind_unbacked")
    original_emit = patches.original(GraphLowering, "create_deferred_runtime_asserts")
    resolve = patches.original(symbolic_shapes, "resolve_unbacked_bindings")

    @patches.replace(symbolic_shapes)
    def rebind_unbacked(shape_env: Any, n: Any, result: Any) -> None:
        """Rebinds the symbols of node `n` that `result` does not resolve, and records each.

        `shape_env` is as in torch's original.
        """
        bindings = n.op != "placeholder" and n.meta.get("unbacked_bindings")
        adapter = get_adapter(shape_env) if bindings else None
        if adapter is None:
            original_rebind(shape_env, n, result)
            return
        kept = {
            old: path
            for old, path in resolve(shape_env, bindings).items()
            if not _is_resolved(adapter, old, pytree.key_get(result, path))
        }
        original_rebind(shape_env, _NodeWithBindings(n, kept), result)
        for old in kept:
            adapter.bind_symbol(old)

    @patches.replace(GraphLowering)
    def create_deferred_runtime_asserts(self: Any, n: Any, new_unbacked_defs: Any) -> None:
        """Records the bindings `new_unbacked_defs`, and then emits the asserts for node `n`."""
        adapter = get_adapter(self.sizevars.shape_env) if new_unbacked_defs else None
        for symbol in new_unbacked_defs:
            if adapter is not None:
                adapter.bind_symbol(symbol)
        original_emit(self, n, new_unbacked_defs)
