"""Joins the ways through a region of the model where the region ends."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from dimwise import Expr
from dimwise.expr.logic import any_of, negation
from dimwise.expr.node import BOOL
from dimwise.expr.operators import as_expr
from dimwise.torch.domain.flat_module import list_observed_objects
from dimwise.torch.domain.state_cells import MISSING
from dimwise.torch.domain.worklist import Guard
from dimwise.torch.exporter.ir.nodes import Value
from dimwise.torch.exporter.tracing.call_sites import can_catch_error
from dimwise.torch.exporter.tracing.conditionals import ConditionalBuilder
from dimwise.torch.exporter.tracing.heap import HeapSnapshot
from dimwise.torch.exporter.tracing.merging import (
    FILLER,
    Column,
    MergeConflict,
    StateMerger,
    is_integer,
)
from dimwise.torch.exporter.tracing.model_errors import TRACING_ERRORS
from dimwise.torch.exporter.tracing.placeholders import create_number, create_tensor, find_dim_order
from dimwise.torch.exporter.tracing.plan import Site
from dimwise.torch.exporter.tracing.search import Arm, InterruptedSearch, Runs, Search, Variables
from dimwise.torch.exporter.tracing.state import LoopConflict, Restart, Run, TraceState
from dimwise.torch.source_locations import walk_model_frames

type LiveSelector = Callable[[list[Run]], list[dict[str, Any]]]
"""Returns, for each run, the variables that later code can read."""


def find_live_objects(
    state: TraceState, values: Iterable[Any], frame: FrameType | None
) -> dict[int, Any]:
    """Returns, by id, the objects that `values`, globals and the callers of `frame` can reach."""
    heap = HeapSnapshot(state.methods)
    heap.add_roots(values)
    for other in walk_model_frames():
        heap.add_roots(other.f_globals.values())
        heap.add_roots(() if other is frame else other.f_locals.values())
    heap.add_roots(list_observed_objects())
    return state.runs[0].heap.visited | heap.visited


class Region:
    """One execution of a statement, of a few consecutive ones, or of an expression."""

    def __init__(
        self,
        state: TraceState,
        site: Site,
        variables: Variables,
        roots: Iterable[Any],
        frame: FrameType,
        held_objects: Iterable[Any] = (),
    ) -> None:
        """Prepares the region at `site` in `frame`, which reaches `variables` and `roots`.

        Later code may reach `held_objects` through no variable.
        """
        self._held_objects = held_objects
        self._state, self._site, self._frame = state, site, frame
        self.search = Search(state, variables, roots, frame)
        self.error: BaseException | None = None
        """What the region raises."""
        self.conflict: MergeConflict | None = None
        """Why the runs were undone and not joined."""

    def iterate_runs(self, select_live: LiveSelector) -> Iterator[Run]:
        """Yields each run to execute. Afterwards the trace is in the state after the region."""
        state, search = self._state, self.search
        while True:
            try:
                try:
                    if (yield from self._explore_region(select_live)):
                        return
                except MergeConflict as conflict:
                    self.conflict = conflict
                    search.restore_start()
                    return
            except InterruptedSearch:
                if state.restart_depth is not None and state.restart_depth < search.depth:
                    if search.has_opaque_effects:
                        state.plan.postpone_join(self._site, self._site.statement_count + 1)
                    self.error, self.conflict = Restart(), None
                    return
                state.restart_depth, state.is_unwinding = None, False

    def _explore_region(self, select_live: LiveSelector) -> Runs[bool]:
        """Runs the region until it is covered. Returns False if it must be explored again."""
        search, plan = self.search, self._state.plan
        search.arms = []
        first = yield from search.run_arm(search.checkpoint.point)
        self._check_data_errors(first)
        if first.error is not None or not (first.guards or first.runs[0].decisions):
            self.error, run = first.error, first.runs[-1]
            parent = self._state.runs[-1]
            if run.guards and parent.unguarded_count is None:
                parent.unguarded_count = len(parent.nodes)
            parent.guards += run.guards
            self._commit_runs([run], run.nodes, run.requirements)
            return True
        yield from search.cover_sizes(first, self._check_data_errors)
        if search.reason:
            plan.global_lines.update(
                guard.line
                for arm in [first, *search.arms]
                for run in arm.runs
                for guard in run.guards
            )
            plan.version += 1
            return False
        self.error = next((a.error for a in search.arms if isinstance(a.error, LoopConflict)), None)
        if self.error is not None:  # the enclosing loop is traced again, in another way
            return True
        arms = [arm for arm in search.arms if arm.error is None]
        runs = [run for arm in arms for run in arm.runs if run.error is None]
        if len(runs) > 1:
            self._join_runs(arms, runs, select_live(runs))
            return True
        version = plan.version
        run = yield from search.run_region(
            first.point, [decision.value for decision in runs[0].decisions]
        )
        if run.error is not None or len(run.decisions) != len(runs[0].decisions):
            if plan.version != version:
                return False
            raise MergeConflict("the region does not repeat itself")
        errors = [other for other in first.runs if other.error is not None]
        nodes = ConditionalBuilder({}, self._site, self._state.recorder.read_meta()).insert_checks(
            run, errors
        )
        requirements = first.guards + first.requirements + run.requirements
        self._state.scope = self._state.scope.create_subset(*(g.predicate for g in requirements))
        self._commit_runs([run], nodes, requirements)
        return True

    def _check_data_errors(self, arm: Arm) -> None:
        """Raises `MergeConflict` if `arm` raises for some data, and that cannot become a check."""
        for run in arm.runs:
            if run.decisions and run.error is not None:
                is_caught = any(can_catch_error(frame, run.error) for frame in walk_model_frames())
                if is_caught or not (arm.error is None or isinstance(arm.error, TRACING_ERRORS)):
                    raise MergeConflict("a branch on data raises")

    def _commit_runs(self, runs: list[Run], nodes: list[Any], requirements: list[Guard]) -> None:
        """Adds `nodes`, `requirements` and the errors that `runs` caught to the enclosing run."""
        parent = self._state.runs[-1]
        parent.nodes += nodes
        parent.requirements += requirements
        parent.caught_errors += [entry for run in runs for entry in run.caught_errors]

    def _list_requirements(self, arms: list[Arm]) -> list[Guard]:
        """Returns what must hold for the joined `arms` to serve a size."""
        requirements = [
            replace(
                guard,
                predicate=any_of([negation(arm.condition), guard.predicate]),
                specialized_size=None,
            )
            for arm in arms
            for guard in arm.requirements
        ]
        failing = [arm for arm in self.search.arms if arm.error is not None]
        requirements += [
            Guard(negation(arm.condition), arm.guards[-1].line) for arm in failing if arm.guards
        ]
        return requirements + [
            Guard(negation(part.condition), part.line) for part in self.search.uncovered
        ]

    def _join_runs(self, arms: list[Arm], runs: list[Run], live: list[dict[str, Any]]) -> None:
        """Leaves the trace in the merged state of `runs`, whose `live` variables are given."""
        state, search = self._state, self.search
        if search.has_global_effects:
            raise MergeConflict("an arm changes the grad mode, or the shape of a tensor")
        scopes = [arm.scope for arm in arms for run in arm.runs if run.error is None]
        columns: list[Column] = []
        rows: dict[Run, list[Any]] = {run: [] for run in runs}

        def collect_column(column: Column) -> Any:
            """Adds the IR of the differing tensors or numbers in `column` to the rows."""
            for run, item in zip(runs, self._read_column(column, runs, scopes)):
                rows[run].append(item)
            columns.append(column)
            return next(item for item in column if item is not FILLER)

        search.restore_start()
        ignored = self._merge_states(
            StateMerger(search.heap, collect_column, is_final=False), runs, live
        )
        builder = ConditionalBuilder(rows, self._site, state.recorder.read_meta())
        block = builder.join_arms(arms, [builder.join_runs(arm) for arm in arms], state.scope)
        requirements = self._list_requirements(arms)
        state.scope = state.scope.create_subset(*(guard.predicate for guard in requirements))
        self._commit_runs(runs, block.nodes, requirements)
        results = {
            tuple(map(id, column)): self._create_result(
                result, [*zip(column, scopes, (run.proxies for run in runs))], columns
            )
            for column, result in zip(columns, block.results)
        }
        merger = StateMerger(
            search.heap, lambda column: results[tuple(map(id, column))], is_final=True
        )
        self._merge_states(merger, runs, live, ignored)

    def _read_column(self, column: Column, runs: list[Run], scopes: list[Any]) -> list[Any]:
        """Returns the IR for `column`, which has a tensor or number of each of `runs`."""
        items: list[Any] = []
        for item, run, scope in zip(column, runs, scopes):
            if isinstance(item, torch.Tensor):
                is_plain = item.layout == torch.strided and not hasattr(item, "__tensor_flatten__")
                item = self._state.recorder.find_value(item, run.proxies) if is_plain else None
            elif item is not FILLER and (item := self._state.symbols.read(item)) is not None:
                if item.sort == BOOL and (scope.can_prove(item) or scope.can_prove(negation(item))):
                    item = as_expr(scope.can_prove(item))
            if item is None:
                raise MergeConflict("a value is not part of the graph")
            items.append(item)
        present = [item for item in items if item is not FILLER]
        if isinstance(present[0], Value):
            if any(item.kind != present[0].kind for item in present):
                raise MergeConflict("tensors differ in dtype, device or rank")
        elif not all(is_integer(item) or item is FILLER for item in column):
            # Python can tell a SymBool from a bool, so only equal ones merge.
            if any(item is not present[0] for item in present):
                raise MergeConflict("booleans or floats differ")
        return items

    def _merge_states(
        self,
        merger: StateMerger,
        runs: list[Run],
        live: list[dict[str, Any]],
        ignored: set[int] | None = None,
    ) -> set[int]:
        """Merges the states of `runs`, and returns the changed objects that nothing can read.

        Given those as `ignored`, it also writes the variables.
        """
        search, variables, conflicts = self.search, {}, {}
        for name in dict.fromkeys(
            name for run in [*live, *(r.variables for r in runs)] for name in run
        ):
            if any(name in values for values in live):
                try:
                    variables[name] = merger.merge_values(
                        [values.get(name, MISSING) for values in live]
                    )
                except MergeConflict as conflict:
                    conflicts[name] = conflict
            elif all(
                run.variables.get(name, MISSING) is runs[0].variables.get(name, MISSING)
                for run in runs
            ):
                variables[name] = runs[0].variables[name]
        if conflicts:
            raise MergeConflict(str(next(iter(conflicts.values()))), list(conflicts))
        dead = set(ignored or ())
        for key, (item, saved) in [*search.heap.saved.items()]:
            if (
                key not in dead
                and any(key in run.changes for run in runs)
                and not hasattr(type(item), "cache_info")
            ):
                try:
                    merger.merge_contents(item, [run.changes.get(key, saved) for run in runs])
                except MergeConflict as conflict:
                    if self._is_live(key, runs, live):
                        names = [
                            name for name, value in search.saved_variables.items() if value is item
                        ]
                        raise MergeConflict(str(conflict), names) from None
                    dead.add(key)
        if ignored is not None:
            search.variables.write_variables(
                {k: v for k, v in variables.items() if v is not MISSING}
            )
        return dead

    def _is_live(self, key: int, runs: list[Run], live: list[dict[str, Any]]) -> bool:
        """Returns whether code after one of `runs` can reach the object with the id `key`."""
        values = [value for variables in live for value in variables.values()]
        values += [
            v
            for run in runs
            for k, contents in run.changes.items()
            if k != key
            for v in contents.values
        ]
        return key in find_live_objects(self._state, [*values, *self._held_objects], self._frame)

    def _create_result(
        self, result: Any, items: list[tuple[Any, Any, Any]], columns: list[Column]
    ) -> Any:
        """Returns the traced object for `result`, which merges one of `columns`.

        `items` has the object of each run, with the run's scope and proxies.
        """
        state = self._state
        if isinstance(result, Expr):
            return create_number(state, result)
        items = [entry for entry in items if entry[0] is not FILLER]
        order = find_dim_order(state, items)
        grad_flags = {item.requires_grad for item, _, _ in items}
        result.dim_order = order if result.dim_order is None else result.dim_order
        tensor = create_tensor(state, result, requires_grad=True in grad_flags)
        if order is None or len(grad_flags) > 1:
            state.recorder.uncertain_layouts[result] = self._site
        for item, _, _ in items:
            if self.search.checkpoint.has_tensor(item):
                state.add_copy(tensor, item, self._site)
            elif sum(any(item is other for other in column) for column in columns) > 1:
                state.add_copy(tensor, tensor, self._site)
        return tensor
