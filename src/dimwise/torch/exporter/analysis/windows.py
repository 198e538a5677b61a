"""Reads `select`, `slice` and `narrow` as one kind of view: a window on one dimension."""

from typing import Any, NamedTuple

from torch.utils import _pytree as pytree

import dimwise as dw
from dimwise import Expr
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.ir.nodes import Call, Node, Value
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.scopes import Scope


class Window(NamedTuple):
    """The `length` elements of `source` along `dim`, `step` apart from `start` on."""

    source: Value
    dim: int
    start: Expr
    """An index from the beginning of the dimension."""
    length: Expr | None
    """None for one element, whose dimension is removed."""
    step: int

    @property
    def extent(self) -> Expr:
        """The size of `source` along `dim`."""
        return (self.source.shape or ())[self.dim]


def read_window(node: Node, scope: Scope) -> Window | None:
    """Returns the window that `node` views in `scope`, or None if it is another kind of node."""
    targets = aten.select.int, aten.slice.Tensor, aten.narrow.default
    if not isinstance(node, Call) or node.target not in targets or node.bindings:
        return None
    args, kwargs = pytree.tree_unflatten(node.leaves, node.structure)
    parameters = node.target._schema.arguments
    given: dict[str, Any] = {p.name: p.default_value for p in parameters}
    given |= {p.name: arg for p, arg in zip(parameters, args)} | dict(kwargs)
    source, step = given["self"], as_expr(given.get("step", 1))
    if step.free_symbols:
        return None
    dim = int(given["dim"]) % len(source.shape)
    offset, extent = given.get("index", given.get("start")), source.shape[dim]
    start = as_expr(0 if offset is None else offset)
    if not scope.can_prove(start >= 0):
        is_negative = scope.can_prove(start < 0)
        start = start + extent if is_negative else dw.where(start < 0, start + extent, start)
        if node.target is aten.slice.Tensor:  # A start past the end needs no clamp: it is not read.
            start = scope.simplify_expression(dw.max(start, 0))
    length = None if node.target is aten.select.int else (node.results[0].shape or ())[dim]
    return Window(source, dim, start, length, int(step))
