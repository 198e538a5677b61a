"""Symbols. Two with the same name, sort and kind are the same symbol; ranges live in contexts."""

from keyword import iskeyword
from typing import Final

from dimwise.errors import InputError
from dimwise.expr.node import FLOAT, INT, NO_ARGS, SYMBOL, UNIT_COEFS, Expr, intern

# The range that size-oblivious evaluation gives a size-like symbol.
OBLIVIOUS_MIN: Final = 2
OBLIVIOUS_MAX: Final = 1 << 48


def symbol(name: str, *, real: bool = False, kind: int = 0) -> Expr:
    """An integer symbol, or a float one if `real`. A plain symbol has kind 0."""
    if not name.isidentifier() or iskeyword(name) or name == "oo" or name == "int_oo":
        raise InputError(f"{name[:80]!r} cannot name a symbol: use a Python identifier")
    return intern(SYMBOL, FLOAT if real else INT, NO_ARGS, UNIT_COEFS, 0, name, kind)
