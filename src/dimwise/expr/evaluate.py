"""The value of an expression at a point."""

from typing import Any, final

from dimwise.errors import DimwiseError, DivisionByZeroError, InputError, LimitError
from dimwise.expr.functions import apply
from dimwise.expr.integers import is_too_large, mul
from dimwise.expr.limits import MAX_BITS
from dimwise.expr.logic import is_comparison
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    EQ,
    GE,
    GROUP,
    INT,
    LE,
    MAX,
    MIN,
    MOD,
    NOT,
    OR,
    PRODUCT,
    SUM,
    SYMBOL,
    WHERE,
    Expr,
)
from dimwise.expr.traversal import SHALLOW, deep_operands


class Point:
    """Values for symbols. It remembers what it computes, so shared operands are computed once.

    Where an expression has no value, or too large a one, the methods raise a `DimwiseError`.
    """

    def __init__(self, values: dict[Expr, Any]) -> None:
        self.values = values
        self.computed: dict[Expr, Any] = {}

    def assign(self, symbol: Expr, value: Any) -> None:
        self.values[symbol] = value
        self.computed.clear()

    def missing(self, symbol: Expr) -> Any:
        """The value of a symbol that has none yet."""
        raise InputError(f"no value was given for {symbol.name}")

    @final
    def integer(self, e: Expr) -> int:
        if e.op == CONST:
            return e.const
        if e.op == SUM and e.depth <= SHALLOW:
            return self._sum(e)
        result: int = self.value(e)
        return result

    @final
    def truth(self, p: Expr) -> bool:
        if is_comparison(p) and p.depth <= SHALLOW:
            return self._comparison(p)
        result: bool = self.value(p)
        return result

    @final
    def value(self, e: Expr) -> Any:
        if e.op == SYMBOL:
            result = self.values.get(e)
            if result is None:
                result = self.values[e] = self.missing(e)
            return result
        if e.op == CONST:
            return e.constant()
        result = self.computed.get(e)
        if result is None:
            if e.depth > SHALLOW:
                self._prepare(e)
            result = self.computed[e] = self._integer(e) if e.sort == INT else self._other(e)
        elif e.depth > SHALLOW and isinstance(result, DimwiseError):
            raise result.with_traceback(None)
        return result

    def _prepare(self, e: Expr) -> None:
        for operand in deep_operands(e, self.computed):
            try:
                self.value(operand)
            except DimwiseError as error:  # it counts only if the operand is really reached
                self.computed[operand] = error

    def _sum(self, e: Expr) -> int:
        result, coefs = e.const, e.coefs
        for index, term in enumerate(e.args):
            result += mul(coefs[index], self.integer(term))
        return result

    def _comparison(self, p: Expr) -> bool:
        value = self.integer(p.args[0])
        if p.op == GE:
            return value >= p.const
        return value <= p.const if p.op == LE else (value == p.const) == (p.op == EQ)

    def _integer(self, e: Expr) -> int:
        op = e.op
        if op == PRODUCT:
            result = 1
            for arg in e.args:
                result = mul(result, self.integer(arg))
                if is_too_large(result):
                    raise LimitError(f"a value has more than {MAX_BITS} bits")
            return result
        if op == DIV or op == MOD:
            x, d = self.integer(e.args[0]), self.integer(e.args[1])
            if d == 0:
                raise DivisionByZeroError("division by zero")
            return x // d if op == DIV else x % d
        if op == MIN or op == MAX:
            result = self.integer(e.args[0])
            for index in range(1, len(e.args)):
                value = self.integer(e.args[index])
                if (value < result) == (op == MIN):
                    result = value
            return result
        if op == SUM:
            return self._sum(e)
        return self.integer(e.args[0]) if op == GROUP else int(self._other(e))

    def _other(self, e: Expr) -> Any:
        op = e.op
        if op == WHERE:
            return self.value(e.args[1] if self.truth(e.args[0]) else e.args[2])
        if op == CALL:
            return apply(e.name, [self.value(arg) for arg in e.args])
        if op == AND or op == OR:
            for arg in e.args:
                if self.truth(arg) == (op == OR):
                    return op == OR
            return op == AND
        return not self.truth(e.args[0]) if op == NOT else self._comparison(e)
