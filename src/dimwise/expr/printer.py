"""Expressions as readable Python, which parses back to the same node."""

from typing import Final

from dimwise.errors import LimitError
from dimwise.expr.functions import FUNCTIONS
from dimwise.expr.infix import INFIX
from dimwise.expr.limits import MAX_TEXT
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    EQ,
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
from dimwise.expr.precedence import (
    ADDITIVE,
    COMPARISON,
    CONDITIONAL,
    CONJUNCTION,
    DISJUNCTION,
    EXPONENT,
    MULTIPLICATIVE,
    NEGATION,
    PRIMARY,
    SHIFT,
    UNARY,
)
from dimwise.expr.traversal import postorder

_UNSPACED: Final = ("*", "/", "//", "**")
_NOT_FINITE: Final = {"inf": "oo", "-inf": "-oo", "nan": "(oo - oo)"}


class Printer:
    """Prints operands before the nodes that use them. Code printers override single forms."""

    def __init__(self) -> None:
        self.texts: dict[Expr, str] = {}
        self.precedences: dict[Expr, int] = {}
        self.characters = 0

    def text(self, e: Expr) -> str:
        for node in postorder([e]):
            if node not in self.texts:
                self.record(node)
        return self.texts[e]

    def record(self, node: Expr) -> None:
        text, precedence = self.form(node)
        self.characters += len(text)
        # Each level of nesting holds its own copy of the text below it.
        if len(text) > MAX_TEXT or self.characters > 50 * MAX_TEXT:
            raise LimitError("an expression is too long to print")
        self.texts[node] = text
        self.precedences[node] = precedence

    def operand(self, e: Expr, precedence: int) -> str:
        """The text of an operand, in brackets unless its own precedence is at least as high."""
        text = self.texts[e]
        return text if self.precedences[e] >= precedence else "(" + text + ")"

    def form(self, e: Expr) -> tuple[str, int]:
        """The text of a node whose operands are recorded, and how tightly it binds."""
        op = e.op
        if op == SYMBOL:
            return e.name, PRIMARY
        if op == CONST:
            text = _NOT_FINITE.get(e.name, e.name) if e.name else str(e.constant())
            return text, UNARY if text.startswith("-") else PRIMARY
        if op == SUM:
            return self.polynomial(e.args, e.coefs, e.const)
        if op == PRODUCT:
            return self.product(e)
        if op == GROUP:
            return self.operand(e.args[0], PRIMARY), PRIMARY
        if op == DIV or op == MOD:
            return self.division(e)
        if op == MIN or op == MAX:
            return self.extremum(e)
        if op == WHERE:
            condition, a, b = [self.operand(arg, DISJUNCTION) for arg in e.args]
            return f"{a} if {condition} else {b}", CONDITIONAL
        if op == CALL:
            return self.call(e)
        if op == AND or op == OR:
            word = " and " if op == AND else " or "
            text = word.join([self.operand(arg, NEGATION) for arg in e.args])
            return text, CONJUNCTION if op == AND else DISJUNCTION
        if op == NOT:
            return "not " + self.operand(e.args[0], PRIMARY), NEGATION
        return self.comparison(e)

    def polynomial(self, terms: list[Expr], coefs: list[int], const: int) -> tuple[str, int]:
        """Added terms come first, then subtracted ones, each in the order of their text."""
        if not terms:
            return str(const), UNARY if const < 0 else PRIMARY
        if len(terms) == 1 and coefs[0] == 1 and const == 0:
            return self.texts[terms[0]], self.precedences[terms[0]]
        order = [(coefs[i] < 0, _sort_key(self.texts[terms[i]]), i) for i in range(len(terms))]
        if len(order) > 1:
            order.sort()
        precedence = ADDITIVE if len(terms) > 1 or const != 0 else MULTIPLICATIVE
        pieces: list[str] = []
        if const > 0 and order[0][0]:
            pieces.append(str(const))
            const = 0
        for negative, _, index in order:
            term, coef = terms[index], abs(coefs[index])
            bare = term.op == PRODUCT or (coef == 1 and (len(pieces) > 0 or not negative))
            if pieces:
                pieces.append(" - " if negative else " + ")
            elif negative:
                pieces.append("-")
            if coef != 1:
                pieces.append(f"{coef}*")
            pieces.append(self.operand(term, MULTIPLICATIVE if bare else EXPONENT))
        if const != 0:
            pieces.append(f" + {const}" if const > 0 else f" - {-const}")
        return "".join(pieces), precedence

    def product(self, e: Expr) -> tuple[str, int]:
        factors: list[str] = []
        start = 0
        for end in range(1, len(e.args) + 1):
            factor = e.args[start]
            # A power of a group would be multiplied out when read back.
            if end == len(e.args) or e.args[end] is not factor or factor.op == GROUP:
                factors.append(self.power(factor, end - start))
                start = end
        return "*".join(sorted(factors, key=_sort_key)), MULTIPLICATIVE

    def power(self, factor: Expr, exponent: int) -> str:
        if exponent == 1:
            return self.operand(factor, EXPONENT)
        return f"{self.operand(factor, PRIMARY)}**{exponent}"

    def division(self, e: Expr) -> tuple[str, int]:
        x, d = e.args[0], e.args[1]
        left = self.operand(x, MULTIPLICATIVE if x.op == DIV else EXPONENT)
        return left + ("//" if e.op == DIV else " % ") + self.operand(d, EXPONENT), MULTIPLICATIVE

    def extremum(self, e: Expr) -> tuple[str, int]:
        args = sorted([self.texts[arg] for arg in e.args], key=_sort_key)
        return ("min(" if e.op == MIN else "max(") + ", ".join(args) + ")", PRIMARY

    def call(self, e: Expr) -> tuple[str, int]:
        if e.name == "exact":
            return self.texts[e.args[0]], self.precedences[e.args[0]]
        if e.name == "fneg":
            return "-" + self.operand(e.args[0], EXPONENT), UNARY
        function = FUNCTIONS[e.name]
        # With a constant exponent, `**` would read back as a float.
        if function.operator is None or (e.name == "pow" and e.args[1].op == CONST):
            args = ", ".join([self.texts[arg] for arg in e.args])
            return f"{function.spelling}({args})", PRIMARY
        sign, precedence = INFIX[function.operator].sign, INFIX[function.operator].precedence
        sign = sign if sign in _UNSPACED else f" {sign} "
        left = self.operand(e.args[0], precedence + (precedence in (EXPONENT, COMPARISON)))
        return left + sign + self.operand(e.args[1], precedence + 1), precedence

    def comparison(self, e: Expr) -> tuple[str, int]:
        """Subtracted terms move to the other side, and `a <= b - 1` becomes `a < b`."""
        key, op, bound = e.args[0], e.op, e.const
        count = len(key.coefs)
        left = [i for i in range(count) if key.coefs[i] > 0]
        right = [i for i in range(count) if key.coefs[i] < 0]
        if right and (op == GE or (op != LE and self._first(key, right) < self._first(key, left))):
            left, right, bound = right, left, -bound
            op = LE if op == GE else op
        sign = " == " if op == EQ else " != " if op == NE else " >= " if op == GE else " <= "
        if op == LE and right and bound == -1:
            sign, bound = " < ", 0
        return self._side(key, left, 0) + sign + self._side(key, right, bound), COMPARISON

    def _first(self, key: Expr, indices: list[int]) -> tuple[int, str]:
        return min([(-len(indices), self.texts[key.term(i)]) for i in indices])

    def _side(self, key: Expr, indices: list[int], const: int) -> str:
        terms = [key.term(i) for i in indices]
        text, precedence = self.polynomial(terms, [abs(key.coefs[i]) for i in indices], const)
        return text if precedence >= SHIFT else "(" + text + ")"


def _sort_key(text: str) -> str:
    """Names before compound text before numbers, and `s2` before `s10`."""
    if not text.isidentifier():
        return ("~" if text.lstrip("-").isdigit() else "}") + text
    stem = text.rstrip("0123456789")
    return stem + text[len(stem) :].rjust(12)


def show(e: Expr) -> str:
    return e.name if e.op == SYMBOL else Printer().text(e)


class _Abridged(Printer):
    def form(self, e: Expr) -> tuple[str, int]:
        text, precedence = super().form(e)
        return text if len(text) <= 400 else text[:300] + " ... " + text[-80:], precedence


def brief(e: Expr) -> str:
    """Text for a message: long stretches are left out."""
    return _Abridged().text(e)
