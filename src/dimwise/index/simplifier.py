"""Simplification under facts: the prover's rewriter, with more rules and real proofs."""

from typing import Final, final

from dimwise.expr.division import floordiv
from dimwise.expr.extrema import extremum
from dimwise.expr.factoring import atoms_of
from dimwise.expr.logic import at_least, connective, equals, is_comparison, negation, select
from dimwise.expr.node import (
    AND,
    BOOL,
    CONST,
    DIV,
    INT,
    MAX,
    MIN,
    MOD,
    OR,
    PARTIAL,
    SUM,
    SYMBOL,
    WHERE,
    Expr,
    boolean,
    constant,
)
from dimwise.expr.polynomial import combination, shift
from dimwise.expr.traversal import SHALLOW
from dimwise.index.divisions import halves, simplify_division
from dimwise.index.joining import count_divisions, join_digits
from dimwise.prove import trace
from dimwise.prove.prover import Prover
from dimwise.prove.ranges import YES
from dimwise.prove.rewrite import Rewriter
from dimwise.prove.simplex import Effort
from dimwise.prove.solver import BRIEF
from dimwise.prove.trace import rule

_MAX_PASSES: Final = 12
_MAX_PROOFS: Final = 1000
_SCOPE_COST: Final = 10
_MAX_SCOPES: Final = 4
_MAX_OPERANDS: Final = 16


@final
class Simplifier(Rewriter):
    """Without `reshape`, it leaves out the rules that can unshare a division."""

    def __init__(self, prover: Prover, effort: Effort, *, reshape: bool, scopes: int = 0) -> None:
        # Solved equalities are not substituted: they would trade one symbol for others.
        super().__init__(prover.store.ranges, {})
        self.prover = prover
        self.reshape = reshape
        self.scopes = scopes
        self.effort = effort

    def _proves(self, claim: Expr) -> bool:
        return (
            self.prover.proves(claim, steps=BRIEF)
            if self._may_prove()
            else self.ranges.truth(claim) == YES
        )

    def _may_prove(self) -> bool:
        self.effort.steps -= 1
        return self.effort.steps >= 0

    def is_nonnegative(self, p: Expr) -> bool:
        values = self.ranges.of(p)
        if values.at_least(0) or values.at_most(-1):
            return values.at_least(0)
        return p.depth <= 2 * SHALLOW and self._proves(at_least(p, 0))

    def known_quotient(self, x: Expr, d: Expr) -> int | None:
        if self.effort.steps < 0 or x.depth > 2 * SHALLOW:
            return super().known_quotient(x, d)
        if not self.is_nonnegative(d):
            return None
        guess: int | None = None
        for sample in self.prover.solver.samples_about([x, d]):
            dividend, divisor = sample.value_of(x), sample.value_of(d)
            if dividend is not None and divisor is not None and divisor > 0:
                if guess is not None and guess != dividend // divisor:
                    return None
                guess = dividend // divisor
        if guess is None:
            guess = -1 if self.ranges.of(x).at_most(-1) else 0
        rest = combination(x, 1, d, -guess, 0)
        if self.is_nonnegative(combination(d, 1, rest, -1, -1)) and self.is_nonnegative(rest):
            return guess
        return None

    def _as_constant(self, e: Expr) -> Expr:
        """The value that `e` has at every sample, if it provably has no other."""
        guess: int | None = None
        for sample in self.prover.solver.samples_about([e]):
            value = sample.value_of(e)
            if value is not None and guess is not None and value != guess:
                return e
            guess = guess if value is None else value
        return constant(guess) if guess is not None and self._proves(equals(e, guess)) else e

    def rewrite_operands(self, e: Expr) -> Expr:
        # Digits are joined first, while they still look alike.
        result = join_digits(self, e, absorb=False) if e.op == SUM else e
        if result is e:
            result = super().rewrite_operands(e)
        if result is not e or self.scopes >= _MAX_SCOPES or e.depth > SHALLOW:
            return result
        if e.op == WHERE:
            condition, a, b = e.args
            return select(
                condition, self._under([condition], a), self._under([negation(condition)], b)
            )
        if (e.op != AND and e.op != OR) or len(e.args) > _MAX_OPERANDS:
            return e
        # An operand matters only where the others leave the result open. One that may be undefined
        # cannot be relied on by those before it.
        args = e.args.copy()
        for index in range(len(args) - 1, -1, -1):
            others = args[:index] + [arg for arg in args[index + 1 :] if not arg.flags & PARTIAL]
            given = others if e.op == AND else [negation(other) for other in others]
            args[index] = self._under(given, args[index])
        return connective(e.op, args)

    def _under(self, facts: list[Expr], e: Expr) -> Expr:
        if self.effort.steps < 0 or _is_plain(e):
            return e
        self.effort.steps -= _SCOPE_COST
        with self.prover.scope(facts) as is_live:
            if is_live:
                inner = Simplifier(
                    self.prover, self.effort, reshape=self.reshape, scopes=self.scopes + 1
                )
                e = inner.rewrite(e)
        self.prover.refresh()  # the rules read its ranges directly
        return e

    def apply_rules(self, e: Expr) -> Expr:
        if e.depth > 2 * SHALLOW and e.op != DIV and e.op != MOD:
            return e
        if e.sort == BOOL:
            answer = self.prover.decide(e, steps=BRIEF) if self._may_prove() else None
            if answer is not None:
                return rule("proved", e, boolean(answer))
            return super().apply_rules(e) if is_comparison(e) else e
        result = super().apply_rules(e)
        if result is not e or e.depth > 2 * SHALLOW:
            return result
        if e.op == DIV or e.op == MOD:
            result = simplify_division(self, e, reshape=self.reshape)
            return rule("proved_constant", e, self._as_constant(e)) if result is e else result
        if e.op == SUM and len(e.args) > 1 and e.depth > 1:
            result = halves(e)
            if result is not e and count_divisions(result) < count_divisions(e):
                return rule("share_halves", e, result)
        if e.op == MIN or e.op == MAX:
            return rule("shared_divisor", e, _shared_divisor(e))
        return e


