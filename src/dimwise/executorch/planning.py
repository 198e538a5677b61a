"""Assigns an arena and an offset to each of ExecuTorch's tensors."""

import contextlib
from collections.abc import Hashable, Iterable

from executorch.exir.error import InternalError
from executorch.exir.memory_planning import greedy
from executorch.exir.tensor import TensorSpec
from torch.export import ExportGraphSignature
from torch.fx import GraphModule

from dimwise.executorch.loops import IS_BOUND_INPUT
from dimwise.executorch.storages import DEFAULT_ARENA, Storage, find_storages
from dimwise.memory import DEFAULT_BUDGET, Buffer, InvalidPlanError, plan, verify


class MemoryPlanner:
    """A `memory_planning_algo` for `MemoryPlanningPass`. Each arena gets `budget` search steps."""

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget

    def __call__(
        self,
        alignment: int,
        specs: Iterable[TensorSpec],
        graph_module: GraphModule,
        graph_signature: ExportGraphSignature | None = None,
        extra_padding: int = 0,
    ) -> list[int]:
        """Sets the arena and offset of each of `specs`, and returns the size of each arena.

        Offsets are multiples of `alignment`, and each used arena grows by `extra_padding` bytes.
        """
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        bound_specs = {id(n.meta["spec"]) for n in placeholders if n.meta.get(IS_BOUND_INPUT)}
        specs = [spec for spec in specs if id(spec) not in bound_specs]
        for spec in specs:
            spec.realign(alignment)
        arenas: dict[int, list[Storage]] = {}
        for storage in find_storages(specs, graph_module):
            arenas.setdefault(storage.arena, []).append(storage)

        sizes = [0] * (max(arenas, default=DEFAULT_ARENA) + 1)
        for arena, storages in arenas.items():
            buffers = [Buffer(s, s.first, s.last + 1, s.size, alignment) for s in storages]
            best = plan(buffers, budget=self.budget)
            size, offsets = best.size, best.offsets
            if not best.optimal:
                # ExecuTorch's greedy plan is occasionally smaller. Use it only if it is valid.
                with contextlib.suppress(InternalError, InvalidPlanError):
                    greedy_offsets = _compute_greedy_offsets(storages, alignment, graph_module)
                    if (greedy_size := verify(buffers, greedy_offsets)) < size:
                        size, offsets = greedy_size, greedy_offsets
            for storage in storages:
                storage.move_to(offsets[storage])
            sizes[arena] = size + extra_padding
        return sizes


def _compute_greedy_offsets(
    storages: list[Storage], alignment: int, module: GraphModule
) -> dict[Hashable, int]:
    """Returns the offsets of `storages` in `module` by ExecuTorch's `greedy`, at `alignment`."""
    specs = [spec for storage in storages for spec in storage.tensors]
    allocations = greedy(alignment, specs, module, None).spec_dict
    return {s: allocations[s.tensors[0]].mem_offset if s.tensors else 0 for s in storages}
