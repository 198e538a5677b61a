"""Calls a compiled function at enough sizes that no declared size recompiles."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from dimwise import InputError
from dimwise.torch.domain.shape_spec import DynamicShapeSpec, Inputs
from dimwise.torch.domain.size_set import Point, format_point
from dimwise.torch.domain.worklist import CoverageWorklist, Guard, prune_guards
from dimwise.torch.exporter.paths import CoverageError
from dimwise.torch.exporter.tracing.tracer import MakeInputs, Tracer
from dimwise.torch.install.scopes import enter_exporter
from dimwise.torch.verification.inputs import create_inputs
from dimwise.torch.verification.sizes import enumerate_points, limit_domain, sample_points
from dimwise.torch.warmup.dynamo_guards import (
    GuardReader,
    describe_dense_inputs,
    record_compiled_frames,
)
from dimwise.torch.warmup.object_caller import ObjectCaller

_MAX_CALLS = 4096
"""The maximum number of sizes at which the function is called."""
_MAX_ROUNDS = 3
"""The maximum number of times that the sizes are covered, if calls invalidate earlier graphs."""
_HEADLINE = "Some declared sizes may still recompile"


class _RecompileError(Exception):
    """A replayed call would recompile. The argument is its point."""


class _FunctionModule(torch.nn.Module):
    """Wraps a function in a module, which export requires."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """Wraps `function`."""
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of the function for `args` and `kwargs`."""
        return self.function(*args, **kwargs)


def get_eager_callable(compiled: Any) -> Any:
    """Returns the module or function from which `compiled` was compiled."""
    if isinstance(compiled, torch._dynamo.OptimizedModule):
        return compiled._orig_mod
    if isinstance(compiled, torch.nn.Module) and compiled._compiled_call_impl is not None:
        return compiled
    if isinstance(compiled, torch.nn.Module) and _is_compiled(compiled.forward):
        return compiled
    if not _is_compiled(compiled):
        raise InputError("compiled must be a result of torch.compile, or a module after .compile()")
    return compiled._torchdynamo_orig_callable


