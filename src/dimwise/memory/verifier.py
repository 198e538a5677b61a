"""Checks offsets against lifetimes. It shares no logic with the planner, whose work it checks."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping

from dimwise.interrupts import allow_interrupt
from dimwise.memory.buffers import Buffer, InvalidPlanError, whole


def verify(
    buffers: Iterable[Buffer], offsets: Mapping[Hashable, int], capacity: int | None = None
) -> int:
    """Returns the arena size that `offsets` need, or raises an error that names what is wrong."""
    arena = 0
    events: list[tuple[int, int, int, int]] = []
    names: list[Hashable] = []
    ends: list[int] = []
    for buffer in buffers:
        name = buffer.id
        if name not in offsets:
            raise InvalidPlanError(f"buffer {name!r} has no offset")
        offset = whole(offsets[name], "an offset")
        end = offset + whole(buffer.size, "the size of a buffer to verify")
        if offset < 0:
            raise InvalidPlanError(f"buffer {name!r} has the negative offset {offset}")
        if offset % buffer.alignment:
            raise InvalidPlanError(
                f"buffer {name!r} is at {offset}, which is no multiple of {buffer.alignment}"
            )
        if capacity is not None and end > capacity:
            raise InvalidPlanError(f"buffer {name!r} ends at {end}, past the capacity {capacity}")
        arena = max(arena, end)
        if offset < end and buffer.lower < buffer.upper:
            # At one time, ends come before starts. Both work at the cheap end of `live`.
            events.append((buffer.lower, 1, offset, len(names)))
            events.append((buffer.upper, 0, -offset, len(names)))
            names.append(name)
            ends.append(end)
    events.sort()

    live: list[int] = []
    owner: dict[int, int] = {}
    for time, starts, offset, index in events:
        allow_interrupt()
        if not starts:
            del live[bisect_left(live, -offset)]
            continue
        position = bisect_left(live, offset)
        # The live ranges are disjoint, so only the nearest on each side can be hit.
        for start in live[max(position - 1, 0) : position + 1]:
            if start < ends[index] and offset < ends[owner[start]]:
                raise InvalidPlanError(
                    f"buffers {names[owner[start]]!r} and {names[index]!r} "
                    f"share byte {max(start, offset)} at time {time}"
                )
        live.insert(position, offset)
        owner[offset] = index
    return arena
