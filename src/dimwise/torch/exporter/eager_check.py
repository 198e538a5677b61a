"""Compares an exported program with eager at small sizes of each path.

Python can branch where no guard records it, so a proof about the traces is not enough. Agreement
here proves nothing, and never decides that two paths merge.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from dimwise import DimwiseError, Expr
from dimwise.expr.logic import all_of
from dimwise.torch.domain.model_state import StateSnapshot, preserve_model_state
from dimwise.torch.domain.shape_spec import Inputs
from dimwise.torch.domain.size_set import Point, SizeSet, evaluate_at_point, format_point
from dimwise.torch.exporter.call_results import (
    CallResult,
    call_module,
    copy_inputs,
    find_difference,
    record_call,
)
from dimwise.torch.exporter.ir.nodes import Block, walk_nodes
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.model_errors import summarize_error
from dimwise.torch.exporter.tracing.results import Exploration
from dimwise.torch.exporter.tracing.tracer import Tracer
from dimwise.torch.exporter.write_only_state import find_read_state

_MAX_ELEMENT_COUNT = 1 << 26
"""A path is not run at a size at which one of its tensors is larger, unless the example's is."""
_MAX_CHEAP_ELEMENT_COUNT = 1 << 16
"""The same limit for the sizes that are compared in addition to a path's smallest."""
_SIZE_MARGIN = 32
"""How far above a path's smallest sizes its largest compared sizes are."""
_MAX_LISTED_WRITES = 8
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


class MismatchError(DimwiseError):
    """The program differs from eager."""


def _list_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    """Returns the fake tensor of each node of `program`, subgraphs included."""
    modules: Any = program.graph_module.modules()
    nodes = [n for m in modules if isinstance(m, torch.fx.GraphModule) for n in m.graph.nodes]
    return [value for node in nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]


def _list_dynamic_shapes(block: Block, space: SizeSet) -> list[list[Expr]]:
    """Returns the shapes in `block` that depend on `space`, without other symbols."""
    shapes = {value.shape or () for node in walk_nodes(block.nodes) for value in node.results}
    known = [
        [n for n in shape if all(s in space.ranges for s in n.free_symbols)] for shape in shapes
    ]
    return [shape for shape in known if any(size.free_symbols for size in shape)]


def _count_elements(shapes: list[list[Expr]], point: Point) -> float:
    """Returns the element count of the largest of `shapes` at `point`."""
    counts = (math.prod(evaluate_at_point(size, point) or 0 for size in s) for s in shapes)
    return max(counts, default=0)


def _cover_arms(path: Scope, arms: list[Expr]) -> Iterator[Scope]:
    """Yields few subsets of `path`, such that each of `arms` that meets it holds in one of them."""
    remaining = [arm for arm in dict.fromkeys(arms) if path.create_subset(arm).point is not None]
    while True:
        region, postponed = path, []
        for arm in remaining:
            if (subset := region.create_subset(arm)).point is None:
                postponed.append(arm)
            else:
                region = subset
        yield region
        if not (remaining := postponed):
            return


def select_points(region: Scope, shapes: list[list[Expr]], example: Point) -> list[Point]:
    """Returns the sizes in `region` at which to compare; `example` is known to fit in memory.

    For `1 <= n <= 100` they are 2, 1 and 34: the smallest with no 0 or 1, and two at which the
    tensors of `shapes` are small.
    """
    if (smallest := region.find_extreme_point(preferred_minimum=2)) is None:
        return []
    nearby = region.create_subset(*(s <= smallest[s.name] + _SIZE_MARGIN for s in region.ranges))
    extras = [region.find_extreme_point(), nearby.find_extreme_point(maximized=region.ranges)]
    limit = max(_MAX_ELEMENT_COUNT, _count_elements(shapes, example))
    points = [smallest] if _count_elements(shapes, smallest) <= limit else []
    for point in extras:
        if point and point not in points:
            if _count_elements(shapes, point) <= _MAX_CHEAP_ELEMENT_COUNT:
                points.append(point)
    return points


@contextmanager
def _use_reference_kernels() -> Iterator[None]:
    """Makes eager reproducible within the block, `torch.empty` included.

    It also disables the fused attention layers, which export never traces, and which return zeros
    at padded positions.
    """
    mode = torch.get_deterministic_debug_mode()
    is_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.set_deterministic_debug_mode(max(mode, 1))
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fused)
        torch.set_deterministic_debug_mode(mode)


def _can_run(tracer: Tracer, program: ExportedProgram) -> bool:
    """Returns whether `program` has real weights and inputs, and state that can be restored."""
    values = [*program.state_dict.values(), *program.constants.values(), *tracer.spec.leaves]
    return not (
        any(isinstance(x, torch.Tensor) and (x.is_meta or is_fake(x)) for x in values)
        or any(s.kind == InputKind.CUSTOM_OBJ for s in program.graph_signature.input_specs)
    )


