"""Tells the logger `dimwise.prove` which rules fire, and which step answers each question."""

import sys
from typing import Any, Final, final

from dimwise.expr.node import Expr
from dimwise.expr.printer import brief

_DEBUG: Final = 10


@final
class _State:
    def __init__(self) -> None:
        self.modules: Final[dict[str, Any]] = sys.modules
        self.logger: Any = None
        self.is_on = False


_state: Final = _State()


def begin() -> None:
    """Looks, once for each question, whether anyone listens."""
    # Importing `logging` would slow our own import by half, and whoever listens has done so.
    if _state.logger is None and "logging" in _state.modules:
        import logging

        _state.logger = logging.getLogger("dimwise.prove")
    _state.is_on = _state.logger is not None and _state.logger.isEnabledFor(_DEBUG)


def rule(name: str, before: Expr, after: Expr) -> Expr:
    """Gives back `after`, which the named rule has made of `before`."""
    if _state.is_on and after is not before:
        _state.logger.debug("%s: %s -> %s", name, brief(before), brief(after))
    return after


def answer(question: Expr, result: object, step: str) -> None:
    if _state.is_on:
        _state.logger.debug("%s is %s, by %s", brief(question), result, step)
