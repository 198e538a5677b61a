"""What C and Triton have in common: integers of a fixed width, and a division that truncates."""

from collections.abc import Mapping
from typing import Any, Final, final

from dimwise.emit.code import CodePrinter
from dimwise.errors import InputError, LimitError
from dimwise.expr.division import mod
from dimwise.expr.logic import at_least, at_most, equals
from dimwise.expr.node import CONST, INT, Expr, constant
from dimwise.expr.polynomial import scale
from dimwise.expr.precedence import ADDITIVE, CONDITIONAL, UNARY
from dimwise.expr.printer import brief
from dimwise.index.context import Context
from dimwise.prove.solver import BRIEF

_BITWISE: Final = {"bit_and": " & ", "bit_or": " | ", "bit_xor": " ^ "}
_MAX_PROOF_DEPTH: Final = 40
_EXACT_IN_FLOAT: Final = 1 << 53


def follows(ctx: Context, claim: Expr) -> bool:
    """Whether a brief effort proves the claim. Ranges alone judge deep ones, to stay linear."""
    if claim.depth > _MAX_PROOF_DEPTH:
        return ctx.prover.decide_by_ranges(claim) is True
    return ctx.prover.proves(claim, steps=BRIEF)


@final
class PrintedSum:
    """A sum as it stands in the code. A side of a comparison is one, though it is no node."""

    def __init__(self, terms: list[Expr], coefs: list[int], const: int) -> None:
        self.terms = terms
        self.coefs = coefs
        self.const = const

    def parts(self) -> list[Expr]:
        parts = [scale(term, coef) for term, coef in zip(self.terms, self.coefs)]
        return parts + [constant(self.const)] if self.const != 0 else parts


class MachinePrinter(CodePrinter):
    """Records the arithmetic that it prints, so that overflow is judged on the code itself."""

    def __init__(
        self, ctx: Context, bits: int, names: Mapping[Any, str] | None, prefix: str, *, share: bool
    ) -> None:
        super().__init__(names, prefix, share=share)
        if bits != 32 and bits != 64:
            raise InputError(f"integers have 32 or 64 bits, not {bits}")
        self.ctx = ctx
        self.bits = bits
        self.least = -(1 << (bits - 1))
        self.sums: list[PrintedSum] = []
        self.compared: list[PrintedSum] = []

    def truncation_is_right(self, e: Expr) -> bool:
        """Whether the operands of a division have the same sign, or it leaves no remainder."""
        ctx, x, d = self.ctx, e.args[0], e.args[1]
        if follows(ctx, at_least(d, 0)):
            if follows(ctx, at_least(x, 0)):
                return True
        elif follows(ctx, at_most(d, -2)) and follows(ctx, at_most(x, 0)):
            return True
        # The least integer over -1 traps, even for a remainder.
        return d.op == CONST and ctx.prover.decide_by_ranges(equals(mod(x, d), 0)) is True

    def is_exact_in_float(self, e: Expr) -> bool:
        return e.sort != INT or (
            follows(self.ctx, at_most(e, _EXACT_IN_FLOAT))
            and follows(self.ctx, at_least(e, -_EXACT_IN_FLOAT))
        )

    def check_literal(self, value: int) -> None:
        if not self.least < value < -self.least:
            shown = str(value) if abs(value) < 1 << 128 else "a constant"
            raise LimitError(f"{shown} does not fit in {self.bits} bits")

    def form(self, e: Expr) -> tuple[str, int]:
        if e.op == CONST and e.sort == INT:
            return self.polynomial([], [], e.const)
        return super().form(e)

    def polynomial(self, terms: list[Expr], coefs: list[int], const: int) -> tuple[str, int]:
        self.sums.append(PrintedSum(terms, coefs, const))
        return self.sum_form(terms, coefs, const)

    def sum_form(self, terms: list[Expr], coefs: list[int], const: int) -> tuple[str, int]:
        if const == self.least:  # its digits alone are out of range
            return self.sum_form(terms, coefs, const + 1)[0] + " - 1", ADDITIVE
        for number in coefs:
            self.check_literal(number)
        self.check_literal(const)
        return super().polynomial(terms, coefs, const)

    def comparison(self, e: Expr) -> tuple[str, int]:
        start = len(self.sums)
        form = super().comparison(e)
        self.compared += self.sums[start:]
        return form

    def _first(self, key: Expr, indices: list[int]) -> tuple[int, str]:
        # Not by text: what is computed must not change with the language, or with given names.
        return min([(-len(indices), key.term(i).name) for i in indices])

    def call(self, e: Expr) -> tuple[str, int]:
        if e.name in _BITWISE:
            # In C these bind more loosely than comparisons.
            return _BITWISE[e.name].join([self.operand(arg, UNARY) for arg in e.args]), CONDITIONAL
        if e.name in ("fadd", "fsub", "fmul", "fdiv", "flt", "fle", "feq"):
            return super().call(e)
        raise self.inexact(e, "")

    def inexact(self, e: Expr, advice: str) -> InputError:
        return InputError(f"{brief(e)} has no exact form in this language{advice}")
