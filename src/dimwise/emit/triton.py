"""Expressions as Triton.

Triton's `//` and `%` truncate on tensors but floor on `constexpr` values, so each form here is
right under both rules. `tl.where`, `&` and `|` compute all their operands.
"""

from typing import Final, final

from dimwise.emit.code import Code, Piece, chained, folded
from dimwise.emit.machine import MachinePrinter, follows
from dimwise.emit.python import python_name
from dimwise.emit.sharing import sure_sets
from dimwise.expr.logic import at_least, equals, negation
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    FLOAT,
    INT,
    MIN,
    MOD,
    NOT,
    PARTIAL,
    SYMBOL,
    WHERE,
    Expr,
)
from dimwise.expr.precedence import (
    ADDITIVE,
    BITWISE_OR,
    COMPARISON,
    MULTIPLICATIVE,
    PRIMARY,
    SHIFT,
    UNARY,
)
from dimwise.expr.traversal import postorder

_OF_FLOATS: Final = {"fabs": "abs", "sqrt": "sqrt", "exp": "exp", "log": "log", "log2": "log2"}


@final
class TritonPrinter(MachinePrinter):
    unguarded: set[Expr]
    """The divisions that the expression itself always computes."""

    def code(self, roots: list[Expr]) -> Code:
        order = postorder(roots)
        divisions = [node for node in order if node.op in (DIV, MOD) and node.args[1].op != CONST]
        sure, bits = sure_sets(order, divisions), 0
        for root in roots:
            bits |= sure[root]
        self.unguarded = {node for index, node in enumerate(divisions) if bits >> index & 1}
        return super().code(roots)

    def safe_name(self, name: str) -> str:
        name = python_name(name)
        return name + "_" if name == "tl" or name == "float" else name

    def helpers(self) -> str:
        return "import triton.language as tl\n"

    def may_run_early(self, e: Expr) -> bool:
        return True

    def is_worth_naming(self, e: Expr) -> bool:
        return len(e.args) > 0 or (e.op == SYMBOL and self._is_cast(e))

    def repeated_operands(self, e: Expr) -> list[Expr]:
        if e.op == DIV or e.op == MOD:
            if not self.truncation_is_right(e) and _shift_of(e.args[1]) < 0:
                return e.args
            return e.args[1:] if self._may_divide_by_zero(e) else []
        return e.args if e.op == CALL and e.name in ("fmin", "fmax") else []

    def _is_cast(self, symbol: Expr) -> bool:
        # Triton narrows arguments: an integer to 32 bits if it fits, a float always.
        return symbol.sort == FLOAT or self.bits == 64

    def _cast(self, text: str, sort: int) -> str:
        return f"tl.cast({text}, tl.{'float64' if sort == FLOAT else f'int{self.bits}'})"

    def _tensor(self, e: Expr, text: str) -> str:
        """Functions give a literal the narrowest type that holds it, which may be unsigned."""
        if e.op == CONST and e.sort == INT and self.bits == 64:
            return f"tl.full([], {text}, tl.int64)"
        return text

    def form(self, e: Expr) -> tuple[str, int]:
        if e.op == SYMBOL and self._is_cast(e):
            return self._cast(self.names[e], e.sort), PRIMARY
        if e.op == CONST and e.sort == FLOAT:
            value = f'float("{e.name}")' if e.name in ("inf", "-inf", "nan") else e.name
            if e.name == "-0.0":  # `tl.full` drops the sign
                return "tl.full([], 0.0, tl.float64)*-1", MULTIPLICATIVE
            return f"tl.full([], {value}, tl.float64)", PRIMARY
        if e.op == NOT:
            return self.operand(e.args[0], PRIMARY) + " == 0", COMPARISON
        return super().form(e)

    def lazy_form(self, e: Expr, pieces: list[Piece]) -> tuple[str, int]:
        if e.op != WHERE:
            operands = [piece.within(PRIMARY) for piece in pieces]
            return chained(operands, " & " if e.op == AND else " | "), BITWISE_OR
        a, b = self._tensor(e.args[1], pieces[1].text), self._tensor(e.args[2], pieces[2].text)
        return f"tl.where({pieces[0].text}, {a}, {b})", PRIMARY

    def _may_divide_by_zero(self, e: Expr) -> bool:
        """Whether the divisor may be 0 in a lane whose result is thrown away."""
        d = e.args[1]
        if d.op == CONST or e in self.unguarded:
            return False
        return d.flags & PARTIAL != 0 or not follows(self.ctx, negation(equals(d, 0)))

    def division(self, e: Expr) -> tuple[str, int]:
        x, d = self.operand(e.args[0], PRIMARY), self.operand(e.args[1], PRIMARY)
        if self._may_divide_by_zero(e):
            d = f"tl.where({d} == 0, 1, {d})"
        quotient, rest = f"{x}//{d}", f"{x} % {d}"
        if self.truncation_is_right(e):
            return quotient if e.op == DIV else rest, MULTIPLICATIVE
        shift = _shift_of(e.args[1])
        if shift >= 0:
            if e.op == DIV:
                return f"{x} >> {shift}", BITWISE_OR
            return f"{x} & {(1 << shift) - 1}", BITWISE_OR
        if follows(self.ctx, at_least(e.args[1], 0)):
            truncated = f"{rest} < 0"
        else:
            truncated = f"({rest} != 0) & (({rest} < 0) != ({d} < 0))"
        if e.op == DIV:
            return f"{quotient} - ({truncated})", ADDITIVE
        return f"{rest} + tl.where({truncated}, {self._tensor(e.args[1], d)}, 0)", ADDITIVE

    def extremum(self, e: Expr) -> tuple[str, int]:
        function = "tl.minimum" if e.op == MIN else "tl.maximum"
        return folded(function, sorted([self.texts[arg] for arg in e.args])), PRIMARY

    def _float(self, e: Expr) -> str:
        if e.sort == FLOAT:
            return self.operand(e, PRIMARY)
        return self._cast(self.texts[e], FLOAT)

    def call(self, e: Expr) -> tuple[str, int]:
        name, first = e.name, e.args[0]
        if name in _OF_FLOATS:
            return f"tl.{_OF_FLOATS[name]}({self._float(first)})", PRIMARY
        if name == "float" or name == "exact":
            return self._float(first), PRIMARY
        if name == "fneg":  # `-x` is `0 - x`, which loses the sign of a zero
            return self.operand(first, UNARY) + "*-1", MULTIPLICATIVE
        if name == "floor" or name == "ceil":
            return self._cast(f"tl.{name}({self.texts[first]})", INT), PRIMARY
        if name == "trunc":
            return self._cast(self.texts[first], INT), PRIMARY
        if name == "pow" and _shift_of(first) == 1:
            one = f"tl.full([], 1, tl.int{self.bits})"
            return f"{one} << {self.operand(e.args[1], SHIFT + 1)}", BITWISE_OR
        if (name == "fmin" or name == "fmax") and len(e.args) == 2:
            a, b = self._float(first), self._float(e.args[1])
            return f"tl.where({b} {'<' if name == 'fmin' else '>'} {a}, {b}, {a})", PRIMARY
        if name in ("truediv", "flt", "fle", "feq"):
            for arg in e.args:
                if not self.is_exact_in_float(arg):
                    raise self.inexact(e, ": bound its integers by 2**53")
            if name == "truediv":
                return f"{self._float(first)}/{self._float(e.args[1])}", MULTIPLICATIVE
        return super().call(e)


def _shift_of(d: Expr) -> int:
    """`k` if `d` is the constant `2**k`, else -1."""
    is_power = d.op == CONST and d.const > 0 and d.const & (d.const - 1) == 0
    return d.const.bit_length() - 1 if is_power else -1
