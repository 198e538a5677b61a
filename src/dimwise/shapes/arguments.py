"""Reads the name, the hint and the range that a caller gives a symbol."""

import math
import operator
from typing import Any

from dimwise.errors import InputError, SortError
from dimwise.expr.node import Expr, Value
from dimwise.expr.operators import as_expr
from dimwise.shapes.kinds import SymbolKind, make_symbol


def fresh_symbol(
    kind: SymbolKind, name: Any, taken: dict[str, Expr], counters: dict[int, int]
) -> Expr:
    """A symbol whose name is not taken. Without a name, it gets the next number of its kind."""
    if name is None:
        number = counters.get(kind, 0)
        while f"{kind.prefix}{number}" in taken:
            number += 1
        counters[kind] = number
        return make_symbol(kind, number)
    if not isinstance(name, str):
        raise SortError(f"a symbol's name is text, not {name!r}; a hint is given as hint=...")
    if name in taken:
        raise InputError(f"this ShapeEnv already has a symbol named {name}")
    return make_symbol(kind, name)


def checked_hint(hint: Any, *, real: bool) -> Any:
    if hint is None:
        alternative = "env.unbacked_float" if real else "env.unbacked"
        raise InputError(f"a backed symbol needs a hint; {alternative}() makes one without")
    if real:
        return float(as_expr(hint).constant())
    try:
        return operator.index(hint)
    except TypeError:
        raise SortError(f"the hint of a size is an integer, not {hint!r}") from None


def checked_ends(symbol: Expr, min: Any, max: Any, hint: Any) -> tuple[Any, Any]:
    """The ends as Python numbers, with None for no end."""
    if isinstance(min, Value) or isinstance(max, Value):
        raise SortError(f"the ends of {symbol.name} must be numbers; env.check() relates symbols")
    low = None if min is None or min == -math.inf else as_expr(min).constant()
    high = None if max is None or max == math.inf else as_expr(max).constant()
    if hint is not None and not ((low is None or low <= hint) and (high is None or hint <= high)):
        raise InputError(f"the hint {hint} of {symbol.name} is outside min={low}, max={high}")
    return low, high
