"""Rules that remove or shorten one division or remainder, given a prover for side conditions."""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.factoring import atoms_of, exact_quotient, factorize, long_division, split_by
from dimwise.expr.integers import gcd
from dimwise.expr.node import CONST, DIV, MOD, ONE, SUM, ZERO, Expr, constant
from dimwise.expr.polynomial import (
    Terms,
    add,
    affine,
    combination,
    content,
    multiply,
    scale,
    shift,
    subtract,
)
from dimwise.prove.rewrite import Rewriter
from dimwise.prove.trace import rule


def simplify_division(rules: Rewriter, e: Expr, *, reshape: bool) -> Expr:
    """One rewrite of a `DIV` or `MOD` node, or `e`. Rules that only `reshape` it are optional."""
    x, d = e.args[0], e.args[1]
    if not rules.is_nonnegative(d):
        return e
    whole = _linear_quotient(rules, x, d)
    if whole is not None:
        return rule("linear_quotient", e, whole if e.op == DIV else subtract(x, multiply(d, whole)))
    for unit in _units(x, d):
        # (g*y + r) // (g*m) == y // m and (g*y + r) % (g*m) == g*(y % m) + r, for 0 <= r < g
        y, rest = _split(x, unit)
        count = exact_quotient(d, unit)
        carry = None if count is None or y is ZERO else rules.known_quotient(rest, unit)
        if count is not None and carry is not None and rules.is_nonnegative(shift(unit, -1)):
            y = shift(y, carry)
            if e.op == DIV:
                return rule("cancel_unit", e, floordiv(y, count))
            low = combination(rest, 1, unit, -carry, 0)
            return rule("cancel_unit", e, add(multiply(unit, mod(y, count)), low))
    unnested = _unnest(rules, x, d) if reshape and e.op == DIV else None
    return e if unnested is None else rule("unnest_division", e, unnested)


def _linear_quotient(rules: Rewriter, x: Expr, d: Expr) -> Expr | None:
    """`x // d` without a division, where the coefficients' remainders never carry."""
    if d.op != CONST:
        return None
    if len(x.coefs) == 1:
        term = x.term(0)
        values = rules.ranges.of(term)
        if values.is_bounded() and values.hi == values.lo + 1:  # a line through two points
            low = (x.coefs[0] * values.lo + x.const) // d.const
            slope = (x.coefs[0] * values.hi + x.const) // d.const - low
            return affine(term, slope, low - slope * values.lo)
    if x.op != SUM:
        return None
    whole, rest = Terms(), Terms(x.const)
    for index, term in enumerate(x.args):
        coef = x.coefs[index]
        nearest = (coef + (d.const - 1) // 2) // d.const
        values = rules.ranges.of(term)
        if values.is_bounded() and values.hi == values.lo + 1:
            nearest = coef // d.const
        whole.add_term(term, nearest)
        rest.add_term(term, coef - nearest * d.const)
    quotient = whole.build()
    carry = None if quotient is ZERO else rules.known_quotient(rest.build(), d)
    return None if carry is None else shift(quotient, carry)


def _units(x: Expr, d: Expr) -> list[Expr]:
    """Proper factors that `d` shares with the stride of some atom of `x`."""
    if x.op != SUM:
        return []
    if d.op == CONST:
        numbers = {gcd(coef, d.const) for coef in x.coefs}
        numbers |= {gcd(a, b) for a in numbers for b in numbers}
        return [constant(number) for number in sorted(numbers, reverse=True) if number > 1]
    factors = factorize(d)
    units: dict[Expr, None] = {}
    for atom in atoms_of(x)[:16]:
        stride = split_by(x, atom, 1)[0]
        unit = constant(gcd(factors[0].const, gcd(content(stride), stride.const)))
        for factor in factors[1:]:
            left = exact_quotient(stride, factor)
            if left is not None:
                stride, unit = left, multiply(unit, factor)
        if unit is not ONE and unit is not d:
            units[unit] = None
    return list(units)


def _split(x: Expr, unit: Expr) -> tuple[Expr, Expr]:
    """`(y, r)` with `x == unit*y + r`."""
    if unit.op != CONST:
        return long_division(x, unit)
    whole, rest = Terms(), Terms(x.const)
    for index, term in enumerate(x.args):
        if x.coefs[index] % unit.const == 0:
            whole.add_term(term, x.coefs[index] // unit.const)
        else:
            rest.add_term(term, x.coefs[index])
    return whole.build(), rest.build()


def _unnest(rules: Rewriter, x: Expr, d: Expr) -> Expr | None:
    """Moves the division by `d > 0` inside a remainder or another division."""
    if x.op == MOD:  # y % (d*m) // d == y // d % m, for m > 0
        count = exact_quotient(x.args[1], d)
        if count is not None and rules.is_nonnegative(count):
            return mod(floordiv(x.args[0], d), count)
    elif x.op == SUM:  # (y//a + z) // d == (y + a*z) // (a*d)
        for index, term in enumerate(x.args):
            if term.op == DIV and x.coefs[index] == 1 and rules.is_nonnegative(term.args[1]):
                y, a = term.args[0], term.args[1]
                return floordiv(add(y, multiply(a, subtract(x, term))), multiply(a, d))
    return None


def halves(e: Expr) -> Expr:
    """The sum `e` with `(y + 1) // 2`, `(y + 1) % 2` and `y % 2` written through `y // 2`."""
    result = Terms(e.const)
    for index, term in enumerate(e.args):
        if (term.op == DIV or term.op == MOD) and term.args[1].const == 2 and not term.args[1].mask:
            x = term.args[0]
            y = shift(x, -x.const)
            half = floordiv(y, term.args[1])
            if x.const == 1:  # (y + 1) // 2 == y - y // 2
                half = subtract(y, half)
            term = half if term.op == DIV else add(x, scale(half, -2))
        result.add(term, e.coefs[index])
    return result.build()
