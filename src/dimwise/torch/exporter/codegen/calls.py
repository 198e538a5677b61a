"""Emits the calls of the IR, with tensors in place of the numbers that are read from data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.scan import scan_op
from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.expr import node as ops
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.analysis.portability import is_any_of_empty, is_dynamic_pool
from dimwise.torch.exporter.analysis.slice_bounds import (
    clamp_slice,
    compute_slice_gap,
    read_slice_arguments,
)
from dimwise.torch.exporter.codegen.adaptive_pools import emit_adaptive_pool
from dimwise.torch.exporter.codegen.graphs import EmissionConflict, GraphBuilder, get_example
from dimwise.torch.exporter.codegen.loop_inputs import copy_viewed_inputs
from dimwise.torch.exporter.codegen.scalar_tensors import (
    EXACT_DTYPES,
    TENSOR_OVERLOADS,
    cast_tensor,
)
from dimwise.torch.exporter.ir.nodes import Call, Modes, Value
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.tracing.recorder import enter_autocast, exit_autocast, get_storage_id


def _emit_on_tensors(builder: GraphBuilder, call: Call) -> Any:
    """Returns the node for `call` with tensors for its numbers from data; or None."""
    leaves = [builder.localize(x) if isinstance(x, Expr) else x for x in call.leaves]
    if not any(map(builder.has_scalar_tensors, leaves)):
        return None
    (first, *others), kwargs = pytree.tree_unflatten(leaves, call.structure)
    result = (call.results or call.leaves)[0]
    if call.target in TENSOR_OVERLOADS and isinstance(first, Value):
        if not builder.has_scalar_tensors(number := others[0]) or number.sort == ops.BOOL:
            return None
        operand = builder.get_value(first)
        dtype = torch.result_type(get_example(operand), 1.0 if number.sort == ops.FLOAT else 1)
        if dtype not in EXACT_DTYPES or any(isinstance(x, Expr) for x in call.leaves[2:]):
            return None
        scalar = cast_tensor(builder.call, builder.compute_tensor(number), dtype)
        return builder.call(TENSOR_OVERLOADS[call.target], operand, scalar, *others[1:], **kwargs)
    if call.target not in (aten.full.default, aten.arange.start, aten.arange.start_step):
        return None
    if call.bindings:
        return None
    shape, example = [*map(builder.get_argument, result.shape or ())], result.example
    if call.target is aten.full.default:
        return builder.fill_tensor(shape, as_expr(others[0]), example.dtype, example.device)
    start, step = as_expr(first), as_expr(others[1] if len(others) > 1 else 1)
    if (start.sort, step.sort) != (ops.INT, ops.INT):
        return None
    node = builder.call(aten.arange.default, *shape, device=example.device)
    if step is not ops.ONE:
        node = builder.call(aten.mul.Tensor, node, builder.compute_tensor(step))
    node = builder.call(aten.add.Tensor, node, builder.compute_tensor(start))
    return cast_tensor(builder.call, node, example.dtype)


def _emit_gathered_slice(builder: GraphBuilder, call: Call) -> Any:
    """Returns a copy for the clamped slice `call` if only the example makes it whole; or None."""
    build, gap = builder.build, compute_slice_gap(call)
    if gap is None or call.results[0] in build.written_views:
        return None
    gap = builder.localize(gap)
    if build.symbols.evaluate_hint(gap) != 0 or build.scope.can_prove(gap == 0):
        return None
    operand, dim, start, _, _ = read_slice_arguments(call)
    shape, node = operand.shape, builder.get_value(operand)
    if not build.scope.can_prove(builder.localize(shape[dim]) > 0):
        return None  # ExecuTorch and Inductor reject an `index_select` on an empty dimension.
    first = builder.localize(as_expr(0 if start is None else start))
    first = first if build.scope.can_prove(first >= 0) else first + builder.localize(shape[dim])
    length = builder.get_argument((call.results[0].shape or ())[dim])
    index = builder.call(aten.arange.default, length, device=get_example(node).device)
    index = builder.call(aten.add.Tensor, index, builder.compute_size(first))
    return builder.call(aten.index_select.default, node, dim, index)


def emit_call(builder: GraphBuilder, call: Call) -> None:
    """Emits `call` into `builder`."""
    if call.target in (aten.item.default, aten._local_scalar_dense.default) and call.bindings:
        builder.bind_scalar(next(iter(call.bindings)), builder.get_value(call.leaves[0]))
        return
    if is_dynamic_pool(call):
        builder.bind_results(call, emit_adaptive_pool(builder, call))
        return
    call = clamp_slice(call, builder.build.scope, builder.localize)
    if (node := _emit_on_tensors(builder, call) or _emit_gathered_slice(builder, call)) is None:
        leaves = map(builder.get_argument, call.leaves)
        args, kwargs = pytree.tree_unflatten(leaves, call.structure)
        if (
            builder.parent is not None
            and str(call.target).startswith("aten._foreach_")
            and call.written
        ):
            _emit_list_write(builder, call.target, args, kwargs)
            return
        if call.target is scan_op:
            node = _emit_scan(builder, *args)
        elif is_any_of_empty(call, builder.build.scope):
            node = _emit_any(builder, call.results[0].example.dtype, *args, **kwargs)
        else:
            node = builder.call(call.target, *args, **kwargs)
    indices = range(len(call.results))
    builder.bind_results(
        call, [builder.get_item(node, i) if call.returns_list else node for i in indices]
    )
    if call.written and isinstance(node.meta["val"], torch.Tensor) and not call.results:
        builder.values[call.leaves[call.written[0]]] = node


def _emit_any(
    builder: GraphBuilder, dtype: Any, operand: fx.Node, dim: Any = None, keepdim: bool = False
) -> Any:
    """Returns `operand.any(dim, keepdim)`, of `dtype`, from a count, which is 0 for no elements."""
    flags = cast_tensor(builder.call, cast_tensor(builder.call, operand, torch.bool), torch.int64)
    dims = [*range(get_example(operand).dim())] if dim is None else [dim]
    count = builder.call(aten.sum.dim_IntList, flags, dims, keepdim)
    return cast_tensor(builder.call, builder.call(aten.gt.Scalar, count, 0), dtype)


def _emit_scan(builder: GraphBuilder, subgraph: Any, initial: Any, rows: Any, extras: Any) -> Any:
    """Returns the model's own scan of `subgraph` over `rows`, in a form that is safe to lower.

    ExecuTorch keeps a carry at its maximum size, and would broadcast a size of 1 to that. A view
    with the sizes of its `initial` value, which join the inputs `extras`, makes it raise instead.
    """
    body: Any = builder.root.get_submodule(subgraph.target)
    graph, extras = body.graph, list(extras)
    inputs = graph.find_nodes(op="placeholder")
    last = inputs[-1]
    for carry, value in zip(inputs, initial):
        shape: list[Any] = list(get_example(value).shape)
        for dim in (dim for dim, size in enumerate(shape) if isinstance(size, torch.SymInt)):
            extras.append(builder.call(aten.sym_size.int, value, dim))
            with graph.inserting_after(last):
                last = shape[dim] = graph.placeholder(f"{carry.name}_size_{dim}")
        if any(isinstance(size, fx.Node) for size in shape):
            with graph.inserting_after(last):
                view = graph.call_function(aten.view.default, (carry, shape))
            view.meta.update(builder.build.meta)
            carry.replace_all_uses_with(view, lambda user, view=view: user is not view)
    node = builder.call(scan_op, subgraph, initial, rows, tuple(extras))
    copy_viewed_inputs(graph, inputs[: len(initial)] + inputs[len(initial) + len(rows) :])
    body.recompile()
    return node


def _emit_list_write(builder: GraphBuilder, target: Any, args: Any, kwargs: Any) -> None:
    """Emits `target(*args, **kwargs)`, an in-place `_foreach`, which torch's cond rejects."""
    name, _, overload = target.__name__.partition(".")
    functional = getattr(getattr(aten, name.removesuffix("_")), overload)
    if len({get_storage_id(x) for x in get_example(args[0])}) < len(args[0]):
        raise EmissionConflict(f"{target} writes to tensors that share a storage")
    results = builder.call(functional, *args, **kwargs)
    for index, tensor in enumerate(args[0]):
        builder.call(aten.copy_.default, tensor, builder.get_item(results, index))


@contextmanager
def enter_modes(builder: GraphBuilder, modes: Modes) -> Iterator[None]:
    """Marks where `modes` start and end around the block, for torch's passes to wrap."""

    def mark(target: Any, *args: Any) -> fx.Node:
        """Returns a new marker that calls `target` with `args`."""
        node = builder.graph.call_function(target, args)
        node.meta.update(builder.build.meta, val=None)
        return node

    with ExitStack() as stack:
        for mode in modes:
            if len(mode) == 1:
                mark(torch._C._set_grad_enabled, *mode)
                stack.callback(mark, torch._C._set_grad_enabled, builder.build.is_grad_enabled)
            else:
                stack.enter_context(torch.autocast(*mode))
                stack.callback(mark, exit_autocast, mark(enter_autocast, *mode))
        yield
