"""The last resort: branch and bound over the linear relaxation of the facts.

Each vertex of the relaxation is tried as a real point. If it is not one, the first reason why is
removed: by adding a fact, a cut or a product of constraints, or else by splitting into cases.
"""

from typing import Final, final

from dimwise.errors import LimitError
from dimwise.expr.division import mod
from dimwise.expr.factoring import atoms_of
from dimwise.expr.logic import (
    all_of,
    at_least,
    at_most,
    equal,
    equals,
    less_equal,
    negation,
)
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    INT,
    MAX,
    MIN,
    NE,
    NONLINEAR,
    OR,
    PARTIAL,
    PRODUCT,
    SYMBOL,
    WHERE,
    Expr,
    depth_of,
)
from dimwise.expr.polynomial import scale
from dimwise.expr.traversal import SHALLOW, symbols_of
from dimwise.prove.chaining import inequalities
from dimwise.prove.facts import Facts
from dimwise.prove.lemmas import divisor_sign
from dimwise.prove.ranges import NO, YES
from dimwise.prove.relaxation import Relaxation, Vertex, range_constraints
from dimwise.prove.simplex import OPTIMAL, UNBOUNDED, Effort, Tableau
from dimwise.prove.witness import FAR, SMALL, Sample

_MAX_FACTS: Final = 400
_MAX_DEPTH: Final = 40
_MAX_POINTS: Final = 64
_CASE_COST: Final = 2000
_ROUND_COST: Final = 400


