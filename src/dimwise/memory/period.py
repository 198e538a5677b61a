"""Cuts time into sections, and a problem into periods that can be planned one by one.

A section is a maximal set of buffers that are live together. Two buffers overlap in time exactly
when they share a section, so the planner never looks at the original times again.
"""

import heapq
import math
from typing import Final

# Each round of splitting walks its buffers again, so deep nests are left to the search.
_MAX_SPLIT_DEPTH: Final = 6


def align_up(offset: int, alignment: int) -> int:
    return offset if alignment == 1 else offset + -offset % alignment


class Box:
    """A buffer as a rectangle in time and space, live in the sections `start <= s < stop`."""

    def __init__(self, start: int, stop: int, size: int, alignment: int) -> None:
        self.start = start
        self.stop = stop
        self.size = size
        self.alignment = alignment
        self.offset = 0


class Subproblem:
    """Boxes that overlap no others above `base`, and the best offsets found for them so far."""

    def __init__(self, boxes: list[Box], base: int) -> None:
        """`boxes` are sorted by start. Their lifetimes are renumbered from section 0."""
        self.boxes = boxes
        self.base = base
        self.sections = _number_sections(boxes)
        # Every offset is a multiple of `granule`, and a shift by `shift` keeps all of them aligned.
        self.granule = math.gcd(*[box.alignment for box in boxes])
        self.shift = math.lcm(*{box.alignment for box in boxes})
        # The boxes that start in section s are boxes[first[s]:first[s + 1]].
        self.first = [0] * (self.sections + 1)
        for index, box in enumerate(boxes):
            self.first[box.start + 1] = index + 1
        self.top: int = -1
        self._members: list[list[int]] = []

    def offer(self, offsets: list[int]) -> None:
        """Keeps `offsets` if they need less room than the best so far."""
        top = 0
        for box, offset in zip(self.boxes, offsets):
            top = max(top, offset + box.size)
        if self.top < 0 or top < self.top:
            self.top = top
            for box, offset in zip(self.boxes, offsets):
                box.offset = offset

    def members(self) -> list[list[int]]:
        """For each section, the indices of the boxes live in it."""
        if not self._members:
            self._members = [[] for _ in range(self.sections)]
            for index, box in enumerate(self.boxes):
                for section in range(box.start, box.stop):
                    self._members[section].append(index)
        return self._members

    def overlapping(self, box: Box) -> list[int]:
        """The indices of the boxes that share a section with `box`, its own included."""
        found = self.members()[box.start].copy()
        for index in range(self.first[box.start + 1], self.first[box.stop]):
            found.append(index)
        return found

    def overlaps(self) -> int:
        """How many pairs of boxes share a section."""
        pairs = 0
        for index, box in enumerate(self.boxes):
            pairs += self.first[box.stop] - index - 1
        return pairs

    def loads(self) -> list[int]:
        """For each section, the bytes live in it, with each size padded to the granule."""
        loads = [0] * (self.sections + 1)
        for box in self.boxes:
            padded = align_up(box.size, self.granule)
            loads[box.start] += padded
            loads[box.stop] -= padded
        for section in range(self.sections):
            loads[section + 1] += loads[section]
        return loads[:-1]

    def lower_bound(self) -> int:
        """The peak of live bytes. Only the topmost box of a section can do without padding."""
        paddings: list[tuple[int, int]] = []
        peak = 0
        for section, load in enumerate(self.loads()):
            for box in self.boxes[self.first[section] : self.first[section + 1]]:
                padding = -box.size % self.granule
                if padding:
                    heapq.heappush(paddings, (-padding, box.stop))
            while paddings and paddings[0][1] <= section:
                heapq.heappop(paddings)
            peak = max(peak, load + paddings[0][0] if paddings else load)
        return self.base + peak


def _number_sections(boxes: list[Box]) -> int:
    """Replaces the boxes' times with section numbers, and returns how many sections there are."""
    section = 0
    started = 0
    for ending in sorted(boxes, key=_stop):
        before = started
        while started < len(boxes) and boxes[started].start < ending.stop:
            boxes[started].start = section
            started += 1
        if started > before:
            section += 1
        ending.stop = section
    return section


def _start(box: Box) -> int:
    return box.start


def _stop(box: Box) -> int:
    return box.stop


def split(boxes: list[Box]) -> list[Subproblem]:
    """Returns the periods that are left to plan, having set the offsets of the other boxes.

    A box that lives through a whole period can trade places with everything under it, if its
    size keeps those aligned. So it goes to the bottom, and the rest may fall apart again.
    """
    periods: list[Subproblem] = []
    _split(sorted(boxes, key=_start), 0, 0, periods)
    return periods


def _split(boxes: list[Box], base: int, depth: int, periods: list[Subproblem]) -> None:
    for run in _connected_runs(boxes):
        period = Subproblem(run, base)
        rest: list[Box] = []
        floor = base
        for box in run:
            spans_all = box.stop - box.start == period.sections
            if spans_all and box.size % period.shift == 0 and depth < _MAX_SPLIT_DEPTH:
                box.offset = floor
                floor += box.size
            else:
                rest.append(box)
        if floor == base:
            periods.append(period)
        else:
            _split(rest, floor, depth + 1, periods)


def _connected_runs(boxes: list[Box]) -> list[list[Box]]:
    runs: list[list[Box]] = []
    stop = 0
    for box in boxes:
        if not runs or box.start >= stop:
            runs.append([])
            stop = box.stop
        runs[-1].append(box)
        stop = max(stop, box.stop)
    return runs
