"""Random questions as Python text, and their true values by plain evaluation.

Hypothesis supplies one string of bytes a case. Smaller bytes make simpler choices, so a failure
shrinks to a minimal reproducer, which is printed as a note.
"""

import itertools
import math
import random

import hypothesis
import pytest
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

import dimwise as dw
from support.scale import SEED, cases

SIZE = 160
NAMES = ("a", "b", "c")
UNDEFINED = object()
LANDMARKS = (2**31, -(2**31), 2**53, -(2**53), 2**63, -(2**63))


def natural_power(base, exponent):
    if not 0 <= exponent <= 300:
        raise ValueError
    return base**exponent


GLOBALS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "log2": math.log2,
    "oo": math.inf,
    "PowByNatural": natural_power,
}


class Choices:
    def __init__(self, data):
        self.data = iter(data)

    def below(self, count):
        return next(self.data, 0) % count

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def pick(self, *options):
        return options[self.below(len(options))]

    def one_in(self, count):
        return self.below(count) == count - 1


def fuzz(usual):
    """Runs a test, which takes `Choices`, on this many seeded cases."""

    def decorate(test):
        @seed(SEED)
        @settings(
            max_examples=min(usual, cases(usual)),
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.binary(min_size=SIZE, max_size=SIZE))
        def explore(data):
            test(Choices(data))

        @pytest.mark.fuzz
        def run():
            explore()
            # Hypothesis costs more than most cases do, so long runs draw the rest directly.
            rng = random.Random(f"{SEED} {test.__name__}")
            for _ in range(cases(usual) - usual):
                if fails(test, data := rng.randbytes(SIZE)):
                    example(shrunk(test, data))(explore)()

        return run

    return decorate


def fails(test, data):
    try:
        test(Choices(data))
    except Exception:
        return True
    return False


def shrunk(test, data):
    for position in [*range(SIZE)] * 2:
        for replacement in (b"", b"\0"):
            trial = (data[:position] + replacement + data[position + 1 :]).ljust(SIZE, b"\0")
            if trial < data and fails(test, trial):
                data = trial
    return data


def note(text):
    if hypothesis.currently_in_test_context():
        hypothesis.note(text)


def number(choices):
    return choices.pick(1, 2, 0, 3, 4, -1, -2, 6, 8, -3, 5, 12, 7, -8, 16)


def divisor(choices, depth, names):
    kind = choices.below(8)
    if kind < 5:
        return f"({choices.pick(2, 3, 4, 8, -2, 6, -3, 1, 12, -1)})"
    if kind == 5:
        return choices.pick(*names)
    if kind == 6:
        return f"({choices.pick(2, 3, -2, *names)}*{choices.pick(*names)})"
    return integer(choices, depth - 1, names)


def integer(choices, depth, names=NAMES, plain=False):
    """`plain` keeps to what an SMT solver's integers can express."""
    if depth <= 0 or choices.one_in(9):
        return f"({number(choices)})" if choices.one_in(4) else choices.pick(*names)

    def operand():
        return integer(choices, depth - 1, names, plain)

    kind = choices.below(17 if plain else 21)
    if kind < 4:
        return f"({operand()} {choices.pick('+', '-')} {operand()})"
    if kind < 6:
        return f"({number(choices)}*{operand()} + {operand()})"
    if kind < 8:
        return f"({operand()} * {operand()})"
    if kind < 13:
        by = divisor(choices, 1 if plain else depth, names)
        return f"({operand()} {choices.pick('//', '%')} {by})"
    if kind < 15:
        return f"{choices.pick('min', 'max')}({operand()}, {operand()})"
    if kind == 15:
        return choices.pick(f"abs({operand()})", f"(-{operand()})")
    if kind == 16:
        return f"({operand()} if {predicate(choices, depth - 1, names, plain)} else {operand()})"
    if kind == 17:
        return f"({operand()} {choices.pick('&', '|', '^')} {operand()})"
    if kind == 18:
        return choices.pick(
            f"({operand()} >> 2)",
            f"({operand()} << 1)",
            f"({operand()} ** 2)",
            f"(~{operand()})",
            f"PowByNatural({choices.pick('2', operand())}, {operand()} % 7)",
            f"round({operand()}, -1)",
        )
    return f"{choices.pick('int', 'floor', 'ceil', 'round')}({real(choices, depth - 1, names)})"


