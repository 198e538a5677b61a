"""One point that meets all of very many facts, kept up to date as they come and go.

Testing a fresh point takes time in the number of facts. Moving this one takes time only in the
facts that the move can break. It serves to save work: no proof rests on it.
"""

from typing import Any, Final, final

from dimwise.expr.node import GE, LE, SUM, SYMBOL, Expr
from dimwise.expr.traversal import symbols_of
from dimwise.prove.declaration import Declaration
from dimwise.prove.ranges import Ranges
from dimwise.prove.witness import HINTED, Sample

# For each attempt, the most facts that moving one symbol may put at risk.
_RISKS: Final = [0, 4, 16, 16, 32]
_MOVES: Final = 8
_NO_FACTS: Final[list[Expr]] = []


@final
class Model(Sample):
    def __init__(self, ranges: Ranges, hints: dict[Expr, Any]) -> None:
        super().__init__(ranges, hints, HINTED)
        self.spread = 0
        self.met = 0
        """How many of the entries it is known to meet."""
        self._broken_by_rise: dict[Expr, list[Expr]] = {}
        self._broken_by_fall: dict[Expr, list[Expr]] = {}
        # Each list above that has grown, and the entry that it grew for.
        self._grown: list[list[Expr]] = []
        self._grown_for: list[int] = []
        self._risk = 0
        self._earlier: dict[Expr, Any] = {}
        self._suspects: list[Expr] = []

    def catch_up(self, entries: list[Declaration | Expr]) -> bool:
        """Moves to meet the entries that it has not met yet. False if it cannot."""
        while self._grown_for and self._grown_for[-1] >= self.met:
            self._grown_for.pop()
            facts = self._grown.pop()
            if facts:
                facts.pop()
        while self.met < len(entries):
            entry = entries[self.met]
            for fact in entry.facts() if isinstance(entry, Declaration) else [entry]:
                if not self.reaches(fact, stay=True):
                    return False
                self._watch(fact)
            self.met += 1
        return True

    def _watch(self, fact: Expr) -> None:
        if (fact.op == GE or fact.op == LE) and fact.depth <= 2:
            key = fact.args[0]
            if key.op == SYMBOL:  # a move never leaves the symbol's range
                return
            if key.op == SUM:
                for index, symbol in enumerate(key.args):
                    self._watch_symbol(symbol, fact, rise=(key.coefs[index] > 0) == (fact.op == LE))
                return
        for symbol in symbols_of(fact):
            self._watch_symbol(symbol, fact, rise=True)
            self._watch_symbol(symbol, fact, rise=False)

    def _watch_symbol(self, symbol: Expr, fact: Expr, *, rise: bool) -> None:
        table = self._broken_by_rise if rise else self._broken_by_fall
        facts = table.get(symbol)
        if facts is None:
            facts = table[symbol] = []
        elif len(facts) > _RISKS[-1]:  # it will not move that way while these facts last
            return
        self._grown.append(facts)
        self._grown_for.append(self.met)
        facts.append(fact)

    def _at_risk(self, symbol: Expr, *, upward: bool) -> list[Expr]:
        return (self._broken_by_rise if upward else self._broken_by_fall).get(symbol, _NO_FACTS)

    def may_move(self, symbol: Expr, *, upward: bool) -> bool:
        return (
            symbol not in self._earlier and len(self._at_risk(symbol, upward=upward)) <= self._risk
        )

    def assign(self, symbol: Expr, value: Any) -> None:
        now = self.value(symbol)
        if value != now and self.may_move(symbol, upward=value > now):
            self._earlier[symbol] = now
            self._suspects.extend(self._at_risk(symbol, upward=value > now))
            super().assign(symbol, value)

    def reaches(self, p: Expr, *, stay: bool = False) -> bool:
        """Whether a few moves give a point that meets `p` too. It goes back unless told to stay."""
        if self.holds(p):
            return True
        for risk in _RISKS:
            self._risk, self._earlier, self._suspects = risk, {}, [p]
            reached = self.repair(self._suspects, _MOVES if risk > 0 else 1)
            if self._earlier and not (reached and stay):
                self.values.update(self._earlier)
                self.computed.clear()
            if reached:
                return True
        return False
