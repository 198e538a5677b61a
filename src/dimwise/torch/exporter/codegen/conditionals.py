"""Emits a conditional as straight-line code if torch allows, and else as a tree of conds."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.cond import _merge_output, cond_op

import dimwise as dw
from dimwise import Expr
from dimwise.expr.node import AND, CONST, INT, NE, ONE
from dimwise.torch.exporter.analysis.liveness import list_free_values, list_uses
from dimwise.torch.exporter.codegen.graphs import EmissionConflict, GraphBuilder, get_example
from dimwise.torch.exporter.codegen.stand_ins import iterate_stand_ins
from dimwise.torch.exporter.ir.nodes import Block, Conditional, create_symbol, walk_nodes
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.sizes import find_separating_test
from dimwise.torch.exporter.ir.typical_sizes import list_computed_sizes
from dimwise.torch.exporter.tracing.recorder import get_storage_id

type EmitNodes = Callable[[GraphBuilder, list[Any]], None]
type Shape = list[Expr | None]
"""None is a size that only the data determines."""


def _is_flattened(shape: Shape) -> bool:
    """Returns whether a cond must flatten a result of `shape` to avoid guards on its strides."""
    if any(size is None for size in shape):
        return False
    return not all(size is not None and size.op == CONST and size.const > 1 for size in shape[1:])


def list_operands(
    builder: GraphBuilder, children: Iterable[GraphBuilder]
) -> dict[fx.Node, fx.Node]:
    """Returns, for each node of `builder` that `children` use, one that shares no storage."""
    used = [outer for child in children for outer, inner in child.captured.items() if inner.users]
    operands, storages = {}, set()
    for outer in dict.fromkeys(used):
        storage = get_storage_id(outer.meta["val"])
        is_shared = storage in storages and isinstance(outer.meta["val"], torch.Tensor)
        operands[outer] = builder.call(aten.clone.default, outer) if is_shared else outer
        storages.add(storage)
    return operands


def add_cond(builder: GraphBuilder, predicate: Any, sides: Sequence[GraphBuilder]) -> fx.Node:
    """Returns a cond in `builder` on `predicate`, whose true and false `sides` are complete."""
    operands = list_operands(builder, sides)
    subgraphs = [
        builder.add_subgraph(stem, side.finish_subgraph([*map(side.capture, operands)]))
        for stem, side in zip(("true_graph", "false_graph"), sides)
    ]
    try:
        pairs = zip(*(get_example(side.graph.output_node().args[0]) for side in sides))
        examples = tuple(_merge_output(left, right, left.fake_mode) for left, right in pairs)
    except Exception as error:
        raise EmissionConflict(f"the results of the arms differ: {error}") from error
    args = predicate, *subgraphs, tuple(operands.values())
    return builder.add_node(cond_op, args, {}, examples)


def rebind_data_symbols(child: GraphBuilder, block: Block) -> None:
    """Gives `child` its own symbol for each outer data symbol that `block` uses.

    torch would believe in the outer graph what the block asserts of an outer symbol.
    """
    nodes, scope = list(walk_nodes(block.nodes)), child.build.scope
    arguments = [
        block.condition,
        *list_free_values([block]),
        *(x for node in nodes for x in node.arguments),
    ]
    inner = {symbol for node in nodes for symbol in (*node.bindings, getattr(node, "index", None))}
    uses = [s for s in dict.fromkeys(list_uses(arguments)) if isinstance(s, Expr) and s.sort == INT]
    symbols = [symbol for symbol in uses if symbol not in scope.ranges and symbol not in inner]
    facts = [fact for fact in child.checks if any(s in set(symbols) for s in fact.free_symbols)]
    for symbol in symbols:
        outer = child.localize(symbol)
        example = get_example((child.parent or child).compute_size(outer))
        if (tensor := child.find_scalar_tensor(outer)) is None:
            tensor = child.call(
                aten.full.default, [], child.compute_size(outer), dtype=torch.int64, device="cpu"
            )
        child.stand_ins[symbol] = create_symbol("u")
        child.bind_scalar(child.stand_ins[symbol], tensor)
        if isinstance(example, torch.SymInt):
            bounds = child.build.symbols.env.bound_sympy(example.node.expr)
            facts[:0] = [symbol >= int(bounds.lower)] if bounds.lower.is_Integer else []
            facts[:0] = [symbol <= int(bounds.upper)] if bounds.upper.is_Integer else []
    for fact in facts:
        if all(symbol in scope.ranges or symbol in set(symbols) for symbol in fact.free_symbols):
            child.emit_check(fact, "the condition of a branch")


class _CondEmitter:
    """Emits the conds of one conditional."""

    def __init__(self, builder: GraphBuilder, node: Conditional, emit_nodes: EmitNodes) -> None:
        """Prepares `node` in `builder`. `emit_nodes` emits the nodes of an arm."""
        self._node, self._emit_nodes, self._build = node, emit_nodes, builder.build
        self._shapes: list[Shape] = []
        for value in node.results:
            shape = [
                None if size in node.bindings else builder.localize(size)
                for size in value.shape or ()
            ]
            self._shapes.append([shape[dim] for dim in value.dim_order or range(len(shape))])
        for size in (size for shape in self._shapes for size in shape if size is not None):
            builder.compute_size(size)  # so that both sides use the same symbols
        cond = self._emit_cond(builder, node.arms)
        results = []
        for index, (value, shape) in enumerate(zip(node.results, self._shapes)):
            result = builder.get_item(cond, index)
            if _is_flattened(shape):
                sizes = [builder.compute_size(size) for size in shape if size is not None]
                result = builder.call(aten.view.default, result, sizes)
            results.append(builder.permute_tensor(result, value.dim_order, is_inverse=True))
        builder.bind_results(node, results)

    def _split_arms(self, arms: list[Block]) -> tuple[Expr, list[Block], list[Block]]:
        """Returns a test, and the about equally many of `arms` in which it holds and fails."""
        if self._node.is_on_data:
            return arms[0].condition, arms[:1], arms[1:]
        facts = [
            f
            for arm in arms
            for f in (arm.condition.args if arm.condition.op == AND else [arm.condition])
        ]
        halves = [
            [arm for arm in arms if arm.scope.can_prove(fact)] for fact in facts if len(arms) > 3
        ]
        included = min(
            [*halves, arms[: len(arms) // 2]], key=lambda half: abs(2 * len(half) - len(arms))
        )
        excluded = [arm for arm in arms if arm not in included]
        test = find_separating_test(included, excluded, self._build.scope)
        return (~test, excluded, included) if test.op == NE else (test, included, excluded)

    def _emit_cond(self, builder: GraphBuilder, arms: list[Block]) -> fx.Node:
        """Returns the cond in `builder` that runs one of `arms`."""
        test, *groups = self._split_arms(arms)
        meta = self._build.meta
        sides = [self._emit_side(builder, group) for group in groups]
        self._build.meta = meta
        return add_cond(builder, builder.compute_test(test), sides)

    def _emit_side(self, builder: GraphBuilder, arms: list[Block]) -> GraphBuilder:
        """Returns the subgraph of `builder` that runs one of `arms`."""
        if len(arms) > 1:
            side = GraphBuilder(self._build, builder)
            cond = self._emit_cond(side, arms)
            side.set_results([side.get_item(cond, index) for index in range(len(self._shapes))])
            return side
        (arm,), build = arms, self._build
        conflict = EmissionConflict()
        candidates = iterate_stand_ins(arm, build.scope, build.symbols.point)
        for stand_ins in self._rank_stand_ins(builder, arm, candidates):
            for is_rebinding in False, True:
                side = GraphBuilder(build, builder)
                side.stand_ins.update(stand_ins)
                try:
                    with side.undo_on_conflict():
                        return self._emit_arm(side, arm, is_rebinding)
                except EmissionConflict as error:
                    conflict = error
                if build.symbols.env.unbacked_symint_counter == 0:
                    break
        raise conflict

    def _rank_stand_ins(
        self, builder: GraphBuilder, arm: Block, candidates: Iterable[dict[Expr, Expr]]
    ) -> Any:
        """Yields `candidates` for `arm` in `builder`; those with a size hint below 2 are last."""
        sizes = list_computed_sizes(arm) + [
            size for value in list_free_values([arm]) for size in value.shape or ()
        ]
        postponed, seen = [], []
        for stand_ins in candidates:
            if (identity := {k: id(v) for k, v in stand_ins.items()}) in seen:
                continue
            seen.append(identity)
            local = [
                size.substitute(builder.stand_ins | stand_ins) for size in sizes if size.op != CONST
            ]
            hints = [self._build.symbols.evaluate_hint(size) for size in local if size.op != CONST]
            if any(hint is not None and hint < 2 for hint in hints):
                postponed.append(stand_ins)
            else:
                yield stand_ins
        yield from postponed

    def _emit_arm(self, side: GraphBuilder, arm: Block, is_rebinding: bool) -> GraphBuilder:
        """Emits `arm` into `side`, with `is_rebinding` on its own data symbols. Returns `side`."""
        if not self._build.scope.has_symbols(arm.condition):
            side.checks += arm.condition.args if arm.condition.op == AND else [arm.condition]
        if is_rebinding:
            rebind_data_symbols(side, arm)
        self._emit_nodes(side, arm.nodes)
        results = []
        for value, result, shape in zip(arm.results, self._node.results, self._shapes):
            original = side.permute_tensor(side.get_value(value), result.dim_order)
            node = side.resize_tensor(original, shape)
            if node is original or not torch._prims_common.is_contiguous_or_false(node.meta["val"]):
                node = side.call(aten.clone.default, node, memory_format=torch.contiguous_format)
            if _is_flattened(shape):
                node = side.call(
                    aten.view.default, node, [side.compute_size(dw.prod([ONE, *shape]))]
                )
            results.append(node)
        side.set_results(results)
        return side


def emit_conditional(builder: GraphBuilder, node: Conditional, emit_nodes: EmitNodes) -> None:
    """Emits `node` into `builder`. `emit_nodes` emits the nodes of an arm."""
    scope = builder.build.scope
    decided = [arm for arm in node.arms if scope.can_prove(arm.condition)]
    for block in decided[:1] + ([node.merged] if node.merged else []):
        with suppress(EmissionConflict), builder.undo_on_conflict():
            emit_nodes(builder, block.nodes)
            results = []
            for value, result in zip(block.results, node.results):
                ordered = builder.permute_tensor(builder.get_value(value), result.dim_order)
                if (
                    not torch._prims_common.is_contiguous_or_false(ordered.meta["val"])
                    and result.dim_order
                ):
                    ordered = builder.call(aten.contiguous.default, ordered)
                results.append(builder.permute_tensor(ordered, result.dim_order, is_inverse=True))
            builder.bind_results(node, results)
            return
    possible = [arm for arm in node.arms if not scope.can_prove(~arm.condition)]
    _CondEmitter(builder, node if len(possible) < 2 else replace(node, arms=possible), emit_nodes)
