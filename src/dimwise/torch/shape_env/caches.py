"""Caches that belong to one ShapeEnv, each with a name and a lifetime."""

from collections import defaultdict
from enum import IntEnum
from typing import Any


class CacheLifetime(IntEnum):
    """The event that invalidates a cache."""

    REPLACEMENT = 0
    """A symbol is replaced or a fact is retracted. New facts could only improve the value."""
    NEW_FACT = 1
    """Any fact is added or retracted. This is for answers that may be unknown."""


class Cache[Key, Value]:
    """A module-level cache declaration. `adapter.caches.get_table(cache)` returns its table."""

    def __init__(self, name: str, lifetime: CacheLifetime) -> None:
        """Declares the cache `name`, whose entries are valid for `lifetime`."""
        self.name = name
        self.lifetime = lifetime

    def __repr__(self) -> str:
        """Returns the name and the lifetime as a constructor call."""
        return f"Cache({self.name!r}, {self.lifetime.name})"


class Caches:
    """The cache tables of one ShapeEnv."""

    def __init__(self) -> None:
        """Creates an empty group of tables for each lifetime."""
        self._tables: list[dict[Any, Any]] = [defaultdict(dict) for _ in CacheLifetime]

    def get_table[Key, Value](self, cache: Cache[Key, Value]) -> dict[Key, Value]:
        """Returns the mutable table of `cache`."""
        table: dict[Key, Value] = self._tables[cache.lifetime][cache]
        return table

    def expire_tables(self, event: CacheLifetime) -> None:
        """Clears the caches whose lifetime is `event` or shorter."""
        for tables in self._tables[event:]:
            tables.clear()
