"""Formats `dynamic_shapes` as Python source."""

import keyword
from itertools import groupby
from typing import Any

from torch.export import Dim
from torch.export.dynamic_shapes import _DimHint

from dimwise.program.limits import is_unbounded
from dimwise.torch.domain.declared_dims import split_dim

_MAX_LINE_LENGTH = 88


def format_dim_constructor(dim: Any, quote: str = '"') -> str:
    """Returns the call that creates the root `dim`, with its name enclosed in `quote`."""
    lower = f", min={dim.min}" if dim.min else ""
    upper = "" if is_unbounded(dim.max) else f", max={dim.max}"
    return f"Dim({quote}{dim.__name__}{quote}{lower}{upper})"


def format_dynamic_shapes(shapes: Any) -> str:
    """Returns statements that define the Dims in `shapes`, and assign it to `dynamic_shapes`."""
    constructors: dict[str, str] = {}

    def format_spec(spec: Any) -> str:
        """Returns an expression for `spec`, and adds its root Dims to `constructors`."""
        if isinstance(spec, _DimHint):
            bounds = [f"{key}={n}" for key, n in (("min", spec.min), ("max", spec.max)) if n]
            return f"Dim.{spec.type.name}" + (f"({', '.join(bounds)})" if bounds else "")
        if isinstance(spec, Dim):
            root, (factor, offset) = split_dim(spec)
            name: str = root.__name__
            name += "_" if keyword.iskeyword(name) or name == "Dim" else ""
            constructors[name] = format_dim_constructor(root)
            shift = f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""
            return (name if factor == 1 else f"{factor} * {name}") + shift
        if isinstance(spec, dict):
            literal = "{" + ", ".join(format_entries(spec)) + "}"
            return literal if type(spec) is dict else f"{type(spec).__name__}({literal})"
        if hasattr(spec, "_fields"):
            return f"{type(spec).__name__}({', '.join(map(format_spec, spec))})"
        if isinstance(spec, (list, tuple)):
            return _format_sequence([*map(format_spec, spec)], is_tuple=isinstance(spec, tuple))
        return repr(spec)

    def format_entries(spec: dict[Any, Any]) -> list[str]:
        """Returns `key: value` for each item of `spec`."""
        keys = [
            f'"{key}"' if type(key) is str and key.isidentifier() else repr(key) for key in spec
        ]
        return [f"{key}: {format_spec(value)}" for key, value in zip(keys, spec.values())]

    assignment = f"dynamic_shapes = {format_spec(shapes)}"
    if len(assignment) > _MAX_LINE_LENGTH and isinstance(shapes, dict):
        rows = (f"    {entry}," for entry in format_entries(shapes))
        assignment = "\n".join(["dynamic_shapes = {", *rows, "}"])
    definitions = [f"{name} = {call}" for name, call in constructors.items()]
    return "\n".join(["from torch.export import Dim", *definitions, assignment])


def _format_sequence(items: list[str], *, is_tuple: bool) -> str:
    """Returns a list of `items`, or a tuple if `is_tuple`. Long runs are written as `[x] * 5`."""

    def format_literal(elements: list[str]) -> str:
        """Returns the list or tuple literal of `elements`."""
        text = ", ".join(elements)
        return f"({text}{',' * (len(elements) == 1)})" if is_tuple else f"[{text}]"

    runs = [(item, len(list(run))) for item, run in groupby(items)]
    if len(items) <= 2 * len(runs):
        return format_literal(items)
    return " + ".join(
        format_literal([item]) + (f" * {count}" if count > 1 else "") for item, count in runs
    )
