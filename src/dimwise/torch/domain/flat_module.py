"""Wraps a model in a module whose inputs and outputs are flat, and exports that module."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch.export import ExportedProgram

from dimwise import InputError
from dimwise.torch.domain.call_effects import RESULT, CallEffects, get_versions
from dimwise.torch.domain.call_template import CallTemplate
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.domain.object_tree import FlatTree
from dimwise.torch.domain.size_constraints import Constraints

_observed_objects: ContextVar[tuple[Any, ...]] = ContextVar("observed_objects", default=())


def list_observed_objects() -> tuple[Any, ...]:
    """Returns the input objects that the running flat module reads after its model returns."""
    return _observed_objects.get()


def create_flat_module(model: Any, template: CallTemplate, effects: CallEffects) -> torch.nn.Module:
    """Returns a module that calls `model` with the flat inputs of `template`.

    It returns the outputs of `effects` by name, and lets `effects` observe each call.
    """

    def forward(self: Any, *inputs: Any) -> dict[str, Any]:
        """Returns the outputs of the model for the flat `inputs`."""
        with template.enter_arguments(inputs) as arguments:
            before, versions = template.binder.flatten_arguments(arguments), get_versions(inputs)
            args, kwargs = template.binder.build_call(arguments, template.convention)
            with _observed_objects.set(tuple(before.objects.values())):
                result = self.model(*args, **kwargs)
            results = FlatTree(arguments | {RESULT: result}, before)
        written = {
            index for index, version in versions.items() if inputs[index]._version != version
        }
        return effects.observe_call(inputs, written, results)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *template.input_names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module: Any = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    module.model = model
    return module  # type: ignore[no-any-return]


class FlatCall:
    """A declared call of a model, restated for its flat `module`."""

    def __init__(
        self,
        model: Any,
        template: CallTemplate,
        leaves: Sequence[Any],
        specs: Mapping[str, Any],
        constraints: Constraints = (),
        make_inputs: Callable[..., Any] | None = None,
    ) -> None:
        """Wraps `model`, for an example with the structure of `template` and with `leaves`.

        `specs` are the entries of `dynamic_shapes` by path. `constraints` and `make_inputs` are as
        in `export`, so the latter returns arguments of `model`.
        """
        self.model, self.template, self.effects = model, template, CallEffects(template)
        self.module = create_flat_module(model, template, self.effects)
        self.example = template.select_inputs(leaves)
        self.dynamic_shapes = tuple(map(specs.get, template.input_paths)) if specs else None
        self.constraints, self._make_arguments = constraints, make_inputs
        self.python_writes: list[str] = []
        """The attributes, such as `self.offset`, that the model assigned in `observe_example`."""
        self.make_inputs = None if make_inputs is None else self._make_flat_inputs

    def _make_flat_inputs(self, /, **sizes: int) -> tuple[Any, ...]:
        """Returns the result of the caller's `make_inputs` for `sizes` as flat inputs."""
        assert self._make_arguments is not None
        inputs = self._make_arguments(**sizes)
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        if [type(part) for part in inputs] == [tuple, dict]:
            if len(inputs[0]) == self.template.convention.positional_count:
                return self.template.flatten_call(*inputs)
        return self.template.flatten_call(inputs, {})

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that declare the sizes to `export`, `verify` or `warm_up`."""
        return {n: getattr(self, n) for n in ("dynamic_shapes", "constraints", "make_inputs")}

    def list_module_arguments(self) -> dict[str, torch.nn.Module]:
        """Returns the modules in the arguments that are no part of the model, by path."""
        owned = list(self.model.modules()) if isinstance(self.model, torch.nn.Module) else []
        return {
            node.path: node.detail
            for node in self.template.structure
            if isinstance(node.detail, torch.nn.Module) and node.detail not in owned
        }

    def run_example(self, strided_indices: Iterable[int] = ()) -> dict[str, Any]:
        """Returns the outputs of the model, by name, for a copy of the example.

        The tensors at `strided_indices` have a step of 2 in their storage.
        """
        # An inference tensor does not count its in-place writes.
        with torch.inference_mode(False), torch.no_grad():
            inputs = [x.clone() if torch.is_tensor(x) else x for x in self.example]
            for index in strided_indices:
                inputs[index] = torch.stack([inputs[index]] * 2, -1)[..., 0]
            return dict(self.module(*inputs))

    def observe_example(self) -> None:
        """Runs the model on a copy of the example, so that `effects` follows eager.

        Raises `InputError` if the model assigns an attribute of a module in the arguments.
        """
        with ExitStack() as stack:
            snapshot = stack.enter_context(
                preserve_model_state(self.model, values=True, shared=True)
            )
            arguments = {
                path: stack.enter_context(preserve_model_state(module, values=True))
                for path, module in self.list_module_arguments().items()
            }
            self.run_example()
            self.python_writes = snapshot.list_python_writes()
            for path, argument in arguments.items():
                if writes := argument.list_python_writes():
                    raise InputError(
                        f"the model assigns {path}{writes[0].removeprefix('self')}, but a "
                        "torch.nn.Module in the arguments is a constant; pass a plain object"
                    )

    def export_program(
        self, export: Callable[..., ExportedProgram], **options: Any
    ) -> ExportedProgram:
        """Returns the program that `export`, with `options`, gives for the flat module.

        A path may have an output that the paths before it lacked. Then it exports again.
        """
        self.observe_example()
        while True:
            self.effects.start_export()
            try:
                program = export(self.module, self.example, **self.options, **options)
            except Exception:
                if not self.effects.is_stale:
                    raise
            else:
                if not self.effects.is_stale:
                    _rename_outputs(program, self.effects.output_names)
                    return program


def _rename_outputs(program: ExportedProgram, names: list[str]) -> None:
    """Names the user outputs of `program` by `names`, in its graph and in its signature.

    A tensor that is an input, or another output, gets an alias to carry the name.
    """
    graph, signature = program.graph, program.graph_signature
    output_node = graph.output_node()
    outputs = list(output_node.args[0])
    used_names = {node.name for node in graph.nodes}
    for index, name in enumerate(names, len(outputs) - len(names)):
        node, spec = outputs[index], signature.output_specs[index]
        if not isinstance(node, torch.fx.Node) or name in used_names:
            continue
        if node.op != "placeholder" and outputs.count(node) == 1:
            node._rename(name)
        elif isinstance(node.meta["val"], torch.Tensor):
            with graph.inserting_before(output_node):
                outputs[index] = graph.call_function(
                    torch.ops.aten.alias.default, (node,), name=name
                )
            outputs[index].meta["val"] = node.meta["val"]
        spec.arg = dataclasses.replace(spec.arg, name=outputs[index].name)
    output_node.args = (tuple(outputs),)
    program.graph_module.recompile()
