"""Flattens any graph of Python objects into a hashable structure and its leaves, and rebuilds it.

Unlike a pytree, it needs no registration, keeps the identity of an object that is reachable twice,
and can be rebuilt into the original objects, which is how a program's results update a cache.
"""

import reprlib
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinMethodType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from dimwise import InputError

_NUMBER_TYPES: dict[type, type] = {
    **{kind: kind for kind in (int, float, bool)},
    **{torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool},
}
_BUILTIN_BASES = (OrderedDict, defaultdict, dict, list, deque, set, tuple, SimpleNamespace, object)
_CONSTANT_TYPES = (torch.nn.Module, Enum, type(None))
_RUNTIME_PACKAGES = sys.stdlib_module_names - {"argparse", "collections"}
"""The packages whose objects, such as loggers and paths, are constants."""


@dataclass(frozen=True)
class Identity:
    """One object, which is compared by its address."""

    address: int
    value: Any = field(compare=False)


class Members(NamedTuple):
    """The children of a container or an object."""

    keys: Sequence[Any]
    """The keys of a dict, or the indices of a sequence."""
    attributes: tuple[str, ...]
    max_length: int | None
    """The `maxlen` of a deque."""
    origin: str | None
    """The path that this same object had before the call, if it was an input."""
    shared: Identity | None
    """The object itself, if the model can also reach it without its arguments."""


class Node(NamedTuple):
    """One value of a structure, which lists its nodes in preorder."""

    path: str
    """The value as Python source, such as `cache.layers[0].keys`."""
    role: Literal["tensor", "number", "constant", "reference", "container"]
    kind: type
    detail: Any = None
    """A tensor's `(dtype, rank, device, layout)`, a constant's value, the path that a reference
    repeats, or a container's `Members`."""

    @property
    def is_leaf(self) -> bool:
        """Whether the value is in the list of leaves, and not in the structure."""
        return self.role in ("tensor", "number")


type Structure = tuple[Node, ...]


@lru_cache(maxsize=1024)
def get_builtin_base(kind: type) -> Any:
    """Returns the built-in class whose instances, with attributes, are those of `kind`.

    Returns None if `kind` has other state, as a C extension does, or if its values are constants.
    """
    if kind in (MethodType, partial):
        return tuple
    base: Any = next(owner for owner in kind.__mro__ if owner in _BUILTIN_BASES)
    is_runtime = base is object and str(kind.__module__).partition(".")[0] in _RUNTIME_PACKAGES
    if is_runtime or issubclass(kind, _CONSTANT_TYPES) or issubclass(kind, torch.Tensor):
        return None
    if base is tuple:
        return tuple
    if base is object and not (kind.__dictoffset__ or hasattr(kind, "__slots__")):
        return None
    try:
        base.__new__(kind)
    except TypeError:
        return None
    return base


@lru_cache(maxsize=1024)
def _get_slots(kind: type) -> dict[str, Any]:
    """Returns the descriptor of each slot of `kind`, by name."""
    owners = [o for o in kind.__mro__ if "__slots__" in vars(o) or o is defaultdict]
    slots = (slot for owner in owners for slot in vars(owner).values())
    return {slot.__name__: slot for slot in slots if isinstance(slot, MemberDescriptorType)}


