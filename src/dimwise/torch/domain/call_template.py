"""Converts between a call with any arguments and a flat list of tensors and integers."""

import inspect
import keyword
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from dimwise import InputError
from dimwise.torch.domain.object_tree import FlatTree, Structure, enter_tree, list_differences
from dimwise.torch.domain.shape_spec import Inputs
from dimwise.torch.domain.shared_objects import find_reachable_objects

_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Convention(NamedTuple):
    """How a caller passes its arguments."""

    positional_count: int
    keywords: tuple[str, ...]


class ArgumentBinder:
    """Names the arguments of calls, so that equivalent calls have one structure."""

    def __init__(self, function: Any) -> None:
        """Reads the signature of `function`, or of its `forward`."""
        self._signature = inspect.signature(getattr(function, "forward", function))
        self.parameters = self._signature.parameters
        self._function = function
        self._shared_objects: dict[int, Any] = {}
        by_kind = {parameter.kind: name for name, parameter in self.parameters.items()}
        self._args_name = by_kind.get(Parameter.VAR_POSITIONAL)
        self._kwargs_name = by_kind.get(Parameter.VAR_KEYWORD)
        self._positional = [n for n, p in self.parameters.items() if p.kind in _POSITIONAL_KINDS]

    def flatten_arguments(self, arguments: Mapping[str, Any]) -> FlatTree:
        """Returns the tree of the bound `arguments`, with the shared objects found so far."""
        return FlatTree(arguments, shared_ids=self._shared_objects)

    def register_shared_objects(self, structure: Structure) -> None:
        """Adds the objects that the function, or a class, key or constant in `structure`, reaches.

        The identity of each is part of the trees that `flatten_arguments` returns afterwards.
        """
        roots = [self._function, *(parameter.default for parameter in self.parameters.values())]
        for node in structure:
            if node.role == "container":
                roots += node.kind, node.detail.keys
            elif node.role == "constant":
                roots.append(node.detail)
        self._shared_objects |= find_reachable_objects(roots)

    def flatten_example(self, arguments: Mapping[str, Any]) -> FlatTree:
        """Returns the tree of the bound `arguments`, after a search for shared objects."""
        self.register_shared_objects(FlatTree(arguments).structure)
        return self.flatten_arguments(arguments)

    def bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `args`, `kwargs` and the defaults by name.

        Other keywords come last: the tensors in the order given, and then the rest, sorted.
        """
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        other_keywords = bound.arguments.pop(self._kwargs_name or "", {})
        names = sorted(
            other_keywords, key=lambda n: "" if torch.is_tensor(other_keywords[n]) else n
        )
        return bound.arguments | {name: other_keywords[name] for name in names}

    def build_call(self, arguments: dict[str, Any], convention: Convention) -> Inputs:
        """Returns `(args, kwargs)` that pass the bound `arguments` according to `convention`."""
        rest = dict(arguments)
        args = [rest.pop(name) for name in self._positional[: convention.positional_count]]
        args += rest.pop(self._args_name or "", ())
        kwargs = {name: rest.pop(name) for name in convention.keywords}
        for name, value in rest.items():
            default = self.parameters[name].default
            if type(value) is not type(default) or not (
                value is default or _is_equal_number(value, default)
            ):
                kwargs[name] = value
        return tuple(args), kwargs


def _is_equal_number(left: Any, right: Any) -> bool:
    """Returns whether `left` and `right` are equal numbers."""
    return type(left) in (int, float) and left == right


def create_identifier(path: str, used_names: set[str]) -> str:
    """Returns a name such as `cache_0_keys` for `path`, and adds it to the `used_names`."""
    name = "_".join(re.findall(r"[^\W_]+", path))
    name = name if name.isidentifier() else f"value_{name}"
    while name in used_names or keyword.iskeyword(name) or name == "self":
        name += "_"
    used_names.add(name)
    return name


class CallTemplate:
    """One structure of arguments, with its tensors and its dynamic integers as flat inputs."""

    def __init__(
        self,
        binder: ArgumentBinder,
        convention: Convention,
        structure: Structure,
        leaves: Sequence[Any],
        dynamic_paths: Collection[str],
    ) -> None:
        """Creates the template of `structure`, for calls that `binder` builds with `convention`.

        An integer whose path is not in `dynamic_paths` is static, and has its value in `leaves`.
        """
        self.binder, self.convention, self.structure = binder, convention, structure
        self.leaf_nodes = [node for node in self.structure if node.is_leaf]
        self.input_indices = [
            index
            for index, node in enumerate(self.leaf_nodes)
            if node.role == "tensor" or node.path in dynamic_paths
        ]
        """The leaf index of each flat input."""
        self.static_integers = {
            index: leaves[index]
            for index in sorted(set(range(len(self.leaf_nodes))) - set(self.input_indices))
        }
        self.input_paths = [self.leaf_nodes[index].path for index in self.input_indices]
        used_names: set[str] = set()
        self.input_names = [create_identifier(path, used_names) for path in self.input_paths]

    def select_inputs(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the flat inputs among all `leaves` of this structure."""
        return tuple(leaves[index] for index in self.input_indices)

    def list_leaves(self, inputs: Iterable[Any]) -> list[Any]:
        """Returns all leaves of the structure, given the flat `inputs`."""
        leaves = self.static_integers | dict(zip(self.input_indices, inputs, strict=True))
        return [leaves[index] for index in range(len(leaves))]

    def enter_arguments(self, inputs: Iterable[Any]) -> AbstractContextManager[dict[str, Any]]:
        """Returns a context manager for arguments, by name, that hold the flat `inputs`."""
        return enter_tree(self.structure, self.list_leaves(inputs))

    def list_differences(self, tree: FlatTree) -> list[str]:
        """Returns how `tree` differs from this structure, or else from its static integers."""
        if tree.structure != self.structure:
            return list_differences(tree.structure, self.structure)
        return [
            f"{self.leaf_nodes[index].path} is {tree.leaves[index]}; expected {value}"
            for index, value in self.static_integers.items()
            if tree.leaves[index] != value
        ]

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns the flat inputs for `args` and `kwargs`; raises if their structure differs."""
        tree = self.binder.flatten_arguments(self.binder.bind_arguments(args, kwargs))
        if differences := self.list_differences(tree):
            raise InputError(f"the inputs differ from the example's: {differences[0]}")
        return self.select_inputs(tree.leaves)
