"""Keeps the results that are views of an input as views of the caller's tensor.

A program may get a dense copy of an input, and a runtime may copy its outputs. So such a view is
taken again from the caller's tensor, with the operators of the program's graph.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from dimwise import InputError
from dimwise.torch.domain.call_effects import RESULT, ResultView, is_same_storage
from dimwise.torch.domain.flat_module import FlatCall
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.recording.call_group import CallGroup

_SIZE_OPERATORS = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


def _copy_view_node(node: Node, graph: Graph, copies: dict[Node, Node]) -> Node:
    """Returns the copy of `node` in `graph`; `copies` has the inputs, and gains each copied node.

    Raises `LookupError` unless views and size arithmetic compute `node` from the inputs.
    """
    if node not in copies:
        target: Any = node.target
        schema = getattr(target, "_schema", None)
        if schema is None:
            is_view = node.op == "call_function" and not hasattr(target, "namespace")
        elif schema.name.endswith("_") and torch.Tag.inplace_view not in target.tags:
            return _copy_view_node(node.all_input_nodes[0], graph, copies)
        else:
            is_view = target.is_view or target in _SIZE_OPERATORS
        if not is_view:
            raise LookupError(node.name)
        copies[node] = graph.node_copy(node, lambda n: _copy_view_node(n, graph, copies))
    return copies[node]


def _extract_view(program: ExportedProgram, output_index: int) -> GraphModule | None:
    """Returns the user output `output_index` of `program` as a function of its user inputs.

    Returns None if more than views and size arithmetic compute it.
    """
    graph, signature = Graph(), program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")[-len(signature.user_inputs) :]
    outputs = program.graph.output_node().args[0][-len(signature.user_outputs) :]
    copies = {node: graph.placeholder(node.name) for node in placeholders}
    try:
        graph.output(_copy_view_node(outputs[output_index], graph, copies))
    except LookupError:
        return None
    return GraphModule(torch.nn.Module(), graph)


def _observe_sharing(group: CallGroup, strided_indices: set[int]) -> set[ResultView | int]:
    """Returns the views in the results of the example of `group`, and the inputs that it writes.

    The inputs at `strided_indices` get a step of 2, which `contiguous` copies and `view` accepts.
    """
    call = group.create_flat_call()
    with preserve_model_state(call.model, values=True, shared=True), group.enter_example_modes():
        call.run_example(strided_indices)
    return {*call.effects.views, *call.effects.written_inputs}


class _View(NamedTuple):
    """A view in the results of a program, and how to take it again."""

    result: ResultView
    function: GraphModule | None
    """Computes it from the flat inputs; None if it is the input itself."""
    needs_dense_input: bool
    """Whether eager copies an input that is not dense, in a call that the graph omits."""


class ViewTable:
    """The results and the writes of one program that share memory with its inputs."""

    def __init__(self, group: CallGroup, call: FlatCall, program: ExportedProgram) -> None:
        """Finds the shared memory in `program`, which was exported from `call` of `group`."""
        effects, self._paths = call.effects, call.template.input_paths
        self._written_inputs = effects.written_inputs
        indices = {view.input_index for view in effects.views} | effects.written_inputs
        self._dense_only: set[ResultView | int] = set()
        with suppress(Exception):  # the model may reject inputs that are not dense
            self._dense_only = _observe_sharing(group, set()) - _observe_sharing(group, indices)
        self._views: list[_View] = []
        self.copied_views: list[ResultView] = []
        """The views of which the program returns a copy, as a branch or data selects them."""
        for view in sorted(effects.views):
            needs_dense_input = view in self._dense_only
            if (output_index := effects.find_output_index(view.leaf_index)) is None:
                if needs_dense_input and effects.is_input(view.leaf_index):
                    self._views.append(_View(view, None, needs_dense_input))
            elif function := _extract_view(program, output_index):
                self._views.append(_View(view, function, needs_dense_input))
            else:
                self.copied_views.append(view)

    def replay_views(self, inputs: Sequence[Any], dense_inputs: Sequence[Any]) -> dict[int, Any]:
        """Returns, by leaf index, the results to take from `inputs` and not from the program.

        `dense_inputs` are those that the program gets. Raises `InputError` if it is
        unknown whether eager views or copies an input that is not dense.
        """
        is_dense = [*map(operator.is_, inputs, dense_inputs)]
        unknown = [i for i in self._written_inputs & self._dense_only if not is_dense[i]]
        results = {}
        for (leaf_index, _, index), function, needs_dense_input in self._views:
            is_copied = needs_dense_input and not is_dense[index]
            value = dense_inputs[index]
            if function is not None:
                with suppress(RuntimeError):  # the graph may view where the model reshapes
                    value = function(*inputs)
            is_view = is_same_storage(value, inputs[index])
            if is_copied if is_view else index in self._written_inputs:
                unknown.append(index)
            elif is_view or function is None:
                results[leaf_index] = value
        if unknown:
            raise InputError(
                f"{self._paths[unknown[0]]} does not have the strides of the example, and they "
                "decide whether the model copies it or shares its memory; pass a dense tensor"
            )
        return results

    def check_copied_views(self, written_paths: set[str]) -> None:
        """Raises `InputError` if a write to one of `written_paths` may miss a copied view."""
        for _, path, index in self.copied_views:
            is_returned = path.startswith(RESULT)  # the caller may pass it as any input
            if written_paths if is_returned else written_paths & {path, self._paths[index]}:
                raise InputError(
                    f"{path} shares memory with {self._paths[index]}, and the model writes its "
                    "inputs in place. A program cannot return a view that a branch or data "
                    "selects; clone it in the model"
                )
