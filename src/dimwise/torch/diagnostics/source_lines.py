"""The model's source line for a guard, and how that line used the size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Any

from torch._guards import SLoc, TracingContext
from torch.fx.experimental import sym_node

from dimwise.torch.source_locations import (
    DIMWISE_DIRECTORY,
    SYMPY_DIRECTORY,
    find_model_frame,
    find_model_summary,
    format_source_line,
)

_USAGE_BY_METHOD = {"__bool__": "bool"} | dict.fromkeys(
    ["__int__", "__index__", "__float__"], "number"
)
_ARITHMETIC_FILES = (sym_node.__file__, SYMPY_DIRECTORY, DIMWISE_DIRECTORY)


@dataclass(frozen=True)
class SourceLine:
    """A line of the model's source code."""

    file: str
    number: int
    usage: str | None = field(default=None, compare=False)
    """The line converted a size to a "bool" or a "number", or passed it to an "operator".

    None if unknown.
    """

    def __str__(self) -> str:
        """Returns `file.py:12: text`."""
        return format_source_line(self.file, self.number)


@dataclass(frozen=True)
class GuardLocation(SLoc):
    """torch's location of a guard, extended by the model's line."""

    line: SourceLine | None = None

    def __reduce__(self) -> Any:
        """Returns the pickle recipe of a plain `SLoc`, which loads without dimwise."""
        return SLoc, (self.framework_loc, self.maybe_user_loc)


def get_source_line(location: Any) -> SourceLine | None:
    """Returns the model's line for the `SLoc` `location`, or None if none was recorded."""
    return location.line if isinstance(location, GuardLocation) else None


def find_stack_line(stack: Sequence[FrameSummary]) -> SourceLine | None:
    """Returns the model's innermost line in `stack`, else its last line, or None if it is empty."""
    if not stack:
        return None
    entry = find_model_summary(stack) or stack[-1]
    return SourceLine(entry.filename, entry.lineno or 0)


def find_current_line() -> SourceLine | None:
    """Returns the line of the model that is being traced, or None."""
    if line := find_stack_line(TracingContext.extract_stack()):  # Dynamo has its own stack
        return line
    if not (found := find_model_frame()):
        return None
    model_frame, callee = found.frame, found.callees[0]
    is_arithmetic = callee.co_filename.startswith(_ARITHMETIC_FILES)
    usage = _USAGE_BY_METHOD.get(callee.co_name, None if is_arithmetic else "operator")
    return SourceLine(model_frame.f_code.co_filename, model_frame.f_lineno, usage)
