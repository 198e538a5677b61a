"""Keeps a failure in the diagnostics from affecting the program that they describe."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger("dimwise.torch")


@contextmanager
def suppress_diagnostic_errors() -> Iterator[None]:
    """Logs and suppresses any exception of the block, so that torch's result or error is kept."""
    try:
        yield
    except Exception:
        _logger.debug("failed to build a diagnostic message", exc_info=True)
