"""Runs the blocks of a converted function, and makes each statement a region."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from dimwise.torch.exporter.tracing.merging import FILLER, MergeConflict
from dimwise.torch.exporter.tracing.plan import LoopSite, Site
from dimwise.torch.exporter.tracing.regions import Region
from dimwise.torch.exporter.tracing.search import Variables
from dimwise.torch.exporter.tracing.state import Restart, Run, TraceState
from dimwise.torch.exporter.tracing.variables import Names

DELETE_INDEX = -1
"""The index at which a block deletes its runner's `unbound_names`."""
_RAISE_INDEX = -2
JUMP, RESULT, TEST = "<jump>", "<result>", "<test>"
RUNNING, HAS_BROKEN, HAS_RETURNED = range(3)
"""The values of a loop's exit flag, which is symbolic after a `break` on data."""

type Indices[Result] = Generator[int, None, Result]


class Jump(Enum):
    """Why the remaining statements of a block do not run."""

    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()
    SKIP_ELSE = auto()
    """A loop has ended by `break`."""


class BlockKind(Enum):
    """The position of a block in its statement."""

    PLAIN = auto()
    FINALLY = auto()
    LOOP_BODY = auto()
    LOOP_TEST = auto()


@dataclass(eq=False)
class BlockInfo:
    """What the source says of a list of statements."""

    kind: BlockKind
    live_names: list[Names]
    """The variables that are live before each statement, and after the last."""
    return_live_names: Names
    jump_live_names: Names
    """Those that are live after `return`, and after `break` or `continue`."""
    used_names: list[Names]
    is_loop: list[bool]
    held_names: Names
    """The variables whose objects a caller, or an enclosing `with` or `for`, may refer to."""


@dataclass(eq=False)
class LoopState:
    """One execution of a loop, as its blocks see it."""

    site: LoopSite
    flag_name: str
    can_defer_exit: bool
    """Whether the loop can run on after a `break`, with its remaining iterations skipped."""
    is_symbolic: bool = False
    """Whether the body runs for a symbolic index, so that an error is the loop's to handle."""
    is_counted: bool = False
    """Whether a trip count stands in for the test of a `while`, which is then not evaluated."""
    may_return: bool = False
    test: Any = None
    error: BaseException | None = None


class Activation(Variables):
    """The variables of one call. `values` has those that stand for pending jumps."""

    def __init__(self, state: TraceState | None, frame: FrameType) -> None:
        """Reads and writes the locals of `frame`, which `state` traces unless it is None."""
        self.state, self.frame = state, frame
        self.values = {JUMP: None, RESULT: FILLER}
        self.unbound_names: set[str] = set()
        """A frame's locals can be assigned from outside, but only its own code deletes them."""

    def read_variables(self) -> dict[str, Any]:
        """Returns the bound variables."""
        items = self.frame.f_locals.items()
        return {k: v for k, v in items if k[0] != "<" and k not in self.unbound_names} | self.values

    def write_variables(self, values: dict[str, Any]) -> None:
        """Makes `values` the bound variables."""
        frame_locals = self.frame.f_locals
        self.unbound_names = {
            name for name in frame_locals if name[0] != "<" and name not in values
        }
        self.values = {name: value for name, value in values.items() if name[0] == "<"}
        frame_locals.update({name: value for name, value in values.items() if name[0] != "<"})

    def list_roots(self, names: Names) -> list[Any]:
        """Returns the objects from which code that uses the variables `names` can reach state."""
        variables = self.read_variables()
        if "super" in names:
            names |= set(self.frame.f_code.co_varnames[:1])
        return [variables[name] for name in sorted(names) if name in variables]


