"""Infers which sizes are dynamic, and the relations between them, from the recorded values.

A relation is checked on entry, so a coincidence makes a program reject calls but never makes it
wrong. Each constant that is fitted needs further distinct values as evidence. No constant is fitted
between two axes of one tensor, such as a batch size and a length that a test increases together.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import dimwise as dw
from dimwise import Expr, Range
from dimwise.expr.symbols import symbol
from dimwise.torch.domain.call_template import create_identifier
from dimwise.torch.recording.declaration import Axis, Declaration
from dimwise.torch.recording.size_table import EVIDENCE_COUNT

type Column = tuple[int | None, ...]
"""The value of an axis in each call; None in a call that omits its tensor."""


@dataclass
class Overrides:
    """What the caller has set. A setting for one axis applies to the size that has that axis."""

    groups: dict[Axis, object] = field(default_factory=dict)
    """The axes that were made dynamic. Those of different groups are different sizes."""
    names: dict[Axis, str] = field(default_factory=dict)
    minimums: dict[Axis, int] = field(default_factory=dict)
    maximums: dict[Axis, int] = field(default_factory=dict)
    unconstrained: set[Axis] = field(default_factory=set)


@dataclass(eq=False)
class _Size:
    """Axes that are equal in every call."""

    axes: list[Axis]
    column: Column
    group: object
    name: str = ""

    def shares_tensor(self, *others: _Size) -> bool:
        """Returns whether one tensor has an axis of this size and of each of `others`."""
        return bool(set.intersection(*({a.path for a in s.axes} for s in (self, *others))))


def _list_rows(*columns: Column) -> set[tuple[int, ...]]:
    """Returns the distinct values of `columns` in the calls that have all of them."""
    return {row for row in zip(*columns) if None not in row}


def _group_axes(columns: Mapping[Axis, Column], overrides: Overrides) -> list[_Size]:
    """Returns the dynamic sizes of `columns`, with the grouping in `overrides` applied.

    An optional tensor may have one shape in all calls that pass it. Its axis is dynamic if it
    equals a dynamic size in those calls.
    """
    sizes: list[_Size] = []
    for axis in sorted(columns, key=lambda axis: columns[axis].count(None)):
        column, group = columns[axis], overrides.groups.get(axis)
        is_dynamic = len(set(column) - {None}) > 1 or group is not None
        equal_sizes = [
            size
            for size in (sizes if is_dynamic or None in column else ())
            if size.group == group and all(y is None or x == y for x, y in zip(size.column, column))
        ]
        if equal_sizes:
            min(equal_sizes, key=lambda size: size.axes[0].dim != axis.dim).axes.append(axis)
        elif is_dynamic:
            sizes.append(_Size([axis], column, group))
    order = {axis: index for index, axis in enumerate(columns)}
    for size in sizes:
        size.axes.sort(key=order.__getitem__)
    return sorted(sizes, key=lambda size: order[size.axes[0]])


def _name_sizes(sizes: list[_Size], axes: list[Axis], overrides: Overrides) -> None:
    """Names each of `sizes` as in `overrides`, or after its first axis among all `axes`.

    The first tensor has `batch` and `length`, and another one has `mask_length` or `mask_dim2`.
    """
    first_path = next((axis.path for axis in axes if axis.dim is not None), None)
    used_names = set(overrides.names.values())
    for size in sizes:
        path, dim = size.axes[0]
        stem = re.findall(r"[^\W\d]\w*", path)[-1:] or ["size"]
        if path == first_path and dim == 0 and Axis(path, 1) in axes:
            label = "batch"
        elif dim is None:
            label = stem[0]
        else:
            dims = {s.axes[0].dim for s in sizes if s.axes[0].path == path}
            is_only = len(dims - ({0} if path == first_path and dim else set())) == 1
            label = f"{stem[0]}_dim{dim}"
            if is_only:
                label = "length" if path == first_path else f"{stem[0]}_length"
        given = next((overrides.names[a] for a in size.axes if a in overrides.names), None)
        is_unique = given is not None and all(given != other.name for other in sizes)
        size.name = given if given and is_unique else create_identifier(given or label, used_names)


def _find_sums(total: _Size, others: list[_Size]) -> Iterator[Expr]:
    """Yields each `a + b + k` over `others`, with `k >= 0`, that equals `total` in every call."""
    for pair in itertools.combinations(others, 2):
        rows = _list_rows(total.column, *(size.column for size in pair))
        offsets = {value - left - right for value, left, right in rows}
        if len(offsets) != 1 or (offset := min(offsets)) < 0 or total.shares_tensor(*pair):
            continue
        counts = [len(set(values)) for values in zip(*rows)]
        # A size that the caller made dynamic has one value. A batch size of 1 is no addend.
        is_batch = any(n == 1 and s.axes[0].dim == 0 for s, n in zip(pair, counts[1:]))
        if min(counts) >= EVIDENCE_COUNT or (not offset and not is_batch):
            yield symbol(pair[0].name) + symbol(pair[1].name) + offset


def _find_offsets(
    total: _Size, others: list[_Size], static_sizes: Mapping[Axis, int]
) -> Iterator[Expr]:
    """Yields each `a + k` over `others`, with `k > 0`, that equals `total` in every call.

    A `k` that is one of `static_sizes`, along the same dimension, is a sum with that axis.
    """
    for size in others:
        rows = _list_rows(total.column, size.column)
        offsets = {value - operand for value, operand in rows}
        if len(offsets) == 1 and (offset := min(offsets)) > 0 and not total.shares_tensor(size):
            dim = total.axes[0].dim
            is_axis = any(axis.dim == dim and n == offset for axis, n in static_sizes.items())
            if len(rows) >= (2 if is_axis else 3):
                yield symbol(size.name) + offset


def _find_clamps(clamped: _Size, others: list[_Size]) -> Iterator[Expr]:
    """Yields each `min(a + k, c)` or `max(a + k, c)` over `others` that equals `clamped`."""
    candidates = []
    for size, sign in itertools.product(others, (1, -1)):
        rows = {(sign * y, sign * x) for y, x in _list_rows(clamped.column, size.column)}
        if len(rows) < EVIDENCE_COUNT or clamped.shares_tensor(size):
            continue
        limit, offset = max(y for y, _ in rows), max(y - x for y, x in rows)
        unclamped_count = sum(y == x + offset for y, x in rows)
        is_supported = unclamped_count >= (2 if offset else 1) and len(rows) - unclamped_count >= 2
        if is_supported and all(y == min(x + offset, limit) for y, x in rows):
            operands = symbol(size.name) + sign * offset, sign * limit
            candidates.append((abs(offset), (dw.min if sign > 0 else dw.max)(*operands)))
    yield from (expression for _, expression in sorted(candidates, key=lambda pair: pair[0]))


def infer_declaration(columns: Mapping[Axis, Column], overrides: Overrides) -> Declaration:
    """Returns the declaration that `columns` support, with `overrides` applied.

    The first value of each column is from a call of the structure itself.
    """
    sizes = _group_axes(columns, overrides)
    _name_sizes(sizes, list(columns), overrides)
    names = {axis: size.name for size in sizes for axis in size.axes}
    declaration = Declaration(
        {axis: column[0] or 0 for axis, column in columns.items() if axis not in names},
        {axis: names[axis] for axis in columns if axis in names},
    )
    related = [size for size in sizes if overrides.unconstrained.isdisjoint(size.axes)]
    for size in sizes:
        lower = min(1, *(value for value in size.column if value is not None))
        lower = next((overrides.minimums[a] for a in size.axes if a in overrides.minimums), lower)
        upper = next((overrides.maximums[a] for a in size.axes if a in overrides.maximums), None)
        declaration.ranges[size.name] = Range(lower, upper)
        others = [other for other in related if other is not size and size in related]
        values = itertools.chain(
            _find_sums(size, others),
            _find_offsets(size, others, declaration.static_sizes),
            _find_clamps(size, others),
        )
        declaration.constraints += [(size.name, value) for value in itertools.islice(values, 1)]
    return declaration
