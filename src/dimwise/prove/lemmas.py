"""What an atom's definition says of it, as polynomials that are never negative."""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.integers import gcd
from dimwise.expr.node import CALL, CONST, DIV, GROUP, MAX, MIN, MOD, Expr
from dimwise.expr.polynomial import affine, combination, multiply, scale, shift, subtract
from dimwise.expr.traversal import symbols_of
from dimwise.prove.corners import is_at_least
from dimwise.prove.ranges import Ranges
from dimwise.prove.rounding import is_rounding, rounding_lemmas


def lemmas_of(ranges: Ranges, atom: Expr, beside: Expr) -> list[Expr]:
    """They hold wherever the facts do and the atom is defined.

    Of a long minimum or maximum, only operands that share a symbol with `beside` are used.
    """
    op, args = atom.op, atom.args
    if op == DIV:
        x, d = args[0], args[1]
        remainder = subtract(x, multiply(d, atom))
        values = ranges.of(mod(x, d))
        lemmas = _below_divisor(ranges, remainder, d)
        if values.has_lo:
            lemmas.append(shift(remainder, -values.lo))
        if values.has_hi:
            lemmas.append(affine(remainder, -1, values.hi))
        return lemmas
    if op == MOD:
        x, d = args[0], args[1]
        lemmas = _below_divisor(ranges, atom, d)
        if ranges.of(x).at_least(0) and ranges.of(d).at_least(0):
            lemmas.append(subtract(x, atom))
        gap = subtract(subtract(x, multiply(d, floordiv(x, d))), atom)
        return lemmas + [gap, scale(gap, -1)]
    if op == MIN or op == MAX:
        sign = 1 if op == MAX else -1
        if len(args) > 16:
            wanted = set(symbols_of(beside))
            args = [arg for arg in args if any(s in wanted for s in symbols_of(arg))]
        return [combination(atom, sign, arg, -sign, 0) for arg in args if arg.op != CONST]
    if op == GROUP:
        return [subtract(atom, args[0]), subtract(args[0], atom)]
    if is_rounding(atom):
        return rounding_lemmas(ranges, atom)
    return _call_lemmas(ranges, atom) if op == CALL else []


def between_quotients(p: Expr, q: Expr) -> list[Expr]:
    """Ties `(x + a) // d` to `(x + b) // e` without `x`, so that rounding can tighten the tie."""
    if q.op != DIV or q is p or p.mask != q.mask or p.args[1].op != CONST or q.args[1].op != CONST:
        return []
    gap, d, e = subtract(q.args[0], p.args[0]), p.args[1].const, q.args[1].const
    if gap.op != CONST or gcd(d, e) == 1:
        return []
    # This is the remainder of the second less that of the first.
    difference = combination(p, d, q, -e, gap.const)
    return [shift(difference, d - 1), affine(difference, -1, e - 1)]


def divisor_sign(ranges: Ranges, d: Expr) -> int:
    """1 or -1 for a divisor, which is not 0; 0 if unknown."""
    return 1 if is_at_least(ranges, d, 0) else -1 if ranges.of(d).at_most(0) else 0


def _below_divisor(ranges: Ranges, remainder: Expr, d: Expr) -> list[Expr]:
    """A remainder lies between 0 and a symbolic divisor, short of the divisor."""
    sign = 0 if d.op == CONST else divisor_sign(ranges, d)
    if sign == 0:
        return []
    lemmas = [combination(d, sign, remainder, -sign, -1)]
    if sign > 0 and not ranges.of(d).at_least(0):
        lemmas.append(remainder)
    return lemmas


def _call_lemmas(ranges: Ranges, atom: Expr) -> list[Expr]:
    if atom.name == "is_dense":
        return []
    a, b = atom.args[0], atom.args[1]
    if atom.name == "bit_and":
        return [subtract(x, atom) for x in atom.args if ranges.of(x).at_least(0)]
    if not ranges.of(b).at_least(0):
        return []
    if atom.name == "pow":
        return [combination(atom, 1, b, -1, -1)] if ranges.of(a).at_least(2) else []
    if not ranges.of(a).at_least(0):
        return []
    at_most_sum = subtract(combination(a, 1, b, 1, 0), atom)
    if atom.name == "bit_or":
        return [at_most_sum, subtract(atom, a), subtract(atom, b)]
    return [at_most_sum]
