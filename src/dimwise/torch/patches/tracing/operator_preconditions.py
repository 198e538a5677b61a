"""Guards for operators that reject an empty operand which their decompositions accept.

Removable when torch's decompositions of these operators check for empty operands, as eager does.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from dimwise.expr.node import Expr
from dimwise.program.operator_preconditions import NonzeroSizes, find_empty_input_rule
from dimwise.torch.shape_env.queries import requires_min_size_two
from dimwise.torch.shape_env.sym_nodes import get_cached_expr


def _get_fake_value(argument: Any) -> Any:
    """Returns the traced value of `argument` if it is a node, and otherwise `argument`."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _find_nonzero_sizes(node: Node) -> list[Any]:
    """Returns the sizes that the operator of `node` requires to be nonzero and needs guards for."""
    name = node.target._schema.name if isinstance(node.target, torch._ops.OpOverload) else ""
    # An operator of another namespace keeps its prefix, and so matches no rule.
    rule, spatial_rank = find_empty_input_rule(name.removeprefix("aten::"))
    if rule is None or not rule.needs_guard:
        return []
    if rule.sizes is NonzeroSizes.EXPLICIT:
        shape = node.args[-1]
        return (
            list(map(_get_fake_value, shape))
            if isinstance(shape, (list, tuple)) and -1 in shape
            else []
        )
    image = _get_fake_value(node.args[0])
    return list(image.shape[-spatial_rank:]) if spatial_rank and image is not None else []


def find_nonzero_size_guards(graph: Any) -> Iterator[Expr]:
    """Yields `size != 0` for each size that `graph` rejects at 0 and no range or guard excludes.

    Branches and loop bodies may not run, so their operators are excluded.
    """
    for node in graph.nodes:
        for size in _find_nonzero_sizes(node):
            predicate = size != 0 if isinstance(size, torch.SymInt) else None
            cached = (
                get_cached_expr(predicate.node) if isinstance(predicate, torch.SymBool) else None
            )
            if cached is not None and requires_min_size_two(cached.current):
                yield cached.current.node
