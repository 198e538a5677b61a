"""Finds the values that share a storage, and the joins whose copies a later write would expose."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from dimwise.torch.exporter.ir.nodes import Block, Call, Conditional, Loop, Node, Value, walk_nodes
from dimwise.torch.exporter.ir.rewriting import aten

_CONDITIONAL_COPIES = (
    aten.contiguous,
    aten.reshape,
    aten.reshape_as,
    aten.flatten,
    aten.ravel,
    aten.to,
)


def is_conditional_copy(call: Call) -> bool:
    """Returns whether the strides of its operand decide if `call` returns a view or a copy."""
    return getattr(call.target, "overloadpacket", None) in _CONDITIONAL_COPIES


class Storages:
    """Maps each value to its base: the first value with which it may share a storage."""

    def __init__(self, nodes: list[Node], separate: Iterable[Call] = ()) -> None:
        """Analyzes `nodes`, as if the calls in `separate` always copied."""
        self.views: dict[Value, tuple[Call, Value]] = {}
        """For each view, the call that creates it and the value that it views."""
        excluded = set(separate)
        for node in walk_nodes(nodes):
            if isinstance(node, Call) and node not in excluded:
                for result_index, leaf_index in node.aliases:
                    self.views.setdefault(
                        node.results[result_index], (node, node.leaves[leaf_index])
                    )

    def find_base(self, value: Value) -> Value:
        """Returns the base of `value`."""
        while value in self.views:
            value = self.views[value][1]
        return value


def list_written_values(nodes: list[Node]) -> list[tuple[Call, Value]]:
    """Returns each call in `nodes` that writes in place, with the value that it writes."""
    calls = (node for node in walk_nodes(nodes) if isinstance(node, Call))
    return [(call, call.leaves[index]) for call in calls for index in call.written]


def find_written_views(nodes: list[Node]) -> set[Value]:
    """Returns the views in `nodes` whose storage one of `nodes` writes."""
    storages = Storages(nodes)
    bases = {storages.find_base(value) for _, value in list_written_values(nodes)}
    return {view for view in storages.views if storages.find_base(view) in bases}


class _CopyGraph:
    """The bases that are one storage in eager on some path, and two in the program."""

    def __init__(self, block: Block, layout_sites: Mapping[Value, Hashable]) -> None:
        """Analyzes `block`. `layout_sites` has the joins that make a value's strides uncertain."""
        calls = (
            node for node in walk_nodes(block.nodes) if isinstance(node, Call) and node.aliases
        )
        self._copies = {
            call: site
            for call in calls
            if is_conditional_copy(call) and (site := layout_sites.get(call.leaves[0]))
        }
        self._find_base = Storages(block.nodes, self._copies).find_base
        self.edges: dict[Value, list[tuple[Value, int, Hashable]]] = defaultdict(list)
        """For each base: another one, the time from which they are linked, and the join."""
        self.writes: list[tuple[Value, int]] = []
        self.last_reads: dict[Value, float] = {}
        self._definitions: dict[Value, int] = {}
        self._time = 0
        self._visit_block(block)

    def is_read_after(self, base: Value, time: int) -> bool:
        """Returns whether `base` is an input, or is read after `time`."""
        return base not in self._definitions or self.last_reads.get(base, 0) > time

    def _link(self, left: Value, right: Value, time: int, site: Hashable) -> None:
        """Records that the join at `site` makes `left` a copy of `right` at `time`."""
        left, right = self._find_base(left), self._find_base(right)
        self.edges[left].append((right, time, site))
        self.edges[right].append((left, time, site))

    def _read(self, arguments: Iterable[Any]) -> None:
        """Records that the values among `arguments` are read now."""
        self._time += 1
        self.last_reads.update(
            {self._find_base(x): self._time for x in arguments if isinstance(x, Value)}
        )

    def _visit_block(self, block: Block) -> None:
        """Records the accesses of `block`."""
        for node in block.nodes:
            self._read(node.arguments)
            start = self._time
            if isinstance(node, Call):
                self.writes += [
                    (self._find_base(node.leaves[index]), start) for index in node.written
                ]
                if node in self._copies:
                    self._link(node.results[0], node.leaves[0], start, self._copies[node])
            elif isinstance(node, Conditional):
                for arm in node.arms:
                    self._visit_block(arm)
                for arm in node.arms:
                    for result, value in zip(node.results, arm.results):
                        self._link(result, value, self._time, node.site)
            elif isinstance(node, Loop):
                self._visit_loop(node, start)
            self._definitions.update(dict.fromkeys(node.results, self._time))
        self._read(block.results)

    def _visit_loop(self, loop: Loop, start: int) -> None:
        """Records the accesses of `loop`, which begins at the time `start`."""
        self._definitions.update(dict.fromkeys(loop.carries, start + 1))
        self._visit_block(loop.body)
        for base, time in self.last_reads.items():
            if time > start and self._definitions.get(base, 0) <= start:
                self.last_reads[base] = self._time  # the next iteration reads it again
        groups = [self._find_linked(self._find_base(x), start) for x in loop.body.results]
        for carry, initial in zip(loop.carries, loop.initial):
            self._link(carry, initial, start, loop.site)
        # Of an iteration's values, the next one reaches only those that are outer or passed on.
        successors = [*loop.carries, *loop.results[len(loop.carries) :]]
        for index, (successor, group) in enumerate(zip(successors, groups)):
            self._link(loop.results[index], loop.body.results[index], self._time, loop.site)
            outer = [x for x in group if x in loop.carries or self._definitions.get(x, 0) <= start]
            shared = [x for x, other in zip(successors[:index], groups) if group.keys() & other]
            for other in outer + shared:
                self._link(successor, other, start, loop.site)

    def _find_linked(self, base: Value, start: int) -> dict[Value, None]:
        """Returns `base` and the bases that the joins after the time `start` link it to."""
        linked = {base: None}
        for value in (queue := [base]):
            for other, time, _ in self.edges.get(value, ()):
                if time > start and other not in linked:
                    linked[other] = None
                    queue.append(other)
        return linked


def find_exposed_joins(block: Block, layout_sites: Mapping[Value, Hashable]) -> set[Hashable]:
    """Returns the sites of the joins in `block` that would change the effect of a write.

    A join returns copies. That shows if one of a copy and its original is written, and the other
    is read later: for `y = x if n > 8 else x * 2; y.relu_(); return x`, eager returns `x` changed.
    `layout_sites` has the joins that make a value's strides uncertain.
    """
    if not list_written_values(block.nodes):
        return set()
    graph, sites = _CopyGraph(block, layout_sites), set[Hashable]()
    for written, time in graph.writes:
        paths: dict[Value, list[Hashable]] = {written: []}
        for base in (queue := [written]):
            for other, link_time, site in graph.edges.get(base, ()):
                if link_time < time and other not in paths:
                    paths[other] = [*paths[base], site]
                    queue.append(other)
                    sites.update(paths[other][:1] if graph.is_read_after(other, time) else ())
    return sites
