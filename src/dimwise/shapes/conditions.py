"""The conditions under which a trace is valid, each with the line that gave rise to it."""

import sys
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.expr.node import Expr
from dimwise.expr.printer import brief, show


def caller() -> tuple[str, int]:
    """The file and line of the innermost frame outside dimwise."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("dimwise."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@final
@mypyc_attr(acyclic=True)
class Condition:
    """A guard or a runtime assert: the predicate `expr`, from `line` of `filename`.

    An assert can be tested once the unbacked `symbol` is known, or at once if that is None.
    """

    def __init__(
        self, expr: Expr, filename: str, line: int, message: str = "", symbol: Expr | None = None
    ) -> None:
        self.expr: Final = expr
        self.filename: Final = filename
        self.line: Final = line
        self.message: Final = message
        self.symbol: Final = symbol

    @property
    def source(self) -> str:
        return f"{self.filename}:{self.line}"

    def fields(self) -> tuple[Expr, str, int, str, Expr | None]:
        return self.expr, self.filename, self.line, self.message, self.symbol

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Condition) and other.expr is self.expr and other.source == self.source
        )

    def __hash__(self) -> int:
        return hash(self.expr)

    def __str__(self) -> str:
        return show(self.expr)

    def __repr__(self) -> str:
        note = f": {self.message}" if self.message else ""
        return f"{brief(self.expr)} ({self.source}{note})"

    def __reduce__(self) -> Any:
        return Condition, self.fields()
