"""Runs a region of the model once for each way through it.

Sizes select a way by guards: the search asks the engine for a point that no earlier run covers.
Data selects one by decisions, whose tree the search traverses depth first at each point.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dimwise import Expr
from dimwise.expr.logic import all_of, negation
from dimwise.torch.domain.size_set import Point, format_point
from dimwise.torch.domain.worklist import CoverageWorklist, Guard, Uncovered, prune_guards
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.checkpoints import Checkpoint
from dimwise.torch.exporter.tracing.heap import HeapSnapshot
from dimwise.torch.exporter.tracing.model_errors import is_raised_by_model
from dimwise.torch.exporter.tracing.state import Run, TraceState, UnsupportedControlFlowError

type Runs[Result] = Generator[Run, None, Result]
"""The consumer executes the region for each run, and stores what that raises in `run.error`."""


class InterruptedSearch(Exception):
    """A restart was requested, or an effect of a run cannot be undone."""


class Variables:
    """The local variables of a region."""

    def __init__(self) -> None:
        """Starts with none."""
        self.values: dict[str, Any] = {}

    def read_variables(self) -> dict[str, Any]:
        """Returns the bound variables."""
        return dict(self.values)

    def write_variables(self, values: dict[str, Any]) -> None:
        """Makes `values` the bound variables."""
        self.values = dict(values)


@dataclass(eq=False)
class Arm:
    """The runs of a region at `point`, which are the same wherever `guards` hold."""

    point: Point
    runs: list[Run]
    guards: list[Guard]
    requirements: list[Guard]
    scope: Scope
    error: BaseException | None
    """What the region raises for all data, or what tracing raises for some."""

    @property
    def condition(self) -> Expr:
        """The conjunction of the guards."""
        return all_of([guard.predicate for guard in self.guards])


class Search:
    """The ways through one execution of a region."""

    def __init__(
        self, state: TraceState, variables: Variables, roots: Iterable[Any], frame: FrameType | None
    ) -> None:
        """Saves `state`, `variables` and the objects below `roots`, for a region in `frame`."""
        self.state, self.variables, self._frame = state, variables, frame
        self.checkpoint, self.saved_variables = Checkpoint(state), variables.read_variables()
        self.heap = HeapSnapshot(state.methods)
        self.heap.add_roots(roots)
        self.depth = len(state.runs)
        self.is_root = not state.runs
        self.has_global_effects = self.has_opaque_effects = False
        self.arms: list[Arm] = []
        self.uncovered: list[Uncovered] = []
        self.reason = ""
        """Why the search stopped early."""
        self._is_modified = False

    def restore_start(self) -> None:
        """Undoes the last run. If that is impossible, it interrupts the enclosing run too."""
        if self._is_modified:
            self._is_modified = False
            self.checkpoint.restore_trace()
            self.variables.write_variables(self.saved_variables)
            if not self.heap.restore_objects() and not self.is_root:
                self.has_opaque_effects = True
                self.state.request_restart(self.depth - 1)
                raise InterruptedSearch

    def run_region(
        self, point: Point, forced_values: list[bool], prepare: Callable[[], None] | None = None
    ) -> Runs[Run]:
        """Runs the region once at `point` with `forced_values`, after calling `prepare`."""
        state, recorder = self.state, self.state.recorder
        self.restore_start()
        state.symbols.move_hints(point)
        run, nodes = Run(point, self._frame, self.heap, forced_values), recorder.nodes
        recorder.read_new_nodes()
        recorder.nodes, self._is_modified = run.nodes, True
        state.runs.append(run)
        if prepare is not None:
            prepare()
        module_depth = len(module_stack := recorder.tracer.module_stack)
        yield run
        while len(module_stack) > module_depth:  # torch does not leave a module that raises
            module_stack.popitem()
        recorder.read_new_nodes()
        recorder.nodes = nodes
        state.runs.pop()
        if state.restart_depth is not None:
            raise InterruptedSearch
        if run.guards or run.decisions or self.arms:
            self.capture_state(run)
        return run

    def capture_state(self, run: Run) -> None:
        """Stores the present variables, objects and tensors in `run`."""
        run.variables, run.changes = (
            self.variables.read_variables(),
            dict(self.heap.iterate_changes()),
        )
        run.proxies = self.state.recorder.tracer.tensor_tracker.data.copy()
        self.has_global_effects |= self.checkpoint.has_global_effects()

    def run_arm(self, point: Point) -> Runs[Arm]:
        """Runs the region at `point`, once for each sequence of decisions."""
        runs: list[Run] = []
        forced_values: list[bool] = []
        error = None
        while error is None:
            version = self.state.plan.version
            run = yield from self.run_region(point, forced_values)
            if run.decisions and self.state.plan.version != version:
                runs, forced_values = [], []  # the runs must agree on what precedes a decision
                continue
            runs.append(run)
            if run.error is not None and not (run.decisions and is_raised_by_model(run.error)):
                error = run.error
            forced_values = [decision.value for decision in run.decisions]
            while forced_values and not forced_values[-1]:
                forced_values.pop()
            if not forced_values:
                break
            forced_values[-1] = False
            if len(runs) >= self.state.max_runs:
                line = run.decisions[0].line
                error = UnsupportedControlFlowError(
                    f"{len(runs)} traces do not cover the branches on data from {line}"
                )
        if all(run.error is not None for run in runs):
            error = error or runs[-1].error
        guards = [guard for run in runs for guard in run.guards]
        requirements = [guard for run in runs for guard in run.requirements]
        if self.is_root:
            guards, requirements = requirements + guards, []
        return Arm(point, runs, guards, requirements, self.checkpoint.scope, error)

    def cover_sizes(self, first: Arm, accept: Callable[[Arm], None] = lambda _: None) -> Runs[None]:
        """Sets `arms` to `first` and further disjoint ones, each of which is passed to `accept`."""
        scope, max_runs = self.checkpoint.scope, self.state.max_runs
        worklist = CoverageWorklist(scope)
        self.arms, self.reason = [], ""
        for count, point in enumerate(worklist.iterate_points(first.point, "Covering sizes")):
            if count == max_runs:
                self.reason = f"{max_runs} traces were not enough; see max_traces"
                break
            arm = (yield from self.run_arm(point)) if count else first
            guards = arm.guards
            self._exclude_earlier_arms(arm)
            if not scope.create_subset(arm.condition).has_point(point):
                self.reason = f"the trace at {format_point(point)} does not hold at that very size"
                break
            worklist.mark_covered(arm.guards)
            self.arms.append(arm)
            accept(arm)
            if reason := worklist.detect_specialization(guards, max(max_runs // 4, 1)):
                self.reason = reason
                self.state.plan.has_specialized_size |= self.is_root
                break
        self.uncovered = worklist.list_uncovered_regions()

    def _exclude_earlier_arms(self, arm: Arm) -> None:
        """Prunes the guards of `arm`, adds those that make it disjoint, and sets its scope."""
        outer = self.checkpoint.scope
        arm.guards = prune_guards(outer, arm.guards)
        scope = outer.create_subset(*(guard.predicate for guard in arm.guards))
        for other in self.arms:
            if not scope.create_subset(other.condition).is_empty:
                arm.guards.append(Guard(negation(other.condition)))
                scope = scope.create_subset(arm.guards[-1].predicate)
        arm.scope = scope.create_subset(*(guard.predicate for guard in arm.requirements))
