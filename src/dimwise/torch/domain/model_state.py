"""Saves and restores the state that is reachable from a model, and the random number generators."""

import dis
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from dimwise.torch.domain import state_cells as cells
from dimwise.torch.install.code_objects import walk_code
from dimwise.torch.source_locations import is_model_file

_MAX_DEPTH = 4
"""The depth below a module to which plain objects, containers and functions are traversed."""
_DICT_TYPES = (dict, OrderedDict, defaultdict, Counter)
_ATOMIC_TYPES = (int, float, bool, str, bytes, type(None))
_MODULE_NAMESPACES = ("_modules", "_parameters", "_buffers")
_ENTRY_METHODS = ("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__enter__")
_RUNTIME_PACKAGES = (sys.stdlib_module_names - {"types", "argparse"}) | {"dimwise", "sympy"}
"""The packages whose objects, such as loggers and locks, are no state of a model."""


@lru_cache(maxsize=4096)
def _list_names(code: CodeType) -> frozenset[str]:
    """Returns the global and attribute names in `code` and in its nested functions."""
    return frozenset(name for nested in walk_code(code) for name in nested.co_names)


@lru_cache(maxsize=4096)
def _list_globals(code: CodeType) -> frozenset[str]:
    """Returns the globals that `code` and its nested functions read, write or delete."""
    instructions = (i for nested in walk_code(code) for i in dis.get_instructions(nested))
    return frozenset(i.argval for i in instructions if i.opname.endswith("_GLOBAL"))


