"""Floor division and remainder. Each rule here holds for all operands with a non-zero divisor."""

from typing import Final

from dimwise.errors import DivisionByZeroError
from dimwise.expr.factoring import all_negative, exact_quotient, factorize, long_division
from dimwise.expr.integers import gcd
from dimwise.expr.node import CONST, DIV, MOD, ONE, REMAINDER, SUM, ZERO, Expr, atom, constant
from dimwise.expr.polynomial import (
    Terms,
    add,
    affine,
    combination,
    content,
    factors_of,
    multiply,
    product,
    scale,
    shrink,
    subtract,
)

# Rules call constructors on operands' operands. Past these sizes they stop, to bound the work.
_MAX_RULE_DEPTH: Final = 24
_MAX_MERGED_DIVISOR: Final = 1 << 4096


def floordiv(x: Expr, d: Expr) -> Expr:
    x, d = tidy(x), tidy(d)
    if d.op == CONST:
        return _divide_by_constant(x, d.const)
    if x is ZERO:
        return ZERO
    common, x_rest, d_rest = _cancel(x, d)
    if common is not ONE:  # (g*x) // (g*d) == x // d
        return floordiv(x_rest, d_rest)
    quotient, rest = long_division(x, d)
    if quotient is not ZERO:  # (q*d + r) // d == q + r//d
        return add(quotient, floordiv(rest, d))
    return atom(DIV, [x, d])


def ceildiv(x: Expr, d: Expr) -> Expr:
    return scale(floordiv(scale(x, -1), d), -1)


def mod(x: Expr, d: Expr) -> Expr:
    x, d = tidy(x), tidy(d)
    if d.op == CONST:
        return _remainder_by_constant(x, d.const)
    if x is ZERO:
        return ZERO
    common, x_rest, d_rest = _cancel(x, d)
    if common is not ONE:  # (g*x) % (g*d) == g*(x % d)
        return multiply(common, mod(x_rest, d_rest))
    rest = _drop_inner_remainders(long_division(x, d)[1], d)  # (q*d + r) % d == r % d
    return atom(MOD, [x, d]) if rest is x else mod(rest, d)


def _divide_by_constant(x: Expr, d: int) -> Expr:
    if d == 0:
        raise DivisionByZeroError("division by zero")
    if x.op == CONST:
        return constant(x.const // d)
    if d < 0:
        return floordiv(scale(x, -1), constant(-d))
    common = gcd(content(x), d)
    if common > 1 or d == 1:  # (g*x + r) // (g*d) == (x + r//g) // d
        return shrink(x, d) if common == d else floordiv(shrink(x, common), constant(d // common))
    if x.op == SUM:
        whole, rest = Terms(x.const // d), Terms(x.const % d)
        for index in range(len(x.args)):
            coef = x.coefs[index]
            if coef % d == 0:
                whole.add_term(x.args[index], coef // d)
            else:
                rest.add_term(x.args[index], coef)
        if whole.terms or whole.const != 0:  # (q*d + r) // d == q + r//d
            whole.add(floordiv(rest.build(), constant(d)), 1)
            return whole.build()
        if all_negative(x):  # x // d == -((d - 1 - x) // d), for d > 0
            return scale(floordiv(affine(x, -1, d - 1), constant(d)), -1)
    inner = x.term(0)
    if inner.op == DIV and len(x.coefs) == 1 and x.coefs[0] == 1:
        y, a = inner.args[0], inner.args[1]
        if a.const < _MAX_MERGED_DIVISOR:  # (y//a + c) // d == (y + a*c) // (a*d), for d > 0
            return floordiv(combination(y, 1, a, x.const, 0), scale(a, d))
    return atom(DIV, [x, constant(d)])


def _remainder_by_constant(x: Expr, d: int) -> Expr:
    if d == 0:
        raise DivisionByZeroError("remainder by zero")
    if x.op == CONST:
        return constant(x.const % d)
    if d < 0:
        return scale(mod(scale(x, -1), constant(-d)), -1)
    common = gcd(content(x), d)
    if common == d:
        return constant(x.const % d)
    if common > 1:  # (g*x + r) % (g*d) == g*((x + r//g) % d) + r%g
        return affine(mod(shrink(x, common), constant(d // common)), common, x.const % common)
    divisor = constant(d)
    rest = x
    if x.op == SUM:
        reduced = Terms(x.const % d)
        for index in range(len(x.args)):
            coef = x.coefs[index]
            # Signs are kept: they tell a reader, and a C printer, whether x can be negative.
            reduced.add_term(x.args[index], coef % d if coef > 0 or d == 2 else -(-coef % d))
        rest = reduced.build()
    rest = _drop_inner_remainders(rest, divisor)
    return atom(MOD, [x, divisor]) if rest is x else mod(rest, divisor)


def _drop_inner_remainders(x: Expr, d: Expr) -> Expr:
    """Modulo `d`, the term `c*(y % m)` is `c*y` if `d` divides `c*m`."""
    if not x.flags & REMAINDER or x.depth > _MAX_RULE_DEPTH:
        return x
    result = Terms(x.const)
    for index in range(len(x.coefs)):
        term, coef = x.term(index), x.coefs[index]
        if term.op == MOD and exact_quotient(scale(term.args[1], coef), d) is not None:
            term = term.args[0]
        result.add(term, coef)
    return result.build()


def _cancel(x: Expr, d: Expr) -> tuple[Expr, Expr, Expr]:
    """`(g, x/g, d/g)` for a common factor `g`, signed so that `d/g` does not look negative."""
    number = gcd(gcd(content(x), x.const), gcd(content(d), d.const))
    if d.const <= 0 and all_negative(d):
        number = -number
    if number != 1:
        return constant(number), shrink(x, number), shrink(d, number)
    if x.mask & d.mask != 0:
        for factor in factorize(d)[1:]:
            x_rest = exact_quotient(x, factor)
            if x_rest is not None:
                d_rest = exact_quotient(d, factor)
                if d_rest is not None:
                    return factor, x_rest, d_rest
    return ONE, x, d


def expand_remainders(e: Expr) -> Expr:
    """The polynomial `e` with each atom `x % d` written as `x - d*(x // d)`."""
    if not e.flags & REMAINDER or e.depth > _MAX_RULE_DEPTH:
        return e
    result = e.cached_rewrite
    if result is None:
        if e.op == MOD:
            x, d = e.args[0], e.args[1]
            result = subtract(expand_remainders(x), multiply(expand_remainders(d), floordiv(x, d)))
        elif e.op == SUM:
            terms = Terms(e.const)
            for index in range(len(e.args)):
                terms.add(expand_remainders(e.args[index]), e.coefs[index])
            result = terms.build()
        else:
            result = product([expand_remainders(factor) for factor in factors_of(e)])
        e.cached_rewrite = result
    return result


def tidy(e: Expr) -> Expr:
    """`e` without remainders, if that is shorter: `n + -n % 8` is `8*((n + 7) // 8)`."""
    if not e.flags & REMAINDER or len(e.coefs) < 2:
        return e
    expanded = expand_remainders(e)
    return expanded if len(expanded.coefs) < len(e.coefs) else e
