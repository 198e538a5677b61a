"""Takes each diagonal from a square view, since stock Inductor fixes which side is the shorter.

d = diagonal(x, 1)     becomes     k = the length of d
                                   d = diagonal(x[:k, 1 : 1 + k])
"""

from dataclasses import replace
from typing import Any

from torch.utils import _pytree as pytree

import dimwise as dw
from dimwise.torch.exporter.analysis.portability import is_uneven_diagonal
from dimwise.torch.exporter.ir.nodes import Block, Call, Node, Value
from dimwise.torch.exporter.ir.rewriting import aten, create_call


def _create_square_diagonal(
    result: Value, matrix: Value, offset: Any = 0, dim1: int = 0, dim2: int = 1
) -> list[Call]:
    """Returns the calls for `result`, the diagonal of `matrix` at `offset` in `dim1` and `dim2`."""
    calls, length = [], (result.shape or ())[-1]
    for dim, skipped in (dim1, -offset), (dim2, offset):
        shape = list(matrix.shape or ())
        start, shape[dim] = dw.min(dw.max(skipped, 0), shape[dim]), length
        view = Value(matrix.example, tuple(shape))
        calls.append(create_call(aten.slice.Tensor, (matrix, dim, start, start + length), view))
        matrix = view
    return [*calls, create_call(aten.diagonal.default, (matrix, 0, dim1, dim2), result)]


def square_diagonals(block: Block) -> None:
    """Rewrites the diagonals in `block` whose length is the lesser of two sizes."""
    nodes: list[Node] = []
    for node in block.nodes:
        for inner in node.blocks:
            square_diagonals(inner)
        if isinstance(node, Call) and is_uneven_diagonal(node, block.scope):
            args, kwargs = pytree.tree_unflatten(node.leaves, node.structure)
            calls = _create_square_diagonal(node.results[0], *args, **kwargs)
            nodes += [replace(call, meta=node.meta, modes=node.modes) for call in calls]
        else:
            nodes.append(node)
    block.nodes[:] = nodes
