"""Which iteration of a store writes a given element. The answer is guessed, then proved."""

from dataclasses import dataclass
from typing import Final

from dimwise.errors import DivisionByZeroError
from dimwise.expr.division import floordiv, mod
from dimwise.expr.factoring import split_by
from dimwise.expr.logic import all_of, any_of, equal
from dimwise.expr.node import DIV, MOD, ONE, ZERO, Expr
from dimwise.expr.polynomial import add, multiply, scale, shift, subtract, total
from dimwise.expr.substitution import substitute
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import mentions, symbols_of
from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import Access, depends_on_data, estimate
from dimwise.loops.analysis.scopes import holds_within
from dimwise.loops.ir.nodes import Loop
from dimwise.loops.ir.walk import mentions_any
from dimwise.shapes.domain import defined

_PLACEHOLDER: Final = 2


@dataclass(frozen=True, eq=False)
class Inverse:
    """`guess` gives each loop variable of the store in terms of the indices `element`."""

    store: Access
    element: list[Expr]
    guess: dict[Expr, Expr]

    def iteration(self, indices: tuple[Expr, ...]) -> dict[Expr, Expr]:
        given = dict(zip(self.element, indices))
        return {var: substitute(e, given) for var, e in self.guess.items()}

    def _computable(self, indices: tuple[Expr, ...]) -> Expr:
        needs = all_of([defined(e) for e in self.guess.values()])
        return substitute(needs, dict(zip(self.element, indices)))

    def covers(self, indices: tuple[Expr, ...]) -> Expr:
        """When the guessed iteration runs, and does write this element."""
        at = self.iteration(indices)
        hits = [
            equal(substitute(own, at), index) for own, index in zip(self.store.indices, indices)
        ]
        runs = [substitute(fact, at) for fact in self.store.facts]
        return all_of([self._computable(indices), *runs, *hits])

    def is_unique(self, ctx: Context) -> bool:
        """Whether no iteration but the guessed one writes an element."""
        indices = self.store.indices
        back = [equal(e, var) for var, e in self.iteration(indices).items()]
        claim = all_of([self._computable(indices), *back])
        return holds_within(ctx, self.store.frames, claim)


def invert(store: Access) -> Inverse | None:
    """None if data decide what the store writes."""
    if depends_on_data(store.frames, store.indices):
        return None
    element = [symbol(f"element{dim}", kind=_PLACEHOLDER) for dim in range(len(store.indices))]
    unknown = {loop.var: loop for loop in store.loops}
    guess: dict[Expr, Expr] = {}
    order = sorted(zip(store.indices, element), key=lambda pair: len(symbols_of(pair[0])))
    for index, target in order:
        solved = _solve_linear(substitute(index, guess), target, unknown, guess)
        guess.update(solved)
        unknown = {var: loop for var, loop in unknown.items() if var not in solved}
    for var, loop in unknown.items():
        places = [(_place(index, var), target) for index, target in order]
        digits = [multiply(place, target) for place, target in places if place is not None]
        guess[var] = total(digits) if digits else substitute(shift(loop.stop, -1), guess)
    own = {loop.var for loop in store.loops}
    return (
        None
        if any(mentions_any(e, own) for e in guess.values())
        else Inverse(store, element, guess)
    )


def is_covered(ctx: Context, access: Access, stores: list[Access]) -> bool:
    """Whether the stores, between them, are proved to write every element that `access` meets."""
    try:
        claim = any_of(
            [inverse.covers(access.indices) for inverse in map(invert, stores) if inverse]
        )
    except DivisionByZeroError:
        return False
    return holds_within(ctx, access.frames, claim)


def _solve_linear(
    index: Expr, target: Expr, unknown: dict[Expr, Loop], known: dict[Expr, Expr]
) -> dict[Expr, Expr]:
    """Reads `target` as mixed-radix digits, the variable with the greatest stride first."""
    pending = set(unknown)
    steps = []
    rest = target
    for var, loop in unknown.items():
        if mentions(index, var):
            slope, index = split_by(index, var, 1)
            if slope is ZERO or mentions_any(slope, pending):
                return {}
            sign = 1 if estimate(slope) >= 0 else -1
            origin = substitute(loop.start if sign > 0 else shift(loop.stop, -1), known)
            origin = ZERO if mentions_any(origin, pending) else origin
            steps.append((var, scale(slope, sign), sign, origin))
            rest = subtract(rest, multiply(slope, origin))
    if mentions_any(index, pending):
        return {}
    rest = subtract(rest, index)
    solved = {}
    for var, stride, sign, origin in sorted(steps, key=lambda step: -estimate(step[1])):
        solved[var] = add(origin, scale(floordiv(rest, stride), sign))
        rest = mod(rest, stride)
    return solved


def _place(index: Expr, var: Expr) -> Expr | None:
    """The `a` of an index that is a digit of the variable, `var // a % b`."""
    place = ONE
    while index.op in (DIV, MOD):
        place = multiply(place, index.args[1]) if index.op == DIV else place
        index = index.args[0]
    return place if index is var else None
