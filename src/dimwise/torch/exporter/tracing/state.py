"""The state of a trace in progress: its nested runs, and what each has assumed."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import sympy

from dimwise import DimwiseError, Expr
from dimwise.expr.logic import negation
from dimwise.expr.node import BOOL, EQ
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.domain.size_set import Point
from dimwise.torch.domain.worklist import Guard
from dimwise.torch.exporter.ir.nodes import Node
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.call_sites import Location, get_current_span, is_recovering_from
from dimwise.torch.exporter.tracing.heap import HeapSnapshot
from dimwise.torch.exporter.tracing.plan import JoinPlan, LoopSite, Site
from dimwise.torch.exporter.tracing.recorder import Recorder, is_in_operator
from dimwise.torch.exporter.tracing.symbols import Symbols
from dimwise.torch.shape_env.checkpoints import count_cached_results
from dimwise.torch.source_locations import (
    find_model_frame,
    format_source_line,
    walk_model_frames,
)

_DISPATCHERS = ("__torch_function__", "__torch_dispatch__")
_MAX_ENUMERATED_VALUES = 256


class Restart(BaseException):
    """Unwinds the model to a region that must run again. `except Exception` lets it pass."""


class UnsupportedControlFlowError(DimwiseError):
    """A branch or loop of the model cannot become part of the graph."""


class LoopConflict(DimwiseError):
    """An iteration does something that a loop node cannot repeat."""


class ShapeConflict(LoopConflict):
    """A size depends on the index, as that of a shorter last chunk does."""


class UnprovedTripCount(LoopConflict):
    """A `while` may end at another iteration, unless a more general state refutes that."""


class Decision(NamedTuple):
    """A branch on data, taken after `position` nodes. `predicate` holds on the side that ran."""

    position: int
    predicate: Expr
    value: bool
    line: str
    location: Location | None


class Copy(NamedTuple):
    """A `result` of the join at `site`, which in eager may be the very object `original`."""

    result: weakref.ref[Any]
    original: weakref.ref[Any]
    site: Site | LoopSite


@dataclass(eq=False)
class Run:
    """One execution of a region of the model."""

    point: Point
    frame: FrameType | None
    """The frame that contains the region; None for the whole model."""
    heap: HeapSnapshot
    forced_values: list[bool]
    """The values of the first branches on data. Each further one is True."""
    nodes: list[Node] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    """The predicates on sizes that select this run among those of its region."""
    requirements: list[Guard] = field(default_factory=list)
    """Further assumptions, whose other side is traced as a path through the whole model."""
    decisions: list[Decision] = field(default_factory=list)
    unguarded_count: int | None = None
    """The number of nodes before the first guard."""
    caught_errors: list[tuple[Point, Exception]] = field(default_factory=list)
    error: BaseException | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    changes: dict[int, Any] = field(default_factory=dict)
    proxies: dict[Any, Any] = field(default_factory=dict)
    """The variables, the changed objects and torch's record of each tensor at the end."""


