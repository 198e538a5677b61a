"""Groups ExecuTorch's tensors that must share a storage, and computes each storage's lifetime."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from executorch.exir import memory
from executorch.exir.memory_planning import get_node_tensor_specs
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from dimwise.errors import InputError
from dimwise.torch.operator_schemas import get_mutated_arguments

DEFAULT_ARENA = 1


@dataclass(eq=False)
class Storage:
    """Bytes of one arena, in use from node `first` to node `last`, both included.

    They hold either a tensor and its in-place results, each at the start, or the tensors of a
    control-flow node's bodies, which were planned before and move as a whole.
    """

    arena: int
    size: int
    first: int
    last: int
    tensors: list[TensorSpec] = field(default_factory=list)
    body_tensors: list[TensorSpec] = field(default_factory=list)

    def move_to(self, offset: int) -> None:
        """Assigns `offset` to the tensors, and shifts the body tensors by `offset`."""
        for spec in self.tensors:
            # ExecuTorch's verifier wants tensors that ever share bytes to have one object id.
            spec.mem_id, spec.mem_obj_id, spec.mem_offset = self.arena, 0, offset
        for spec in self.body_tensors:
            spec.mem_offset += offset


def find_storages(specs: Iterable[TensorSpec], module: GraphModule) -> list[Storage]:
    """Returns the storages of `specs` and of the control-flow bodies in `module`."""
    storage_by_spec = _group_in_place(list(specs))
    storages = list(dict.fromkeys(storage_by_spec.values()))
    # ExecuTorch sets this only while it plans the device on which the bodies run.
    has_bodies = bool(getattr(module, "input_mem_buffer_sizes", None))

    # ExecuTorch's lifetimes miss the uses that go through an in-place operator, and a `cond`'s
    # results, which stay in the branch's storage. So track the storages that each node may alias.
    storages_by_node: dict[Node, list[Storage]] = {}
    for time, node in enumerate(module.graph.nodes):
        operands = [s for operand in node.all_input_nodes for s in storages_by_node[operand]]
        for storage in operands:
            storage.last = max(storage.last, time)
        base_specs = map(_get_base_spec, get_node_tensor_specs(node))
        storages_by_node[node] = [
            storage_by_spec[spec] for spec in base_specs if spec in storage_by_spec
        ]
        if has_bodies and (bodies := _find_planned_bodies(node)):
            regions = _create_body_storages(bodies, time)
            storages += regions
            if node.target is torch.ops.higher_order.cond:
                storages_by_node[node] = regions + (operands if _can_return_operand(node) else [])
        elif node.target is memory.view or _is_cond_result(node):
            storages_by_node[node] += storages_by_node[node.all_input_nodes[0]]
        else:
            storages_by_node[node] += [
                s for operand in _find_mutated_operands(node) for s in storages_by_node[operand]
            ]
    return storages


def _find_mutated_operands(node: Node) -> list[Node]:
    """Returns the operands that `node` mutates, which its result aliases."""
    if not hasattr(node.target, "_schema"):
        return []
    mutated = get_mutated_arguments(node.target, node.args, node.kwargs)
    return [leaf for leaf in pytree.tree_leaves(mutated) if isinstance(leaf, Node)]


def _get_base_spec(spec: TensorSpec) -> TensorSpec:
    """Returns the base tensor of `spec` if it is a view, and otherwise `spec`."""
    while hasattr(spec, "_base"):
        spec = spec._base
    return spec


def _group_in_place(specs: list[TensorSpec]) -> dict[TensorSpec, Storage]:
    """Returns the storage of each of `specs`; an in-place result shares that of its base."""
    storage_by_spec: dict[TensorSpec, Storage] = {}
    for spec in sorted(specs, key=lambda spec: spec.lifetime[0]):
        first, last = spec.lifetime
        # A result whose base lies outside the arenas gets bytes of its own.
        storage = storage_by_spec.get(_get_base_spec(spec.inplace_base))
        if storage is None:
            arena = DEFAULT_ARENA if spec.mem_id is None else spec.mem_id
            if arena < 1:
                raise InputError(f"mem_id {arena} is not an arena; 0 is reserved for constants")
            storage = Storage(arena, 0, first, last)
        storage.size = max(storage.size, spec.allocated_memory)
        storage.last = max(storage.last, last)
        storage.tensors.append(spec)
        storage_by_spec[spec] = storage
    return storage_by_spec


def _find_planned_bodies(node: Node) -> list[GraphModule]:
    """Returns the planned subgraphs of `node`, a `cond`, `map`, `scan` or loop."""
    attributes = [
        operator.attrgetter(str(operand.target))(node.graph.owning_module)
        for operand in node.all_input_nodes
        if operand.op == "get_attr"
    ]
    return [
        b for b in attributes if isinstance(b, GraphModule) and "non_const_buffer_sizes" in b.meta
    ]


def _create_body_storages(bodies: list[GraphModule], time: int) -> list[Storage]:
    """Returns one storage, live at `time`, per arena of `bodies`, which never run concurrently."""
    regions: dict[int, Storage] = {}
    for spec in dict.fromkeys(spec for body in bodies for spec in _iterate_planned_specs(body)):
        region = regions.setdefault(spec.mem_id, Storage(spec.mem_id, 0, time, time))
        region.size = max(region.size, spec.mem_offset + spec.allocated_memory)
        region.body_tensors.append(spec)
    return list(regions.values())


def _iterate_planned_specs(body: GraphModule) -> Iterator[TensorSpec]:
    """Yields the base spec of each tensor with an offset in `body` and its subgraphs."""
    for node in body.graph.nodes:
        for spec in pytree.tree_leaves(node.meta.get("spec")):
            if isinstance(spec, TensorSpec) and spec.mem_offset is not None:
                yield _get_base_spec(spec)
        for inner in _find_planned_bodies(node):
            yield from _iterate_planned_specs(inner)


def _is_cond_result(node: Node) -> bool:
    """Returns whether `node` selects a result of a `cond`."""
    return (
        node.target is operator.getitem
        and node.all_input_nodes[0].target is torch.ops.higher_order.cond
    )


def _can_return_operand(cond: Node) -> bool:
    """Returns whether a branch of `cond` can return an operand, as after an elided copy."""
    return any(
        result.op == "placeholder"
        or (_is_cond_result(result) and _can_return_operand(result.all_input_nodes[0]))
        for body in _find_planned_bodies(cond)
        for result in body.graph.output_node().all_input_nodes
    )
