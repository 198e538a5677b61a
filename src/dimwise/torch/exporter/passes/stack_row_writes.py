"""Turns a loop that writes one row of a tensor per iteration into one that stacks the rows.

    loop i < n: copy_(select(out, 0, i), f(i))    becomes    rows = (loop i < n: yield f(i))
                                                             copy_(out, rows)

Otherwise each iteration would copy the whole tensor. Precondition: the body reaches the tensor only
through one window, which is within bounds and does not overlap that of another iteration.
"""

from typing import Any

import torch

from dimwise import Expr
from dimwise.expr.node import CONST, ONE, ZERO
from dimwise.torch.exporter.analysis.aliasing import (
    Storages,
    is_conditional_copy,
    list_written_values,
)
from dimwise.torch.exporter.analysis.liveness import list_free_values
from dimwise.torch.exporter.analysis.windows import Window, read_window
from dimwise.torch.exporter.ir.nodes import Block, Call, Conditional, Loop, Node, Value, walk_nodes
from dimwise.torch.exporter.ir.rewriting import (
    Substitution,
    TensorType,
    aten,
    create_call,
    create_filled,
)
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.passes.gather_windows import (
    copy_origin,
    create_window_copy,
    find_derived_views,
    is_plain_view,
)


def stack_row_writes(block: Block) -> None:
    """Rewrites each loop in the program `block` that meets the precondition for some tensor."""
    _rewrite_block(block, block)


def _rewrite_block(block: Block, program: Block) -> None:
    """Rewrites the loops of `block`, which is in `program`, innermost first."""
    nodes: list[Node] = []
    for node in block.nodes:
        for inner in node.blocks:
            _rewrite_block(inner, program)
        before, after = list[Node](), list[Node]()
        if isinstance(node, Loop) and node.trip_count is not None and list_written_values([node]):
            find_base = Storages(program.nodes).find_base
            writers = {find_base(value): call for call, value in list_written_values([node])}
            outer = {find_base(value) for value in list_free_values([node.body])}
            for base, writer in writers.items():
                if base in outer and base not in node.carries:
                    before += _hoist_views(node, base, find_base, block.scope)
                    after += copy_origin(_stack_rows(node, base, find_base), writer)
        nodes += [*before, node, *after]
    block.nodes = nodes


def _hoist_views(loop: Loop, base: Value, find_base: Any, scope: Scope) -> list[Call]:
    """Removes from `loop` the views of `base` that are invariant in `scope`; returns the distinct.

    `find_base` maps a value to its base.
    """
    hoisted: dict[Any, Call] = {}
    for node in list(loop.body.nodes):
        if not isinstance(node, Call) or not is_plain_view(node):
            continue
        source, *others = node.leaves
        is_outer = find_base(source) is base and source in list_free_values([loop.body])
        if is_outer and all(
            scope.has_symbols(x) if isinstance(x, Expr) else not isinstance(x, Value)
            for x in others
        ):
            first = hoisted.setdefault(
                (node.target, source, str(others), str(node.structure)), node
            )
            loop.body.nodes.remove(node)
            Substitution(dict(zip(node.results, first.results))).replace_in_block(loop.body)
    return list(hoisted.values())


def _find_only_window(loop: Loop, source: Value) -> tuple[Window, list[Call]] | None:
    """Returns the window of `source` that the body of `loop` views, and the calls that view it.

    Returns None if the body uses `source` in any other way.
    """
    body, nodes = loop.body, list(walk_nodes(loop.body.nodes))
    blocks = [body, *(block for node in nodes for block in node.blocks)]
    users: list[Any] = [node for node in nodes if any(x is source for x in node.arguments)]
    windows = [read_window(user, body.scope) for user in users]
    if not windows or any(x is source for block in blocks for x in block.results):
        return None
    # `==` on expressions builds a predicate.
    keys = {None if window is None else tuple(map(id, window)) for window in windows}
    derived = [call for user in users for call in find_derived_views(user, body.nodes)]
    if len(keys) > 1 or windows[0] is None or any(map(is_conditional_copy, derived)):
        return None
    return windows[0], users