def _read_attributes(value: Any) -> dict[str, Any]:
    """Returns the instance attributes and the slots of `value`, without running its code."""
    kind: type = type(value)
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in _get_slots(kind).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def _write_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Replaces the instance attributes and the slots of `target` by `attributes`."""
    kind: type = type(target)
    for name, slot in _get_slots(kind).items():
        if name in attributes:
            slot.__set__(target, attributes.pop(name))
        else:
            with suppress(AttributeError):
                slot.__delete__(target)
    if kind.__dictoffset__:
        vars(target).clear()
        vars(target).update(attributes)


def _read_items(value: Any, base: Any) -> tuple[Sequence[Any], list[Any]]:
    """Returns the keys and the items of `value`, whose built-in class is `base`."""
    if issubclass(base, dict):
        return tuple(base.keys(value)), list(base.values(value))
    if isinstance(value, MethodType):
        return range(2), [value.__func__, value.__self__]
    if type(value) is partial:
        return range(3), [value.func, value.args, value.keywords]
    items = list(base.__iter__(value)) if hasattr(base, "__iter__") else []
    return range(len(items)), items


class FlatTree:
    """The structure and the leaves of named values.

    Tensors and integers are leaves, and a tensor that occurs twice is a reference. In the results
    of a call, floats and booleans are leaves too, and so is each occurrence of a tensor.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        inputs: FlatTree | None = None,
        shared_ids: Container[int] = (),
    ) -> None:
        """Flattens `roots`. With `inputs`, they are the results of a call on those inputs.

        The identity of an object in `shared_ids`, or in those of `inputs`, is in the structure.
        Raises `InputError` for a mutable value whose contents cannot be read.
        """
        self.leaves: list[Any] = []
        self.objects: dict[str, Any] = {}
        """The mutable containers and objects, by path."""
        self._nodes: list[Node] = []
        self._paths: dict[int, str] = {}
        self._is_result = inputs is not None
        self._shared_ids: Container[int] = inputs._shared_ids if inputs else shared_ids
        self._origins = {id(x): path for path, x in inputs.objects.items()} if inputs else {}
        for name, value in roots.items():
            self._add_value(name, value)
        for path, value in inputs.objects.items() if inputs else ():
            if id(value) not in self._paths:  # the caller may still refer to it
                self._add_value(f"replaced {path}", value)
        self.structure: Structure = tuple(self._nodes)

    def _add_value(self, path: str, value: Any) -> None:
        """Appends the nodes and the leaves of `value`, which is at `path`."""
        kind: type = type(value)
        number_type = _NUMBER_TYPES.get(kind)
        if id(value) in self._paths:
            self._nodes.append(Node(path, "reference", object, self._paths[id(value)]))
        elif isinstance(value, torch.Tensor):
            detail = value.dtype, value.dim(), value.device, value.layout
            self._nodes.append(Node(path, "tensor", torch.Tensor, detail))
            self.leaves.append(value)
            if not self._is_result:
                self._paths[id(value)] = path
        elif number_type is int or (number_type and self._is_result):
            self._nodes.append(Node(path, "number", number_type))
            self.leaves.append(value)
        elif kind is float:  # as text, NaN equals NaN and -0.0 differs from 0.0
            self._nodes.append(Node(path, "constant", float, repr(value)))
        elif (base := get_builtin_base(kind)) is not None:
            self._add_container(path, value, base)
        elif kind is BuiltinMethodType and isinstance(value.__self__, (list, dict, set, deque)):
            raise InputError(
                f"{path} is the method {value.__qualname__} of a mutable container; "
                "pass the container instead"
            )
        elif kind.__hash__ is None:
            raise InputError(
                f"{path} is a {kind.__name__}, which is mutable and has no attributes or items to "
                "flatten; pass a tensor instead"
            )
        else:
            self._nodes.append(Node(path, "constant", kind, value))

    def _add_container(self, path: str, value: Any, base: Any) -> None:
        """Appends `value`, at `path` and of the built-in class `base`, and its children."""
        if base is not tuple:
            self._paths[id(value)], self.objects[path] = path, value
        (keys, items), attributes = _read_items(value, base), _read_attributes(value)
        max_length = value.maxlen if base is deque else None
        # Python shares equal tuple literals, so the identity of a plain tuple means nothing.
        is_shared = id(value) in self._shared_ids and type(value) not in (tuple, torch.Size)
        shared = Identity(id(value), value) if is_shared else None
        members = Members(keys, tuple(attributes), max_length, self._origins.get(id(value)), shared)
        self._nodes.append(Node(path, "container", type(value), members))
        for key, item in zip(keys, items):
            self._add_value(f"{path}[{key!r}]", item)
        for name, attribute in attributes.items():
            self._add_value(f"{path}.{name}", attribute)


class _TreeBuilder:
    """Builds the values of a structure, one root at a time."""

    def __init__(
        self, nodes: Iterator[Node], leaves: Iterator[Any], objects: Mapping[str, Any]
    ) -> None:
        """Prepares to consume `nodes` and `leaves`, and to overwrite `objects`, by path."""
        self._nodes, self._leaves, self._objects = nodes, leaves, objects
        self._values: dict[str, Any] = {}

    def build_value(self, node: Node) -> Any:
        """Returns the value of `node`, and consumes the nodes of its children."""
        if node.is_leaf:
            self._values[node.path] = next(self._leaves)
            return self._values[node.path]
        if node.role == "constant":
            return float(node.detail) if node.kind is float else node.detail
        if node.role == "reference":
            return self._values[node.detail]
        members, base = node.detail, get_builtin_base(node.kind)
        if base is tuple:
            target = _create_tuple(node.kind, self._build_children(members.keys))
        else:
            target = self._objects.get(members.origin)
            target = base.__new__(node.kind) if target is None else target
            self._values[node.path] = target
            _write_items(target, base, members, self._build_children(members.keys))
        attributes = self._build_children(members.attributes)
        _write_attributes(target, dict(zip(members.attributes, attributes)))
        if members.shared and members.origin is None and _is_copy(target, members.shared.value):
            target = self._values[node.path] = members.shared.value
        return target

    def _build_children(self, keys: Sequence[Any]) -> list[Any]:
        """Returns the next value for each of `keys`."""
        return [self.build_value(next(self._nodes)) for _ in keys]


