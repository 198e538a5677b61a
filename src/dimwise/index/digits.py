"""Reads an index as mixed-radix digits of one variable `x`.

Every digit is a difference of quotients, `x//a % b == x//a - b*(x//(a*b))`. So a block is a sum of
the quotients `x // place`, each with a weight, in which every place divides the next.
"""

from typing import final

from dimwise.expr.division import floordiv, mod
from dimwise.expr.factoring import atoms_of, exact_quotient, split_by
from dimwise.expr.logic import at_least, equals, less_equal
from dimwise.expr.node import DIV, MOD, ONE, ZERO, Expr, constant
from dimwise.expr.polynomial import add, multiply, scale, shift, subtract
from dimwise.expr.traversal import SHALLOW, mentions
from dimwise.index.simplifier import simplify
from dimwise.prove.prover import Prover
from dimwise.prove.solver import BRIEF
from dimwise.prove.witness import HINTED, Sample


@final
class Quotients:
    """`offset` plus the sum of `weight * (x // place)`; `weights` is keyed by place."""

    def __init__(self, offset: Expr) -> None:
        self.offset = offset
        self.weights: dict[Expr, Expr] = {}

    def add_weight(self, place: Expr, weight: Expr) -> None:
        earlier = self.weights.get(place)
        total = weight if earlier is None else add(earlier, weight)
        if total is ZERO:
            self.weights.pop(place, None)
        else:
            self.weights[place] = total

    def add(self, other: Quotients, factor: Expr) -> None:
        if other.offset is not ZERO:
            self.offset = add(self.offset, multiply(factor, other.offset))
        for place, weight in other.weights.items():
            self.add_weight(place, multiply(factor, weight))


@final
class DigitReader:
    """For a context in which `0 <= x < extent`."""

    def __init__(self, prover: Prover, x: Expr, extent: Expr) -> None:
        self.prover = prover
        self.x = x
        self.extent = extent
        self.atoms: dict[Expr, Quotients] = {}

    def _proves(self, claim: Expr) -> bool:
        return self.prover.proves(claim, steps=BRIEF)

    def read(self, e: Expr) -> Quotients | None:
        if not mentions(e, self.x):
            return Quotients(e)
        if e.depth > 4 * SHALLOW:
            return None
        result = Quotients(ZERO)
        for atom in atoms_of(e):
            if mentions(atom, self.x):
                factor, e = split_by(e, atom, 1)
                part = None if mentions(factor, self.x) else self._read_atom(atom)
                if part is None:
                    return None
                result.add(part, factor)
        result.offset = add(result.offset, e)
        return result

    def _read_atom(self, atom: Expr) -> Quotients | None:
        result = self.atoms.get(atom)
        if result is not None:
            return result
        result = Quotients(ZERO)
        if atom is self.x:
            result.add_weight(ONE, ONE)
        else:
            if (atom.op != DIV and atom.op != MOD) or mentions(atom.args[1], self.x):
                return None
            inner = self.read(atom.args[0])
            quotient = None if inner is None else self._divide(inner, atom.args[1])
            if inner is None or quotient is None:
                return None
            if atom.op == DIV:
                result = quotient
            else:
                result.add(inner, ONE)
                result.add(quotient, scale(atom.args[1], -1))
        self.atoms[atom] = result
        return result

    def _divide(self, form: Quotients, d: Expr) -> Quotients | None:
        """`d > 0` must divide all weights but one, which is 1 or -1."""
        if not self._proves(at_least(d, 0)):
            return None
        result = Quotients(ZERO)
        offset, is_split = form.offset, False
        for place, weight in form.weights.items():
            is_unit = weight is ONE or weight is constant(-1)
            share = None if is_unit else self._exact(weight, d)
            if share is not None:
                result.add_weight(place, share)
            elif is_split or not is_unit:
                return None
            else:  # (x//a) // d == x // (a*d), and (-y - 1) // d == -(y // d) - 1
                is_split = True
                result.add_weight(multiply(place, d), weight)
                offset = shift(offset, int(weight is not ONE))
                result.offset = constant(-int(weight is not ONE))
        share = self._exact(offset, d) if is_split else floordiv(offset, d)
        if share is None:
            return None
        result.offset = add(result.offset, share)
        return result

    def _exact(self, a: Expr, b: Expr) -> Expr | None:
        """`a / b`, if the facts make it an integer."""
        quotient = exact_quotient(a, b)
        if quotient is not None or (a.mask | b.mask) == 0:
            return quotient
        if not self._proves(equals(mod(a, b), 0)):
            return None
        return simplify(self.prover, floordiv(a, b))

    def digits(self, form: Quotients) -> tuple[list[Expr], list[Expr]] | None:
        """The dims and strides, outermost first, if the places chain up to the extent."""
        places = [place for place in form.weights if place is not ONE]
        if len(places) > 1:
            sample = Sample(self.prover.store.ranges, {}, HINTED)
            order = [(sample.value_of(p) or 0, p.depth, i) for i, p in enumerate(places)]
            order.sort()
            places = [places[entry[2]] for entry in order]
        # A place at or past the extent has the quotient 0.
        while places and (places[-1] is self.extent or self._is_past(places[-1])):
            places.pop()
        dims: list[Expr] = []
        strides = [form.weights.get(ONE, ZERO)]
        below = ONE
        for place in places:
            dim = self._exact(place, below)
            if dim is None:
                return None
            stride = add(form.weights[place], multiply(dim, strides[-1]))
            if dim is ONE:
                strides[-1] = stride
            else:
                dims.append(dim)
                strides.append(stride)
            below = place
        top = self._exact(self.extent, below)
        return None if top is None else ([top] + dims[::-1], strides[::-1])

    def _is_past(self, place: Expr) -> bool:
        if self.prover.store.ranges.of(subtract(place, self.extent)).at_most(-1):
            return False
        count = exact_quotient(self.extent, place)
        if count is not None:
            return self.prover.store.ranges.of(count).at_most(1)
        return self._proves(less_equal(self.extent, place))
