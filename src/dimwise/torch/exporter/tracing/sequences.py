"""Lists whose length is symbolic: ranges, the rows of a tensor, and what a loop has appended."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from dimwise.torch.exporter.tracing.heap import TracedObject, list_holders
from dimwise.torch.shape_env.tracing_mode import sym_max, sym_min
from dimwise.torch.source_locations import walk_model_frames

STALE: Any = type("ReplacedByLoop", (), {"__module__": __name__})()
"""The only item of a list that a `SymbolicList` has replaced, so that no alias reads old items."""


class Segment(NamedTuple):
    """`length` consecutive items, where `get_item` maps an index to its item."""

    length: Any
    get_item: Callable[[Any], Any]
    stacked: Any = None
    """The items as one tensor, or one pytree of tensors, whose dimension 0 is the index."""
    step: Any = None
    """If the items are evenly spaced integers, their difference."""


def unstack_items(stacked: Any, length: Any) -> Segment:
    """Returns the `length` rows of the tensor or pytree `stacked`."""
    return Segment(
        length,
        lambda i: pytree.tree_map_only(torch.Tensor, lambda x: x.select(0, i), stacked),
        stacked,
    )


def _is_extending_alias(items: Any, frame: FrameType) -> bool:
    """Returns whether `frame` runs `items += ...` on a list that has more than one reference."""
    if type(items) is not list:
        return False
    instruction = next(i for i in dis.get_instructions(frame.f_code) if i.offset == frame.f_lasti)
    if instruction.argrepr != "+=":
        return False
    variables = [v for f in walk_model_frames() for v in f.f_locals.values() if v is items]
    return len(variables) + len(list_holders(items)) > 1


class SymbolicList(list[Any], TracedObject):
    """A list of items and segments. A method with no symbolic form specializes its length."""

    def __init__(self, parts: Iterable[Any], kind: type = list) -> None:
        """Holds `parts`, and stands for an instance of `kind`: a list, tuple or iterator."""
        self.parts, self.kind = list(parts), kind

    @property
    def length(self) -> Any:
        """The number of items."""
        return sum(part.length if type(part) is Segment else 1 for part in self.parts)

    def __len__(self) -> int:
        """Returns the specialized length."""
        return int(self.length)

    def __bool__(self) -> bool:
        """Returns whether there is an item, which may guard."""
        return any(type(part) is not Segment or part.length > 0 for part in self.parts[::-1])

    def take_parts(self) -> list[Any]:
        """Returns the parts for one iteration, which exhausts an iterator."""
        parts = self.parts
        if self.kind not in (list, tuple):
            self.parts = []
        return parts

    def __iter__(self) -> Iterator[Any]:
        """Yields each item, which specializes the length."""
        for part in self.take_parts():
            yield from map(part.get_item, range(part.length)) if type(part) is Segment else [part]

    def __getitem__(self, index: Any) -> Any:
        """Returns the item or the slice at `index`."""
        if isinstance(index, slice):
            return self._slice_items(index)
        is_backward = bool(index < 0)
        offset = -index - 1 if is_backward else index
        for part in self.parts[:: -1 if is_backward else 1]:
            length = part.length if type(part) is Segment else 1
            if offset < length:
                return (
                    part.get_item(length - 1 - offset if is_backward else offset)
                    if type(part) is Segment
                    else part
                )
            offset = offset - length
        raise IndexError("list index out of range")

    def _slice_items(self, index: slice) -> Any:
        """Returns the items in the slice `index`."""
        if index.start is None and index.stop is None and index.step in (None, 1, -1):
            return SymbolicList(
                reverse_parts(self.parts) if index.step == -1 else self.parts, self.kind
            )
        if index.step is not None:
            return self.kind(self)[index]
        length = self.length
        start, stop = (
            default
            if end is None
            else sym_max(end + length, 0)
            if end < 0
            else sym_min(end, length)
            for end, default in ((index.start, 0), (index.stop, length))
        )
        copy = SymbolicList(self.parts)
        return SymbolicList(
            [Segment(sym_max(stop - start, 0), lambda i: copy[start + i])], self.kind
        )

    def append(self, item: Any) -> None:
        """Adds `item` at the end."""
        self.parts.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        """Adds `items` at the end."""
        self.parts.extend(list_parts(items))

    def reverse(self) -> None:
        """Reverses the items in place."""
        self.parts = reverse_parts(self.parts)

    def __add__(self, other: Any) -> Any:
        """Returns these items followed by `other`."""
        return SymbolicList(self.parts + list_parts(other), self.kind)

    def __radd__(self, other: Any) -> Any:
        """Returns `other` followed by these items. Python prefers this to `list.__iadd__`."""
        if _is_extending_alias(other, sys._getframe(1)):
            return NotImplemented
        return SymbolicList(list_parts(other) + self.parts, self.kind)

    def __iadd__(self, other: Any) -> Any:
        """Appends `other`, to a copy if this stands for a tuple."""
        result = self if self.kind is list else SymbolicList(self.parts, self.kind)
        result.extend(other)
        return result

    def __repr__(self) -> str:
        """Returns a text that needs no length."""
        return "[...]"


def _create_specializing_method(name: str) -> Callable[..., Any]:
    """Returns the method `name` of `list`, applied to the specialized items."""

    def apply_method(self: SymbolicList, *args: Any, **kwargs: Any) -> Any:
        """Calls the method with `args` and `kwargs`."""
        self.parts = list(self)
        items = tuple(self.parts) if self.kind is tuple and hasattr((), name) else self.parts
        operands = (
            (tuple if a.kind is tuple else list)(a) if type(a) is SymbolicList else a for a in args
        )
        result = getattr(items, name)(*operands, **kwargs)
        return self if result is self.parts else result

    return apply_method


for (
    _name
) in """clear copy count index insert pop remove sort __contains__ __delitem__ __setitem__ __eq__
__ne__ __lt__ __le__ __gt__ __ge__ __mul__ __rmul__ __imul__ __reversed__ __reduce_ex__""".split():
    setattr(SymbolicList, _name, _create_specializing_method(_name))


def _flatten_items(items: SymbolicList) -> tuple[list[Any], type]:
    """Returns the specialized `items` and their kind, for the model's own pytree calls."""
    if items.kind not in (list, tuple):
        raise TypeError(f"a {items.kind.__name__} of symbolic length cannot be a pytree leaf")
    return list(items), items.kind


