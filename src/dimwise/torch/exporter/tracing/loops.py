"""Traces a loop's body once for a symbolic index, and proves by induction that this suffices."""

import operator
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from types import CellType, FrameType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.expr.logic import all_of
from dimwise.expr.operators import as_expr
from dimwise.torch.domain.state_cells import MISSING
from dimwise.torch.domain.worklist import Guard
from dimwise.torch.exporter.ir.nodes import Block, Call, Loop, create_symbol
from dimwise.torch.exporter.tracing.carries import (
    Carry,
    CarryAnalysis,
    Tree,
)
from dimwise.torch.exporter.tracing.heap import (
    Contents,
    is_opaque_class,
    list_holders,
    read_contents,
    write_contents,
)
from dimwise.torch.exporter.tracing.merging import FILLER
from dimwise.torch.exporter.tracing.model_errors import summarize_error
from dimwise.torch.exporter.tracing.placeholders import create_index, create_number
from dimwise.torch.exporter.tracing.plan import LoopSite
from dimwise.torch.exporter.tracing.search import InterruptedSearch, Search, Variables
from dimwise.torch.exporter.tracing.sequences import (
    STALE,
    Segment,
    SymbolicList,
    is_symbolic_list,
    unstack_items,
)
from dimwise.torch.exporter.tracing.state import (
    LoopConflict,
    Restart,
    Run,
    ShapeConflict,
    TraceState,
    UnprovedTripCount,
)
from dimwise.torch.exporter.tracing.variables import Names
from dimwise.torch.source_locations import walk_model_frames

_MAX_WIDENINGS = 8
type Location = str | tuple[int, int]
"""A variable, or the id of an object and an index into its contents."""
type Iteration = Callable[[Any], Generator[Any, None, BaseException | None]]
"""Runs the body for an index, and returns what that raises."""


class FailingIteration(Exception):
    """At the traced sizes, the iteration `index` raises."""

    def __init__(self, index: Any) -> None:
        """Records `index`."""
        self.index = index


@dataclass
class LoopSource:
    """A loop of the model: its place, and the variables that it uses."""

    site: LoopSite
    frame: FrameType
    variables: Variables
    list_roots: Callable[[], list[Any]]
    used_names: Names = frozenset()
    carried_names: Names = frozenset()
    """Those that an iteration may read before it assigns them."""
    exit_names: Names = frozenset()
    """Those that are live after the loop."""


@dataclass(eq=False)
class _Appended:
    """A list or tuple, held at `locations`, to which each iteration adds the items in `trees`."""

    original: Any
    locations: list[Location]
    is_in_place: bool
    trees: list[Tree]
    prefix: list[Any]
    installed: list[Any]
    """The parts at the start of the traced iteration."""
    inner_length: Any = None
    """If an inner loop appends the items, their number. `trees` then has their stack."""

    def build_list(self, parts: list[Any]) -> SymbolicList:
        """Returns the replacement of the original, with `parts`."""
        return SymbolicList(parts, getattr(self.original, "kind", type(self.original)))


def _list_sequence(value: Any) -> list[Any] | None:
    """Returns the parts of the list or tuple `value`; None for anything else."""
    return (
        value.parts
        if type(value) is SymbolicList
        else list(value)
        if type(value) in (list, tuple)
        else None
    )


def _find_suffix(prefix: list[Any] | None, parts: list[Any] | None) -> list[Any]:
    """Returns what follows `prefix` in `parts`; nothing if they do not start with it."""
    return (
        parts[len(prefix) :]
        if parts and prefix is not None and all(map(operator.is_, prefix, parts))
        else []
    )


def _list_mutable_containers(value: Any) -> list[int]:
    """Returns the ids of the lists, dicts and other mutable nodes of the pytree `value`."""
    nodes: list[Any] = []
    pytree.tree_leaves(value, lambda node: nodes.append(node) or is_symbolic_list(node))  # type: ignore[func-returns-value]
    return [
        id(n)
        for n in nodes
        if not (isinstance(n, tuple) or pytree.tree_is_leaf(n, is_symbolic_list))
    ]


