"""Exports a scan of an LSTM, GRU or RNN cell as one ONNX operator.

`dimwise.torch.export` writes recurrent layers as such scans. Without this patch they become an ONNX
`Scan`, which is right but slower.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import ScanOp
from torch.fx import GraphModule, Node

from dimwise.torch.install.patch_set import PatchSet

aten: Any = torch.ops.aten


@dataclass(frozen=True)
class _OnnxOperator:
    """The ONNX operator that is equivalent to a scan of a cell operator."""

    name: str
    gate_order: tuple[int, ...]
    """The index in torch's weights of each gate, in ONNX's order."""
    attributes: dict[str, Any]


_ONNX_OPERATORS = {
    aten.lstm_cell.default: _OnnxOperator("LSTM", (0, 3, 1, 2), {}),
    aten.gru_cell.default: _OnnxOperator("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    aten.rnn_tanh_cell.default: _OnnxOperator("RNN", (0,), {"activations": ["Tanh"]}),
    aten.rnn_relu_cell.default: _OnnxOperator("RNN", (0,), {"activations": ["Relu"]}),
}
_COPIES = (aten.clone.default, aten.view.default)
_PURE_OPERATORS = (*_COPIES, aten.sym_size.int, operator.getitem)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of the call of a scan to `patches`."""
    original = patches.original(ScanOp, "__call__")

    @patches.replace(ScanOp)
    def __call__(
        self: Any,
        combine_fn: Any,
        init: Any,
        xs: Any,
        additional_inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Returns the result of the scan of `combine_fn`, by an ONNX operator where one exists.

        `init`, `xs`, `additional_inputs`, `args` and `kwargs` are as in torch's original.
        """
        if isinstance(combine_fn, GraphModule) and len(xs) == 1 and torch.onnx.is_in_onnx_export():
            if torch.compiler.is_exporting() and (cell := _match_cell(combine_fn, len(init))):
                placeholders = combine_fn.graph.find_nodes(op="placeholder")
                values = dict(zip(placeholders, [*init, *xs, *additional_inputs]))
                weights = [values[node] for node in cell.args[2:]]
                if xs[0].dtype == torch.float32:  # onnxruntime lacks kernels for other types.
                    return _call_onnx_operator(_ONNX_OPERATORS[cell.target], xs[0], init, weights)
        return original(self, combine_fn, init, xs, additional_inputs, *args, **kwargs)


def _skip_copies(node: Any) -> Any:
    """Returns the node of which `node` is a copy or a view with the same shape, or `node`."""
    while isinstance(node, Node) and node.target in _COPIES:
        source = node.all_input_nodes[0]
        if str(source.meta["val"].shape) != str(node.meta["val"].shape):
            break
        node = source
    return node


def _match_cell(body: GraphModule, carry_count: int) -> Any:
    """Returns the call of a cell if `body` does only that, on its `carry_count` carries; or None.

    The call must read the scanned input and invariant weights, with both biases or neither. `body`
    must return the call's states as its carries, and the hidden state as its stacked output.
    """
    calls = [n for n in body.graph.nodes if n.op == "call_function"]
    calls = [call for call in calls if call.target not in _PURE_OPERATORS]
    if len(calls) != 1 or (cell := calls[0]).target not in _ONNX_OPERATORS or cell.kwargs:
        return None
    step, hidden, *weights = cell.args
    placeholders = body.graph.find_nodes(op="placeholder")
    outputs: Any = body.graph.output_node().args[0]
    results = [_skip_copies(node) for node in outputs]
    if isinstance(hidden, Node):
        states, returns_states = [hidden], results == [cell, cell]
    else:
        expected = [(operator.getitem, cell, index) for index in (0, 1, 0)]
        states, returns_states = hidden, [(n.target, *n.args) for n in results] == expected
    is_match = (
        returns_states
        and len(weights) in (2, 4)
        and set(weights) <= set(placeholders[carry_count + 1 :])
        and [*map(_skip_copies, (*states, step))] == placeholders[: carry_count + 1]
    )
    return cell if is_match else None


def _call_onnx_operator(
    onnx_operator: _OnnxOperator, steps: Tensor, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, ...]:
    """Returns the final `states` and stacked outputs of `onnx_operator` over `steps`.

    `weights` are in torch's order and layout.
    """
    order = onnx_operator.gate_order
    length, (batch_size, hidden_size) = steps.shape[0], states[0].shape
    input_weight, hidden_weight, *biases = (
        torch.cat([weight.narrow(0, gate * hidden_size, hidden_size) for gate in order])[None]
        for weight in weights
    )
    bias = torch.cat(biases, 1) if biases else None
    state_shape = [1, batch_size, hidden_size]
    stacked, *final_states = torch.onnx.ops.symbolic_multi_out(
        onnx_operator.name,
        [steps, input_weight, hidden_weight, bias, None, *(state[None] for state in states)],
        {"hidden_size": hidden_size, **onnx_operator.attributes},
        dtypes=[steps.dtype] * (1 + len(states)),
        shapes=[[length, *state_shape], *[state_shape] * len(states)],
    )
    return *(state.squeeze(0) for state in final_states), stacked.squeeze(1)
