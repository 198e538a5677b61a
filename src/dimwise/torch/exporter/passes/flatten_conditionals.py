"""Turns a chain of `elif`s on sizes into one conditional, for which a balanced tree is emitted.

torch's time to lower a cond grows exponentially with the depth of nesting.
"""

from dimwise.expr.logic import all_of
from dimwise.torch.exporter.ir.nodes import Block, Conditional


def flatten_conditionals(block: Block) -> None:
    """Replaces each arm in `block` that is only a conditional on sizes by the arms of that."""
    for node in block.nodes:
        for inner in node.blocks:
            flatten_conditionals(inner)
        if isinstance(node, Conditional) and not node.is_on_data:
            node.arms = [part for arm in node.arms for part in _split_arm(arm)]


def _split_arm(arm: Block) -> list[Block]:
    """Returns the arms that replace `arm`."""
    inner = arm.nodes[0] if len(arm.nodes) == 1 else None
    if not isinstance(inner, Conditional) or inner.is_on_data or inner.merged:
        return [arm]
    for part in inner.arms:
        results = dict(zip(inner.results, part.results))
        part.results = [results.get(value, value) for value in arm.results]
        part.condition = all_of([arm.condition, part.condition])
    return inner.arms
