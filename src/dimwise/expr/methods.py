"""What the operators and methods of a node do.

They are built on nodes, so this is the one module that `node.py` imports from further up.
"""

from typing import Any

from dimwise.expr import storage
from dimwise.expr.evaluate import Point
from dimwise.expr.node import Expr
from dimwise.expr.operators import (
    absolute,
    as_expr,
    combine,
    integer,
    invert,
    negative,
    number,
    rounded,
    to_integer,
)
from dimwise.expr.printer import brief, show
from dimwise.expr.substitution import replacements_from, substitute
from dimwise.expr.traversal import symbols_of

__all__ = [
    "absolute",
    "as_expr",
    "brief",
    "combine",
    "evaluated",
    "free_symbols",
    "integer",
    "invert",
    "negative",
    "number",
    "reduced",
    "rounded",
    "show",
    "substituted",
    "to_integer",
]


def free_symbols(e: Expr) -> tuple[Expr, ...]:
    return tuple(sorted(symbols_of(e), key=lambda symbol: symbol.name))


def substituted(e: Expr, values: Any, named: dict[str, object]) -> Expr:
    return substitute(e, replacements_from(e, values, named))


def evaluated(e: Expr, values: Any, named: dict[str, object]) -> Any:
    constants = replacements_from(e, values, named)
    return Point({symbol: value.constant() for symbol, value in constants.items()}).value(e)


def reduced(e: Expr) -> Any:
    return storage.load, storage.dump(e)
