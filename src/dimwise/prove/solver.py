"""Answers questions from the facts, trying the cheap methods first."""

from typing import Any, Final, final

from dimwise.expr.factoring import split_by
from dimwise.expr.logic import at_most, is_comparison, negation
from dimwise.expr.node import CONST, NONLINEAR, PARTIAL, TRUE, Expr
from dimwise.expr.polynomial import combination, scale
from dimwise.expr.traversal import SHALLOW, divisors_of, symbols_of
from dimwise.prove.chaining import Chainer
from dimwise.prove.corners import corner_range
from dimwise.prove.declaration import Declaration
from dimwise.prove.facts import Facts
from dimwise.prove.interval import Interval, above, below, image, meet, plus
from dimwise.prove.model import Model
from dimwise.prove.products import ceiling
from dimwise.prove.ranges import NO, UNKNOWN, YES, answer_of
from dimwise.prove.search import Search
from dimwise.prove.witness import FAR, HINTED, LARGE, SMALL, Sample

# Budgets for the search, in about the cost of one multiplication and addition.
THOROUGH: Final = 150_000
BRIEF: Final = 20_000
_BOUNDING: Final = 20_000

_FEW_FACTS: Final = 40
_MAX_FACTS: Final = 256
_MAX_COMPUTED: Final = 20_000
_MAX_SEARCHED_TERMS: Final = 8
_MOVES: Final = 6
_STYLES: Final = [HINTED, SMALL, LARGE]


def _is_large(p: Expr) -> bool:
    """Whether a predicate is too dear to evaluate after each of many moves."""
    return p.depth > 2 * SHALLOW or (is_comparison(p) and len(p.args[0].args) > _MAX_FACTS)