def _shared_divisor(e: Expr) -> Expr:
    """`max(x//d + a, y//d + b)` is `max(x + a*d, y + b*d) // d` for a constant `d > 0`."""
    dividends: list[Expr] = []
    divisor: Expr | None = None
    for arg in e.args:
        quotient = arg.term(0)
        if quotient.op != DIV or len(arg.coefs) != 1 or arg.coefs[0] != e.args[0].coefs[0]:
            return e
        if quotient.args[1].op != CONST or abs(arg.coefs[0]) != 1:
            return e
        if divisor is not None and quotient.args[1] is not divisor:
            return e
        divisor = quotient.args[1]
        x = quotient.args[0]
        if arg.coefs[0] < 0:  # -(x//d) == (d - 1 - x) // d
            x = combination(divisor, 1, x, -1, -1)
        dividends.append(shift(x, arg.const * divisor.const))
    return e if divisor is None else floordiv(extremum(e.op, dividends), divisor)


def _is_plain(e: Expr) -> bool:
    """Whether `e` is a polynomial in symbols, which leaves nothing to remove."""
    return not e.args or (e.sort == INT and all(atom.op == SYMBOL for atom in atoms_of(e)))


def simplify(prover: Prover, e: Expr) -> Expr:
    prover.refresh()
    result = prover.simplified.get(e)
    if result is None:
        prover.trim_caches()
        trace.begin()
        result = _run_passes(prover, e)
        prover.simplified[e] = prover.simplified[result] = result
    return result


def _run_passes(prover: Prover, e: Expr) -> Expr:
    """Runs passes for as long as they change something without adding a division."""
    if _is_plain(e):
        return Rewriter(prover.store.ranges, {}).rewrite(e)
    prover.absorb_lazy_facts()
    effort = Effort(_MAX_PROOFS)
    bold = Simplifier(prover, effort, reshape=True)
    seen = {e}
    for _ in range(_MAX_PASSES):
        result = bold.rewrite(e)
        limit = 0 if result is e else count_divisions(e)
        if result is not e and count_divisions(result) > limit:
            result = Simplifier(prover, effort, reshape=False).rewrite(e)
            if count_divisions(result) > limit:
                result = e
        if result is e and e.op == SUM:
            result = join_digits(bold, e, absorb=True)
            if result is not e and count_divisions(result) >= count_divisions(e):
                result = e
        if result in seen:
            break
        seen.add(result)
        e = result
    return e
