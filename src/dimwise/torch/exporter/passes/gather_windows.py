"""Replaces the views in a loop's body whose offset changes between iterations by copies.

    row = select(x, 0, i)    becomes    row = squeeze(index_select(x, 0, full([1], i)), 0)

A view needs its offset as a Python integer, with which torch's scan has no gradient and does not
reach ExecuTorch. If the body writes to `x`, each use of `row` reads it anew, and each write to it
is followed by an `index_copy_`.
"""

from dataclasses import replace
from typing import Any

import torch

from dimwise import Expr
from dimwise.expr.node import ONE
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
    is_metadata_mutation,
)
from dimwise.torch.exporter.ir.scopes import Scope


def gather_windows(block: Block) -> None:
    """Rewrites the body of each loop in the program `block`."""
    _visit_block(block, block.scope, is_in_loop=False)


def _visit_block(block: Block, sizes: Scope, *, is_in_loop: bool) -> None:
    """Rewrites `block` if it `is_in_loop`, and its inner blocks. `sizes` has the declared sizes."""
    for node in block.nodes:
        merged = [node.merged] if isinstance(node, Conditional) and node.merged else []
        for inner in node.blocks + merged:
            _visit_block(inner, sizes, is_in_loop=is_in_loop or isinstance(node, Loop))
    if is_in_loop:
        _BlockRewriter(block, sizes).rewrite_nodes()


def find_derived_views(call: Call, nodes: list[Node]) -> list[Call]:
    """Returns the calls in `nodes` whose results may alias that of `call`, directly or not."""
    values, derived = set(call.results), []
    for node in walk_nodes(nodes):
        if isinstance(node, Call) and any(node.leaves[leaf] in values for _, leaf in node.aliases):
            values.update(node.results)
            derived.append(node)
    return derived


def is_plain_view(call: Call) -> bool:
    """Returns whether `call` views its first argument at any strides, and does nothing else."""
    is_special = is_conditional_copy(call) or is_metadata_mutation(call.target)
    has_one_source = {leaf for _, leaf in call.aliases} == {0}
    return has_one_source and not (is_special or call.written or call.bindings)


def _find_dim_order(value: Value) -> list[int]:
    """Returns the dimensions of `value` from outermost to innermost, as in its trace."""
    dims, example = list(range(len(value.shape or ()))), value.example
    if not isinstance(example, torch.Tensor) or example.dim() != len(dims):
        return dims
    strides: list[Any] = [s if isinstance(s, int) else s.node.hint for s in example.stride()]
    has_gaps = None in strides or 0 in strides
    unit_dims = [dim for dim in dims if (value.shape or ())[dim] is ONE]
    order = sorted((d for d in dims if d not in unit_dims), key=lambda d: -(strides[d] or 0))
    return dims if has_gaps or order == sorted(order) else unit_dims + order


def create_window_copy(window: Window, result: Value) -> list[Call]:
    """Returns calls that define `result` as a copy of `window`, with its order of dimensions."""
    shape = list(window.source.shape or ())
    shape[window.dim] = ONE if window.length is None else window.length
    calls = [_create_index(window)]

    def append_call(target: Any, args: Any, result_shape: Any) -> Value:
        """Appends `target(*args)`, and returns its result, which has `result_shape`."""
        calls.append(create_call(target, args, Value(result.example, tuple(result_shape))))
        return calls[-1].results[0]

    value = append_call(
        aten.index_select.default, (window.source, window.dim, *calls[0].results), shape
    )
    if window.length is None:
        del shape[window.dim]
        value = append_call(aten.squeeze.dim, (value, window.dim), shape)
    if (order := _find_dim_order(result)) != sorted(order):
        permuted = [shape[dim] for dim in order]
        value = append_call(aten.permute.default, (value, order), permuted)
        value = append_call(aten.contiguous.default, (value,), permuted)
        append_call(aten.permute.default, (value, [*map(order.index, sorted(order))]), shape)
    calls[-1].results = [result]
    return calls


def _create_index(window: Window) -> Call:
    """Returns a call that computes the indices of `window` as a vector."""
    kind = TensorType(torch.int64, window.source.example.device)
    if window.length is None:
        return create_filled((ONE,), window.start, kind)
    args = window.start, window.start + window.length * window.step, window.step
    return create_call(
        aten.arange.start_step, args, Value(kind, (window.length,)), device=kind.device
    )