class TraceState:
    """Receives the guards of a trace, and gives each to the innermost run."""

    def __init__(
        self,
        spec: DynamicShapeSpec,
        symbols: Symbols,
        recorder: Recorder,
        plan: JoinPlan,
        max_runs: int,
    ) -> None:
        """Starts a trace over `spec`. A region may take `max_runs` runs."""
        self.spec, self.symbols, self.recorder, self.plan = spec, symbols, recorder, plan
        self.max_runs = max_runs
        self._scope = Scope(spec.ranges, spec.region.facts)
        self._cache_sizes: dict[Scope, int] = {}
        self.runs: list[Run] = []
        self.convert_frame: Callable[[FrameType], bool] = lambda _: False
        """Gives the function of a frame regions. Returns whether that is a change."""
        self.restart_depth: int | None = None
        """The index in `runs` of the outermost run that must be discarded."""
        self.is_unwinding = False
        self.undo_log: list[Callable[[], None]] = []
        """For each change to a tensor object, the function that reverts it."""
        self.reshaped_tensors: list[Any] = []
        self.write_count = 0
        """The number of calls that may have written a tensor in place."""
        self.methods: dict[Any, Any] = {}
        self.copies: list[Copy] = []
        self.watch_stack: Callable[[], None] = lambda: None
        """Starts to observe the identity tests in the running functions."""
        self.tying_equations: list[Expr] = []
        self._is_assuming = False

    @property
    def scope(self) -> Scope:
        """The sizes and indices that the current run stands for."""
        return self._scope

    @scope.setter
    def scope(self, scope: Scope) -> None:
        """Narrows or widens the scope to `scope`."""
        self._cache_sizes[self._scope] = count_cached_results(self.symbols.env)
        self._scope = scope

    def count_valid_results(self, scope: Scope) -> int:
        """Returns how many cached fake results precede the last narrowing of `scope`."""
        is_current = scope is self._scope
        return count_cached_results(self.symbols.env) if is_current else self._cache_sizes[scope]

    def request_restart(self, depth: int) -> None:
        """Discards the runs from index `depth` on, at the next call of a torch function."""
        self.restart_depth = depth if self.restart_depth is None else min(depth, self.restart_depth)

    def reject_joins(self, sites: Iterable[Any]) -> None:
        """Starts the trace again without the joins at `sites`, whose results the model observes."""
        for site in set(sites) if self.restart_depth is None else ():
            if isinstance(site, LoopSite):
                self.plan.unroll_loop(site, "the model can tell one of its tensors from a copy")
            else:
                self.plan.postpone_join(site)
            self.request_restart(0)

    def add_copy(self, result: Any, original: Any, site: Site | LoopSite) -> None:
        """Records that the tensor `result` of `site` may be the object `original` in eager."""
        self.copies = [copy for copy in self.copies if copy.result() is not None]
        self.copies.append(Copy(weakref.ref(result), weakref.ref(original), site))
        self.watch_stack()

    def find_copy_sites(self, tensor: Any) -> list[Site | LoopSite]:
        """Returns the joins that make `tensor` another object than in eager; all for `...`."""
        pairs = ((copy.result(), copy.original(), copy.site) for copy in self.copies)
        return [
            site
            for a, b, site in pairs
            if a is not None and b is not None and (tensor is ... or tensor is a or tensor is b)
        ]

    def _create_guard(self, predicate: Expr, specialized_size: Expr | None = None) -> Guard:
        """Returns the guard on `predicate`, with the model's current line."""
        if (found := find_model_frame()) is None:
            return Guard(predicate)
        line = format_source_line(found.frame.f_code.co_filename, found.frame.f_lineno)
        is_from_operator = any(callee.co_name in _DISPATCHERS for callee in found.callees)
        return Guard(predicate, line, specialized_size, is_from_operator)

    def _narrow_region(self) -> None:
        """Requests a restart if the current branch can have a smaller region than it has."""
        frames = walk_model_frames(self.runs[-1].frame)
        if self.restart_depth is None and any(map(self.convert_frame, frames)):
            self.plan.version += 1
            self.request_restart(len(self.runs) - 1)

    def _is_tying(self, guard: Guard) -> bool:
        """Returns whether `guard` may determine a `Dim.AUTO` size, as it would in torch."""
        predicate = guard.predicate
        return (
            guard.is_from_operator
            and predicate.op == EQ
            and predicate not in self.plan.untied_equations
            and self.symbols.point == self.spec.example
            and any(symbol in self.spec.inferable_roots for symbol in predicate.free_symbols)
        )

    def add_guard(self, predicate: Expr, specialized_size: Expr | None) -> None:
        """Records `predicate`, which may fix `specialized_size`, unless the scope implies it."""
        if self._is_assuming or not self.runs or self.scope.can_prove(predicate):
            return
        guard, run = self._create_guard(predicate, specialized_size), self.runs[-1]
        self.scope = self.scope.create_subset(predicate)
        if is_tying := self._is_tying(guard):
            self.tying_equations.append(predicate)
        if is_tying or guard.line in self.plan.global_lines:
            run.requirements.append(guard)
        else:
            run.guards.append(guard)
            self._narrow_region()
        if run.unguarded_count is None:
            self.recorder.read_new_nodes()
            run.unguarded_count = len(run.nodes)

    def decide_on_data(self, expression: Any) -> Any:
        """Returns the next value to try for the sympy `expression`; None if it cannot branch."""
        if not self.runs or is_in_operator():
            return None
        self.recorder.read_new_nodes()
        if (read := self.symbols.read(expression)) is None:
            return None
        if read.sort == BOOL:
            return self._take_branch(expression, read)
        self._narrow_region()
        bounds = self.symbols.env.bound_sympy(expression)
        if not (bounds.is_int and bounds.upper - bounds.lower < _MAX_ENUMERATED_VALUES):
            return None
        lower, upper = int(bounds.lower), int(bounds.upper)
        while lower < upper:  # by bisection, which keeps the conds shallow
            if self.symbols.env.evaluate_expr(sympy.Le(expression, middle := (lower + upper) // 2)):
                upper = middle
            else:
                lower = middle + 1
        return lower

    def _take_branch(self, original: Any, predicate: Expr) -> bool:
        """Returns the value of `predicate` in this run, and assumes its sympy `original`."""
        run, line = self.runs[-1], self._create_guard(predicate).line
        self._narrow_region()
        if (index := len(run.decisions)) >= _MAX_ENUMERATED_VALUES:
            raise UnsupportedControlFlowError(
                f"more than {index} branches on data follow each other at {line}"
            )
        frame = next(walk_model_frames(), None)
        location = frame and (frame.f_code.co_filename, get_current_span(frame))
        value = run.forced_values[index] if index < len(run.forced_values) else True
        run.decisions.append(
            Decision(
                len(run.nodes), predicate if value else negation(predicate), value, line, location
            )
        )
        self.assume_on_data(original if value else sympy.Not(original))
        return value

    def assume_on_data(self, predicate: Any) -> None:
        """Tells the ShapeEnv the sympy `predicate`, which the control flow ensures."""
        with self.suspend_guards():
            self.symbols.env.guard_or_defer_runtime_assert(predicate, "the condition of a branch")

    @contextmanager
    def suspend_guards(self) -> Iterator[None]:
        """Records no guard or assert within the block, whose calls are the tracer's own."""
        self._is_assuming = True
        try:
            yield
        finally:
            self._is_assuming = False

    def add_assert(self, predicate: Any, message: str) -> None:
        """Records the runtime assert of the sympy `predicate`, with `message`."""
        if self._is_assuming:
            return
        if any(is_recovering_from(frame, RuntimeError) for frame in walk_model_frames()):
            raise UnsupportedControlFlowError(
                f"the model would catch the failure of {predicate}, which depends on data"
            )
        self.recorder.add_assert(predicate, message)
