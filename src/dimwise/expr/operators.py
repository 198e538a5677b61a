"""Python's operators on expressions of any sort: converts the operands, then picks a constructor.

As in Python, a boolean counts as 0 or 1, and an integer that meets a float becomes a float.
"""

import math
from numbers import Integral
from typing import Any, Final

from dimwise.errors import DivisionByZeroError, LimitError, SortError
from dimwise.expr.division import floordiv, mod
from dimwise.expr.extrema import extremum
from dimwise.expr.factoring import exact_quotient
from dimwise.expr.functions import call
from dimwise.expr.infix import (
    ADD,
    BIT_AND,
    BIT_OR,
    BIT_XOR,
    EQUAL,
    FLOOR_DIVIDE,
    GREATER,
    GREATER_EQUAL,
    INFIX,
    LESS,
    LESS_EQUAL,
    MODULO,
    MULTIPLY,
    NOT_EQUAL,
    POWER,
    SHIFT_LEFT,
    SHIFT_RIGHT,
    SUBTRACT,
    compares,
    divides,
    works_on_bits,
)
from dimwise.expr.lazy_operands import grown_extremum, grown_sum
from dimwise.expr.limits import MAX_EXPONENT
from dimwise.expr.logic import (
    all_of,
    any_of,
    at_least,
    at_most,
    equal,
    equals,
    less_equal,
    negation,
    select,
)
from dimwise.expr.node import (
    BOOL,
    CALL,
    CONST,
    FALSE,
    FLOAT,
    INT,
    MAX,
    MIN,
    MIXED,
    ONE,
    ZERO,
    Expr,
    Value,
    boolean,
    constant,
    float_constant,
)
from dimwise.expr.polynomial import add, affine, multiply, product, scale, subtract, total
from dimwise.expr.printer import brief

_BIT_FUNCTIONS: Final = {BIT_AND: "bit_and", BIT_OR: "bit_or", BIT_XOR: "bit_xor"}


def coerce(value: object) -> Expr | None:
    """The node of an expression or a Python number; None for anything else."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return boolean(value)
    if isinstance(value, int):
        return constant(value)
    if isinstance(value, Value):
        return value.node()
    if isinstance(value, float):
        return float_constant(float(value))
    return constant(int(value)) if isinstance(value, Integral) else None


def as_expr(value: object) -> Expr:
    node = coerce(value)
    if node is None:
        raise SortError(f"expected an expression or a number, not {type(value).__name__}")
    return node


def combine(operator: int, left: object, right: object) -> Any:
    """What a binary operator's method returns on an expression."""
    if isinstance(right, Value) and not isinstance(right, Expr):  # a wrapper has the last word
        return right.combine(operator, left, right)
    a, b = coerce(left), coerce(right)
    return NotImplemented if a is None or b is None else binary(operator, a, b)


def number(e: Expr) -> Expr:
    return select(e, ONE, ZERO) if e.sort == BOOL else e


def integer(e: Expr) -> Expr:
    if e.sort == FLOAT:
        raise SortError(f"expected an integer, but {brief(e)} is a float")
    return number(e)


def to_float(e: Expr) -> Expr:
    return e if e.sort == FLOAT else call("float", [number(e)])


def _promoted(e: Expr, *, exact: bool) -> Expr:
    """`e` as an operand beside floats. An `exact` integer keeps its value, as in Python."""
    return call("exact", [number(e)]) if exact and e.sort != FLOAT else to_float(e)


def truth(e: Expr) -> Expr:
    """The predicate that `bool()` would test."""
    return e if e.sort == BOOL else binary(NOT_EQUAL, e, ZERO)


