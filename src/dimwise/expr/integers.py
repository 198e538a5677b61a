"""Arithmetic on Python's integers that stays in machine words when compiled, where it can.

Sizes are tested with `bit_length`, as comparing with a long integer is ten times as slow.
"""

import math
from typing import Final

from mypy_extensions import i64

from dimwise.expr.limits import MAX_BITS

_WORD_BITS: Final = 61
_long_gcd: Final = math.gcd


def is_too_large(value: int) -> bool:
    return value.bit_length() > MAX_BITS


def mul(a: int, b: int) -> int:
    """`a * b`, for which mypyc boxes any operand that is negative or past 30 bits."""
    if a == 1:
        return b
    if a == 0 or b == 0:
        return 0
    if a.bit_length() + b.bit_length() > _WORD_BITS:
        return a * b
    left: i64 = a
    right: i64 = b
    return left * right


def gcd(a: int, b: int) -> int:
    if a == 1 or b == 1:
        return 1
    if b.bit_length() > _WORD_BITS:
        return _long_gcd(a, b)
    while b != 0:
        a, b = b, a % b
    return a if a >= 0 else -a
