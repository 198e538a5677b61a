"""Values as C expressions, with NumPy's conversions written out."""

import math
import re
from textwrap import shorten
from typing import Final

import numpy as np

from dimwise.emit.c_helpers import FUNCTIONS
from dimwise.expr.precedence import (
    ADDITIVE,
    COMPARISON,
    CONDITIONAL,
    CONJUNCTION,
    DISJUNCTION,
    MULTIPLICATIVE,
    NEGATION,
    PRIMARY,
    SHIFT,
    UNARY,
)
from dimwise.loops.backend.c_indices import IndexPrinter, Text
from dimwise.loops.backend.c_integers import Integers, constant_of
from dimwise.loops.ir import dtypes, values
from dimwise.loops.ir.dtypes import (
    BOOL,
    BOOLEANS,
    F32,
    F64,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    DType,
    strong,
)
from dimwise.loops.ir.nodes import Apply, Checked, Const, Index, Load, Value
from dimwise.loops.ir.printer import PythonPrinter

C_TYPES: Final = {F32: "float", F64: "double", I32: "int32_t", I64: "int64_t", BOOL: "uint8_t"}

_INFIX: Final = {"+": ADDITIVE, "-": ADDITIVE, "*": MULTIPLICATIVE, "/": MULTIPLICATIVE}
_SPELLINGS: Final = {
    **{"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"},
    **{"abs": "fabs", "**": "pow"},
}
_LIBRARY: Final = [_SPELLINGS.get(op, op) for op in (*dtypes.FLOAT_FUNCTIONS, "abs", "**", "erf")]
TAKEN_NAMES: Final = frozenset(
    [
        *_LIBRARY,
        *[name + "f" for name in _LIBRARY],
        *dtypes.TESTS,
        "fmod",
        "fmodf",
        "ldexp",
        "malloc",
        "free",
        "uint8_t",
    ]
)
# The minor version of glibc 2 from which on libmvec has a vector form of each function.
_VECTOR_FORMS: Final = {
    **dict.fromkeys(("exp", "log", "sin", "cos", "pow"), 22),
    **dict.fromkeys(("exp2", "expm1", "log2", "log10", "log1p", "cbrt", "tan", "asin"), 35),
    **dict.fromkeys(("acos", "atan", "atan2", "sinh", "cosh", "tanh", "hypot", "erf"), 35),
}
# Name, body and the helper of `dimwise.emit` that it calls. BITS is the width of the type.
_HELPERS: Final = {
    "min": ("min", "b < a ? b : a", ""),
    "max": ("max", "b > a ? b : a", ""),
    "minimum": ("minimum", "(a < b) | (a != a) ? a : b", ""),
    "maximum": ("maximum", "(a > b) | (a != a) ? a : b", ""),
    "square": ("square", "a * a", ""),
    "cube": ("cube", "(double)a * a * a", ""),
    "abs": ("abs", "a < 0 ? -a : a", ""),
    "//": ("quotient", "b == 0 ? 0 : b == -1 ? -a : dw_floordiv(a, b)", "dw_floordiv"),
    "%": ("remainder", "b == 0 ? 0 : dw_mod(a, b)", "dw_mod"),
    "**": ("power", "dw_pow(a, b)", "dw_pow"),
    "<<": ("left", "(uint64_t)b < BITS ? (uint64_t)a << b : 0", ""),
    ">>": ("right", "(uint64_t)b < BITS ? a >> b : -(a < 0)", ""),
    "float//": ("quotient", "b == 0 ? a / b : dw_ffloordiv(a, b)", "dw_ffloordiv"),
    "float%": ("remainder", "dw_fmod(a, b)", "dw_fmod"),
}
_SINGLE_FLOORDIV: Final = re.sub(
    r"(ffloordiv|fmod|floor|copysign)\(", r"\1f(", FUNCTIONS["dw_ffloordiv"].strip()
).replace("double", "float")
_EXACT_IN_DOUBLE: Final = 1 << 53


def c_type(dtype: DType) -> str:
    return C_TYPES[strong(dtype)]


def _literal(number: float, dtype: DType) -> Text:
    if dtype is F32:
        with np.errstate(over="ignore"):
            single = np.float32(number)
        number, text = float(single), f"{single!s}f"
    else:
        text = repr(number)
    if not math.isfinite(number):
        name = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        return Text(name if dtype is F32 else f"(double){name}", UNARY)
    return Text(text, UNARY if text.startswith("-") else PRIMARY)


