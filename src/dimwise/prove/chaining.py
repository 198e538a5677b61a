"""Proves `p >= 0` by replacing one atom at a time with a bound for it, innermost first.

With `0 <= i < m` and `0 <= j < n`, the goal `m*n - i*n - j - 1` becomes `m*n - i*n - n` and then
0. The same step follows chains of inequalities and unfolds divisions.
"""

from typing import Final, final

from dimwise.errors import LimitError
from dimwise.expr.division import tidy
from dimwise.expr.factoring import atoms_of, exact_quotient, split_by
from dimwise.expr.integers import gcd
from dimwise.expr.logic import negation
from dimwise.expr.node import (
    AND,
    CONST,
    DIV,
    EQ,
    GE,
    LE,
    MAX,
    MIN,
    NE,
    NONLINEAR,
    OR,
    SUM,
    ZERO,
    Expr,
)
from dimwise.expr.polynomial import (
    affine,
    combination,
    content,
    multiply,
    scale,
    shift,
    shrink,
    subtract,
)
from dimwise.expr.traversal import symbols_of
from dimwise.prove.corners import is_at_least
from dimwise.prove.facts import Facts
from dimwise.prove.lemmas import lemmas_of
from dimwise.prove.model import Model
from dimwise.prove.products import ceiling

_EFFORT: Final = 200_000
_MAX_ATOMS: Final = 8
_FEW: Final = 16
# A goal of two plain terms takes next to no time, so long chains of them fit the budget.
_CHEAP_STEP: Final = 4
_TERM_STEP: Final = 100
_LONG_TERM_STEP: Final = 10  # going over a term, without building anything from it
_LEMMA_STEP: Final = 1500
_STEP: Final = 6000


def inequalities(fact: Expr) -> list[Expr]:
    """The polynomials that a comparison keeps from being negative."""
    if fact.op == GE:
        return [shift(fact.args[0], -fact.const)]
    if fact.op == LE:
        return [affine(fact.args[0], -1, fact.const)]
    if fact.op == EQ:
        return [shift(fact.args[0], -fact.const), affine(fact.args[0], -1, fact.const)]
    return []


