"""Keeps a branch or loop that has asserts, even if only zero-element kernels use its result.

Remove this patch when Inductor counts an assert in a subgraph as a side effect.
"""

from typing import Any

from torch._inductor import ir, scheduler

from dimwise.torch.install.patch_set import PatchSet


def _has_assert(operation: Any) -> bool:
    """Returns whether `operation` is a runtime assert, or has one in a subgraph."""
    graphs = (subgraph.graph for subgraph in operation.get_subgraphs())
    inner = (node for graph in graphs if graph is not None for node in graph.operations)
    return isinstance(operation, ir.AssertScalar) or any(map(_has_assert, inner))


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of the scheduler's side effect test to `patches`."""
    original = patches.original(scheduler.ExternKernelSchedulerNode, "has_side_effects")

    @patches.replace(scheduler.ExternKernelSchedulerNode)
    def has_side_effects(self: Any) -> Any:
        """Also returns True for a node whose subgraphs contain a runtime assert."""
        return original(self) or _has_assert(self.node)
