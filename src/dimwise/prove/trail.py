"""Undo records for the changes made inside a scope."""

from bisect import bisect_left
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

_EACH: Final = object()
_FEW: Final = 4


def _take_back(items: list[Any], length: int) -> None:
    if len(items) > length:
        items.pop()


@final
@mypyc_attr(acyclic=True)
class _Record:
    """A dict, a key and its earlier value; a list, None and its earlier length; or the same for
    several lists, with `_EACH` for None."""

    def __init__(self, container: Any, key: Any, earlier: Any) -> None:
        self.container: Final = container
        self.key: Final = key
        self.earlier: Final = earlier


@final
class Trail:
    """A change is recorded before it is made, and reverting it twice does no harm.

    So a scope can still be ended after Ctrl-C has struck anywhere.
    """

    def __init__(self) -> None:
        self.records: list[_Record] = []
        self.marks: list[int] = []

    def put(self, table: dict[Any, Any], key: object, value: object) -> None:
        """Sets an entry, whose value is never None."""
        if self.marks:
            self.records.append(_Record(table, key, table.get(key)))
        table[key] = value

    def append(self, items: list[Any], item: object) -> None:
        if self.marks:
            self.records.append(_Record(items, None, len(items)))
        items.append(item)

    def append_to_each(self, lists: list[list[Any]], item: object) -> None:
        """One record serves all the lists, which may be thousands."""
        if len(lists) <= _FEW:
            for items in lists:
                self.append(items, item)
            return
        if self.marks:
            self.records.append(_Record(lists, _EACH, [len(items) for items in lists]))
        for items in lists:
            items.append(item)

    def drop(self, table: dict[Any, Any]) -> None:
        """Discards the records of a cache that has been emptied."""
        kept = [index for index, record in enumerate(self.records) if record.container is not table]
        marks = [bisect_left(kept, mark) for mark in self.marks]
        self.marks, self.records = marks, [self.records[index] for index in kept]

    def push(self) -> None:
        self.marks.append(len(self.records))

    def keep(self) -> None:
        """Ends a scope and hands its changes to the one around it."""
        self.marks.pop()
        if not self.marks:
            self.records.clear()

    def revert(self) -> None:
        """Takes back the changes of the innermost scope, and leaves it open."""
        records, mark = self.records, self.marks[-1]
        while len(records) > mark:
            record = records[-1]
            container, key, earlier = record.container, record.key, record.earlier
            if key is None:
                _take_back(container, earlier)
            elif key is _EACH:
                lists: list[list[Any]] = container
                lengths: list[int] = earlier
                for index in range(len(lists)):
                    _take_back(lists[index], lengths[index])
            elif earlier is None:
                container.pop(key, None)
            else:
                container[key] = earlier
            records.pop()
