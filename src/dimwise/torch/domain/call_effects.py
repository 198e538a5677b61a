"""Turns what a call returns, and what it changes in its arguments, into flat outputs and back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from dimwise import InputError
from dimwise.torch.domain.call_template import CallTemplate, create_identifier
from dimwise.torch.domain.object_tree import FlatTree, Structure, build_tree, list_differences

RESULT = "return"
"""The root of the returned value. No parameter can have this name."""


class _Source(NamedTuple):
    """Where a leaf of the results comes from."""

    kind: Literal["input", "constant", "alias", "output"]
    value: Any = None
    """The index of the input, the constant, or the index of an earlier leaf."""


_OUTPUT = _Source("output")


class ResultView(NamedTuple):
    """A tensor in the results of a call that shares its storage with an input."""

    leaf_index: int
    path: str
    input_index: int


def is_same_storage(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Returns whether the strided tensors `left` and `right` have one storage."""
    return left.untyped_storage() is right.untyped_storage()


def _is_plain_tensor(value: Any) -> bool:
    """Returns whether `value` is a strided tensor with data, and not a traced one."""
    return type(value) is torch.Tensor and value.layout == torch.strided


class CallEffects:
    """The structure of a call's results, and the leaves of them that a program must compute.

    It only grows: a leaf that two observed calls take from different sources is an output.
    """

    def __init__(self, template: CallTemplate) -> None:
        """Creates the effects of `template`, with no observed call."""
        self._template = template
        self._structure: Structure | None = None
        self._sources: list[_Source] = []
        self.written_inputs: set[int] = set()
        self.views: set[ResultView] = set()
        """The results that shared memory with an input in some eager call."""
        self.output_names: list[str] = []
        self._output_indices: list[int] = []
        """The index of each output among the leaves of the results, followed by the inputs."""
        self._is_traced = False
        self.is_stale = False
        """Whether the outputs have changed since a trace returned them."""

    def list_written_paths(self) -> list[str]:
        """Returns the path of each input tensor that a call wrote in place."""
        return [self._template.input_paths[index] for index in sorted(self.written_inputs)]

    def find_output_index(self, leaf_index: int) -> int | None:
        """Returns the index among the outputs of the result `leaf_index`; None if it is none."""
        indices = self._output_indices
        return indices.index(leaf_index) if leaf_index in indices else None

    def is_input(self, leaf_index: int) -> bool:
        """Returns whether the result `leaf_index` was one of the inputs in every call."""
        return self._sources[leaf_index].kind == "input"

    def start_export(self) -> None:
        """Resets the trace flags, so that the next trace may add outputs."""
        self._is_traced = self.is_stale = False

    def observe_call(
        self, inputs: Sequence[Any], written_inputs: set[int], results: FlatTree
    ) -> dict[str, Any]:
        """Returns the outputs, by name, of a call on `inputs` that wrote to `written_inputs`.

        Raises `InputError` if `results` do not have the structure that earlier calls gave.
        """
        if self._structure not in (None, results.structure):
            difference = list_differences(results.structure, self._structure or ())[0]
            raise InputError(f"the structure of the results depends on the sizes: {difference}")
        sources = self._find_sources(inputs, results)
        if self._structure is not None:
            sources = [a if a == b else _OUTPUT for a, b in zip(sources, self._sources)]
        written_inputs = written_inputs | self.written_inputs
        if (self._structure, self._sources, self.written_inputs) != (
            results.structure,
            sources,
            written_inputs,
        ):
            self._structure, self._sources = results.structure, sources
            self.written_inputs = written_inputs
            self._name_outputs()
            self.is_stale = self._is_traced
        self._is_traced |= torch.compiler.is_exporting()
        self._add_views(inputs, results)
        values = [*results.leaves, *inputs]
        return {name: values[i] for name, i in zip(self.output_names, self._output_indices)}

    def _add_views(self, inputs: Sequence[Any], results: FlatTree) -> None:
        """Adds the leaves of `results` that share a storage with one of `inputs` to `views`."""
        indices = {x.untyped_storage(): i for i, x in enumerate(inputs) if _is_plain_tensor(x)}
        paths = (node.path for node in results.structure if node.is_leaf)
        for leaf_index, (path, leaf) in enumerate(zip(paths, results.leaves)):
            if (
                _is_plain_tensor(leaf)
                and (index := indices.get(leaf.untyped_storage())) is not None
            ):
                self.views.add(ResultView(leaf_index, path, index))

    def _find_sources(self, inputs: Sequence[Any], results: FlatTree) -> list[_Source]:
        """Returns the source of each leaf of `results`, in a call on `inputs`."""
        by_identity = {id(x): _Source("input", index) for index, x in enumerate(inputs)}
        by_path = {path: index for index, path in enumerate(self._template.input_paths)}
        nodes = (node for node in results.structure if node.is_leaf)
        sources = []
        for index, (node, leaf) in enumerate(zip(nodes, results.leaves)):
            if node.role == "tensor":
                sources.append(by_identity.get(id(leaf), _OUTPUT))
                by_identity.setdefault(id(leaf), _Source("alias", index))
            elif node.path in by_path and leaf is inputs[by_path[node.path]]:
                sources.append(_Source("input", by_path[node.path]))
            else:
                sources.append(_Source("constant", leaf) if type(leaf) is node.kind else _OUTPUT)
        return sources

    def _name_outputs(self) -> None:
        """Orders and names the outputs: those that are returned, then those of the arguments.

        The new value of an argument is named `new_` and then as its input.
        """
        template = self._template
        paths = [node.path for node in self._structure or () if node.is_leaf]
        returned, changed = {}, {}
        for index, (path, source) in enumerate(zip(paths, self._sources)):
            if source is not _OUTPUT:
                continue
            if not path.startswith((f"{RESULT}.", f"{RESULT}[")) and path != RESULT:
                changed[index] = f"new {path}"
                continue
            path = path.removeprefix(RESULT)
            key = path.lstrip("['.").partition("'")[0].partition(".")[0].partition("[")[0]
            if key in template.binder.parameters:
                changed[index] = f"new {path}"
            else:
                returned[index] = path if key.isidentifier() else f"output {path}"
        for index in self.written_inputs:
            changed[len(paths) + index] = f"new {template.input_paths[index]}"
        used_names, labels = set(template.input_names), returned | dict(sorted(changed.items()))
        self._output_indices = list(labels)
        self.output_names = [create_identifier(label, used_names) for label in labels.values()]

    def apply_outputs(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        objects: Mapping[str, Any],
        replacements: Mapping[int, Any],
    ) -> Any:
        """Updates `inputs` and `objects` as the call that gave `outputs`; returns its result.

        `replacements` has, by index, the leaves of the results that have another value.
        """
        assert self._structure is not None
        values = dict(zip(self._output_indices, outputs, strict=True))
        for index in self.written_inputs:
            if (value := values[len(self._sources) + index]) is not inputs[index]:
                inputs[index].copy_(value)
        nodes = (node for node in self._structure if node.is_leaf)
        leaves: list[Any] = []
        for index, (node, source) in enumerate(zip(nodes, self._sources)):
            if index in replacements:
                leaves.append(replacements[index])
            elif source.kind == "output":  # a runtime returns a number as a tensor
                is_tensor = node.role == "tensor"
                value = values[index]
                leaves.append(value.to(node.detail[2]) if is_tensor else node.kind(value))
            elif source.kind == "constant":
                leaves.append(source.value)
            else:
                leaves.append((inputs if source.kind == "input" else leaves)[source.value])
        return build_tree(self._structure, leaves, objects)[RESULT]


def get_versions(inputs: Sequence[Any]) -> dict[int, int]:
    """Returns the count of in-place writes to each tensor in `inputs` that has one, by index."""
    return {
        index: x._version
        for index, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and not x.is_inference()
    }
