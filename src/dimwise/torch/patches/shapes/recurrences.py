"""Exports `nn.LSTM`, `nn.GRU` and `nn.RNN` over the length of a named `Dim` as scans.

torch unrolls these operators whenever it traces or lowers them, which specializes the length. A
scan whose body calls the matching cell operator is right in every runtime, without dimwise.
For ONNX, the patch `tracing.onnx_recurrence` turns such a scan back into one operator.
Non-strict export uses scans only where unrolling would fail, so other programs stay as in torch.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch._export import non_strict_utils
from torch._higher_order_ops.scan import scan_op
from torch.nn import functional

from dimwise.expr.logic import at_least
from dimwise.torch.install.operator_tables import COMPOSITE
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.facts import get_declared_ranges
from dimwise.torch.shape_env.queries import has_single_value
from dimwise.torch.shape_env.sym_nodes import get_cached_expr
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env

CELLS = {
    name: getattr(torch.ops.aten, f"{name}_cell").default
    for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")
}
"""The operator for one step of each recurrent function of `torch`."""
_ARGUMENT_COUNT = 9
_HAS_BIASES_INDEX = 3
"""The overload for a `PackedSequence` has a list of weights at this index instead."""


def find_symbolic_length(args: Sequence[Any]) -> Any:
    """Returns the SymInt length of the sequence in the `args` of a recurrent function, or None."""
    if len(args) != _ARGUMENT_COUNT or not isinstance(args[_HAS_BIASES_INDEX], bool):
        return None
    sequence, *_, batch_first = args
    length = sequence.shape[1 if batch_first else 0]
    return length if isinstance(length, torch.SymInt) else None


def _is_unrolling_rejected(name: str, length: Any) -> bool:
    """Returns whether torch would unroll the function `name`, and so narrow the `Dim` `length`."""
    # ONNX and `register_lstm_while_loop_decomposition` install a kernel that does not unroll.
    kernel = getattr(torch.ops.aten, name).input.py_kernels[COMPOSITE]
    adapter = get_adapter(env := get_guard_elision_env(length))
    if adapter is None or kernel.__module__ != decompositions.__name__:
        return False
    is_declared = not length.node.expr.free_symbols.isdisjoint(get_declared_ranges(env))
    return is_declared and not has_single_value(adapter, length.node.expr)


def run_layers(
    cell: Any,
    sequence: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Returns the output and the final states, from a scan of `cell` per layer and direction.

    `sequence`, `hidden`, `weights`, `has_biases`, `layer_count`, `dropout`, `is_training`,
    `is_bidirectional` and `batch_first` are the arguments of `torch.lstm`.
    """
    states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
    direction_count = 2 if is_bidirectional else 1
    weight_count = len(weights) // (layer_count * direction_count)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    # torch cannot save an `int` operand of a scan.
    batch_sizes = [size for size in sequence.shape[1:2] if isinstance(size, torch.SymInt)]
    final_states = []
    for layer in range(layer_count):
        if layer and dropout and is_training:
            sequence = functional.dropout(sequence, dropout)
        outputs = []
        for is_reversed in range(direction_count):
            index = layer * direction_count + is_reversed
            *carries, stacked = scan_op(
                partial(_run_step, cell, len(states), has_biases),
                [_copy_contiguous(state[index]) for state in states],
                [_copy_contiguous(sequence.flip(0) if is_reversed else sequence)],
                (*weights[index * weight_count : (index + 1) * weight_count], *batch_sizes),
            )
            final_states.append(carries)
            outputs.append(stacked.flip(0) if is_reversed else stacked)
        sequence = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    output = sequence.transpose(0, 1) if batch_first else sequence
    return output, *(torch.stack(parts) for parts in zip(*final_states))


def _copy_contiguous(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy of `tensor`."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _run_step(cell: Any, state_count: int, has_biases: bool, *inputs: Any) -> list[Tensor]:
    """Returns the next states and the output of one step of the operator `cell`.

    `inputs` holds `state_count` states, the step, the weights, which include biases if `has_biases`
    is set, and the batch size if it is symbolic.
    """
    step, *weights = inputs[state_count:]
    batch_size = step.shape[0] if isinstance(weights[-1], Tensor) else weights.pop()
    # In ExecuTorch, a view of a carry reads unrelated memory, so each carry is copied. A carry also
    # keeps its maximum size there, which `view` turns from a wrong result into an error.
    states = [_copy_contiguous(s).view(batch_size, s.shape[1]) for s in inputs[:state_count]]
    if len(weights) % 2:  # `lstm_cell` has no projection.
        states = _run_projected_lstm_cell(step, states, weights, has_biases)
    elif state_count > 1:
        states = list(cell(step, states, *weights))
    else:
        states = [cell(step, *states, *weights)]
    return [_copy_contiguous(state) for state in (*states, states[0])]


def _run_projected_lstm_cell(
    step: Tensor, states: list[Tensor], weights: list[Tensor], has_biases: bool
) -> list[Tensor]:
    """Returns the `states` of an LSTM after `step`. The last of `weights` is the projection.

    The third and fourth are biases if `has_biases` is set.
    """
    hidden, cell = states
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    gates = functional.linear(step, weights[0], input_bias)
    gates = gates + functional.linear(hidden, weights[1], hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return [functional.linear(output_gate.sigmoid() * cell.tanh(), weights[-1]), cell]


def register_patches(patches: PatchSet) -> None:
    """Adds the scans for the recurrent functions in non-strict export to `patches`."""
    handler = patches.original(non_strict_utils, "_NonStrictTorchFunctionHandler")
    original_override = patches.original(handler, "_override")
    names = {getattr(torch, name): name for name in CELLS}

    @patches.replace(handler)
    def _override(self: Any, func: Any, args: Any, kwargs: Any) -> Any:
        """Returns the call to make for `func`, which runs scans if unrolling would fail.

        `args` and `kwargs` are as in torch's original.
        """
        length = find_symbolic_length(args) if func in names else None
        if length is not None and _is_unrolling_rejected(names[func], length):
            # Eager rejects an empty sequence.
            if (cached := get_cached_expr(length.node)) is not None:
                cached.adapter.defer_guard(at_least(cached.current.node, 1))
            return partial(run_layers, CELLS[names[func]]), args, kwargs
        return original_override(self, func, args, kwargs)
