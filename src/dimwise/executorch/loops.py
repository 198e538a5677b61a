"""Rewrites `scan` and `map` so that ExecuTorch's runtime computes them correctly.

Its emitter binds the inputs of a loop body to the caller's tensors, and copies each result into a
buffer that keeps its planned shape. Each function below says which fault follows from that.
"""

import operator
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from dimwise.executorch.dims import DimBounds

IS_BOUND_INPUT = "dimwise_is_bound_input"
"""The key in `Node.meta` of a body's input whose memory belongs to the caller."""

_edge_aten: Any = ops.edge.aten
_SCAN, _MAP = torch.ops.higher_order.scan, torch.ops.higher_order.map_impl


class LoopPass(PassBase):
    """Makes loops right for dynamic shapes and, together with `MemoryPlanner`, for views."""

    def call(self, graph_module: GraphModule) -> PassResult:
        """Rewrites each `scan` and `map` in `graph_module` and its subgraphs."""
        bounds = DimBounds(graph_module.graph)
        modules = [module for module in graph_module.modules() if isinstance(module, GraphModule)]
        for module in modules:
            for loop in [node for node in module.graph.nodes if node.target in (_SCAN, _MAP)]:
                body: Any = module.get_submodule(loop.args[0].target)
                _copy_returned_inputs(body)
                if loop.target is _SCAN:
                    _pad_dynamic_results(loop, body, bounds)
                _mark_bound_inputs(loop, body)
        for module in modules:
            module.recompile()
        return PassResult(graph_module, modified=True)


def _get_results(body: GraphModule) -> list[Node]:
    """Returns the nodes that `body` returns."""
    results: Any = body.graph.output_node().args[0]
    return list(results)


def _set_result(body: GraphModule, index: int, result: Node) -> None:
    """Makes `body` return `result` at `index`."""
    results = _get_results(body)
    results[index] = result
    body.graph.output_node().args = (tuple(results),)


def _insert_call(before: Node, target: Any, *args: Any) -> Node:
    """Returns a new call of `target` on `args`, with its fake value, inserted before `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    with enable_python_dispatcher():
        node.meta["val"] = target(*map_arg(args, lambda operand: operand.meta["val"]))
    return node


def _mark_bound_inputs(loop: Any, body: GraphModule) -> None:
    """Marks each input of `body` but the rows that `loop` selects, so that it gets no memory.

    A static view of a planned input is emitted as that input's address, which holds nothing.
    """
    row_start = len(loop.args[1]) if loop.target is _SCAN else 0
    row_indices = range(row_start, row_start + len(loop.args[-2]))
    for index, placeholder in enumerate(body.graph.find_nodes(op="placeholder")):
        placeholder.meta[IS_BOUND_INPUT] = index not in row_indices


def _copy_returned_inputs(body: GraphModule) -> None:
    """Copies each input that `body` returns, as it does once `to_edge` has elided a copy.

    The runtime overwrites the carries one by one, before it reads the remaining results.
    """
    for index, result in enumerate(_get_results(body)):
        if result.op == "placeholder":
            copied = _insert_call(body.graph.output_node(), _edge_aten.clone.default, result)
            _set_result(body, index, copied)


def _pad_dynamic_results(scan: Any, body: GraphModule, bounds: DimBounds) -> None:
    """Pads each carry and stacked row of `scan` to its `bounds` in `body`, and slices it after.

    The runtime never resizes their buffers: it rejects a smaller tensor, or broadcasts a size of 1.
    """
    carries, extra_inputs = list(scan.args[1]), list(scan.args[3])
    values = list(scan.meta["val"])
    for index, result in enumerate(_get_results(body)):
        shape = result.meta["val"].shape
        maxima = {
            dim: bounds.compute_upper_bound([size], scan.name)
            for dim, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        }
        if not maxima:
            continue
        _set_result(body, index, _insert_padding(body.graph.output_node(), result, maxima))
        if index < len(carries):
            carry = carries[index]
            sizes = {
                dim: _insert_call(scan, torch.ops.aten.sym_size.int, carry, dim) for dim in maxima
            }
            carries[index] = _insert_padding(scan, carry, maxima)
            values[index] = carries[index].meta["val"]
            extra_inputs += sizes.values()
            inner_sizes = {dim: _append_input(body, size) for dim, size in sizes.items()}
            placeholder = body.graph.find_nodes(op="placeholder")[index]
            _slice_uses(placeholder, values[index], inner_sizes)
        else:
            sizes = {dim + 1: _insert_size(scan, shape[dim]) for dim in maxima}
            padded_shape = _get_results(body)[index].meta["val"].shape
            values[index] = values[index].new_empty(values[index].shape[0], *padded_shape)
        for user in list(scan.users):
            if user.target is operator.getitem and user.args[1] == index:
                _slice_uses(user, values[index], sizes)
    scan.args = scan.args[0], carries, scan.args[2], tuple(extra_inputs)
    scan.meta["val"] = tuple(values)


def _insert_padding(before: Node, tensor: Node, maxima: dict[int, int]) -> Node:
    """Returns `tensor` padded to the size in `maxima` of each dim, inserted before `before`."""
    padding: list[Any] = []
    for dim in reversed(range(tensor.meta["val"].dim())):
        padding += [0, 0]
        if dim in maxima:
            size = _insert_call(before, torch.ops.aten.sym_size.int, tensor, dim)
            padding[-1] = _insert_call(before, operator.sub, maxima[dim], size)
    return _insert_call(before, _edge_aten.constant_pad_nd.default, tensor, padding)


def _append_input(body: GraphModule, operand: Node) -> Node:
    """Returns a new last input of `body`, which stands for the caller's `operand`."""
    with body.graph.inserting_after(body.graph.find_nodes(op="placeholder")[-1]):
        placeholder = body.graph.placeholder(f"carry_size_{len(body.graph.nodes)}")
    placeholder.meta["val"] = operand.meta["val"]
    return placeholder


def _slice_uses(tensor: Node, padded_value: Any, sizes: dict[int, Node]) -> None:
    """Gives `tensor` the fake value `padded_value`, and its users a slice with the `sizes`."""
    users, before = list(tensor.users), tensor.next
    while before.op == "placeholder":
        before = before.next
    tensor.meta["val"], sliced = padded_value, tensor
    for dim, size in sizes.items():
        sliced = _insert_call(before, _edge_aten.slice_copy.Tensor, sliced, dim, 0, size)
    for user in users:
        user.replace_input_with(tensor, sliced)


def _insert_size(scan: Node, size: Any) -> Node:
    """Returns a node for the `SymInt` `size`, which it computes from the operands of `scan`."""
    expression, tracer = size.node.expr, GraphAppendingTracer(scan.graph)
    sources: dict[Any, Proxy] = {}
    for operand in scan.all_input_nodes:
        value = operand.meta.get("val")
        if isinstance(value, torch.SymInt):
            sources[value.node.expr] = Proxy(operand, tracer)
        for dim, extent in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(extent, torch.SymInt) and extent.node.expr not in sources:
                node = _insert_call(scan, torch.ops.aten.sym_size.int, operand, dim)
                sources[extent.node.expr] = Proxy(node, tracer)
    if expression in sources:
        return sources[expression].node
    with scan.graph.inserting_before(scan):
        result: Node = sympy_interp(PythonReferenceAnalysis, sources, expression).node
    result.meta["val"] = size
    return result
