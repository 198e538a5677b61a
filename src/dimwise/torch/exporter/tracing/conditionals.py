"""Builds the IR for the runs of a region: their common prefix, and conditionals for the rest."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import torch

import dimwise as dw
from dimwise import Expr
from dimwise.expr.node import BOOL, FLOAT
from dimwise.expr.operators import as_expr
from dimwise.expr.traversal import postorder
from dimwise.torch.domain.worklist import get_guard_lines
from dimwise.torch.exporter.ir.nodes import (
    Binding,
    Block,
    Call,
    Check,
    Conditional,
    Node,
    Value,
    create_symbol,
    walk_nodes,
)
from dimwise.torch.exporter.ir.rewriting import (
    Substitution,
    TensorType,
    aten,
    create_call,
    create_filled,
)
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.sizes import find_common_size, unify_sizes
from dimwise.torch.exporter.tracing.merging import FILLER, MergeConflict
from dimwise.torch.exporter.tracing.search import Arm
from dimwise.torch.exporter.tracing.state import Run

_MAX_SIZE_OPERATIONS = 400
"""A size whose formula has more operations becomes data. Each branch can double that number."""
_ZERO = as_expr(0)


def _count_operations(expression: Expr) -> int:
    """Returns the number of operations in `expression` as a tree, which is how torch stores it."""
    counts: dict[Expr, int] = {}
    for part in postorder([expression]):
        counts[part] = 1 + sum(counts[arg] for arg in part.args)
    return counts[expression]


def store_scalar(block: Block, value: Expr) -> Value:
    """Appends to `block` a tensor with no dimensions that holds `value`, and returns it."""
    kind = TensorType(torch.float64 if value.sort == FLOAT else torch.int64, torch.device("cpu"))
    block.nodes.append(
        create_filled((), dw.where(value, 1, 0) if value.sort == BOOL else value, kind)
    )
    return block.nodes[-1].results[0]


def load_scalar(nodes: list[Node], tensor: Value, sort: int) -> Expr:
    """Appends to `nodes` a read of what `store_scalar` wrote to `tensor`, of `sort`."""
    symbol = create_symbol("u", is_real=sort == FLOAT)
    nodes.append(create_call(aten.item.default, (tensor,), Value(None, None)))
    nodes[-1].bindings[symbol] = Binding(0, None)
    return symbol == 1 if sort == BOOL else symbol


def _is_same_node(node: Node, other: Node, substitution: Substitution) -> bool:
    """Returns whether the call or check `node` is `other`, after `substitution`."""
    pairs = zip(map(substitution.replace_argument, node.arguments), other.arguments)
    return (
        Substitution().map_results(node, other)
        and len(node.arguments) == len(other.arguments)
        and all(
            a is b or (not isinstance(a, (Value, Expr)) and repr(a) == repr(b)) for a, b in pairs
        )
    )


class _Join:
    """Creates the results of one conditional from those of its arms."""

    def __init__(self, node: Conditional, scope: Scope) -> None:
        """Takes over the results of the arms of `node`, which is in `scope`."""
        self._node, self._scope = node, scope
        self.nodes: list[Node] = [node]
        inner = [n for arm in node.arms for n in walk_nodes(arm.nodes)]
        self._local = {item for n in inner for item in (*n.results, *n.bindings)}
        self._sizes: dict[tuple[Any, ...], Expr] = {}
        columns = list(zip(*(arm.results for arm in node.arms)))
        for arm in node.arms:
            arm.results = []
        self.results = [self._join_column(column) for column in columns]

    def _unify_sizes(self, sizes: Sequence[Any]) -> Expr | None:
        """Returns one expression for `sizes`, which has that of each arm or `FILLER`, or None."""
        column = [(arm, size) for arm, size in zip(self._node.arms, sizes) if size is not FILLER]
        if any(symbol in self._local for _, size in column for symbol in size.free_symbols):
            return None
        size = (
            find_common_size(column) if self._node.is_on_data else unify_sizes(column, self._scope)
        )
        return (
            size if size is not None and _count_operations(size) <= _MAX_SIZE_OPERATIONS else None
        )

    def _join_column(self, column: Sequence[Any]) -> Any:
        """Returns what the code after the conditional reads for the arms' `column`."""
        present = [item for item in column if item is not FILLER]
        if not present:
            return FILLER
        first = present[0]
        if all(isinstance(item, Expr) and item.sort == first.sort for item in present):
            if (size := self._unify_sizes(column)) is not None:
                return size
            arms = zip(self._node.arms, column)
            tensors = [item if item is FILLER else store_scalar(arm, item) for arm, item in arms]
            return load_scalar(self.nodes, self._add_result(tensors), first.sort)
        if not all(isinstance(item, Value) and item.shape is not None for item in present):
            if any(type(item) is not type(first) or repr(item) != repr(first) for item in present):
                raise MergeConflict("they differ in type or in their number of dimensions")
            return first
        if any(item.kind != first.kind for item in present):
            raise MergeConflict("they differ in type or in their number of dimensions")
        is_shared = first not in self._local and all(item is first for item in present)
        return first if is_shared else self._add_result(column)

    def _add_result(self, column: Sequence[Any]) -> Value:
        """Adds the result of the conditional that is one of the tensors in `column`."""
        node, first = self._node, next(item for item in column if item is not FILLER)
        shape = []
        for dim in range(len(first.shape)):
            sizes = tuple(item if item is FILLER else item.shape[dim] for item in column)
            if (key := tuple(map(id, sizes))) not in self._sizes:
                size = self._unify_sizes(sizes)
                if size is None:
                    node.bindings[size := create_symbol("u")] = Binding(len(node.results), dim)
                elif any(item is FILLER for item in column) and not self._scope.can_prove(
                    size >= 0
                ):
                    size = dw.max(size, 0) if self._scope.has_symbols(size) else size
                self._sizes[key] = size
            shape.append(self._sizes[key])
        for arm, item in zip(node.arms, column):
            if item is FILLER:
                filler_shape = tuple(_ZERO if size in node.bindings else size for size in shape)
                arm.nodes.append(create_filled(filler_shape, 0, first.example))
            arm.results.append(arm.nodes[-1].results[0] if item is FILLER else item)
        node.results.append(Value(first.example, tuple(shape)))
        return node.results[-1]


