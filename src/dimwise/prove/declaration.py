"""A symbol's declared range and hint."""

import math
from typing import Any, final

from mypy_extensions import mypyc_attr

from dimwise.errors import InputError
from dimwise.expr.infix import LESS_EQUAL
from dimwise.expr.node import FLOAT, INT, Expr
from dimwise.expr.operators import as_expr, binary
from dimwise.prove.facts import Facts
from dimwise.prove.interval import EVERYTHING, Interval, above, below, between


@final
@mypyc_attr(acyclic=True)
class Declaration:
    def __init__(self, symbol: Expr, low: Any, high: Any, hint: Any) -> None:
        self.symbol = symbol
        self.low = _end(symbol, low, -1)
        self.high = _end(symbol, high, 1)
        self.hint = _end(symbol, hint, 0)

    def facts(self) -> list[Expr]:
        ends = [(self.low, self.symbol), (self.symbol, self.high)]
        return [
            binary(LESS_EQUAL, as_expr(a), as_expr(b))
            for a, b in ends
            if a is not None and b is not None
        ]

    def interval(self) -> Interval | None:
        """The range of an integer symbol; None if it is empty."""
        low, high = self.low, self.high
        if high is None:
            return EVERYTHING if low is None else above(low)
        return below(high) if low is None else between(low, high) if low <= high else None

    def restrict(self, store: Facts) -> bool:
        """Narrows the symbol's range; False on a contradiction."""
        low, high = self.low, self.high
        if low is None and high is None:
            return True
        if self.symbol.sort == FLOAT:
            low, high = -math.inf if low is None else low, math.inf if high is None else high
            return store.restrict_float(self.symbol, low, high)
        values = self.interval()
        return values is not None and store.restrict(self.symbol, values)


def _end(symbol: Expr, value: Any, side: int) -> Any:
    """An end of a range (`side` -1 or 1) or a hint (0), as a number of the symbol's sort."""
    if value is None or (isinstance(value, int) and symbol.sort == INT):
        return value
    if isinstance(value, float) and side != 0 and value == side * math.inf:
        return None
    number = as_expr(value).constant()
    if symbol.sort == FLOAT and (side == 0 or not math.isnan(number)):
        return float(number)
    if isinstance(number, float) and not number.is_integer():
        raise InputError(f"{value!r} is not a possible value of {symbol.name}")
    return int(number)
