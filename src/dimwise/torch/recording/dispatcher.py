"""Runs a call of a model on the program that serves it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from dimwise import InputError
from dimwise.torch.domain.call_effects import CallEffects
from dimwise.torch.domain.call_template import ArgumentBinder, CallTemplate
from dimwise.torch.domain.model_state import StateSnapshot
from dimwise.torch.domain.object_tree import FlatTree, list_differences
from dimwise.torch.recording.aliasing import describe_aliased_write, find_overlaps
from dimwise.torch.recording.call_group import read_autocast_dtypes, read_sizes
from dimwise.torch.recording.declaration import Axis, Declaration
from dimwise.torch.recording.views import ViewTable

_MAX_LISTED = 3


class UnsupportedCallError(InputError):
    """No exported program serves a call."""


@dataclass(frozen=True)
class ExportedGroup:
    """The program for one input structure of `module`, and how to call it."""

    name: str
    module: torch.nn.Module
    program: ExportedProgram
    template: CallTemplate
    effects: CallEffects
    views: ViewTable
    declaration: Declaration
    axes: list[Axis]
    dim_orders: list[list[int] | None]
    """For each flat input that is a strided tensor, its dimensions as traced, outermost first."""
    autocast_dtypes: tuple[tuple[str, torch.dtype], ...]
    module_arguments: dict[str, StateSnapshot]
    """By path, the attributes that each module in the arguments had when it was traced."""
    python_writes: list[str]
    """The attributes that the model assigns, and the program does not."""

    def _find_violation(self, tree: FlatTree) -> str | None:
        """Returns why the program does not serve the arguments `tree`, or None."""
        actual = read_autocast_dtypes(filter(torch.is_tensor, tree.leaves))
        if actual != self.autocast_dtypes:
            expected = dict(self.autocast_dtypes) or "off"
            return f"autocast is {dict(actual) or 'off'}; expected {expected}"
        for path, snapshot in self.module_arguments.items():
            if writes := snapshot.list_python_writes():
                return f"{path}{writes[0].removeprefix('self')} was assigned after the export"
        if written_paths := self.effects.list_written_paths():
            overlaps = find_overlaps(zip((n.path for n in self.template.leaf_nodes), tree.leaves))
            if description := describe_aliased_write(written_paths, overlaps):
                return description
        return self.declaration.find_violation(dict(zip(self.axes, read_sizes(tree.leaves))))

    def run_call(self, function: Callable[..., Any], tree: FlatTree) -> Any:
        """Returns the model's result for the arguments `tree`, from the program's `function`."""
        inputs = self.template.select_inputs(tree.leaves)
        try:
            if violation := self._find_violation(tree):
                raise InputError(violation)
            dense_inputs = [*map(_copy_if_not_dense, inputs, self.dim_orders)]
            views = self.views.replay_views(inputs, dense_inputs)
        except InputError as error:
            message = f"the program {self.name} rejects this call: {error}"
            raise UnsupportedCallError(message) from None
        outputs = function(*dense_inputs)
        if isinstance(outputs, dict):
            outputs = [outputs[name] for name in self.effects.output_names]
        # ExecuTorch returns the inputs and buffers that it wrote before the outputs.
        outputs = outputs[len(outputs) - len(self.effects.output_names) :]
        return self.effects.apply_outputs(outputs, inputs, tree.objects, views)


def _copy_if_not_dense(value: Any, order: list[int] | None) -> Any:
    """Returns `value`, or a copy if it is a tensor that is not dense in the dimension `order`.

    A graph may view a tensor where the model reshapes it, which needs the traced strides.
    """
    if order is None or value.permute(order).is_contiguous():
        return value
    return value.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


class ProgramDispatcher:
    """A function that is called like a model, and runs the model's exported programs.

    It is no `torch.nn.Module`, so that it can be assigned to a module's `forward`.
    """

    def __init__(self, functions: Sequence[tuple[ExportedGroup, Callable[..., Any]]]) -> None:
        """Indexes `functions`: the groups of one module, each with its program as a function."""
        self._functions = {group.template.structure: (group, run) for group, run in functions}
        self._binder: ArgumentBinder = functions[0][0].template.binder
        self.__signature__ = inspect.Signature(list(self._binder.parameters.values()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the model does for `args` and `kwargs`, and updates them as it does.

        Raises `UnsupportedCallError`, with the arguments unchanged, if no program serves the call.
        """
        tree = self._binder.flatten_arguments(self._binder.bind_arguments(args, kwargs))
        if (entry := self._functions.get(tree.structure)) is None:
            raise UnsupportedCallError(self._describe_mismatch(tree))
        return entry[0].run_call(entry[1], tree)

    @property
    def forward(self) -> ProgramDispatcher:
        """This function, as the `forward` of a module is called like the module."""
        return self

    def _describe_mismatch(self, tree: FlatTree) -> str:
        """Returns how the structure of `tree` differs from that of the closest program."""
        differences = {
            group.name: list_differences(tree.structure, structure)
            for structure, (group, _) in self._functions.items()
        }
        name = min(differences, key=lambda name: len(differences[name]))
        lines = differences[name][:_MAX_LISTED]
        if remaining := len(differences[name]) - len(lines):
            lines.append(f"and {remaining} more")
        headline = (
            "no program has the input structure of this call; record a call like it. "
            f"It differs from the closest one, {name}:"
        )
        return "\n  ".join([headline, *lines])