def binary(operator: int, a: Expr, b: Expr) -> Expr:
    if a.sort != INT or b.sort != INT:
        if a.sort == BOOL and b.sort == BOOL:
            if operator == BIT_AND:
                return all_of([a, b])
            if operator == BIT_OR:
                return any_of([a, b])
            if operator == EQUAL:
                return select(a, b, negation(b))
            if operator == NOT_EQUAL or operator == BIT_XOR:
                return select(a, negation(b), b)
        a, b = number(a), number(b)
    if compares(operator):
        return _compare(operator, a, b)
    if works_on_bits(operator):
        return _bitwise(operator, integer(a), integer(b))
    if divides(operator) and b.op == CONST and not b.constant():
        raise DivisionByZeroError("division by zero")
    if a.sort == FLOAT or b.sort == FLOAT or (operator == POWER and b.op == CONST and b.const < 0):
        exact = (a.flags | b.flags) & MIXED != 0
        a, b = _promoted(a, exact=exact), _promoted(b, exact=exact)
        if operator == POWER and a.flags & b.flags & MIXED:
            raise SortError(f"{brief(a)} may be an integer or a float: convert it before `**`")
        return call(INFIX[operator].on_floats, [a, b])
    if operator == ADD:
        grown = grown_sum(b, a, 1) if b.is_long() else grown_sum(a, b, 1)
        return add(a, b) if grown is None else grown
    if operator == SUBTRACT:
        grown = grown_sum(a, b, -1)
        return subtract(a, b) if grown is None else grown
    if operator == MULTIPLY:
        return multiply(a, b)
    if operator == FLOOR_DIVIDE:
        return floordiv(a, b)
    if operator == MODULO:
        return mod(a, b)
    if operator == POWER:
        return power(a, b)
    # Both sides round the same exact quotient once; a negative divisor would sign a zero.
    whole = exact_quotient(a, b) if b.op == CONST and b.const > 0 else None
    return call("truediv", [a, b]) if whole is None else to_float(whole)


def power(base: Expr, exponent: Expr) -> Expr:
    """An integer power, undefined for a negative exponent."""
    if base.op == CONST or exponent.op != CONST or exponent.const < 0:
        return call("pow", [base, exponent])
    if exponent.const > MAX_EXPONENT:
        raise LimitError(f"an exponent is greater than {MAX_EXPONENT}")
    return product([base] * exponent.const)


def _bitwise(operator: int, a: Expr, b: Expr) -> Expr:
    if operator == SHIFT_LEFT:
        return multiply(a, power(constant(2), b))
    if operator == SHIFT_RIGHT:
        return floordiv(a, power(constant(2), b))
    if a is b:
        return ZERO if operator == BIT_XOR else a
    if a.op == CONST or (b.op != CONST and b.hash < a.hash):
        a, b = b, a
    if b.op == CONST:
        bits = b.const
        # a & bits, where the bits are all the low ones or all the high ones.
        shared: Expr | None = None
        if bits >= 0 and bits & (bits + 1) == 0:
            shared = mod(a, constant(bits + 1))
        elif bits < 0 and -bits & (-bits - 1) == 0:
            shared = scale(floordiv(a, constant(-bits)), -bits)
        if shared is not None:
            if operator == BIT_AND:
                return shared
            # a + b counts the shared bits twice.
            return subtract(add(a, b), scale(shared, 1 if operator == BIT_OR else 2))
    return call(_BIT_FUNCTIONS[operator], [a, b])


def _compare(operator: int, a: Expr, b: Expr) -> Expr:
    if operator == NOT_EQUAL:
        return negation(_compare(EQUAL, a, b))
    if operator == GREATER or operator == GREATER_EQUAL:
        return _compare(LESS if operator == GREATER else LESS_EQUAL, b, a)
    if a.sort == INT and b.sort == INT:
        return equal(a, b) if operator == EQUAL else less_equal(a, b, int(operator == LESS))
    # Python compares an integer with a float exactly, so a finite constant can be rounded.
    if a.sort == INT and b.op == CONST and math.isfinite(b.real):
        if operator == EQUAL:
            return equals(a, int(b.real)) if b.real.is_integer() else FALSE
        return at_most(a, math.ceil(b.real) - 1 if operator == LESS else math.floor(b.real))
    if b.sort == INT and a.op == CONST and math.isfinite(a.real):
        if operator == EQUAL:
            return _compare(EQUAL, b, a)
        return at_least(b, math.floor(a.real) + 1 if operator == LESS else math.ceil(a.real))
    if operator == EQUAL:
        return call("feq", [a, b] if a.hash < b.hash else [b, a])
    return call("flt" if operator == LESS else "fle", [a, b])


