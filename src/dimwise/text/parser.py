"""Reads Python syntax and torch's printed spellings. Nothing is ever evaluated as code.

Python's own parser gives up on long sums and deep brackets, and is slower than everything else
that a query needs, so this one keeps its own stack.
"""

import math
from collections.abc import Mapping
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import LimitError, SortError
from dimwise.expr import operators
from dimwise.expr.infix import ADD, INFIX, MULTIPLY, POWER, SUBTRACT
from dimwise.expr.limits import MAX_DEPTH
from dimwise.expr.logic import all_of, connective, negation
from dimwise.expr.node import AND, BOOL, FALSE, FLOAT, NO_ARGS, OR, TRUE, Expr, float_constant
from dimwise.expr.operators import binary, chain, truth, where
from dimwise.expr.precedence import (
    COMPARISON,
    CONDITIONAL,
    CONJUNCTION,
    DISJUNCTION,
    NEGATION,
    UNARY,
)
from dimwise.expr.symbols import symbol
from dimwise.text.function_table import VOCABULARY, apply_function
from dimwise.text.scanner import (
    AND_WORD,
    CLOSE,
    COMMA,
    ELSE_WORD,
    END,
    IF_WORD,
    NAME,
    NOT_WORD,
    NUMBER,
    OPEN,
    OR_WORD,
    TILDE,
    TOKENS,
    Scanner,
)

_BRACKET: Final = 0
_NO_TOKENS: Final[list[int]] = []
_CONSTANTS: Final = {
    "True": TRUE,
    "False": FALSE,
    "oo": float_constant(math.inf),
    "int_oo": float_constant(math.inf),
}


_BETWEEN_OPERANDS: Final = {
    **{code: row.precedence for code, row in INFIX.items()},
    AND_WORD: CONJUNCTION,
    OR_WORD: DISJUNCTION,
    IF_WORD: CONDITIONAL,
    ELSE_WORD: CONDITIONAL,
    END: _BRACKET,
    CLOSE: _BRACKET,
    COMMA: _BRACKET,
}
_PRECEDENCES: Final = [_BETWEEN_OPERANDS.get(token, -1) for token in range(TOKENS)]
"""How tightly a token binds between two operands; -1 if it cannot stand there."""


@final
@mypyc_attr(acyclic=True)
class _Run:
    """Operators of one precedence and the operands before each, still waiting for the last operand.

    A prefix operator has no operand yet. For a bracket, `function` is what it calls, if anything.
    Most runs are one `token` after at most one operand, `first`, and need no lists.
    """

    def __init__(self, precedence: int, token: int, first: Expr | None) -> None:
        self.precedence = precedence
        self.token = token
        self.first = first
        self.later_tokens: list[int] = _NO_TOKENS
        self.later: list[Expr] = NO_ARGS
        self.function = ""
        self.pairs = 0

    def add(self, operand: Expr, token: int) -> None:
        if self.first is None:
            self.first = operand
        elif self.later:
            self.later.append(operand)
            self.later_tokens.append(token)
        else:
            self.later, self.later_tokens = [operand], [token]

    def operands(self, last: Expr) -> list[Expr]:
        if self.first is None:
            return [last]
        return [self.first, *self.later, last] if self.later else [self.first, last]


