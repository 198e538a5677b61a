"""`warm_up`: compiles every graph that declared sizes, or recorded calls, need."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import Dim
from torch.fx.experimental import _config as shape_config

from dimwise import DimwiseError, InputError
from dimwise.torch.domain.call_template import Convention
from dimwise.torch.domain.flat_module import FlatCall
from dimwise.torch.domain.memory_layout import MemoryLayout, read_memory_layout
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.domain.object_inputs import flatten_declared_call, has_object_inputs
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.domain.size_constraints import Constraints
from dimwise.torch.domain.size_set import Point
from dimwise.torch.install.api import require_private_apis
from dimwise.torch.patches.inductor.triton.dispatch import compile_all_versions
from dimwise.torch.recording.call_group import MAX_VARIANT_COUNT
from dimwise.torch.recording.exported_calls import check_make_inputs
from dimwise.torch.recording.recorded_calls import RecordedCalls
from dimwise.torch.warmup.driver import WarmUpDriver, get_eager_callable
from dimwise.torch.warmup.object_caller import ObjectCaller

_GAP = "_storage_gap"
"""The name of the size by which a sliced dimension is longer in its storage."""


@contextmanager
def _prepare_calls(eager: Any) -> Iterator[None]:
    """Makes compilation errors fatal within the block, and restores the buffers of `eager`.

    Afterwards it compiles the versions of Triton kernels that the calls did not need.
    """
    limits = {"fail_on_recompile_limit_hit": True, "suppress_errors": False}
    with preserve_model_state(getattr(eager, "__self__", eager), values=True, attributes=False):
        with torch._dynamo.config.patch(limits), compile_all_versions():
            yield


def _warm_up_flat_call(
    compiled: Any, call: FlatCall, convention: Convention, layouts: Any
) -> list[Point]:
    """Returns the sizes at which it calls `compiled` to cover those of `call`.

    The calls use `convention` and the tensors' `layouts`.
    """
    if None in layouts:
        paths = [node.path for node in call.template.leaf_nodes if node.role == "tensor"]
        raise InputError(
            f"{paths[layouts.index(None)]} is not a dense tensor, or a slice or an expansion of "
            "one, so its strides cannot be reproduced at other sizes; make it contiguous"
        )
    caller = ObjectCaller(compiled, call.template, convention, layouts)
    has_gap = any(layout.sliced_dims for layout in layouts)
    shapes = (
        *(call.dynamic_shapes or [None] * len(call.example)),
        Dim(_GAP, min=1) if has_gap else None,
    )
    example = (*call.example, 2 if has_gap else 0)
    spec = DynamicShapeSpec(caller, example, {}, {"inputs": shapes}, call.constraints)

    def make_inputs(**sizes: int) -> tuple[Any, ...]:
        """Returns the flat inputs for `sizes`, followed by the gap."""
        assert call.make_inputs is not None
        gap = sizes.pop(_GAP, 0)
        return *call.make_inputs(**sizes), gap

    driver = WarmUpDriver(caller, spec, spec.adapt_make_inputs(call.make_inputs and make_inputs))
    with call.template.enter_arguments(call.example):  # restores what `describe_inputs` writes
        driver.cover_sizes()
    return [{n: v for n, v in point.items() if n != _GAP} for point in driver.called_sizes]


def _warm_up_recorded_calls(
    compiled: Any, eager: Any, calls: RecordedCalls, make_inputs: Any
) -> list[Point]:
    """Covers each variant of the `calls` of `eager` with `compiled`; returns the sizes called.

    `make_inputs` is as in `export_calls`.
    """
    groups, make_inputs = calls.get_groups(), check_make_inputs(calls, make_inputs)
    if len(calls.modules) > 1:
        groups = [group for group in groups if group.module is getattr(eager, "__self__", eager)]
    if not groups:
        raise InputError("compiled is none of the modules whose calls were recorded")
    if any(len(group.variants) > MAX_VARIANT_COUNT for group in groups):
        raise InputError(
            f"calls with one structure have more than {MAX_VARIANT_COUNT} combinations of strides "
            "and keywords, and each may need its own graphs"
        )
    variants = [(group, variant) for group in groups for variant in group.variants]
    limit = torch._dynamo.config.recompile_limit * len(variants)
    points = []
    # Duck sizing would tie the sizes that are equal in the first call, and need more graphs.
    with (
        torch._dynamo.config.patch(recompile_limit=limit),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        for group, (convention, modes, layouts) in variants:
            try:
                call = group.create_flat_call(make_inputs.get(group.name))
                with modes.enter_modes():
                    points += _warm_up_flat_call(compiled, call, convention, layouts)
            except DimwiseError as error:
                error.add_note(f"While warming up {group}")
                raise
    return points


def warm_up(
    compiled: Any,
    args: tuple[Any, ...] | RecordedCalls,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    constraints: Constraints = (),
    make_inputs: Any = None,
) -> list[Point]:
    """Calls `compiled` until no size in `dynamic_shapes` can recompile, and returns those called.

    `args` and `kwargs` are example inputs. They must have the dtypes, devices and layouts of real
    calls, and the grad mode must be the same too. `constraints` are as in `export`.
    `make_inputs(**sizes)` gives the inputs for a size, where their values matter. Raises
    `CoverageError` if the sizes need more graphs than torch's recompile limit allows, or if one
    still recompiles when the calls are replayed.

    `args` may be the result of `record_calls`, which supplies the sizes, layouts and modes. Then
    `make_inputs` is as in `export_calls`.
    """
    eager = get_eager_callable(compiled)
    require_private_apis("warmup")
    if isinstance(args, RecordedCalls):
        if kwargs or dynamic_shapes or constraints:
            raise InputError("recorded calls replace kwargs, dynamic_shapes and constraints")
        with _prepare_calls(eager):
            return _warm_up_recorded_calls(compiled, eager, args, make_inputs)
    if has_object_inputs(args, kwargs):
        call = flatten_declared_call(eager, args, kwargs, dynamic_shapes, constraints, make_inputs)
        tensors = filter(torch.is_tensor, call.example)
        layouts: list[MemoryLayout | None] = [*map(read_memory_layout, tensors)]
        with _prepare_calls(eager):
            return _warm_up_flat_call(compiled, call, call.template.convention, layouts)
    spec = DynamicShapeSpec(eager, args, kwargs, dynamic_shapes, constraints)
    driver = WarmUpDriver(compiled, spec, spec.adapt_make_inputs(make_inputs))
    if make_inputs is None:
        driver.check_example_layouts()
    with _prepare_calls(eager):
        driver.cover_sizes()
    return driver.called_sizes
