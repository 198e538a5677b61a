"""States the clamping of a slice's bounds in its arguments.

Without dimwise, Inductor decides whether `x[:8]` has 8 rows or all of them from the example, and
checks nothing. It keeps a `min` or `max` that the graph has, so `x[:min(n, 8)]` is right.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils import _pytree as pytree

import dimwise as dw
from dimwise import Expr
from dimwise.expr.node import CONST
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.analysis.aliasing import find_written_views
from dimwise.torch.exporter.ir.nodes import Block, Call, Node, walk_nodes
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.typical_sizes import list_computed_sizes

_DIM_POSITIONS = {aten.slice.Tensor: 1, aten.slice_copy.Tensor: 1, aten.slice_scatter.default: 2}
"""For each operator, the position of `dim`, which `start`, `end` and `step` follow."""
_DEFAULTS = {"dim": 0, "start": None, "end": None, "step": 1}


def read_slice_arguments(call: Call) -> tuple[Any, ...]:
    """Returns the operand, `dim`, `start`, `end` and `step` of the slice `call`."""
    args, kwargs = pytree.tree_unflatten(call.leaves, call.structure)
    given = dict(zip(_DEFAULTS, args[_DIM_POSITIONS[call.target] :])) | kwargs
    return args[0], *(_DEFAULTS | given).values()


def compute_slice_gap(node: Node) -> Expr | None:
    """Returns how many elements `node` leaves out if it slices an inner dimension; else None.

    Where that is 0 at the example, torch finds the view contiguous, and assumes it is always 0.
    """
    if not isinstance(node, Call) or node.target is not aten.slice.Tensor:
        return None
    operand, dim, _, _, step = read_slice_arguments(node)
    gap = as_expr(operand.shape[dim] - (node.results[0].shape or ())[dim])
    is_inner = dim % len(operand.shape) > 0 and type(step) is int and step == 1
    return gap if is_inner and gap.op != CONST else None


def list_generic_sizes(block: Block, scope: Scope) -> list[Expr]:
    """Returns the sizes that should exceed 1 at the example of `block`, a program over `scope`.

    Besides the computed ones they state that slices have a gap. A slice that clamps could need a
    large example for that, so it is gathered instead, unless the program writes through it.
    """
    written, sizes = find_written_views(block.nodes), list_computed_sizes(block)
    for node in walk_nodes(block.nodes):
        if (gap := compute_slice_gap(node)) is not None and isinstance(node, Call):
            if not scope.can_prove(gap == 0):
                is_view = node.results[0] in written or clamp_slice(node, scope) is node
                sizes += [gap + 1] * is_view
    return sizes


def clamp_slice(call: Call, scope: Scope, localize: Callable[[Expr], Expr] = as_expr) -> Call:
    """Returns `call`, or for a slice that clamps somewhere in `scope`, one that never does.

    `localize` maps a size of the IR to one of `scope`. Inductor keeps the clamps of a slice that
    depends on data, and torch guards on a bound whose sign is unknown, so those stay as they are.
    """
    if (position := _DIM_POSITIONS.get(call.target)) is None:
        return call
    operand, dim, start, end, step = read_slice_arguments(call)
    size = operand.shape[dim]
    is_open = end is None or (type(end) is int and end == sys.maxsize)
    bounds = [as_expr(0 if start is None else start), size if is_open else as_expr(end)]
    if all(n.op == CONST for n in (size, *bounds)) or not all(
        scope.has_symbols(localize(n)) for n in (size, *bounds)
    ):
        return call

    def is_proved(predicate: Expr) -> bool:
        """Returns whether `predicate` holds wherever the graph is traced."""
        return scope.can_prove(localize(predicate))

    if not all(is_proved(bound >= 0) or is_proved(bound < 0) for bound in bounds):
        return call
    first, last = (bound if is_proved(bound >= 0) else size + bound for bound in bounds)
    if is_proved(first >= 0) and is_proved(first <= last) and is_proved(last <= size):
        return call

    def clamp_index(index: Expr, lower: Expr) -> Expr:
        """Returns `index`, clamped to `lower` and the size."""
        index = index if is_proved(index >= lower) else dw.max(index, lower)
        return as_expr(index if is_proved(index <= size) else dw.min(index, size))

    first = clamp_index(first, as_expr(0))
    last = size if is_open else clamp_index(last, first)
    leaves, structure = pytree.tree_flatten(((*call.leaves[:position], dim, first, last, step), {}))
    return replace(call, leaves=leaves, structure=structure)
