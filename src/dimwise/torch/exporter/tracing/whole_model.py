"""The outermost region: runs the whole model, within one trace of torch's, until it is covered."""

from collections.abc import Callable
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import torch

from dimwise import Expr
from dimwise.torch.domain.size_set import Point
from dimwise.torch.domain.worklist import Guard
from dimwise.torch.exporter.analysis.aliasing import find_exposed_joins
from dimwise.torch.exporter.ir.nodes import Block, Conditional, Loop, Value, walk_nodes
from dimwise.torch.exporter.ir.rewriting import aten, create_call
from dimwise.torch.exporter.tracing.conditionals import ConditionalBuilder
from dimwise.torch.exporter.tracing.heap import HeapSnapshot
from dimwise.torch.exporter.tracing.merging import MergeConflict
from dimwise.torch.exporter.tracing.model_errors import is_raised_by_model
from dimwise.torch.exporter.tracing.persistent_state import (
    Writes,
    find_data_dependent_write,
    list_writes,
)
from dimwise.torch.exporter.tracing.results import Exploration, TracedPath
from dimwise.torch.exporter.tracing.search import Arm, InterruptedSearch, Runs, Search, Variables
from dimwise.torch.exporter.tracing.state import (
    Restart,
    Run,
    TraceState,
    UnsupportedControlFlowError,
)
from dimwise.torch.exporter.tracing.symbols import SYMBOLIC_TYPES
from dimwise.torch.source_locations import is_model_file

type Forward = Callable[[], tuple[Any, Any]]
"""Calls the model, and returns its flat outputs and their structure."""


