"""Removes the nodes, results and carries that nothing reads."""

from typing import Any

from dimwise.torch.exporter.analysis.liveness import has_effects, list_uses
from dimwise.torch.exporter.ir.nodes import Binding, Block, Conditional, Loop, Node


def remove_dead_code(block: Block) -> None:
    """Removes what neither the results of `block` nor an effect depends on."""
    live: set[Any] = set()
    _mark_block(block, block.results, live)
    _sweep_block(block, live)


def _list_live_results(node: Node, live: set[Any]) -> list[int]:
    """Returns the indices of the results of `node` that are in `live`, or bind a symbol there."""
    bound = {binding.result_index for symbol, binding in node.bindings.items() if symbol in live}
    carried = {index for index, carry in enumerate(getattr(node, "carries", ())) if carry in live}
    return [
        i for i, value in enumerate(node.results) if value in live or i in bound or i in carried
    ]


def _mark_block(block: Block, results: list[Any], live: set[Any]) -> bool:
    """Adds to `live` what `results` and the effects of `block` need. Returns if any node."""
    live.update(list_uses(results))
    for node in reversed(block.nodes):
        indices, is_needed = _list_live_results(node, live), has_effects(node)
        if isinstance(node, Conditional):
            for arm in node.arms + ([node.merged] if node.merged else []):
                is_needed |= _mark_block(arm, [arm.results[index] for index in indices], live)
        elif isinstance(node, Loop):
            count = -1
            while count < len(indices):  # an iteration may read a carry that is dead afterwards
                count = len(indices)
                is_needed |= _mark_block(
                    node.body, [node.body.condition, *(node.body.results[i] for i in indices)], live
                )
                indices = _list_live_results(node, live)
        if is_needed or indices:
            arguments = node.arguments
            if isinstance(node, Loop):
                arguments = [
                    node.trip_count,
                    *(x for i, x in enumerate(node.initial) if i in indices),
                ]
            live.update([node, *list_uses(arguments)])
            live.update(list_uses(size for i in indices for size in node.results[i].shape or ()))
    return any(node in live for node in block.nodes)


def _sweep_block(block: Block, live: set[Any]) -> None:
    """Removes from `block` what is not in `live`."""
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if not node.blocks:
            continue
        indices = _list_live_results(node, live)
        for inner in node.blocks + (
            [node.merged] if isinstance(node, Conditional) and node.merged else []
        ):
            inner.results = [inner.results[index] for index in indices]
            _sweep_block(inner, live)
        if isinstance(node, Loop):
            kept = [index for index in indices if index < len(node.carries)]
            node.initial, node.carries = (
                [node.initial[i] for i in kept],
                [node.carries[i] for i in kept],
            )
        node.results = [node.results[index] for index in indices]
        node.bindings = {
            symbol: Binding(indices.index(index), dim)
            for symbol, (index, dim) in node.bindings.items()
            if index in indices
        }
