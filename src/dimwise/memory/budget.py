"""Counts the planner's work.

This module stays interpreted on purpose: compiled loops call into it, and that call is where
Python notices Ctrl-C and lets other threads run.
"""

from collections.abc import Callable

_STEPS_PER_REPORT = 2_000_000


class Budget:
    """Steps spent so far. One step is about one buffer or section looked at."""

    def __init__(self, report: Callable[[int], None] | None = None) -> None:
        self.spent = 0
        self._report = report
        self._next_report = _STEPS_PER_REPORT

    def spend(self, steps: int) -> int:
        """Adds `steps`, and returns the total."""
        self.spent += steps
        if self._report is not None and self.spent >= self._next_report:
            self._next_report = self.spent + _STEPS_PER_REPORT
            self._report(self.spent)
        return self.spent