class ModelSearch:
    """Finds the paths through a model."""

    def __init__(
        self, state: TraceState, model: torch.nn.Module, inputs: Any, forward: Forward
    ) -> None:
        """Prepares to call `model` on the fake `inputs` through `forward`, within `state`."""
        self._state, self._model, self._forward = state, model, forward
        self.search = Search(state, Variables(), [model, inputs], None)
        self._buffers = dict(model._buffers)
        self._results: dict[Run, list[Any]] = {}
        self._out_specs: dict[Run, Any] = {}
        self._writes: dict[Run, Writes] = {}
        self._inputs = HeapSnapshot(state.methods)
        self._inputs.add_roots([inputs, model._buffers])
        self._paths: dict[Arm, TracedPath] = {}
        self.run_count = 0
        self.outputs: Any = ()
        """The flat outputs of the last run that succeeded."""

    def explore_model(self, point: Point, *, is_exhaustive: bool) -> list[TracedPath]:
        """Returns the path at `point` and, if `is_exhaustive` and it succeeds, all others."""
        state = self._state
        while True:
            with suppress(InterruptedSearch):
                for run in self._iterate_runs(point, is_exhaustive):
                    self._run_model(run)
                return list(self._paths.values())
            state.restart_depth, state.is_unwinding, state.tying_equations = None, False, []

    def _iterate_runs(self, point: Point, is_exhaustive: bool) -> Runs[None]:
        """Yields the runs for `explore_model`, given `point` and `is_exhaustive`."""
        self._paths, self.search.arms = {}, []
        first = yield from self.search.run_arm(point)
        if is_exhaustive and first.error is None and not self._state.tying_equations:
            yield from self.search.cover_sizes(first, self._add_path)
        else:
            self._add_path(first)

    def _run_model(self, run: Run) -> None:
        """Calls the model for `run`."""
        state = self._state
        self.run_count += 1
        run.guards += [Guard(p) for p in state.symbols.assumptions if not state.scope.can_prove(p)]
        try:
            outputs, self._out_specs[run] = self._forward()
            self._store_buffers()
            if self.run_count > 1 or run.decisions:
                self._writes[run] = list_writes(self.search.heap, self._inputs)
            self._results[run], self.outputs = list(map(self._read_output, outputs)), outputs
        except (Exception, Restart) as error:
            if state.runs[-1] is not run:
                raise
            run.error = error
            frames = [
                frame
                for frame, _ in walk_tb(error.__traceback__)
                if is_model_file(frame.f_code.co_filename)
            ]
            if state.restart_depth is None and frames and not is_raised_by_model(error):
                if state.convert_frame(frames[-1]):  # it may have passed a size to `range` or NumPy
                    state.request_restart(0)

    def _read_output(self, output: Any) -> Any:
        """Returns the value, expression or constant for `output`."""
        state = self._state
        state.recorder.read_new_nodes()
        if isinstance(output, torch.Tensor):
            result: Any = state.recorder.find_value(output)
        elif isinstance(output, (*SYMBOLIC_TYPES, int)) or (
            type(output) is float and abs(output) < float("inf")
        ):
            result = state.symbols.read(output)
        elif output is None or isinstance(output, (str, float)):
            return output
        else:
            result = None
        if result is None and self.run_count > 1:
            raise UnsupportedControlFlowError(
                f"the model returns a {type(output).__name__} that is not in the graph"
            )
        return output if result is None else result

    def _store_buffers(self) -> None:
        """Appends a write for each buffer that the run has rebound, as torch's export does."""
        recorder = self._state.recorder
        for name, buffer in self._buffers.items():
            if (
                buffer is not None
                and isinstance(new := self._model._buffers.get(name), torch.Tensor)
                and new is not buffer
            ):
                recorder.nodes.append(
                    create_call(
                        aten.copy_.default, [*map(recorder.find_value, (buffer, new))], None
                    )
                )

    def _add_path(self, arm: Arm) -> None:
        """Records the path for `arm`, or interrupts the search if one of its joins is exposed."""
        state = self._state
        caught = [
            entry for run in arm.runs for entry in run.caught_errors if entry[1] is not run.error
        ]
        path = self._paths[arm] = TracedPath(
            arm.point, arm.guards, arm.scope, arm.error, caught_errors=caught
        )
        if arm.error is not None:
            failing = next((run for run in arm.runs if run.error is arm.error), None)
            path.data_branch = failing.decisions[-1].line if failing and failing.decisions else ""
            return
        runs = [run for run in arm.runs if run.error is None]
        path.out_spec = self._out_specs[runs[0]]
        try:
            if any(self._out_specs[run] != path.out_spec for run in runs):
                raise MergeConflict("they are nested differently")
            path.block = ConditionalBuilder(
                {run: self._results[run] for run in runs}, None, {}
            ).join_runs(arm)
        except MergeConflict as conflict:
            line = runs[0].decisions[0].line
            message = f"the branch at {line} selects outputs that cannot be joined: {conflict}"
            path.error = UnsupportedControlFlowError(message)
            return
        if any(getattr(node, "is_on_data", False) for node in walk_nodes(path.block.nodes)):
            if name := find_data_dependent_write(state, [self._writes[run] for run in runs]):
                path.error = UnsupportedControlFlowError(
                    f"a branch on data decides what a call writes to {name}, which the program "
                    "does not carry. Keep such state in a buffer, and update it in place"
                )
                return
        state.reject_joins(
            find_exposed_joins(path.block, state.recorder.uncertain_layouts) - {None}
        )
        if state.restart_depth is not None:
            raise InterruptedSearch

    def join_paths(self, found: Exploration) -> None:
        """Sets the branches of `found`, and its block or else how its outputs differ."""
        blocks = [path.block for path in found.paths if path.block is not None]
        for block in blocks:
            self._list_branches(block, found)
        first, *others = found.paths
        for path in others:
            if path.out_spec != first.out_spec:
                difference = "are nested differently"
            elif _describe_results(path.block) != _describe_results(first.block):
                difference = "differ in type or in their number of dimensions"
            else:
                continue
            found.difference = (
                f"its outputs {difference} where {first.condition} and where {path.condition}"
            )
            return
        arms = [arm for arm, path in self._paths.items() if path in found.paths]
        found.block = ConditionalBuilder({}, None, {}).join_arms(
            arms, blocks, self.search.checkpoint.scope
        )

    def _list_branches(self, block: Block, found: Exploration) -> None:
        """Adds the conditionals and loops within `block` to `found`."""
        declared = self.search.checkpoint.scope
        for node in block.nodes:
            if isinstance(node, Conditional) and all(
                declared.has_symbols(arm.condition) for arm in node.arms
            ):
                scope = declared.create_subset(*filter(declared.has_symbols, block.scope.facts))
                found.branches.append((scope, [arm.condition for arm in node.arms], node.lines))
            elif isinstance(node, Conditional) and node.is_on_data:
                found.data_branches[node.location] = node.lines[0]
            elif isinstance(node, Loop) and node.line not in found.loop_lines:
                found.loop_lines.append(node.line)
            for inner in node.blocks:
                self._list_branches(inner, found)


def _describe_results(block: Block | None) -> list[Any]:
    """Returns what the results of two blocks like `block` must share to be joined."""
    results = block.results if block else []
    return [
        x.kind if isinstance(x, Value) else x.sort if isinstance(x, Expr) else repr(x)
        for x in results
    ]
