"""Keeps the body of a scan from viewing its inputs, which ExecuTorch computes wrongly."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from dimwise.torch.exporter.ir.rewriting import aten

_CELLS = [getattr(aten, f"{name}_cell").default for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_COPYING_OPERATORS = (aten.clone.default, aten.index_select.default, aten.sym_size.int)


def _may_view(user: fx.Node, operand: fx.Node) -> bool:
    """Returns whether the call `user` may be decomposed into a view of `operand`."""
    target: Any = user.target
    if target is aten.linear.default:
        is_matrix = user.args[1].meta["val"].dim() == 2  # type: ignore[union-attr]
        return operand is user.args[0] or not is_matrix
    if target in _CELLS:
        return operand not in user.args[2:]  # Those are weights and biases.
    if target in _COPYING_OPERATORS or getattr(target, "namespace", "") == "higher_order":
        return False
    return (
        torch.Tag.pointwise not in getattr(target, "tags", ()) or torch.Tag.core not in target.tags
    )


def copy_viewed_inputs(graph: fx.Graph, placeholders: Iterable[fx.Node]) -> None:
    """Makes each call in `graph` that may view one of the static `placeholders` use a copy of it.

    ExecuTorch emits a static view of a scan body's input as an address that holds nothing.
    """
    for placeholder in placeholders:
        example = placeholder.meta["val"]
        if not isinstance(example, torch.Tensor) or not all(type(n) is int for n in example.shape):
            continue
        if users := [user for user in placeholder.users if _may_view(user, placeholder)]:
            with graph.inserting_before(min(users)):
                copy = graph.call_function(aten.clone.default, (placeholder,))
            copy.meta = {**users[0].meta, "val": example.clone()}
            copy.meta.pop("unbacked_bindings", None)
            for user in users:
                user.replace_input_with(placeholder, copy)
