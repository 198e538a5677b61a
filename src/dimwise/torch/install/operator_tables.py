"""Changes entries of torch's operator tables through a `PatchSet`.

This module imports Inductor, so only patches may import it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table, meta_table
from torch._inductor import decomposition as inductor

from dimwise.torch.install.patch_set import PatchSet

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _TableEntry:
    """`table[key]` as the attribute `value`, since a `PatchSet` sets attributes."""

    __slots__ = ("_invalidate_cache", "_key", "_table")

    def __init__(self, table: Any, key: Any, invalidate_cache: Callable[[], None]) -> None:
        """Refers to `key` in `table`. `invalidate_cache` runs after each change."""
        self._table, self._key, self._invalidate_cache = table, key, invalidate_cache

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Returns the attributes for `vars`: `value` if the table has the key."""
        return {"value": self.value} if self._key in self._table else {}

    @property
    def value(self) -> Any:
        """Returns the entry."""
        return self._table[self._key]

    @value.setter
    def value(self, new: Any) -> None:
        """Sets the entry to `new`."""
        self._table[self._key] = new
        self._invalidate_cache()

    @value.deleter
    def value(self) -> None:
        """Deletes the entry."""
        del self._table[self._key]
        self._invalidate_cache()


def set_entry(patches: PatchSet, table: Any, key: Any, value: Any) -> None:
    """Adds the assignment of `value` to `key` in `table` to `patches`."""
    patches.set(_TableEntry(table, key, lambda: None), "value", value)


def set_kernel(patches: PatchSet, operator: Any, key: Any, kernel: Callable[..., Any]) -> None:
    """Adds `kernel` for `operator` and the dispatch key `key` to `patches`.

    Only the Python dispatcher calls it, and that is enabled only during tracing.
    """
    patches.set(
        _TableEntry(operator.py_kernels, key, operator._dispatch_cache.clear), "value", kernel
    )


def set_mode_rule(patches: PatchSet, operator: Any, mode: type, rule: Callable[..., Any]) -> None:
    """Adds to `patches` that `operator` calls `rule(mode, *args)` instead of dispatch `mode`."""
    entry = _TableEntry(operator.python_key_table, mode, operator._dispatch_cache.clear)
    patches.set(entry, "value", rule)


def set_decomposition(patches: PatchSet, operator: Any, old: Any, new: Callable[..., Any]) -> None:
    """Adds to `patches` the replacement of `old` by `new` in every table of `operator`."""
    for table in (decomposition_table, meta_table, inductor.decompositions):
        if table.get(operator) is old:
            entry = _TableEntry(table, operator, inductor.fast_random_decomps.cache_clear)
            patches.set(entry, "value", new)
    for key, kernel in operator.py_kernels.items():
        if kernel is old:
            set_kernel(patches, operator, key, new)