@final
class Search:
    """Looks for a point that meets the facts about `topic`, or for the least `objective` there.

    Afterwards `witness` is the best point found and `best` its objective. If `is_complete` there
    is no better one; otherwise none is below `floor`, where that is not None.
    """

    def __init__(self, facts: Facts, topic: Expr, objective: Expr | None, steps: int) -> None:
        self.facts = facts
        self.topic = topic
        self.objective = objective
        # Each case goes over all of the topic again, so a deep one gets few.
        self.effort = Effort(steps if topic.depth <= 2 * SHALLOW else min(steps, 4 * _CASE_COST))
        self.witness: Sample | None = None
        self.best: int | None = None
        self.is_complete = True
        self.floor: int | None = None
        self.target = -1
        self.stopped = False

    def run(self, premise: Expr) -> None:
        """Searches where the predicate `premise` holds as well."""
        relaxation = Relaxation(self.facts, Tableau(self.effort))
        try:
            if self.objective is not None:
                self.target = relaxation.define(scale(self.objective, -1))
            self._enter(relaxation, premise, None, 0)
        except LimitError:  # a lemma grew too large
            self._give_up(None)

    def _enter(self, relaxation: Relaxation, case: Expr, bound: int | None, depth: int) -> None:
        self.effort.steps -= _CASE_COST
        facts, objective = self.facts, self.objective
        facts.push()
        try:
            if not facts.add(case):
                return
            if objective is not None:
                if depth == 0 and objective.flags & PARTIAL and not facts.add_defined(objective):
                    return
                if self.best is not None and not facts.add(at_most(objective, self.best - 1)):
                    return
            relaxation.refresh()
            for part in case.args if case.op == AND else [case]:
                for p in inequalities(part):
                    relaxation.require(p, is_source=True)
            self._explore(relaxation, bound, depth)
        finally:
            facts.undo()

    def _give_up(self, bound: int | None) -> None:
        if self.is_complete or (self.floor is not None and (bound is None or bound < self.floor)):
            self.floor = bound
        self.is_complete = False
        self.stopped = self.floor is None

    def _explore(self, relaxation: Relaxation, bound: int | None, depth: int) -> None:
        relevant = self.facts.connected(self.topic, _MAX_FACTS)
        if self._enumerate(relevant):
            return
        cuts, products = 3, 4
        # Lemmas make every later step dearer, so most of the budget is kept for the cases.
        reserve = self.effort.steps * 3 // 4
        while True:
            self.effort.steps -= _ROUND_COST + 10 * len(relevant)
            relaxation.complete()
            if not relaxation.feasible:
                return
            tableau = relaxation.tableau
            if self.objective is not None:
                status = tableau.maximise(self.target, up_to_zero=False)
                if status == OPTIMAL:
                    top, bottom = tableau.value(self.target)
                    bound = -(top // bottom)
                elif status == UNBOUNDED:  # a far vertex shows what is missing
                    tableau = tableau.copy()
                    tableau.restrict(tableau.define([self.target], [1], -FAR))
                if self._is_beaten(bound):
                    return
            if self.effort.steps <= 0:
                return self._give_up(bound)
            vertex = Vertex(relaxation.unknowns, tableau)
            sample = self._sample(vertex)
            broken = [fact for fact in relevant if not sample.holds(fact)]
            if not broken:
                self._found(sample, is_checked=len(relevant) <= _MAX_FACTS)
                if self.stopped or self._is_beaten(bound):
                    return
            if self._add_facts(relaxation, broken):
                continue
            if self.effort.steps < reserve and cuts + products < 7:
                break
            if products > 0 and relaxation.multiply_constraints(vertex):
                products -= 1
            elif cuts > 0 and tableau is relaxation.tableau and self._cut(relaxation, vertex):
                cuts -= 1
            else:
                break
        cases = self._logical_cases(broken) or self._arithmetic_cases(relaxation, vertex, sample)
        if not cases or depth >= _MAX_DEPTH:
            return self._give_up(bound)
        for case in cases:
            if self.stopped or self._is_beaten(bound):
                return
            if self.effort.steps <= 0:
                return self._give_up(bound)
            self._enter(relaxation.copy(), case, bound, depth + 1)

    def _is_beaten(self, bound: int | None) -> bool:
        return bound is not None and self.best is not None and bound >= self.best

    def _sample(self, vertex: Vertex) -> Sample:
        ranges = self.facts.ranges
        sample = Sample(ranges, {}, SMALL)
        for term, value in vertex.values.items():
            if term.op == SYMBOL:
                sample.values[term] = ranges.of(term).nearest(value // vertex.scale)
        return sample

    def _found(self, sample: Sample, *, is_checked: bool) -> None:
        """Takes a point that meets the relevant facts; they are all the facts if `is_checked`."""
        value = 0 if self.objective is None else sample.value_of(self.objective)
        if value is None or (self.best is not None and value >= self.best):
            return
        for symbol in symbols_of(self.topic):
            sample.value(symbol)  # chosen now, while the ranges are those of this case
        self.best = value
        self.witness = sample if is_checked else None
        if self.objective is None or value <= -FAR:
            self._give_up(None)

    def _add_facts(self, relaxation: Relaxation, broken: list[Expr]) -> bool:
        added = False
        for fact in broken:
            if fact.op == NE:  # not convex, but it may have moved an end of its range
                for p in range_constraints(fact.args[0], self.facts.ranges.of(fact.args[0])):
                    added |= relaxation.require(p, is_source=True)
            for p in inequalities(fact):
                added |= relaxation.require(p, is_source=True)
        return added

    def _cut(self, relaxation: Relaxation, vertex: Vertex) -> bool:
        tableau = relaxation.tableau
        for term in vertex.fractional:
            cut = tableau.cut(relaxation.unknowns[term])
            if cut >= 0:
                relaxation.feasible = tableau.restrict(cut)
                return True
        return False

    def _enumerate(self, relevant: list[Expr]) -> bool:
        """Tries every point, if there are few."""
        ranges = self.facts.ranges
        symbols: dict[Expr, None] = {}
        count = 1
        for e in [self.topic] + relevant:
            for symbol in symbols_of(e):
                if symbol not in symbols:
                    symbols[symbol] = None
                    values = ranges.of(symbol)
                    if symbol.sort != INT or not values.is_bounded() or e.depth > 200:
                        return False
                    count *= (values.hi - values.lo) // max(values.step, 1) + 1
                    if count > _MAX_POINTS:
                        return False
        self.effort.steps -= 100 * count
        points = [Sample(ranges, {}, SMALL) for _ in range(count)]
        for number, sample in enumerate(points):
            for symbol in symbols:
                values = ranges.of(symbol)
                number, digit = divmod(number, (values.hi - values.lo) // max(values.step, 1) + 1)
                sample.values[symbol] = values.lo + digit * values.step
            if sample.first_broken(relevant) is None:
                self._found(sample, is_checked=len(relevant) <= _MAX_FACTS)
            if sample.overflowed or self.stopped:
                return self.stopped
        return True

    def _logical_cases(self, broken: list[Expr]) -> list[Expr]:
        ranges = self.facts.ranges
        best: list[Expr] = []
        for fact in broken:
            cases: list[Expr] = []
            if fact.op == NE and ranges.of(fact.args[0]).contains(fact.const):
                key = fact.args[0]
                if not self._is_split(key, fact.const):
                    cases = [at_least(key, fact.const + 1), at_most(key, fact.const - 1)]
            elif fact.op == OR and not any(ranges.truth(arg) == YES for arg in fact.args):
                cases = [arg for arg in fact.args if ranges.truth(arg) != NO]
            if cases and (not best or len(cases) < len(best)):
                best = cases
        return best

    def _is_split(self, key: Expr, value: int) -> bool:
        """Whether `key` is known to lie on one side of `value`, if only in a rewritten form."""
        rewriter = self.facts.rewriter
        sides = [at_least(key, value), at_most(key, value)]
        return any(rewriter.rewrite(side).op == CONST for side in sides)

    def _arithmetic_cases(
        self, relaxation: Relaxation, vertex: Vertex, sample: Sample
    ) -> list[Expr]:
        ranges = self.facts.ranges
        terms = sorted(relaxation.unknowns, key=depth_of)
        for term in terms:
            if term.op == DIV and divisor_sign(ranges, term.args[1]) == 0:
                return [at_least(term.args[1], 1), at_most(term.args[1], -1)]
            if _is_open_choice(relaxation, term):
                if term.op == WHERE or all(
                    vertex.scaled(x) != vertex.values[term] for x in term.args
                ):
                    return self._choice_cases(term)
        for term in terms:
            if term.op == DIV and term.args[0].flags & NONLINEAR and 0 < term.args[1].const <= 12:
                # Once its atoms' residues are fixed, so is that of a polynomial.
                d = term.args[1].const
                for x in atoms_of(term.args[0]) if term.args[1].op == CONST else []:
                    if ranges.of(x).step % d != 0:
                        return [equals(mod(x, term.args[1]), residue) for residue in range(d)]
        for term in terms:
            if term.op != PRODUCT and vertex.values[term] % vertex.scale != 0:
                below = vertex.floor(term)
                return [at_most(term, below), at_least(term, below + 1)]
        # What is left is a product or a function with the wrong value.
        operands: list[Expr] = []
        for term in terms:
            if term.op == PRODUCT or term.op == CALL:
                value = sample.value_of(term)
                if value is None or value * vertex.scale != vertex.values[term]:
                    operands += term.args if term.op == PRODUCT else symbols_of(term)
        for term in terms:
            if operands and _is_open_choice(relaxation, term):
                return self._choice_cases(term)
        free = [x for x in operands if x.sort == INT and not ranges.of(x).is_point()]
        return self._pin(min(free, key=self._width), vertex) if free else []

    def _width(self, e: Expr) -> int:
        values = self.facts.ranges.of(e)
        return values.hi - values.lo if values.is_bounded() else FAR - int(e.depth)

    def _pin(self, e: Expr, vertex: Vertex) -> list[Expr]:
        value = self.facts.ranges.of(e).nearest(vertex.floor(e))
        return [equals(e, value), at_least(e, value + 1), at_most(e, value - 1)]

    def _choice_cases(self, term: Expr) -> list[Expr]:
        """One case for each operand that a minimum, a maximum or a `where` may pick."""
        op, args = term.op, term.args
        if op == WHERE:
            return [
                all_of([args[0], equal(term, args[1])]),
                all_of([negation(args[0]), equal(term, args[2])]),
            ]
        cases: list[Expr] = []
        for index, arg in enumerate(args):
            parts = [equal(term, arg)]
            for position, other in enumerate(args):
                low, high = (other, arg) if op == MAX else (arg, other)
                parts.append(less_equal(low, high, int(position < index)))
            cases.append(all_of(parts))
        return cases


def _is_open_choice(relaxation: Relaxation, e: Expr) -> bool:
    is_choice = (e.op == MIN or e.op == MAX or e.op == WHERE) and len(e.args) <= 16
    return is_choice and relaxation.restated(e) is e