def _get_package(item: Any) -> str:
    """Returns the top-level package that defines the class or function `item`."""
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _has_plain_values(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` has real, strided values that `TensorCell` can save."""
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not is_special


class StateSnapshot:
    """The cells that are reachable from a model, found breadth first."""

    def __init__(self, model: Any, *, values: bool, attributes: bool, shared: bool) -> None:
        """Saves `model`; `values`, `attributes` and `shared` are as in `preserve_model_state`."""
        self._saves_values, self._saves_shared = values, shared
        self._cells: list[cells.Cell] = []
        self._globals: dict[tuple[int, str], cells.VariableCell] = {}
        self._used_names: set[str] = {*_ENTRY_METHODS}
        self._unused_methods: dict[str, list[tuple[Any, str, int]]] = defaultdict(list)
        """The methods that no traversed function has named yet, by name."""
        self._visited: dict[int, Any] = {}
        self._queue: deque[tuple[Any, str, int]] = deque([(model, "self", 0)])
        while self._queue:
            item, name, depth = self._queue.popleft()
            if id(item) not in self._visited:
                self._visited[id(item)] = item
                self._save_item(item, name, depth)
        if not attributes:
            self._cells = [cell for cell in self._cells if isinstance(cell, cells.TensorCell)]

    def _enqueue_item(self, item: Any, name: str, depth: int) -> None:
        """Schedules `item`, whose source is `name`, unless its `depth` is too large."""
        if depth <= _MAX_DEPTH and type(item) not in _ATOMIC_TYPES:
            if isinstance(item, torch.nn.Module):
                self._queue.appendleft((item, name, 0))
            else:
                self._queue.append((item, name, depth))

    def save_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """Saves the values of `tensor`, whose source is `name`."""
        if _has_plain_values(tensor):
            self._cells.append(cells.TensorCell(name, tensor))

    def _save_item(self, item: Any, name: str, depth: int) -> None:
        """Saves `item`, named `name` and `depth` levels below a module, and schedules its parts."""
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            if self._saves_values and kind is torch.Tensor:
                self.save_tensor(item, name)
        elif hasattr(kind, "cache_clear"):
            if _get_package(item) != "torch":
                self._cells.append(cells.CacheCell(name, item))
        elif issubclass(kind, dict):
            if kind in _DICT_TYPES:
                self._cells.append(cells.DictCell(name, item))
            for key, value in dict.items(item):
                label = repr(key) if type(key) in _ATOMIC_TYPES else "..."
                self._enqueue_item(value, f"{name}[{label}]", depth + 1)
        elif issubclass(kind, (list, set, deque, tuple)):
            if kind in (list, set, deque):
                self._cells.append(cells.ContainerCell(name, item))
            for index, element in enumerate(item):
                self._enqueue_item(element, f"{name}[{index}]", depth + 1)
        elif kind in (FunctionType, MethodType, staticmethod, classmethod, partial):
            if self._saves_shared:
                self._save_function(item, name, depth)
        elif issubclass(kind, type):
            self._save_class(item, depth)
        elif issubclass(kind, torch.nn.Module) or not (
            issubclass(kind, ModuleType) or _get_package(kind) in _RUNTIME_PACKAGES
        ):
            self._save_object(item, name, depth)

    def _save_object(self, item: Any, name: str, depth: int) -> None:
        """Saves the attributes and slots of the object `item`, named `name`, at `depth`."""
        is_module = isinstance(item, torch.nn.Module)
        if type(attributes := getattr(item, "__dict__", None)) is dict:
            self._cells.append(cells.DictCell(name, attributes, is_namespace=True))
            for key, value in attributes.items():
                if is_module and key in _MODULE_NAMESPACES and type(value) in _DICT_TYPES:
                    self._cells.append(cells.DictCell(name, value, is_namespace=True))
                    for member_name, member in value.items():
                        self._enqueue_item(member, f"{name}.{member_name}", 0)
                else:
                    self._enqueue_item(value, f"{name}.{key}", 0 if is_module else depth + 1)
        for owner in type(item).__mro__:
            if id(owner) not in self._visited:
                self._enqueue_item(owner, owner.__name__, depth)
            for key, slot in vars(owner).items() if "__slots__" in vars(owner) else ():
                if isinstance(slot, MemberDescriptorType):
                    accessors = (slot.__get__, slot.__set__, slot.__delete__)
                    self._save_variable(
                        f"{name}.{key}", depth, *(partial(f, item) for f in accessors)
                    )

    def _save_variable(self, name: str, depth: int, *accessors: Any) -> None:
        """Saves the variable `name` of an object at `depth`; `accessors` read, write and delete."""
        self._cells.append(cell := cells.VariableCell(name, *accessors))
        self._enqueue_item(cell.saved_value, name, depth + 1)

    def _save_class(self, owner: type, depth: int) -> None:
        """Saves the attributes of the class `owner` at `depth`, and the caches of its module."""
        if _get_package(owner) in _RUNTIME_PACKAGES or _get_package(owner) == "torch":
            return
        if self._saves_shared:
            self._cells.append(cells.ClassCell(owner))
        for key, value in vars(owner).items():
            is_method = type(value) in (FunctionType, staticmethod, classmethod)
            entry = value, f"{owner.__name__}.{key}", depth + 1
            if is_method and key not in self._used_names:
                self._unused_methods[key].append(entry)
            elif hasattr(type(value), "cache_clear") or (
                self._saves_shared and (is_method or key[:2] != "__")
            ):
                self._enqueue_item(*entry)
        if issubclass(owner, torch.nn.Module):
            for key, value in getattr(sys.modules.get(owner.__module__), "__dict__", {}).items():
                if hasattr(type(value), "cache_clear"):
                    self._enqueue_item(value, key, 0)

    def _save_function(self, function: Any, name: str, depth: int) -> None:
        """Saves the globals, closure and defaults of `function`, named `name`, at `depth`."""
        for attribute in "__func__", "__self__", "__wrapped__", "func":
            self._enqueue_item(getattr(function, attribute, None), name, depth)
        if type(function) is not FunctionType or not is_model_file(function.__code__.co_filename):
            return
        if _get_package(function) in _RUNTIME_PACKAGES:
            return
        code, namespace = function.__code__, function.__globals__
        self._enqueue_item(function.__defaults__, f"{name}.__defaults__", depth)
        for key in _list_names(code):
            self._used_names.add(key)
            for entry in self._unused_methods.pop(key, ()):
                self._enqueue_item(*entry)
        for key in _list_globals(code):
            if (id(namespace), key) not in self._globals:
                accessors = (namespace.__getitem__, namespace.__setitem__, namespace.__delitem__)
                cell = cells.VariableCell(key, *(partial(f, key) for f in accessors))
                self._globals[id(namespace), key] = cell
                self._enqueue_item(namespace.get(key), key, depth + 1)
        for key, variable in zip(code.co_freevars, function.__closure__ or ()):
            functions = (getattr, setattr, delattr)
            self._save_variable(
                key, depth, *(partial(f, variable, "cell_contents") for f in functions)
            )

    def _list_changed_cells(self) -> list[cells.Cell]:
        """Returns the cells whose contents differ from the saved ones.

        Globals do not count if they only record an import or a registration, which is not undone.
        """
        rebound = [cell for cell in self._globals.values() if cell.list_changes()]
        values = [cell.read_value() for cell in rebound]
        is_setup = all(v is True or isinstance(v, (ModuleType, FunctionType, type)) for v in values)
        return [cell for cell in self._cells if cell.list_changes()] + (
            [] if is_setup else [*rebound]
        )

    def list_cells(self) -> list[cells.Cell]:
        """Returns the saved locations."""
        return [*self._cells, *self._globals.values()]

    def list_python_writes(self) -> list[str]:
        """Returns the names of the changed locations, without the values of tensors."""
        changed = [c for c in self._list_changed_cells() if not isinstance(c, cells.TensorCell)]
        return [name for cell in changed for name in cell.list_changes()]

    def restore_state(self) -> None:
        """Writes the saved contents back to each changed location."""
        for cell in self._list_changed_cells():
            cell.restore_contents()


@contextmanager
def preserve_model_state(
    model: Any,
    *,
    values: bool = False,
    attributes: bool = True,
    shared: bool = False,
    parameters: Iterable[torch.Tensor] = (),
) -> Iterator[StateSnapshot]:
    """Yields a snapshot of `model`, and restores it and the random number generators on exit.

    `values` selects the contents of buffers and other plain tensors, to which `parameters` adds.
    `attributes` selects attributes, slots, hooks and caches. `shared` adds class attributes, and
    the globals and closure variables that the model's functions name.
    """
    snapshot = StateSnapshot(model, values=values, attributes=attributes, shared=shared)
    for parameter in parameters:
        snapshot.save_tensor(parameter, "a parameter")
    callbacks: list[Callable[[], object]] = [snapshot.restore_state]
    callbacks.append(partial(random.setstate, random.getstate()))
    if (numpy := sys.modules.get("numpy")) is not None:
        callbacks.append(partial(numpy.random.set_state, numpy.random.get_state()))
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield snapshot
    finally:
        for restore in callbacks:
            restore()
