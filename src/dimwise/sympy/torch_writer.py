"""From dimwise to torch's sympy classes.

torch evaluates a form again whenever it substitutes into it or unpickles it, and some of its rules
are wrong. Only forms that those rules leave right are written.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch.utils._sympy.functions as torch_functions

from dimwise.expr.node import CALL, DIV, MAX, MIN, MOD, SYMBOL, Expr
from dimwise.expr.polynomial import factors_of, scale, terms_of
from dimwise.expr.printer import brief
from dimwise.sympy.reader import ConversionError, Reader
from dimwise.sympy.writer import Writer, assemble

if TYPE_CHECKING:
    from dimwise import Range

functions: Any = torch_functions

_CLASSES = {
    "pow": functions.PowByNatural,
    "bit_and": functions.BitwiseFn_bitwise_and,
    "bit_or": functions.BitwiseFn_bitwise_or,
    "bit_xor": functions.BitwiseFn_bitwise_xor,
    "is_dense": functions.IsNonOverlappingAndDenseIndicator,
    "float": functions.ToFloat,
    "exact": functions.ToFloat,
    "truediv": functions.IntTrueDiv,
    "fdiv": functions.FloatTrueDiv,
    "fabs": sympy.Abs,
    "fmin": functions.Min,
    "fmax": functions.Max,
    "fpow": functions.FloatPow,
    "sqrt": functions.OpaqueUnaryFn_sqrt,
    "exp": functions.OpaqueUnaryFn_exp,
    "log": functions.OpaqueUnaryFn_log,
    "log2": functions.OpaqueUnaryFn_log2,
    "floor": functions.FloorToInt,
    "ceil": functions.CeilToInt,
    "trunc": functions.TruncToInt,
    "round": functions.RoundToInt,
    "round_decimal": functions.RoundDecimal,
    "flt": sympy.Lt,
    "fle": sympy.Le,
    "feq": sympy.Eq,
}
_FLOAT_ARITHMETIC = ("fneg", "fmul", "fadd", "fsub")


def require_torch_form(e: Expr) -> None:
    """Refuses a node that torch has no class for, such as a remainder of floats."""
    if e.op == CALL and e.name not in _CLASSES and e.name not in _FLOAT_ARITHMETIC:
        raise ConversionError(f"torch has no symbolic form for {e.name}, as in {brief(e)}")


def _atoms(e: Expr) -> list[Expr]:
    return [factor for term in terms_of(e) for factor in factors_of(term)]


class TorchWriter(Writer):
    """`bounds` gives a range of an integer expression, from which signs are read."""

    extrema = {MIN: functions.Min, MAX: functions.Max}  # noqa: RUF012

    def __init__(self, reader: Reader, bounds: Callable[[Expr], Range]) -> None:
        super().__init__(reader)
        self.bounds = bounds

    def nonnegative(self, e: Expr) -> bool:
        lower = self.bounds(e).lower
        return lower is not None and lower >= 0

    def quotient(self, x: Expr, d: Expr) -> Any:
        base = self.write(x)
        if not self.nonnegative(d) and any(atom.op == DIV for atom in _atoms(x)):
            # torch merges (y // a) // d into y // (a*d), which is wrong for a negative d. It
            # leaves a sum alone, and would cancel the signs of -x // -d.
            base -= self.remainder(x, d)
        return functions.FloorDiv(base, self.write(d), evaluate=False)

    def remainder(self, x: Expr, d: Expr) -> Any:
        if not self.nonnegative(d) and self.nonnegative(scale(d, -1)):
            # torch takes x % d for x whenever x < d < 0.
            return -self.remainder(scale(x, -1), scale(d, -1))
        base, divisor = self.write(x), self.write(d)
        if self.nonnegative(d) and any(atom.op not in (SYMBOL, DIV, MOD) for atom in _atoms(x)):
            # sympy takes any even number, such as Max(2*a, 2*b), for a multiple of 6.
            if (base / divisor).is_integer:
                return base - divisor * self.quotient(x, d)
        # Mod is printed as C's remainder.
        unsigned = self.nonnegative(x) and self.nonnegative(d)
        return (functions.Mod if unsigned else functions.PythonMod)(base, divisor, evaluate=False)

    def call(self, e: Expr) -> Any:
        require_torch_form(e)
        args = [self.write(arg) for arg in e.args]
        if e.name in _CLASSES:
            return _CLASSES[e.name](*args, evaluate=False)
        if e.name == "fneg":
            return -args[0]
        if e.name == "fmul":
            return assemble(sympy.Mul, args)
        return assemble(sympy.Add, [args[0], args[1] if e.name == "fadd" else -args[1]])