class EagerCheck:
    """The comparison of one program with the model that it was exported from."""

    def __init__(self, tracer: Tracer, program: ExportedProgram, snapshot: StateSnapshot) -> None:
        """Prepares to compare `program` with the model of `tracer`, whose state is `snapshot`."""
        self._snapshot = snapshot
        self._tracer, self._module = tracer, program.module()
        self._python_writes: dict[str, None] = {}
        is_half = any(x.is_floating_point() and x.itemsize < 4 for x in _list_tensors(program))
        self._tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE

    def check_paths(self, found: Exploration) -> None:
        """Raises `MismatchError` if the program differs on a path or an arm of `found`."""
        assert found.block is not None
        spec, compared = self._tracer.spec, []
        shapes = _list_dynamic_shapes(found.block, spec.region)
        arms = [
            all_of([scope.condition, test]) for scope, tests, _ in found.branches for test in tests
        ]
        for region in (region for path in found.paths for region in _cover_arms(path.scope, arms)):
            points = [
                p for p in select_points(region, shapes, spec.example) if self._check_calls([p])
            ]
            if not points and region.has_point(spec.example) and self._check_calls([spec.example]):
                points = [spec.example]
            compared += points
        if self._python_writes:
            largest = spec.region.find_extreme_point(maximized=spec.ranges)
            is_cheap = largest and _count_elements(shapes, largest) <= _MAX_CHEAP_ELEMENT_COUNT
            if largest and is_cheap and largest not in compared and self._check_calls([largest]):
                compared.append(largest)
            self._check_state(compared)
            self._check_unsettled_state(compared, can_reach_all=not found.data_branches)

    def _check_state(self, points: list[Point]) -> None:
        """Raises `MismatchError` if eager's writes to Python state change a later call.

        The graph carries no such write. A cache or a log is harmless, so the model is called at
        `points` forward and backward, without a reset.
        """
        try:
            self._check_calls(points + points[::-1])
        except MismatchError as error:
            names = ", ".join([*self._python_writes][:_MAX_LISTED_WRITES])
            raise MismatchError(
                f"a call writes {names}, which the program does not carry, and a later call reads "
                f"that: {error}. Keep such state in a buffer, and update it in place"
            ) from error

    def _check_unsettled_state(self, points: list[Point], *, can_reach_all: bool) -> None:
        """Raises `MismatchError` if a call may read state that calls at `points` keep changing.

        With `can_reach_all`, those calls take each branch of the model.
        """
        model = self._tracer.model
        calls = [inputs for p in points if (inputs := self._create_inputs(p)) is not None]

        def run_calls() -> None:
            """Calls the model on a copy of each of the inputs."""
            for seed, inputs in enumerate(calls):
                call_module(model, copy_inputs(inputs), seed)

        with self._undo_calls():
            names = find_read_state(model, run_calls, can_reach_all=can_reach_all)
        if names:
            raise MismatchError(
                f"each call changes {', '.join(names[:_MAX_LISTED_WRITES])}, which the program "
                "does not carry, and a later call may read that. Keep such state in a buffer, and "
                "update it in place"
            )

    def _check_calls(self, points: list[Point]) -> bool:
        """Compares consecutive calls at `points`. Returns False if eager cannot run the first."""
        try:
            return self._compare_calls(points)
        except MismatchError:
            with _use_reference_kernels():
                return self._compare_calls(points)

    @contextmanager
    def _undo_calls(self, module: torch.nn.Module | None = None) -> Iterator[None]:
        """Restores the model, the program's `module` and the generators when the block exits."""
        try:
            with preserve_model_state(module, values=True):
                yield
        finally:
            self._snapshot.restore_state()

    def _create_inputs(self, point: Point) -> Inputs | None:
        """Returns the inputs at `point`, or None if the example cannot be resized to it."""
        spec = self._tracer.spec
        with preserve_model_state(None):
            inputs = self._tracer.create_inputs(point)
        return inputs if spec.has_sizes(inputs, point) else None

    def _compare_calls(self, points: list[Point]) -> bool:
        """Does the work of `_check_calls` for `points`, with the current kernels."""
        tracer, names = self._tracer, self._tracer.mutated_parameters
        calls = [(p, inputs) for p in points if (inputs := self._create_inputs(p)) is not None]
        results: list[CallResult] = []
        with self._undo_calls():
            for seed, (_, inputs) in enumerate(calls):
                try:
                    results.append(record_call(tracer.model, inputs, names, seed))
                except Exception:  # the generated values are not valid for this model
                    break
            self._python_writes |= dict.fromkeys(self._snapshot.list_python_writes())
        with self._undo_calls(self._module):
            for seed, ((point, inputs), expected) in enumerate(zip(calls, results)):
                prefix = f"the program differs from eager at {format_point(point) or 'the example'}"
                try:
                    with torch.no_grad():  # or each call of a cond or scan would trace its backward
                        actual = record_call(self._module, inputs, names, seed)
                except Exception as error:
                    summary = summarize_error(error)
                    raise MismatchError(f"{prefix}: only the program raises ({summary})") from error
                if difference := find_difference(actual, expected, self._tolerance):
                    raise MismatchError(f"{prefix}: {difference}")
        return bool(results)


def check_against_eager(tracer: Tracer, program: ExportedProgram, found: Exploration) -> None:
    """Raises `MismatchError` if `program` differs from the model of `tracer` within `found`."""
    if _can_run(tracer, program):
        with tracer.preserve_state() as snapshot:
            EagerCheck(tracer, program, snapshot).check_paths(found)
