"""Subscribes to the interpreter's events for the duration of a trace."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

_TOOL_IDS = (3, 5, 2, 1, 0)
"""The identifiers of `sys.monitoring`, by preference. The plug-in uses 4."""


@contextmanager
def monitor_events(
    callbacks: dict[int, Callable[..., Any]], *, is_global: bool = True
) -> Iterator[int]:
    """Calls `callbacks` for their events of `sys.monitoring` in this thread, within the block.

    Yields the tool identifier. Unless `is_global`, the caller enables events for each code object.
    """
    tool_id = min(_TOOL_IDS, key=lambda candidate: sys.monitoring.get_tool(candidate) is not None)
    thread_id = threading.get_ident()

    def dispatch_event(callback: Callable[..., Any], code: CodeType, *args: Any) -> Any:
        """Passes `code` and `args` to `callback` if the event is of the monitored thread."""
        return callback(code, *args) if threading.get_ident() == thread_id else None

    sys.monitoring.use_tool_id(tool_id, __name__)
    try:
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool_id, event, partial(dispatch_event, callback))
        sys.monitoring.set_events(tool_id, sum(callbacks) if is_global else 0)
        yield tool_id
    finally:
        sys.monitoring.free_tool_id(tool_id)
