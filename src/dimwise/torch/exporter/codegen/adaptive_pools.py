"""Emits adaptive pooling as gathers: stock Inductor compiles it for one size, with no check."""

from typing import Any

import torch
from torch import fx

import dimwise as dw
from dimwise import Expr
from dimwise.torch.exporter.analysis.portability import ADAPTIVE_POOLS
from dimwise.torch.exporter.codegen.graphs import GraphBuilder, get_example
from dimwise.torch.exporter.ir.nodes import Call
from dimwise.torch.exporter.ir.rewriting import aten


def _list_windows(builder: GraphBuilder, size: Expr, count: Expr, device: Any) -> tuple[Any, Any]:
    """Returns the indices of the `count` adaptive windows over `size`, and a mask of the padding.

    Both have a row for each window. A short row repeats its last index.
    """
    call = builder.call
    size_tensor, count_tensor = (
        builder.fill_tensor([], builder.localize(n), torch.int64, device) for n in (size, count)
    )

    def divide_down(dividend: fx.Node) -> Any:
        """Returns `dividend // count`."""
        return call(aten.div.Tensor_mode, dividend, count_tensor, rounding_mode="floor")

    rows = call(aten.arange.default, builder.get_argument(count), device=device)
    scaled = call(aten.mul.Tensor, call(aten.unsqueeze.default, rows, 1), size_tensor)
    last = divide_down(call(aten.sub.Tensor, call(aten.add.Tensor, scaled, size_tensor), 1))
    steps = call(aten.arange.default, builder.get_argument(size // count + 2), device=device)
    indices = call(aten.add.Tensor, divide_down(scaled), steps)
    return call(aten.minimum.default, indices, last), call(aten.gt.Tensor, indices, last)


def emit_adaptive_pool(builder: GraphBuilder, pool: Call) -> list[fx.Node]:
    """Returns the results of `pool` in `builder`: the averages, or the maxima and their indices.

    The dimensions are reduced from the last, so that of equal maxima the first is taken.
    """
    operand, results, dim_count = pool.leaves[0], pool.results, ADAPTIVE_POOLS[pool.target]
    call, node, shape = builder.call, builder.get_value(operand), operand.shape or ()
    example, is_average = get_example(node), len(results) == 1
    positions = None
    if not is_average:
        sizes = [builder.get_argument(size) for size in shape]
        area = builder.get_argument(dw.prod(shape[-dim_count:]))
        positions = call(aten.arange.default, area, device=example.device)
        positions = call(aten.view.default, positions, sizes[-dim_count:])
        positions = call(aten.expand.default, positions, sizes)
    elif example.element_size() < 4:
        node = call(aten._to_copy.default, node, dtype=torch.float32)
    for dim in range(len(shape) - 1, len(shape) - dim_count - 1, -1):
        count = (results[0].shape or ())[dim]
        indices, is_padding = _list_windows(builder, shape[dim], count, example.device)
        selection = [None] * dim + [indices]
        windows = call(aten.index.Tensor, node, selection)
        if positions is None:
            for _ in shape[dim + 1 :]:
                is_padding = call(aten.unsqueeze.default, is_padding, -1)
            masked = call(aten.masked_fill.Scalar, windows, is_padding, 0)
            lengths = call(aten.sum.dim_IntList, call(aten.logical_not.default, is_padding), [1])
            node = call(aten.div.Tensor, call(aten.sum.dim_IntList, masked, [dim + 1]), lengths)
        else:
            maximum = call(aten.max.dim, windows, dim + 1, True)
            candidates = call(aten.index.Tensor, positions, selection)
            chosen = call(aten.gather.default, candidates, dim + 1, builder.get_item(maximum, 1))
            node, positions = (
                call(aten.squeeze.dim, x, dim + 1) for x in (builder.get_item(maximum, 0), chosen)
            )
    if get_example(node).dtype != example.dtype:
        node = call(aten._to_copy.default, node, dtype=example.dtype)
    return [node] if positions is None else [node, positions]
