"""Integer comparisons, the connectives and `where`. Negations are pushed down to the leaves."""

from weakref import ref

from dimwise.expr.integers import mul
from dimwise.expr.node import (
    AND,
    BOOL,
    CONST,
    DIV,
    EQ,
    FALSE,
    GE,
    INT,
    LE,
    NE,
    NO_COEFS,
    NOT,
    OR,
    PARTIAL,
    TRUE,
    UNIT_COEFS,
    WHERE,
    Expr,
    boolean,
    hash_of,
    intern,
)
from dimwise.expr.polynomial import combination, key_of, key_scale, subtract
from dimwise.expr.traversal import SHALLOW, postorder


def _comparison(op: int, key: Expr, bound: int) -> Expr:
    return intern(op, BOOL, [key], NO_COEFS, bound, "")


def at_least(e: Expr, bound: int) -> Expr:
    """`e >= bound`."""
    return _inequality(e, 1, bound)


def at_most(e: Expr, bound: int) -> Expr:
    """`e <= bound`."""
    return _inequality(e, -1, -bound)


def _inequality(e: Expr, sign: int, bound: int) -> Expr:
    """`sign*e >= bound`."""
    while e.op != CONST:
        factor = mul(sign, key_scale(e))
        sign, bound = (1 if factor > 0 else -1), -((mul(sign, e.const) - bound) // abs(factor))
        e = key_of(e)
        if e.op != DIV or e.args[1].op != CONST:
            return _comparison(GE, e, bound) if sign > 0 else _comparison(LE, e, -bound)
        # For d > 0: x//d >= c is x >= c*d, and x//d <= c is x <= c*d + d - 1.
        d = e.args[1].const
        bound = bound * d if sign > 0 else bound * d - d + 1
        e = e.args[0]
    return boolean(sign * e.const >= bound)


def equals(e: Expr, value: int) -> Expr:
    """`e == value`."""
    if e.op == CONST:
        return boolean(e.const == value)
    factor = key_scale(e)
    if (value - e.const) % factor != 0:
        return FALSE
    return _comparison(EQ, key_of(e), (value - e.const) // factor)


def equal(a: Expr, b: Expr) -> Expr:
    return equals(a, b.const) if b.op == CONST else equals(subtract(a, b), 0)


def less_equal(a: Expr, b: Expr, gap: int = 0) -> Expr:
    """`a + gap <= b`."""
    if b.op == CONST:
        return at_most(a, b.const - gap)
    if a.op == CONST:
        return at_least(b, a.const + gap)
    return at_least(combination(b, 1, a, -1, 0), gap)


def less(a: Expr, b: Expr) -> Expr:
    return less_equal(a, b, 1)


def compare(op: int, e: Expr, bound: int) -> Expr:
    """`e` compared with `bound` by `GE`, `LE`, `EQ` or `NE`."""
    if op == GE:
        return at_least(e, bound)
    if op == LE:
        return at_most(e, bound)
    return equals(e, bound) if op == EQ else negation(equals(e, bound))


def is_comparison(e: Expr) -> bool:
    op = e.op
    return op == GE or op == LE or op == EQ or op == NE


def negation(p: Expr) -> Expr:
    op = p.op
    if op == GE:
        return _comparison(LE, p.args[0], p.const - 1)
    if op == LE:
        return _comparison(GE, p.args[0], p.const + 1)
    if op == EQ or op == NE:
        return _comparison(NE if op == EQ else EQ, p.args[0], p.const)
    if op == CONST:
        return boolean(p is FALSE)
    if op == NOT:
        return p.args[0]
    if op != AND and op != OR:
        return intern(NOT, BOOL, [p], NO_COEFS, 0, "")
    if p.depth > SHALLOW and _is_unnegated_connective(p):
        # The list keeps each negation alive until the ones above it are built.
        negated = [_negate_connective(inner) for inner in postorder([p], _is_unnegated_connective)]
        if negated:
            return negated[-1]
    return _negate_connective(p)


def _known_negation(p: Expr) -> Expr | None:
    """It is held weakly, as its own negation is `p`."""
    known = p.cached_negation
    return None if known is None else known()


def _is_unnegated_connective(p: Expr) -> bool:
    return (p.op == AND or p.op == OR) and _known_negation(p) is None


def _negate_connective(p: Expr) -> Expr:
    result = _known_negation(p)
    if result is None:
        result = connective(OR if p.op == AND else AND, [negation(arg) for arg in p.args])
        p.cached_negation = ref(result)
    return result


def connective(op: int, operands: list[Expr]) -> Expr:
    """The `AND` or `OR` of predicates.

    Operands that may be undefined come last and keep their order, as earlier ones may guard them.
    """
    decisive = FALSE if op == AND else TRUE
    seen: set[Expr] = set()
    total: list[Expr] = []
    partial: list[Expr] = []
    for operand in operands:
        if operand is decisive:
            return decisive
        for arg in operand.args if operand.op == op else [operand]:
            if arg.op != CONST and arg not in seen:
                seen.add(arg)
                (partial if arg.flags & PARTIAL else total).append(arg)
    args = (sorted(total, key=hash_of) if len(total) > 1 else total) + partial
    if len(args) < 2:
        return args[0] if args else negation(decisive)
    return intern(op, BOOL, args, NO_COEFS, 0, "")


def all_of(operands: list[Expr]) -> Expr:
    return connective(AND, operands)


def any_of(operands: list[Expr]) -> Expr:
    return connective(OR, operands)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a if condition else b`, for branches of one sort."""
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a.sort == BOOL:
        return any_of([all_of([condition, a]), all_of([negation(condition), b])])
    if condition.op == NE or condition.op == LE or condition.op == NOT:
        condition, a, b = negation(condition), b, a
    return intern(
        WHERE, a.sort, [condition, a, b], UNIT_COEFS if a.sort == INT else NO_COEFS, 0, ""
    )
