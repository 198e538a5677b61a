"""`verify`: compares an artefact with the eager model on every path, or says what is untested."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from dimwise import DimwiseError, Expr, InputError, parse
from dimwise.torch.domain.artefacts import Runner, create_runner, has_dynamic_inputs
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.domain.object_inputs import flatten_declared_call, has_object_inputs
from dimwise.torch.domain.shape_spec import DynamicShapeSpec, Inputs
from dimwise.torch.domain.size_constraints import Constraints
from dimwise.torch.domain.size_set import Point, evaluate_at_point, format_point
from dimwise.torch.exporter.paths import read_record
from dimwise.torch.exporter.tracing.tracer import MakeInputs
from dimwise.torch.recording.recorded_calls import RecordedCalls
from dimwise.torch.verification import sizes
from dimwise.torch.verification.arm_coverage import ArmCoverage
from dimwise.torch.verification.comparison import (
    Values,
    find_mismatch,
    iterate_leaves,
    summarize_error,
)
from dimwise.torch.verification.conditions import (
    ConditionProbe,
    ModelConditions,
    find_model_conditions,
)
from dimwise.torch.verification.eager_errors import is_rejected_for_sizes
from dimwise.torch.verification.flat_calls import verify_flat_call, verify_recorded_calls
from dimwise.torch.verification.inputs import InputRandomizer, create_inputs

_MAX_LISTED = 10
_MAX_UNTRACED_POINTS = 4096
"""The most sizes of an untraced region that are compared one by one."""
_OPTIONAL_SECONDS = 2.0
"""The time for the sizes that no condition requires."""

type Failures = list[tuple[Point, str]]


class VerificationError(DimwiseError, AssertionError):
    """An artefact differs from eager, or could not be compared with it.

    `wrong`, `refused` and `untested` list `(sizes, description)` pairs.
    """

    def __init__(
        self, size_count: int, wrong: Failures, refused: Failures, untested: Failures
    ) -> None:
        """Reports the `wrong` and `refused` among `size_count` sizes, and the `untested` ones."""
        lines = [f"{len(wrong) + len(refused)} of the {size_count} sizes tested differ from eager"]
        lines[0] += ", and some declared sizes could not be tested" if untested else ""
        for title, failures in ("Differs", wrong), ("Rejected", refused), ("Untested", untested):
            lines += [
                f"  {title} at {format_point(point)}: {description}"
                for point, description in failures[:_MAX_LISTED]
            ]
            if len(failures) > _MAX_LISTED:
                lines.append(f"  and at {len(failures) - _MAX_LISTED} more")
        super().__init__("\n".join(lines))
        self.wrong, self.refused, self.untested = wrong, refused, untested

    def __reduce__(self) -> Any:
        """Returns the pickle recipe of an `AssertionError` with the same message."""
        return AssertionError, self.args


@dataclass
class _CallResult:
    """Copies of what one call returned and wrote."""

    outputs: Values
    is_flat: bool
    """Whether the outputs are one leaf or a list of leaves, as a runtime returns them."""
    inputs: Values
    buffers: Values
    written_buffers: set[str]


def _copy_tensors(values: Values) -> Values:
    """Returns `values` with each tensor cloned."""
    return {path: x.clone() if torch.is_tensor(x) else x for path, x in values.items()}


def _get_buffers(function: Any) -> Values:
    """Returns the dense buffers of `function` by name; none unless it is a module."""
    module = getattr(function, "_orig_mod", function)
    buffers = module.named_buffers() if isinstance(module, torch.nn.Module) else ()
    return {f"buffer {n}": x for n, x in buffers if x.layout == torch.strided and not x.is_meta}


def _call_function(function: Callable[..., Any], inputs: Inputs) -> _CallResult:
    """Calls `function` with `inputs`, and returns a copy of its results."""
    leaves = dict(iterate_leaves(inputs[0], "args")) | dict(iterate_leaves(inputs[1], "kwargs"))
    before = _copy_tensors(_get_buffers(function))
    with torch.no_grad():
        result = function(*inputs[0], **inputs[1])
        after = _get_buffers(function)
        return _CallResult(
            _copy_tensors(dict(iterate_leaves(result, "output"))),
            all(map(pytree.tree_is_leaf, result if type(result) is list else [result])),
            _copy_tensors({f"input {p}": x for p, x in leaves.items() if torch.is_tensor(x)}),
            _copy_tensors(after),
            {name for name, x in before.items() if name not in after or not x.equal(after[name])},
        )


@dataclass
class _Verifier:
    """Compares one artefact with one model, and collects the failures."""

    runner: Runner
    model: Any
    spec: DynamicShapeSpec
    make_inputs: MakeInputs | None
    tolerances: tuple[float, float]
    seed: int

    def __post_init__(self) -> None:
        """Creates the empty lists of compared sizes and of failures."""
        self.compared: list[Point] = []
        self.wrong: Failures = []
        self.refused: Failures = []
        self.untested: Failures = []
        self.coverage = ArmCoverage({})
        self._randomizer = None if self.make_inputs else InputRandomizer(self.spec, self.seed)

    def create_inputs(self, point: Point, *, is_randomized: bool = False) -> Inputs:
        """Returns the same new inputs at each call for `point`; tiled unless `is_randomized`."""
        with preserve_model_state(None):
            inputs = create_inputs(self.spec, point, self.make_inputs)
        if is_randomized and self._randomizer:
            return self._randomizer.randomize_inputs(inputs)
        return inputs

    def _run_model(self, point: Point, call_count: int, is_randomized: bool) -> list[_CallResult]:
        """Returns the results of up to `call_count` consecutive eager calls at `point`.

        `is_randomized` is as in `create_inputs`.
        """
        results: list[_CallResult] = []
        # If the artefact's state cannot be restored, the model's advances in step with it.
        with preserve_model_state(
            None if self.runner.has_hidden_state else self.model, values=True
        ):
            for _ in range(call_count):
                inputs = self.create_inputs(point, is_randomized=is_randomized)
                try:
                    with self.coverage.observe_calls():
                        results.append(_call_function(self.model, inputs))
                except Exception:
                    if not results:
                        raise
                    break
        return results

    def _find_difference(self, actual: _CallResult, expected: _CallResult) -> str | None:
        """Returns a message for the first difference of `actual` from `expected`, or None."""
        outputs = actual.outputs
        if actual.is_flat and not isinstance(self.runner.function, torch.nn.Module):
            if len(outputs) != len(expected.outputs):
                return f"{len(outputs)} outputs; expected {len(expected.outputs)}"
            outputs = dict(zip(expected.outputs, outputs.values()))
        pairs = [(outputs, expected.outputs)]
        if not self.runner.is_flat:
            pairs.append((actual.inputs, expected.inputs))
        for name in sorted(actual.written_buffers | expected.written_buffers):
            a, b = actual.buffers.get(name), expected.buffers.get(name)
            if a is not None and b is not None and a.shape == b.shape:  # a cache may grow in eager
                pairs.append(({name: a}, {name: b}))
        return next(filter(None, (find_mismatch(*pair, *self.tolerances) for pair in pairs)), None)

    def compare_point(self, point: Point, call_count: int, conditions: ModelConditions) -> None:
        """Compares `call_count` consecutive calls at `point`, and records the outcome.

        A point at which the model raises is skipped if `conditions` or the sizes explain the error.
        """
        for is_randomized in (True, False) if self._randomizer else (False,):
            try:
                expected = self._run_model(point, call_count, is_randomized)
                break
            except DimwiseError:
                raise
            except Exception as error:
                if point == self.spec.example:
                    raise
                message = summarize_error(error)
        else:
            if not self._is_rejected(point, conditions):
                advice = "pass make_inputs, or narrow the Dim"
                self.untested.append((point, f"eager rejects the inputs ({message}); {advice}"))
            return
        self.compared.append(point)
        # The artefact may share the model's buffers without exposing them.
        with (
            preserve_model_state(self.model, values=True),
            preserve_model_state(self.runner.function, values=True),
        ):
            for index, expected_result in enumerate(expected):
                prefix = f"in call {index + 1}, " if index else ""
                inputs = self.create_inputs(point, is_randomized=is_randomized)
                try:
                    actual = _call_function(self.runner.function, inputs)
                except Exception as error:
                    self.refused.append((point, prefix + summarize_error(error)))
                    return
                if (difference := self._find_difference(actual, expected_result)) is not None:
                    self.wrong.append((point, prefix + difference))
                    return

    def compare_inputs(self, given: Any, conditions: ModelConditions) -> None:
        """Compares one call with `given`, `args` or `(args, kwargs)`, under `conditions`."""
        point = self.spec.read_point(given)
        verifier = replace(self, make_inputs=lambda **_: copy.deepcopy(given))
        verifier.compared, verifier.coverage = self.compared, self.coverage
        verifier.wrong, verifier.refused = self.wrong, self.refused
        verifier.compare_point(point, 1, conditions)

    def _is_rejected(self, point: Point, conditions: ModelConditions) -> bool:
        """Returns whether the model, which raised at `point`, has no valid inputs there.

        Values from `make_inputs` count as valid, and the rejected regions of `conditions` as
        invalid.
        """
        if self.make_inputs or any(evaluate_at_point(c, point) for c in conditions.rejected):
            return True
        with preserve_model_state(self.model, values=True), torch.no_grad():
            return is_rejected_for_sizes(self.model, self.create_inputs(point))

    def compare_all_points(
        self, conditions: ModelConditions, artefact_conditions: list[Expr], deadline: float
    ) -> None:
        """Compares at the sizes for `conditions` and `artefact_conditions`, until `deadline`."""
        spec = self.spec
        sides = [(p, side) for p, test in conditions.branches for side in (test, ~test)]
        regions = [*((path,) for path in conditions.paths), *sides]
        witnesses = [spec.region.create_subset(*facts).find_extreme_point() for facts in regions]
        predicates = [*conditions.paths, *conditions.rejected, *conditions.untraced]
        predicates += [*artefact_conditions, *(side for _, side in sides)]
        predicates = list(dict.fromkeys(predicates))
        minima = [spec.region.create_subset(p).find_extreme_point() for p in predicates]
        domain = sizes.limit_domain(spec, [*witnesses, *minima])
        for condition in conditions.untraced:
            witnesses += self._enumerate_untraced(condition, conditions.untraced_reason)
        boundaries = filter(spec.can_fill_inputs, sizes.select_boundary_points(domain, predicates))
        # A second call on each path shows a write to state that the artefact does not expose.
        repeated = [spec.example] + [
            domain.create_subset(path).find_extreme_point(preferred_minimum=2)
            for path in conditions.paths
            if not evaluate_at_point(path, spec.example)
        ]
        required = sizes.deduplicate_points([*repeated, *boundaries, *witnesses])
        optional = sizes.sample_points(domain, self.seed)
        optional += filter(None, [domain.find_extreme_point(maximized=spec.ranges)])
        points = sizes.deduplicate_points([*required, *sorted(optional, key=_estimate_call_cost)])

        timings: dict[int, float] = {}
        optional_deadline = deadline
        progress = tqdm(points, desc="Verifying", unit=" sizes", delay=5, leave=False, disable=None)
        for index, point in enumerate(progress):
            start, work = time.monotonic(), _estimate_call_cost(point)
            if index == len(required):
                optional_deadline = min(deadline, start + _OPTIONAL_SECONDS)
            if index >= len(required):
                largest = max(timings)
                is_past_deadline = start + timings[largest] * work / largest > optional_deadline
                if is_past_deadline or not spec.can_fill_inputs(point):
                    continue
            elif index and start > deadline:
                self.untested += [(p, "the timeout expired") for p in required[index:]]
                return
            elif index and not spec.can_fill_inputs(point):
                self.untested.append((point, "the inputs are too large to generate"))
                continue
            self.compare_point(point, 2 if point in repeated else 1, conditions)
            timings[work] = time.monotonic() - start
        is_example_alone = self.compared == [spec.example] and len(required) > 1
        if is_example_alone and self.make_inputs and not conditions.rejected:
            self.untested.append((required[1], "eager rejects make_inputs at every other size"))

    def _enumerate_untraced(self, condition: Expr, reason: str) -> list[Point]:
        """Returns each size of `condition`, or records the region as untested for `reason`."""
        region = self.spec.region.create_subset(condition)
        if (points := sizes.enumerate_points(region, _MAX_UNTRACED_POINTS)) is None:
            description = (
                f"the model's branches are unknown where {condition}, which spans more than "
                f"{_MAX_UNTRACED_POINTS} sizes: {reason}"
            )
            self.untested.append((region.find_extreme_point() or {}, description))
        return points or []


def _estimate_call_cost(point: Point) -> int:
    """Returns a number that grows with the cost of a call at `point`."""
    return math.prod(max(size, 1) for size in point.values())


def _read_artefact_conditions(artefact: Any, spec: DynamicShapeSpec) -> list[Expr]:
    """Returns the path conditions that `artefact` stores on the `Dim`s of `spec`."""
    record = read_record(artefact) if isinstance(artefact, ExportedProgram) else None
    conditions = [parse(e.condition) for e in record.paths + record.refused] if record else []
    return [c for c in conditions if all(symbol in spec.ranges for symbol in c.free_symbols)]


def verify(
    run: Any,
    model: torch.nn.Module | RecordedCalls,
    args: tuple[Any, ...] | RecordedCalls = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    constraints: Constraints = (),
    make_inputs: Any = None,
    extra_inputs: Iterable[Any] = (),
    rtol: float = 1e-3,
    atol: float = 1e-4,
    seed: int = 0,
    timeout: float = 600.0,
) -> list[Point]:
    """Compares `run` with `model` on both sides of each branch, at bounds and at random sizes.

    `run` is an `ExportedProgram`, an onnxruntime session, an ExecuTorch method, or any callable
    with the model's signature, such as a loaded AOTInductor package. `args`, `kwargs`,
    `dynamic_shapes`, `constraints` and `make_inputs` are as in `export`; `rtol` and `atol` are the
    tolerances. `seed` determines the random sizes and values. Sizes that `model` rejects are
    skipped. `extra_inputs` are further calls to compare, each as `args` or `(args, kwargs)`. A
    warning lists each branch on data that no call took both ways.

    The result of `record_calls` can replace `args`, or `model` and `args`. Then `run` is the result
    of `export_calls` or is called like the model, and `make_inputs` is as in `export_calls`.

    Returns the sizes compared. Raises `VerificationError` if outputs, mutated inputs or buffers
    differ, or if a region cannot be tested, or is not tested after `timeout` seconds.
    """
    if not timeout > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout}")
    deadline = time.monotonic() + timeout
    extra_inputs = list(extra_inputs)
    is_recorded = isinstance(model, RecordedCalls) or isinstance(args, RecordedCalls)
    if extra_inputs and (is_recorded or has_object_inputs(args, kwargs)):
        raise InputError("extra_inputs needs pytree inputs; record the further calls instead")
    verify_flat = partial(verify, rtol=rtol, atol=atol, seed=seed)
    if isinstance(model, RecordedCalls) or isinstance(args, RecordedCalls):
        if kwargs or dynamic_shapes or constraints:
            raise InputError("recorded calls replace kwargs, dynamic_shapes and constraints")
        return verify_recorded_calls(verify_flat, run, model, args, make_inputs, deadline)
    if has_object_inputs(args, kwargs):
        call = flatten_declared_call(model, args, kwargs, dynamic_shapes, constraints, make_inputs)
        return verify_flat_call(verify_flat, run, call, deadline)
    runner, probe = create_runner(run), ConditionProbe(model, deadline)
    if dynamic_shapes is None and has_dynamic_inputs(run):
        raise InputError("run has dynamic input sizes; pass the dynamic_shapes to test it over")
    spec = DynamicShapeSpec(model, args, kwargs, dynamic_shapes, constraints)
    spec, make_inputs = spec.rebind_signature(probe), spec.adapt_make_inputs(make_inputs)
    verifier = _Verifier(runner, model, spec, make_inputs, (rtol, atol), seed)
    conditions = find_model_conditions(probe, spec, lambda **p: verifier.create_inputs(p))
    verifier.coverage = ArmCoverage(conditions.data_branches)
    with preserve_model_state(model if runner.has_hidden_state else None, values=True):
        verifier.compare_all_points(conditions, _read_artefact_conditions(run, spec), deadline)
        for given in extra_inputs:
            verifier.compare_inputs(given, conditions)
    if verifier.wrong or verifier.refused or verifier.untested:
        raise VerificationError(
            len(verifier.compared), verifier.wrong, verifier.refused, verifier.untested
        )
    if arms := verifier.coverage.list_unreached_arms():
        headline = "verify did not reach both arms of these branches on data; pass extra_inputs:"
        warnings.warn("\n  ".join([headline, *arms]), stacklevel=2)
    return verifier.compared
