"""Avoids quadratic scheduling time for a graph with hundreds of data-dependent sizes.

A kernel depends on each `item()` whose value it uses, and the scheduler iterates over those
dependencies for every pair of kernels. If the `item()` calls form a dependency chain, a dependency
on the last one implies the others.
"""

from itertools import pairwise
from typing import Any

from torch._inductor import ir
from torch._inductor.dependencies import StarDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

from dimwise.torch.install.patch_set import PatchSet

_MAX_DIRECT_DEPENDENCIES = 8


def _chain_scalars(nodes: list[Any]) -> None:
    """Chains the `item()` calls in `nodes`, so that a user of many depends only on the last.

    Each added dependency is on an earlier node, so there is no cycle.
    """
    scalars: list[Any] = []
    indices: dict[Any, int] = {}
    chained: set[int] = set()
    for node in nodes:
        if len(scalars) > _MAX_DIRECT_DEPENDENCIES:
            symbols = node.node.get_free_symbol_uses(unbacked_only=True)
            used = sorted(indices[symbol] for symbol in symbols if symbol in indices)
            if len(used) > _MAX_DIRECT_DEPENDENCIES:
                node.implied_dependencies = {scalars[index].node.name for index in used[:-1]}
                node.add_fake_dep(StarDep(scalars[used[-1]].node.name))
                chained.update(used)
        if type(node.node) is ir.DynamicScalar:
            indices.setdefault(node.node.sym, len(scalars))
            scalars.append(node)
    for earlier, later in pairwise(sorted(chained)):
        scalars[later].add_fake_dep(StarDep(scalars[earlier].node.name))


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the scheduler's dependency methods to `patches`."""
    original_compute = patches.original(Scheduler, "compute_dependencies")
    original_add = patches.original(BaseSchedulerNode, "add_fake_dep")
    patches.require(ir, "DynamicScalar")
    patches.set(BaseSchedulerNode, "implied_dependencies", ())

    @patches.replace(Scheduler)
    def compute_dependencies(self: Any) -> None:
        """Chains the `item()` calls before computing the dependencies."""
        _chain_scalars(self.nodes)
        original_compute(self)

    @patches.replace(BaseSchedulerNode)
    def add_fake_dep(self: Any, dep: Any) -> None:
        """Adds `dep` unless the chain of `item()` calls implies it."""
        if dep.name not in self.implied_dependencies:
            original_add(self, dep)
