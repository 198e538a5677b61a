"""Prevents torch from eliminating an assert on data by using the equation that it asserts.

After `torch._check(u == s)` torch replaces `u` by `s`. Its pass that merges equal scalars then
turns the assert into `s == s`, and strict export drops the `item()` before it emits the assert.
Remove this patch when torch keeps such an assert in both cases.
"""

from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._inductor.fx_passes import dedupe_symint_uses
from torch.types import py_sym_types

from dimwise.torch.install.patch_set import PatchSet

aten: Any = torch.ops.aten


def _is_scalar(node: Any) -> bool:
    """Returns whether the value of the FX `node` is a symbolic scalar."""
    return isinstance(node.meta.get("val"), py_sym_types)


def _find_asserted_scalars(graph: Any) -> set[Any]:
    """Returns the scalar nodes of `graph` that an assert reads and that depend on a tensor."""
    worklist = [*graph.find_nodes(op="call_function", target=aten._assert_scalar.default)]
    if not worklist:
        return set()
    from_inputs: set[Any] = set()
    for node in filter(_is_scalar, graph.nodes):
        if from_inputs.issuperset(node.all_input_nodes):
            from_inputs.add(node)
    found = set()
    while worklist:
        for operand in filter(_is_scalar, worklist.pop().all_input_nodes):
            if operand not in from_inputs and operand not in found:
                found.add(operand)
                worklist.append(operand)
    return found


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that preserve asserts on data to `patches`."""
    original = patches.original(dedupe_symint_uses, "dedupe_symints")
    original_prune = patches.original(OutputGraph, "remove_unused_graphargs")

    @patches.replace(OutputGraph)
    def remove_unused_graphargs(self: Any) -> None:
        """Keeps each node that binds an asserted symbol, by making it its own user temporarily."""
        asserted = self.shape_env.deferred_runtime_asserts
        kept = [
            node
            for node in self.graph.nodes
            if any(map(asserted.get, node.meta.get("unbacked_bindings") or ()))
        ]
        for node in kept:
            node.users[node] = None
        original_prune(self)
        for node in kept:
            del node.users[node]

    @patches.replace(dedupe_symint_uses)
    def dedupe_symints(graph: Any) -> None:
        """Merges the equal scalars of `graph`, except the data-dependent operands of asserts."""
        removed_values = {node: node.meta.pop("val") for node in _find_asserted_scalars(graph)}
        original(graph)
        for node, value in removed_values.items():
            node.meta["val"] = value
