"""Maps each operation of a SymNode to a builder of engine expressions."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dimwise.errors import SortError
from dimwise.expr import infix, operators
from dimwise.expr.extrema import extremum
from dimwise.expr.logic import at_least, at_most, less_equal, negation
from dimwise.expr.node import CALL, CONST, FLOAT, INT, MAX, MIN, Expr, boolean
from dimwise.prove.solver import BRIEF
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter

type BinaryBuilder = Callable[[ShapeEnvAdapter, Expr, Expr], Expr]


def _make_builder(code: int) -> BinaryBuilder:
    """Returns the builder for the infix operator `code`."""
    return lambda adapter, a, b: operators.binary(code, a, b)


def _make_comparison_builder(code: int) -> BinaryBuilder:
    """Returns the builder for the comparison operator `code`."""
    # torch relies on `x == x` for floats too, and guards its float inputs against NaN.
    reflexive = boolean(code in (infix.EQUAL, infix.LESS_EQUAL, infix.GREATER_EQUAL))

    def build_node(adapter: ShapeEnvAdapter, a: Expr, b: Expr) -> Expr:
        """Returns the comparison of `a` with `b`; ignores `adapter`."""
        if a is b:
            return reflexive
        return operators.binary(code, _strip_float_conversion(a, b), _strip_float_conversion(b, a))

    return build_node


def _strip_float_conversion(operand: Expr, other: Expr) -> Expr:
    """Returns `n` if `operand` is `float(n)` and `other` is a float constant below 2**53.

    Rounding cannot cross such a constant. Any other `operand` is returned unchanged. torch emits no
    assert that contains a conversion, so `torch._check(u <= 7.5)` would not run.
    """
    is_small = other.op == CONST and other.sort == FLOAT and abs(other.real) < 2**53
    return (
        operand.args[0] if is_small and operand.op == CALL and operand.name == "float" else operand
    )


def _make_integer_builder(code: int) -> BinaryBuilder:
    """Returns the builder for the infix operator `code`, which accepts only integers."""

    def build_node(adapter: ShapeEnvAdapter, a: Expr, b: Expr) -> Expr:
        """Returns the operator applied to `a` and `b`, or raises SortError for a float.

        It ignores `adapter`.
        """
        if a.sort != INT or b.sort != INT:
            raise SortError("a remainder or floor division of floats")
        return operators.binary(code, a, b)

    return build_node


def _build_float_power(adapter: ShapeEnvAdapter, a: Expr, b: Expr) -> Expr:
    """Returns `a ** b`, with both operands converted to floats; ignores `adapter`."""
    return operators.binary(infix.POWER, operators.to_float(a), operators.to_float(b))


def _build_extremum(op: int, adapter: ShapeEnvAdapter, a: Expr, b: Expr) -> Expr:
    """Returns the MIN or MAX (`op`) of `a` and `b`, folded if `adapter` proves their order."""
    if a.sort != INT or b.sort != INT:
        return operators.least_or_greatest(op, [a, b])
    # Strides often contain max(1, size), which would otherwise enlarge every later expression.
    size, limit = (a, b) if b.op == CONST else (b, a)
    if limit.op == CONST and size.op != CONST:
        if (
            op == MAX
            and limit.const == 1
            and adapter.sympy_assumptions.get_context(size).proves(at_least(size, 1))
        ):
            return size  # sympy folds this itself
        context = adapter.fact_store.guarded.get_context(size)
        if context.proves(at_least(size, limit.const)):
            return size if op == MAX else limit
        if context.proves(at_most(size, limit.const)):
            return limit if op == MAX else size
    elif limit.op != CONST and a.mask & b.mask:  # as in `convolved[..., :n]`, of length `n + 3`
        for low, high in (a, b), (b, a):
            predicate = less_equal(low, high, 0)
            if adapter.fact_store.guarded.get_context(predicate).prover.proves(
                predicate, steps=BRIEF
            ):
                return high if op == MAX else low
    return extremum(op, [a, b])


# Method names, the function that torch records in a graph, the function on hints, the builder.
BINARY_OPERATIONS: list[tuple[str, Any, Any, BinaryBuilder]] = [
    (names, function, function, build_node)
    for names, function, build_node in [
        ("add", operator.add, _make_builder(infix.ADD)),
        ("sub", operator.sub, _make_builder(infix.SUBTRACT)),
        ("mul", operator.mul, _make_builder(infix.MULTIPLY)),
        ("int_floordiv floordiv", operator.floordiv, _make_integer_builder(infix.FLOOR_DIVIDE)),
        ("mod", operator.mod, _make_integer_builder(infix.MODULO)),
        ("int_truediv", operator.truediv, _make_builder(infix.DIVIDE)),
        ("float_truediv", operator.truediv, _make_builder(infix.DIVIDE)),
        ("pow_by_natural", operator.pow, lambda adapter, a, b: operators.power(a, b)),
        ("float_pow", operator.pow, _build_float_power),
        ("lshift", operator.lshift, _make_builder(infix.SHIFT_LEFT)),
        ("rshift", operator.rshift, _make_builder(infix.SHIFT_RIGHT)),
        ("bitwise_and and_ sym_and", operator.and_, _make_builder(infix.BIT_AND)),
        ("bitwise_or or_ sym_or", operator.or_, _make_builder(infix.BIT_OR)),
        ("bitwise_xor", operator.xor, _make_builder(infix.BIT_XOR)),
        ("eq", operator.eq, _make_comparison_builder(infix.EQUAL)),
        ("ne", operator.ne, _make_comparison_builder(infix.NOT_EQUAL)),
        ("lt", operator.lt, _make_comparison_builder(infix.LESS)),
        ("le", operator.le, _make_comparison_builder(infix.LESS_EQUAL)),
        ("gt", operator.gt, _make_comparison_builder(infix.GREATER)),
        ("ge", operator.ge, _make_comparison_builder(infix.GREATER_EQUAL)),
    ]
] + [
    # Non-strict export replaces the built-in `min` and `max`, so they are bound here.
    ("sym_min", torch.sym_min, min, partial(_build_extremum, MIN)),
    ("sym_max", torch.sym_max, max, partial(_build_extremum, MAX)),
]

UNARY_OPERATIONS: list[tuple[str, Any, Callable[[Expr], Expr]]] = [
    ("neg", operator.neg, operators.negative),
    ("pos", operator.pos, operators.number),
    ("abs", abs, operators.absolute),
    ("sym_not", operator.not_, negation),
    ("sym_float", float, operators.to_float),
    ("floor", math.floor, partial(operators.to_integer, "floor")),
    ("ceil", math.ceil, partial(operators.to_integer, "ceil")),
    ("trunc", math.trunc, partial(operators.to_integer, "trunc")),
    ("sym_sqrt", math.sqrt, partial(operators.float_function, "sqrt")),
    ("sym_log2", math.log2, partial(operators.float_function, "log2")),
]
