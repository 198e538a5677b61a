"""Where Python's own operations give what the nodes built for them do, and do not raise.

An expression may ignore the points where it has no value. A traced program may not, as it can
catch the error or never use the result.
"""

import math
import sys
from typing import Final

from dimwise.expr.functions import FUNCTIONS, call
from dimwise.expr.infix import (
    EQUAL,
    GREATER_EQUAL,
    LESS,
    LESS_EQUAL,
    MODULO,
    MULTIPLY,
    NOT_EQUAL,
)
from dimwise.expr.logic import all_of, any_of
from dimwise.expr.node import (
    CALL,
    CONST,
    FLOAT,
    INT,
    ONE,
    SYMBOL,
    TRUE,
    ZERO,
    Expr,
    constant,
    float_constant,
)
from dimwise.expr.operators import absolute, binary
from dimwise.expr.traversal import postorder

_EXPLOSIVE: Final = ("pow", "fpow", "exp")
_MAX_EXPONENT: Final = sys.float_info.max_exp - 1
_MILD_EXPONENT: Final = 4


def _may_overflow(e: Expr) -> bool:
    """False for plain arithmetic on integers, which are taken to lie far below 2**1024."""
    for node in postorder([e]):
        if node.op == CALL and node.name in _EXPLOSIVE:
            last = node.args[-1]
            if last.op != CONST or abs(last.constant()) > _MILD_EXPONENT:
                return True
        if node.sort == FLOAT and node.op == SYMBOL:
            return True
        if node.sort == FLOAT and node.op == CONST and not abs(node.real) < 2.0**128:
            return True
    return False


def converts_to_float(e: Expr) -> Expr:
    if e.sort != INT or not _may_overflow(e):
        return TRUE
    return binary(LESS, absolute(e), constant(1 << _MAX_EXPONENT))


def float_power(base: Expr, exponent: Expr) -> Expr:
    """Enough for `base ** exponent` to be a float: no error, and no complex number."""
    is_whole = TRUE if exponent.sort == INT else binary(EQUAL, binary(MODULO, exponent, ONE), ZERO)
    parts = [
        any_of([binary(NOT_EQUAL, base, ZERO), binary(GREATER_EQUAL, exponent, ZERO)]),
        any_of([binary(GREATER_EQUAL, base, ZERO), is_whole]),
    ]
    known = exponent.constant() if exponent.op == CONST else math.inf
    if not 0 <= known <= 1 and (abs(known) > _MILD_EXPONENT or _may_overflow(base)):
        if base.op != CONST or base.constant() != 0:
            bits = binary(MULTIPLY, exponent, call("log2", [absolute(base)]))
            fits = binary(LESS, bits, constant(_MAX_EXPONENT))
            parts.append(any_of([binary(EQUAL, base, ZERO), fits]))
    return all_of(parts)


def function_of_one(e: Expr) -> Expr:
    """Enough for the function at the top of `e`, if it takes one operand, to have a value."""
    if e.op != CALL or len(e.args) != 1:
        return TRUE
    x, function = e.args[0], FUNCTIONS[e.name]
    if function.domain is not None:
        return binary(function.domain[1], x, ZERO)
    if e.name == "exp":
        return binary(LESS_EQUAL, x, float_constant(math.log(sys.float_info.max)))
    if e.name == "float":
        return converts_to_float(x)
    if function.sort == INT and _may_overflow(x):  # a rounding
        return binary(LESS, absolute(x), float_constant(math.inf))
    return TRUE
