"""Cells: the mutable locations that are reachable from a model, each with its saved contents."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

MISSING = object()
"""The value of a variable or attribute that is not set."""


class Variable(NamedTuple):
    """A location that holds one object."""

    name: str
    saved_value: Any
    value: Any
    write: Any
    """Rebinds the location to its argument."""


class Cell(ABC):
    """A location, and its contents when the cell was created."""

    name: str
    """The location as Python source, such as `self.rotary.cached_length`."""

    @abstractmethod
    def list_changes(self) -> list[str]:
        """Returns the names of the parts of this location that differ from the saved contents."""

    @abstractmethod
    def restore_contents(self) -> None:
        """Writes the saved contents back."""

    def list_variables(self) -> list[Variable]:
        """Returns the parts of this location that have a name or key, and can be rebound."""
        return []

    def find_changed_container(self) -> tuple[Any, Any] | None:
        """Returns the container and a copy of its saved items, if those are no variables."""
        return None


class ContainerCell(Cell):
    """The items of a list, deque or set."""

    def __init__(self, name: str, container: list[Any] | deque[Any] | set[Any]) -> None:
        """Saves `container`, whose source is `name`."""
        self.name, self._container, self._items = name, container, list(container)

    def list_changes(self) -> list[str]:
        """Returns the container's name if its items have changed."""
        return [self.name] if [*map(id, self._container)] != [*map(id, self._items)] else []

    def find_changed_container(self) -> tuple[Any, Any] | None:
        """Returns the container and a copy of its saved items, if its items have changed."""
        saved = type(self._container)(self._items)
        return (self._container, saved) if self.list_changes() else None

    def restore_contents(self) -> None:
        """Replaces the container's items by the saved ones."""
        self._container.clear()
        if isinstance(self._container, set):
            self._container.update(self._items)
        else:
            self._container.extend(self._items)


class DictCell(Cell):
    """The entries of a dict, which may hold the attributes of an object."""

    def __init__(self, name: str, entries: dict[Any, Any], *, is_namespace: bool = False) -> None:
        """Saves `entries` of the dict `name`, or with `is_namespace` of the object `name`."""
        self.name, self._entries, self._saved = name, entries, dict(entries)
        self._is_namespace = is_namespace

    def list_changes(self) -> list[str]:
        """Returns the name of each changed attribute, or else the dict's."""
        keys = [
            key
            for key in self._saved | dict(self._entries)
            if self._saved.get(key, MISSING) is not self._entries.get(key, MISSING)
        ]
        if self._is_namespace:
            return [f"{self.name}.{key}" for key in keys]
        return [self.name] if keys or [*map(id, self._saved)] != [*map(id, self._entries)] else []

    def list_variables(self) -> list[Variable]:
        """Returns the entries."""
        return [
            Variable(
                f"{self.name}.{key}" if self._is_namespace else f"{self.name}[{key!r}]",
                self._saved.get(key, MISSING),
                value,
                partial(self._entries.__setitem__, key),
            )
            for key, value in self._entries.items()
        ]

    def find_changed_container(self) -> tuple[Any, Any] | None:
        """Returns the dict and its saved entries, if it holds no attributes and has other keys."""
        has_other_keys = not self._is_namespace and self._saved.keys() != self._entries.keys()
        return (self._entries, self._saved) if has_other_keys else None

    def restore_contents(self) -> None:
        """Replaces the dict's entries by the saved ones."""
        self._entries.clear()
        self._entries.update(self._saved)


