"""Makes a symbolic size behave as a Python number where torch would answer with no guard.

| The model calls | torch | Here |
|---|---|---|
| `isinstance(n, int)` | False | True |
| `str(n)`, `format(n)` | The symbol's name | Guards on the value, except in a message |
| `hash(n)` | `TypeError` | Guards on the value, except for a key of `lru_cache` |
| `copy.deepcopy(n)` | Guards on a copy of the ShapeEnv | Returns `n` |
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from dimwise.torch.exporter.tracing import runtime
from dimwise.torch.exporter.tracing.builtins import PYTHON_TYPES
from dimwise.torch.exporter.tracing.call_sites import (
    is_building_message,
    is_calling_memoized_function,
)
from dimwise.torch.install.scopes import get_caller_frame, patch_in_scope
from dimwise.torch.source_locations import is_library_file, is_model_file

type Method = Callable[..., Any]


def _find_observers(frame: FrameType | None) -> list[FrameType]:
    """Returns the model's frames from `frame` outward, up to the first frame of torch.

    The list is empty if torch, and not the model, made the call in `frame`. The functions of
    `runtime` are skipped, since they run the model's own operations, such as `table[n]`.
    """
    observers = []
    while frame is not None:
        if is_library_file(frame.f_code.co_filename) and frame.f_globals is not vars(runtime):
            break
        if is_model_file(frame.f_code.co_filename):
            observers.append(frame)
        frame = frame.f_back
    return observers


def _create_class_property(python_type: type) -> property:
    """Returns the `__class__` that `isinstance` falls back on: for the model, `python_type`."""
    thread_id = threading.get_ident()

    def get_class(value: Any) -> type:
        """Returns the class of `value` for the calling frame."""
        frame: Any = sys._getframe(1)
        if frame.f_code.co_name == "__instancecheck__":
            frame = frame.f_back
        is_model = is_model_file(frame.f_code.co_filename) and threading.get_ident() == thread_id
        return python_type if is_model else type(value)

    return property(get_class)


@contextmanager
def _override_class(owner: type, descriptor: property) -> Iterator[None]:
    """Makes `descriptor` the `__class__` of the instances of `owner` within the block.

    `setattr` would change the class of `owner` itself, and a `__getattribute__` would slow every
    access to a size. So it writes to the class's dict, and an assignment resets Python's caches.
    """
    (attributes,) = gc.get_referents(vars(owner))
    try:
        attributes["__class__"] = descriptor
        owner.__doc__ = owner.__doc__
        yield
    finally:
        attributes.pop("__class__", None)
        owner.__doc__ = owner.__doc__


def _wrap_text_conversion(python_type: type, name: str, original: Method) -> Method:
    """Returns `original`, the method `name`, so that the model gets the text of a `python_type`."""

    def convert_to_text(value: Any, *args: Any) -> Any:
        """Returns the text of `value`, with the format `args` if any."""
        if not (observers := _find_observers(get_caller_frame())):
            return original(value, *args)
        if not any(map(is_building_message, observers)):
            return getattr(python_type(value), name)(*args)
        hint = getattr(value.node, "hint", None)
        return str(value.node) if hint is None else getattr(python_type(hint), name)(*args)

    return convert_to_text


def _wrap_hash(original: Method) -> Method:
    """Returns `original` so that a size that the model uses as a key is specialized."""

    def compute_hash(value: Any) -> Any:
        """Returns the hash of `value`. A memoized call raises, as its caller may then bypass it."""
        observers = _find_observers(get_caller_frame())
        is_backed = getattr(value.node, "hint", None) is not None
        if not (observers and is_backed) or is_calling_memoized_function(observers[0]):
            return original(value)
        return hash(int(value))

    return compute_hash


def _wrap_reduce(original: Method) -> Method:
    """Returns `original` so that the model's copy of a size is that size, as for an `int`."""

    def reduce_value(value: Any, protocol: int) -> Any:
        """Returns a string, for which `copy` returns `value`, or its reduction for `protocol`."""
        return "size" if _find_observers(get_caller_frame()) else original(value, protocol)

    return reduce_value


@contextmanager
def emulate_python_numbers() -> Iterator[None]:
    """Applies the replacements of this module within the block."""
    with ExitStack() as stack:
        stack.enter_context(patch_in_scope(torch.SymInt, "__hash__", _wrap_hash))
        for owner, python_type in PYTHON_TYPES.items():
            stack.enter_context(_override_class(owner, _create_class_property(python_type)))
            wrappers: dict[str, Callable[[Method], Method]] = {
                "__repr__": partial(_wrap_text_conversion, python_type, "__repr__"),
                "__format__": partial(_wrap_text_conversion, python_type, "__format__"),
                "__reduce_ex__": _wrap_reduce,
            }
            for name, wrap in wrappers.items():
                stack.enter_context(patch_in_scope(owner, name, wrap))
        yield
