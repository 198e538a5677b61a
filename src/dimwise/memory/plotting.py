"""Draws a plan: time runs to the right, offsets go up, and each buffer is a rectangle."""

import importlib.util
import os
from pathlib import Path

from dimwise.errors import InputError
from dimwise.memory.buffers import Plan

_FORMATS = (".png", ".svg")
_WIDTH, _HEIGHT = 12, 6  # inches
_LABEL_POINTS = 7
# Past this many rectangles outlines hide them, and an SVG of separate shapes is slow to open.
_CROWDED = 5000


def check_target(path: str | os.PathLike[str]) -> None:
    """Raises what `plot` would, so that a command can say so before a long search."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw to {os.fspath(path)}: the name must end in .png or .svg")
    if not Path(path).parent.is_dir():
        raise InputError(f"cannot draw to {os.fspath(path)}: there is no such folder")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("drawing a plan needs matplotlib: pip install matplotlib")


def plot(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Saves a picture of `plan` to a `.png` or `.svg` file."""
    check_target(path)
    import matplotlib
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    shown = [buffer for buffer in plan.buffers if buffer.size and buffer.lower < buffer.upper]
    start = min((buffer.lower for buffer in shown), default=0)
    stop = max((buffer.upper for buffer in shown), default=1)
    top = 1.04 * max(plan.size, 1)
    figure = Figure(figsize=(_WIDTH, _HEIGHT), layout="constrained")
    axes = figure.subplots()

    corners = []
    for buffer in shown:
        left, right = float(buffer.lower), float(buffer.upper)
        low = float(plan.offsets[buffer.id])
        high = low + buffer.size
        corners.append([(left, low), (right, low), (right, high), (left, high)])
        label = str(buffer.id)
        wide = (right - left) / (stop - start) * _WIDTH * 72 > 0.75 * _LABEL_POINTS * len(label)
        tall = buffer.size / top * _HEIGHT * 72 > 1.4 * _LABEL_POINTS
        if wide and tall and label.isprintable():
            middle = (left + right) / 2, (low + high) / 2
            axes.text(
                *middle, label, size=_LABEL_POINTS, ha="center", va="center", parse_math=False
            )
    crowded = len(shown) > _CROWDED
    palette = matplotlib.colormaps["Set3"](range(12))
    outline = 0 if crowded else 0.3
    axes.add_collection(
        PolyCollection(
            corners, facecolors=palette, edgecolors="0.3", linewidths=outline, rasterized=crowded
        )
    )
    axes.axhline(float(plan.lower_bound), color="crimson", linestyle="--", linewidth=0.8)
    axes.set(xlim=(float(start), float(stop)), ylim=(0, top), xlabel="time", ylabel="offset")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(
        f"{len(plan.buffers):,} buffers in {plan.size:,} bytes; "
        f"the dashed line is the lower bound, {plan.lower_bound:,}"
    )
    # Ids stay searchable text in an SVG, and the same plan gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dimwise"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})
