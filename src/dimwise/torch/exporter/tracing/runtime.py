"""The functions that converted code calls. Outside a trace they do what the original code does."""

import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch

from dimwise.torch.exporter.tracing.blocks import Activation, BlockInfo, BlockRunner
from dimwise.torch.exporter.tracing.builtins import find_replacement
from dimwise.torch.exporter.tracing.iteration import LoopRunner, trace_segment
from dimwise.torch.exporter.tracing.loops import LoopSource
from dimwise.torch.exporter.tracing.plan import LoopSite, Site
from dimwise.torch.exporter.tracing.recorder import is_in_operator
from dimwise.torch.exporter.tracing.regions import Region
from dimwise.torch.exporter.tracing.search import Variables
from dimwise.torch.exporter.tracing.sequences import (
    Segment,
    SymbolicList,
    is_symbolic_sequence,
    list_parts,
)
from dimwise.torch.exporter.tracing.state import Restart, TraceState
from dimwise.torch.source_locations import find_model_frame, format_source_line

active_state: ContextVar[TraceState | None] = ContextVar("active_state", default=None)
_INDEXED_TYPES = (list, tuple, torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)
_VALUE = "<value>"
_get_signature = lru_cache(maxsize=None)(inspect.signature)


def get_state() -> TraceState | None:
    """Returns the trace that runs the caller; None within a subgraph or a kernel of torch's."""
    state = active_state.get()
    return state if state is not None and state.runs and not is_in_operator() else None


def enter_block(info: BlockInfo, parent: BlockRunner | None) -> BlockRunner:
    """Returns the runner of the block `info`, within that of `parent` or at a function's start."""
    activation = Activation(get_state(), sys._getframe(1)) if parent is None else parent.activation
    return BlockRunner(info, activation, parent)


def iterate_loop(block: BlockRunner, names: Any, iterable: Any) -> Iterator[Any]:
    """Returns the iterator for the `for` loop over `iterable` in `block`, which uses `names`."""
    return LoopRunner(block, names).iterate_items(iterable)


def repeat_loop(block: BlockRunner, names: Any) -> Iterator[bool]:
    """Returns the iterator for the `while` loop in `block`, which uses `names`."""
    return LoopRunner(block, names).repeat_steps()


def evaluate_region(site: Site, thunk: Callable[[], Any]) -> Any:
    """Returns `thunk()`, the expression at `site`, with its branches joined if that is possible."""
    state = get_state()
    if state is None or state.restart_depth is not None or site in state.plan.stops:
        return thunk()
    variables = Variables()
    region = Region(state, site, variables, [thunk], sys._getframe())
    for run in region.iterate_runs(lambda runs: [other.variables for other in runs]):
        try:
            variables.values[_VALUE] = thunk()
        except (Exception, Restart) as error:
            run.error = error
    if region.error is not None:
        raise region.error
    if region.conflict is not None:
        state.plan.postpone_join(site)
        return thunk()
    return variables.values[_VALUE]


def _fold_items(
    state: TraceState, site: Site, items: Any, initial: Any, step: Callable[..., Any]
) -> Any:
    """Returns the result of `value = step(value, item)` over `items` at `site`, from `initial`."""
    variables, caller = Variables(), find_model_frame()
    variables.values[_VALUE] = initial
    line = (
        format_source_line(caller.frame.f_code.co_filename, caller.frame.f_lineno) if caller else ""
    )
    source = LoopSource(
        LoopSite(site, line), sys._getframe(), variables, lambda: [step, *variables.values.values()]
    )
    for part in list_parts(items):
        segment = part if type(part) is Segment else Segment(1, [part].__getitem__)

        def run_plainly(index: Any, segment: Segment = segment) -> Generator[None, None, bool]:
            """Applies the step to item `index` of `segment`."""
            variables.values[_VALUE] = step(variables.values[_VALUE], segment.get_item(index))
            yield
            return True

        def run_iteration(
            index: Any, run: Any = run_plainly
        ) -> Generator[None, None, BaseException | None]:
            """Calls `run` for the symbolic `index`, and returns what that raises."""
            try:
                yield from run(index)
            except (Exception, Restart) as error:
                return error
            return None

        for _ in trace_segment(state, source, segment.length, run_iteration, run_plainly):
            pass
    return variables.values[_VALUE]


