"""Observes which arms of its branches on data the eager model takes."""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

from dimwise.torch.exporter.tracing.call_sites import Location, get_instruction_span
from dimwise.torch.exporter.tracing.monitoring import monitor_events

_EVENTS = sys.monitoring.events


class ArmCoverage:
    """The directions in which the jumps at some locations have gone."""

    def __init__(self, branches: Mapping[Location | None, str]) -> None:
        """Prepares to monitor `branches`, which has the line of each location."""
        self._branches = {location: line for location, line in branches.items() if location}
        self._files = {file for file, _ in self._branches}
        self._outcomes: dict[Location, set[bool]] = defaultdict(set)

    def _record_jump(self, is_taken: bool, code: CodeType, offset: int, _target: int) -> None:
        """Records whether the jump at `offset` of `code` `is_taken`."""
        if code.co_filename in self._files:
            location = code.co_filename, get_instruction_span(code, offset)
            if location in self._branches:
                is_on_true = "TRUE" in dis.opname[code.co_code[offset]]
                self._outcomes[location].add(is_taken == is_on_true)

    @contextmanager
    def observe_calls(self) -> Iterator[None]:
        """Monitors the model's jumps within the block."""
        callbacks: Any = {
            _EVENTS.BRANCH_LEFT: partial(self._record_jump, False),
            _EVENTS.BRANCH_RIGHT: partial(self._record_jump, True),
        }
        with monitor_events(callbacks) if self._branches else nullcontext():
            yield

    def list_unreached_arms(self) -> list[str]:
        """Returns a message for each branch that no call has taken in both directions."""
        descriptions = []
        for location, line in self._branches.items():
            if len(outcomes := self._outcomes[location]) == 1:
                descriptions.append(f"{line} (always {next(iter(outcomes))})")
            elif not outcomes:
                descriptions.append(f"{line} (not observed)")
        return descriptions