class VariableCell(Cell):
    """One slot, class attribute, global or closure variable."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        delete: Callable[[], object],
    ) -> None:
        """Saves the variable `name`, which the functions `read`, `write` and `delete` access."""
        self.name, self._read, self._write, self._delete = name, read, write, delete
        self.saved_value = self.read_value()

    def read_value(self) -> Any:
        """Returns the current value, or `MISSING`."""
        with suppress(AttributeError, KeyError, ValueError):
            return self._read()
        return MISSING

    def list_changes(self) -> list[str]:
        """Returns the variable's name if it was rebound."""
        return [] if self.read_value() is self.saved_value else [self.name]

    def list_variables(self) -> list[Variable]:
        """Returns the variable."""
        return [Variable(self.name, self.saved_value, self.read_value(), self._write)]

    def restore_contents(self) -> None:
        """Rebinds the variable to the saved value, or deletes it."""
        if self.saved_value is MISSING:
            self._delete()
        else:
            self._write(self.saved_value)


class ClassCell(Cell):
    """The attributes of a class, without the special ones that Python caches there."""

    def __init__(self, owner: type) -> None:
        """Saves the attributes of the class `owner`."""
        self.name, self._owner = owner.__name__, owner
        self.saved_attributes = self._read_attributes()

    def _read_attributes(self) -> dict[str, Any]:
        """Returns the current attributes."""
        return {key: value for key, value in vars(self._owner).items() if key[:2] != "__"}

    def _list_changed_keys(self) -> list[str]:
        """Returns the attributes that were added, rebound or deleted."""
        saved, current = self.saved_attributes, self._read_attributes()
        return [k for k in saved | current if saved.get(k, MISSING) is not current.get(k, MISSING)]

    def list_changes(self) -> list[str]:
        """Returns the name of each changed attribute."""
        return [f"{self.name}.{key}" for key in self._list_changed_keys()]

    def list_variables(self) -> list[Variable]:
        """Returns the attributes."""
        return [
            Variable(
                f"{self.name}.{key}",
                self.saved_attributes.get(key, MISSING),
                value,
                partial(setattr, self._owner, key),
            )
            for key, value in self._read_attributes().items()
        ]

    def restore_contents(self) -> None:
        """Rebinds or deletes each changed attribute."""
        for key in self._list_changed_keys():
            if key in self.saved_attributes:
                setattr(self._owner, key, self.saved_attributes[key])
            else:
                delattr(self._owner, key)


class CacheCell(Cell):
    """The entries of an `lru_cache`, which cannot be saved: new ones may hold fake tensors."""

    def __init__(self, name: str, cache: Any) -> None:
        """Saves the miss count of `cache`, whose source is `name`."""
        self.name, self._cache, self._miss_count = name, cache, cache.cache_info().misses

    def list_changes(self) -> list[str]:
        """Returns the cache's name if it has missed."""
        return [] if self._cache.cache_info().misses == self._miss_count else [self.name]

    def restore_contents(self) -> None:
        """Clears the cache."""
        self._cache.cache_clear()


class TensorCell(Cell):
    """The storage, shape and values of a strided tensor."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        """Saves `tensor`, whose source is `name`."""
        self.name, self._tensor = name, tensor
        self._alias, self._values = tensor.detach(), tensor.detach().clone()

    def _has_same_values(self) -> bool:
        """Returns whether the original storage has the saved bytes, so that NaN equals NaN.

        The version counter would miss batch norm's statistics, and writes through `.data`.
        """
        tensors = self._alias.resolve_conj().resolve_neg(), self._values
        flat = [x.contiguous().as_strided([x.numel()], [1]) for x in tensors]
        return torch.equal(*(x.view(torch.uint8) for x in flat))

    def list_changes(self) -> list[str]:
        """Returns the tensor's name if it was written, reshaped or given another storage."""
        tensor, alias = self._tensor, self._alias
        is_same_view = (tensor.data_ptr(), tensor.shape, tensor.stride()) == (
            alias.data_ptr(),
            alias.shape,
            alias.stride(),
        )
        return [] if is_same_view and self._has_same_values() else [self.name]

    def restore_contents(self) -> None:
        """Copies the saved values into the original storage, and points the tensor at it."""
        with torch.inference_mode(self._alias.is_inference()):
            if not self._has_same_values():
                self._alias.copy_(self._values)
            self._tensor.data = self._alias
