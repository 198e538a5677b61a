"""Buffer lifetimes for the memory planner's tests and benchmark."""

from itertools import pairwise
from pathlib import Path

from dimwise.memory import Buffer
from dimwise.memory.csv_io import read_table

# What ExecuTorch 1.4.1 asked its planner for small Hugging Face models.
GRAPHS = sorted((Path(__file__).parents[1] / "memory" / "graphs").glob("*.csv"))


def load(path):
    return read_table(path.read_bytes(), path.name).buffers


def numbered(rows):
    return [Buffer(index, *row) for index, row in enumerate(rows)]


def perfect_packing(rng, count, height):
    """Buffers that fill `height` bytes at all times, so a plan of that size exists."""
    rows, live, time = [], [(0, height)], 0
    while len(rows) + len(live) < count:
        time += 1
        at = rng.randrange(len(live))
        ending = live[at : at + rng.randint(1, 3)]
        rows += [(start, time, size) for start, size in ending]
        room = sum(size for _, size in ending)
        cuts = sorted({0, room, *(rng.randint(0, room) for _ in range(rng.randint(0, 3)))})
        live[at : at + len(ending)] = [(time, high - low) for low, high in pairwise(cuts)]
    rows += [(start, time + 1, size) for start, size in live]
    rng.shuffle(rows)
    return numbered(rows)


def scattered(rng, count, longest):
    """One buffer starts at each time, and lives for up to `longest`."""
    return numbered((t, t + rng.randint(1, longest), rng.randint(1, 2**20)) for t in range(count))


def together(a, b):
    return a.size and b.size and max(a.lower, b.lower) < min(a.upper, b.upper)


def fits_somehow(buffers, capacity, placed=()):
    """Tries every offset for every buffer."""
    buffers = sorted(buffers, key=lambda b: -b.size)
    if not buffers:
        return True
    new = buffers[0]
    taken = [(offset, offset + old.size) for old, offset in placed if together(new, old)]
    return any(
        fits_somehow(buffers[1:], capacity, (*placed, (new, offset)))
        for offset in range(0, capacity - new.size + 1, new.alignment)
        if all(end <= offset or offset + new.size <= start for start, end in taken)
    )
