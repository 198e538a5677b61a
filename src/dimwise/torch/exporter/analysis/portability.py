"""Finds the calls that a runtime computes wrongly unless the code generator rewrites them."""

from dimwise import Expr
from dimwise.expr.node import CONST, DIV, MAX, MIN, MOD, ONE
from dimwise.expr.traversal import postorder
from dimwise.torch.exporter.analysis.slice_bounds import clamp_slice
from dimwise.torch.exporter.ir.arithmetic import is_rounded_float
from dimwise.torch.exporter.ir.nodes import Call, Node
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.scopes import Scope

ADAPTIVE_POOLS = {
    getattr(aten, f"adaptive_{kind}_pool{dim_count}d").default: dim_count
    for kind in ("avg", "max")
    for dim_count in (1, 2, 3)
}
"""The number of dimensions that each of these operators reduces."""


def is_uneven_diagonal(call: Call, scope: Scope) -> bool:
    """Returns whether `call` is a diagonal whose length is an extremum of sizes in `scope`."""
    if call.target is not aten.diagonal.default:
        return False
    length = (call.results[0].shape or ())[-1]
    return scope.has_symbols(length) and any(part.op in (MIN, MAX) for part in postorder([length]))


def is_dynamic_pool(call: Call) -> bool:
    """Returns whether `call` is an adaptive pooling whose windows depend on a symbolic size."""
    if call.target not in ADAPTIVE_POOLS:
        return False
    pairs = [*zip(call.leaves[0].shape, call.results[0].shape or ())][
        -ADAPTIVE_POOLS[call.target] :
    ]
    is_mean = len(call.results) == 1 and all(count is ONE for _, count in pairs)
    return not is_mean and any(size.op != CONST for pair in pairs for size in pair)


def is_any_of_empty(call: Call, scope: Scope) -> bool:
    """Returns whether `call` is an `any` of a tensor that may be empty in `scope`."""
    if call.target not in (aten.any.default, aten.any.dim):
        return False
    return not all(scope.can_prove(size > 0) for size in call.leaves[0].shape)


def is_portable_call(node: Node, scope: Scope) -> bool:
    """Returns whether torch's own trace of `node` is right in each runtime, at the sizes `scope`.

    ExecuTorch misplaces the results of a cond and the inputs of a scan. It and ONNX differ from
    Python for a negative operand of `//` or `%`, and ONNX rounds floats to single precision.
    Its `any` of no elements is true.
    Inductor computes slices, diagonals and adaptive windows as at the example.
    """
    if isinstance(node, Call) and (
        str(node.target) in ("cond", "scan")
        or clamp_slice(node, scope) is not node
        or is_uneven_diagonal(node, scope)
        or is_dynamic_pool(node)
        or is_any_of_empty(node, scope)
    ):
        return False
    for part in postorder([x for x in node.arguments if isinstance(x, Expr)]):
        is_division = part.op in (DIV, MOD) and scope.has_symbols(part)
        if is_division and not all(scope.can_prove(operand >= 0) for operand in part.args):
            return False
        if is_rounded_float(part):
            return False
    return True