def _subject(value: Value) -> str:
    return shorten(PythonPrinter().value(value), 200, placeholder=" ...")


class ValuePrinter:
    """Prints the values of one statement."""

    def __init__(self, out: IndexPrinter) -> None:
        self.out = out
        self.integers = Integers(out, self._converted)

    def value(self, value: Value, dtype: DType, precedence: int = 0) -> str:
        return self._converted(value, strong(dtype)).within(precedence)

    def _converted(self, value: Value, dtype: DType) -> Text:
        if dtype in FLOATS and isinstance(value, Const):
            return _literal(value.value, dtype)
        if value.dtype is FLOAT and dtype in INTEGERS:
            value = values.cast(value, INT)
        if value.dtype is INT and (text := self._from_integer(value, dtype)):
            return text
        source = strong(value.dtype)
        if source is dtype:
            return self._form(value)
        if dtype is BOOL:
            return Text(self.value(value, source, SHIFT) + " != 0", COMPARISON)
        if source in FLOATS and dtype in INTEGERS:
            # C leaves a conversion that does not fit undefined. NumPy's gives the least integer.
            # Without the sum, GCC takes a conversion there and back for `trunc`, which may be -0.
            bits = 32 if dtype is I32 else 64
            name = f"dw_to_{dtype.value}"
            self.out.definitions[name] = (
                f"static inline {c_type(dtype)} {name}(double a) {{ return fabs(a) < 0x1p{bits - 1}"
                f" ? ({c_type(dtype)})(trunc(a) + 0.0) : INT{bits}_MIN; }}"
            )
            return Text(f"{name}({self.value(value, source)})")
        return Text(f"({c_type(dtype)}){self.value(value, source, UNARY)}", UNARY)

    def _from_integer(self, value: Value, dtype: DType) -> Text | None:
        """A Python integer as one of the type. None where C's own conversion is right."""
        integers, number = self.integers, constant_of(value)
        if number is not None:
            if dtype in FLOATS and number.bit_length() < 1024:
                return _literal(float(number), dtype)
            if dtype is BOOL or -(1 << 31) < number < 1 << 31:
                return Text(str(int(number != 0) if dtype is BOOL else number), UNARY)
            if dtype is I32 and number == -(1 << 31):
                return Text("INT32_MIN")
        # NumPy makes an f32 by way of a double, which rounds twice.
        limit = {I32: 1 << 31, F32: _EXACT_IN_DOUBLE}.get(dtype)
        if integers.are_below((value,), limit) if limit else integers.is_plain(value):
            return None
        if dtype is F32:
            return Text("(float)" + self.value(value, F64, UNARY), UNARY)
        text = integers.exact(value) + " != 0" * (dtype is BOOL)
        return self.out.guarded(text, c_type(dtype), _subject(value))

    def _form(self, value: Value) -> Text:
        if isinstance(value, Const):
            return _literal(value.value, F64)
        if isinstance(value, Index):
            return self.out.value(value.expr)
        if isinstance(value, Load):
            text = self.out.element(value.buffer, value.indices)
            is_byte = value.dtype is BOOL and not value.buffer.scalar
            return Text(text + " != 0", COMPARISON) if is_byte else Text(text)
        op, args, dtype = value.op, value.args, strong(value.dtype)
        if isinstance(value, Checked):
            checks = " ".join(map(self.out.check, value.checks))
            return Text(f"({{ {checks} {self._form(args[0]).text}; }})")
        if op == "cast":
            return self._widened(args[0], dtype)
        if op == "select":
            test, a = self.value(args[0], BOOL, DISJUNCTION), self._widened(args[1], dtype)
            b = self.value(args[2], dtype, CONDITIONAL)
            return Text(f"{test} ? {a.within(DISJUNCTION)} : {b}", CONDITIONAL)
        if op == "not":
            return Text("!" + self.value(args[0], BOOL, PRIMARY), UNARY)
        if op in ("and", "or"):
            sign, precedence = (" && ", CONJUNCTION) if op == "and" else (" || ", DISJUNCTION)
            return Text(sign.join([self.value(arg, BOOL, NEGATION) for arg in args]), precedence)
        return self._exact_operation(value) or self._operation(value)

    def _widened(self, value: Value, dtype: DType) -> Text:
        """As `_converted`, but a small literal too has 64 bits if the type does."""
        text = self._converted(value, dtype)
        is_literal = constant_of(value) is not None
        return Text(f"(int64_t)({text.text})", UNARY) if is_literal and dtype is I64 else text

    def _exact_operation(self, value: Apply) -> Text | None:
        """Python divides and compares integers without rounding or narrowing them first."""
        op, args, integers, out = value.op, value.args, self.integers, self.out
        types = {arg.dtype for arg in args}
        if op == "/" and types == {INT} and not integers.are_below(args, _EXACT_IN_DOUBLE):
            text = out.call("dw_ratio", *map(integers.exact, args))
            return out.guarded(text, "double", _subject(value))
        if op not in dtypes.COMPARISONS or INT not in types:
            return None
        if FLOAT in types:
            swapped = args[0].dtype is FLOAT
            whole, real = args[::-1] if swapped else args
            if integers.are_below((whole,), _EXACT_IN_DOUBLE):
                return None
            order = out.call("dw_order", integers.exact(whole), self.value(real, F64))
            sides = ["0", order] if swapped else [order, "0"]
        elif types.isdisjoint(FLOATS) and not all(map(integers.is_plain, args)):
            sides = [integers.exact(arg) for arg in args]
        else:
            return None
        return out.guarded(f" {op} ".join(sides), "int", _subject(value))

    def _operation(self, value: Apply) -> Text:
        op, args = value.op, value.args
        dtype = strong(dtypes.signature(op, [arg.dtype for arg in args])[0])
        if op in _INFIX:
            precedence = _INFIX[op]
            left = self.value(args[0], dtype, precedence)
            return Text(f"{left} {op} {self.value(args[1], dtype, precedence + 1)}", precedence)
        if op in dtypes.COMPARISONS:
            return Text(f" {op} ".join([self.value(a, dtype, SHIFT) for a in args]), COMPARISON)
        if op in dtypes.BITWISE:
            return Text("(" + f" {op} ".join([self.value(a, dtype, UNARY) for a in args]) + ")")
        if op in ("neg", "~"):
            sign = "-" if op == "neg" else "!" if dtype in BOOLEANS else "~"
            return Text(sign + self.value(args[0], dtype, PRIMARY), UNARY)
        if op == "**" and constant_of(args[1]) == 2:
            op, args = "square", args[:1]
        elif op == "**" and dtype is F32 and constant_of(args[1]) == 3:
            op, args = "cube", args[:1]
        operands = ", ".join([self.value(arg, dtype) for arg in args])
        if op in dtypes.TESTS:
            return Text(f"{op}({operands}) != 0", COMPARISON)
        return Text(f"{self._function(op, dtype, len(args))}({operands})")

    def _function(self, op: str, dtype: DType, arity: int) -> str:
        kind, spelling, out = c_type(dtype), _SPELLINGS.get(op, op), self.out
        if dtype in FLOATS and spelling in _LIBRARY:
            name = spelling + "f" * (dtype is F32)
            if spelling in _VECTOR_FORMS:
                out.definitions[name] = (
                    "#if __x86_64__ && !__clang__ && __GLIBC__ == 2 && "
                    f"__GLIBC_MINOR__ >= {_VECTOR_FORMS[spelling]}\n{kind} {name}"
                    f'({", ".join([kind] * arity)}) __attribute__((const, simd("notinbranch")));'
                    "\n#endif"
                )
            return name
        key = "float" + op if dtype in FLOATS and "float" + op in _HELPERS else op
        word, body, needed = _HELPERS[key]
        name, params = f"dw_{word}_{dtype.value}", ", ".join(f"{kind} {p}" for p in "ab"[:arity])
        body = body.replace("BITS", "32" if dtype is I32 else "64")
        if dtype is F32 and key == "float//":  # NumPy rounds each of its steps to the type
            body, needed = body.replace(needed, "dw_ffloordivf"), ""
            out.definitions["dw_ffloordivf"] = _SINGLE_FLOORDIV
        out.definitions[name] = f"static inline {kind} {name}({params}) {{ return {body}; }}"
        out.helpers.add(needed)
        return name
