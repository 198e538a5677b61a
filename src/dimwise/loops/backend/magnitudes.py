"""Bounds on the magnitude of integers, as functions of the magnitudes of the sizes.

Code is generated for planned sizes. Wherever it relies on an integer being small, that becomes an
assumption, and a call at sizes that break one gets code of its own.
"""

from dataclasses import dataclass
from typing import Final

from dimwise.expr.division import floordiv
from dimwise.expr.evaluate import Point
from dimwise.expr.extrema import extremum
from dimwise.expr.node import (
    BOOL,
    CONST,
    DIV,
    MAX,
    MOD,
    ONE,
    PRODUCT,
    SUM,
    SYMBOL,
    ZERO,
    Expr,
    constant,
)
from dimwise.expr.polynomial import multiply, scale, shift, total
from dimwise.expr.traversal import postorder
from dimwise.loops.limits import INT64

ANY_INT64: Final = constant(INT64)
# Arithmetic that passes this stops the kernel, so it bounds every value.
_INT128: Final = 1 << 127
ANY_INT128: Final = constant(_INT128)
_USUAL_BITS: Final = 10


def planned_sizes(sizes: dict[Expr, int]) -> dict[Expr, int]:
    """Magnitudes that cover these sizes, rounded up so that similar calls share their code."""
    rounds = {
        symbol: max(1, -(-size.bit_length() // _USUAL_BITS)) for symbol, size in sizes.items()
    }
    return {symbol: min(1 << (_USUAL_BITS * count), INT64) for symbol, count in rounds.items()}


@dataclass(frozen=True, eq=False)
class Assumptions:
    """Each bound must be less than its limit. All are, up to the planned sizes."""

    planned: dict[Expr, int]
    limits: dict[Expr, int]

    def hold(self, sizes: dict[Expr, int]) -> bool:
        magnitudes = {symbol: abs(size) for symbol, size in sizes.items()}
        if all(size <= self.planned[symbol] for symbol, size in magnitudes.items()):
            return True
        point = Point(magnitudes)
        return all(point.integer(bound) < limit for bound, limit in self.limits.items())


class Magnitudes:
    def __init__(self, planned: dict[Expr, int]) -> None:
        self.assumptions = Assumptions(planned, {})
        self._point = Point(planned)
        self._variables = {symbol: symbol for symbol in planned}
        self._known: dict[Expr, Expr] = {}

    def define(self, var: Expr, bound: Expr) -> None:
        """Gives a variable of 64 bits its bound, until it is defined again."""
        bound = self.capped(bound, INT64)
        if self._variables.setdefault(var, bound) is not bound:
            self._variables[var] = bound
            self._known.clear()

    def capped(self, bound: Expr, ceiling: int = _INT128) -> Expr:
        """The better of two bounds on one value."""
        return bound if self._point.integer(bound) <= ceiling else constant(ceiling)

    def are_below(self, bounds: list[Expr], limit: int) -> bool:
        """Whether they are at the planned sizes. If so, the code may rely on it."""
        if any(self._point.integer(bound) >= limit for bound in bounds):
            return False
        limits = self.assumptions.limits
        for bound in bounds:
            if bound.op != CONST:
                limits[bound] = min(limit, limits.get(bound, limit))
        return True

    def of(self, e: Expr) -> Expr:
        if e.op == SYMBOL:
            return self._variables[e]
        known = self._known
        for node in postorder([e], lambda node: node not in known):
            known[node] = self.capped(self._of_node(node, [known[arg] for arg in node.args]))
        return known[e]

    def _of_node(self, node: Expr, operands: list[Expr]) -> Expr:
        if node.sort == BOOL:
            return ONE
        if node.op == SYMBOL:
            return self._variables[node]
        if node.op in (SUM, CONST):
            terms = [scale(bound, abs(coef)) for bound, coef in zip(operands, node.coefs)]
            return shift(total(terms), abs(node.const))
        if node.op == PRODUCT:
            return self.product(operands)
        if node.op == DIV:
            return quotient(operands[0], node.args[1])
        return operands[1] if node.op == MOD else greatest(operands)

    def product(self, bounds: list[Expr]) -> Expr:
        result = ONE
        for bound in bounds:
            result = self.capped(multiply(result, bound))
        return result


def quotient(bound: Expr, divisor: Expr) -> Expr:
    if divisor.op == CONST and abs(divisor.const) > 1:
        return shift(floordiv(bound, constant(abs(divisor.const))), 1)
    return bound


def greatest(bounds: list[Expr]) -> Expr:
    return extremum(MAX, [bound for bound in bounds if bound is not ZERO] or [ZERO])
