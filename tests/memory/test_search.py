"""The exact search on its own, with no greedy plan to hide behind."""

import random

import pytest

from dimwise.memory import verify
from dimwise.memory.budget import Budget
from dimwise.memory.period import Box, Subproblem
from dimwise.memory.search import Search
from support.lifetimes import fits_somehow, numbered, perfect_packing
from support.scale import SEED, cases


def search(buffers, capacity):
    buffers = sorted(buffers, key=lambda b: b.lower)
    period = Subproblem([Box(b.lower, b.upper, b.size, b.alignment) for b in buffers], 0)
    searcher = Search(period, capacity, Budget())
    fits = searcher.run(30_000_000)
    if fits is False:
        # Backjumping is sound only if the culprits alone cannot fit.
        assert not fits_somehow([buffers[i] for i in searcher.culprits], capacity), buffers
    if fits:
        verify(buffers, {b.id: box.offset for b, box in zip(buffers, period.boxes)}, capacity)
    return fits


@pytest.mark.fuzz
def test_the_search_refutes_only_what_has_no_plan():
    rng = random.Random(SEED)
    for _ in range(cases(800)):
        alignments = rng.choice([[1], [2], [3], [1, 2], [1, 2, 4], [2, 3], [1, 1, 1, 4]])
        starts = [rng.randint(0, 3) for _ in range(rng.randint(2, 6))]
        buffers = numbered(
            (t, t + rng.randint(1, 3), rng.randint(1, 4), rng.choice(alignments)) for t in starts
        )
        capacity = max(b.size for b in buffers)
        while (fits := search(buffers, capacity)) is False:
            capacity += 1
        assert fits, buffers


@pytest.mark.fuzz
def test_the_search_finds_planted_packings():
    rng = random.Random(SEED)
    for _ in range(cases(600)):
        height = rng.choice([6, 12, 30])
        buffers = perfect_packing(rng, rng.randint(8, 35), height)
        buffers = [b for b in buffers if rng.random() < 0.9]
        assert search(buffers, height) is not False, buffers
