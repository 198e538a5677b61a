"""From dimwise to sympy's own classes.

Expressions are already in normal form, so they are assembled in sympy's canonical order without
running its evaluation, which is slow.
"""

from functools import cmp_to_key
from itertools import groupby
from typing import Any

import sympy

from dimwise.expr.node import (
    AND,
    BOOL,
    CALL,
    CONST,
    DIV,
    EQ,
    FLOAT,
    GE,
    GROUP,
    LE,
    MAX,
    MIN,
    MOD,
    NE,
    NOT,
    OR,
    PRODUCT,
    SUM,
    SYMBOL,
    WHERE,
    Expr,
)
from dimwise.expr.polynomial import Terms
from dimwise.expr.printer import brief
from dimwise.expr.traversal import deep_operands
from dimwise.sympy.reader import ConversionError, Reader

_CANONICAL = cmp_to_key(sympy.Basic.compare)
_RELATIONS = {GE: sympy.Ge, LE: sympy.Le, EQ: sympy.Eq, NE: sympy.Ne}
_CONNECTIVES = {AND: sympy.And, OR: sympy.Or, NOT: sympy.Not}


def assemble(kind: Any, operands: list[Any]) -> Any:
    """The `Add` or `Mul` of operands that sympy would not combine, in the order it gives them."""
    if len(operands) > 8:
        # Names order symbols as sympy does, so this leaves its slow comparison little to do.
        operands = sorted(operands, key=lambda operand: getattr(operand, "name", ""))
    numbers = [operand for operand in operands if operand.is_Number]
    others = sorted((operand for operand in operands if not operand.is_Number), key=_CANONICAL)
    return kind._from_args(numbers + others, is_commutative=True)


class Writer:
    """Converts expressions, each distinct one once. `reader` turns the results back."""

    extrema: dict[int, Any] = {MIN: sympy.Min, MAX: sympy.Max}  # noqa: RUF012

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.written: dict[Expr, Any] = {}

    def write(self, e: Expr) -> Any:
        result = self.written.get(e)
        if result is None:
            for operand in deep_operands(e, self.written):
                self.write(operand)
            result = self.written[e] = self._convert(e)
            if e.op != GROUP:
                self.reader.nodes.setdefault(result, e)
        return result

    def quotient(self, x: Expr, d: Expr) -> Any:
        return sympy.floor(self.write(x) / self.write(d), evaluate=False)

    def remainder(self, x: Expr, d: Expr) -> Any:
        return sympy.Mod(self.write(x), self.write(d), evaluate=False)

    def call(self, e: Expr) -> Any:
        raise ConversionError(f"plain sympy cannot express {brief(e)} exactly; pass torch=True")

    def _convert(self, e: Expr) -> Any:
        op = e.op
        if op == CONST:
            if e.sort == BOOL:
                return sympy.true if e.const else sympy.false
            return sympy.Float(e.real) if e.sort == FLOAT else sympy.Integer(e.const)
        if op == SYMBOL:
            assumption = "real" if e.sort == FLOAT else "integer"
            return self.reader.symbols.setdefault(e, sympy.Symbol(e.name, **{assumption: True}))
        if op == SUM:
            return self._sum(e)
        if op == PRODUCT:
            return self._product(e)
        if op == DIV or op == MOD:
            return (self.quotient if op == DIV else self.remainder)(e.args[0], e.args[1])
        if op == CALL:
            return self.call(e)
        if op in _RELATIONS:
            return self._comparison(e)
        args = [self.write(arg) for arg in e.args]
        if op == WHERE:
            return sympy.Piecewise((args[1], args[0]), (args[2], True), evaluate=False)
        if op == GROUP:
            return args[0]
        if op in _CONNECTIVES:
            return _CONNECTIVES[op](*args)
        return self.extrema[op](*args, evaluate=False)

    def _sum(self, e: Expr) -> Any:
        terms = [sympy.Integer(e.const)] if e.const else []
        plain = True
        for node, coef in zip(e.args, e.coefs):
            term = self.write(node)
            factors = sympy.Mul.make_args(term)
            if term.is_Add or factors[0].is_Number:  # an atom that had to be rewritten
                plain, term = False, coef * term
            elif coef != 1:
                term = sympy.Mul._from_args((sympy.Integer(coef), *factors), is_commutative=True)
            terms.append(term)
        return assemble(sympy.Add, terms) if plain else sympy.Add(*terms)

    def _product(self, e: Expr) -> Any:
        factors = []
        for _, repeats in groupby(e.args, key=id):
            nodes = list(repeats)
            base = self.write(nodes[0])
            factors.append(sympy.Pow(base, len(nodes), evaluate=False) if nodes[1:] else base)
        if any(self.write(node).is_Mul for node in e.args):  # an atom that had to be rewritten
            return sympy.Mul(*[self.write(node) for node in e.args])
        return assemble(sympy.Mul, factors)

    def _comparison(self, p: Expr) -> Any:
        """Positive terms on each side, the simpler side first and the constant second."""
        key, op, bound = p.args[0], p.op, p.const
        positive, negative = Terms(), Terms()
        for index, coef in enumerate(key.coefs):
            (positive if coef > 0 else negative).add_term(key.term(index), abs(coef))
        left = positive.build()
        if left.op != SYMBOL and negative.coefs == [1] and negative.terms[0].op == SYMBOL:
            left, negative, bound = negative.terms[0], Terms(), -bound
            negative.add(positive.build(), 1)
            op = GE + LE - op if op in (GE, LE) else op
        relation = _RELATIONS[op]
        if negative.terms and (op, bound) in ((GE, 1), (LE, -1)):
            relation, bound = sympy.Gt if op == GE else sympy.Lt, 0
        negative.const = bound
        return relation(self.write(left), self.write(negative.build()), evaluate=False)