def real(choices, depth, names=NAMES):
    kind = choices.below(9 if depth > 0 else 3)
    if kind == 0:
        return f"float({integer(choices, depth, names)})"
    if kind == 1:
        return f"({integer(choices, depth, names)} / {divisor(choices, depth, names)})"
    factor = choices.pick(0.5, 1.5, 0.1, -0.25, 0.3333333333333333, 3.0, 1e300)
    if kind == 2:
        return f"({factor} * {integer(choices, depth, names)})"
    x = real(choices, depth - 1, names)
    if kind < 6:
        other = choices.pick(str(factor), real(choices, depth - 1, names))
        return f"({x} {choices.pick('+', '*', '-', '/', '%', '//')} {other})"
    if kind == 6:
        return f"{choices.pick('min', 'max')}({x}, {real(choices, depth - 1, names)})"
    return f"{choices.pick('abs', 'sqrt', 'log2', '-')}({x})"


def mixed(choices, depth, names=NAMES):
    """A value that Python computes as an integer at some points and as a float at others."""
    a, b = integer(choices, depth - 1, names), choices.pick("0.0", "2.5", real(choices, 0, names))
    text = choices.pick(f"max({b}, {a})", f"min({a}, {b})", f"({a} if a > b else {b})")
    forms = ["{}", "({} + a)", "(3*{})", "({} // 2)", "({} / b)", "float({})", "int({})", "(-{})"]
    return choices.pick(*forms).format(choices.pick(*forms).format(text))


def predicate(choices, depth, names=NAMES, plain=False):
    kind = choices.below(12)
    if kind > 8 and depth > 0:
        parts = [predicate(choices, depth - 1, names, plain) for _ in range(2)]
        if kind == 9:
            return f"(not {parts[0]})"
        return f"({parts[0]} {choices.pick('and', 'or')} {parts[1]})"
    sign = choices.pick("<=", "<", "==", "!=", ">=", ">")
    if kind == 8 and not plain:
        return (
            f"({real(choices, depth - 1, names)} {sign} {choices.pick('0.5', 'a', '2.0', 'a/2')})"
        )
    left = integer(choices, depth, names, plain)
    return f"({left} {sign} {integer(choices, choices.below(max(depth, 0) + 1), names, plain)})"


def function_of(text, names=NAMES):
    """Evaluates text as Python at a point; `UNDEFINED` where it has no value."""
    compiled = eval(f"lambda {', '.join(names)}: {text}", GLOBALS)

    def value(point):
        try:
            return compiled(*point)
        except ZeroDivisionError, OverflowError, ValueError:
            return UNDEFINED

    return value


def parsed(text):
    """The expression, or None where the text divides by a constant 0 or the like."""
    note(f"expression: {text}")
    try:
        return dw.parse(text)
    except dw.DivisionByZeroError, dw.UndefinedError:
        return None


class World:
    """A context with random ranges and facts, and points that meet them."""

    def __init__(self, choices, plain=False):
        self.ctx = dw.Context()
        self.ranges, axes = {}, []
        for name in NAMES:
            start = choices.pick(0, 1, 2, -3, -1, -6, 5, 14)
            if choices.one_in(12):
                start += choices.pick(*LANDMARKS) - 2
            values = list(range(start, start + choices.pick(7, 5, 2, 1, 9)))
            low = None if choices.one_in(4) else values[0]
            high = None if choices.one_in(2) else values[-1]
            if low is None:
                values += [start - 2, start - 37, start - 2**53 - 1]
            if high is None:
                values += [values[0] + 11, values[0] + 48, max(values) + 2**53 + 1]
            self.ctx.symbol(name, low, high, hint=choices.pick(None, values[0], 3))
            self.ranges[name] = (low, high)
            axes.append(values)
        note(f"ranges: {self.ranges}")
        self.points = list(itertools.product(*axes))
        if len(self.points) > 400:  # a step that is coprime to every axis spreads the rest evenly
            self.points = [self.points[k * 211 % len(self.points)] for k in range(400)]
        self.facts = []
        for _ in range(choices.below(4)):
            text = predicate(choices, choices.below(3), plain=plain)
            self.assume(text, choices)

    def assume(self, text, choices):
        fact, holds = parsed(text), function_of(text)
        if fact is None:
            return
        kept = [point for point in self.points if holds(point) is True]
        try:
            self.ctx.assume(fact, check=choices.one_in(2))
        except dw.ContradictionError:
            assert not kept, f"{text} holds at {kept[0]}"
            return
        note("  is a fact")
        self.facts.append(text)
        self.points = kept

    def values(self, text):
        """The points where the text is defined, with its values."""
        value = function_of(text)
        return [(p, v) for p, v in zip(self.points, map(value, self.points)) if v is not UNDEFINED]


def same(a, b):
    return a == b or (a != a and b != b)
