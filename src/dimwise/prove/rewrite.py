"""Rewrites an expression into a smaller one that is equal under the facts, wherever defined.

The prover's rewriter settles side conditions from ranges alone. The simplifier extends it with a
stronger `is_nonnegative` and with more rules.
"""

from typing import Final

from dimwise.errors import DivisionByZeroError, LimitError, UndefinedError
from dimwise.expr.division import floordiv, mod, tidy
from dimwise.expr.extrema import extremum
from dimwise.expr.factoring import common_atoms, exact_quotient, split_by
from dimwise.expr.logic import compare, is_comparison
from dimwise.expr.node import (
    BOOL,
    CALL,
    CONST,
    DIV,
    EQ,
    GE,
    GROUP,
    INT,
    LE,
    MAX,
    MIN,
    MOD,
    NONLINEAR,
    ONE,
    PRODUCT,
    SUM,
    SYMBOL,
    TRUE,
    WHERE,
    Expr,
    boolean,
    constant,
)
from dimwise.expr.polynomial import (
    add,
    affine,
    combination,
    factors_of,
    multiply,
    scale,
    shift,
    subtract,
)
from dimwise.expr.substitution import rebuild
from dimwise.expr.traversal import SHALLOW, deep_operands
from dimwise.prove.corners import corner_range_toward, is_at_least
from dimwise.prove.interval import magnitude
from dimwise.prove.ranges import UNKNOWN, YES, Ranges
from dimwise.prove.rounding import as_integer_arithmetic, is_rounding
from dimwise.prove.trace import rule

_MAX_PAIRWISE: Final = 8
_MAX_NESTING: Final = 100


def _holds_divisor(term: Expr, d: Expr) -> bool:
    """Whether a term may hold a symbol of `d` besides its quotient by `d`."""
    others = 0
    for factor in factors_of(term):
        others += factor.mask & d.mask != 0
    return others > 1


