"""Saves the Python objects that a region of the model can reach, and finds its writes to them."""

import ctypes
import gc
import hashlib
import io
import operator
import os
import pickle
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from dimwise.torch.domain.state_cells import MISSING
from dimwise.torch.install.code_objects import walk_code
from dimwise.torch.source_locations import is_model_file, walk_model_frames

_ATOMIC_TYPES = frozenset(
    {int, float, bool, complex, str, bytes, type(None), torch.SymInt, torch.Size, torch.dtype}
)
_RUNTIME_PACKAGES = sys.stdlib_module_names | {"torch", "dimwise", "sympy", "numpy"}
"""The packages whose objects, such as loggers and locks, are no state of a model."""
_NUMPY_GENERATORS = ("Generator", "RandomState", "BitGenerator")
_PLAIN_DICTS = (dict, OrderedDict)
_TENSOR_ATTRIBUTES = frozenset(
    """fake_mode constant real_tensor pytype dispatch_keys _fake_device fake_device _is_param
    _is_buffer""".split()
)


class Contents(NamedTuple):
    """The state of one mutable object. `values` are compared by identity, `keys` by equality."""

    keys: list[Any]
    values: list[Any]

    def is_same(self, other: Contents) -> bool:
        """Returns whether `other` is the same state."""
        return len(self.values) == len(other.values) and (
            all(map(operator.is_, self.values, other.values)) and self.keys == other.keys
        )


class Namespace(NamedTuple):
    """The globals `names` of a module, whose dict is `entries`."""

    entries: dict[str, Any]
    names: tuple[str, ...]


class TracedObject:
    """The base of the tracer's own objects whose attributes are state of the model."""


