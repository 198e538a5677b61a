"""Makes the comparisons of indices in a Triton kernel constant where enforced facts prove them.

Inductor masks both ends of each padded or concatenated dimension, and of each tap of a pool. With
static sizes Triton's compiler removes the tests that cannot fail; with symbolic ones it cannot.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import ModularIndexing

from dimwise.torch.patches.inductor.static_queries import prove_in_loops
from dimwise.torch.patches.inductor.triton.narrowing import INT32_MAX, find_rebound_names

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_COMPARISONS: dict[type, Any] = {
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_INTEGER_TYPES = "int32", "int64"


def _evaluate_index(node: ast.expr, values: dict[str, Any], partials: list[Any]) -> Any:
    """Returns the sympy value of `node`, and appends its intermediate values to `partials`.

    `values` has both for each known variable. Raises `KeyError` for any other variable, and for an
    operation other than integer arithmetic without division.
    """
    match node:
        case ast.Name(name):
            partials += values[name][1]
            return values[name][0]
        case ast.Constant(value) if type(value) is int:
            return sympy.Integer(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_index(operand, values, partials)
        case ast.BinOp(left, operation, right):
            combine = _ARITHMETIC[type(operation)]
            partials.append(combine(*(_evaluate_index(x, values, partials) for x in (left, right))))
            return partials[-1]
        case ast.Call(ast.Attribute(operand, "to"), [ast.Attribute(_, type_name)], []) | ast.Call(
            ast.Attribute(_, "full"), [_, operand, ast.Attribute(_, type_name)], []
        ) if type_name in _INTEGER_TYPES:
            partials.append(_evaluate_index(operand, values, partials))
            return partials[-1]
    raise KeyError(type(node))


def fold_comparisons(kernel: Any, body: str, sizes: dict[str, Any]) -> str:
    """Returns `body`, the code of `kernel`, with `| True` after each proved comparison of indices.

    That keeps the shape of the result. `sizes` has the sympy value of each size argument. Only
    indices that are remainders count: they are within their extents on masked lanes too.
    """
    sizevars = V.graph.sizevars
    ranges = tuple(
        (symbol, sizevars.remove_precomputed_replacements(entry.expr.args[2]))
        for symbol, entry in kernel.range_tree_nodes.items()
        if isinstance(entry.expr, ModularIndexing) and not entry.root.is_reduction
    )
    if not ranges or " >= tmp" not in body:
        return body
    tree = ast.parse(body)
    rebound = find_rebound_names(tree.body, ())
    known = sizes | {symbol.name: symbol for symbol, _ in ranges}
    values: dict[str, Any] = {name: (value, []) for name, value in known.items()}

    def is_proved(comparison: type, left: ast.expr, right: ast.expr) -> bool:
        """Returns whether `comparison` holds of `left` and `right`, and neither can overflow."""
        partials: list[Any] = []
        operands = [_evaluate_index(operand, values, partials) for operand in (left, right)]
        predicates = [_COMPARISONS[comparison](*operands, evaluate=False)]
        for value in dict.fromkeys(partials):
            predicates += [sympy.Le(x, INT32_MAX, evaluate=False) for x in (value, -value)]
        return all(prove_in_loops(sizevars.shape_env, p, ranges) for p in predicates)

    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) if name not in rebound and name not in known:
                try:
                    if not isinstance(value, ast.Compare):
                        partials: list[Any] = []
                        values[name] = _evaluate_index(value, values, partials), partials
                    elif is_proved(type(value.ops[0]), value.left, *value.comparators):
                        node.value = ast.BinOp(value, ast.BitOr(), ast.Constant(True))
                except KeyError:
                    continue
    return ast.unparse(tree)
