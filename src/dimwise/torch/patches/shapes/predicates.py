"""Classifies a predicate by the comparisons that its caller wrote."""

import operator
from enum import Flag, auto
from functools import reduce
from typing import Any

import sympy

from dimwise.expr.node import BOOL, CONST, INT, MOD, Expr
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.sym_nodes import get_cached_expr


class Predicate(Flag):
    """The kinds of comparison in a predicate. Each kind includes its negation."""

    EMPTY = auto()
    """`x == 0` or `x > 0`."""
    UNIT = auto()
    """`x == 1` or `x > 1`."""
    REMAINDER = auto()
    """`x % k == 0`: a test of alignment, or of emptiness where a size is itself a remainder."""
    EQUALITY = auto()
    """Any other `x == y`."""
    ORDER = auto()
    """Any other `x < y`."""
    OTHER = auto()
    """A comparison of floats or of booleans."""


_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONNECTIVES = (operator.and_, operator.or_, operator.not_)
_SMALL_SIZES = {0: Predicate.EMPTY, 1: Predicate.UNIT}


def _classify_comparison(relation: Any, left: Expr, right: Expr) -> Predicate:
    """Returns the kind of `relation(left, right)`, where `relation` is from `operator`."""
    if left.sort != INT or right.sort != INT:
        return Predicate.OTHER
    is_equation = relation is operator.eq or relation is operator.ne
    general_kind = Predicate.EQUALITY if is_equation else Predicate.ORDER
    is_reflected = left.op == CONST
    value, limit = (right, left) if is_reflected else (left, right)
    if limit.op != CONST:
        return general_kind
    # `x < 2` and `x >= 2` separate the same values as `x <= 1`.
    is_exclusive = not is_equation and (relation in (operator.lt, operator.ge)) != is_reflected
    kind = _SMALL_SIZES.get(limit.const - is_exclusive, general_kind)
    return Predicate.REMAINDER if kind is Predicate.EMPTY and value.op == MOD else kind


def classify_expression(adapter: ShapeEnvAdapter, predicate: Any) -> Predicate:
    """Returns the kinds of the comparisons in the sympy `predicate`, which `adapter` can read."""
    kinds = Predicate(0)
    for relation in predicate.atoms(sympy.Rel):
        left, right = adapter.read_sympy(relation.lhs), adapter.read_sympy(relation.rhs)
        if left is None or right is None:
            return Predicate.OTHER
        kinds |= _classify_comparison(_RELATIONS[relation.rel_op], left.node, right.node)
    return kinds


def classify_node(node: Any) -> Predicate:
    """Returns the kinds of the comparisons that built the boolean SymNode `node`.

    The operands decide, because the normal form does not: `n - 63 == 1` becomes `n == 64`.
    """
    cached = get_cached_expr(node)
    if cached is None or cached.node.sort != BOOL:
        return Predicate.OTHER
    if cached.current.node.op == CONST:
        return Predicate(0)
    if node.operation is None:
        return classify_expression(cached.adapter, node.expr)
    function, *operands = node.operation
    if function in _CONNECTIVES:
        return reduce(operator.or_, map(classify_node, operands))
    if function not in _RELATIONS.values():
        return Predicate.OTHER
    return _classify_comparison(function, *(operand.term.current.node for operand in operands))
