"""Gives `%` on sizes Python's semantics. ExecuTorch's runtime truncates: `-50 % 8` is -2 there.

Removable when the runtime computes a floor remainder.
"""

import operator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from dimwise.shapes.errors import UnboundedError
from dimwise.shapes.sizes import eval_upper_bound


def _get_fake_value(operand: Any) -> Any:
    """Returns the traced value of `operand` if it is a node, and otherwise `operand`."""
    return operand.meta["val"] if isinstance(operand, Node) else operand


def _can_be_negative(operand: Any) -> bool:
    """Returns False only if the bounds of `operand` prove that it is non-negative."""
    try:
        return bool(eval_upper_bound(-_get_fake_value(operand)) > 0)
    except UnboundedError:
        return True


class FloorRemainderPass(PassBase):
    """Rewrites `a % b` as `(a % b + b) % b`, which is the same in C and in Python."""

    def call(self, graph_module: GraphModule) -> PassResult:
        """Rewrites each `%` in `graph_module` and its subgraphs with a possibly negative input."""
        for module in graph_module.modules():
            if not isinstance(module, GraphModule):
                continue
            graph = module.graph
            for node in graph.find_nodes(op="call_function", target=operator.mod):
                if any(map(_can_be_negative, node.args)):
                    divisor = node.args[1]
                    with graph.inserting_before(node):
                        truncated = graph.node_copy(node)
                        shifted = graph.call_function(operator.add, (truncated, divisor))
                    shifted.meta = {
                        **node.meta,
                        "val": _get_fake_value(node) + _get_fake_value(divisor),
                    }
                    node.args = shifted, divisor
            module.recompile()
        return PassResult(graph_module, modified=True)