@final
class Solver:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.hints: dict[Expr, Any] = {}
        self.samples: list[Sample] = []
        self.entries: list[Declaration | Expr] = []
        """The facts as they were given, and the declarations that narrowed a known symbol."""
        self._model: Model | None = None
        self.step = ""
        """The last method that the latest question came to."""

    def model(self) -> Model | None:
        """A point that meets all the facts, if they are many and one is found."""
        if len(self.facts.live) <= _FEW_FACTS:
            return None
        if self._model is None:
            self._model = Model(self.facts.ranges, self.hints)
        if len(self._model.computed) > _MAX_COMPUTED:
            self._model.computed.clear()
        return self._model if self._model.catch_up(self.entries) else None

    def note_undone(self) -> None:
        """Takes note that a scope has ended, and has taken its entries with it."""
        if self._model is not None:
            self._model.met = min(self._model.met, len(self.entries))

    def is_new(self, symbol: Expr) -> bool:
        """Whether nothing is known of a symbol, and the model has not given it a value."""
        facts, model = self.facts, self._model
        if symbol in facts.ranges.known or symbol in facts.watchers:
            return False
        return model is None or symbol not in model.values

    def _standard_points(self) -> list[Sample]:
        if not self.samples:
            self.samples = [Sample(self.facts.ranges, self.hints, style) for style in _STYLES]
        return self.samples

    def _samples(self, relevant: list[Expr]) -> list[Sample]:
        """Those of the standard points that meet the facts, once nudged."""
        return [sample for sample in self._standard_points() if sample.repair(relevant, 3)]

    def samples_about(self, topics: list[Expr]) -> list[Sample]:
        model = self.model()
        if model is not None:
            return [model]
        relevant: dict[Expr, None] = {}
        for topic in topics:
            for fact in self.facts.connected(topic, _MAX_FACTS):
                relevant[fact] = None
        return self._samples(list(relevant))

    def decide(self, claim: Expr, steps: int, *, one_sided: bool) -> int:
        """`YES`, `NO` or `UNKNOWN`. If `one_sided`, no effort goes into `NO`."""
        facts = self.facts
        self.step = "rewriting"
        rewritten = facts.rewriter.rewrite(claim)
        if rewritten.op == CONST:
            return answer_of(rewritten)
        if not claim.flags & PARTIAL or all(map(facts.ranges.is_nonzero, divisors_of(claim))):
            return self._decide(rewritten, steps, self.model(), one_sided=one_sided)
        # Points where the claim divides by zero bind no answer, so they are ruled out. The samples
        # and the model may be such points.
        outer, self.samples = self.samples, []
        facts.push()
        try:
            if not facts.add_defined(claim):
                return UNKNOWN
            rewritten = facts.rewriter.rewrite(rewritten)
            return self._decide(rewritten, steps, None, one_sided=one_sided)
        finally:
            facts.undo()
            self.samples = outer

    def _decide(self, claim: Expr, steps: int, model: Model | None, *, one_sided: bool) -> int:
        if claim.op == CONST:
            return answer_of(claim)
        # The outcomes that no point has been found for.
        goals = [claim] if one_sided else [claim, negation(claim)]
        if model is not None:
            self.step = "witnesses"
            goals = [goal for goal in goals if not model.reaches(negation(goal))]
        relevant = self.facts.connected(claim, _MAX_FACTS) if model is None else []
        # Points are checked against the nearest facts only, so where there are more, a point
        # may be no witness at all and proofs go first.
        chain_first = model is not None or len(relevant) > _MAX_FACTS
        proved = self._chain(goals, model) if chain_first else None
        if proved is None and goals:
            if model is not None:
                relevant = self.facts.connected(claim, _MAX_FACTS)
            goals = self._unrefuted(goals, relevant)
            proved = None if chain_first else self._chain(goals, None)
        for goal in goals:
            if proved is None and self._is_impossible(negation(goal), steps):
                proved = goal
        return UNKNOWN if proved is None else YES if proved is claim else NO

    def _unrefuted(self, goals: list[Expr], relevant: list[Expr]) -> list[Expr]:
        """The goals that fail at no standard point, nor near one."""
        self.step = "witnesses"
        denials = [negation(goal) for goal in goals]
        for sample in self._standard_points():
            if denials and sample.repair(relevant, 3):
                denials = [denial for denial in denials if not sample.holds(denial)]
        return [negation(p) for p in denials if self._repaired(p, relevant) is None]

    def _chain(self, goals: list[Expr], model: Model | None) -> Expr | None:
        for goal in goals:
            self.step = "chaining"
            if Chainer(self.facts, model).proves(goal):
                return goal
        return None

    def _is_impossible(self, p: Expr, steps: int) -> bool:
        self.step = "search"
        search = Search(self.facts, p, None, steps)
        search.run(p)
        return search.is_complete

    def _repaired(self, p: Expr, relevant: list[Expr]) -> Sample | None:
        """A point near a standard one that meets `p` and the facts."""
        wanted = [p] + relevant
        for style in (SMALL, HINTED):
            sample = Sample(self.facts.ranges, self.hints, style)
            sample.seed += style
            if sample.repair(wanted, 1 if _is_large(p) else _MOVES):
                return sample
        return None

    def is_consistent(self, topic: Expr, relevant: list[Expr]) -> bool:
        """False if the facts about `topic` are found to have no point."""
        if self._repaired(TRUE, relevant) is not None:
            return True
        search = Search(self.facts, topic, None, BRIEF)
        search.run(TRUE)
        return not search.is_complete

    def witness(self, p: Expr) -> Sample | None:
        """A point that meets `p` and the facts connected to it."""
        relevant = self.facts.connected(p)
        sample = self._repaired(p, relevant)
        if sample is not None:
            return sample
        search = Search(self.facts, p, None, THOROUGH)
        search.run(p)
        return search.witness

    def rough_range(self, e: Expr) -> Interval:
        """What the ranges give, before and after rewriting."""
        ranges = self.facts.ranges
        values = ranges.of(e)
        return meet(values, corner_range(ranges, self.facts.rewriter.rewrite(e))) or values

    def tight_range(self, e: Expr) -> Interval:
        values = self.rough_range(e)
        if values.is_point():
            return values
        e = self.facts.rewriter.rewrite(e)
        model = self.model()
        relevant = self.facts.connected(e, _MAX_FACTS if model is None else 0)
        if not relevant and e.depth <= 1 and not e.flags:  # independent symbols, added up
            return values
        values = self._through_facts(e, values)
        most = ceiling(self.facts, e) if relevant and e.flags & NONLINEAR else None
        if most is not None:
            values = meet(values, below(most)) or values
        seen: list[int] = []
        for sample in self._samples(relevant) if model is None else [model]:
            value = sample.value_of(e)
            if value is not None:
                seen.append(value)
        least = self._least(e, values, min(seen) if seen else None, relevant, model)
        if least is not None:
            values = meet(values, above(least)) or values
        least = self._least(
            scale(e, -1), image(values, -1, 0), -max(seen) if seen else None, relevant, model
        )
        return values if least is None else meet(values, below(-least)) or values

    def _through_facts(self, e: Expr, values: Interval) -> Interval:
        """Reads a long sum as a multiple of a long fact's sum, plus what is left over."""
        ranges = self.facts.ranges
        if len(e.coefs) > _MAX_SEARCHED_TERMS:
            facts = self.facts.about(symbols_of(e.args[0])[0])
            for fact in dict.fromkeys(facts[:_MAX_SEARCHED_TERMS] + facts[-_MAX_SEARCHED_TERMS:]):
                key = fact.args[0]
                own = split_by(key, e.args[0], 1)[0] if is_comparison(fact) else e
                if own.op == CONST and own.const != 0 and e.coefs[0] % own.const == 0:
                    ratio = e.coefs[0] // own.const
                    rest = ranges.of(combination(e, 1, key, -ratio, 0))
                    values = meet(values, plus(image(ranges.of(key), ratio, 0), rest)) or values
        return values

    def _least(
        self, e: Expr, values: Interval, seen: int | None, relevant: list[Expr], model: Model | None
    ) -> int | None:
        """A lower bound that may improve on `values`, given the least value `seen` at any point."""
        goal = values.lo if values.has_lo else -FAR
        if seen is not None and seen <= goal:
            return None
        if model is not None:
            if model.reaches(at_most(e, goal)):
                return None
            relevant = self.facts.connected(e, _MAX_FACTS)
        if self._repaired(at_most(e, goal), relevant):
            return None
        self.step = "search"
        search = Search(self.facts, e, e, _BOUNDING)
        search.best = seen
        search.run(TRUE)
        if search.is_complete:
            return search.best
        if search.floor is None or search.best is None:
            return search.floor
        return min(search.floor, search.best)
