"""Expressions as C. The text is also valid C++."""

from typing import Final

from dimwise.emit.c_helpers import c_helpers
from dimwise.emit.code import Piece, folded
from dimwise.emit.machine import MachinePrinter
from dimwise.expr.node import AND, BOOL, CONST, DIV, FLOAT, INT, MIN, NOT, WHERE, Expr
from dimwise.expr.precedence import (
    COMPARISON,
    CONDITIONAL,
    CONJUNCTION,
    DISJUNCTION,
    MULTIPLICATIVE,
    NEGATION,
    PRIMARY,
    UNARY,
)

_LIBRARY: Final = {
    "fabs": "fabs",
    "fpow": "pow",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "log2": "log2",
}
_ROUNDINGS: Final = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint"}
_SIGNS: Final = {"flt": " < ", "fle": " <= ", "feq": " == "}
_NOT_FINITE: Final = {"inf": "HUGE_VAL", "-inf": "-HUGE_VAL", "nan": "(double)NAN"}
_RESERVED: Final = frozenset(
    """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum explicit export extern false float friend
    goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private
    protected public register reinterpret_cast requires restrict short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t xor xor_eq
    and break class continue else for if not or return try while
    int32_t int64_t uint64_t fabs pow sqrt exp log log2 floor ceil trunc nearbyint
    INFINITY NAN NULL MAXFLOAT errno math_errhandling linux unix i386""".split()
)
_RESERVED_STARTS: Final = tuple(
    """dw_ DW_ __ INT UINT SIZE_ PTRDIFF_ SIG_ WCHAR_ WINT_ HUGE_VAL FP_ MATH_ SNAN
    M_E M_LOG M_LN M_PI M_1_ M_2_ M_SQRT""".split()
)


def c_name(name: str) -> str:
    """`name` in ASCII, changed if C, C++ or the printed code has another use for it."""
    if not name.isascii():
        name = "".join([c if c.isascii() else f"u{ord(c):04x}" for c in name])
    if name.startswith(_RESERVED_STARTS) or (name[:1] == "_" and name[1:2].isupper()):
        return "v_" + name
    return name + "_" if name in _RESERVED else name


class CPrinter(MachinePrinter):
    def safe_name(self, name: str) -> str:
        return c_name(name)

    def helpers(self) -> str:
        return c_helpers(self.needed)

    def may_run_early(self, e: Expr) -> bool:
        return False  # even a sum may overflow outside its branch

    def integer_type(self) -> str:
        return f"int{self.bits}_t"

    def statement(self, name: str, sort: int, text: str) -> str:
        declared = "double" if sort == FLOAT else "int" if sort == BOOL else self.integer_type()
        return f"const {declared} {name} = {text};"

    def choice(self, condition: Piece, a: Piece, b: Piece) -> tuple[str, int]:
        test, chosen = condition.within(DISJUNCTION), a.within(DISJUNCTION)
        return f"{test} ? {chosen} : {b.within(DISJUNCTION)}", CONDITIONAL

    def connective(self, op: int, pieces: list[Piece]) -> tuple[str, int]:
        text = (" && " if op == AND else " || ").join([p.within(NEGATION) for p in pieces])
        return text, CONJUNCTION if op == AND else DISJUNCTION

    def negated(self, text: str) -> str:
        return "!" + text

    def lazy_form(self, e: Expr, pieces: list[Piece]) -> tuple[str, int]:
        text, precedence = super().lazy_form(e, pieces)
        if e.op == WHERE and e.sort == INT and e.args[1].op == CONST and e.args[2].op == CONST:
            return f"({self.integer_type()})({text})", UNARY  # small literals are only `int`
        return text, precedence

    def _helper(self, name: str) -> str:
        self.needed.add("dw_" + name)
        return "dw_" + name

    def form(self, e: Expr) -> tuple[str, int]:
        if e.op == CONST and e.sort == BOOL:
            return str(e.const), PRIMARY
        if e.op == CONST and e.name in _NOT_FINITE:
            return _NOT_FINITE[e.name], UNARY
        if e.op == NOT:
            return self.negated(self.operand(e.args[0], PRIMARY)), UNARY
        return super().form(e)

    def division(self, e: Expr) -> tuple[str, int]:
        if not self.truncation_is_right(e):
            return self.applied(self._helper("floordiv" if e.op == DIV else "mod"), e.args)
        x, d = e.args[0], e.args[1]
        left = self.operand(x, MULTIPLICATIVE if x.op == DIV else UNARY)
        return left + ("/" if e.op == DIV else " % ") + self.operand(d, UNARY), MULTIPLICATIVE

    def extremum(self, e: Expr) -> tuple[str, int]:
        function = self._helper("min" if e.op == MIN else "max")
        return folded(function, sorted([self.texts[arg] for arg in e.args])), PRIMARY

    def call(self, e: Expr) -> tuple[str, int]:
        name, first = e.name, e.args[0]
        if name in _LIBRARY:
            return self.applied(_LIBRARY[name], e.args)
        if name in _ROUNDINGS:
            return f"(int{self.bits}_t){_ROUNDINGS[name]}({self.texts[first]})", UNARY
        if name == "float" or name == "exact":
            return "(double)" + self.operand(first, UNARY), UNARY
        if name == "fneg":
            return "-" + self.operand(first, PRIMARY), UNARY
        if name == "fmin" or name == "fmax":  # from the left, which matters for a NaN
            opening = (self._helper(name) + "(") * (len(e.args) - 1)
            rest = "".join([f", {self.texts[arg]})" for arg in e.args[1:]])
            return opening + self.texts[first] + rest, PRIMARY
        if name in ("pow", "fmod", "ffloordiv", "truediv"):
            return self.applied(self._helper(name), e.args)
        if name in _SIGNS and not self.is_exact_in_float(first):
            return self.applied(self._helper("compare"), e.args)[0] + _SIGNS[name] + "0", COMPARISON
        if name in _SIGNS and not self.is_exact_in_float(e.args[1]):
            difference = self.applied(self._helper("compare"), e.args[::-1])[0]
            return "0" + _SIGNS[name] + difference, COMPARISON
        return super().call(e)
