"""`export_calls`: one program for each input structure of the recorded calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from dimwise import InputError
from dimwise.torch.domain.artefacts import create_runner
from dimwise.torch.domain.input_generation import get_dim_order
from dimwise.torch.domain.model_state import StateSnapshot
from dimwise.torch.exporter.api import export
from dimwise.torch.exporter.tracing.tracer import MAX_TRACES
from dimwise.torch.recording.aliasing import describe_aliased_write
from dimwise.torch.recording.archive import save_programs
from dimwise.torch.recording.call_group import CallGroup
from dimwise.torch.recording.dispatcher import ExportedGroup, ProgramDispatcher
from dimwise.torch.recording.hidden_state import check_hidden_state
from dimwise.torch.recording.recorded_calls import RecordedCalls
from dimwise.torch.recording.views import ViewTable

type MakeInputsByGroup = Mapping[str, Callable[..., Any]]


class ExportedCalls:
    """The programs of recorded calls, which share the model's weights."""

    def __init__(self, groups: list[ExportedGroup], modules: list[torch.nn.Module]) -> None:
        """Stores the exported `groups` of `modules`."""
        self._groups = groups
        self._modules = [m for m in modules if any(group.module is m for group in groups)]

    @property
    def programs(self) -> dict[str, ExportedProgram]:
        """A plain `ExportedProgram` for each group of calls, by the group's name."""
        return {group.name: group.program for group in self._groups}

    def __repr__(self) -> str:
        """Returns the names of the programs."""
        return f"ExportedCalls({', '.join(self.programs)})"

    def save(self, path: Any) -> None:
        """Writes the programs to the one `.pt2` archive `path`, with each weight stored once."""
        save_programs(self.programs, path)

    def module(
        self, model: torch.nn.Module | None = None, *, runtimes: Mapping[str, Any] | None = None
    ) -> ProgramDispatcher:
        """Returns a function that is called like `model`, the first recorded module by default.

        It runs the program that serves the call, and updates the arguments as the model would.
        `runtimes` has, by name, what to run in place of each program: an onnxruntime session, an
        ExecuTorch method, a loaded AOTInductor package or a loaded program.
        """
        model = self._modules[0] if model is None else getattr(model, "_orig_mod", model)
        if not (groups := [group for group in self._groups if group.module is model]):
            raise InputError(f"no call of this {type(model).__name__} was recorded")
        runtimes = self.programs if runtimes is None else runtimes
        if missing := [group.name for group in groups if group.name not in runtimes]:
            raise InputError(f"runtimes has no entry for the program {missing[0]}")
        return ProgramDispatcher([(g, create_runner(runtimes[g.name]).function) for g in groups])

    @contextmanager
    def replace_modules(self, runtimes: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Runs each call of a recorded module on its programs, or on `runtimes`, within the block.

        So the model's own loop, such as `generate`, drives them.
        """
        with ExitStack() as stack:
            for model in self._modules:
                # This is where `Module.compile` puts its function. It replaces the hooks too.
                stack.callback(setattr, model, "_compiled_call_impl", model._compiled_call_impl)
                model._compiled_call_impl = self.module(model, runtimes=runtimes)
            yield


def check_make_inputs(calls: RecordedCalls, make_inputs: Any) -> MakeInputsByGroup:
    """Returns `make_inputs`, which must be None or a mapping from groups of `calls`."""
    make_inputs = {} if make_inputs is None else make_inputs
    if not isinstance(make_inputs, Mapping) or not make_inputs.keys() <= set(calls):
        raise InputError(f"make_inputs must be a dict of functions with keys among {list(calls)}")
    return make_inputs


def _export_group(group: CallGroup, make_inputs: Any, max_traces: int) -> ExportedGroup:
    """Returns the program of `group`; `make_inputs` and `max_traces` are as in `export`."""
    group.binder.register_shared_objects(group.structure)
    with group.enter_example_modes():
        declaration, call = group.infer_declaration(), group.create_flat_call(make_inputs)
        program = call.export_program(export, max_traces=max_traces)
    if description := describe_aliased_write(call.effects.list_written_paths(), group.overlaps):
        raise InputError(description)
    module_arguments = {
        path: StateSnapshot(module, values=False, attributes=True, shared=False)
        for path, module in call.list_module_arguments().items()
    }
    dim_orders = [
        get_dim_order(x) if torch.is_tensor(x) and x.layout == torch.strided else None
        for x in call.example
    ]
    return ExportedGroup(
        group.name,
        group.module,
        program,
        call.template,
        call.effects,
        ViewTable(group, call, program),
        declaration,
        group.axes,
        dim_orders,
        group.example_variant.modes.autocast_dtypes,
        module_arguments,
        call.python_writes,
    )


def export_calls(
    calls: RecordedCalls,
    *,
    make_inputs: MakeInputsByGroup | None = None,
    max_traces: int = MAX_TRACES,
) -> ExportedCalls:
    """Returns a program for each group of `calls`, which is right at every size declared there.

    `make_inputs` has, by the name of a group, a function as in `export`; so is `max_traces`.
    Raises what `export` does, with a note that shows the group.
    """
    if not isinstance(calls, RecordedCalls):
        raise InputError(f"calls must be the result of record_calls, not {type(calls).__name__}")
    make_inputs, groups = check_make_inputs(calls, make_inputs), []
    for group in calls.get_groups():
        try:
            groups.append(_export_group(group, make_inputs.get(group.name), max_traces))
        except Exception as error:
            error.add_note(f"While exporting {group}\nset_range and set_static narrow a size.")
            raise
    written_paths = {path for group in groups for path in group.effects.list_written_paths()}
    for exported in groups:
        exported.views.check_copied_views(written_paths)
    check_hidden_state(calls.groups, [group.python_writes for group in groups])
    return ExportedCalls(groups, calls.modules)
