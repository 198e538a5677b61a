"""Finds the Python state that outlives a call and whose new value depends on data.

The graph carries no such write. The comparison with eager finds those that a later call reads, but
it reaches only the arms that the example's values select.
"""

from typing import Any

import torch

from dimwise.torch.domain.state_cells import MISSING
from dimwise.torch.exporter.tracing.heap import HeapSnapshot, Namespace
from dimwise.torch.exporter.tracing.state import TraceState

type Writes = dict[tuple[int, Any], Any]
"""The new value of each written location, by the id of its object and its key."""


def list_writes(heap: HeapSnapshot, excluded: HeapSnapshot) -> Writes:
    """Returns the present writes to the objects of `heap` that are not in `excluded`."""
    writes: Writes = {}
    for key, contents in [*heap.iterate_changes()]:
        item, saved = heap.saved[key]
        if key in excluded.visited or hasattr(type(item), "cache_info"):
            continue
        if type(item) is Namespace or type(item) is dict:
            old = dict(zip(getattr(item, "names", saved.keys), saved.values))
            new = zip(getattr(item, "names", contents.keys), contents.values)
        else:
            old, new = (
                dict(enumerate(saved.values)),
                zip(range(len(contents.values)), contents.values),
            )
        writes |= {(key, name): value for name, value in new if old.get(name, MISSING) is not value}
    return writes


def _is_selected_by_data(state: TraceState, value: Any) -> bool:
    """Returns whether `value` is a number that depends on data, or a join's copy of a tensor."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value.node.hint is None
    return any(copy.result() is value for copy in state.copies)


def find_data_dependent_write(state: TraceState, runs: list[Writes]) -> str | None:
    """Returns the name of a location in `runs`, which differ in their data, that data decides."""
    for location in dict.fromkeys(location for writes in runs for location in writes):
        values = [writes.get(location, MISSING) for writes in runs]
        forms = {
            torch.Tensor
            if torch.is_tensor(v)
            else repr(v)
            if type(v) in (int, float, bool, str)
            else type(v)
            for v in values
        }
        if len(forms) > 1 or any(_is_selected_by_data(state, value) for value in values):
            return location[1] if isinstance(location[1], str) else "an item of a container"
    return None
