"""Finds the objects that a model can reach without its arguments, such as its sentinels.

The model may compare an argument with one of them by identity, so a copy cannot replace it.
"""

import dis
import gc
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import torch

from dimwise.torch.install.code_objects import walk_code
from dimwise.torch.source_locations import is_model_file

_ATOMIC_TYPES = frozenset({int, float, bool, str, bytes, type(None)})
_OPAQUE_TYPES = (torch.Tensor, logging.Logger, FrameType, GeneratorType)
"""The classes whose referents are no data of a model, and may include the caller's variables."""
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"torch", "dimwise", "sympy", "numpy"}
_NAME_SHIFTS = {
    dis.opmap[name]: shift
    for name, shift in {
        "LOAD_GLOBAL": 1,
        "LOAD_ATTR": 1,
        "LOAD_SUPER_ATTR": 2,
        "IMPORT_FROM": 0,
    }.items()
}
"""For each opcode that reads a name, the count of flag bits below its index in `co_names`."""
_IMPLICIT_NAMES = ("forward", "_modules", "_forward_hooks", "_forward_pre_hooks")
"""The attributes that torch reads in a call of a module."""


@lru_cache(maxsize=16384)
def _list_read_names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """Returns the globals, the attributes and the Python modules that `code` may read.

    A string constant counts as an attribute, for `getattr`. The bytecode is decoded here, as
    `dis.get_instructions` takes seconds for the functions that a library's model reaches.
    """
    global_names, attribute_names, module_names = set[str](), set[str](), set[str]()
    for nested in walk_code(code):
        attribute_names |= {value for value in nested.co_consts if type(value) is str}
        bytecode, prefix = nested.co_code, 0
        for opcode, argument in zip(bytecode[::2], bytecode[1::2]):
            if opcode in _NAME_SHIFTS:
                names = global_names if dis.opname[opcode] == "LOAD_GLOBAL" else attribute_names
                names.add(nested.co_names[(prefix | argument) >> _NAME_SHIFTS[opcode]])
            prefix = (prefix | argument) << 8 if opcode == dis.EXTENDED_ARG else 0
        if dis.opmap["IMPORT_NAME"] in bytecode[::2]:
            module_names.update(nested.co_names)
    return global_names, attribute_names, module_names - {"__main__"}


def _is_library_name(module_name: Any) -> bool:
    """Returns whether the Python module `module_name` is in a package that defines no model."""
    return str(module_name).partition(".")[0] in _LIBRARY_PACKAGES


class _ReachabilitySearch:
    """Follows references. In a class or a module, it follows only the names that code reads."""

    def __init__(self, roots: Iterable[Any]) -> None:
        """Visits the objects that are reachable from `roots`."""
        self.visited: dict[int, Any] = {}
        self._stack = [*roots]
        self._read_names = set(_IMPLICIT_NAMES)
        self._unread_values: dict[str, list[Any]] = defaultdict(list)
        while self._stack:
            item = self._stack.pop()
            if type(item) not in _ATOMIC_TYPES and id(item) not in self.visited:
                self.visited[id(item)] = item
                self._add_referents(item)

    def _add_referents(self, item: Any) -> None:
        """Schedules the objects to which `item` refers."""
        kind = type(item)
        if kind is FunctionType:
            self._add_function(item)
        elif issubclass(kind, ModuleType):
            if not _is_library_name(vars(item).get("__name__")):
                self._add_attributes(vars(item))
        elif issubclass(kind, type):
            if not _is_library_name(item.__module__):
                self._add_class(item)
        elif issubclass(kind, torch.nn.Module):
            self._stack.append(kind)
            self._add_attributes(vars(item))
        elif not issubclass(kind, _OPAQUE_TYPES):
            self._stack += gc.get_referents(item)

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Schedules each of `attributes` once a visited function reads its name."""
        for name, value in attributes.items():
            (self._stack if name in self._read_names else self._unread_values[name]).append(value)

    def _add_class(self, owner: type) -> None:
        """Schedules the bases, the attributes and the special methods of the class `owner`."""
        self._stack += owner.__bases__
        self._add_attributes(vars(owner))
        # The constructor of a module names each of its attributes, and a call does not run it.
        excluded = "__init__" if issubclass(owner, torch.nn.Module) else None
        self._stack += (v for k, v in vars(owner).items() if k[:2] == "__" and k != excluded)

    def _add_function(self, function: FunctionType) -> None:
        """Schedules the closure, the defaults and the globals of `function`."""
        self._stack.append(vars(function).get("__wrapped__"))
        if not is_model_file(function.__code__.co_filename):
            return
        self._stack += function.__closure__, function.__defaults__, function.__kwdefaults__
        global_names, attribute_names, module_names = _list_read_names(function.__code__)
        self._stack += map(function.__globals__.get, global_names)
        self._stack += map(sys.modules.get, module_names)
        for name in attribute_names - self._read_names - {"__init__"}:
            self._read_names.add(name)
            self._stack += self._unread_values.pop(name, ())


def find_reachable_objects(roots: Iterable[Any]) -> dict[int, Any]:
    """Returns, by id, the objects that `roots`, and the code that they may run, can refer to."""
    return _ReachabilitySearch(roots).visited
