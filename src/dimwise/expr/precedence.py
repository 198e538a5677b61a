"""How tightly the outermost operator of a piece of text binds, in Python. Greater is tighter."""

from typing import Final

CONDITIONAL: Final = 1
DISJUNCTION: Final = 2
CONJUNCTION: Final = 3
NEGATION: Final = 4
COMPARISON: Final = 5
BITWISE_OR: Final = 6
BITWISE_XOR: Final = 7
BITWISE_AND: Final = 8
SHIFT: Final = 9
ADDITIVE: Final = 10
MULTIPLICATIVE: Final = 11
UNARY: Final = 12
EXPONENT: Final = 13
PRIMARY: Final = 14
