"""What is known of each expression, and the ranges and truth values that follow bottom-up.

Every result holds wherever the facts do and the expression is defined.
"""

from typing import Final, final

from dimwise.expr.factoring import factorize
from dimwise.expr.integers import gcd, mul
from dimwise.expr.logic import is_comparison
from dimwise.expr.node import (
    AND,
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
    MIXED,
    MOD,
    NONLINEAR,
    NOT,
    OR,
    PRODUCT,
    SUM,
    SYMBOL,
    TRUE,
    WHERE,
    Expr,
)
from dimwise.expr.polynomial import key_of, key_scale
from dimwise.expr.traversal import SHALLOW, deep_operands
from dimwise.prove import float_interval, interval
from dimwise.prove.float_interval import ANY_FLOAT, FloatInterval
from dimwise.prove.interval import EVERYTHING, Interval, image, meet, times

NO: Final = 0
YES: Final = 1
UNKNOWN: Final = 2

_ROUNDED: Final = ("fadd", "fsub", "fmul")


def opposite(answer: int) -> int:
    return NO if answer == YES else YES if answer == NO else UNKNOWN


def answer_of(truth_value: Expr) -> int:
    return YES if truth_value is TRUE else NO


@final
class Ranges:
    def __init__(self) -> None:
        # Keyed by atoms, products and the keys of sums.
        self.known: dict[Expr, Interval] = {}
        self.known_floats: dict[Expr, FloatInterval] = {}
        # Disequalities, disjunctions and float comparisons that are facts, and their negations.
        self.known_truths: dict[Expr, bool] = {}
        self.excluded: dict[Expr, dict[int, bool]] = {}
        self.has_sums = False
        # Whether a computed value has depended on a truth value, and not on ranges alone.
        self.has_choices = False
        self.computed: dict[Expr, object] = {}
        self.clash = False
        """Set when a computed range misses a known one, so that the facts cannot all hold."""

    def of(self, e: Expr) -> Interval:
        """The range of an integer expression."""
        if e.op == SYMBOL:
            known = self.known.get(e)
            return EVERYTHING if known is None else known
        if e.op == CONST:
            return interval.point(e.const)
        cached = self.computed.get(e)
        if isinstance(cached, Interval):
            return cached
        if e.depth > SHALLOW:
            self._prepare(e)
        result = self.from_operands(e)
        if e.op != SUM:
            known = self.known.get(e)
        elif self.has_sums and len(e.args) > 1:
            known = self.known.get(key_of(e))
            if known is not None:
                known = image(known, key_scale(e), e.const)
        else:
            known = None
        if known is not None:
            both = meet(result, known)
            self.clash |= both is None
            result = known if both is None else both
        self.computed[e] = result
        return result

    def _prepare(self, e: Expr) -> None:
        for operand in deep_operands(e, self.computed):
            if operand.sort == INT:
                self.of(operand)
            elif operand.sort == BOOL:
                self.has_choices = True
                self.computed[operand] = self.truth(operand)
            else:
                self.of_float(operand)

    def from_operands(self, e: Expr) -> Interval:
        """The range that the operands give, without what is known of `e` itself."""
        op, args = e.op, e.args
        if op == SUM:
            return self._sum(e)
        if op == PRODUCT:
            return self.product(args)
        if op == DIV:
            return interval.quotient(self.of(args[0]), self.of_divisor(args[1]))
        if op == MOD:
            return interval.remainder(self.of(args[0]), self.of_divisor(args[1]))
        if op == MIN or op == MAX:
            result = self.of(args[0])
            for index in range(1, len(args)):
                other = self.of(args[index])
                result = (
                    interval.greater(result, other) if op == MAX else interval.lesser(result, other)
                )
            if op == MAX and len(args) == 2 and _opposed(args[0], args[1]):
                return meet(result, interval.above(0)) or result
            return result
        if op == WHERE:
            self.has_choices = True
            taken = self.truth(args[0])
            if taken != UNKNOWN:
                return self.of(args[1] if taken == YES else args[2])
            return interval.hull(self.of(args[1]), self.of(args[2]))
        if op == GROUP:
            return self.of(args[0])
        return self._call(e) if op == CALL else EVERYTHING

    def of_divisor(self, d: Expr) -> Interval:
        """A stride such as `n*m - n` shows its sign only as the product `n*(m - 1)`."""
        values = self.of(d)
        if d.op != SUM or not d.flags & NONLINEAR or values.at_least(1) or d.depth > SHALLOW:
            return values
        factored = interval.point(1)
        for factor in factorize(d):
            factored = times(factored, self.of(factor))
        return meet(values, factored) or values

    def _sum(self, e: Expr) -> Interval:
        lo = hi = offset = e.const
        has_lo = has_hi = True
        step = 0
        coefs = e.coefs
        for index, arg in enumerate(e.args):
            coef, term = coefs[index], self.of(arg)
            if coef > 0:
                lo, has_lo = lo + mul(coef, term.lo), has_lo and term.has_lo
                hi, has_hi = hi + mul(coef, term.hi), has_hi and term.has_hi
            else:
                lo, has_lo = lo + mul(coef, term.hi), has_lo and term.has_hi
                hi, has_hi = hi + mul(coef, term.lo), has_hi and term.has_lo
            if step != 1:
                step = gcd(mul(coef, term.step), step)
                offset += mul(coef, term.offset)
        return interval.span(lo, hi, step, offset, has_lo=has_lo, has_hi=has_hi)

    def product(self, factors: list[Expr]) -> Interval:
        result: Interval | None = None
        index = 0
        while index < len(factors):
            atom, start = factors[index], index
            while index < len(factors) and factors[index] is atom:
                index += 1
            factor = interval.power(self.of(atom), index - start)
            result = factor if result is None else times(result, factor)
        return interval.point(1) if result is None else result

    def _call(self, e: Expr) -> Interval:
        if e.name == "is_dense":
            return interval.between(0, 1)
        if e.args[0].sort != INT:
            return float_interval.rounded_to_integer(e.name, self.of_float(e.args[0]))
        a, b = self.of(e.args[0]), self.of(e.args[1])
        return interval.raised(a, b) if e.name == "pow" else interval.bitwise(e.name, a, b)

    def of_float(self, e: Expr) -> FloatInterval:
        """The range of a float expression, or a float range around an integer one."""
        if e.sort == INT:
            return float_interval.enclosing(self.of(e))
        if e.op == CONST:
            return float_interval.exactly(e.real)
        cached = self.computed.get(e)
        if isinstance(cached, FloatInterval):
            return cached
        if e.depth > SHALLOW:
            self._prepare(e)
        result = self._float_from_operands(e)
        known = self.known_floats.get(e)
        if known is not None:
            lo, hi = max(result.lo, known.lo), min(result.hi, known.hi)
            self.clash |= lo > hi
            result = FloatInterval(lo, hi, nan=False) if lo <= hi else known
        self.computed[e] = result
        return result

    def _float_from_operands(self, e: Expr) -> FloatInterval:
        if e.op == SYMBOL:
            return ANY_FLOAT
        if e.op == WHERE:
            a, b = self.of_float(e.args[1]), self.of_float(e.args[2])
            return FloatInterval(min(a.lo, b.lo), max(a.hi, b.hi), nan=a.nan or b.nan)
        if e.name == "float":
            return float_interval.converted(self.of(e.args[0]))
        if e.name == "exact":
            return self.of_float(e.args[0])
        if e.name == "truediv":
            return float_interval.ratio(self.of(e.args[0]), self.of(e.args[1]))
        result = float_interval.function(e.name, [self.of_float(arg) for arg in e.args])
        # Arithmetic on integers is not rounded, so it may fall just outside the rounded ends.
        return float_interval.widened(result) if e.flags & MIXED and e.name in _ROUNDED else result

    def truth(self, p: Expr) -> int:
        """`YES`, `NO` or `UNKNOWN`."""
        op = p.op
        if op == CONST:
            return answer_of(p)
        if p.depth > SHALLOW:
            cached = self.computed.get(p)
            if isinstance(cached, int):
                return cached
            self._prepare(p)
        if is_comparison(p):
            return self.compare(op, p.args[0], self.of(p.args[0]), p.const)
        known = self.known_truths.get(p)
        if known is not None:
            return YES if known else NO
        return self.truth_from_operands(p)

    def compare(self, op: int, key: Expr, values: Interval, bound: int) -> int:
        if op == GE:
            return YES if values.at_least(bound) else NO if values.at_most(bound - 1) else UNKNOWN
        if op == LE:
            return YES if values.at_most(bound) else NO if values.at_least(bound + 1) else UNKNOWN
        if not values.contains(bound) or self.is_excluded(key, bound):
            return NO if op == EQ else YES
        return UNKNOWN if not values.is_point() else YES if op == EQ else NO

    def is_excluded(self, key: Expr, value: int) -> bool:
        values = self.excluded.get(key)
        return values is not None and value in values

    def is_nonzero(self, e: Expr) -> bool:
        return not self.of_divisor(e).contains(0) or self.is_excluded(e, 0)

    def truth_from_operands(self, p: Expr) -> int:
        if p.op == NOT:
            return opposite(self.truth(p.args[0]))
        if p.op == AND or p.op == OR:
            cached = self.computed.get(p)
            if isinstance(cached, int):
                return cached
            self.has_choices = True
            decisive = YES if p.op == OR else NO
            result = opposite(decisive)
            for arg in p.args:
                answer = self.truth(arg)
                if answer != opposite(decisive):
                    result = answer
                    if answer == decisive:
                        break
            self.computed[p] = result
            return result
        a, b = self.of_float(p.args[0]), self.of_float(p.args[1])
        same = p.args[0] is p.args[1]
        # A NaN makes every comparison false.
        if p.name == "flt":
            always, never = a.hi < b.lo, a.lo >= b.hi or same
        elif p.name == "fle":
            always, never = a.hi <= b.lo or same, a.lo > b.hi
        else:
            always, never = a.lo == a.hi == b.lo == b.hi or same, a.lo > b.hi or a.hi < b.lo
        return NO if never else YES if always and not a.nan and not b.nan else UNKNOWN


def _opposed(a: Expr, b: Expr) -> bool:
    """Whether `a + b` is a constant that is not negative, as in `abs`."""
    if a.op == CONST or a.mask != b.mask or key_of(a) is not key_of(b):
        return False
    return a.coefs[0] == -b.coefs[0] and a.const + b.const >= 0
