"""Decides how each loop of a converted function runs: as in Python, or as one `Loop` node."""

from collections.abc import Generator, Iterator
from functools import partial
from types import GeneratorType
from typing import Any

import torch

from dimwise import Expr
from dimwise.expr.node import CONST, GE, LE
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.tracing.blocks import (
    HAS_BROKEN,
    HAS_RETURNED,
    JUMP,
    RUNNING,
    TEST,
    BlockRunner,
    Jump,
    LoopState,
)
from dimwise.torch.exporter.tracing.loops import FailingIteration, Iteration, LoopSource, LoopTracer
from dimwise.torch.exporter.tracing.placeholders import create_number
from dimwise.torch.exporter.tracing.plan import LoopSite
from dimwise.torch.exporter.tracing.sequences import Segment, is_symbolic_sequence, list_parts
from dimwise.torch.exporter.tracing.state import (
    LoopConflict,
    Restart,
    ShapeConflict,
    TraceState,
    UnprovedTripCount,
    UnsupportedControlFlowError,
)
from dimwise.torch.exporter.tracing.variables import Names
from dimwise.torch.source_locations import format_source_line

type Steps[Result] = Generator[Any, None, Result]
_WHOLE, _WITHOUT_LAST, _VARYING = range(3)
"""The strategies: all iterations with fixed shapes, all but the last, and all with any shapes."""
_STRATEGY_COUNT = 6
"""Each is tried from the first iteration, and then from the second."""


def trace_segment(
    state: TraceState, source: LoopSource, length: Any, run_iteration: Iteration, run_plainly: Any
) -> Steps[None]:
    """Runs `length` iterations of `source`, as many as possible of them in a `Loop` node.

    `run_iteration` runs the body for a symbolic index. `run_plainly` runs it as Python would, and
    returns whether the loop goes on.
    """
    state.recorder.read_new_nodes()
    plan, start = state.plan, 0
    attempt, reason = plan.loop_attempts.get(source.site, 0), plan.unrolled_loops.get(source.site)
    count: Any = state.symbols.read(length)
    is_constant = count is None or count.op == CONST
    while attempt < _STRATEGY_COUNT and not is_constant and reason is None:
        if not length > start:
            return
        peeled_count, strategy = divmod(attempt, 3)
        if start < peeled_count or (strategy == _WITHOUT_LAST and not length > start + 1):
            if not (yield from run_plainly(start)):
                return
            start += 1
            continue
        tracer = LoopTracer(state, source, length - start - (strategy == _WITHOUT_LAST))
        try:
            shifted = partial(lambda offset, index: run_iteration(index + offset), start)
            yield from tracer.trace_loop(shifted, allows_varying_shapes=strategy == _VARYING)
        except FailingIteration as failing:
            yield from run_plainly(failing.index + start)
            plan.unroll_loop(source.site, "torch cannot trace some of its iterations")
            state.request_restart(0)
            raise Restart from None
        except LoopConflict as conflict:
            attempt = attempt + 1 if isinstance(conflict, ShapeConflict) else 3 * (peeled_count + 1)
            if attempt >= _STRATEGY_COUNT:
                plan.unroll_loop(source.site, reason := str(conflict))
            continue
        plan.loop_attempts[source.site] = attempt
        if strategy == _WITHOUT_LAST:
            yield from run_plainly(length - 1)
        return
    if reason is not None and not is_constant and not state.scope.has_symbols(count):
        raise UnsupportedControlFlowError(
            f"the loop at {source.site.line} cannot be converted, as {reason}"
        )
    for index in range(start, length):
        if not (yield from run_plainly(index)):
            return