class ConditionalBuilder:
    """Combines runs, each of which ends with its row of `results`."""

    def __init__(
        self, results: Mapping[Run, list[Any]], site: Hashable, meta: dict[str, Any]
    ) -> None:
        """`site` and `meta` are for the new nodes. A run that is not in `results` raises."""
        self._results, self._site, self._meta = dict(results), site, meta

    def _join_blocks(
        self, blocks: list[Block], scope: Scope, lines: tuple[str, ...], *, is_on_data: bool
    ) -> Block:
        """Returns a block in `scope` with a conditional of `blocks`, which branches at `lines`."""
        node = Conditional(
            arms=blocks, lines=lines, site=self._site, is_on_data=is_on_data, meta=self._meta
        )
        join = _Join(node, scope)
        return Block(join.nodes, join.results, scope)

    def join_runs(self, arm: Arm) -> Block:
        """Returns the block for `arm`, in which its decisions are conditionals or checks."""
        for index, run in enumerate(arm.runs[1:]):
            previous, substitution = arm.runs[index], Substitution()
            shared_count = run.decisions[len(run.forced_values) - 1].position
            if not all(map(substitution.map_results, run.nodes[:shared_count], previous.nodes)):
                raise MergeConflict("the code before a branch on data does not repeat itself")
            run.nodes[:shared_count] = previous.nodes[:shared_count]
            substitution.replace_in_nodes(run.nodes[shared_count:])
            run.decisions = [
                d._replace(predicate=substitution.replace_argument(d.predicate))
                for d in run.decisions
            ]
            if run in self._results:
                self._results[run] = list(map(substitution.replace_argument, self._results[run]))
        block = self._build_subtree(arm.runs, 0, 0, arm.scope)
        block.condition = arm.condition
        return block

    def _build_subtree(self, runs: list[Run], depth: int, start: int, scope: Scope) -> Block:
        """Returns the block from node `start` on for `runs`, which share `depth` decisions."""
        first = runs[0]
        if depth == len(first.decisions):
            return Block(first.nodes[start:], list(self._results[first]), scope)
        position, line = first.decisions[depth].position, first.decisions[depth].line
        sides = [
            [run for run in runs if run.decisions[depth].value is value] for value in (True, False)
        ]
        blocks = []
        for side in sides:
            if any(run in self._results for run in side):
                blocks.append(self._build_subtree(side, depth + 1, position, scope))
                blocks[-1].condition = side[0].decisions[depth].predicate
        if len(blocks) == 2:
            block = self._join_blocks(blocks, scope, (line,), is_on_data=True)
            cast(Conditional, block.nodes[0]).location = first.decisions[depth].location
        else:
            (block,) = blocks
            failing = next(
                side[0] for side in sides if not any(run in self._results for run in side)
            )
            block.nodes.insert(0, self._create_check(block.condition, failing, line))
        return Block(first.nodes[start:position] + block.nodes, block.results, scope)

    def _create_check(self, predicate: Expr, failing: Run, line: str) -> Check:
        """Returns the check of `predicate` at `line`, without which the model runs `failing`."""
        message = f"{type(failing.error).__name__}: {failing.error} ({line})"
        return Check(predicate=predicate, message=message, meta=self._meta)

    def insert_checks(self, run: Run, failing: list[Run]) -> list[Node]:
        """Returns the nodes of `run` with a check against each of the `failing` runs."""
        nodes, values = list(run.nodes), [decision.value for decision in run.decisions]
        for depth, (position, predicate, value, line, _) in reversed([*enumerate(run.decisions)]):
            path = [*values[:depth], not value]
            other = next(r for r in failing if [d.value for d in r.decisions[: depth + 1]] == path)
            nodes.insert(position, self._create_check(predicate, other, line))
        return nodes

    def join_arms(self, arms: list[Arm], blocks: list[Block], scope: Scope) -> Block:
        """Returns one block in `scope` for `arms`, given their `blocks` from `join_runs`."""
        if len(blocks) == 1:
            return blocks[0]
        limit = min(run.unguarded_count or 0 for arm in arms for run in arm.runs)
        substitutions, prefix = [Substitution() for _ in blocks], []
        for nodes in zip(*(block.nodes[:limit] for block in blocks)):
            if not all(isinstance(node, (Call, Check)) for node in nodes):
                break
            if not all(_is_same_node(node, nodes[0], s) for node, s in zip(nodes, substitutions)):
                break
            prefix.append(nodes[0])
            for substitution, node in zip(substitutions, nodes):
                substitution.map_results(node, nodes[0])
        for substitution, block in zip(substitutions, blocks):
            del block.nodes[: len(prefix)]
            substitution.replace_in_block(block)
        lines = get_guard_lines(guard for arm in arms for guard in arm.guards)
        block = self._join_blocks(blocks, scope, lines, is_on_data=False)
        return Block(prefix + block.nodes, block.results, scope)