def _is_compiled(function: Any) -> bool:
    """Returns whether `function` is a result of `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")


class WarmUpDriver:
    """Calls a compiled function at an uncovered size until its guards cover every size."""

    def __init__(
        self, compiled: Any, spec: DynamicShapeSpec, make_inputs: MakeInputs | None
    ) -> None:
        """Prepares to call `compiled` over `spec`, with inputs from `make_inputs` if given."""
        self._compiled, self._spec, self._make_inputs = compiled, spec, make_inputs
        is_wrapped = isinstance(compiled, ObjectCaller)
        self._eager_callable = compiled if is_wrapped else get_eager_callable(compiled)
        self._worklist = CoverageWorklist(spec.region)
        self._rejection_guards: dict[str, list[Guard]] = {}
        self._is_replaying = False
        self.called_sizes: list[Point] = []

    def _create_inputs(self, point: Point) -> Inputs:
        """Returns new inputs at `point`. A tensor that is passed twice stays one tensor."""
        inputs = create_inputs(self._spec, point, self._make_inputs)
        if self._make_inputs is None:
            leaves, structure = pytree.tree_flatten(inputs)
            first_uses: dict[tuple[int, object], Any] = {}
            for index, (example, leaf) in enumerate(zip(self._spec.leaves, leaves)):
                if isinstance(leaf, torch.Tensor):
                    leaves[index] = first_uses.setdefault((id(example), leaf.shape), leaf)
            inputs = pytree.tree_unflatten(leaves, structure)
        return inputs

    def check_example_layouts(self) -> None:
        """Raises `InputError` if generated inputs lack the example's guarded strides."""
        leaves = pytree.tree_leaves(self._create_inputs(self._spec.example))
        for example, leaf in zip(self._spec.leaves, leaves):
            if torch.is_tensor(leaf) and leaf.layout == torch.strided and leaf.numel():
                dims = zip(leaf.shape, leaf.stride(), example.stride())
                if any(size > 1 and actual != expected for size, actual, expected in dims):
                    raise InputError(
                        f"an example input has shape {tuple(example.shape)} and strides "
                        f"{example.stride()}, so it is not dense; pass make_inputs, or a "
                        "contiguous example if real inputs are contiguous"
                    )

    def _create_error(self, reason: str) -> CoverageError:
        """Returns the error that gives `reason` and the uncovered sizes."""
        return CoverageError(_HEADLINE, [reason], self._worklist.list_uncovered_regions())

    def _try_call(self, point: Point, inputs: Inputs | None = None) -> bool:
        """Calls the function at `point`, with `inputs` if given. Returns False if eager raises too.

        Raises `_RecompileError` if the call is a replay and would recompile.
        """
        args, kwargs = inputs or self._create_inputs(point)
        try:
            self._compiled(*args, **kwargs)
        except FailOnRecompileLimitHit as error:
            raise self._create_error(
                f"at {format_point(point)}, {_format_recompile_limit()}"
            ) from error
        except Exception as error:
            if point != self._spec.example and self._is_rejected_by_eager(point):
                return False
            if self._is_replaying and "fail_on_recompile" in str(error):
                raise _RecompileError(point) from error
            raise
        return True

    def _is_rejected_by_eager(self, point: Point) -> bool:
        """Returns whether the function raises at `point` in eager mode."""
        args, kwargs = self._create_inputs(point)
        with torch.compiler.set_stance("force_eager"):
            try:
                self._compiled(*args, **kwargs)
            except Exception:
                return True
        return False

    def _read_guards(self, point: Point) -> list[Guard] | None:
        """Returns the guards of the graph for `point`; None unless it is the only code to run."""
        inputs = self._create_inputs(point)
        frames = record_compiled_frames(partial(self._try_call, point, inputs))
        if len(frames) != 1 or not frames[0].is_whole_call:
            return None
        if isinstance(self._compiled, ObjectCaller):
            expressions = self._compiled.describe_inputs(self._spec)
        else:
            expressions = describe_dense_inputs(self._spec, inputs)
        return GuardReader(frames[0], expressions, point).read_guards()

    def _trace_rejection_guards(self, point: Point) -> list[Guard]:
        """Returns guards under which the function raises as at `point`, and so never compiles."""
        model = (
            self._eager_callable
            if isinstance(self._eager_callable, torch.nn.Module)
            else _FunctionModule(self._eager_callable)
        )
        with enter_exporter(), torch.compiler.set_stance("force_eager"):
            spec = self._spec.rebind_signature(model)
            path = Tracer(model, spec, self._make_inputs, needs_program=False).find_refusal(point)
        if path is not None:
            return [replace(guard, specialized_size=None) for guard in path.guards]
        return [Guard(symbol == point[symbol.name]) for symbol in self._spec.ranges]

    def cover_sizes(self) -> None:
        """Calls the function until a replay compiles nothing, or raises `CoverageError`.

        A call may change state on which earlier graphs guard, and a hook may compute a guarded
        value from the sizes. If repeating the search does not help, every size is called.
        """
        for cover in self._cover_by_guards, self._call_at_every_size:
            for _ in range(_MAX_ROUNDS):
                cover()
                if (point := self._find_recompile(cover)) is None:
                    return
                self._worklist = CoverageWorklist(self._spec.region)
            if enumerate_points(self._spec.region, _MAX_CALLS) is None:
                break
        raise self._create_error(
            f"{format_point(point or {})} recompiles after {_MAX_ROUNDS} rounds of calls, as its "
            "graph guards on more than the sizes; TORCH_LOGS=recompiles shows on what"
        )

    def _find_recompile(self, cover: Callable[[], None]) -> Point | None:
        """Replays `cover`, and random sizes, with compilation off; returns a size that needs it."""
        spec, called = self._spec, self.called_sizes
        limits = [s <= 2 * max(p[s.name] for p in [spec.example, *called]) for s in spec.ranges]
        domain = limit_domain(spec, called).create_subset(*limits)
        try:
            self._is_replaying = True
            with torch.compiler.set_stance("fail_on_recompile"):
                cover()
                for point in [*reversed(called), *sample_points(domain, seed=0)]:
                    self._try_call(point)
        except _RecompileError as error:
            return dict(error.args[0])
        finally:
            self._is_replaying = False
        return None

    def _record_call(self, point: Point) -> None:
        """Adds `point` to `called_sizes`, unless it is there or the call is a replay."""
        if not self._is_replaying and point not in self.called_sizes:
            self.called_sizes.append(point)

    def _cover_by_guards(self) -> None:
        """Calls the function until its guards cover every size, or raises `CoverageError`."""
        domain = self._spec.region
        worklist = self._worklist = CoverageWorklist(domain)
        # A graph that is traced at 2 or more is also valid at 1, but not the reverse.
        example = self._spec.example
        near_example = domain.create_subset(
            *(s == example[s.name] for s in domain.ranges if example[s.name] > 1)
        )
        first = near_example.find_extreme_point(preferred_minimum=2) or example
        for count, point in enumerate(worklist.iterate_points(first, "Warming up")):
            if count == _MAX_CALLS:
                raise self._create_error(f"{_MAX_CALLS} calls did not cover every size")
            guards: list[Guard] | None
            if (key := format_point(point)) in self._rejection_guards:
                guards = self._rejection_guards[key]
            elif self._try_call(point):
                self._record_call(point)
                guards = self._read_guards(point)
            else:
                guards = self._rejection_guards[key] = self._trace_rejection_guards(point)
            if guards is None or not domain.create_subset(*(g.predicate for g in guards)).has_point(
                point
            ):
                self._call_at_every_size()
                return
            worklist.mark_covered(prune_guards(domain, guards))
            if specialization := worklist.detect_specialization(
                guards, torch._dynamo.config.recompile_limit
            ):
                raise self._create_error(f"{_format_recompile_limit()}: {specialization}")
        if worklist.list_uncovered_regions():
            raise self._create_error("the engine could not prove that every size is covered")
        if first != example:
            self._try_call(example)  # raises if the function rejects the example itself

    def _call_at_every_size(self) -> None:
        """Calls the function at each declared size, for when its guards cannot be used."""
        if (points := enumerate_points(self._spec.region, _MAX_CALLS)) is None:
            raise self._create_error(
                "the function is not one graph with guards on its inputs alone, so only a call at "
                f"each size would cover them, and there are more than {_MAX_CALLS}. Remove its "
                "graph breaks (fullgraph=True shows them), or warm up each compiled part"
            )
        compile_counter = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
        for point in tqdm(points, desc="Warming up", delay=5, leave=False, disable=None):
            before = compile_counter.total()
            if self._try_call(point) and compile_counter.total() > before:
                self._record_call(point)


def _format_recompile_limit() -> str:
    """Returns the reason to give when more graphs are needed than torch allows."""
    limit = torch._dynamo.config.recompile_limit
    return f"it needs more graphs than torch._dynamo.config.recompile_limit ({limit}) allows"
