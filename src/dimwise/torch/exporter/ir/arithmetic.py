"""Conditions and choices as integer arithmetic, which every runtime has, and its evaluation."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

import dimwise as dw
from dimwise import Expr
from dimwise.expr import node as ops
from dimwise.expr.logic import is_comparison
from dimwise.expr.operators import as_expr
from dimwise.expr.substitution import rebuild
from dimwise.expr.traversal import postorder
from dimwise.torch.domain.size_set import SizeSet

type Apply = Callable[..., Any]
"""Applies a function of SymInts to operands: at once, or as a node of a graph."""

_sym_sqrt: Any = vars(torch)["sym_sqrt"]
_OPERATORS = "add sub mul floordiv mod truediv pow neg pos eq ne lt le gt ge and_ or_"
ON_EXPRESSIONS: dict[Any, Any] = {
    **{function: function for function in map(vars(operator).get, _OPERATORS.split())},
    **{function: function for function in (math.floor, math.ceil, math.trunc, round, abs)},
    torch.sym_int: math.trunc,
    torch.sym_float: dw.to_float,
    torch.sym_max: dw.max,
    torch.sym_min: dw.min,
    torch.sym_ite: dw.where,
    torch.sym_not: operator.invert,
    torch.sym_sum: dw.sum,
    _sym_sqrt: dw.sqrt,
}
"""What each of a graph's functions of sizes is for the engine."""

_FOLDS: dict[int, Any] = {
    ops.PRODUCT: operator.mul,
    ops.GROUP: None,
    ops.DIV: operator.floordiv,
    ops.MOD: operator.mod,
    ops.MIN: torch.sym_min,
    ops.MAX: torch.sym_max,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
}
_COMPARISONS = {ops.GE: operator.ge, ops.LE: operator.le, ops.EQ: operator.eq, ops.NE: operator.ne}
_CALLS: dict[str, Any] = {
    **{f"f{name}": getattr(operator, name) for name in "add sub mul floordiv mod neg".split()},
    **{f"f{name}": getattr(operator, name) for name in "pow lt le eq".split()},
    "pow": operator.pow,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "float": torch.sym_float,
    "exact": operator.pos,
    "truediv": operator.truediv,
    "fdiv": operator.truediv,
    "fabs": abs,
    "fmin": torch.sym_min,
    "fmax": torch.sym_max,
    "sqrt": _sym_sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "round_decimal": round,
}


def compute_expression(expression: Expr, known: dict[Expr, Any], call: Apply) -> Any:
    """Returns `expression`, computed with `call`. `known` has the symbols, and gains each part."""
    for part in postorder([expression], lambda part: part not in known):
        if part not in known:
            known[part] = _compute_operation(part, [known[arg] for arg in part.args], call)
    return known[expression]


def _compute_operation(e: Expr, args: list[Any], call: Apply) -> Any:
    """Returns the outermost operation of `e` on the computed `args`, applied with `call`."""
    if e.op == ops.CONST:
        return e.constant()
    if e.op == ops.SUM:
        terms = [a if c == 1 else call(operator.mul, a, c) for a, c in zip(args, e.coefs)]
        return reduce(lambda a, b: call(operator.add, a, b), terms + [e.const] * bool(e.const))
    if e.op in _FOLDS:
        return reduce(lambda a, b: call(_FOLDS[e.op], a, b), args)
    if e.op in _COMPARISONS:
        return call(_COMPARISONS[e.op], args[0], e.const)
    if e.op == ops.CALL:
        return call(_CALLS[e.name], *args)
    return call(torch.sym_ite if e.op == ops.WHERE else torch.sym_not, *args)


def compute_violation(predicate: Expr, space: SizeSet) -> Expr:
    """Returns an integer that is 0 where `predicate` holds, and positive elsewhere in `space`."""
    if predicate.op in (ops.AND, ops.OR):
        parts = [compute_violation(part, space) for part in predicate.args]
        result = dw.sum(parts) if predicate.op == ops.AND else dw.min(parts)
    elif not is_comparison(predicate):
        result = dw.where(predicate, 0, 1)
    else:
        gap = avoid_zero_divisors(predicate.args[0], space) - predicate.const
        if predicate.op in (ops.GE, ops.LE):
            result = dw.max(-gap if predicate.op == ops.GE else gap, 0)
        else:
            result = gap if space.can_prove(gap >= 0) else dw.max(gap, -gap)
            result = result if predicate.op == ops.EQ else dw.max(1 - result, 0)
    return as_expr(result)


def avoid_zero_divisors(expression: Expr, space: SizeSet) -> Expr:
    """Returns `expression` wherever that is defined in `space`, and some value elsewhere."""
    if space.can_prove_defined(expression):
        return expression
    args = [avoid_zero_divisors(arg, space) for arg in expression.args]
    if expression.op in (ops.DIV, ops.MOD):
        divisor = args[1]
        is_zero = dw.max(1 - dw.max(divisor, -divisor), 0)
        args[1] = dw.max(divisor, 1) if space.can_prove(divisor >= 0) else divisor + is_zero
    return rebuild(expression, args)


def select_size(test: Expr, if_true: Expr, if_false: Expr, space: SizeSet) -> Expr:
    """Returns `if_true if test else if_false` as integer arithmetic that is defined in `space`."""
    if_true, if_false = (avoid_zero_divisors(size, space) for size in (if_true, if_false))
    result: Expr = if_true + (if_false - if_true) * dw.min(compute_violation(test, space), 1)
    return space.simplify_expression(result)


def is_decided_above_one(predicate: Expr, space: SizeSet) -> bool:
    """Returns whether torch's "a size is at least 2" decides part of `predicate` in `space`."""
    large = space.create_subset(*(s >= 2 for s in predicate.free_symbols if s in space.ranges))
    parts = [part for part in postorder([predicate]) if is_comparison(part)]
    return any(large.can_prove(part) or large.can_prove(~part) for part in parts)


def is_rounded_float(expression: Expr) -> bool:
    """Returns whether `expression` is an integer that is computed directly from a float."""
    return expression.sort == ops.INT and any(arg.sort == ops.FLOAT for arg in expression.args)
