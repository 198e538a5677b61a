"""The one threshold from which a bound on a size counts as no bound."""

from typing import SupportsFloat

MAX_SIZE = 2**48
"""torch's own limit for a size-like value. No tensor dimension reaches it."""


def is_unbounded(bound: SupportsFloat) -> bool:
    """Returns whether `bound`, from one of torch's value ranges, represents infinity."""
    return abs(float(bound)) >= MAX_SIZE