class Rewriter:
    def __init__(self, ranges: Ranges, solved: dict[Expr, Expr]) -> None:
        self.ranges = ranges
        self.solved = solved
        self.done: dict[Expr, Expr] = {}
        self.nesting = 0

    def is_nonnegative(self, p: Expr) -> bool:
        return is_at_least(self.ranges, p, 0)

    def rewrite(self, e: Expr) -> Expr:
        if e.op == CONST:
            return e
        if e.op == SYMBOL:
            if e.sort != INT:
                return e
            values = self.ranges.of(e)
            if values.is_point():
                return rule("single_value", e, constant(values.lo))
            if not self.solved or e not in self.solved:
                return e
        result = self.done.get(e)
        if result is not None:
            return result
        if self.nesting > _MAX_NESTING:
            return e
        if e.depth > SHALLOW:
            for operand in deep_operands(e, self.done):
                self.rewrite(operand)
        self.done[e] = e  # rules that lead back here stop
        self.nesting += 1
        try:
            result = self._step(e)
        except DivisionByZeroError, UndefinedError, LimitError:
            # `e` is never defined, or a rule's result is past a limit.
            result = e
        finally:
            self.nesting -= 1
        self.done[e] = result
        return result

    def _step(self, e: Expr) -> Expr:
        if e.op == SYMBOL:
            return self.rewrite(rule("solved_equality", e, self.solved[e]))
        if e.op == GROUP:
            return e
        if e.sort == INT:
            values = self.ranges.of(e)
            if values.is_point():
                return rule("single_value", e, constant(values.lo))
        elif e.sort == BOOL:
            answer = self.ranges.truth(e)
            if answer != UNKNOWN:
                return rule("truth_by_ranges", e, boolean(answer == YES))
        result = self.unfold(e)
        return e if result is e else self.rewrite(result)

    def unfold(self, e: Expr) -> Expr:
        """One rewrite that does not rely on what is known of `e` itself."""
        result = self.rewrite_operands(e)
        return self.apply_rules(e) if result is e else result

    def rewrite_operands(self, e: Expr) -> Expr:
        if e.op == WHERE:
            condition = self.rewrite(e.args[0])
            if condition.op == CONST:
                return rule("known_branch", e, e.args[1] if condition is TRUE else e.args[2])
        changed: list[Expr] | None = None
        for index, arg in enumerate(e.args):
            inner = arg.args[0] if arg.op == GROUP else arg
            new = self.rewrite(inner)
            if new is not inner:
                if changed is None:
                    changed = e.args.copy()
                changed[index] = new
        return e if changed is None else rebuild(e, changed)

    def apply_rules(self, e: Expr) -> Expr:
        """One rewrite of a node whose operands are finished, or `e` itself."""
        op = e.op
        if op == SUM:
            shorter = rule("expand_remainders", e, tidy(e))
            return rule("fold_quotients", e, self._fold_quotients(e)) if shorter is e else shorter
        if op == DIV or op == MOD:
            return self._division(e)
        if op == MIN or op == MAX:
            return rule("drop_beaten_operands", e, self._extremum(e))
        if is_comparison(e):
            return self._comparison(e)
        if is_rounding(e):
            return rule("exact_rounding", e, as_integer_arithmetic(self.ranges, e))
        return (
            rule("dense_strides", e, self._dense(e)) if op == CALL and e.name == "is_dense" else e
        )

    def _fold_quotients(self, e: Expr) -> Expr:
        """`d*(x//d)` is `x - x%d`, which is used if it is shorter or the remainder is known."""
        for index, term in enumerate(e.args):
            if term.depth == 0 or (term.depth == 1 and term.op == PRODUCT):  # only symbols
                continue
            for atom in factors_of(term):
                if atom.op != DIV:
                    continue
                x, d = atom.args[0], atom.args[1]
                if e.coefs[index] % d.const != 0 if d.op == CONST else not _holds_divisor(term, d):
                    continue
                slope, rest = split_by(e, atom, 1)
                count = exact_quotient(slope, d)
                if count is None:
                    continue
                remainder = mod(x, d)
                values = self.ranges.of(remainder)
                if values.is_point():
                    return add(rest, multiply(count, shift(x, -values.lo)))
                result = add(rest, multiply(count, subtract(x, remainder)))
                if len(result.coefs) < len(e.coefs):
                    return result
        return e

    def _division(self, e: Expr) -> Expr:
        x, d = e.args[0], e.args[1]
        if e.op == DIV and x.op == DIV and self.is_nonnegative(d):
            # (y//a)//d == y//(a*d), for d > 0
            return rule("merge_quotients", e, floordiv(x.args[0], multiply(x.args[1], d)))
        whole = self.known_quotient(x, d)
        if whole is None:
            return e
        result = constant(whole) if e.op == DIV else combination(x, 1, d, -whole, 0)
        return rule("known_quotient", e, result)

    def known_quotient(self, x: Expr, d: Expr) -> int | None:
        """`q` if `q*d <= x < (q + 1)*d`."""
        values, divisors = self.ranges.of(x), self.ranges.of(d)
        if not divisors.at_least(0):
            return None
        if d.op == CONST:
            if values.is_bounded() and values.lo // d.const == values.hi // d.const:
                return values.lo // d.const
            return None
        if self.is_nonnegative(combination(d, 1, x, -1, -1)):
            if self.is_nonnegative(x):
                return 0
            if values.at_most(-1) and self.is_nonnegative(add(x, d)):
                return -1
        return None

    def _extremum(self, e: Expr) -> Expr:
        """Drops each operand that another always beats or equals."""
        sign = 1 if e.op == MAX else -1
        args = e.args
        if len(args) > _MAX_PAIRWISE:
            # Compare with the one operand whose range promises most.
            champion, best = args[0], None
            for arg in args:
                values = self.ranges.of(arg)
                if values.has_lo if sign > 0 else values.has_hi:
                    end = values.lo if sign > 0 else -values.hi
                    if best is None or end > best:
                        champion, best = arg, end
            kept = [a for a in args if a is champion or not self._within(a, sign, best)]
        else:
            kept = []
            for index, arg in enumerate(args):
                for other in kept + args[index + 1 :]:
                    if self.is_nonnegative(combination(other, sign, arg, -sign, 0)):
                        break
                else:
                    kept.append(arg)
        return e if len(kept) == len(args) else extremum(e.op, kept)

    def _within(self, e: Expr, sign: int, end: int | None) -> bool:
        values = self.ranges.of(e)
        return end is not None and (values.at_most(end) if sign > 0 else values.at_least(-end))

    def _comparison(self, p: Expr) -> Expr:
        key, op = p.args[0], p.op
        is_order = op == GE or op == LE
        if key.flags & NONLINEAR:
            values = corner_range_toward(self.ranges, key, p.const - (op == GE))
            answer = self.ranges.compare(op, key, values, p.const)
            if answer != UNKNOWN:
                return rule("corner_bounds", p, boolean(answer == YES))
            if not is_order and p.const != 0:  # a product is 0, or as large as each of its factors
                for factor in common_atoms(key):
                    if magnitude(self.ranges.of(factor)).at_least(abs(p.const) + 1):
                        return rule("large_factor", p, boolean(op != EQ))
            # A sign test is unchanged by a positive factor, and a zero test by a non-zero one.
            if p.const == 0 or (op == GE and p.const == 1) or (op == LE and p.const == -1):
                for factor in common_atoms(key):
                    if self.ranges.of(factor).at_least(1) or (
                        not is_order and self.ranges.is_nonzero(factor)
                    ):
                        rest = split_by(key, factor, 1)[0]
                        return rule("cancel_factor", p, compare(op, rest, p.const))
        elif (key.op == MIN or key.op == MAX) and key.args[0].op == CONST:
            # A constant operand that lies beyond the bound never settles the comparison.
            limit, bound = key.args[0].const, p.const
            if key.op == MAX:
                is_idle = limit < bound or (limit == bound and op == LE)
            else:
                is_idle = limit > bound or (limit == bound and op == GE)
            if is_idle:
                return rule("idle_constant", p, compare(op, extremum(key.op, key.args[1:]), bound))
        elif key.op == DIV and is_order and self.is_nonnegative(key.args[1]):
            # For d > 0: x//d >= c is x >= c*d, and x//d <= c is x < (c + 1)*d.
            x, d = key.args[0], key.args[1]
            steps, bound = (p.const, 0) if op == GE else (p.const + 1, -1)
            return rule("compare_quotient", p, compare(op, subtract(x, scale(d, steps)), bound))
        return p

    def _dense(self, e: Expr) -> Expr:
        """1 if all sizes are positive and each stride is the product of the sizes before it."""
        rank = len(e.args) // 2
        left = [dim for dim in range(rank) if e.args[dim] is not ONE]
        covered = ONE
        while left:
            following = [dim for dim in left if e.args[rank + dim] is covered]
            if not following or not self.is_nonnegative(affine(e.args[following[0]], 1, -1)):
                return e
            left.remove(following[0])
            covered = multiply(covered, e.args[following[0]])
        return ONE