def _is_copy(copy: Any, original: Any) -> bool:
    """Returns whether `copy` has the structure, the integers and the tensors of `original`."""
    first, second = FlatTree({"": copy}), FlatTree({"": original})
    return first.structure == second.structure and all(
        a is b or (type(a) is type(b) is int and a == b)
        for a, b in zip(first.leaves, second.leaves)
    )


def _create_tuple(kind: Any, items: list[Any]) -> Any:
    """Returns the tuple, bound method or partial function of class `kind` that has `items`."""
    if kind is MethodType:
        return MethodType(*items)
    if kind is partial:
        return partial(items[0], *items[1], **items[2])
    try:
        return tuple.__new__(kind, items)
    except TypeError:  # `torch.Size` and `torch.return_types`
        return kind(items)


def _write_items(target: Any, base: Any, members: Members, items: list[Any]) -> None:
    """Replaces the items of `target`, of the built-in class `base`, by `members` and `items`."""
    if issubclass(base, dict):
        base.clear(target)
        for key, item in zip(members.keys, items):
            base.__setitem__(target, key, item)
    elif base is deque:
        deque.__init__(target, items, members.max_length)
    elif base in (list, set):
        base.__init__(target, items)


def build_tree(
    structure: Structure, leaves: Sequence[Any], objects: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the roots of `structure` by name, with `leaves`. It runs no `__init__`.

    A node that has an origin is that entry of `objects`, whose contents are overwritten. A
    shared object is itself if it has the contents in `structure` and `leaves`, and else a copy.
    """
    nodes = iter(structure)
    builder = _TreeBuilder(nodes, iter(leaves), objects or {})
    return {node.path: builder.build_value(node) for node in nodes}


@contextmanager
def enter_tree(structure: Structure, leaves: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Yields the roots of `structure` by name, with `leaves`, as arguments for the model.

    A shared object is not copied: it holds `leaves` within the block, and is then restored.
    """
    nodes, objects, saved = list(structure), {}, []
    for index, node in enumerate(structure):
        if node.role == "container" and node.detail.shared:
            if (base := get_builtin_base(node.kind)) is not tuple:
                nodes[index] = node._replace(detail=node.detail._replace(origin=node.path))
                objects[node.path] = value = node.detail.shared.value
                keys, items = _read_items(value, base)
                members = node.detail._replace(keys=keys)
                saved.append((value, base, members, items, _read_attributes(value)))
    try:
        yield build_tree(tuple(nodes), leaves, objects)
    finally:
        for value, base, members, items, attributes in saved:
            _write_items(value, base, members, items)
            _write_attributes(value, attributes)


def describe_node(node: Node) -> str:
    """Returns the value of `node` as a noun phrase, such as `a list of 2 items`."""
    if node.role == "tensor":
        dtype, rank, device, layout = node.detail
        text = f"a tensor of {dtype} and rank {rank} on {device}"
        return text.replace("torch.", "") + ("" if layout == torch.strided else f", {layout}")
    if node.role == "constant":
        return str(node.detail) if node.kind is float else reprlib.repr(node.detail)
    if node.role == "reference":
        return f"the same object as {node.detail}"
    text = f"a value of type {node.kind.__name__}"
    if node.role == "container":
        keys, attributes, _, origin, shared = node.detail
        if keys:
            text += f" with keys {keys}" if type(keys) is tuple else f" of length {len(keys)}"
        text += f" with attributes {', '.join(attributes)}" if attributes else ""
        text += "" if origin is None else f" (the input {origin})"
        text += f" (the model's own object at {shared.address:#x})" if shared else ""
    return text


def list_differences(actual: Structure, expected: Structure) -> list[str]:
    """Returns a message for each outermost value at which `actual` differs from `expected`."""
    tables = [{node.path: node for node in structure} for structure in (actual, expected)]
    differences: list[str] = []
    prefixes: tuple[str, ...] = ()
    for path in tables[0] | tables[1]:
        nodes = [table.get(path) for table in tables]
        if nodes[0] != nodes[1] and not path.startswith(prefixes):
            first, second = ("absent" if node is None else describe_node(node) for node in nodes)
            differences.append(f"{path} is {first}; expected {second}")
            prefixes += (f"{path}.", f"{path}[")
    if not differences and actual != expected:
        first, second = next((a.path, b.path) for a, b in zip(actual, expected) if a != b)
        differences.append(f"{first} is passed before {second}; expected the opposite order")
    return differences
