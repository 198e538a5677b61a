"""Python's binary operators, as values, the scanner and the parser name them."""

import operator as python
from collections.abc import Callable
from typing import Any, Final, final

from dimwise.expr import precedence

ADD: Final = 0
SUBTRACT: Final = 1
MULTIPLY: Final = 2
FLOOR_DIVIDE: Final = 3
MODULO: Final = 4
DIVIDE: Final = 5
POWER: Final = 6
SHIFT_LEFT: Final = 7
SHIFT_RIGHT: Final = 8
BIT_AND: Final = 9
BIT_OR: Final = 10
BIT_XOR: Final = 11
LESS: Final = 12
LESS_EQUAL: Final = 13
GREATER: Final = 14
GREATER_EQUAL: Final = 15
EQUAL: Final = 16
NOT_EQUAL: Final = 17

MAX_CODE: Final = 32
"""Every code is less than this, which leaves the numbers from here on free for other uses."""


@final
class Infix:
    """`on_floats` names the function that it applies once an operand is a float, if any."""

    def __init__(
        self, sign: str, compute: Callable[[Any, Any], Any], precedence: int, on_floats: str = ""
    ) -> None:
        self.sign: Final = sign
        self.compute: Final = compute
        self.precedence: Final = precedence
        self.on_floats: Final = on_floats


INFIX: Final = {
    ADD: Infix("+", python.add, precedence.ADDITIVE, "fadd"),
    SUBTRACT: Infix("-", python.sub, precedence.ADDITIVE, "fsub"),
    MULTIPLY: Infix("*", python.mul, precedence.MULTIPLICATIVE, "fmul"),
    FLOOR_DIVIDE: Infix("//", python.floordiv, precedence.MULTIPLICATIVE, "ffloordiv"),
    MODULO: Infix("%", python.mod, precedence.MULTIPLICATIVE, "fmod"),
    DIVIDE: Infix("/", python.truediv, precedence.MULTIPLICATIVE, "fdiv"),
    POWER: Infix("**", python.pow, precedence.EXPONENT, "fpow"),
    SHIFT_LEFT: Infix("<<", python.lshift, precedence.SHIFT),
    SHIFT_RIGHT: Infix(">>", python.rshift, precedence.SHIFT),
    BIT_AND: Infix("&", python.and_, precedence.BITWISE_AND),
    BIT_OR: Infix("|", python.or_, precedence.BITWISE_OR),
    BIT_XOR: Infix("^", python.xor, precedence.BITWISE_XOR),
    LESS: Infix("<", python.lt, precedence.COMPARISON),
    LESS_EQUAL: Infix("<=", python.le, precedence.COMPARISON),
    GREATER: Infix(">", python.gt, precedence.COMPARISON),
    GREATER_EQUAL: Infix(">=", python.ge, precedence.COMPARISON),
    EQUAL: Infix("==", python.eq, precedence.COMPARISON),
    NOT_EQUAL: Infix("!=", python.ne, precedence.COMPARISON),
}


def compares(operator: int) -> bool:
    if operator == EQUAL or operator == NOT_EQUAL or operator == LESS:
        return True
    return operator == LESS_EQUAL or operator == GREATER or operator == GREATER_EQUAL


def divides(operator: int) -> bool:
    return operator == FLOOR_DIVIDE or operator == MODULO or operator == DIVIDE


def works_on_bits(operator: int) -> bool:
    if operator == SHIFT_LEFT or operator == SHIFT_RIGHT:
        return True
    return operator == BIT_AND or operator == BIT_OR or operator == BIT_XOR
