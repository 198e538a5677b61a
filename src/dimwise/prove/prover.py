"""Questions about what is assumed, and the caches of their answers."""

import math
from typing import Any, Final, NamedTuple, final

from dimwise.errors import SortError
from dimwise.expr.evaluate import Point
from dimwise.expr.logic import negation
from dimwise.expr.node import BOOL, FLOAT, INT, TRUE, Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.printer import brief
from dimwise.expr.traversal import symbols_of
from dimwise.interrupts import allow_interrupt
from dimwise.prove import trace
from dimwise.prove.assumptions import Assumptions, Journal, assume_all
from dimwise.prove.explanation import Explanation, essential
from dimwise.prove.interval import Interval
from dimwise.prove.ranges import NO, UNKNOWN, YES
from dimwise.prove.solver import THOROUGH
from dimwise.prove.witness import SMALL, Sample
from dimwise.text.parser import parse

_MAX_CACHED: Final = 20_000


class Range(NamedTuple):
    """Inclusive ends; None where there is none."""

    lower: Any
    upper: Any


def _range(values: Interval) -> Range:
    return Range(values.lo if values.has_lo else None, values.hi if values.has_hi else None)


def _optional(answer: int) -> bool | None:
    return None if answer == UNKNOWN else answer == YES


@final
class Prover(Assumptions):
    """One thread's view of a `Context`, and the interface that dimwise's other packages use.

    Its methods take nodes of the right sort. `steps` caps the search, and nothing before it.
    """

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self._unproved: dict[Expr, int] = {}
        self._bounds: dict[Expr, Range] = {}
        self.simplified: dict[Expr, Expr] = {}
        """The simplifier's cache, which expires with the others."""

    def _expire(self) -> None:
        super()._expire()
        if self._unproved or self._bounds or self.simplified:
            self._unproved.clear()
            self._bounds.clear()
            self.simplified.clear()

    def trim_caches(self) -> None:
        """Keeps memory flat under a stream of throw-away questions."""
        store = self.store
        if len(self._proved) > 4 * _MAX_CACHED:
            self._proved.clear()
            store.trail.drop(self._proved)
        cached = len(self._unproved) + len(self._bounds) + len(self.simplified)
        if cached + len(store.ranges.computed) + len(store.rewriter.done) > _MAX_CACHED:
            self._expire()
            store.forget()

    def expr(self, value: object) -> Expr:
        """The node of what a user gave: an expression, a number, or text over the symbols."""
        if isinstance(value, Expr):
            return value
        return parse(value, self.symbols) if isinstance(value, str) else as_expr(value)

    def predicate(self, value: object) -> Expr:
        p = self.expr(value)
        if p.sort != BOOL:
            raise SortError(f"expected a predicate such as 'n >= 0', but {brief(p)} is a number")
        return p

    def decide(self, claim: Expr, *, steps: int = THOROUGH) -> bool | None:
        return _optional(self._answer(claim, steps, one_sided=False))

    def proves(self, claim: Expr, *, steps: int = THOROUGH) -> bool:
        """Whether the claim is known to hold always. Spends nothing on refuting it."""
        return self._answer(claim, steps, one_sided=True) == YES

    def decide_by_ranges(self, claim: Expr) -> bool | None:
        """What interval arithmetic alone says, in time linear in the claim."""
        self.refresh()
        self.trim_caches()
        return _optional(self.store.ranges.truth(claim))

    def _answer(self, claim: Expr, steps: int, *, one_sided: bool) -> int:
        self.refresh()
        known = self._proved.get(claim)
        if known is not None:
            return YES if known else NO
        effort = 2 * steps + (0 if one_sided else 1)
        if self._unproved and self._unproved.get(claim, -1) >= effort:
            return UNKNOWN
        self.trim_caches()
        trace.begin()
        self.solver.step = "ranges"
        answer = self.store.ranges.truth(claim)
        if answer == UNKNOWN:
            answer = self._work_out(claim, steps, one_sided=one_sided)
        if answer == UNKNOWN:
            self._unproved[claim] = effort
        else:
            self.store.trail.put(self._proved, claim, answer == YES)
        trace.answer(claim, _optional(answer), self.solver.step)
        return answer

    def _work_out(self, claim: Expr, steps: int, *, one_sided: bool) -> int:
        if self._lazy:
            self.solver.step = "rewriting"
            answer = self.store.ranges.truth(self.store.rewriter.rewrite(claim))
            if answer != UNKNOWN:
                return answer
            self.absorb_lazy_facts()
        if claim.depth > 2:
            self.solver.step = "a fact"
            if claim in self._proved:
                return YES
            if self._proved.get(negation(claim)):
                return NO
        allow_interrupt()
        return self.solver.decide(claim, steps, one_sided=one_sided)

    def bounds(self, e: Expr) -> Range:
        """The tightest range found for a number. That of a float says nothing of NaN."""
        self.absorb_lazy_facts()
        result = self._bounds.get(e)
        if result is None:
            self.trim_caches()
            trace.begin()
            self.solver.step = "ranges"
            result = self.rough_bounds(e) if e.sort == FLOAT else _range(self.solver.tight_range(e))
            self._bounds[e] = result
            trace.answer(e, result, self.solver.step)
        return result

    def rough_bounds(self, e: Expr) -> Range:
        """A range from interval arithmetic alone: quicker than `bounds`, and perhaps wider."""
        self.absorb_lazy_facts()
        self.trim_caches()
        if e.sort == INT:
            return _range(self.solver.rough_range(e))
        floats = self.store.ranges.of_float(e)
        return Range(
            None if floats.lo == -math.inf else floats.lo,
            None if floats.hi == math.inf else floats.hi,
        )

    def find_point(self, p: Expr) -> Point | None:
        """A point that meets `p` and the facts related to it, and can evaluate any expression."""
        self.absorb_lazy_facts()
        return self.solver.witness(p)

    def witness(self, p: Expr) -> dict[str, Any] | None:
        """Values, by name, that meet `p` and all the facts; None if none are found."""
        self.absorb_lazy_facts()
        facts = self.facts
        values: dict[Expr, Any] = {}
        for topic in [p] + facts:
            if all(symbol in values for symbol in symbols_of(topic)):
                continue
            # Each group of connected facts is solved apart, the claim's first.
            part = self.solver.witness(topic)
            if part is None:
                return None
            for fact in [topic] + self.store.connected(topic):
                for symbol in symbols_of(fact):
                    values.setdefault(symbol, part.value(symbol))
        point = Sample(self.store.ranges, {}, SMALL)
        point.values = values
        if not point.repair([p] + facts, 16):
            return None
        return {symbol.name: values[symbol] for symbol in sorted(values, key=lambda s: s.name)}

    def explain(self, claim: Expr) -> Explanation:
        """The answer with the facts that its proof needs, or with a point for each outcome."""
        answer = self.decide(claim)
        if answer is None:
            return Explanation(claim, None, (), self.witness(claim), self.witness(negation(claim)))
        goal = claim if answer else negation(claim)
        needed = essential(self.facts, goal, lambda kept: _follows(kept, goal))
        return Explanation(claim, answer, tuple(needed), None, None)


def _follows(facts: list[Expr], goal: Expr) -> bool:
    prover = Prover({})
    return not assume_all(prover, facts + [TRUE]) or prover.proves(goal)
