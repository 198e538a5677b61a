"""The exact search: do a period's boxes fit under a capacity?

If any plan fits, so does one in which no box can slide down. The search builds such plans from
the bottom up. It keeps the least offset that each unplaced box can still have, takes a box
whose least offset is lowest, and branches: the box sits right there, or it rests on top of
another unplaced box. Building plans in order of offset, bounding each section, pruning
dominated plans and splitting at independent periods are ideas from Moffitt's MiniMalloc
(ASPLOS 2023).

Two more things make hard cases quick. A failure names its culprits, a set of boxes that cannot fit
above their least offsets even with all others gone, so choices that raised no culprit are undone
without trying their other branch. And failures are counted against their sections and culprits,
which go first after the next restart.
"""

import random
from typing import Final

from dimwise.memory.budget import Budget
from dimwise.memory.period import Subproblem, align_up

# What a choice costs beside its loops, and what ranking a box for a restart costs.
_CHOICE_STEPS: Final = 300
_RANKING_STEPS: Final = 200
# The weight of a failure in the latest run. It falls to a third with each restart.
_ONE_FAILURE: Final = 16


class _Choice:
    """A branching point, and what its current branch changed."""

    def __init__(self, index: int, level: int, first_section: int) -> None:
        self.index = index
        self.level = level
        self.first_section = first_section
        self.placed = False
        self.raised: list[int] = []
        self.previous: list[int] = []
        # Why the box could not sit at `level`, once that is known.
        self.culprits: set[int] = set()
        self.holes_filled: list[_Choice] = []


