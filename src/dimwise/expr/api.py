"""The functions that users call to build expressions. They take plain numbers too."""

from collections.abc import Iterable
from typing import Any

from dimwise.expr import division, infix, operators, traversal
from dimwise.expr.node import MAX, MIN, Expr, Value
from dimwise.expr.operators import as_expr


def _result(node: Expr, operands: list[object]) -> Any:
    """`node` as the richest kind of operand: a wrapper, an expression or a plain number."""
    symbolic = False
    for operand in operands:
        if isinstance(operand, Expr):
            symbolic = True
        elif isinstance(operand, Value):
            return operand.lift(node, operands)
    return node if symbolic else node.constant()


def _extremum(op: int, values: tuple[Any, ...]) -> Any:
    operands = list(values[0] if len(values) == 1 and isinstance(values[0], Iterable) else values)
    return _result(operators.least_or_greatest(op, [as_expr(v) for v in operands]), operands)


def minimum(*values: Any) -> Any:
    """The least of the values, given one by one or as one iterable."""
    return _extremum(MIN, values)


def maximum(*values: Any) -> Any:
    """The greatest of the values, given one by one or as one iterable."""
    return _extremum(MAX, values)


def summation(values: Iterable[object]) -> Any:
    """The sum of the values, in one pass however many there are."""
    operands = list(values)
    return _result(operators.chain(infix.ADD, [as_expr(v) for v in operands]), operands)


def prod(values: Iterable[object]) -> Any:
    """The product of the values."""
    operands = list(values)
    return _result(operators.chain(infix.MULTIPLY, [as_expr(v) for v in operands]), operands)


def where(condition: object, a: object, b: object) -> Any:
    """`a if condition else b`. The branch not taken may be undefined."""
    return _result(operators.where(as_expr(condition), as_expr(a), as_expr(b)), [condition, a, b])


def ceil_div(a: object, b: object) -> Any:
    """`a / b` rounded up, exactly."""
    x, d = operators.integer(as_expr(a)), operators.integer(as_expr(b))
    dividend, divisor = _result(x, [a]), _result(d, [b])
    if isinstance(dividend, Value) or isinstance(divisor, Value):
        return -(-dividend // divisor)  # through the operator, so that a wrapper sees the divisor
    return division.ceildiv(x, d).const


def to_float(value: object) -> Any:
    """The nearest float. `math.floor`, `math.ceil`, `math.trunc` and `round` go the other way."""
    return _result(operators.to_float(as_expr(value)), [value])


def sqrt(value: object) -> Any:
    """The square root, as a float. It has no value below 0."""
    return _result(operators.float_function("sqrt", as_expr(value)), [value])


def exp(value: object) -> Any:
    """`e` to the power of the value, as a float."""
    return _result(operators.float_function("exp", as_expr(value)), [value])


def log(value: object) -> Any:
    """The natural logarithm, as a float. It has a value only above 0."""
    return _result(operators.float_function("log", as_expr(value)), [value])


def log2(value: object) -> Any:
    """The logarithm to base 2, as a float. It has a value only above 0."""
    return _result(operators.float_function("log2", as_expr(value)), [value])


def postorder(value: object) -> list[Expr]:
    """Each distinct node of an expression once, after its operands. It never recurses."""
    return traversal.postorder([as_expr(value)])
