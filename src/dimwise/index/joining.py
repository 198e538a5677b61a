"""Rejoins the digits of a number that a sum has taken apart."""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.factoring import atoms_of, split_by
from dimwise.expr.functions import is_division
from dimwise.expr.node import CONST, DIV, MOD, REMAINDER, ZERO, Expr
from dimwise.expr.polynomial import add, has_term, multiply, subtract, terms_of
from dimwise.expr.traversal import postorder
from dimwise.prove.rewrite import Rewriter
from dimwise.prove.trace import rule


def count_divisions(e: Expr) -> int:
    """The number of distinct divisions and remainders that it takes to compute `e`."""
    count = 0
    if e.depth > 0:
        for node in postorder([e], _has_operands):
            if is_division(node):
                count += 1
    return count


def _has_operands(e: Expr) -> bool:
    return e.depth > 0


def join_digits(rules: Rewriter, e: Expr, *, absorb: bool) -> Expr:
    """One join in the sum `e`, or `e` itself.

    With `absorb`, a remainder also goes if its quotient is there with a stride to spare:
    `32*(x//31) + x%31` is `x + x//31`.
    """
    if not e.flags & REMAINDER:
        return e
    atoms = [atom for atom in atoms_of(e) if atom.op == DIV or atom.op == MOD]
    if not 1 < len(atoms) <= 64:
        return e
    for low in atoms:
        if low.op == MOD:
            for x in _dividends(low, atoms):
                joined = _join(rules, e, low, x, atoms, absorb=absorb)
                if joined is not e:
                    return rule("join_digits", e, joined)
    return e


def _dividends(low: Expr, atoms: list[Expr]) -> list[Expr]:
    """The numbers with the remainder `low`: its own may have lost multiples of the base."""
    own, base = low.args[0], low.args[1]
    found = [own]
    for high in atoms:
        for term in [high] if high.op == DIV else terms_of(high.args[0]):
            if term.op == DIV and term.args[1] is base and term.args[0] is not own:
                if term.mask & own.mask != 0 and mod(term.args[0], base) is low:
                    found.append(term.args[0])
    return found


def _join(rules: Rewriter, e: Expr, low: Expr, x: Expr, atoms: list[Expr], *, absorb: bool) -> Expr:
    """Joins `low`, which is `x % a`, with the digit above it."""
    base = low.args[1]
    quotient = floordiv(x, base)
    if x.op == DIV and base.op != CONST and rules.is_nonnegative(base):
        quotient = floordiv(x.args[0], multiply(x.args[1], base))
    for high in atoms:
        if high is low or not _shares_term(quotient, high if high.op == DIV else high.args[0]):
            continue
        stride, rest = split_by(e, low, 1)
        carried = multiply(stride, base)
        if high.op == DIV:  # x % a == x - a*(x // a)
            joined = add(rest, subtract(multiply(stride, x), multiply(carried, quotient)))
            spare = split_by(joined, high, 1)[0]
            if spare is ZERO or (
                absorb and len(joined.coefs) <= len(e.coefs) and rules.is_nonnegative(spare)
            ):
                return joined
            continue
        # x % a + a*((x//a + z) % b) == (x + a*z) % (a*b), for b > 0
        high_stride, rest = split_by(rest, high, 1)
        extra, count = subtract(high.args[0], quotient), high.args[1]
        if high_stride is carried and not _shares_term(quotient, extra):
            if rules.is_nonnegative(count):
                whole = mod(add(x, multiply(base, extra)), multiply(base, count))
                return add(rest, multiply(stride, whole))
    return e


def _shares_term(quotient: Expr, p: Expr) -> bool:
    """Whether a division among the terms of `quotient` is a term of `p` too."""
    for own in terms_of(quotient):
        if own.op == DIV and has_term(p, own):
            return True
    return False
