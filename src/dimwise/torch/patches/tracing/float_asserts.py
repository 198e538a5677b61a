"""Emits the runtime asserts that convert between integers and floats, which torch omits.

Remove this patch when torch emits such asserts, and can save `floor`, `ceil` and `round` nodes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from sympy.logic.boolalg import Boolean
from torch import fx
from torch.fx.experimental import symbolic_shapes
from torch.fx.passes import runtime_assert
from torch.types import py_sym_types
from torch.utils._sympy.reference import PythonReferenceAnalysis

from dimwise.torch.install.patch_set import PatchSet

aten: Any = torch.ops.aten
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "trunc_to_int": math.trunc,
    "floor_to_int": math.floor,
    "ceil_to_int": math.ceil,
    "round_to_int": round,
}
_MATH_FUNCTIONS = "cos cosh sin sinh tan tanh asin acos atan"
_UNSERIALIZABLE = (math.floor, math.ceil, round)


def _make_handler(function: Callable[..., Any], operand_count: int = 1) -> Any:
    """Returns a handler for torch's sympy interpreter that applies `function`.

    It passes the first `operand_count` arguments, and drops the dtype that a conversion receives.
    """

    def call_function(*args: Any) -> Any:
        """Returns the function's result for `args`; for a proxy, records the call."""
        operands = args[:operand_count]
        if isinstance(operands[0], fx.Proxy):
            return operands[0].tracer.create_proxy("call_function", function, operands, {})
        return function(*operands)

    return staticmethod(call_function)


def find_assert_only_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Returns the scalar nodes of `graph` whose values only asserts use, in graph order."""
    found: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        is_scalar = isinstance(node.meta.get("val"), py_sym_types)
        if is_scalar or node.target is aten._assert_scalar.default:
            if all(user in found for user in node.users):
                found[node] = None
    return [node for node in reversed(found) if node.target is not aten._assert_scalar.default]


def _compute_value(function: Any, args: Any) -> Any:
    """Returns `function` applied to the traced values of the FX arguments `args`."""
    return function(*fx.map_arg(args, lambda node: node.meta["val"]))


def _rewrite_with_trunc(node: Any) -> Any:
    """Replaces the floor, ceil or round `node`, and returns the node of the new result.

    `torch.export.save` serializes only trunc. For example, `floor(x)` becomes `t - 1 if x < t else
    t`, where `t` is `trunc(x)`.
    """

    def emit_call(function: Any, *args: Any) -> Any:
        """Inserts and returns a node that calls `function` on `args`."""
        result = node.graph.call_function(function, args)
        result.meta = node.meta | {"val": _compute_value(function, args)}
        return result

    def emit_rounding_condition(step: int) -> Any:
        """Returns a node for whether rounding half to even adds `step` to `truncated`."""
        half = emit_call(operator.add, as_float, step / 2)
        is_odd = emit_call(operator.eq, emit_call(operator.mod, truncated, 2), 1)
        is_tie = emit_call(operator.and_, emit_call(operator.eq, value, half), is_odd)
        return emit_call(operator.or_, emit_call(comparisons[step], value, half), is_tie)

    (value,) = node.args
    comparisons = {1: operator.gt, -1: operator.lt}
    with node.graph.inserting_before(node):
        result = truncated = emit_call(math.trunc, value)
        as_float = emit_call(torch.sym_float, truncated)
        for step in {math.ceil: [1], math.floor: [-1], round: [1, -1]}[node.target]:
            if node.target is round:
                condition = emit_rounding_condition(step)
            else:
                condition = emit_call(comparisons[step], value, as_float)
            adjusted = emit_call(operator.add, truncated, step)
            result = emit_call(torch.sym_ite, condition, adjusted, result)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
    return result


def _make_asserts_serializable(graph: fx.Graph) -> None:
    """Rewrites the floor, ceil and round nodes of `graph` that only asserts use.

    It also updates the expressions of dependent nodes, from which a loader reconstructs an assert.
    """
    changed: set[fx.Node] = set()
    for node in find_assert_only_nodes(graph):
        operand_types = [type(operand.meta.get("val")) for operand in node.all_input_nodes]
        if node.target in _UNSERIALIZABLE and len(node.args) == 1:
            if operand_types == [torch.SymFloat]:
                changed.add(_rewrite_with_trunc(node))
        elif not changed.isdisjoint(node.all_input_nodes):
            node.meta["val"] = _compute_value(node.target, node.args)
            changed.add(node)


def register_patches(patches: PatchSet) -> None:
    """Adds the handlers and replacements that emit float asserts to `patches`."""
    original_is_omitted = patches.original(symbolic_shapes, "_has_uninterpretable_sympy_function")
    original_insert = patches.original(runtime_assert, "insert_deferred_runtime_asserts")
    for name, function in _CONVERSIONS.items():
        patches.set(PythonReferenceAnalysis, name, _make_handler(function))
    patches.set(PythonReferenceAnalysis, "round_decimal", _make_handler(round, operand_count=2))
    for name in _MATH_FUNCTIONS.split():
        patches.set(PythonReferenceAnalysis, name, _make_handler(getattr(torch, f"_sym_{name}")))

    @patches.replace(symbolic_shapes)
    def _has_uninterpretable_sympy_function(expr: Any) -> Any:
        """Returns False if `expr` is a predicate, so that torch emits its assert.

        torch also calls this before it recomputes a size from the inputs. That is unchanged.
        """
        return not isinstance(expr, Boolean) and original_is_omitted(expr)

    @patches.replace(runtime_assert)
    def insert_deferred_runtime_asserts(
        gm: Any, shape_env: Any, name: str, export: bool = False
    ) -> None:
        """Inserts the asserts of `shape_env` into `gm`, in serializable form if `export` is set.

        `name` is as in torch's original.
        """
        original_insert(gm, shape_env, name, export)
        if export and any(node.target in _UNSERIALIZABLE for node in gm.graph.nodes):
            _make_asserts_serializable(gm.graph)
