"""Splits the text of an expression into tokens."""

import re
from typing import Final, final

from mypy_extensions import i64

from dimwise.errors import LimitError, ParseError
from dimwise.expr.infix import INFIX, MAX_CODE
from dimwise.expr.limits import MAX_BITS, MAX_TEXT
from dimwise.expr.node import ZERO, Expr, constant, float_constant

# A binary operator's token is its code in `infix`.
END: Final = MAX_CODE + 0
NUMBER: Final = MAX_CODE + 1
NAME: Final = MAX_CODE + 2
OPEN: Final = MAX_CODE + 3
CLOSE: Final = MAX_CODE + 4
COMMA: Final = MAX_CODE + 5
TILDE: Final = MAX_CODE + 6
AND_WORD: Final = MAX_CODE + 7
OR_WORD: Final = MAX_CODE + 8
NOT_WORD: Final = MAX_CODE + 9
IF_WORD: Final = MAX_CODE + 10
ELSE_WORD: Final = MAX_CODE + 11
TOKENS: Final = MAX_CODE + 12

_WORDS: Final = {"and": AND_WORD, "or": OR_WORD, "not": NOT_WORD, "if": IF_WORD, "else": ELSE_WORD}
_SIGNS: Final = {
    **{row.sign: code for code, row in INFIX.items()},
    "(": OPEN,
    ")": CLOSE,
    ",": COMMA,
    "~": TILDE,
}
_SINGLE: Final = [_SIGNS.get(chr(code), -1) for code in range(128)]
_LITERAL: Final = r"0[xXoObB]\w*|[\d_]*\.?[\d_]*(?:[eE][-+]?[\d_]+)?\w*"


def _is_digit(code: i64) -> bool:
    return ord("0") <= code <= ord("9")


def _is_letter(code: i64) -> bool:
    if code > 127:
        return ("a" + chr(code)).isidentifier()
    return ord("a") <= code <= ord("z") or ord("A") <= code <= ord("Z") or code == ord("_")


@final
class Scanner:
    """After `advance`, `token` is the next token; `name` or `number` holds its value."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise LimitError(f"the text of an expression is longer than {MAX_TEXT} characters")
        self.text = text
        self.length: Final[i64] = len(text)
        self.start: i64 = 0
        self.position: i64 = 0
        self.token = END
        self.name = ""
        self.number: Expr = ZERO

    def error(self, problem: str) -> ParseError:
        near = self.text[max(0, self.start - 30) : self.start + 30]
        return ParseError(f"{problem} at column {self.start + 1}: {near!r}")

    def unexpected(self) -> ParseError:
        if self.start >= len(self.text):
            return self.error("the expression ends too early")
        return self.error(f"unexpected {self.text[self.start : self.position][:30]!r}")

    def _code(self, position: i64) -> i64:
        return ord(self.text[position]) if position < self.length else -1

    def advance(self) -> int:
        position = self.position
        code = self._code(position)
        while code == ord(" ") or 9 <= code <= 13 or (code > 127 and chr(code).isspace()):
            position += 1
            code = self._code(position)
        self.start = position
        if code < 0:
            self.token = END
        elif _is_digit(code) or (code == ord(".") and _is_digit(self._code(position + 1))):
            self._number()
        elif _is_letter(code):
            while _is_letter(code) or _is_digit(code):
                position += 1
                code = self._code(position)
            self.name = self.text[self.start : position]
            self.position, ends_in_digit = position, _is_digit(self._code(position - 1))
            self.token = NAME if ends_in_digit else _WORDS.get(self.name, NAME)
        else:
            self._sign(code)
        return self.token

    def _sign(self, code: i64) -> None:
        position = self.start
        self.position = position + 1
        self.token = _SINGLE[code] if code < 128 else -1
        if self.token < MAX_CODE:
            following = self._code(position + 1)
            if following == code or following == ord("="):
                double = _SIGNS.get(self.text[position : position + 2])
                if double is not None:
                    self.token, self.position = double, position + 2
        if self.token < 0:
            raise self.unexpected()

    def _number(self) -> None:
        self.token = NUMBER
        position = self.start
        value: i64 = 0
        code = self._code(position)
        while _is_digit(code) and position < self.start + 18:
            value = value * 10 + code - ord("0")
            position += 1
            code = self._code(position)
        if not (_is_digit(code) or _is_letter(code) or code == ord(".")):
            self.position, self.number = position, constant(value)
            return
        match = re.compile(_LITERAL).match(self.text, self.start)
        assert match is not None
        self.position, literal = match.end(), match.group().lower()
        if len(literal) > MAX_BITS * 0.302:
            raise LimitError(f"a number has more digits than {MAX_BITS} bits can hold")
        try:
            if not literal.startswith("0x") and ("." in literal or "e" in literal):
                self.number = float_constant(float(literal))
                return
            whole = int(literal, 0)
        except ValueError:
            raise self.error(f"{literal[:30]!r} is not a number") from None
        self.number = constant(whole)