pytree._private_register_pytree_node(SymbolicList, _flatten_items, lambda items, kind: kind(items))


def is_symbolic_list(value: Any) -> bool:
    """Returns whether `value` is a `SymbolicList`, which the tracer's pytree calls keep whole."""
    return type(value) is SymbolicList


def list_parts(items: Any) -> list[Any]:
    """Returns the items and segments of the iterable `items`."""
    if type(items) is SymbolicList:
        return list(items.take_parts())
    if isinstance(items, torch.Tensor) and items.dim() and isinstance(items.shape[0], torch.SymInt):
        return [unstack_items(items, items.shape[0])]
    return list(items)


def is_symbolic_sequence(items: Any) -> bool:
    """Returns whether the length of the iterable `items` is symbolic."""
    if isinstance(items, torch.Tensor):
        return items.dim() > 0 and isinstance(items.shape[0], torch.SymInt)
    return type(items) is SymbolicList


def reverse_parts(parts: list[Any]) -> list[Any]:
    """Returns `parts` with their items in reverse order."""

    def reverse_segment(part: Segment) -> Segment:
        """Returns the segment `part` reversed."""
        step = None if part.step is None else -part.step
        return Segment(part.length, lambda i: part.get_item(part.length - 1 - i), step=step)

    return [reverse_segment(part) if type(part) is Segment else part for part in parts[::-1]]