class LoopRunner:
    """The iterator of one `for` or `while` statement."""

    def __init__(self, block: BlockRunner, names: tuple[Names, Names, Names, Names, bool]) -> None:
        """Prepares the current statement of `block`.

        `names` has its used, carried and finally live variables, its targets, and if it has `else`.
        """
        used, carried, exit_names, targets, self._has_else = names
        self._targets = targets
        self._activation = activation = block.activation
        self._state, frame = activation.state, activation.frame
        site = LoopSite(
            (block.info, block.position),
            format_source_line(frame.f_code.co_filename, frame.f_lineno),
        )
        can_defer = self._state is not None and site not in self._state.plan.undeferred_loops
        block.inner_loop = self._loop = LoopState(
            site, f"<exit{id(block.info)}>", can_defer and not targets & exit_names
        )
        self._source = LoopSource(
            site, frame, activation, lambda: activation.list_roots(used), used, carried, exit_names
        )
        activation.values[self._loop.flag_name] = RUNNING

    def _run_plainly(self, item: Any) -> Steps[bool]:
        """Runs the body once for `item`. Returns whether the loop goes on."""
        self._activation.unbound_names -= self._targets
        yield item
        values = self._activation.values
        jump, flag = values[JUMP], values[self._loop.flag_name]
        values[JUMP] = {Jump.CONTINUE: None, Jump.BREAK: Jump.SKIP_ELSE}.get(jump, jump)
        return values[JUMP] is None and (isinstance(flag, torch.SymInt) or flag == RUNNING)

    def _run_symbolically(self, *items: Any) -> Steps[BaseException | None]:
        """Runs the loop's blocks for each of `items`, symbolically. Returns their error."""
        loop = self._loop
        loop.is_symbolic, loop.error = True, None
        for item in items:
            if item is False and len(items) > 1:
                self._activation.values[TEST] = 0
            if loop.error is None and not (yield from self._run_plainly(item)):
                loop.error = LoopConflict("it ends by `break` or `return`")
        loop.is_symbolic = False
        return loop.error

    def _finish_loop(self) -> None:
        """Turns the exit flag into the jump that it stands for."""
        flag = self._activation.values.pop(self._loop.flag_name)
        self._activation.values.pop(TEST, None)
        if self._activation.values[JUMP] is None:
            if self._loop.may_return and flag == HAS_RETURNED:
                self._activation.values[JUMP] = Jump.RETURN
            elif self._has_else and flag == HAS_BROKEN:
                self._activation.values[JUMP] = Jump.SKIP_ELSE

    def iterate_items(self, iterable: Any) -> Iterator[Any]:
        """Yields the items of `iterable` for which the body is to run."""
        is_symbolic = self._state is not None and is_symbolic_sequence(iterable)
        self._loop.can_defer_exit &= not isinstance(iterable, GeneratorType)
        is_running = True

        def run_item(item: Any) -> Steps[bool]:
            """Runs the body for `item`, and returns whether the loop goes on."""
            nonlocal is_running
            is_running = yield from self._run_plainly(item)
            return is_running

        for part in list_parts(iterable) if is_symbolic else iterable:
            if self._state is None or type(part) is not Segment:
                yield from run_item(part)
            else:

                def run_iteration(index: Any, part: Segment = part) -> Steps[BaseException | None]:
                    """Runs the body for the item of `part` at the symbolic `index`."""
                    try:
                        item = part.get_item(index)
                    except Exception as error:
                        return error
                    return (yield from self._run_symbolically(item))

                plain = lambda index, part=part: run_item(part.get_item(index))  # noqa: E731
                yield from trace_segment(
                    self._state, self._source, part.length, run_iteration, plain
                )
            if not is_running:
                break
        self._finish_loop()

    def _read_slack(self, state: TraceState) -> Expr | None:
        """Returns the size `e` if the last test is `e >= 0`, and else None."""
        test = self._loop.test
        predicate = state.symbols.read(test) if type(test) is torch.SymBool else None
        if (
            predicate is None
            or predicate.op not in (GE, LE)
            or not state.scope.has_symbols(predicate)
        ):
            return None
        return as_expr((predicate.args[0] - predicate.const) * (1 if predicate.op == GE else -1))

    def _repeat_counted(self, state: TraceState, trip_count: Expr) -> Steps[bool]:
        """Runs `trip_count` iterations of a `while`, and their tests. Returns whether more follow.

        The count is a guess, and the general iteration proves it: its test must be `i + 1 < count`.
        """
        loop, is_running = self._loop, True

        def run_plainly(_: Any) -> Steps[bool]:
            """Runs the body and the test, and returns whether the loop goes on."""
            nonlocal is_running
            if is_running := (yield from self._run_plainly(True)):
                self._activation.values[TEST] = 0
                yield False
                is_running = bool(self._activation.values[TEST] != 0)
            return is_running

        def run_iteration(index: Any) -> Steps[BaseException | None]:
            """Runs the body and the test for the symbolic `index`, and returns what they raise."""
            nonlocal is_running
            loop.is_counted, loop.test = True, None
            error = yield from self._run_symbolically(True, False)
            loop.is_counted, self._activation.values[TEST] = False, 1
            slack, remaining = self._read_slack(state), trip_count - 1 - state.symbols.read(index)
            is_proved = slack is not None and state.scope.can_prove(
                ((slack >= 0) & (remaining > 0)) | ((slack < 0) & (remaining == 0))
            )
            is_running = False
            return error or (None if is_proved else UnprovedTripCount("its test is no counter"))

        length = create_number(state, trip_count)
        yield from trace_segment(state, self._source, length, run_iteration, run_plainly)
        return is_running

    def _repeat_on_data(self, state: TraceState, *, is_final: bool) -> Steps[bool]:
        """Converts the rest of a `while` on data. Returns if it did; `is_final` raises."""
        self._activation.values[TEST] = 1
        tracer = LoopTracer(state, self._source, None, TEST)
        try:
            yield from tracer.trace_loop(
                lambda _: self._run_symbolically(True, False), allows_varying_shapes=True
            )
        except LoopConflict as conflict:
            if is_final:
                message = f"the loop at {self._source.site.line} cannot be converted, as {conflict}"
                raise UnsupportedControlFlowError(message) from conflict
            return False
        return True

    def repeat_steps(self) -> Iterator[bool]:
        """Yields False to evaluate the test of a `while` loop, and True to run its body."""
        activation, state = self._activation, self._state
        has_failed, last_slack = False, None
        while True:
            activation.values[TEST] = 0
            yield False
            test = activation.values[TEST]
            if not test != 0:
                break
            if state is not None and isinstance(test, torch.SymInt):
                if (yield from self._repeat_on_data(state, is_final=has_failed)):
                    break
                has_failed = True  # the first iteration may differ from the others
            elif state is not None:
                slack = self._read_slack(state)
                step = None if slack is None or last_slack is None else last_slack - slack
                if (
                    (last_slack := slack) is not None
                    and step is not None
                    and step.op == CONST
                    and step.const > 0
                ):
                    if not (yield from self._repeat_counted(state, last_slack // step + 1)):
                        break
                    last_slack = None
            if not (yield from self._run_plainly(True)):
                break
        self._finish_loop()
