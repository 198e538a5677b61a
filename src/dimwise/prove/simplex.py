"""The simplex method in exact integer arithmetic, for unknowns that are all integers.

Each unknown is either a column, whose value is 0, or a row `[den, const, coef, ...]`, which says
that `den` times the unknown is `const` plus the columns times their coefficients. A short row
ends in zeros. Rows are replaced and never changed, so a copy shares them.
"""

from typing import Final, final

from dimwise.expr.integers import gcd, mul

_FIRST: Final = 2  # the position of the first column's coefficient in a row
_SHORT_BITS: Final = 128  # constants this long are common, and are only added and scaled

OPTIMAL: Final = 0
UNBOUNDED: Final = 1
EXHAUSTED: Final = 2


@final
class Effort:
    """The work left, shared by a tableau and its copies."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


def _reduced(row: list[int]) -> list[int]:
    common = row[0]
    for value in row:
        if common == 1:
            return row
        if value != 0:
            common = gcd(value, common)
    return row if common == 1 else [0 if value == 0 else value // common for value in row]


def _scaled(row: list[int], factor: int) -> list[int]:
    """A new row. Most entries are 0."""
    new = row.copy()
    if factor != 1:
        for position, value in enumerate(row):
            if value != 0:
                new[position] = mul(factor, value)
    return new


def _cost(number: int) -> int:
    """The steps that one operation takes on a number this long. Dividing is quadratic."""
    digits = number.bit_length() // 24
    return 1 + digits + digits * digits // 32


def _at(row: list[int], position: int) -> int:
    return row[position] if position < len(row) else 0


@final
class Tableau:
    def __init__(self, effort: Effort) -> None:
        self.effort = effort
        self.rows: list[list[int]] = []
        self.row_owner: list[int] = []
        self.column_owner: list[int] = [-1] * _FIRST
        # By unknown: its row, or minus its position; and whether it may not be negative.
        self.place: list[int] = []
        self.restricted: list[bool] = []

    def copy(self) -> Tableau:
        other = Tableau(self.effort)
        other.rows = self.rows.copy()
        other.row_owner = self.row_owner.copy()
        other.column_owner = self.column_owner.copy()
        other.place = self.place.copy()
        other.restricted = self.restricted.copy()
        return other

    def new_unknown(self) -> int:
        unknown = len(self.place)
        self.place.append(-len(self.column_owner))
        self.restricted.append(False)
        self.column_owner.append(unknown)
        return unknown

    def value(self, unknown: int) -> tuple[int, int]:
        """The numerator and the positive denominator at the current vertex."""
        place = self.place[unknown]
        return (0, 1) if place < 0 else (self.rows[place][1], self.rows[place][0])

    def define(self, unknowns: list[int], coefs: list[int], const: int) -> int:
        """A new unknown that equals a linear form."""
        width = len(self.column_owner)
        row = [0] * width
        row[0], row[1] = 1, const
        for index in range(len(unknowns)):
            place, coef = self.place[unknowns[index]], coefs[index]
            if place < 0:
                row[-place] = row[-place] + mul(row[0], coef)
                continue
            other = self.rows[place]
            common = gcd(row[0], other[0])
            coef = mul(row[0] // common, coef)
            if other[0] != common:
                row = _scaled(row, other[0] // common)
            for position in range(1, len(other)):
                value = other[position]
                if value != 0:
                    row[position] = row[position] + mul(coef, value)
        self.effort.steps -= width * len(unknowns)
        return self._append(_reduced(row))

    def _append(self, row: list[int]) -> int:
        unknown = len(self.place)
        self.place.append(len(self.rows))
        self.restricted.append(False)
        self.rows.append(row)
        self.row_owner.append(unknown)
        return unknown

    def restrict(self, unknown: int) -> bool:
        """Requires a new unknown not to be negative. False if that is impossible."""
        place = self.place[unknown]
        row = self.rows[place]
        for position in range(_FIRST, len(row)):
            if row[position] != 0 and not self.restricted[self.column_owner[position]]:
                # No restricted row depends on a free column, so this pivot disturbs none.
                self._pivot(place, position)
                self.restricted[unknown] = True
                return True
        status = self.maximise(unknown, up_to_zero=True)
        if self.value(unknown)[0] >= 0:
            self.restricted[unknown] = True
            return True
        return status == EXHAUSTED  # leaving a constraint out is always safe

    def maximise(self, unknown: int, *, up_to_zero: bool) -> int:
        """Raises an unrestricted row by Bland's rule, which cannot cycle."""
        place = self.place[unknown]
        while self.effort.steps > 0:
            row = self.rows[place]
            if up_to_zero and row[1] >= 0:
                return OPTIMAL
            entering = 0
            for position in range(_FIRST, len(row)):
                owner = self.column_owner[position]
                if row[position] != 0 and not self.restricted[owner]:
                    return UNBOUNDED
                if row[position] > 0 and (entering == 0 or owner < self.column_owner[entering]):
                    entering = position
            if entering == 0:
                return OPTIMAL
            leaving = self._first_blocked(entering)
            if up_to_zero:
                blocker = self.rows[leaving]
                if leaving < 0 or mul(row[1], blocker[entering]) <= mul(blocker[1], row[entering]):
                    self._pivot(place, entering)
                    return OPTIMAL
            if leaving < 0:
                return UNBOUNDED
            self._pivot(leaving, entering)
        return EXHAUSTED

    def _first_blocked(self, position: int) -> int:
        """The restricted row that reaches 0 first as a column grows; -1 if none does."""
        best = -1
        for index in range(len(self.rows)):
            row = self.rows[index]
            if _at(row, position) < 0 and self.restricted[self.row_owner[index]]:
                if best >= 0:
                    other = self.rows[best]
                    lead = mul(row[1], other[position]) - mul(other[1], row[position])
                    if lead < 0 or (lead == 0 and self.row_owner[index] > self.row_owner[best]):
                        continue
                best = index
        return best

    def _pivot(self, place: int, position: int) -> None:
        old = self.rows[place]
        sign = -1 if old[position] > 0 else 1
        solved = _scaled(old, sign)
        solved[0], solved[position] = abs(old[position]), -sign * old[0]
        den = solved[0]
        columns = [column for column in range(1, len(solved)) if solved[column] != 0]
        work, longest = len(self.rows), abs(solved[1])
        for index in range(len(self.rows)):
            row = self.rows[index]
            factor = _at(row, position)
            if factor == 0 or index == place:
                continue
            new = _scaled(row, den)
            while len(new) < len(solved):
                new.append(0)
            new[position] = 0
            for column in columns:
                new[column] = new[column] + mul(factor, solved[column])
            self.rows[index] = _reduced(new)
            work += len(new)
            longest = max(longest, abs(factor))
        self.rows[place] = solved
        self.effort.steps -= work * _cost(max(den, longest >> _SHORT_BITS))
        leaving, entering = self.row_owner[place], self.column_owner[position]
        self.row_owner[place], self.column_owner[position] = entering, leaving
        self.place[entering], self.place[leaving] = place, -position

    def cut(self, unknown: int) -> int:
        """Gomory's cut from a fractional row: a new unknown to restrict, or -1.

        The row's value is an integer only if the fractional parts of its terms add up to one.
        """
        row = self.rows[self.place[unknown]]
        den = row[0]
        if den > 1 << 20:
            return -1
        parts = [den, -(-row[1] % den)]
        for position in range(_FIRST, len(row)):
            part = row[position] % den
            if part != 0 and not self.restricted[self.column_owner[position]]:
                return -1
            parts.append(part)
        return self._append(_reduced(parts))