def _cache_by_class[Result](function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Returns `function`, with its result for each class cached."""
    return lru_cache(maxsize=4096)(function)


def _is_runtime_class(kind: type) -> bool:
    """Returns whether a library defines the class `kind`, and not the model."""
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _RUNTIME_PACKAGES


@_cache_by_class
def _list_slots(kind: type) -> list[Any]:
    """Returns the descriptors of the `__slots__` of the class `kind`."""
    owners = [owner for owner in kind.__mro__ if "__slots__" in vars(owner)]
    return [
        slot for o in owners for slot in vars(o).values() if isinstance(slot, MemberDescriptorType)
    ]


@_cache_by_class
def is_instance_class(kind: type) -> bool:
    """Returns whether the attributes of an instance of `kind` are state of the model."""
    tracked = (torch.nn.Module, TracedObject, SimpleNamespace, torch.distributions.Distribution)
    if issubclass(kind, (type, torch.Tensor, ModuleType, random.Random)):
        return False
    return (
        issubclass(kind, tracked)
        or kind.__module__ in ("argparse", "collections", "queue")
        or not _is_runtime_class(kind)
    )


@_cache_by_class
def _is_numpy_generator(kind: type) -> bool:
    """Returns whether an instance of `kind` is a random number generator of NumPy."""
    return any(
        base.__name__ in _NUMPY_GENERATORS and base.__module__.startswith("numpy.random")
        for base in kind.__mro__
    )


@_cache_by_class
def is_opaque_class(kind: type) -> bool:
    """Returns whether an instance of `kind` has state that can be compared, but not restored."""
    is_iterator = hasattr(kind, "__next__") and not hasattr(kind, "write")
    return (
        issubclass(kind, (random.Random, bytearray, io.StringIO, io.BytesIO, ContextVar))
        or _is_numpy_generator(kind)
        or (is_iterator and not is_instance_class(kind))
        or (kind.__module__ in ("numpy", "array") and hasattr(kind, "__setitem__"))
    )


def _read_slot(slot: Any, item: Any) -> Any:
    """Returns the `slot` of `item`, or `MISSING`."""
    try:
        return slot.__get__(item)
    except AttributeError, ValueError:
        return MISSING


def _read_opaque(item: Any) -> Contents:
    """Returns the bytes of the array, iterator or generator `item`, and the objects it holds."""
    if isinstance(item, ContextVar):
        return Contents([], [item.get(MISSING)])
    if isinstance(item, (io.StringIO, io.BytesIO)):
        return Contents([] if item.closed else [item.getvalue(), item.tell()], [])
    if _is_numpy_generator(type(item)):
        return Contents([pickle.dumps(item)], [])
    if hasattr(item, "__setitem__"):
        if getattr(item, "mode", None) == "r":  # a read-only memory map, which may be huge
            return Contents([], [])
        data = item.tobytes() if hasattr(item, "tobytes") else bytes(item)
        return Contents([hashlib.sha256(data).digest()], [])
    # An iterator of C has no accessor for its position, which follows the object's header.
    header = object.__basicsize__
    return Contents(
        [ctypes.string_at(id(item) + header, type(item).__basicsize__ - header)],
        gc.get_referents(item),
    )


@lru_cache(maxsize=4096)
def is_model_attribute(name: str) -> bool:
    """Returns whether the attribute `name` of a fake tensor is the model's, and not torch's."""
    return not (
        name in _TENSOR_ATTRIBUTES
        or "_memo" in name
        or name.startswith("_dynamo")
        or hasattr(FakeTensor, name)
    )


def list_tensor_attributes(tensor: torch.Tensor) -> list[str]:
    """Returns the names of the attributes that the model has set on `tensor`."""
    return sorted(filter(is_model_attribute, vars(tensor)))


def read_contents(item: Any) -> Contents | None:
    """Returns the state of `item`; None if it is immutable, or no state of a model."""
    kind = type(item)
    if kind is dict:
        return Contents(list(item), list(item.values()))
    if kind is list or kind is deque:
        return Contents([], list(item))
    if kind is Namespace:
        return Contents([], [item.entries.get(name, MISSING) for name in item.names])
    if kind is CellType:
        return Contents([], [_read_slot(CellType.cell_contents, item)])
    if issubclass(kind, torch.Tensor):
        return Contents(names := list_tensor_attributes(item), [vars(item)[name] for name in names])
    if issubclass(kind, type):
        entries = (
            {}
            if _is_runtime_class(item)
            else {k: v for k, v in vars(item).items() if k[:2] != "__"}
        )
        return Contents(list(entries), list(entries.values())) if entries else None
    if hasattr(kind, "cache_info"):
        return Contents([item.cache_info().misses], [])
    if is_opaque_class(kind):
        return _read_opaque(item)
    keys, values = [], []
    if issubclass(kind, dict):
        keys, values = list(item.keys()), list(item.values())
    elif issubclass(kind, set):
        keys = [set(item)]
    elif issubclass(kind, (list, deque)) and not issubclass(kind, TracedObject):
        values = list(item)
    elif not is_instance_class(kind):
        return None
    attributes = [_read_slot(slot, item) for slot in _list_slots(kind)]
    return Contents(
        keys,
        [
            *values,
            *attributes,
            object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else None,
        ],
    )


def write_contents(item: Any, contents: Contents) -> None:
    """Gives `item` the state `contents`, which `read_contents` returned for an object like it."""
    kind, (keys, values) = type(item), contents
    if kind is Namespace:
        for name, value in zip(item.names, values):
            if value is not MISSING:
                item.entries[name] = value
            elif not isinstance(item.entries.get(name), ModuleType):  # an import binds it only once
                item.entries.pop(name, None)
    elif kind is CellType:
        _write_slot(CellType.cell_contents, item, values[0])
    elif issubclass(kind, (torch.Tensor, type)):
        current = dict(zip(*(read_contents(item) or ((), ()))))
        for name in current.keys() - keys:
            delattr(item, name)
        for name, value in zip(keys, values):
            if current.get(name, MISSING) is not value:
                setattr(item, name, value)
    elif hasattr(kind, "cache_info"):
        item.cache_clear()  # its new entries may hold tensors of the run
    else:
        if kind not in (dict, list, deque):
            start = len(values) - len(slots := _list_slots(kind)) - 1
            for slot, value in zip(slots, values[start:]):
                _write_slot(slot, item, value)
            values = values[:start]
        # A subclass may forbid writes, so the methods are those of its built-in base.
        base: Any = next(c for c in kind.__mro__ if c.__module__ in ("builtins", "collections"))
        if issubclass(kind, dict):
            base.clear(item)
            for key, value in zip(keys, values):
                base.__setitem__(item, key, value)
        elif issubclass(kind, (set, list, deque)) and not issubclass(kind, TracedObject):
            base.clear(item)
            base.update(item, keys[0]) if issubclass(kind, set) else base.extend(item, values)


def _write_slot(slot: Any, item: Any, value: Any) -> None:
    """Sets the `slot` of `item` to `value`, or deletes it for `MISSING`."""
    if value is not MISSING:
        slot.__set__(item, value)
    elif _read_slot(slot, item) is not MISSING:
        slot.__delete__(item)


def list_immutable_parts(item: Any) -> list[Any]:
    """Returns the objects that `item` refers to, and that are no values of its `Contents`."""
    kind = type(item)
    if issubclass(kind, (tuple, frozenset, set, dict)) and kind is not Namespace:
        return list(item)
    if issubclass(kind, threading.local):
        return [vars(item)]
    if kind is weakref.ref:
        return [item()]
    if kind is FunctionType and is_model_file(item.__code__.co_filename):
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is MethodType or kind is type([].append):
        return [item.__self__]
    if kind is ModuleType and item.__name__ in ("numpy", "numpy.random"):
        return [getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)]
    if item is os or item is os.environ:
        return [vars(os.environ)["_data"]]
    return [random._inst] if item is random else []


@lru_cache(maxsize=4096)
def list_code_names(code: CodeType) -> tuple[str, ...]:
    """Returns the global and attribute names in `code` and in its nested functions."""
    names = [name for nested in walk_code(code) for name in nested.co_names]
    return tuple({name: None for name in names + _list_string_names(code) if name[:2] != "__"})


def _list_string_names(code: CodeType) -> list[str]:
    """Returns the strings in `code` that it may use as attribute names."""
    parts = list(walk_code(code))
    if not any("setattr" in part.co_names or "vars" in part.co_names for part in parts):
        return []
    return [constant for part in parts for constant in part.co_consts if type(constant) is str]


class HeapSnapshot:
    """The state of each mutable object that is reachable from some roots.

    Methods and globals are many, so each function adds its own when it is first called.
    """

    def __init__(self, methods: dict[type | CodeType, Any]) -> None:
        """Starts empty. `methods` is an index of classes that the snapshots of a trace share."""
        self._methods = methods
        self.saved: dict[int, tuple[Any, Contents]] = {}
        """Each mutable object and its state, by id."""
        self.visited: dict[int, Any] = {}
        self._empty_dicts: list[dict[Any, Any]] = []
        """Most dicts are a module's tables of hooks. They enter `saved` only if they change."""
        self._codes: set[int] = set()
        self._saved_names: dict[int, set[str]] = {}
        """By the id of a module's dict, its globals that a `Namespace` has."""
        self._modules: list[ModuleType] = []
        self._code_names: dict[str, None] = {}
        """The names in the added functions, each of which may be an attribute of `_modules`."""

    def add_roots(self, roots: Iterable[Any]) -> None:
        """Saves the objects that are reachable from `roots`, and that are not saved yet."""
        stack, visited = [*roots], self.visited
        while stack:
            item = stack.pop()
            if (kind := type(item)) in _ATOMIC_TYPES or id(item) in visited:
                continue
            visited[id(item)] = item
            if kind in _PLAIN_DICTS and not item:
                self._empty_dicts.append(item)
            elif issubclass(kind, type):
                stack += self._index_class(item)
            elif kind is ModuleType and item.__name__.partition(".")[0] not in _RUNTIME_PACKAGES:
                self._modules.append(item)
                stack.append(self._create_namespace(vars(item), self._code_names))
            elif (contents := read_contents(item)) is not None:
                self.saved[id(item)] = item, contents
                stack += contents.values
                stack += item if kind in _PLAIN_DICTS else (kind, *list_immutable_parts(item))
            else:
                stack += list_immutable_parts(item)

    def _index_class(self, owner: type) -> list[Any]:
        """Saves the class `owner`, and returns its bases and the attributes that are no methods."""
        if _is_runtime_class(owner):
            return []
        if owner not in self._methods:
            self._methods[owner] = None
            for value in vars(owner).values():
                functions = [getattr(value, "__func__", value)]
                for function in functions:
                    if type(function) is FunctionType and function.__code__ not in self._methods:
                        self._methods[function.__code__] = function
                        functions += [
                            _read_slot(CellType.cell_contents, c)
                            for c in function.__closure__ or ()
                        ]
        self.saved[id(owner)] = owner, Contents([], [*vars(owner).items()])
        methods = FunctionType, property, staticmethod, classmethod
        data = (v for k, v in vars(owner).items() if type(v) not in methods and k[:2] != "__")
        return [*owner.__bases__, *data]

    def _create_namespace(self, entries: dict[str, Any], names: Iterable[str]) -> Namespace | None:
        """Returns the globals `names` of `entries` that are not saved yet, or None.

        A function is added during a run, which may already have written the saved ones.
        """
        saved_names = self._saved_names.setdefault(id(entries), set())
        new_names = tuple(name for name in names if name not in saved_names)
        saved_names.update(new_names)
        return Namespace(entries, new_names) if new_names else None

    def add_function(
        self, code: CodeType, entries: dict[str, Any], names: Iterable[str] | None = None
    ) -> None:
        """Saves the globals in `entries` that `code` uses, or only those in `names`."""
        if id(code) in self._codes and names is None:
            return
        self._codes.update([id(code)] * (names is None))
        attributes = list_code_names(code)
        names = attributes if names is None else [*names, *_list_string_names(code)]
        new_names = [name for name in attributes if name not in self._code_names]
        self._code_names.update(dict.fromkeys(new_names))
        self.add_roots(
            [
                self._create_namespace(entries, names),
                *(self._create_namespace(vars(module), new_names) for module in self._modules),
                *map(sys.modules.get, new_names),  # for an `import` within the function
                self._methods.get(code),
                entries if "globals" in attributes else None,
            ]
        )

    def iterate_changes(self) -> Iterator[tuple[int, Contents]]:
        """Yields the id and the present state of each object that differs from its saved state."""
        for item in filter(None, self._empty_dicts):
            empty = read_contents(type(item)())
            assert empty is not None
            self.saved.setdefault(
                id(item), (item, Contents([], [vars(item)] if empty.values else []))
            )
        # Reading a subclass of dict may call a function of the model, which adds its globals.
        for key, (item, saved) in [*self.saved.items()]:
            if issubclass(type(item), type) and not saved.keys and saved.values:
                entries = {name: value for name, value in saved.values if name[:2] != "__"}
                self.saved[key] = item, (saved := Contents(list(entries), list(entries.values())))
            contents = read_contents(item) or Contents([], [])
            if not contents.is_same(saved):
                yield key, contents

    def restore_objects(self) -> bool:
        """Writes the saved states back. Returns False if an iterator or array has changed."""
        is_complete = True
        for key, _ in [*self.iterate_changes()]:
            item, saved = self.saved[key]
            if is_opaque_class(type(item)):
                is_complete = False
            else:
                write_contents(item, saved)
        return is_complete


def list_holders(item: Any) -> list[Any]:
    """Returns the containers of `item` that the model's frames reach, once for each reference."""
    heap, holders = HeapSnapshot({}), []
    for frame in walk_model_frames():
        heap.add_roots([frame.f_globals.get(name) for name in list_code_names(frame.f_code)])
        heap.add_roots(value for name, value in frame.f_locals.items() if name[0] != "<")
    for key, holder in heap.visited.items():
        values = heap.saved[key][1].values if key in heap.saved else list_immutable_parts(holder)
        holders += [holder for value in values if value is item]
    return holders
