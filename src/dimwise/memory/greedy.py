"""Plans made in one pass. Each function returns offsets in the order of `period.boxes`."""

import heapq
from bisect import bisect_left
from typing import Any, Final

from dimwise.interrupts import allow_interrupt
from dimwise.memory.period import Subproblem, align_up

_STEPS_PER_BOX: Final = 600
_STEPS_PER_OVERLAP: Final = 15
# On a large period the variants gain less than the search does in the same time.
_MAX_STEPS_FOR_VARIANTS: Final = 20_000_000
# Higher than any arena.
_WALL: Final = 1 << 200


def improve(period: Subproblem, goal: int, *, use_first_fit: bool) -> int:
    """Offers `period` greedy plans until one ends at or below `goal`. Returns the steps taken."""
    steps = 0
    for variant in (False, True):
        if use_first_fit:
            period.offer(first_fit(period, {}, by_area=variant))
            steps += first_fit_steps(period)
            if period.top <= goal:
                break
        period.offer(fill_valleys(period, backwards=variant))
        steps += _STEPS_PER_BOX * len(period.boxes)
        if period.top <= goal or steps > _MAX_STEPS_FOR_VARIANTS:
            break
    return steps


def first_fit_steps(period: Subproblem) -> int:
    return _STEPS_PER_BOX * len(period.boxes) + _STEPS_PER_OVERLAP * period.overlaps()


def first_fit(period: Subproblem, fixed: dict[int, int], *, by_area: bool) -> list[int]:
    """Puts each box without a `fixed` offset in the lowest gap, largest first."""
    boxes = period.boxes
    # Typed Any, so that compiled code moves these integers about without boxing them anew.
    bottoms: list[Any] = [None] * len(boxes)
    tops: list[Any] = [None] * len(boxes)
    for index, offset in fixed.items():
        bottoms[index], tops[index] = offset, offset + boxes[index].size
    lengths = [box.stop - box.start for box in boxes]
    weights = [box.size * (box.stop - box.start if by_area else 1) for box in boxes]
    for index in _largest_first(weights, lengths):
        if bottoms[index] is not None:
            continue
        allow_interrupt()
        box = boxes[index]
        lows: list[Any] = []
        highs: list[Any] = []
        for other in period.overlapping(box):
            if bottoms[other] is not None:
                lows.append(bottoms[other])
                highs.append(tops[other])
        # The gaps in a union of ranges lie between the k-th lowest top and the next bottom.
        lows.sort()
        highs.sort()
        offset = period.base
        for rank in range(len(lows)):
            low: int = lows[rank]
            if low >= offset + box.size:
                break
            offset = align_up(highs[rank], box.alignment)
        bottoms[index], tops[index] = offset, offset + box.size
    return bottoms


def _largest_first(*columns: list[int]) -> list[int]:
    """Row numbers by falling value of the first column, then the second, and so on."""
    order = list(range(len(columns[0])))
    for column in reversed(columns):
        order.sort(key=column.__getitem__, reverse=True)
    return order


class _Waiting:
    """Unplaced lifetimes, sorted by start, in a tree of the earliest stop below each node."""

    def __init__(self, starts: list[int], stops: list[int]) -> None:
        self.starts = starts
        self.leaves = 1 << len(stops).bit_length()
        self.never = max(stops) + 1
        self.tree = [self.never] * self.leaves + stops + [self.never] * (self.leaves - len(stops))
        for node in range(self.leaves - 1, 0, -1):
            self.tree[node] = min(self.tree[2 * node], self.tree[2 * node + 1])

    def take(self, start: int, stop: int) -> int:
        """Removes the first lifetime within [start, stop) and returns its position, or -1."""
        tree = self.tree
        node = self.leaves + bisect_left(self.starts, start)
        while tree[node] > stop:
            while node & 1:
                node >>= 1
            if node == 0:
                return -1
            node += 1
        while node < self.leaves:
            node = 2 * node if tree[2 * node] <= stop else 2 * node + 1
        position = node - self.leaves
        tree[node] = self.never
        while node > 1:
            node >>= 1
            earliest = min(tree[2 * node], tree[2 * node + 1])
            if earliest == tree[node]:
                break
            tree[node] = earliest
        return position


class _Skyline:
    """The top of what is placed, as level stretches named by their first section."""

    def __init__(self, sections: int, base: int) -> None:
        self.height = [-1] * sections + [_WALL]  # -1 where no stretch starts
        self.stop = [0] * (sections + 1)
        self.before = [sections] * (sections + 1)
        self.heap: list[int] = []
        self.set(0, sections, base)

    def set(self, start: int, stop: int, height: int) -> None:
        self.height[start] = height
        self.stop[start] = stop
        self.before[stop] = start
        heapq.heappush(self.heap, height * len(self.height) + start)

    def lowest(self) -> int:
        """The leftmost of the lowest stretches, joined with level neighbours on its right."""
        while True:
            packed = heapq.heappop(self.heap)
            start = packed % len(self.height)
            if self.height[start] == packed // len(self.height):
                break
        while self.height[self.stop[start]] == self.height[start]:
            joined = self.stop[start]
            self.height[joined] = -1
            self.stop[start] = self.stop[joined]
            self.before[self.stop[start]] = start
        return start

    def give_up(self, start: int) -> None:
        """Raises a stretch in which nothing fits to the lower of its neighbours."""
        stop = self.stop[start]
        self.set(start, stop, min(self.height[self.before[start]], self.height[stop]))


def fill_valleys(period: Subproblem, *, backwards: bool) -> list[int]:
    """Fills the lowest stretch of the skyline, earliest and longest box first, in O(n log n)."""
    boxes = period.boxes
    starts = [period.sections - box.stop if backwards else box.start for box in boxes]
    stops = [period.sections - box.start if backwards else box.stop for box in boxes]
    order = _largest_first([-start for start in starts], stops, [box.size for box in boxes])
    waiting = _Waiting([starts[index] for index in order], [stops[index] for index in order])
    skyline = _Skyline(period.sections, period.base)
    offsets = [0] * len(boxes)
    left = len(boxes)
    while left:
        allow_interrupt()
        valley = skyline.lowest()
        end = skyline.stop[valley]
        position = waiting.take(valley, end)
        if position < 0:
            skyline.give_up(valley)
            continue
        index = order[position]
        box, start, stop = boxes[index], starts[index], stops[index]
        height = skyline.height[valley]
        offsets[index] = align_up(height, box.alignment)
        left -= 1
        if valley < start:
            skyline.set(valley, start, height)
        skyline.set(start, stop, offsets[index] + box.size)
        if stop < end:
            skyline.set(stop, end, height)
    return offsets
