"""Shrinks one arena: greedy plans first, then the exact search where they fall short."""

import math
from collections.abc import Sequence
from typing import Final

from dimwise.interrupts import allow_interrupt
from dimwise.memory import greedy, peak_search
from dimwise.memory.budget import Budget
from dimwise.memory.buffers import Buffer
from dimwise.memory.period import Box, align_up, split

# First fit and the search take time and memory for each pair of buffers that overlap in time.
_MAX_OVERLAPS: Final = 6_000_000
_PADDING_STEPS: Final = 10_000_000


class Arena:
    """The best offsets so far for buffers of int size. No plan is smaller than `proved`."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.boxes = [Box(b.lower, b.upper, b.size, b.alignment) for b in buffers]
        # A box that is empty or never live collides with nothing, and stays at offset 0.
        solid = [box for box in self.boxes if box.size and box.start < box.stop]
        self.periods = split(solid)
        # The bytes below which the boxes outside the periods lie.
        self.floor = 0
        for box in self.boxes:
            self.floor = max(self.floor, box.offset + box.size)
        peaks = [box.offset + box.size for box in solid]
        self.lower_bound = max([0] + peaks + [period.lower_bound() for period in self.periods])
        # A box that is never live still has to lie inside the arena.
        self.proved = max(self.floor, self.lower_bound)
        # The smallest plan's size is a multiple of this.
        aligned = [box.alignment for box in self.boxes if box.alignment > 1]
        self.unit = math.gcd(*[box.size for box in self.boxes], *aligned) or 1
        self.granule = math.gcd(*[box.alignment for box in solid]) or 1

    def size(self) -> int:
        return max([self.floor] + [period.top for period in self.periods])

    def offsets(self) -> list[int]:
        return [box.offset for box in self.boxes]

    def fill_greedily(self, goal: int, budget: Budget) -> None:
        steps = 0
        allowance = _MAX_OVERLAPS
        for period in self.periods:
            allow_interrupt()
            overlaps = period.overlaps()
            affordable = overlaps <= allowance
            if affordable:
                allowance -= overlaps
            steps += greedy.improve(period, max(goal, self.proved), use_first_fit=affordable)
        budget.spend(steps)

    def fit(self, capacity: int, budget: Budget, limit: int) -> None:
        """Searches until the arena fits `capacity`, cannot, or the budget has spent `limit`."""
        if capacity < self.proved:
            return
        capacity -= capacity % self.unit
        budget.spend(len(self.periods))
        for period in self.periods:
            if period.top <= capacity:
                continue
            if budget.spent >= limit or period.overlaps() > _MAX_OVERLAPS:
                return
            fits = peak_search.fit(period, capacity, budget, limit)
            if fits is False:
                self.proved = capacity + self.unit
            if not fits:
                return

    def minimize(self, budget: Budget, limit: int) -> None:
        """Aims at the lower bound, which real graphs nearly always allow, and then bisects."""
        target = align_up(self.proved, self.granule)
        # Sizes below this were tried in vain, though not all were proved too small.
        hopeful = self.proved
        share = 2
        while self.proved < self.size() and budget.spent < limit:
            if self.size() - self.proved < self.granule:
                # All that is left to gain is the padding of the topmost buffer.
                limit = min(limit, budget.spent + _PADDING_STEPS)
            target = min(target, self.size() - self.unit)
            target -= target % self.unit
            self.fit(target, budget, budget.spent + (limit - budget.spent) // share + 1)
            if self.size() > target:
                if share == 1:
                    return
                hopeful = max(self.proved, target + self.unit)
            target = (hopeful + self.size()) // 2
            share = 4 if hopeful < self.size() else 1
