"""Merges the Python states in which the runs of a region end, as symbolic execution does.

The states must be the same graph of objects, except for tensors and integers. For example,
`{"x": a, "pads": [0]}` and `{"x": b, "pads": [n]}` merge with the columns `(a, b)` and `(0, n)`.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from dimwise.torch.domain.state_cells import MISSING
from dimwise.torch.exporter.tracing.heap import (
    Contents,
    HeapSnapshot,
    is_opaque_class,
    list_tensor_attributes,
    read_contents,
    write_contents,
)

FILLER: Any = type("Filler", (), {"__module__": __name__})()
"""The value of a variable in a run after which nothing reads it."""
_VALUE_TYPES = (
    bool,
    float,
    complex,
    str,
    bytes,
    range,
    type(None),
    torch.dtype,
    torch.device,
    MethodType,
)

_TRANSPARENT_TYPES = {object, dict, list, set, OrderedDict, SimpleNamespace, CellType}
"""The built-in types whose whole state is in their `Contents`."""
_CONSTRUCTOR_SETTINGS: dict[type, str] = {defaultdict: "default_factory", deque: "maxlen"}
_IMMUTABLE_TYPE_FLAG = 1 << 8
"""`Py_TPFLAGS_IMMUTABLETYPE`, which no class written in Python has."""

type Column = Sequence[Any]


class MergeConflict(Exception):
    """The states differ in more than tensors and integers."""

    def __init__(self, reason: str, names: Sequence[str] = ()) -> None:
        """Records `reason`, and the `names` of the local variables that differ."""
        super().__init__(reason)
        self.names = names


def is_integer(value: Any) -> bool:
    """Returns whether `value` is an `int` or a `SymInt`, and no `bool`."""
    return type(value) in (int, torch.SymInt)


def rebuild_tuple(like: Any, items: list[Any]) -> Any:
    """Returns a tuple or slice of the type of `like`, with `items`."""
    kind = type(like)
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def list_tuple_items(value: Any) -> list[Any] | None:
    """Returns the items of the tuple or slice `value`; None for any other object."""
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    return list(value) if issubclass(type(value), tuple) else None


def _has_same_native_state(values: list[Any]) -> bool:
    """Returns whether `values`, of one class, agree in what its built-in base stores."""
    base = next(c for c in type(values[0]).__mro__ if c.__flags__ & _IMMUTABLE_TYPE_FLAG)
    if (name := _CONSTRUCTOR_SETTINGS.get(base)) is not None:
        return all(getattr(value, name) == getattr(values[0], name) for value in values)
    return base in _TRANSPARENT_TYPES or base.__name__ == "Generic"


class StateMerger:
    """One traversal of the states, which calls `merge_leaves` for each column that differs."""

    def __init__(
        self, heap: HeapSnapshot, merge_leaves: Callable[[Column], Any], *, is_final: bool
    ) -> None:
        """`heap` has the objects that all runs share. Only `is_final` writes objects."""
        self._heap, self._merge_leaves, self._is_final = heap, merge_leaves, is_final
        self._merged: dict[tuple[int, ...], Any] = {}
        self._used_ids: set[int] = set()

    def merge_values(self, column: Column) -> Any:
        """Returns the one value for `column`, which has the value of each run."""
        present = [value for value in column if value is not FILLER]
        last = present[-1] if present else FILLER
        if all(value is last for value in present) and (
            len(present) in (0, len(column)) or id(last) in self._heap.visited
        ):
            return last
        key = tuple(map(id, column))
        if key not in self._merged:
            self._merged[key] = last, column  # for cycles; `column` keeps the ids unique
            self._merged[key] = self._merge_different(column, present), column
        return self._merged[key][0]

    def _merge_different(self, column: Column, present: list[Any]) -> Any:
        """Does the work of `merge_values` for `column`, whose real values are `present`."""
        last = present[-1]
        kind = type(last)
        if all(isinstance(value, torch.Tensor) for value in present):
            if any(list_tensor_attributes(x) or isinstance(x, torch.nn.Parameter) for x in present):
                raise MergeConflict("a tensor is a parameter, or has attributes")
            return self._merge_leaves(column)
        if all(type(value) is kind and type(value) in (int, *_VALUE_TYPES) for value in present):
            if all(
                value == last
                and repr(type(value) is float and value) == repr(kind is float and last)
                for value in present
            ):
                return last
        if all(is_integer(v) or type(v) in (bool, torch.SymBool, torch.SymFloat) for v in present):
            return self._merge_leaves(column)
        if any(type(value) is not kind or value is MISSING for value in present):
            raise MergeConflict(
                f"the types {sorted({type(value).__name__ for value in present})} meet"
            )
        if list_tuple_items(last) is not None:
            return rebuild_tuple(
                last, self._merge_rows([v if v is FILLER else list_tuple_items(v) for v in column])
            )
        if any(id(value) in self._heap.visited or id(value) in self._used_ids for value in present):
            raise MergeConflict(f"a {kind.__name__} is not the same object")
        self._used_ids.update(map(id, present))
        if kind is FunctionType and all(value.__code__ is last.__code__ for value in present):
            for part in "__closure__", "__defaults__", "__kwdefaults__":
                merged = self.merge_values([v if v is FILLER else getattr(v, part) for v in column])
                if self._is_final and part != "__closure__":
                    setattr(last, part, merged)
            return last
        if is_opaque_class(kind) or issubclass(kind, type) or read_contents(last) is None:
            if len(present) > 1:
                raise MergeConflict(f"a {kind.__name__} differs")
            return last
        if len(present) > 1 and not _has_same_native_state(present):
            raise MergeConflict(f"a {kind.__name__} differs")
        self.merge_contents(last, [v if v is FILLER else read_contents(v) for v in column])
        return last

    def _merge_rows(self, rows: list[Any]) -> list[Any]:
        """Returns the merged items of the equally long `rows`, of which some may be `FILLER`."""
        lengths = {len(row) for row in rows if row is not FILLER}
        if len(lengths) > 1:
            raise MergeConflict("a container has different lengths")
        rows = [[FILLER] * max(lengths) if row is FILLER else row for row in rows]
        return [self.merge_values(column) for column in zip(*rows)]

    def merge_contents(self, item: Any, states: list[Any]) -> None:
        """Gives the mutable `item` the merge of `states`, which has its `Contents` in each run."""
        keys = [state.keys for state in states if state is not FILLER]
        if is_opaque_class(type(item)) or any(other != keys[0] for other in keys):
            raise MergeConflict(f"a {type(item).__name__} differs")
        values = self._merge_rows([state if state is FILLER else state.values for state in states])
        if self._is_final:
            write_contents(item, Contents(keys[0], values))
