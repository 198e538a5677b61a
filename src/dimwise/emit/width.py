"""Whether printed code stays within integers of a given width, at every step."""

from typing import final

from dimwise.emit.c import CPrinter
from dimwise.emit.machine import MachinePrinter, PrintedSum, follows
from dimwise.errors import InputError
from dimwise.expr.division import floordiv
from dimwise.expr.extrema import extremum
from dimwise.expr.logic import at_least, at_most
from dimwise.expr.node import INT, MAX, MIN, MOD, ONE, PRODUCT, SUM, ZERO, Expr
from dimwise.expr.polynomial import factors_of, product, scale, total
from dimwise.index.context import Context


def fits(roots: list[Expr], ctx: Context, bits: int) -> bool:
    """Prints the C, and checks what was printed. Triton's code has the same sums and products."""
    printer = CPrinter(ctx, bits, None, "t", share=True)
    try:
        printer.code(roots)
    except InputError:  # a literal is too large, or there is no such code
        return False
    return _Width(ctx, bits).holds(printer)


@final
class _Width:
    """Terms and factors are printed in the order of their text, so every order is checked."""

    def __init__(self, ctx: Context, bits: int) -> None:
        self.ctx = ctx
        self.limit = 1 << (bits - 1)

    def holds(self, printer: MachinePrinter) -> bool:
        """Whether all that the printer has printed fits."""
        for node in printer.printed:
            if node.sort == INT and node.op != SUM and not self._holds_node(node):
                return False
        for printed in printer.sums:
            if not self._holds_sum(printed):
                return False
        return True

    def _fits(self, e: Expr) -> bool:
        return follows(self.ctx, at_most(e, self.limit - 1)) and follows(
            self.ctx, at_least(e, -self.limit)
        )

    def _holds_node(self, e: Expr) -> bool:
        if e.op == PRODUCT:
            return self._holds_product(1, e.args)
        if e.op == MOD and not self._fits(floordiv(e.args[0], e.args[1])):
            return False  # the hardware finds the quotient too
        return self._fits(e)

    def _holds_sum(self, printed: PrintedSum) -> bool:
        parts = printed.parts()
        for term, coef, part in zip(printed.terms, printed.coefs, parts):
            if coef != 1 and not (
                self._holds_product(abs(coef), factors_of(term)) and self._fits(part)
            ):
                return False
        if len(parts) <= 2:
            return self._fits(total(parts))
        # A partial sum lies between the sum of the negative parts and that of the positive ones.
        above: list[Expr] = []
        below: list[Expr] = []
        for part in parts:
            if follows(self.ctx, at_least(part, 0)):
                above.append(part)
            elif follows(self.ctx, at_most(part, 0)):
                below.append(part)
            else:
                above.append(extremum(MAX, [part, ZERO]))
                below.append(extremum(MIN, [part, ZERO]))
        return self._fits(total(above)) and self._fits(total(below))

    def _holds_product(self, coef: int, factors: list[Expr]) -> bool:
        if len(factors) + (coef != 1) <= 2:
            return self._fits(scale(product(factors), coef))
        # A factor that is 0 hides the size of the others from the result.
        return self._fits(scale(product([self._magnitude(factor) for factor in factors]), coef))

    def _magnitude(self, e: Expr) -> Expr:
        """`max(1, abs(e))`."""
        if follows(self.ctx, at_least(e, 1)):
            return e
        signed = not follows(self.ctx, at_least(e, 0))
        return extremum(MAX, [ONE, e, scale(e, -1)] if signed else [ONE, e])
