"""Python's integers in values: which fit 64 bits at every step, and exact C for the others."""

from collections.abc import Callable
from typing import Final

from dimwise.expr.logic import equals, negation
from dimwise.expr.node import CONST, ONE, Expr, constant
from dimwise.expr.polynomial import add, scale, shift
from dimwise.expr.precedence import UNARY
from dimwise.loops.analysis.scopes import holds_within
from dimwise.loops.backend.c_indices import IndexPrinter, Text
from dimwise.loops.backend.magnitudes import ANY_INT64, ANY_INT128, greatest, quotient
from dimwise.loops.ir.dtypes import BITWISE, BOOL, BOOLEANS, F64, FLOATS, I32, I64, INT, DType
from dimwise.loops.ir.nodes import Apply, Checked, Index, Value
from dimwise.loops.limits import INT64

_EXACT_HELPERS: Final = {
    **{"+": "dw_add", "-": "dw_sub", "*": "dw_mul", "//": "dw_div", "%": "dw_rem"},
    **{"<<": "dw_left", ">>": "dw_right", "**": "dw_raise", "abs": "dw_absolute"},
    **{"min": "dw_least", "max": "dw_most"},
}
_NEVER_OVERFLOW: Final = frozenset([*BITWISE, "~", ">>", "%", "min", "max", "select", "checked"])


def constant_of(value: Value) -> int | None:
    return value.expr.const if isinstance(value, Index) and value.expr.op == CONST else None


def _operands(value: Apply) -> tuple[Value, ...]:
    return value.args[value.op == "select" :]


class Integers:
    """For the values of one statement. `printed` gives the C of a value as one of a type."""

    def __init__(self, out: IndexPrinter, printed: Callable[[Value, DType], Text]) -> None:
        self.out = out
        self.printed = printed
        self._bounds: dict[Value, Expr] = {}
        self._plain: dict[Value, bool] = {}

    def bound(self, value: Value) -> Expr:
        """On the magnitude of an integer or a bool of any type."""
        if isinstance(value, Index):
            return self.out.magnitudes.of(value.expr)
        if value.dtype is not INT or not isinstance(value, Apply):
            small = ONE if value.dtype in BOOLEANS else constant(1 << 31)
            return small if value.dtype in (*BOOLEANS, I32) else ANY_INT64
        if value not in self._bounds:
            self._bounds[value] = self.out.magnitudes.capped(self._bound(value))
        return self._bounds[value]

    def _bound(self, value: Apply) -> Expr:
        op, last = value.op, value.args[-1]
        if last.dtype in FLOATS:
            return ANY_INT128
        bounds, amount = [self.bound(arg) for arg in _operands(value)], constant_of(last)
        if op in ("+", "-"):
            return add(*bounds)
        if op == "*":
            return self.out.magnitudes.product(bounds)
        if op in ("**", "<<"):
            if amount is None or amount > 127:
                return ANY_INT128
            factors = bounds[:1] * amount if op == "**" else [bounds[0], constant(1 << amount)]
            return self.out.magnitudes.product(factors)
        if op in ("//", ">>"):
            divisor = 1 if amount is None else amount if op == "//" else 1 << min(amount, 127)
            return quotient(bounds[0], constant(divisor))
        if op == "%" or (op == "&" and amount is not None and amount >= 0):
            return bounds[1]
        if op in BITWISE:
            return scale(greatest(bounds), 2)
        return shift(bounds[0], 1) if op == "~" else greatest(bounds)

    def is_plain(self, value: Value) -> bool:
        """Whether 64-bit arithmetic with no checks gives its value. So it does for other types."""
        if value not in self._plain:
            self._plain[value] = self._is_plain(value)
        return self._plain[value]

    def _is_plain(self, value: Value) -> bool:
        if isinstance(value, Index):
            return self.out.plain(value.expr) is not None
        if value.dtype is not INT or not isinstance(value, Apply):
            return True
        op, last = value.op, value.args[-1]
        if op == "cast":
            return last.dtype not in FLOATS
        if not all(map(self.is_plain, _operands(value))):
            return False
        if op in ("//", "%", "<<", ">>"):
            if not isinstance(last, Index):
                return False
            allowed = last.expr >= 0 if op in ("<<", ">>") else negation(equals(last.expr, 0))
            if not holds_within(self.out.ctx, tuple(self.out.frames), allowed):
                return False
        return op in _NEVER_OVERFLOW or self.out.magnitudes.are_below([self.bound(value)], INT64)

    def are_below(self, values: tuple[Value, ...], limit: int) -> bool:
        """Whether they are plain, and less than the limit in magnitude."""
        bounds = [self.bound(value) for value in values]
        return all(map(self.is_plain, values)) and self.out.magnitudes.are_below(bounds, limit)

    def exact(self, value: Value) -> str:
        """An operand that has the value of an integer, to be used within `IndexPrinter.guarded`."""
        if self.is_plain(value):
            return self.printed(value, I64).within(UNARY)
        if isinstance(value, Index):
            return self.out.exact(value.expr)
        assert isinstance(value, Apply)
        op, out = value.op, self.out
        if op == "cast":
            return out.call("dw_whole", self.printed(value.args[0], F64).text)
        if isinstance(value, Checked):
            checks = " ".join(map(out.check, value.checks))
            return f"({{ {checks} {self.exact(value.args[0])}; }})"
        operands = [self.exact(arg) for arg in _operands(value)]
        if op == "select":
            condition = self.printed(value.args[0], BOOL).within(UNARY)
            return f"({condition} ? {operands[0]} : {operands[1]})"
        if op in BITWISE:
            return f"({operands[0]} {op} {operands[1]})"
        if op == "~":
            return "~" + operands[0]
        return (
            out.call("dw_sub", "0", *operands)
            if op == "neg"
            else out.call(_EXACT_HELPERS[op], *operands)
        )
