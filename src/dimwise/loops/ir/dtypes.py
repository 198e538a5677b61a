"""Element types and the types of operations, by NumPy 2's rules for scalars."""

from enum import Enum
from typing import Final

from dimwise.errors import SortError


class DType(Enum):
    F32 = "f32"
    F64 = "f64"
    I32 = "i32"
    I64 = "i64"
    BOOL = "bool"
    # Python's own numbers, which take the type of the array element that they meet.
    FLOAT = "float"
    INT = "int"
    # A bool that may be Python's or NumPy's. The two differ in arithmetic: True + True.
    TRUTH = "truth value"

    __hash__ = object.__hash__


F32, F64, I32, I64, BOOL, FLOAT, INT, TRUTH = DType

NUMPY_NAMES: Final = {F32: "float32", F64: "float64", I32: "int32", I64: "int64", BOOL: "bool"}
"""The types that an array can have."""
FLOATS: Final = (F32, F64, FLOAT)
INTEGERS: Final = (I32, I64, INT)
BOOLEANS: Final = (BOOL, TRUTH)

COMPARISONS: Final = ("<", "<=", ">", ">=", "==", "!=")
BITWISE: Final = ("&", "|", "^")
FLOAT_FUNCTIONS: Final = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "arcsin", "arccos", "arctan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint"), 1),
    **dict.fromkeys(("arctan2", "hypot", "copysign"), 2),
}
TESTS: Final = ("isnan", "isinf", "isfinite")
NUMPY_FUNCTIONS: Final = {**FLOAT_FUNCTIONS, **dict.fromkeys(TESTS, 1), "maximum": 2, "minimum": 2}
"""The number of operands of each function that a kernel takes from NumPy."""


def strong(dtype: DType) -> DType:
    """The type that NumPy gives a Python number that meets nothing else."""
    return F64 if dtype is FLOAT else I64 if dtype is INT else BOOL if dtype is TRUTH else dtype


def itemsize(dtype: DType) -> int:
    return 1 if dtype in BOOLEANS else 4 if dtype in (F32, I32) else 8


def promote(a: DType, b: DType) -> DType:
    """The type in which two operands meet."""
    if a is b:
        return a
    if a in BOOLEANS and b in BOOLEANS:
        return TRUTH
    if b in BOOLEANS or (b in (INT, FLOAT) and a not in BOOLEANS):
        a, b = b, a
    if a is TRUTH and b in (INT, FLOAT):
        raise SortError("convert a truth value, with int() or f32(), before arithmetic on it")
    if a in BOOLEANS:
        return strong(b)
    if a is INT or b is INT:
        return b if a is INT else a
    if a is FLOAT:
        return b if b in FLOATS else F64
    return I64 if a in INTEGERS and b in INTEGERS else F64


def common(a: DType, b: DType) -> DType:
    """The type of something that holds either of two values, such as a conditional expression."""
    if a is b:
        return a
    if a in BOOLEANS and b in BOOLEANS:
        return TRUTH
    for plain, other in ((a, b), (b, a)):
        if (plain is INT and other not in BOOLEANS) or (plain is FLOAT and other in FLOATS):
            return other
    raise SortError(f"a value cannot be now {a.value} and now {b.value}: convert one of them")


def signature(op: str, types: list[DType]) -> tuple[DType, DType]:
    """The type that the operands of an operator or function are converted to, and its result."""
    met = types[0] if len(types) == 1 else promote(types[0], types[1])
    if op in COMPARISONS:
        # NumPy compares integers exactly, even when the Python one does not fit the other's type.
        return I64 if met in INTEGERS else met, BOOL if met in NUMPY_NAMES else TRUTH
    if op in TESTS:
        return met if met in FLOATS else F64, BOOL
    if met in BOOLEANS:
        if op in BITWISE or (op == "~" and met is BOOL):
            return met, met
        raise SortError(f"convert a bool, with int() or f32(), before applying {op} to it")
    if op == "erf":
        return F64, FLOAT
    if op in ("floor", "ceil", "trunc") and met not in FLOATS:
        raise SortError(f"{op} takes a float")
    if op in FLOAT_FUNCTIONS:
        met = F32 if met is F32 else F64
    elif op in NUMPY_FUNCTIONS:
        met = strong(met)
    elif op == "/" and met not in FLOATS:
        met = FLOAT if met is INT else F64
    elif op in (*BITWISE, "~", "<<", ">>") and met in FLOATS:
        raise SortError(f"{op} takes integers, not {met.value}")
    return met, met
