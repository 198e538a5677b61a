"""Where an expression has a value. The engine's answers say nothing about other points."""

from dimwise.expr.functions import FUNCTIONS
from dimwise.expr.infix import NOT_EQUAL
from dimwise.expr.logic import all_of, any_of, negation, select
from dimwise.expr.node import AND, CALL, DIV, MOD, OR, PARTIAL, TRUE, WHERE, ZERO, Expr
from dimwise.expr.operators import binary
from dimwise.expr.traversal import postorder


def defined(e: Expr) -> Expr:
    """The predicate under which `e` has a value, barring overflow, infinities and NaN."""
    if not e.flags & PARTIAL:
        return TRUE
    found: dict[Expr, Expr] = {}
    for node in postorder([e], lambda inner: inner.flags & PARTIAL != 0):
        found[node] = _defined(node, [found.get(arg, TRUE) for arg in node.args])
    return found[e]


def requirements(e: Expr) -> list[Expr]:
    """The parts of `defined(e)`. Each has a value where those before it hold."""
    whole = defined(e)
    return whole.args if whole.op == AND else [] if whole is TRUE else [whole]


def _defined(node: Expr, operands: list[Expr]) -> Expr:
    op = node.op
    if op == WHERE:
        return all_of([operands[0], select(node.args[0], operands[1], operands[2])])
    if op == AND or op == OR:
        later = TRUE
        for index in range(len(operands) - 1, -1, -1):
            stops = node.args[index] if op == OR else negation(node.args[index])
            later = all_of([operands[index], any_of([stops, later])])
        return later
    domain = FUNCTIONS[node.name].domain if op == CALL else None
    if op == DIV or op == MOD:
        domain = 1, NOT_EQUAL
    if domain is not None:
        operands.append(binary(domain[1], node.args[domain[0]], ZERO))
    return all_of(operands)