def negative(e: Expr) -> Expr:
    if e.sort != FLOAT:
        return scale(number(e), -1)
    return e.args[0] if e.op == CALL and e.name == "fneg" else call("fneg", [e])


def absolute(e: Expr) -> Expr:
    if e.sort == FLOAT:
        return call("fabs", [e])
    return extremum(MAX, [number(e), negative(e)])


def invert(e: Expr) -> Expr:
    """`~e`: logical for a predicate, bitwise for an integer."""
    return negation(e) if e.sort == BOOL else affine(integer(e), -1, -1)


def to_integer(rounding: str, e: Expr) -> Expr:
    """`floor`, `ceil`, `trunc` or `round`."""
    return call(rounding, [e]) if e.sort == FLOAT else number(e)


def rounded(e: Expr, digits: Expr | None) -> Expr:
    if digits is None:
        return to_integer("round", e)
    digits = integer(digits)
    if e.sort == FLOAT:
        return call("round_decimal", [e, digits])
    if digits.op != CONST:
        raise SortError("rounding an integer needs a constant number of digits")
    if digits.const >= 0:
        return number(e)
    # Half a unit rounds to the even multiple.
    e, unit = number(e), power(constant(10), constant(-digits.const))
    odd = mod(floordiv(e, unit), constant(2))
    return multiply(unit, floordiv(total([e, odd, constant(unit.const // 2 - 1)]), unit))


def float_function(name: str, e: Expr) -> Expr:
    """`sqrt`, `exp`, `log` or `log2`."""
    return call(name, [number(e) if name.startswith("log") else to_float(e)])


def _any_float(operands: list[Expr]) -> bool:
    for operand in operands:
        if operand.sort == FLOAT:
            return True
    return False


def least_or_greatest(op: int, operands: list[Expr], *, exact: bool = False) -> Expr:
    """The `MIN` or `MAX` of operands of any sort; a float if any of them is."""
    if not _any_float(operands):
        integers = [number(operand) for operand in operands]
        grown = None
        if len(integers) == 2:
            a, b = integers[0], integers[1]
            grown = grown_extremum(op, b, a) if b.op == op else grown_extremum(op, a, b)
        return extremum(op, integers) if grown is None else grown
    if exact and all(operand.op == CONST for operand in operands):
        values = [operand.constant() for operand in operands]
        return as_expr(min(values) if op == MIN else max(values))
    floats = [_promoted(operand, exact=exact) for operand in operands]
    return floats[0] if len(floats) == 1 else call("fmin" if op == MIN else "fmax", floats)


def chain(operator: int, operands: list[Expr]) -> Expr:
    """`ADD` or `MULTIPLY` over many operands: in one pass, or from the left if one is a float."""
    if not _any_float(operands):
        integers = [number(operand) for operand in operands]
        return total(integers) if operator == ADD else product(integers)
    result = operands[0]
    for operand in operands[1:]:
        result = binary(operator, result, operand)
    return result


def where(condition: Expr, a: Expr, b: Expr, *, exact: bool = False) -> Expr:
    if exact and condition.op == CONST:
        return a if condition.constant() else b
    if a.sort != b.sort:
        if _any_float([a, b]):
            a, b = _promoted(a, exact=exact), _promoted(b, exact=exact)
        a, b = number(a), number(b)
    return select(truth(condition), a, b)
