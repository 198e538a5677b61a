"""The sizes past which a kernel is refused with a `LimitError`."""

from typing import Final

MAX_SOURCE: Final = 1_000_000
"""Characters of source."""

MAX_VALUE_DEPTH: Final = 150
"""Levels of operators in one value. Python itself reads no more than 200 nested brackets."""

MAX_NESTING: Final = 64
"""Levels of loops, branches and indices read from data."""

MAX_DIMS: Final = 32
"""Dimensions of an array."""

MAX_COPIES: Final = 10_000
"""Statements that one `unroll` makes."""

MAX_VALUE_COST: Final = 100_000
"""Operations in one value, where a division or a function counts as 10."""

MAX_PAIRS: Final = 2_500
"""Pairs of accesses that one dependence test puts to the prover before it gives up."""

MAX_SUBSTITUTED: Final = 100
"""Nodes in the text of an integer that is written out where it is used. Larger ones keep a name."""

MAX_NEW_LITERAL: Final = 1 << 32
"""Rewriting stops at constants past this, which would overflow where the source does not."""

INT64: Final = 1 << 63
"""No integer that compiled code stores is greater than this in magnitude."""
