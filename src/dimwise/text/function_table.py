"""The functions that text may call: Python's own, and the spellings that torch prints."""

from collections.abc import Callable
from typing import Final

from dimwise.errors import ParseError
from dimwise.expr.division import ceildiv
from dimwise.expr.functions import call
from dimwise.expr.infix import (
    BIT_AND,
    BIT_OR,
    BIT_XOR,
    DIVIDE,
    EQUAL,
    FLOOR_DIVIDE,
    MODULO,
    MULTIPLY,
    NOT_EQUAL,
    POWER,
)
from dimwise.expr.logic import all_of, any_of, negation
from dimwise.expr.node import MAX, MIN, MIXED, TRUE, Expr, float_constant
from dimwise.expr.operators import (
    absolute,
    binary,
    float_function,
    integer,
    least_or_greatest,
    rounded,
    to_float,
    to_integer,
    truth,
    where,
)

Builder = Callable[[list[Expr]], Expr]
_ANY: Final = 1 << 40


def _binary(operator: int) -> Builder:
    return lambda args: binary(operator, args[0], args[1])


def _rounding(name: str) -> Builder:
    return lambda args: to_integer(name, args[0])


def _float_function(name: str) -> Builder:
    return lambda args: float_function(name, args[0])


def _float(args: list[Expr]) -> Expr:
    if args[0].flags & MIXED:
        return binary(MULTIPLY, args[0], float_constant(1.0))
    return to_float(args[0])


def _dense(args: list[Expr]) -> Expr:
    if len(args) % 2:
        raise ParseError("IsNonOverlappingAndDenseIndicator takes as many strides as sizes")
    return call("is_dense", [integer(arg) for arg in args])


def _piecewise(args: list[Expr]) -> Expr:
    """The arguments alternate between values and conditions."""
    if args[-1] is not TRUE:
        raise ParseError("the last condition of Piecewise must be True")
    result = args[-2]
    for index in range(len(args) - 4, -1, -2):
        result = where(args[index + 1], args[index], result, exact=True)
    return result


# Names, the least and the greatest number of arguments, and the constructor.
_TABLE: Final[list[tuple[str, int, int, Builder]]] = [
    ("Eq", 2, 2, _binary(EQUAL)),
    ("Ne", 2, 2, _binary(NOT_EQUAL)),
    ("And", 0, _ANY, lambda args: all_of([truth(arg) for arg in args])),
    ("Or", 0, _ANY, lambda args: any_of([truth(arg) for arg in args])),
    ("Not", 1, 1, lambda args: negation(truth(args[0]))),
    ("Mod PythonMod", 2, 2, _binary(MODULO)),
    ("FloorDiv CleanDiv", 2, 2, _binary(FLOOR_DIVIDE)),
    ("CeilDiv", 2, 2, lambda args: ceildiv(integer(args[0]), integer(args[1]))),
    ("ModularIndexing", 3, 3, lambda a: binary(MODULO, binary(FLOOR_DIVIDE, a[0], a[1]), a[2])),
    ("Identity", 1, 1, lambda args: args[0]),
    ("IsNonOverlappingAndDenseIndicator", 0, _ANY, _dense),
    ("IntTrueDiv FloatTrueDiv", 2, 2, _binary(DIVIDE)),
    ("FloatPow", 2, 2, lambda args: binary(POWER, to_float(args[0]), to_float(args[1]))),
    ("PowByNatural", 2, 2, _binary(POWER)),
    ("BitwiseFn_bitwise_and", 2, 2, _binary(BIT_AND)),
    ("BitwiseFn_bitwise_or", 2, 2, _binary(BIT_OR)),
    ("BitwiseFn_bitwise_xor", 2, 2, _binary(BIT_XOR)),
    ("Min min", 1, _ANY, lambda args: least_or_greatest(MIN, args, exact=True)),
    ("Max max", 1, _ANY, lambda args: least_or_greatest(MAX, args, exact=True)),
    ("Abs abs", 1, 1, lambda args: absolute(args[0])),
    ("Where where", 3, 3, lambda args: where(args[0], args[1], args[2], exact=True)),
    ("Piecewise", 2, _ANY, _piecewise),
    ("ToFloat float", 1, 1, _float),
    ("TruncToFloat", 1, 1, lambda args: to_float(to_integer("trunc", args[0]))),
    ("TruncToInt int trunc", 1, 1, _rounding("trunc")),
    ("FloorToInt floor", 1, 1, _rounding("floor")),
    ("CeilToInt ceiling ceil", 1, 1, _rounding("ceil")),
    ("RoundToInt RoundDecimal round", 1, 2, lambda a: rounded(a[0], a[1] if a[1:] else None)),
    ("sqrt OpaqueUnaryFn_sqrt", 1, 1, _float_function("sqrt")),
    ("exp OpaqueUnaryFn_exp", 1, 1, _float_function("exp")),
    ("log OpaqueUnaryFn_log", 1, 1, _float_function("log")),
    ("log2 OpaqueUnaryFn_log2", 1, 1, _float_function("log2")),
]
VOCABULARY: Final = {name: row for row in _TABLE for name in row[0].split()}


def apply_function(name: str, args: list[Expr]) -> Expr:
    """Builds a call of a function in `VOCABULARY`."""
    _, least, greatest, build = VOCABULARY[name]
    if not least <= len(args) <= greatest:
        wanted = f"at least {least}" if greatest == _ANY else f"{least} or {greatest}"
        raise ParseError(
            f"{name} takes {least if least == greatest else wanted} argument(s), not {len(args)}"
        )
    return build(args)