def _find_stride(loop: Loop, window: Window) -> int | None:
    """Returns the offset of `window` per iteration of `loop`; None if the precondition fails."""
    scope, index = loop.body.scope, loop.index
    length = ONE if window.length is None else window.length
    if not scope.has_symbols(window.start) or index in set(length.free_symbols):
        return None
    stride = scope.simplify_expression(window.start.substitute({index: index + 1}) - window.start)
    if stride.op != CONST or window.step != 1:
        return None
    claims = window.start >= 0, window.start + length <= window.extent, length <= abs(stride.const)
    return stride.const if stride.const and all(map(scope.can_prove, claims)) else None


def _stack_rows(loop: Loop, base: Value, find_base: Any) -> list[Call]:
    """Makes `loop` stack the rows that it writes to `base`, if it can. Returns calls to store them.

    `find_base` maps a value to its base.
    """
    body = loop.body
    sources = [value for value in list_free_values([body]) if find_base(value) is base]
    if len(sources) != 1 or (match := _find_only_window(loop, sources[0])) is None:
        return []
    window, views = match
    if (stride := _find_stride(loop, window)) is None or loop.trip_count is None:
        return []
    row = Value(views[0].results[0].example, views[0].results[0].shape)
    _remove_calls(body, views)
    Substitution({view.results[0]: row for view in views}).replace_in_block(body)
    if _is_overwritten(body, row):
        calls = [create_filled(row.shape or (), 0, row.example)]
        calls[0].results = [row]
    else:
        calls = create_window_copy(window, row)
    body.nodes[:0] = copy_origin(calls, views[0])
    body.results.append(row)
    loop.results.append(rows := Value(row.example, (loop.trip_count, *(row.shape or ()))))
    first = window._replace(start=window.start.substitute({loop.index: 0}))
    return _create_store(first, stride, rows)


def _remove_calls(block: Block, calls: list[Call]) -> None:
    """Removes `calls` from `block` and from its inner blocks."""
    block.nodes = [node for node in block.nodes if node not in calls]
    for node in block.nodes:
        if isinstance(node, Conditional) and any(n in calls for n in walk_nodes([node])):
            node.merged = None
        for inner in node.blocks:
            _remove_calls(inner, calls)


def _is_overwritten(block: Block, row: Value) -> bool:
    """Returns whether the first use of `row` in `block` always replaces all of its elements."""
    for node in block.nodes:
        uses = [x for x in (*node.arguments, *list_free_values(node.blocks)) if x is row]
        if uses:
            is_copy = isinstance(node, Call) and node.target is aten.copy_.default
            return is_copy and len(uses) == 1 and node.arguments[0] is row
    return False


def _create_store(first: Window, stride: int, rows: Value) -> list[Call]:
    """Returns calls that write the stacked `rows` to windows `stride` apart, from `first`."""
    calls: list[Call] = []
    source, dim = first.source, first.dim
    count, *shape = rows.shape or ()
    options = {"device": source.example.device}
    index_type = TensorType(torch.int64, source.example.device)

    def append_call(target: Any, args: Any, like: Any, result_shape: Any, **kwargs: Any) -> Value:
        """Appends `target(*args, **kwargs)`; returns its result, of `like` and `result_shape`."""
        calls.append(create_call(target, args, Value(like, tuple(result_shape)), **kwargs))
        return calls[-1].results[0]

    shape.insert(dim, count)
    rows = append_call(aten.movedim.int, (rows, 0, dim), rows.example, shape)
    if first.length is not None:
        shape[dim : dim + 2] = [count * first.length]
        rows = append_call(aten.flatten.using_ints, (rows, dim, dim + 1), rows.example, shape)
    length = ONE if first.length is None else first.length
    if first.start is ZERO and shape[dim] is first.extent and length.op == CONST:
        return [*calls, create_call(aten.copy_.default, (source, rows), None)]
    index = append_call(aten.arange.default, (count,), index_type, [count], **options)
    index = append_call(aten.mul.Tensor, (index, stride), index_type, [count])
    index = append_call(aten.add.Tensor, (index, first.start), index_type, [count])
    if first.length is not None:
        offsets = append_call(aten.arange.default, (length,), index_type, [length], **options)
        index = append_call(aten.unsqueeze.default, (index, 1), index_type, [count, ONE])
        index = append_call(aten.add.Tensor, (index, offsets), index_type, [count, length])
        index = append_call(aten.flatten.using_ints, (index,), index_type, [shape[dim]])
    return [*calls, create_call(aten.index_copy_.default, (source, dim, index, rows), None)]
