"""Finds the values and data symbols that nodes read, and the nodes that must run regardless."""

from collections.abc import Iterable
from typing import Any

import torch

from dimwise import Expr
from dimwise.torch.exporter.ir.nodes import Block, Call, Check, Loop, Node, Value, walk_nodes

_CHECKED_OPERATORS = (
    "index",
    "gather",
    "embedding",
    "scatter",
    "linalg",
    "take",
    "one_hot",
    "loss",
)
"""Parts of the names of the operators that raise for some data."""


def list_uses(arguments: Iterable[Any]) -> list[Any]:
    """Returns the values among `arguments`, and the symbols of those and of the expressions."""
    uses: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Value):
            uses += (
                argument,
                *(symbol for size in argument.shape or () for symbol in size.free_symbols),
            )
        elif isinstance(argument, Expr):
            uses += argument.free_symbols
    return uses


def list_free_values(blocks: list[Block]) -> list[Value]:
    """Returns the values that `blocks` read and do not define, in the order of their first use."""
    nodes = [node for block in blocks for node in walk_nodes(block.nodes)]
    defined = {value for node in nodes for value in node.results}
    defined.update(carry for node in nodes if isinstance(node, Loop) for carry in node.carries)
    arguments = [argument for node in nodes for argument in node.arguments]
    arguments += [
        x for block in (*blocks, *(b for node in nodes for b in node.blocks)) for x in block.results
    ]
    return [*dict.fromkeys(x for x in arguments if isinstance(x, Value) and x not in defined)]


def has_effects(node: Node) -> bool:
    """Returns whether `node` itself may write, raise for some data, or draw random numbers."""
    if not isinstance(node, Call):
        return isinstance(node, Check)
    target = node.target
    return (
        getattr(target, "namespace", None) != "aten"
        or bool(node.written)
        or target._schema.is_mutable
        or not target._schema.returns
        or torch.Tag.nondeterministic_seeded in target.tags
        or any(part in target.__name__ for part in _CHECKED_OPERATORS)
    )