def map_items(site: Site, comprehension: Callable[[Any], Any], items: Any) -> Any:
    """Returns `comprehension(items)`, which is at `site`. A symbolic sequence becomes a loop."""
    if (state := get_state()) is None or not is_symbolic_sequence(items):
        return comprehension(items)
    step: Any = _Extender(comprehension)
    result = _fold_items(state, site, items, [], step)
    return result if type(comprehension(())) is list else SymbolicList(list_parts(result), map)


class _Extender(tuple[Any]):
    """Appends what a comprehension yields for one item. A heap snapshot enters a tuple."""

    __slots__ = ()

    def __new__(cls, comprehension: Callable[[Any], Any]) -> _Extender:
        """Wraps `comprehension`."""
        return super().__new__(cls, [comprehension])

    def __call__(self, results: Any, item: Any) -> Any:
        """Returns `results` followed by the elements for `item`."""
        return results + list(self[0]((item,)))


def resolve_callee(callee: Any) -> Any:
    """Returns what to call for `callee`, which is itself unless that would specialize a size."""
    if (state := get_state()) is None:
        return callee
    if callee is sum:
        frame = sys._getframe(1)
        site = Site((id(frame.f_code), frame.f_lasti))
        return lambda items, /, start=0: (
            _fold_items(state, site, items, start, lambda a, b: a + b)
            if is_symbolic_sequence(items)
            else sum(items, start)
        )
    if (found := find_replacement(callee)) is None:
        return callee
    replacement, bound = found

    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        """Returns the symbolic result for `args` and `kwargs`, or else that of the callee."""
        try:
            _get_signature(replacement).bind(state, *bound, *args, **kwargs)
        except TypeError:
            return callee(*args, **kwargs)
        result = replacement(state, *bound, *args, **kwargs)
        return callee(*args, **kwargs) if result is NotImplemented else result

    return call_replacement


def get_type_witness(value: Any) -> Any:
    """Returns the operand of `isinstance` for `value`, which is a tuple if it stands for one."""
    return () if type(value) is SymbolicList and value.kind is tuple else value


def unpack_items(items: Any) -> Any:
    """Returns a copy of the iterable `items`, which a later operand of its display may change."""
    is_symbolic = get_state() is not None and is_symbolic_sequence(items)
    return SymbolicList(list_parts(items)) if is_symbolic else [*items]


def chain_items(kind: type, *groups: Any) -> Any:
    """Returns the list or tuple, as `kind` says, of the items of the iterables `groups`."""
    if get_state() is None or not any(map(is_symbolic_sequence, groups)):
        return kind(item for group in groups for item in group)
    return SymbolicList([part for group in groups for part in list_parts(group)], kind)


def get_item(container: Any, index: Any) -> Any:
    """Returns `container[index]`. An index that is data selects among the items by branches."""
    if (
        isinstance(container, _INDEXED_TYPES)
        and type(container) is not SymbolicList
        and container
        and get_state()
    ):
        is_scalar = isinstance(index, torch.Tensor) and not index.is_floating_point()
        number = index.item() if is_scalar and index.dtype is not torch.bool else index
        if type(number) is torch.SymInt and number.node.hint is None:
            torch._check((-len(container) <= number) & (number < len(container)))
            index = number % len(container)
    return container[index]


def join_items(state: TraceState, function: Any, items: SymbolicList, dim: int = 0) -> Any:
    """Returns `function(items, dim)`, where `function` is `torch.stack` or `torch.cat`."""

    pieces = []
    for part in items.parts:
        if type(part) is Segment and part.stacked is None:
            site = Site(part.get_item.__code__)
            mapped = _fold_items(
                state, site, SymbolicList([part]), [], lambda results, item: results + [item]
            )
            parts = list_parts(mapped)
        else:
            parts = [part]
        for item in parts:
            if type(item) is not Segment:
                pieces.append(item.unsqueeze(dim) if function is torch.stack else item)
            elif function is torch.stack:
                pieces.append(item.stacked.movedim(0, dim))
            else:
                axis = range(item.stacked.dim() - 1)[dim]
                pieces.append(item.stacked.movedim(0, axis).flatten(axis, axis + 1))
    return torch.cat(pieces, dim) if pieces else function([], dim)
