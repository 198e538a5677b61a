"""The sizes of the recorded calls, in memory that does not grow with the number of calls."""

import itertools
import math
from collections.abc import Iterator, Sequence

type Row = tuple[int, ...]

_MIN_CAPACITY = 64
EVIDENCE_COUNT = 4
"""The most distinct values of a size that `inference` needs to accept a relation."""


class SizeTable:
    """One row for each distinct call, and one column for each tensor axis and integer.

    When it is full it keeps a subset of the rows that refutes each linear equation, and each clamp,
    that any row refuted.
    """

    def __init__(self) -> None:
        """Creates an empty table."""
        self.rows: dict[Row, None] = {}
        self._capacity = _MIN_CAPACITY

    def add_row(self, row: Row) -> None:
        """Adds `row`, and drops the redundant rows if the table is full."""
        self.rows[row] = None
        if len(self.rows) > self._capacity:
            rows = list(self.rows)
            self.rows = {rows[index]: None for index in sorted(set(_select_witnesses(rows)))}
            self._capacity = max(_MIN_CAPACITY, 2 * len(self.rows))


def _select_witnesses(rows: list[Row]) -> Iterator[int]:
    """Yields the indices of the `rows` that inference needs, with repetitions."""
    columns = [column for column in dict.fromkeys(zip(*rows)) if len(set(column)) > 1]
    yield from _select_affine_basis(list(zip(*columns)))
    for column in columns:
        values = sorted(set(column))
        yield from map(column.index, values[:EVIDENCE_COUNT] + values[-EVIDENCE_COUNT:])
    for clamped, operand in itertools.permutations(columns, 2):
        for sign in 1, -1:
            # `clamped == min(operand + k, c)` holds if and only if `clamped` is `c` in each row
            # whose difference is not the least one.
            entries = sorted(
                (sign * (x - y), sign * y, index)
                for index, (y, x) in enumerate(zip(clamped, operand))
            )
            yield entries[0][2]
            others = [entry[1:] for entry in entries if entry[0] != entries[0][0]]
            yield from [min(others)[1]] if others else ()


def _select_affine_basis(points: Sequence[Row]) -> Iterator[int]:
    """Yields the indices of `points` that span their affine hull, by Gaussian elimination."""
    basis: dict[int, list[int]] = {}
    for index, point in enumerate(points):
        vector = [1, *point]
        for pivot, row in basis.items():
            vector = [x * row[pivot] - y * vector[pivot] for x, y in zip(vector, row)]
        if divisor := math.gcd(*vector):
            basis[next(i for i, x in enumerate(vector) if x)] = [x // divisor for x in vector]
            yield index
