"""The operations with no algebra of their own: float arithmetic, powers and bitwise operators.

Each is a `CALL` node that means exactly what its Python function computes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from dimwise.errors import DimwiseError, DivisionByZeroError, LimitError, UndefinedError
from dimwise.expr import infix
from dimwise.expr.limits import MAX_BITS
from dimwise.expr.node import (
    BOOL,
    CALL,
    CONST,
    DIV,
    FLOAT,
    INT,
    MOD,
    NO_COEFS,
    UNIT_COEFS,
    Expr,
    boolean,
    constant,
    float_constant,
    intern,
)


def natural_power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise UndefinedError("an integer power or shift has a negative exponent")
    if (base.bit_length() - 1) * exponent > MAX_BITS:
        raise LimitError(f"a power has more than {MAX_BITS} bits")
    return int(base**exponent)


def is_dense(*sizes_then_strides: int) -> int:
    """1 if the sizes and strides cover a range of memory exactly once, else 0."""
    rank = len(sizes_then_strides) // 2
    sizes, strides = sizes_then_strides[:rank], sizes_then_strides[rank:]
    if rank == 1 and sizes[0] < 2:
        return 1
    covered = 1
    for dim in sorted(range(rank), key=strides.__getitem__):
        if sizes[dim] != 1 and strides[dim] != covered:
            return 0
        covered *= sizes[dim]
    return 1


class Function(NamedTuple):
    """A function is written with the sign of its `operator`, or else as a call of `spelling`.

    `domain` is the position of an operand, and how it must compare with 0 to give a value.
    """

    sort: int
    compute: Callable[..., Any]
    spelling: str = ""
    operator: int | None = None
    domain: tuple[int, int] | None = None


_NONZERO_DIVISOR: Final = (1, infix.NOT_EQUAL)
_POSITIVE: Final = (0, infix.GREATER)

FUNCTIONS: Final = {
    # Of integers.
    "pow": Function(INT, natural_power, "PowByNatural", infix.POWER, (1, infix.GREATER_EQUAL)),
    "bit_and": Function(INT, operator.and_, operator=infix.BIT_AND),
    "bit_or": Function(INT, operator.or_, operator=infix.BIT_OR),
    "bit_xor": Function(INT, operator.xor, operator=infix.BIT_XOR),
    "is_dense": Function(INT, is_dense, "IsNonOverlappingAndDenseIndicator"),
    "float": Function(FLOAT, float, "float"),
    "exact": Function(FLOAT, int),  # an integer among floats, left unrounded as Python leaves it
    # It rounds once, unlike float(a) / float(b).
    "truediv": Function(FLOAT, operator.truediv, operator=infix.DIVIDE, domain=_NONZERO_DIVISOR),
    # Of floats.
    "fadd": Function(FLOAT, operator.add, operator=infix.ADD),
    "fsub": Function(FLOAT, operator.sub, operator=infix.SUBTRACT),
    "fmul": Function(FLOAT, operator.mul, operator=infix.MULTIPLY),
    "fdiv": Function(FLOAT, operator.truediv, operator=infix.DIVIDE, domain=_NONZERO_DIVISOR),
    "ffloordiv": Function(
        FLOAT, operator.floordiv, operator=infix.FLOOR_DIVIDE, domain=_NONZERO_DIVISOR
    ),
    "fmod": Function(FLOAT, operator.mod, operator=infix.MODULO, domain=_NONZERO_DIVISOR),
    "fneg": Function(FLOAT, operator.neg),
    "fabs": Function(FLOAT, abs, "abs"),
    "fmin": Function(FLOAT, min, "min"),
    "fmax": Function(FLOAT, max, "max"),
    "fpow": Function(FLOAT, math.pow, operator=infix.POWER, domain=_POSITIVE),
    "sqrt": Function(FLOAT, math.sqrt, "sqrt", domain=(0, infix.GREATER_EQUAL)),
    "exp": Function(FLOAT, math.exp, "exp"),
    "floor": Function(INT, math.floor, "floor"),
    "ceil": Function(INT, math.ceil, "ceil"),
    "trunc": Function(INT, math.trunc, "int"),
    "round": Function(INT, round, "round"),
    # Of either: Python takes logarithms of, and compares, integers without converting them.
    "log": Function(FLOAT, math.log, "log", domain=_POSITIVE),
    "log2": Function(FLOAT, math.log2, "log2", domain=_POSITIVE),
    "flt": Function(BOOL, operator.lt, operator=infix.LESS),
    "fle": Function(BOOL, operator.le, operator=infix.LESS_EQUAL),
    "feq": Function(BOOL, operator.eq, operator=infix.EQUAL),
    # Of a float and a number of digits.
    "round_decimal": Function(FLOAT, round, "round"),
}


def is_division(e: Expr) -> bool:
    """Whether a node is a quotient or a remainder, of integers or of floats."""
    if e.op != CALL:
        return e.op == DIV or e.op == MOD
    code = FUNCTIONS[e.name].operator
    return code is not None and infix.divides(code)


def apply(name: str, values: list[Any]) -> Any:
    """The function's value at Python numbers."""
    try:
        return FUNCTIONS[name].compute(*values)
    except DimwiseError:
        raise
    except ZeroDivisionError:
        raise DivisionByZeroError("division by zero") from None
    except (OverflowError, ValueError) as error:
        raise UndefinedError(f"{name} has no value here: {error}") from None


def call(name: str, args: list[Expr]) -> Expr:
    """The function applied to operands of the sorts it takes."""
    sort = FUNCTIONS[name].sort
    for arg in args:
        if arg.mask != 0 or name == "exact":
            return intern(CALL, sort, args, UNIT_COEFS if sort == INT else NO_COEFS, 0, name)
    # The only operand with no symbol that is not a constant is an exact integer.
    value = apply(name, [(arg if arg.op == CONST else arg.args[0]).constant() for arg in args])
    if sort == BOOL:
        return boolean(value)
    if isinstance(value, float):
        return float_constant(value)
    return constant(value) if sort == INT else call("exact", [constant(value)])
