"""Verifies calls with object inputs, and recorded calls, as calls of their flat modules."""

import sys
import time
from collections.abc import Callable
from typing import Any

from dimwise import DimwiseError, InputError
from dimwise.torch.domain.artefacts import is_exported_artefact
from dimwise.torch.domain.flat_module import FlatCall, create_flat_module
from dimwise.torch.domain.size_set import Point
from dimwise.torch.recording.exported_calls import ExportedCalls, check_make_inputs
from dimwise.torch.recording.recorded_calls import RecordedCalls

type Verify = Callable[..., list[Point]]


def verify_flat_call(verify: Verify, run: Any, call: FlatCall, deadline: float) -> list[Point]:
    """Returns the sizes at which `verify` compares `run` with the model of `call` by `deadline`.

    A `run` that is called like the model must also change its arguments as the model does.
    """
    call.observe_example()
    if callable(run) and not is_exported_artefact(run):
        run = create_flat_module(run, call.template, call.effects)
    timeout = max(deadline - time.monotonic(), sys.float_info.min)
    return verify(run, call.module, call.example, timeout=timeout, **call.options)


def verify_recorded_calls(
    verify: Verify, run: Any, model: Any, calls: Any, make_inputs: Any, deadline: float
) -> list[Point]:
    """Returns the sizes at which `verify` compares `run` on each group of `calls` by `deadline`.

    `model` selects the groups of one module, or is itself the calls. `make_inputs` is as in
    `export_calls`.
    """
    calls, model = (model, None) if isinstance(model, RecordedCalls) else (calls, model)
    make_inputs = check_make_inputs(calls, make_inputs)
    groups = [group for group in calls.get_groups() if model is None or group.module is model]
    if not groups:
        raise InputError(f"no call of this {type(model).__name__} was recorded")
    if not isinstance(run, ExportedCalls):
        if is_exported_artefact(run) and len(groups) > 1:
            raise InputError(f"run serves one group of calls; pass calls[{groups[0].name!r}]")
        if len({group.module for group in groups}) > 1:
            raise InputError("several modules were recorded; pass the model that run replaces")
    points = []
    for group in groups:
        function = run.module(group.module) if isinstance(run, ExportedCalls) else run
        try:
            with group.enter_example_modes():
                call = group.create_flat_call(make_inputs.get(group.name))
                points += verify_flat_call(verify, function, call, deadline)
        except DimwiseError as error:
            error.add_note(f"While verifying {group}")
            raise
    return points