@final
class Chainer:
    def __init__(self, facts: Facts, model: Model | None = None) -> None:
        self.facts = facts
        self.model = model
        self.ranges = facts.ranges
        self.effort = _EFFORT

    def proves(self, p: Expr) -> bool:
        try:
            return self._proves(p)
        except LimitError:  # a goal grew too large
            return False

    def _proves(self, p: Expr) -> bool:
        if p.op == AND or p.op == OR:
            self.effort -= _STEP
            for arg in p.args:
                if self.effort < 0 or self._proves(arg) == (p.op == OR):
                    return p.op == OR and self.effort >= 0
            return p.op == AND
        if p.op == NE:
            sides = inequalities(negation(p))
            return self.is_nonnegative(shift(sides[0], -1)) or self.is_nonnegative(
                shift(sides[1], -1)
            )
        goals = inequalities(p)
        for goal in goals:
            most = ceiling(self.facts, scale(goal, -1)) if goal.flags & NONLINEAR else None
            if (most is None or most > 0) and not self.is_nonnegative(goal):
                return False
        return len(goals) > 0

    def is_nonnegative(self, goal: Expr) -> bool:
        """Searches breadth first among goals that each imply the given one."""
        if is_at_least(self.ranges, goal, 0):
            return True
        goals = [goal]
        # For goals that differ only in their constant, the easiest so far.
        easiest: dict[Expr, int] = {}
        position = 0
        while position < len(goals) and self.effort > 0:
            goal = goals[position]
            position += 1
            for stronger in self._steps(goal):
                if stronger.op != CONST:
                    stronger = tidy(shrink(stronger, content(stronger)))
                if is_at_least(self.ranges, stronger, 0):
                    return True
                if stronger.op == CONST or self.ranges.of(stronger).at_most(-1):
                    continue
                if self.model is not None and (self.model.value_of(stronger) or 0) < 0:
                    continue
                shape = shift(stronger, -stronger.const)
                seen = easiest.get(shape)
                if seen is None or stronger.const > seen:
                    easiest[shape] = stronger.const
                    goals.append(stronger)
        return False

    def _steps(self, goal: Expr) -> list[Expr]:
        """The goals left after bounding the innermost atom that has a symbolic bound."""
        plain = goal.op == SUM and goal.depth == 1 and len(goal.args) <= 2
        self.effort -= _CHEAP_STEP if plain else _STEP + _LONG_TERM_STEP * len(goal.coefs)
        for atom in self._innermost_first(goal)[:_MAX_ATOMS]:
            slope, rest = split_by(goal, atom, 1)
            sign = self._sign(slope, 0)
            if sign == 0:
                continue
            if atom.op == (MIN if sign > 0 else MAX) and self._holds_for_each(atom, slope, rest):
                return [ZERO]
            steps: list[Expr] = []
            for lemma in self._lemmas(atom, rest):
                self.effort -= _CHEAP_STEP if plain and lemma.depth <= 1 else _LEMMA_STEP
                self.effort -= _TERM_STEP * max(0, len(lemma.coefs) - 2)
                if self.effort < 0:
                    break
                step = self._eliminate(goal, atom, slope, sign, lemma)
                if step is not None:
                    steps.append(step)
            values = self.ranges.of(atom)
            has_end = values.has_lo if sign > 0 else values.has_hi
            if plain and not steps and not has_end:  # nothing holds this symbol back
                break
            if steps:
                if has_end:
                    steps.append(
                        combination(slope, values.lo if sign > 0 else values.hi, rest, 1, 0)
                    )
                return steps
        return []

    def _innermost_first(self, goal: Expr) -> list[Expr]:
        atoms = atoms_of(goal)
        if len(atoms) < 2:
            return atoms
        order = [(-self._rank(atom), -atom.depth, index) for index, atom in enumerate(atoms)]
        order.sort()
        return [atoms[entry[2]] for entry in order]

    def _rank(self, atom: Expr) -> int:
        best = 0
        for symbol in symbols_of(atom):
            best = max(best, self.facts.rank.get(symbol, 0))
        return best

    def _sign(self, p: Expr, margin: int) -> int:
        """1 if `p >= margin`, -1 if `p <= -margin`, else 0."""
        if p.op == CONST:
            return 1 if p.const > 0 else -1 if p.const < 0 else 0
        if self.ranges.of(p).at_most(-margin):
            return -1
        if is_at_least(self.ranges, p, margin):
            return 1
        return -1 if p.flags & NONLINEAR and is_at_least(self.ranges, scale(p, -1), margin) else 0

    def _holds_for_each(self, atom: Expr, slope: Expr, rest: Expr) -> bool:
        """A minimum or maximum is one of its operands."""
        self.effort -= _STEP
        for arg in atom.args:
            self.effort -= _LONG_TERM_STEP * len(rest.coefs)
            if self.effort < -_EFFORT or not self.is_nonnegative(
                combination(multiply(slope, arg), 1, rest, 1, 0)
            ):
                return False
        return True

    def _facts_about(self, atom: Expr, rest: Expr) -> list[Expr]:
        """Of very many: the first, the latest, and those that may lead straight to `rest`."""
        facts = self.facts.about(symbols_of(atom)[0])
        if len(facts) <= 4 * _FEW:
            return facts
        chosen = facts[:_FEW] + facts[-_FEW:]
        for symbol in symbols_of(rest)[:4]:
            chosen += self.facts.about(symbol)[-_FEW:]
        return list(dict.fromkeys(chosen))

    def _lemmas(self, atom: Expr, rest: Expr) -> list[Expr]:
        lemmas = lemmas_of(self.ranges, atom, rest) if atom.args else []
        for fact in self._facts_about(atom, rest):
            if fact.mask & atom.mask == atom.mask and (atom.depth == 0 or fact.depth > atom.depth):
                self.effort -= _LONG_TERM_STEP * max(0, len(fact.args[0].coefs) - 2)
                if self.effort < 0:
                    break
                for lemma in inequalities(fact):
                    # The fact may be older than others that simplify it.
                    stale = lemma.depth > 2 or len(self.facts.solved) > 0
                    lemmas.append(self.facts.rewriter.rewrite_operands(lemma) if stale else lemma)
        return lemmas

    def _eliminate(
        self, goal: Expr, atom: Expr, slope: Expr, sign: int, lemma: Expr
    ) -> Expr | None:
        """Cancels `atom` against a lemma in which its slope has the same sign.

        For `u > 0` and `v >= 0`, the integer `goal` is not negative if `u*(goal + 1) > v*lemma`.
        """
        own = split_by(lemma, atom, 1)[0]
        if own.op == CONST and slope.op == CONST:
            if own.const * sign <= 0:
                return None
            common = gcd(own.const, slope.const) * sign
            u = own.const // common
            return combination(goal, u, lemma, -slope.const // common, u - 1)
        # A divisor is not 0, even where its range says that it may be.
        divisor = atom.op == DIV and (own is atom.args[1] or scale(own, -1) is atom.args[1])
        if self._sign(own, 0 if divisor else 1) != sign:
            return None
        ratio = exact_quotient(slope, own)
        if ratio is not None:
            return subtract(goal, multiply(ratio, lemma))
        ratio = exact_quotient(own, slope)
        if ratio is not None:
            return combination(multiply(ratio, shift(goal, 1)), 1, lemma, -1, -1)
        return combination(multiply(own, shift(goal, 1)), sign, multiply(slope, lemma), -sign, -1)
