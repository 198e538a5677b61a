"""The sizes past which input is refused with a `LimitError`."""

from typing import Final

MAX_TEXT: Final = 10_000_000
"""Characters in one expression, read or printed."""

MAX_DEPTH: Final = 10_000
"""Levels of nesting, in text and in an expression."""

MAX_EXPONENT: Final = 4096
"""A constant exponent, and the number of symbolic factors in one product."""

MAX_BITS: Final = 14_000
"""Bits in an integer. Python refuses to print much longer ones."""