class Search:
    """One period under one capacity, which is at least its lower bound."""

    def __init__(self, period: Subproblem, capacity: int, budget: Budget) -> None:
        self.period = period
        self.boxes = period.boxes
        self.capacity = capacity
        self.budget = budget
        self.members = period.members()
        count = len(self.boxes)
        self.offsets = [0] * count
        self.rank = [0] * count
        # Per box, its least offset; `gone` once it is placed.
        self.least = [period.base] * count
        self.gone = capacity + 1
        # Per box, the choice that passed it over, for as long as nothing takes that place.
        self.hole: list[_Choice | None] = [None] * count
        # Per section, of its unplaced boxes: their bytes, their lowest least offset, how many
        # have that offset, and how many live on into the next section.
        self.load = period.loads()
        self.floor = [period.base] * period.sections
        self.on_floor = [len(members) for members in self.members]
        self.crossing = [0] * period.sections
        for section in range(period.sections - 1):
            starting = period.first[section + 2] - period.first[section + 1]
            self.crossing[section] = self.on_floor[section + 1] - starting
        self.vacated: list[int] = []
        self.section_failures = [0] * period.sections
        self.box_failures = [0] * count
        self.choices: list[_Choice] = []
        self.culprits: set[int] = set()
        self.runs = 0
        self.random = random.Random(0)
        self.steps = _RANKING_STEPS * count

    def run(self, limit: int) -> bool | None:
        """Whether the boxes fit, or None once the budget has spent `limit` steps.

        A plan that fits is offered to the period.
        """
        while self.budget.spent < limit:
            self._restart()
            fits = self._descend(_luby((self.runs + 2) // 3), limit)
            if fits is not None:
                return fits
        return None

    def _restart(self) -> None:
        while self.choices:
            self._undo(self.choices.pop())
        self.runs += 1
        keys: list[tuple[int, int, int]] = []
        for index, box in enumerate(self.boxes):
            length = box.stop - box.start
            jitter = 100 if self.runs == 1 else 60 + int(100 * self.random.random())
            urgency = (_ONE_FAILURE + self.box_failures[index]) * length * jitter
            keys.append((-urgency, -box.size, index))
            self.box_failures[index] //= 3
        keys.sort()
        for rank, key in enumerate(keys):
            self.rank[key[2]] = rank
        self.section_failures = [failures // 3 for failures in self.section_failures]
        self.steps += _RANKING_STEPS * len(keys)

    def _descend(self, length: int, limit: int) -> bool | None:
        """One run, which gives up after failures or choices in proportion to `length`."""
        failures = length * (32 + len(self.boxes) // 8)
        choices = length * (256 + 3 * len(self.boxes))
        first_section = 0
        while failures > 0 and choices > 0:
            choices -= 1
            while first_section < self.period.sections and self.load[first_section] == 0:
                first_section += 1
            if first_section == self.period.sections:
                self.period.offer(self.offsets)
                return True
            if not self._place(self._choose(first_section)):
                failures -= 1
                if not self._backtrack():
                    return False
                first_section = self.choices[-1].first_section
            spent: int = self.budget.spend(self.steps + _CHOICE_STEPS)
            self.steps = 0
            if spent >= limit:
                break
        return None

    def _choose(self, first_section: int) -> _Choice:
        """Picks a lowest box of the leftmost group of unplaced boxes that hang together."""
        level = self.gone
        best = best_freedom = best_weight = 0
        for section in range(first_section, self.period.sections):
            floor = self.floor[section]
            if floor <= level:
                # Fail first: few boxes to choose from, no room to waste, and a record of failing.
                slack = self.capacity - floor - self.load[section]
                freedom = 16 * self.on_floor[section]
                if slack > 0:
                    freedom += 32 + 480 * slack // (self.capacity - self.period.base)
                weight = _ONE_FAILURE + self.section_failures[section]
                if floor < level or freedom * best_weight < best_freedom * weight:
                    level, best, best_freedom, best_weight = floor, section, freedom, weight
                self.steps += 2
            self.steps += 1
            if self.crossing[section] == 0:
                break
        chosen = -1
        for index in self.members[best]:
            if self.least[index] == level and (chosen < 0 or self.rank[index] < self.rank[chosen]):
                chosen = index
        return _Choice(chosen, level, first_section)

    def _place(self, choice: _Choice) -> bool:
        """The first branch: the box sits at its least offset, under all its neighbours."""
        box = self.boxes[choice.index]
        neighbours = self.period.overlapping(box)
        self.steps += 4 * len(neighbours)
        for index in neighbours:
            hole = self.hole[index]
            if hole is not None and hole.level + self.boxes[index].size <= choice.level:
                return self._dominated(hole)
        self.choices.append(choice)
        self.offsets[choice.index] = choice.level
        self._set_placed(choice, placed=True)
        self._raise(choice, choice.index, self.gone)
        top = choice.level + box.size
        own_hole = self.hole[choice.index]
        for index in neighbours:
            if self.least[index] < top and not self._lift(choice, index, top):
                return False
            hole = self.hole[index]
            if hole is not None:
                choice.holes_filled.append(hole)
                self.hole[index] = None
        return self._sections_fit() if own_hole is None else self._dominated(own_hole)

    def _dominated(self, hole: _Choice) -> bool:
        """Fails where a box could drop back into the place that it was found not to fit."""
        self.culprits = {index for index in hole.culprits if self.least[index] < self.gone}
        self.steps += 5 * len(hole.culprits)
        return False

    def _defer(self, choice: _Choice) -> bool:
        """The second branch: the box rests on some unplaced neighbour."""
        box = self.boxes[choice.index]
        swappable = box.size % self.period.shift == 0
        twins: list[int] = []
        lowest_top = self.gone
        neighbours = self.period.overlapping(box)
        self.steps += 3 * len(neighbours)
        for index in neighbours:
            other = self.boxes[index]
            least = self.least[index]
            if (
                least == choice.level
                and other.start == box.start
                and other.stop == box.stop
                and other.alignment == box.alignment
            ):
                # Trading places with such a neighbour gives a plan of the first branch, if the
                # two are equal or if one lies right on the other and both stay aligned.
                if other.size == box.size:
                    twins.append(index)
                    continue
                if swappable and other.size % self.period.shift == 0:
                    continue
            lowest_top = min(lowest_top, least + other.size)
        if self.hole[choice.index] is None:
            self.hole[choice.index] = choice
        choice.culprits.update(twins)
        for index in twins:
            if not self._lift(choice, index, lowest_top):
                return False
        return self._sections_fit()

    def _backtrack(self) -> bool:
        """Takes the second branch of the latest choice that is to blame; False if there is none."""
        while self.choices:
            choice = self.choices[-1]
            was_placed = choice.placed
            to_blame = False
            for index in choice.raised:
                if index in self.culprits:
                    to_blame = True
                    break
            self._undo(choice)
            if to_blame and was_placed:
                choice.culprits = self.culprits
                if self._defer(choice):
                    return True
                continue
            if to_blame:
                self.culprits |= choice.culprits
                self.steps += 5 * len(choice.culprits)
            self.choices.pop()
        return False

    def _lift(self, choice: _Choice, index: int, offset: int) -> bool:
        """Raises a box to at least `offset`; False if it then sticks out of the arena."""
        box = self.boxes[index]
        offset = align_up(offset, box.alignment)
        self._raise(choice, index, offset)
        if offset + box.size <= self.capacity:
            return True
        self.culprits = {index}
        self.box_failures[index] += _ONE_FAILURE
        return False

    def _raise(self, choice: _Choice, index: int, offset: int) -> None:
        previous = self.least[index]
        choice.raised.append(index)
        choice.previous.append(previous)
        self.least[index] = offset
        box = self.boxes[index]
        self.steps += 2 * (box.stop - box.start) + 20
        for section in range(box.start, box.stop):
            if self.floor[section] == previous:
                self.on_floor[section] -= 1
                if self.on_floor[section] == 0:
                    self.vacated.append(section)

    def _undo(self, choice: _Choice) -> None:
        if choice.placed:
            self._set_placed(choice, placed=False)
        if self.hole[choice.index] is choice:
            self.hole[choice.index] = None
        while choice.holes_filled:
            hole = choice.holes_filled.pop()
            self.hole[hole.index] = hole
        self.vacated = []
        while choice.raised:
            index = choice.raised.pop()
            previous = choice.previous.pop()
            self.least[index] = previous
            box = self.boxes[index]
            for section in range(box.start, box.stop):
                floor = self.floor[section]
                if floor > previous:
                    self.floor[section] = previous
                    self.on_floor[section] = 1
                elif floor == previous:
                    self.on_floor[section] += 1

    def _set_placed(self, choice: _Choice, *, placed: bool) -> None:
        choice.placed = placed
        box = self.boxes[choice.index]
        sign = -1 if placed else 1
        change = sign * align_up(box.size, self.period.granule)
        for section in range(box.start, box.stop):
            self.load[section] += change
        for section in range(box.start, box.stop - 1):
            self.crossing[section] += sign

    def _sections_fit(self) -> bool:
        """Finds the new floor of each vacated section, and checks that its boxes fit above it."""
        least = self.least
        while self.vacated:
            section = self.vacated.pop()
            members = self.members[section]
            self.steps += len(members)
            floor = self.gone
            on_floor = 0
            for index in members:
                offset = least[index]
                if offset < floor:
                    floor = offset
                    on_floor = 1
                elif offset == floor:
                    on_floor += 1
            self.floor[section] = floor
            self.on_floor[section] = on_floor
            excess = floor + self.load[section] - self.capacity
            if excess > 0 and floor < self.gone and not self._padding_absorbs(section, excess):
                self.culprits = {index for index in members if least[index] < self.gone}
                self.section_failures[section] += _ONE_FAILURE
                for index in self.culprits:
                    self.box_failures[index] += _ONE_FAILURE
                self.steps += 10 * len(self.culprits)
                return False
        return True

    def _padding_absorbs(self, section: int, excess: int) -> bool:
        """Whether `excess` could be the padding of the topmost box, which needs no room."""
        granule = self.period.granule
        if excess < granule:
            for index in self.members[section]:
                if self.least[index] < self.gone and -self.boxes[index].size % granule >= excess:
                    return True
        return False


def _luby(run: int) -> int:
    """1, 1, 2, 1, 1, 2, 4, ...: mostly short runs, and now and then one twice as long as any."""
    while run & (run + 1):
        run -= (1 << (run.bit_length() - 1)) - 1
    return (run + 1) // 2
