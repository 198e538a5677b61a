"""Fits a long period by searching only its crowded part.

A real graph has room to spare at most times. So the boxes of its fullest sections, the core, are
placed by the exact search, and first fit packs the others around them. If some do not fit, the core
grows. A core that cannot fit proves that the period cannot.
"""

from typing import Final

from dimwise.memory.budget import Budget
from dimwise.memory.greedy import first_fit, first_fit_steps
from dimwise.memory.period import Box, Subproblem
from dimwise.memory.search import Search

# Up to this many boxes, searching all of them at once is quick enough.
_SHORT: Final = 500
# Each choice of the search may scan every section, so past this many boxes it would never finish.
_TOO_LONG: Final = 30_000


def fit(period: Subproblem, capacity: int, budget: Budget, limit: int) -> bool | None:
    """Whether `period` fits, or None if that is not settled before `limit` steps are spent."""
    if len(period.boxes) > _SHORT:
        fits = _fit_by_core(period, capacity, budget, (budget.spent + 3 * limit) // 4)
        if fits is not None:
            return fits
    if len(period.boxes) > _TOO_LONG or budget.spent >= limit:
        return None
    return Search(period, capacity, budget).run(limit)


def _fit_by_core(period: Subproblem, capacity: int, budget: Budget, limit: int) -> bool | None:
    round_steps = first_fit_steps(period)
    if budget.spent + 2 * round_steps > limit:
        return None  # the first, smallest core is seldom enough
    boxes = period.boxes
    members = period.members()
    loads = period.loads()
    fullest_first = sorted(range(period.sections), key=lambda section: -loads[section])
    core: set[int] = set()
    taken = 1
    while budget.spent + round_steps < limit:
        for section in fullest_first[:taken]:
            core.update(members[section])
        if 2 * len(core) > len(boxes):
            return None
        indices = sorted(core)
        copies = [
            Box(boxes[i].start, boxes[i].stop, boxes[i].size, boxes[i].alignment) for i in indices
        ]
        fits = Search(Subproblem(copies, period.base), capacity, budget).run(limit)
        if not fits:
            return fits
        fixed = {index: copy.offset for index, copy in zip(indices, copies)}
        offsets = first_fit(period, fixed, by_area=False)
        budget.spend(round_steps)
        period.offer(offsets)
        if period.top <= capacity:
            return True
        for index, box in enumerate(boxes):
            if offsets[index] + box.size > capacity:
                during = loads[box.start : box.stop]
                core.update(members[box.start + during.index(max(during))])
        taken *= 4
    return None
