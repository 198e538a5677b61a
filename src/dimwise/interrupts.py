"""This module stays interpreted: only the interpreter notices Ctrl-C and lets other threads run."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any


def allow_interrupt() -> None:
    """Does nothing but enter the interpreter. Long compiled loops call it."""


class _WatchedExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, manager: Any, owner: object = None) -> Callable[..., Any]:
        if manager is None:
            return self.method
        bound = MethodType(self.method, manager)
        manager.watch(bound)
        return bound


def watch_exits(manager: Any) -> None:
    """Shows each bound `__exit__` of a context manager class to the instance's `watch` method.

    Ctrl-C can strike before the first line of an interpreted `__exit__`. The `with` statement
    lets go of the bound method all the same, which a weak reference can tell.
    """
    if isinstance(manager.__exit__, FunctionType):
        manager.__exit__ = _WatchedExit(manager.__exit__)
