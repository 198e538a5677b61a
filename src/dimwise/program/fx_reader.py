"""Converts an in-memory `ExportedProgram` to the same `ProgramGraph` as its .pt2 file."""

import operator
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from dimwise.errors import InputError
from dimwise.expr.node import SYMBOL, Expr
from dimwise.expr.operators import as_expr
from dimwise.program.graph import (
    CallNode,
    Graph,
    ProgramGraph,
    Tensor,
    parse_expression,
    read_ranges,
)


def read_exported_program(program: Any) -> ProgramGraph:
    """Returns the graph of the `ExportedProgram` `program`; raises `InputError` for other types."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise InputError(f"expected an ExportedProgram or a path, not {type(program).__name__}")
    reader = _FxReader()
    graph = reader.read_graph(program.graph_module)
    inputs: dict[str, Any] = {}
    for spec in program.graph_signature.input_specs:
        name = spec.arg.name
        if spec.kind == InputKind.USER_INPUT:
            constant = getattr(spec.arg, "value", None)
            inputs[name] = graph.tensors.get(name) or graph.scalars.get(name, constant)
    stored = [*program.state_dict.values(), *program.constants.values()]
    weights = dict(_measure_storage(t) for t in stored if isinstance(t, torch.Tensor))
    bounds = {
        str(s): (float(r.lower), float(r.upper)) for s, r in program.range_constraints.items()
    }
    signature = program.module_call_graph[0].signature
    return ProgramGraph(
        graph,
        inputs,
        list(signature.forward_arg_names or ()) if signature else [],
        sum(weights.values()),
        read_ranges(bounds),
        reader.hints,
        list(program._guards_code),
        program.graph_module.meta.get("custom", {}),
    )


def _measure_storage(tensor: torch.Tensor) -> tuple[object, int]:
    """Returns a key that the tensors in the storage of `tensor` share, and its size in bytes."""
    if tensor.layout != torch.strided:
        return id(tensor), tensor.numel() * tensor.element_size()
    return tensor.untyped_storage(), tensor.untyped_storage().nbytes()


class _FxReader:
    """Converts FX graphs, and collects the hints of their symbols in `hints`."""

    def __init__(self) -> None:
        """Creates a reader with no hints."""
        self.hints: dict[Expr, int] = {}
        self._expression_cache: dict[Any, Expr | None] = {}

    def read_graph(self, module: GraphModule) -> Graph:
        """Returns the FX graph of `module` as a `Graph`."""
        graph = Graph([], [], {}, {}, [])
        for node in module.graph.nodes:
            if node.op == "output":
                graph.outputs.extend(operand.name for operand in node.all_input_nodes)
            elif node.op != "get_attr" and node.target is not operator.getitem:
                results = self._add_values(graph, node.name, node.meta.get("val"), node)
                if node.op == "placeholder":
                    graph.inputs.append(node.name)
                else:
                    graph.nodes.append(self._read_call(module, node, results))
        return graph

    def _add_values(
        self, graph: Graph, name: str, value: Any, node: Node | None
    ) -> list[str | None]:
        """Adds `value`, the result of `node`, to `graph` as `name`; returns the result names.

        Each item of a sequence takes the name of its `getitem` node. A None result has no name.
        """
        if isinstance(value, (list, tuple)):
            users = node.users if node else ()
            getitems = {user.args[1]: user for user in users if user.target is operator.getitem}
            results = []
            for index, item in enumerate(value):
                getitem_node = getitems.get(index)
                item_name = getitem_node.name if getitem_node else f"{name}_unused_{index}"
                results += self._add_values(graph, item_name, item, getitem_node)
            return results
        if isinstance(value, torch.Tensor):
            strides = value.stride() if value.layout == torch.strided else ()
            graph.tensors[name] = Tensor(
                list(map(self._read_scalar, value.shape)),
                list(map(self._read_scalar, strides)),
                value.element_size(),
                (value.dtype, value.device),
            )
        elif isinstance(value, (torch.SymInt, torch.SymBool)):
            graph.scalars[name] = self._read_scalar(value)
        return [None if value is None else name]

    def _read_scalar(self, value: Any) -> Expr | None:
        """Returns the int, `SymInt` or `SymBool` `value` as an expression; None if unsupported."""
        if isinstance(value, int):
            return as_expr(value)
        sympy_expr = value.node.expr
        if sympy_expr not in self._expression_cache:
            expression = self._expression_cache[sympy_expr] = parse_expression(str(sympy_expr))
            if expression is not None and expression.op == SYMBOL and value.node.has_hint():
                self.hints[expression] = int(value.node.hint)
        return self._expression_cache[sympy_expr]

    def _read_call(self, module: GraphModule, node: Node, results: list[str | None]) -> CallNode:
        """Returns `node`, a call in `module` with the result names `results`, as a `CallNode`."""
        schema = getattr(node.target, "_schema", None)
        names = [a.name for a in schema.arguments] if schema else map(str, range(len(node.args)))
        operands, bodies = {}, {}
        constants: dict[str, Any] = {}
        for name, argument in (dict(zip(names, node.args)) | node.kwargs).items():
            nodes = [leaf for leaf in pytree.tree_leaves(argument) if isinstance(leaf, Node)]
            operands[name] = [operand.name for operand in nodes if operand.op != "get_attr"]
            for operand in nodes:
                if operand.op == "get_attr":
                    body = operator.attrgetter(str(operand.target))(module)
                    if isinstance(body, GraphModule):
                        bodies[str(operand.target)] = self.read_graph(body)
            if isinstance(argument, int):
                constants[name] = argument
            elif isinstance(argument, (list, tuple)):
                constants[name] = [item if isinstance(item, int) else None for item in argument]
        stack = node.meta.get("stack_trace") or ""
        return CallNode(node.name, str(node.target), operands, constants, results, bodies, stack)
