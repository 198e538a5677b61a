"""The facts in force, sorted into ranges, solved equalities and a list of those that say more."""

import math
from typing import Final, final

from dimwise.expr.logic import equals, is_comparison, negation
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    EQ,
    FLOAT,
    GE,
    LE,
    MIXED,
    NE,
    OR,
    PARTIAL,
    PRODUCT,
    SUM,
    SYMBOL,
    Expr,
)
from dimwise.expr.polynomial import combination
from dimwise.expr.traversal import divisors_of, mentions, symbols_of
from dimwise.prove.connectivity import ALL, connected
from dimwise.prove.float_interval import ANY_FLOAT, FloatInterval
from dimwise.prove.interval import EVERYTHING, Interval, above, below, point
from dimwise.prove.narrowing import Narrower
from dimwise.prove.ranges import NO, UNKNOWN, YES, Ranges
from dimwise.prove.rewrite import Rewriter
from dimwise.prove.trail import Trail

_MAX_REVISITS: Final = 24
_MAX_SOLVED_TERMS: Final = 4
_NO_FACTS: Final[list[Expr]] = []


@final
class Facts:
    """A method that adds something returns False if the facts then contradict each other.

    The caller then undoes the scope that it opened for the purpose.
    """

    def __init__(self) -> None:
        self.trail = Trail()
        self.ranges = Ranges()
        self.solved: dict[Expr, Expr] = {}
        self.rewriter = Rewriter(self.ranges, self.solved)
        self.narrower = Narrower(self.ranges, self.trail)
        # By symbol, the facts that the ranges of single symbols do not capture.
        self.watchers: dict[Expr, list[Expr]] = {}
        # Later symbols, such as inner loop variables, are eliminated first.
        self.rank: dict[Expr, int] = {}
        self.live: list[Expr] = []
        self.queue: list[Expr] = []

    def push(self) -> None:
        self.trail.push()

    def finish(self, *, keep: bool) -> None:
        """Ends a scope, keeping its changes or not."""
        if keep:
            self.trail.keep()
        else:
            self.undo()

    def undo(self) -> None:
        self.trail.revert()
        self.queue.clear()
        self.narrower.changed.clear()
        self.ranges.clash = False
        self.forget()
        self.trail.keep()

    def forget(self) -> None:
        """Drops what was computed from the facts."""
        if self.ranges.computed:
            self.ranges.computed.clear()
        if self.rewriter.done:
            self.rewriter.done.clear()

    def about(self, symbol: Expr) -> list[Expr]:
        return self.watchers.get(symbol, _NO_FACTS)

    def connected(self, e: Expr, limit: int = ALL) -> list[Expr]:
        """The facts linked to `e` by shared symbols, nearest first; stops once past `limit`."""
        return connected(self.watchers, e, limit)

    def are_apart(self, a: Expr, b: Expr) -> bool:
        """Whether a short search shows that no chain of facts links two symbols."""
        for one, other in ((a, b), (b, a)):
            facts = self.connected(one, _MAX_REVISITS)
            if len(facts) <= _MAX_REVISITS:
                return not any(mentions(fact, other) for fact in facts)
        return False

    def restrict(self, symbol: Expr, allowed: Interval) -> bool:
        return self.narrower.narrow(symbol, allowed) and self._propagate(None) and self._drain()

    def restrict_float(self, e: Expr, lo: float, hi: float) -> bool:
        known = self.ranges.known_floats.get(e, ANY_FLOAT)
        self.trail.put(
            self.ranges.known_floats,
            e,
            FloatInterval(max(lo, known.lo), min(hi, known.hi), nan=False),
        )
        self.forget()
        return max(lo, known.lo) <= min(hi, known.hi)

    def add(self, fact: Expr) -> bool:
        self.queue.append(fact)
        return self._drain()

    def add_defined(self, e: Expr) -> bool:
        """Adds that `e` has a value."""
        self._queue_divisors(e)
        return self._drain()

    def _drain(self) -> bool:
        queue = self.queue
        position = 0
        while position < len(queue):
            if not self._absorb(queue[position]):
                return False
            position += 1
        queue.clear()
        return not self.ranges.clash

    def _queue_divisors(self, e: Expr) -> None:
        for divisor in divisors_of(e):
            if not self.ranges.is_nonzero(divisor):
                self.queue.append(negation(equals(divisor, 0)))

    def _absorb(self, fact: Expr) -> bool:
        if fact.op == AND:
            self.queue.extend(fact.args)
            return True
        if fact.flags & PARTIAL:
            self._queue_divisors(fact)
        answer = self.ranges.truth(fact)
        if answer != UNKNOWN:
            return answer == YES
        if fact.depth > 1 or self.solved:
            fact = self.rewriter.rewrite(fact)
            if fact.op == CONST or fact.op == AND:
                return self._absorb(fact)
        if fact.op == NE:
            self._exclude(fact.args[0], fact.const)
        elif not is_comparison(fact):
            self.trail.put(self.ranges.known_truths, fact, value=True)
            self.trail.put(self.ranges.known_truths, negation(fact), value=False)
        if not self._enforce(fact):
            return False
        if fact.op == EQ:
            self._solve(fact.args[0], fact.const)
        if not self._is_captured(fact):
            self._watch(fact)
        if fact.op == NE and not self.narrower.changed and not self.ranges.has_choices:
            self.rewriter.done.clear()  # no range has moved
            return True
        self.forget()
        return self._propagate(fact)

    def _watch(self, fact: Expr) -> None:
        self.trail.append(self.live, fact)
        # Symbols with only this fact share a list, so a list of one is never appended to.
        alone = [fact]
        lists: list[list[Expr]] = []
        for symbol in symbols_of(fact):
            watchers = self.watchers.get(symbol)
            if watchers is None:
                self.trail.put(self.watchers, symbol, alone)
            elif len(watchers) == 1:
                self.trail.put(self.watchers, symbol, [watchers[0], fact])
            else:
                lists.append(watchers)
        self.trail.append_to_each(lists, fact)

    def _is_captured(self, fact: Expr) -> bool:
        """Whether the ranges of the symbols now imply a fact that has been enforced."""
        if not is_comparison(fact):
            return False
        key = fact.args[0]
        if key.op == SYMBOL:
            return fact.op != NE or not self.ranges.of(key).contains(fact.const)
        if key.op == DIV and key.args[1].op == CONST and key.depth <= 2:
            # An end of the quotient's range has been pushed down to a lone symbol.
            x = key.args[0]
            if fact.op == NE and len(x.coefs) == 1 and x.term(0).op == SYMBOL:
                return not self.ranges.of(key).contains(fact.const)
        return False

    def _exclude(self, key: Expr, value: int) -> None:
        if key not in self.ranges.excluded:
            self.trail.put(self.ranges.excluded, key, {})
        self.trail.put(self.ranges.excluded[key], key=value, value=True)
        if key.op == PRODUCT and value == 0:
            for factor in key.args:
                self.queue.append(negation(equals(factor, 0)))

    def _enforce(self, fact: Expr) -> bool:
        """Narrows ranges by a fact."""
        op = fact.op
        if op == GE:
            return self.narrower.narrow(fact.args[0], above(fact.const))
        if op == LE:
            return self.narrower.narrow(fact.args[0], below(fact.const))
        if op == EQ:
            return self.narrower.narrow(fact.args[0], point(fact.const))
        if op == NE:
            return self.narrower.narrow(fact.args[0], EVERYTHING)
        if op == OR:
            possible = [arg for arg in fact.args if self.ranges.truth(arg) != NO]
            if len(possible) == 1 and self.ranges.truth(possible[0]) != YES:
                self.queue.append(possible[0])
            return len(possible) > 0
        if self.ranges.truth_from_operands(fact) == NO:
            return False
        return op != CALL or self._order_floats(fact.args[0], fact.args[1], fact.name)

    def _order_floats(self, a: Expr, b: Expr, name: str) -> bool:
        """A comparison that holds has no NaN operand, and each side limits the other."""
        left, right = self.ranges.of_float(a), self.ranges.of_float(b)
        lo, hi = left.lo, right.hi
        if name == "flt" and not (a.flags | b.flags) & MIXED:
            lo, hi = math.nextafter(lo, math.inf), math.nextafter(hi, -math.inf)
        if a.sort == FLOAT and a.op != CONST:
            if not self.restrict_float(a, right.lo if name == "feq" else -math.inf, hi):
                return False
        if b.sort == FLOAT and b.op != CONST:
            return self.restrict_float(b, lo, left.hi if name == "feq" else math.inf)
        return True

    def _propagate(self, enforced: Expr | None) -> bool:
        """Enforces again, up to a limit, the facts about whatever has been narrowed."""
        changed = self.narrower.changed
        if not changed or not self.watchers:
            changed.clear()
            self.forget()
            return not self.ranges.clash
        pending: list[Expr] = []
        waiting: set[Expr] = set()
        position = 0
        while True:
            if changed:
                self.forget()
                for e in changed:
                    # A fact that holds `e` holds each of its symbols, so one of them finds it.
                    if e.op != SUM or enforced is None or e is not enforced.args[0]:
                        for fact in self.about(symbols_of(e)[0])[-_MAX_REVISITS:]:
                            if self.narrower.only_lowered and not self._minds_a_lower_top(fact):
                                continue
                            if fact is not enforced and fact not in waiting:
                                waiting.add(fact)
                                pending.append(fact)
                changed.clear()
            if position == len(pending) or position == _MAX_REVISITS:
                return not self.ranges.clash
            enforced = pending[position]
            position += 1
            waiting.discard(enforced)
            if not self._enforce(enforced):
                return False

    def _minds_a_lower_top(self, fact: Expr) -> bool:
        """Whether a fact is worth enforcing again once upper ends have come down."""
        if fact.op == LE:  # it limits each term by the lower ends of the others
            return not all(coef > 0 for coef in fact.args[0].coefs)
        return True

    def _solve(self, key: Expr, value: int) -> None:
        """Eliminates a symbol that has coefficient 1 or -1 in `key == value` and no other part."""
        if key.op != SUM or len(key.args) > _MAX_SOLVED_TERMS + 1:
            return
        best, best_score = -1, -1
        for index, term in enumerate(key.args):
            coef = key.coefs[index]
            if term.op != SYMBOL or abs(coef) != 1 or term in self.solved:
                continue
            if any(other is not term and mentions(other, term) for other in key.args):
                continue
            # A symbol alone on its side of the equation tends to have its range implied.
            alone = sum([(other > 0) == (coef > 0) for other in key.coefs]) == 1
            score = self.rank.get(term, 0) + (len(self.rank) + 1 if alone else 0)
            if score > best_score:
                best, best_score = index, score
        if best >= 0:
            symbol, sign = key.args[best], key.coefs[best]
            self.trail.put(self.solved, symbol, combination(symbol, 1, key, -sign, sign * value))
            # Facts about the symbol are restated without it, where look-ups will find them.
            self.forget()
            for fact in self.about(symbol)[-_MAX_REVISITS:]:
                if is_comparison(fact):
                    self.queue.append(self.rewriter.rewrite_operands(fact))
