"""Finds points that meet the facts. One point where a claim fails ends the search for a proof."""

import math
from typing import Any, Final

from mypy_extensions import i64

from dimwise.errors import DimwiseError, LimitError
from dimwise.expr.evaluate import Point
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    EQ,
    FLOAT,
    GE,
    GROUP,
    INT,
    LE,
    MAX,
    MIN,
    MOD,
    NE,
    OR,
    PRODUCT,
    SUM,
    SYMBOL,
    Expr,
)
from dimwise.expr.traversal import SHALLOW, symbols_of
from dimwise.prove.ranges import Ranges
from dimwise.prove.rounding import is_rounding, scaled_source

# Where a sample puts the symbols.
SMALL: Final = 0
HINTED: Final = 1
LARGE: Final = 2

FAR: Final = 1 << 72
"""A value past this is taken as a sign that an expression has no bound."""
_VERY_LARGE: Final = 1 << 100
_VISITS: Final = 24  # nodes that one move may try to change


class Sample(Point):
    """A point within the symbols' ranges, whose values are chosen when they are first needed."""

    def __init__(self, ranges: Ranges, hints: dict[Expr, Any], style: int) -> None:
        super().__init__({})
        self.ranges = ranges
        self.hints = hints
        self.style = style
        self.seed: i64 = 1
        self.spread = 13
        """How far apart a hinted sample puts the symbols that have no hint."""
        self.visits_left = 0
        self.overflowed = False
        """Set when a value was too large to compute, which is not the same as undefined."""

    def missing(self, symbol: Expr) -> Any:
        hint = self.hints.get(symbol) if self.style == HINTED else None
        if symbol.sort == FLOAT:
            wanted = hint if hint is not None else [0.0, -1.5, 1e6][self.style]
            allowed = self.ranges.of_float(symbol)
            return min(max(float(wanted), allowed.lo), allowed.hi)
        values = self.ranges.of(symbol)
        if self.style == LARGE:
            return values.nearest(_VERY_LARGE)
        if hint is None:
            hint = values.nearest(0)
            if self.style == HINTED and self.spread > 0:
                hint += 3 + int(symbol.hash) % self.spread
        return values.nearest(hint)

    def may_move(self, symbol: Expr, *, upward: bool) -> bool:
        return True

    def holds(self, p: Expr) -> bool:
        """Whether `p` is defined and true."""
        try:
            return self.truth(p)
        except DimwiseError as error:
            self.overflowed |= isinstance(error, LimitError)
            return False

    def value_of(self, e: Expr) -> int | None:
        try:
            return self.integer(e)
        except DimwiseError as error:
            self.overflowed |= isinstance(error, LimitError)
            return None

    def first_broken(self, facts: list[Expr]) -> Expr | None:
        for fact in facts:
            if not self.holds(fact):
                return fact
        return None

    def repair(self, facts: list[Expr], moves: int) -> bool:
        """Moves symbols, one broken fact at a time, until all hold or the moves run out."""
        for _ in range(moves):
            broken = self.first_broken(facts)
            if broken is None:
                return True
            self.visits_left = _VISITS
            try:
                self._satisfy(broken, 0)
            except DimwiseError:
                self._shake(broken)
        return self.first_broken(facts) is None

    def _pick(self, count: int) -> int:
        self.seed = (self.seed * 1103515245 + 12345) & 0x7FFFFFFF
        return int(self.seed >> 12) % count

    def _shake(self, e: Expr) -> None:
        symbols = symbols_of(e)
        if symbols:
            symbol = symbols[self._pick(len(symbols))]
            change = (1 + self._pick(1 << self._pick(8))) * (1 if self._pick(3) else -1)
            self._set(symbol, self.value(symbol) + change, upward=change > 0)

    def _set(self, symbol: Expr, value: Any, *, upward: bool) -> None:
        if symbol.sort == INT:
            self.assign(symbol, self.ranges.of(symbol).nearest(value, upward=upward))
        elif not math.isnan(value):
            allowed = self.ranges.of_float(symbol)
            self.assign(symbol, min(max(value, allowed.lo), allowed.hi))

    def _satisfy(self, p: Expr, depth: int) -> None:
        op = p.op
        if op == GE or op == LE or op == EQ:
            self._move(p.args[0], p.const)
        elif op == NE:
            upward = not self.ranges.of(p.args[0]).at_most(p.const)
            if upward and not self.ranges.of(p.args[0]).at_least(p.const):
                upward = self._pick(2) == 0
            self._move(p.args[0], p.const + (1 if upward else -1))
        elif op == OR and depth < 8:
            self._satisfy(p.args[self._pick(len(p.args))], depth + 1)
        elif op == AND and depth < 8:
            broken = self.first_broken(p.args)
            if broken is not None:
                self._satisfy(broken, depth + 1)
        elif op == CALL and p.name == "feq" and {p.args[0].op, p.args[1].op} == {CONST, SYMBOL}:
            a, b = p.args if p.args[0].op == SYMBOL else p.args[::-1]
            if a.sort == FLOAT:  # an integer is only ever compared with an infinity or a NaN
                self._set(a, self.value(b), upward=True)
        else:
            self._shake(p)

    def _move(self, e: Expr, target: int) -> None:
        """Tries to bring `e` to `target`, or just past it, by changing a few symbols."""
        if self.visits_left == 0:
            return
        self.visits_left -= 1
        now, op = self.integer(e), e.op
        if now == target or op == CONST:
            return
        upward = target > now
        if op == SYMBOL:
            self._set(e, target, upward=upward)
        elif e.depth > SHALLOW:
            self._shake(e)
        elif op == SUM or op == PRODUCT:
            self._move_operands(e, target, upward=upward)
        elif op == DIV or op == MOD:
            self._move_division(e, target, now)
        elif op == MIN or op == MAX:
            first = self._pick(len(e.args))
            for arg in e.args[first:] + e.args[:first]:
                if self.visits_left == 0:
                    break
                reached = self.integer(e)
                if reached != target and (target > reached) == upward == (
                    target > self.integer(arg)
                ):
                    self._move(arg, target)
        elif op == GROUP:
            self._move(e.args[0], target)
        else:
            source = scaled_source(self.ranges, e) if is_rounding(e) else None
            if source is None:
                self._shake(e)
            else:
                self._move(source[0], target * source[1])

    def _move_operands(self, e: Expr, target: int, *, upward: bool) -> None:
        count = len(e.args)
        first, tries = self._pick(count), 6
        for turn in range(count):
            index = (first + turn) % count
            arg = e.args[index]
            if e.op == SUM and arg.op == SYMBOL and count > 6:
                if self._is_stuck(arg, upward=(e.coefs[index] > 0) == upward):
                    continue
            tries -= 1
            now = self.integer(e)
            if tries < 0 or now == target or (target > now) != upward:
                return
            own = self.integer(arg)
            slope = e.coefs[index] if e.op == SUM else now // own if own != 0 else 1
            if slope != 0:
                change = -(-abs(target - now) // abs(slope))
                if e.op == PRODUCT and own == 0:
                    change = 1
                self._move(arg, own + (change if (slope > 0) == upward else -change))

    def _is_stuck(self, symbol: Expr, *, upward: bool) -> bool:
        values, now = self.ranges.of(symbol), self.integer(symbol)
        is_at_end = values.at_most(now) if upward else values.at_least(now)
        return is_at_end or not self.may_move(symbol, upward=upward)

    def _move_division(self, e: Expr, target: int, now: int) -> None:
        x, d = e.args[0], e.args[1]
        dividend, divisor = self.integer(x), self.integer(d)
        if e.op == DIV:
            wanted = target * divisor + (divisor - 1 if target < now and divisor > 0 else 0)
            if d.op != CONST and not self.ranges.of(x).contains(wanted):
                self._move(d, dividend // target if target != 0 else dividend + 1)
                return
        elif d.op != CONST and target >= divisor > 0:
            self._move(d, target + 1)
            return
        else:
            wanted = dividend + target - now
            values = self.ranges.of(x)
            if not values.contains(wanted):
                wanted += abs(divisor) if values.at_least(wanted) else -abs(divisor)
        self._move(x, wanted)