class BlockRunner:
    """Yields the indices of the statements to run, and as a context manager takes their errors."""

    def __init__(self, info: BlockInfo, activation: Activation, parent: BlockRunner | None) -> None:
        """Runs the block `info` of `activation`, within the current statement of `parent`."""
        self.info, self.activation = info, activation
        self.position = 0
        self.inner_loop: LoopState | None = None
        """The loop that the current statement is."""
        is_in_loop = parent is not None and info.kind in (BlockKind.LOOP_BODY, BlockKind.LOOP_TEST)
        self._loop = parent.inner_loop if parent and is_in_loop else None
        self._error: BaseException | None = None
        self._is_raising = self._have_all_jumped = False

    # The interface of the converted code

    @property
    def unbound_names(self) -> set[str]:
        """The variables to delete at `DELETE_INDEX`."""
        return self.activation.unbound_names

    def leave_block(self, jump: Jump, result: Any) -> None:
        """Starts `jump`, for which a function returns `result`."""
        self.activation.values[JUMP] = jump
        if jump is Jump.RETURN:
            self.activation.values[RESULT] = result

    def get_result(self) -> Any:
        """Returns what the function returns."""
        return self.activation.values[RESULT]

    def set_loop_test(self, test: Any) -> None:
        """Stores the truth of a `while` loop's `test` as an integer, which a join can merge."""
        assert self._loop is not None
        self._loop.test = test
        self.activation.values[TEST] = 1 if self._loop.is_counted or test else 0

    def __enter__(self) -> None:
        """Raises the block's error at its end. A generator would wrap a `StopIteration`."""
        if self._is_raising and self._error is not None:
            raise self._error

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        """Keeps the `error` of a statement, as its region may run again."""
        if isinstance(error, (Exception, Restart)):
            self._error, self.activation.values[JUMP] = error, None
        return self._error is not None

    def __iter__(self) -> Iterator[int]:
        """Yields the index of each statement to run."""
        activation, loop, count = self.activation, self._loop, len(self.info.used_names)
        pending = activation.values[JUMP], activation.values[RESULT]
        if self.info.kind is BlockKind.FINALLY:
            activation.values[JUMP] = None
        if loop is not None and isinstance(activation.values[loop.flag_name], torch.SymInt):
            yield from self._run_unless_exited(loop)
        else:
            yield from self._run_statements(0, count)
        if self._error is None and self.info.kind is BlockKind.FINALLY:
            activation.values[JUMP] = pending[0]
        elif self._error is not None and loop is not None and loop.is_symbolic:
            loop.error = self._error
        elif self._error is not None:
            self._is_raising = True
            yield _RAISE_INDEX

    # Regions

    def _run_statement(self, index: int) -> Indices[None]:
        """Runs statement `index` once."""
        activation = self.activation
        if activation.unbound_names:
            yield DELETE_INDEX
            activation.unbound_names = set()
        self.position = index
        yield index
        if self.info.is_loop[index] and activation.values[JUMP] is Jump.SKIP_ELSE:
            activation.values[JUMP] = None

    def _run_statements(self, start: int, limit: int) -> Indices[None]:
        """Runs the statements from `start` to before `limit`, until one jumps or raises."""
        state = self.activation.state
        while start < limit and self._error is None and self.activation.values[JUMP] is None:
            site = Site(self.info, start, len(self.info.used_names))
            if (
                state is None
                or state.restart_depth is not None
                or (stop := state.plan.get_stop(site)) > limit
            ):
                yield from self._run_statement(start)
                start += 1
                continue

            def run_body(start: int = start, stop: int = stop) -> Indices[None]:
                """Runs `start`, and the statements before `stop` as inner regions."""
                yield from self._run_statement(start)
                yield from self._run_statements(start + 1, stop)

            if (conflict := (yield from self._run_region(state, site, stop, run_body))) is None:
                start = stop
            else:
                later = range(stop + 1, site.statement_count)
                ends = (i for i in later if conflict.names and self._are_dead(conflict.names, i))
                end = site.statement_count + 1 if self._have_all_jumped else next(ends, None)
                state.plan.postpone_join(site, end)

    def _are_dead(self, names: Any, index: int) -> bool:
        """Returns whether none of the variables `names` is live before statement `index`."""
        return not any(name[0] == "<" or name in self.info.live_names[index] for name in names)

    def _run_region(
        self, state: TraceState, site: Site, stop: int, run_body: Callable[[], Indices[None]]
    ) -> Indices[MergeConflict | None]:
        """Runs `run_body`, the statements from `site` to before `stop`. Returns why none joined."""
        activation = self.activation
        names = frozenset[str]().union(*self.info.used_names[max(site.position, 0) : stop])
        self._have_all_jumped = False
        roots, held = activation.list_roots(names), activation.list_roots(self.info.held_names)
        region = Region(state, site, activation, roots, activation.frame, held)
        region.search.heap.add_function(
            activation.frame.f_code, activation.frame.f_globals, sorted(names)
        )
        for run in region.iterate_runs(lambda runs: self._select_live(runs, stop)):
            yield from run_body()
            run.error, self._error = self._error, None
        self._error = region.error
        return region.conflict

    def _run_unless_exited(self, loop: LoopState) -> Indices[None]:
        """Runs the whole block in the arm in which the exit flag of `loop` is not set."""
        activation, count = self.activation, len(self.info.used_names)
        state = activation.state
        assert state is not None

        def run_body() -> Indices[None]:
            """Runs the block or skips it."""
            if activation.values[loop.flag_name] == RUNNING:
                yield from self._run_statements(0, count)

        site = Site(self.info, -1, count)
        if state.plan.get_stop(site) > count or (
            yield from self._run_region(state, site, count, run_body)
        ):
            state.plan.undeferred_loops.add(loop.site)
            state.plan.version += 1
            state.request_restart(0)
            self._error = Restart()

    def _select_live(self, runs: list[Run], stop: int) -> list[dict[str, Any]]:
        """Returns the variables of each of `runs` that code from statement `stop` on can read."""
        info, loop = self.info, self._loop
        states = [dict(run.variables) for run in runs]
        self._have_all_jumped = loop is None and all(values[JUMP] for values in states)
        is_on_data = any(run.decisions for run in runs)
        if info.kind is BlockKind.LOOP_TEST and not is_on_data:
            raise MergeConflict("a loop's test depends on sizes")
        if loop is not None and stop == len(info.used_names) and len({s[JUMP] for s in states}) > 1:
            can_defer = loop.can_defer_exit and (is_on_data or loop.is_symbolic)
            for values in states:
                if values[JUMP] is Jump.CONTINUE:
                    values[JUMP] = None
                elif values[JUMP] is not None and can_defer:
                    loop.may_return |= values[JUMP] is Jump.RETURN
                    values[loop.flag_name] = (
                        HAS_RETURNED if values[JUMP] is Jump.RETURN else HAS_BROKEN
                    )
                    values[JUMP] = None
        if len(jumps := {values[JUMP] for values in states}) > 1:
            raise MergeConflict("only some arms jump", [JUMP])
        live = {None: info.live_names[stop], Jump.RETURN: info.return_live_names}.get(
            jumps.pop(), info.jump_live_names
        )
        return [{k: v for k, v in values.items() if k[0] == "<" or k in live} for values in states]