class LoopTracer:
    """One attempt to turn the remaining iterations of a loop into a `Loop` node."""

    def __init__(
        self, state: TraceState, source: LoopSource, trip_count: Any, test_name: str = ""
    ) -> None:
        """Prepares `trip_count` iterations of `source`, or else a `while` on `test_name`."""
        self._state, self._source, self._test_name = state, source, test_name
        self._search = Search(state, source.variables, source.list_roots(), source.frame)
        self._search.heap.add_function(
            source.frame.f_code, source.frame.f_globals, sorted(source.used_names)
        )
        count: Any = None if test_name else state.symbols.read(trip_count)
        body = Block([], [], state.scope)
        meta = state.recorder.read_meta()
        self._loop = Loop(
            index=create_symbol("i"),
            trip_count=count,
            initial=[],
            carries=[],
            body=body,
            line=source.site.line,
            site=source.site,
            meta=meta,
        )
        self._trip_count = trip_count
        self._index: Any = None
        self._is_backed = count is not None and state.scope.has_symbols(count)
        self._scope = (
            state.scope.add_index(self._loop.index, count) if self._is_backed else state.scope
        )
        self._analysis = CarryAnalysis(state, self._loop)
        self._trees: dict[Location, Tree] = {}
        self._appended: list[_Appended] = []

    def trace_loop(
        self, run_iteration: Iteration, *, allows_varying_shapes: bool
    ) -> Generator[Any]:
        """Leaves the trace after the loop, whose body `run_iteration` runs.

        If it raises `LoopConflict` or `FailingIteration`, the trace is as before the loop.
        """
        state, search = self._state, self._search
        point = search.checkpoint.point | ({self._loop.index.name: 0} if self._is_backed else {})
        try:
            for _ in range(_MAX_WIDENINGS):
                try:
                    for run in search.run_region(point, [], self._install_state):
                        run.error = yield from run_iteration(self._index)
                except InterruptedSearch:
                    if state.restart_depth is None or state.restart_depth < search.depth:
                        raise
                    state.restart_depth, state.is_unwinding = None, False
                    yield from self.trace_loop(
                        run_iteration, allows_varying_shapes=allows_varying_shapes
                    )
                    return
                if not isinstance(run.error, UnprovedTripCount):
                    self._check_run(run)
                self._widen_state()
                if not self._analysis.is_widened:
                    self._check_run(run)
                    self._loop.body = Block(
                        run.nodes, [], state.scope if self._is_backed else self._scope
                    )
                    self._simplify_block(self._loop.body, allows_varying_shapes)
                    self._finish_loop(run)
                    return
            raise LoopConflict("each iteration changes other variables")
        except (LoopConflict, FailingIteration) as conflict:
            try:
                search.restore_start()
            except InterruptedSearch:
                state.plan.unroll_loop(self._source.site, str(conflict))
                raise Restart from None
            raise
        except InterruptedSearch:
            if search.has_opaque_effects:
                state.plan.unroll_loop(self._source.site, "it advances an iterator")
            raise Restart from None

    # The state before an iteration

    def _list_carries(self) -> list[Carry]:
        """Returns the carries of the description."""
        trees = [
            *self._trees.values(),
            *(tree for appended in self._appended for tree in appended.trees),
        ]
        return [leaf for tree in trees for leaf in tree.leaves if type(leaf) is Carry]

    def _write_locations(self, values: dict[Location, Any]) -> None:
        """Stores `values`, and marks the lists that they replace."""
        variables = self._source.variables.read_variables()
        for location, value in values.items():
            if isinstance(location, str):
                variables[location] = value
                continue
            item = self._search.heap.saved[location[0]][0]
            contents = read_contents(item)
            assert contents is not None
            contents.values[location[1]] = value
            write_contents(item, contents)
        self._source.variables.write_variables(
            {k: v for k, v in variables.items() if v is not MISSING}
        )
        for appended in self._appended:
            if appended.is_in_place:
                getattr(appended.original, "parts", appended.original)[:] = [STALE]

    def _install_state(self) -> None:
        """Puts the trace into the state before the iteration of a symbolic index."""
        state, index = self._state, self._loop.index
        state.scope = self._scope
        if self._is_backed:
            create_index(state, index)
        self._index = create_number(state, index, is_size=True)
        if not self._is_backed and self._loop.trip_count is not None:
            state.assume_on_data((self._index < self._trip_count).node.expr)
        self._analysis.begin_iteration(self._list_carries())
        values = {location: tree.build_value() for location, tree in self._trees.items()}
        for appended in self._appended:
            appended.installed = self._list_earlier_parts(appended)
            values |= dict.fromkeys(appended.locations, appended.build_list(appended.installed))
        self._write_locations(values)

    def _list_earlier_parts(self, appended: _Appended) -> list[Any]:
        """Returns the parts of `appended` before the traced iteration."""
        trees, prefix = appended.trees, appended.prefix
        has_seed = any(
            type(leaf) is Carry and leaf.initial is not FILLER for leaf in trees[0].leaves
        )
        length = self._index * (appended.inner_length or len(trees)) + has_seed

        def get_item(index: Any) -> Any:
            """Returns item `index`, which the previous iteration must have appended."""
            for distance, tree in enumerate(trees[::-1] if appended.inner_length is None else ()):
                if index == length - 1 - distance:
                    return tree.build_value()
            raise LoopConflict("it reads an item that an earlier iteration than the last appended")

        return [*prefix[: len(prefix) - has_seed], Segment(length, get_item)]

    # The state after it

    def _check_run(self, run: Run) -> None:
        """Raises `LoopConflict` unless `run`, an iteration, holds for each index."""
        if isinstance(run.error, LoopConflict):
            raise run.error
        if run.error is not None:
            raise LoopConflict(f"its body raises {summarize_error(run.error)}")
        if run.decisions or any(
            self._loop.index in set(g.predicate.free_symbols) for g in run.guards
        ):
            raise ShapeConflict("its iterations take branches that cannot be joined")
        if self._search.checkpoint.has_global_effects():
            raise LoopConflict("it changes the grad mode, or the shape of a tensor")

    def _read_changes(self) -> dict[Location, tuple[Any, Any]]:
        """Returns the first and the present value of each changed location, and finds appends."""
        search, source, changes = self._search, self._source, dict[Location, tuple[Any, Any]]()
        variables = source.variables.read_variables()
        for name in dict.fromkeys([*search.saved_variables, *variables]):
            if name[0] == "<" or name in source.carried_names:
                changes[name] = (
                    search.saved_variables.get(name, MISSING),
                    variables.get(name, MISSING),
                )
        for key, contents in [*search.heap.iterate_changes()]:
            item, saved = search.heap.saved[key]
            if hasattr(type(item), "cache_info") or (
                contents.values and contents.values[0] is STALE
            ):
                continue
            if is_opaque_class(type(item)):
                raise LoopConflict(
                    f"it changes a {type(item).__name__}, which the graph cannot carry"
                )
            if type(item) is list and _find_suffix(saved.values, contents.values):
                self._add_appended(item, saved, contents)
            elif contents.keys != saved.keys or len(contents.values) != len(saved.values):
                raise LoopConflict(f"it adds or removes entries of a {type(item).__name__}")
            else:
                changes |= {
                    (key, index): pair
                    for index, pair in enumerate(zip(saved.values, contents.values))
                }
        for location in [
            *self._trees,
            *(location for a in self._appended for location in a.locations),
        ]:
            if isinstance(location, str):
                changes.setdefault(location, (MISSING, variables.get(location, MISSING)))
            elif location not in changes:
                changes[location] = (search.heap.saved[location[0]][1].values[location[1]],) * 2
        return changes

    def _add_appended(self, items: list[Any], saved: Contents, contents: Contents) -> None:
        """Adds the list `items`, which an iteration changed from `saved` to `contents`."""
        heap, variables = self._search.heap.saved, self._search.saved_variables
        original = next(
            (o for o, _ in heap.values() if type(o) is SymbolicList and o.parts is items), items
        )
        callers = (frame for frame in walk_model_frames() if frame is not self._source.frame)
        locations: list[Location] = [name for name, value in variables.items() if value is original]
        locations += [
            (key, i)
            for key, (_, c) in heap.items()
            for i, v in enumerate(c.values)
            if v is original
        ]
        if not locations or any(
            value is original for frame in callers for value in frame.f_locals.values()
        ):
            raise LoopConflict("it appends to a list that a caller holds")
        if any(
            type(holder) is tuple or not (id(holder) in heap or type(holder) is CellType)
            for holder in list_holders(original)
        ):
            raise LoopConflict("it appends to a list that another object holds")
        self._appended.append(
            appended := _Appended(original, locations, True, [], saved.values, [])
        )
        self._widen_appended(appended, contents.values[len(saved.values) :])

    def _widen_appended(self, appended: _Appended, items: list[Any]) -> None:
        """Widens `appended` so that it covers an iteration that appends `items`."""
        analysis = self._analysis
        if any(type(item) is Segment for item in items):
            if len(items) > 1 or items[0].stacked is None:
                raise LoopConflict("it appends to the same list as an inner loop")
            appended.inner_length, items = items[0].length, [items[0].stacked]
        if any(key in self._search.heap.visited for key in _list_mutable_containers(items)):
            raise LoopConflict("it appends a container that exists before the loop")
        if appended.trees and len(items) != len(appended.trees):
            raise LoopConflict("its iterations append different numbers of items")
        if (
            not appended.trees
            and len(items) == 1
            and appended.prefix
            and appended.inner_length is None
        ):
            if isinstance(
                seed := appended.prefix[-1], torch.Tensor
            ):  # the body can read `[-1]` at once
                try:
                    appended.trees = [
                        Tree(pytree.tree_structure(seed), [analysis.create_carry(seed, items[0])])
                    ]
                except LoopConflict:
                    appended.trees = []
        trees: list[Any] = appended.trees or [None] * len(items)
        appended.trees = [
            analysis.widen_tree(tree, FILLER, item) for tree, item in zip(trees, items)
        ]

    def _widen_state(self) -> None:
        """Widens the description so that it covers the iteration that has just run."""
        known = list(self._appended)
        changes = self._read_changes()
        for appended in known:
            lists = [changes[location][1] for location in appended.locations]
            if any(other is not lists[0] for other in lists):
                raise LoopConflict("it rebinds one name of a list that it appends to")
            self._widen_appended(
                appended, _find_suffix(appended.installed, _list_sequence(lists[0]))
            )
        for location, (initial, updated) in changes.items():
            if any(location in appended.locations for appended in self._appended):
                continue
            if location in self._trees or not (
                initial is updated or self._add_rebound(location, initial, updated)
            ):
                tree = self._trees.get(location)
                self._trees[location] = self._analysis.widen_tree(tree, initial, updated)
        self._check_containers([changes[location] for location in self._trees])

    def _check_containers(self, pairs: list[tuple[Any, Any]]) -> None:
        """Raises `LoopConflict` if a container in the carried `pairs` has an alias.

        Each pair has the first and the present value of a tree, which rebuilds its containers.
        """
        initial, updated = (
            _list_mutable_containers([p[side] for p in pairs])[1:] for side in (0, 1)
        )
        written = {location[0] for location in self._trees if not isinstance(location, str)}
        if (
            len(set(updated)) < len(updated)
            or any(key in self._search.heap.visited for key in updated)
            or written.intersection(initial)
        ):
            raise LoopConflict("it passes on a container that has an alias")

    def _add_rebound(self, location: Location, initial: Any, updated: Any) -> bool:
        """Returns whether `updated` extends the sequence `initial` at `location`, and adds it."""
        prefix = _list_sequence(initial)
        is_in_place = prefix is not None and prefix[:1] and prefix[0] is STALE
        if is_in_place:  # by an inner loop, which has replaced the list
            saved = self._search.heap.saved.get(id(getattr(initial, "parts", initial)))
            prefix = saved[1].values if saved else []
        if prefix is None or not (suffix := _find_suffix(prefix, _list_sequence(updated))):
            return False
        for appended in self._appended if is_in_place else ():
            if appended.original is initial:
                appended.locations.append(location)
                return True
        self._appended.append(_Appended(initial, [location], bool(is_in_place), [], prefix, []))
        self._widen_appended(self._appended[-1], suffix)
        return True

    def _simplify_block(self, block: Block, allows_varying_shapes: bool) -> None:
        """Removes the index from each size in `block` that is the same in all iterations."""
        index, invariants = self._loop.index, {}

        def simplify(size: Any) -> Any:
            """Returns the argument `size`, without the index if that is proved equal."""
            if isinstance(size, Expr) and size not in invariants:
                invariant = (
                    self._analysis.find_invariant(size) if index in set(size.free_symbols) else None
                )
                invariants[size] = size if invariant is None else invariant
            return invariants[size] if isinstance(size, Expr) else size

        for node in block.nodes:
            if isinstance(node, Call):
                node.leaves = list(map(simplify, node.leaves))
            for value in (value for value in node.results if value.shape is not None):
                value.shape = tuple(map(simplify, value.shape or ()))
                if not allows_varying_shapes and any(
                    index in set(s.free_symbols) for s in value.shape
                ):
                    raise ShapeConflict("a shape depends on the index")
            for inner in node.blocks:
                self._simplify_block(inner, allows_varying_shapes)

    def _eliminate_index(self, guard: Guard) -> Guard:
        """Returns a guard outside the loop that holds exactly if `guard` does in each iteration."""
        loop, symbols = self._loop, self._state.symbols
        if loop.index not in set(guard.predicate.free_symbols):
            return guard
        assert loop.trip_count is not None
        last = guard.predicate.substitute({loop.index: loop.trip_count - 1})
        ends = all_of([guard.predicate.substitute({loop.index: 0}), last])
        if not self._scope.create_subset(ends).can_prove(guard.predicate):
            raise LoopConflict(f"some of its iterations raise at {guard.line}")
        if not symbols.evaluate_hint(last):
            raise FailingIteration(self._trip_count - 1)
        return replace(guard, predicate=ends, specialized_size=None)

    def _finish_loop(self, run: Run) -> None:
        """Replaces `run`, the general iteration, by the loop and the state after it."""
        state, source, analysis = self._state, self._source, self._analysis
        requirements = list(map(self._eliminate_index, run.requirements))
        carries, trees = self._list_carries(), dict(self._trees)
        for name, value in source.variables.read_variables().items():
            is_assigned = value is not self._search.saved_variables.get(name, MISSING)
            if (
                is_assigned
                and name in source.exit_names
                and name not in trees
                and type(value) is not SymbolicList
            ):
                trees[name] = analysis.widen_tree(None, FILLER, value)
                carries += [leaf for leaf in trees[name].leaves if type(leaf) is Carry]
        stacked = [
            x for a in self._appended for tree in a.trees for x in tree.leaves if type(x) is Carry
        ]
        if any(carry.like is None for carry in stacked) or (stacked and self._test_name):
            raise LoopConflict(
                "it appends numbers to a list, or a number of items that depends on data"
            )
        if any(len({tree.structure for tree in appended.trees}) > 1 for appended in self._appended):
            raise LoopConflict("it appends items of different structures")
        variables = source.variables.read_variables()
        if self._test_name:
            test: Any = state.symbols.read(variables[self._test_name])
            self._loop.body.condition = as_expr(test != 0)
        self._search.restore_start()
        parent = state.runs[-1]
        if run.guards and parent.unguarded_count is None:
            parent.unguarded_count = len(parent.nodes)
        parent.guards += run.guards
        parent.requirements += requirements
        parent.caught_errors += run.caught_errors
        state.scope = state.scope.create_subset(
            *(guard.predicate for guard in run.guards + requirements)
        )
        final, rows = analysis.finish_loop(carries, stacked)
        saved = self._search.saved_variables
        values: dict[Location, Any] = {
            k: MISSING for k, v in saved.items() if variables.get(k, MISSING) is not v
        }
        values |= {location: tree.build_value(final) for location, tree in trees.items()}
        for appended in self._appended:
            parts = [*appended.prefix, self._build_segment(appended, rows)]
            values |= dict.fromkeys(appended.locations, appended.build_list(parts))
        self._write_locations(values)

    def _build_segment(self, appended: _Appended, rows: dict[Carry, Any]) -> Segment:
        """Returns the items that the loop has added to `appended`, given its stacked `rows`."""
        stacks, length = [tree.build_value(rows) for tree in appended.trees], self._trip_count
        if appended.inner_length is not None:
            stacked = pytree.tree_map_only(torch.Tensor, lambda x: x.flatten(0, 1), stacks[0])
            return unstack_items(stacked, length * appended.inner_length)
        if len(stacks) == 1:
            return unstack_items(stacks[0], length)

        def interleave(*columns: Any) -> Any:
            """Returns the rows of the tensors `columns` in turn."""
            return (
                torch.stack(columns, 1).flatten(0, 1)
                if isinstance(columns[0], torch.Tensor)
                else columns[0]
            )

        return unstack_items(pytree.tree_map(interleave, *stacks), length * len(stacks))