@final
class _Parser:
    def __init__(self, text: str, symbols: Mapping[str, Any] | None) -> None:
        self.scanner = Scanner(text)
        self.symbols = symbols
        self.runs: list[_Run] = []

    def parse(self) -> Expr:
        scanner, runs = self.scanner, self.runs
        operand = self._operand()
        while True:
            token = scanner.token
            precedence = _PRECEDENCES[token]
            if precedence < 0:
                raise scanner.unexpected()
            while runs and runs[-1].precedence > precedence:
                operand = self._finish(runs.pop(), operand)
            if token == END:
                if runs:
                    raise scanner.error("a bracket is not closed")
                return operand
            if precedence == _BRACKET and not runs:
                raise scanner.unexpected()
            if token == CLOSE:
                operand = self._close(operand)
                continue
            if runs and runs[-1].precedence == precedence and token != POWER:
                runs[-1].add(operand, token)
            else:
                self._open(precedence, token, operand)
            operand = self._operand()

    def _open(self, precedence: int, token: int, first: Expr | None = None) -> None:
        # A level of brackets holds a run for each precedence in use.
        if len(self.runs) > 2 * MAX_DEPTH:
            raise LimitError(f"an expression is nested more than {MAX_DEPTH} levels deep")
        self.runs.append(_Run(precedence, token, first))

    def _operand(self) -> Expr:
        """Reads prefix operators and opening brackets, then a leaf, then the token after it."""
        scanner = self.scanner
        while True:
            token = scanner.advance()
            if token == NUMBER:
                number = scanner.number
                scanner.advance()
                return number
            if token == NAME:
                name, start = scanner.name, scanner.start
                if scanner.advance() != OPEN:
                    return self._name(name)
                if name not in VOCABULARY:
                    scanner.start = start
                    raise scanner.error(f"unknown function {name[:80]!r}")
                self._open(_BRACKET, OPEN)
                self.runs[-1].function = name
            elif token == OPEN:
                self._open(_BRACKET, OPEN)
            elif token == ADD or token == SUBTRACT or token == TILDE:
                self._open(UNARY, token)
            elif token == NOT_WORD and (not self.runs or self.runs[-1].precedence <= NEGATION):
                self._open(NEGATION, token)
            else:
                raise scanner.unexpected()

    def _name(self, name: str) -> Expr:
        found = _CONSTANTS.get(name)
        if found is not None:
            return found
        symbols = self.symbols
        if isinstance(symbols, dict):  # compiled, this is a direct call
            known = symbols.get(name)
        else:
            known = None if symbols is None else symbols.get(name)
        return symbol(name) if known is None else operators.as_expr(known)

    def _close(self, last: Expr) -> Expr:
        run = self.runs.pop()
        if run.function:
            operands = run.operands(last)
            if run.function == "Piecewise" and len(operands) != 2 * run.pairs:
                raise self.scanner.error("Piecewise takes (value, condition) pairs")
            last = apply_function(run.function, operands)
        elif run.first is not None:
            outer = self.runs[-1] if self.runs else run
            if outer.function != "Piecewise" or run.later:
                raise self.scanner.error("a tuple is not an expression")
            outer.add(run.first, COMMA)
            outer.pairs += 1
        self.scanner.advance()
        return last

    def _finish(self, run: _Run, last: Expr) -> Expr:
        precedence, first = run.precedence, run.first
        if precedence == UNARY:
            if run.token == TILDE:
                return operators.invert(last)
            return operators.negative(last) if run.token == SUBTRACT else operators.number(last)
        if precedence == NEGATION:
            return negation(truth(last))
        if precedence > CONJUNCTION and first is not None and not run.later:
            return binary(run.token, first, last)
        tokens, operands = [run.token] + run.later_tokens, run.operands(last)
        if precedence == CONDITIONAL:
            return self._conditional(tokens, operands)
        if precedence <= CONJUNCTION:
            return _connective(AND if precedence == CONJUNCTION else OR, operands)
        if precedence == COMPARISON:
            return all_of([binary(t, operands[i], operands[i + 1]) for i, t in enumerate(tokens)])
        return _arithmetic(tokens, operands)

    def _conditional(self, tokens: list[int], operands: list[Expr]) -> Expr:
        if tokens != [IF_WORD, ELSE_WORD] * (len(tokens) // 2):
            raise self.scanner.error("each 'if' needs its 'else'")
        result = operands[-1]
        for index in range(len(operands) - 3, -1, -2):
            result = where(operands[index + 1], operands[index], result, exact=True)
        return result


def _connective(op: int, operands: list[Expr]) -> Expr:
    if all(operand.sort == BOOL for operand in operands):
        return connective(op, operands)
    result = operands[-1]  # on numbers, `and` and `or` give one of their operands
    for operand in operands[-2::-1]:
        a, b = (result, operand) if op == AND else (operand, result)
        result = where(operand, a, b, exact=True)
    return result


def _arithmetic(tokens: list[int], operands: list[Expr]) -> Expr:
    """Left to right, but a stretch of integer terms or factors is built in one pass."""
    pending, pending_operator = [operands[0]], ADD
    for index, token in enumerate(tokens):
        operand = operands[index + 1]
        is_associative = token == ADD or token == SUBTRACT or token == MULTIPLY
        if is_associative and operand.sort != FLOAT and pending[0].sort != FLOAT:
            pending_operator = MULTIPLY if token == MULTIPLY else ADD
            pending.append(operators.negative(operand) if token == SUBTRACT else operand)
        else:
            left = pending[0] if len(pending) == 1 else chain(pending_operator, pending)
            pending = [binary(token, left, operand)]
    return pending[0] if len(pending) == 1 else chain(pending_operator, pending)


def parse(text: object, symbols: Mapping[str, Any] | None = None) -> Expr:
    """The expression that `text` spells. A name not in `symbols` is a plain integer symbol."""
    if not isinstance(text, str):
        raise SortError(f"expected text, not {type(text).__name__}")
    return _Parser(text, symbols).parse()
