"""Integer expressions as GNU C that is exact or says that it is not: 128 bits, each step checked.

The code needs an `int dw_fault_kind` in scope, set to 0. A step that has no result sets it to one
of the kinds below, and never traps.
"""

from collections.abc import Container, Mapping
from typing import Any, Final, final

from dimwise.emit.c import CPrinter
from dimwise.emit.c_helpers import FUNCTIONS, definitions
from dimwise.emit.code import folded
from dimwise.errors import LimitError
from dimwise.expr.node import DIV, MIN, Expr
from dimwise.expr.precedence import PRIMARY
from dimwise.index.context import Context

OVERFLOW: Final = 1
ZERO_DIVISOR: Final = 2
UNDEFINED: Final = 3


def _widened(name: str, new: str) -> str:
    """A helper of the 64-bit code, for 128 bits."""
    text = FUNCTIONS[name].replace(name, new).replace("uint64_t", "__uint128_t")
    return text.replace("int64_t", "__int128_t").replace("9223372036854775808.0", "0x1p127")


def _checked(name: str, parameters: str, body: str) -> str:
    """The function, and a macro of the plain name that hands it the flag."""
    return (
        f"\nstatic inline __int128_t dw_{name}_(int *kind, {parameters}) {{\n    {body}\n}}\n"
        f"#define dw_{name}(...) dw_{name}_(&dw_fault_kind, __VA_ARGS__)\n"
    )


def _step(name: str) -> str:
    body = f"if (__builtin_{name}_overflow(a, b, &a)) *kind = {OVERFLOW};\n    return a;"
    return _checked(name, _PAIR, body)


def _division(name: str, narrow: str, by_minus_one: str) -> str:
    body = f"""if (b == 0) return *kind = {ZERO_DIVISOR};
    if (b == -1) {by_minus_one}
    return a == (int64_t)a && b == (int64_t)b ? {narrow}(a, b) : {narrow}_128(a, b);"""
    return _widened(narrow, narrow + "_128") + _checked(name, _PAIR, body)[1:]


def _narrowing(bits: int) -> str:
    body = f"if (a != (int{bits}_t)a) *kind = {OVERFLOW};\n    return a;"
    return _checked(f"fit{bits}", "__int128_t a", body)


_PAIR: Final = "__int128_t a, __int128_t b"
_LEFT: Final = f"""if (b < 0) return *kind = {UNDEFINED};
    if (a == 0) return 0;
    if (b > 127 || (__int128_t)((__uint128_t)a << b) >> b != a) return *kind = {OVERFLOW};
    return (__uint128_t)a << b;"""
_RIGHT: Final = f"return b < 0 ? *kind = {UNDEFINED} : a >> (b < 127 ? b : 127);"
_RAISE: Final = f"""__int128_t result = 1;
    for (; b > 0; b /= 2)
        if ((b % 2 && __builtin_mul_overflow(result, a, &result))
            || (b > 1 && __builtin_mul_overflow(a, a, &a))) *kind = {OVERFLOW};
    return result;"""
# GCC takes a conversion to an integer and back for `trunc`, which may be -0. Adding 0 prevents it.
_WHOLE: Final = f"""if (fabs(a) < 0x1p63) return (int64_t)(trunc(a) + 0.0);
    return fabs(a) < 0x1p127 ? (__int128_t)a : (*kind = a != a ? {UNDEFINED} : {OVERFLOW});"""
_EXACT: Final = {
    "dw_add": _step("add"),
    "dw_sub": _step("sub"),
    "dw_mul": _step("mul"),
    "dw_div": _division(
        "div", "dw_floordiv", f"return __builtin_sub_overflow(0, a, &a) ? *kind = {OVERFLOW} : a;"
    ),
    "dw_rem": _division("rem", "dw_mod", "return 0;"),
    "dw_left": _checked("left", _PAIR, _LEFT),
    "dw_right": _checked("right", _PAIR, _RIGHT),
    "dw_raise": _checked("raise", _PAIR, _RAISE),
    "dw_absolute": _checked(
        "absolute",
        "__int128_t a",
        f"return a < 0 && __builtin_sub_overflow(0, a, &a) ? *kind = {OVERFLOW} : a;",
    ),
    "dw_whole": _checked("whole", "double a", _WHOLE),
    "dw_fit32": _narrowing(32),
    "dw_fit64": _narrowing(64),
    "dw_least": _widened("dw_min", "dw_least"),
    "dw_most": _widened("dw_max", "dw_most"),
    "dw_ratio": _widened("dw_truediv", "dw_ratio"),
    "dw_order": _widened("dw_compare", "dw_order"),
}
_CALLS: Final = {"dw_div": "dw_floordiv", "dw_rem": "dw_mod"}


def exact_call(name: str, operands: list[str], needed: set[str]) -> str:
    """The text of a call. `needed` gets the helpers that it takes."""
    needed.add(name)
    needed.add(_CALLS.get(name, name))
    return f"{name}({', '.join(operands)})"


def exact_helpers(names: Container[str]) -> str:
    """The named functions, to follow those of `c_helpers`."""
    return definitions(_EXACT, names)


def _literal(value: int) -> str:
    if abs(value) < 1 << 63:
        return str(value)
    if not -(1 << 127) <= value < 1 << 127:
        raise LimitError("an integer constant has more than 128 bits")
    high, low = divmod(value % (1 << 128), 1 << 64)
    return f"(__int128_t)((__uint128_t){hex(high)}u << 64 | {hex(low)}u)"


@final
class ExactCPrinter(CPrinter):
    """Symbols are `int64_t`, and results `__int128_t`."""

    def __init__(self, ctx: Context, names: Mapping[Any, str], prefix: str) -> None:
        super().__init__(ctx, 64, names, prefix, share=True)

    def integer_type(self) -> str:
        return "__int128_t"

    def _folded(self, name: str, operands: list[str]) -> tuple[str, int]:
        if len(operands) > 1:
            self.needed.add(name)
        return folded(name, operands), PRIMARY

    def sum_form(self, terms: list[Expr], coefs: list[int], const: int) -> tuple[str, int]:
        parts: list[str] = []
        for term, coef in zip(terms, coefs):
            factors = [_literal(coef)] * (coef != 1) + [self.operand(term, PRIMARY)]
            parts.append(self._folded("dw_mul", factors)[0])
        if const != 0 or not parts:
            parts.append(_literal(const))
        return self._folded("dw_add", parts)

    def product(self, e: Expr) -> tuple[str, int]:
        return self._folded("dw_mul", [self.texts[arg] for arg in e.args])

    def division(self, e: Expr) -> tuple[str, int]:
        operands = [self.texts[arg] for arg in e.args]
        return exact_call("dw_div" if e.op == DIV else "dw_rem", operands, self.needed), PRIMARY

    def extremum(self, e: Expr) -> tuple[str, int]:
        operands = [self.texts[arg] for arg in e.args]
        return self._folded("dw_least" if e.op == MIN else "dw_most", operands)
