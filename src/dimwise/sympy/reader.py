"""From sympy to dimwise. torch's classes are known by name, so torch is never imported."""

from typing import Any

import sympy

from dimwise.errors import InputError
from dimwise.expr import infix, operators
from dimwise.expr.division import ceildiv, floordiv
from dimwise.expr.node import FALSE, FLOAT, INT, TRUE, Expr, constant, float_constant
from dimwise.expr.symbols import symbol
from dimwise.text.function_table import VOCABULARY, apply_function

_COMPARISONS = {
    "Equality": infix.EQUAL,
    "Unequality": infix.NOT_EQUAL,
    "StrictLessThan": infix.LESS,
    "LessThan": infix.LESS_EQUAL,
    "StrictGreaterThan": infix.GREATER,
    "GreaterThan": infix.GREATER_EQUAL,
}


class ConversionError(InputError):
    """An expression has no counterpart on the other side."""


class Reader:
    """Converts sympy expressions, each distinct one once, and remembers their symbols."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Expr] = {sympy.true: TRUE, sympy.false: FALSE}
        self.symbols: dict[Expr, Any] = {}

    def read(self, expression: Any) -> Expr:
        if not isinstance(expression, sympy.Basic):
            return operators.as_expr(expression)
        node = self.nodes.get(expression)
        if node is None:
            node = self.nodes[expression] = self._convert(expression)
        return node

    def read_symbol(self, original: Any) -> Expr:
        real = bool(original.is_real and not original.is_integer)
        # To sympy, symbols of one name differ if their assumptions do.
        node = symbol(original.name, real=real)
        while self.symbols.setdefault(node, original) != original:
            node = symbol(node.name + "_", real=real)
        return node

    def _convert(self, e: Any) -> Expr:
        name = type(e).__name__
        if e.is_Symbol:
            return self.read_symbol(e)
        if isinstance(e, sympy.Integer):
            return constant(int(e))
        if e.is_Float or e is sympy.oo or e is sympy.S.NegativeInfinity:
            return float_constant(float(e))
        if name in ("floor", "ceiling"):
            return self._rounded(name, e.args[0])
        if name == "Piecewise":
            return apply_function(name, [self.read(part) for pair in e.args for part in pair.args])
        if not (e.is_Add or e.is_Mul or e.is_Pow or name in _COMPARISONS or name in VOCABULARY):
            raise ConversionError(f"dimwise has nothing like {name}, as in {str(e)[:80]}")
        args = [self.read(arg) for arg in e.args]
        if e.is_Add or e.is_Mul:
            return operators.chain(infix.ADD if e.is_Add else infix.MULTIPLY, args)
        if e.is_Pow:
            if args[0].sort != FLOAT and not e.exp.is_nonnegative:
                raise ConversionError(f"{str(e)[:80]} may be a fraction; put it inside floor()")
            return operators.binary(infix.POWER, args[0], args[1])
        if name in _COMPARISONS:
            return operators.binary(_COMPARISONS[name], args[0], args[1])
        if name in ("FloorDiv", "CleanDiv") and (args[0].sort != INT or args[1].sort != INT):
            raise ConversionError(f"{str(e)[:80]} divides floats into an integer")
        return apply_function(name, args)

    def _rounded(self, name: str, operand: Any) -> Expr:
        """sympy's quotients are exact, so rounding one is an integer division."""
        numerator, denominator = (self.read(part) for part in operand.as_numer_denom())
        if numerator.sort != INT or denominator.sort != INT:
            return apply_function(name, [self.read(operand)])
        return (floordiv if name == "floor" else ceildiv)(numerator, denominator)
