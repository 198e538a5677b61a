"""Reads buffers from CSV, and writes the same rows back with their offsets."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any, TextIO

from dimwise.errors import InputError
from dimwise.memory.buffers import Buffer, Plan

COLUMNS = ["id", "lower", "upper", "size"]
# "1024.0" is how a data frame saves a whole number; "1.000" might mean a thousand.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,40})(\.00?)?")
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![0-9.]*\Z)")
# Readers end a cell or a row at these too, though `csv` would leave them unquoted.
_SEPARATOR = re.compile(r"[;\x00-\x1f\x85\u2028\u2029]")


@dataclass(frozen=True)
class Table:
    """Buffers, and any further columns that came with them: `extras` has a row per buffer."""

    buffers: list[Buffer]
    extra_columns: list[str]
    extras: list[list[str]]


def read_table(data: bytes, source: str) -> Table:
    """Parses CSV with the columns of `COLUMNS` and, if present, `alignment`."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not UTF-8 text; save it as CSV UTF-8") from None
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        stripped = ([cell.strip() for cell in row] for row in reader)
        rows = (row for row in stripped if any(row))
        header = _Header(next(rows, []))
        table = Table([], [header.names[i] for i in header.extras], [])
        lines: dict[str, int] = {}
        for row in rows:
            table.buffers.append(header.buffer(row))
            table.extras.append([row[i] for i in header.extras])
            name = row[header.at["id"]]
            if lines.setdefault(name, reader.line_num) != reader.line_num:
                raise InputError(f"the id {name!r} was already used on line {lines[name]}")
        _refuse_total(table.buffers)
    except (InputError, csv.Error) as error:
        raise InputError(f"{source}, line {max(reader.line_num, 1)}: {error}") from None
    return table


def _refuse_total(buffers: list[Buffer]) -> None:
    named_total = len(buffers) > 2 and str(buffers[-1].id).lower().startswith(("total", "sum"))
    if named_total and all(
        2 * getattr(buffers[-1], column) == sum(getattr(buffer, column) for buffer in buffers)
        for column in COLUMNS[1:]
    ):
        raise InputError("the last row is the total of the others; delete it")


class _Header:
    def __init__(self, names: list[str]) -> None:
        while names and not names[-1]:
            names.pop()
        self.names = names
        keys = [name.lower() for name in names]
        self.at = {key: position for position, key in enumerate(keys)}
        if missing := [column for column in COLUMNS if column not in keys]:
            found = repr(",".join(names)[:80]) if names else "an empty file"
            raise InputError(
                f"expected a header with the columns {','.join(COLUMNS)}, "
                f"but found {found}, which lacks {', '.join(missing)}"
            )
        for column in [*COLUMNS, "alignment"]:
            if keys.count(column) > 1:
                raise InputError(f"the header has the column {column} twice")
        # The offsets of an earlier plan are replaced.
        self.extras = [i for i, key in enumerate(keys) if key not in [*COLUMNS, "offset"]]

    def buffer(self, row: list[str]) -> Buffer:
        if len(row) < len(self.names) or any(row[len(self.names) :]):
            raise InputError(f"the row has {len(row)} fields, but the header {len(self.names)}")
        if not (name := row[self.at["id"]]):
            raise InputError("the id is empty")
        aligned = "alignment" in self.at and row[self.at["alignment"]]
        return Buffer(
            name,
            self._number(row, "lower"),
            self._number(row, "upper"),
            self._number(row, "size"),
            self._number(row, "alignment") if aligned else 1,
        )

    def _number(self, row: list[str], column: str) -> int:
        cell = row[self.at[column]]
        if match := _WHOLE_NUMBER.fullmatch(cell):
            return int(match[1])
        raise InputError(f"{column} is {cell[:50]!r}; write it as a whole number in plain digits")


def write_table(table: Table, plan: Plan, out: TextIO) -> None:
    rows: list[list[Any]] = [[*COLUMNS, *map(_as_text, table.extra_columns), "offset"]]
    for buffer, extras in zip(plan.buffers, table.extras):
        cells = [_as_text(str(buffer.id)), buffer.lower, buffer.upper, buffer.size]
        rows.append([*cells, *map(_as_text, extras), plan.offsets[buffer.id]])
    plain = csv.writer(out, lineterminator="\n")
    quoted = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        may_split = any(isinstance(cell, str) and _SEPARATOR.search(cell) for cell in row)
        (quoted if may_split else plain).writerow(row)


def _as_text(cell: str) -> str:
    """Marks a cell that a spreadsheet would run as a formula."""
    return "'" + cell if _FORMULA.match(cell) else cell