def _create_store(window: Window, copy: Value) -> list[Call]:
    """Returns calls that write `copy` to `window`."""
    calls = [_create_index(window)]
    if window.length is None:
        shape = [*(copy.shape or ())]
        shape.insert(window.dim, ONE)
        result = Value(copy.example, tuple(shape))
        calls.append(create_call(aten.unsqueeze.default, (copy, window.dim), result))
        copy = result
    args = window.source, window.dim, *calls[0].results, copy
    return [*calls, create_call(aten.index_copy_.default, args, None)]


def copy_origin(calls: list[Call], origin: Node) -> list[Call]:
    """Gives `calls` the source location and the modes of `origin`, and returns them."""
    for call in calls:
        call.meta, call.modes = origin.meta, origin.modes
    return calls


class _BlockRewriter:
    """Rewrites the nodes of one block, apart from their own blocks."""

    def __init__(self, block: Block, sizes: Scope) -> None:
        """Prepares `block`. A symbol that `sizes` lacks is a loop index or depends on data."""
        self._block, self._sizes = block, sizes
        self._nodes: list[Node] = []
        self._postponed: dict[Value, Call] = {}
        """The call for each view of a written tensor that is computed at each use."""

    def _read_moving_window(self, node: Node) -> Window | None:
        """Returns the window of `node` if it depends on a loop index or on data."""
        if (window := read_window(node, self._block.scope)) is None:
            return None
        bounds = [window.start] if window.length is None else [window.start, window.length]
        return None if all(map(self._sizes.has_symbols, bounds)) else window

    def rewrite_nodes(self) -> None:
        """Replaces the nodes and the results of the block."""
        nodes = self._block.nodes
        find_base = Storages(nodes).find_base
        written = {find_base(value) for _, value in list_written_values(nodes)}
        for node in nodes:
            call: Any = node
            window = self._read_moving_window(node)
            if window is not None and find_base(window.source) not in written:
                self._nodes += copy_origin(create_window_copy(window, node.results[0]), node)
            elif (
                window is not None and all(map(is_plain_view, find_derived_views(call, nodes)))
            ) or (isinstance(node, Call) and node.aliases and node.leaves[0] in self._postponed):
                self._postponed.update(dict.fromkeys(node.results, call))
            else:
                self._append_node(node)
        substitution = Substitution()
        for result in self._block.results:
            self._compute_view(result, substitution, {})
        self._block.nodes = self._nodes
        self._block.results = list(map(substitution.replace_argument, self._block.results))

    def _append_node(self, node: Node) -> None:
        """Appends `node` after the postponed views that it reads, and stores those it writes."""
        substitution, windows = Substitution(), dict[Value, Window]()
        for argument in (*node.arguments, *list_free_values(node.blocks)):
            self._compute_view(argument, substitution, windows)
        targets = [node.leaves[index] for index in node.written] if isinstance(node, Call) else []
        substitution.replace_in_nodes([node])
        self._nodes.append(node)
        for view in targets:
            while view in self._postponed:
                if view in windows:
                    store = _create_store(windows[view], substitution.values[view])
                    self._nodes += copy_origin(store, node)
                view = self._postponed[view].leaves[0]

    def _compute_view(
        self, view: Value | Expr, substitution: Substitution, windows: dict[Value, Window]
    ) -> None:
        """Appends calls for a postponed `view`, and updates `substitution` and `windows`."""
        if (
            not isinstance(view, Value)
            or view not in self._postponed
            or view in substitution.values
        ):
            return
        original = self._postponed[view]
        for leaf in original.leaves:
            self._compute_view(leaf, substitution, windows)
        leaves = list(map(substitution.replace_argument, original.leaves))
        call = replace(original, leaves=leaves, results=[replace(x) for x in original.results])
        substitution.values.update(zip(original.results, call.results))
        if (window := self._read_moving_window(call)) is None:
            self._nodes.append(call)
        else:
            windows[view] = window
            self._nodes += copy_origin(create_window_copy(window, call.results[0]), call)
