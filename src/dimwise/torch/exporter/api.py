"""`export`: one program for every declared size."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from dimwise import InputError
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.domain.object_inputs import flatten_declared_call, has_object_inputs
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.domain.size_constraints import Constraints
from dimwise.torch.exporter.assembly import build_program
from dimwise.torch.exporter.tracing.tracer import MAX_TRACES, MakeInputs, Tracer
from dimwise.torch.install.scopes import enter_exporter

_log = logging.getLogger("dimwise.torch.exporter")


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    constraints: Constraints = (),
    make_inputs: MakeInputs | None = None,
    max_traces: int = MAX_TRACES,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """Like `torch.export.export`, but the program is right at every declared size.

    It refuses only the sizes at which the model raises. `make_inputs(**sizes)` gives the inputs
    for a size, where repeating the example's values will not do. Raises `CoverageError` if some
    size is not covered after `max_traces` traces, or if the program differs from eager.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if max_traces < 1:
        raise InputError(f"max_traces must be at least 1, not {max_traces}")
    if has_object_inputs(args, kwargs):
        if strict or preserve_module_call_signature:
            raise InputError("strict and preserve_module_call_signature need pytree inputs")
        call = flatten_declared_call(model, args, kwargs, dynamic_shapes, constraints, make_inputs)
        return call.export_program(export, max_traces=max_traces)
    sizes = DynamicShapeSpec(model, args, kwargs, dynamic_shapes, constraints)
    make_inputs = sizes.adapt_make_inputs(make_inputs)
    options = {"preserve_module_call_signature": preserve_module_call_signature}
    tracer = Tracer(model, sizes, make_inputs, options, max_traces)
    with enter_exporter():
        if strict:
            _check_with_dynamo(tracer)
        try:
            return build_program(tracer)
        except Exception as error:
            if not tracer.converter.has_conversions or tracer.plan.has_specialized_size:
                raise
            _log.info("tracing again with no joins and no loops", exc_info=error)
            with suppress(Exception):
                return build_program(
                    Tracer(model, sizes, make_inputs, options, max_traces, is_converting=False)
                )
            raise


def _check_with_dynamo(tracer: Tracer) -> None:
    """Raises what strict export would for `tracer`. It finds no paths."""
    args, kwargs = tracer.spec.generate_inputs(tracer.spec.example)
    dims = pytree.tree_map_only(Dim, lambda _: Dim.AUTO, tracer.spec.build_independent_dims())
    with preserve_model_state(tracer.model, shared=True):
        torch.export.export(tracer.model, args, kwargs, dynamic_shapes=dims, strict=True)
