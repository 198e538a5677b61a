"""Draws which path serves which sizes."""

import itertools
import textwrap
from collections import Counter
from typing import Any

from torch.export import ExportedProgram

from dimwise import InputError, to_function
from dimwise.torch.exporter.paths import parse_paths, read_record

_MAX_CELLS = 1100
_OPEN_END = 64


def plot_paths(
    program: ExportedProgram, x: str | None = None, y: str | None = None, **fixed: int
) -> Any:
    """A matplotlib figure of the paths over one or two `Dim`s, by default those most asked about.

    Each other `Dim` has the value given for it, or else its least that is not 0 or 1.
    """
    try:
        from matplotlib import colormaps, colors, figure, patches, ticker
    except ImportError as error:
        raise InputError("drawing needs matplotlib: pip install 'dimwise[plot]'") from error
    record = read_record(program)
    if record is None or not record.ranges:
        raise InputError("only a program with dynamic sizes from dimwise.torch.export has paths")
    ranges, served = record.ranges, parse_paths(record.paths)
    if unknown := [name for name in (x, y, *fixed) if name is not None and name not in ranges]:
        raise InputError(f"there is no Dim {unknown[0]}, only {', '.join(ranges)}")
    conditions = [path.condition for path in served + parse_paths(record.refused)]
    asked = Counter(symbol.name for condition in conditions for symbol in condition.free_symbols)
    free = [name for name, _ in asked.most_common() if name not in (x, y, *fixed)]
    x = x or (free.pop(0) if free else next(name for name in ranges if name != y))
    y = y or (free[0] if free else None)

    def values(name: str | None) -> range:
        lower, upper = (0, 0) if name is None else ranges[name]
        if upper is None:
            numbers = [abs(p.const) for c in conditions for p in (c, *c.args)]
            upper = lower + max(_OPEN_END, 2 * max(numbers))
        return range(lower, upper + 1, (upper - lower) // _MAX_CELLS + 1)

    others = {n: min(max(low, 2), high or max(low, 2)) for n, (low, high) in ranges.items()} | fixed
    tests = [to_function(path.condition, list(ranges), undefined=False) for path in served]
    xs, ys = values(x), values(y)
    cells = [[len(served)] * len(xs) for _ in ys]
    for (row, b), (column, a) in itertools.product(enumerate(ys), enumerate(xs)):
        point = list((others | {x: a} | ({y: b} if y else {})).values())
        cells[row][column] = next((n for n, test in enumerate(tests) if test(*point)), len(served))

    palette = [
        colormaps["tab10" if len(served) <= 10 else "tab20"](n % 20) for n in range(len(served))
    ]
    palette.append((0.9, 0.9, 0.9, 1.0))
    drawing = figure.Figure(figsize=(9, 5 if y else 2.5), layout="constrained")
    axes = drawing.add_subplot(xlabel=x, ylabel=y or "")
    axes.imshow(
        cells,
        cmap=colors.ListedColormap(palette),
        vmin=-0.5,
        vmax=len(served) + 0.5,
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        extent=(xs[0] - 0.5, xs[-1] + 0.5, ys[0] - 0.5, ys[-1] + 0.5),
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True) if y else ticker.NullLocator())
    axes.set_title(", ".join(f"{n} = {value}" for n, value in others.items() if n not in (x, y)))
    labels = [textwrap.fill(str(path.condition), 36) for path in served] + ["refused"]
    shown = sorted({number for row in cells for number in row})
    entries = [patches.Patch(color=palette[n], label=labels[n]) for n in shown]
    drawing.legend(handles=entries, loc="outside right upper")
    return drawing
