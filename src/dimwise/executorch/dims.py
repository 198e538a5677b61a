"""Upper bounds for sizes in an exported graph, with errors in the terms of `torch.export`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph

from dimwise.shapes.errors import UnboundedError
from dimwise.shapes.sizes import collect_free_symbols, eval_upper_bound
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.facts import get_declared_ranges, to_finite_bound


def _substitute_static_sizes(size: Any) -> Any:
    """Returns `size` with each unbounded `Dim.AUTO` whose example is 0 or 1 at that example.

    Upstream torch makes such a dim static. The runtime rejects an input that exceeds the plan.
    """
    if not isinstance(size, torch.SymInt):
        return size
    node: Any = size.node
    env, expression = node.shape_env, node.expr
    examples = {
        symbol: example
        for symbol in expression.free_symbols
        if (example := tables.get_hints(env).get(symbol, 2)) in (0, 1)
        and to_finite_bound(tables.get_ranges(env)[symbol].upper) is None
        and symbol not in get_declared_ranges(env)
    }
    return env.create_symintnode(expression.xreplace(examples), hint=None) if examples else size


class DimBounds:
    """Bounds sizes that belong to `graph` or its bodies. Cached, as layers repeat their sizes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._cache: dict[tuple[Any, ...], int] = {}

    def compute_upper_bound(self, dims: Sequence[Any], tensor: str) -> int:
        """Returns the upper bound of the product of `dims`; an error names `tensor`."""
        key = tuple(dim if isinstance(dim, int) else dim.node.expr for dim in dims)
        if key not in self._cache:
            size = math.prod(dims)
            try:
                self._cache[key] = eval_upper_bound(_substitute_static_sizes(size))
            except UnboundedError as error:
                fixes = "; ".join(map(self._suggest_bound, error.symbols)) or str(error)
                message = f"cannot plan memory for {tensor!r}, whose size {size} is unbounded: "
                raise UnboundedError(message + fixes, error.symbols) from None
        return self._cache[key]

    def _suggest_bound(self, symbol: str) -> str:
        """Returns a message that locates the unbounded `symbol` and says how to bound it."""
        for node, axis, size in self._iterate_sizes():
            if symbol not in map(str, collect_free_symbols([size])):
                continue
            prefix = "" if axis is None else f"dim {axis} of "
            if node.op == "placeholder":
                return (
                    f"{prefix}input {node.name!r} ({size}) has no maximum: "
                    "give it one in dynamic_shapes, as in Dim('n', max=1024) or Dim.AUTO(max=1024)"
                )
            return (
                f"{prefix}{node.name!r} ({size}) depends on data and has no maximum: "
                "give it one in the model, as in torch._check(n <= 1024)"
            )
        return f"{symbol} has no maximum: give it one, as in torch._check(n <= 1024)"

    def _iterate_sizes(self) -> Iterator[tuple[torch.fx.Node, int | None, Any]]:
        """Yields `(node, axis, size)` in graph order; `axis` is None for a node that is a size."""
        for node in self._graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                yield node, None, value
            elif isinstance(value, torch.Tensor):
                yield from ((node, axis, size) for axis, size in enumerate(value.shape))
