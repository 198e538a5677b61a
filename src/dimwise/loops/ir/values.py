"""Constructors of values. They check types, and hand integer arithmetic to the engine.

They never touch float arithmetic, and a rebuilt value keeps its type.
"""

import operator
from typing import Final

from dimwise.errors import LimitError, SortError
from dimwise.expr import infix, logic, operators
from dimwise.expr.node import CALL, CONST, MAX, MIN, TRUE, ZERO, Expr
from dimwise.expr.traversal import postorder
from dimwise.loops.ir.dtypes import (
    BOOLEANS,
    FLOAT_FUNCTIONS,
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    TRUTH,
    DType,
    common,
    signature,
)
from dimwise.loops.ir.nodes import Apply, Buffer, Const, Index, Load, Store, Value, reads_of
from dimwise.loops.limits import MAX_VALUE_COST, MAX_VALUE_DEPTH

_CODES: Final = {entry.sign: code for code, entry in infix.INFIX.items() if code != infix.DIVIDE}
_SLOW: Final = frozenset([*FLOAT_FUNCTIONS, "erf", "**", "/", "//", "%"])


def depth_of(value: Value) -> int:
    return value.depth if isinstance(value, Apply) else 0


def cost(value: Value | None) -> int:
    """About how many additions' time the value takes."""
    return value.cost if isinstance(value, Apply) else 0


def _node(op: str, args: tuple[Value, ...], dtype: DType) -> Apply:
    depth, work, reads = 0, 10 if op in _SLOW else int(op != "cast"), reads_of(None)
    for arg in args:
        reads |= reads_of(arg)
        if isinstance(arg, Apply):
            depth, work = max(depth, arg.depth), work + arg.cost
    if depth >= MAX_VALUE_DEPTH:
        raise LimitError(f"a value is nested more than {MAX_VALUE_DEPTH} levels deep")
    if work > MAX_VALUE_COST:
        raise LimitError(f"a value has more than {MAX_VALUE_COST} operations")
    return Apply(op, args, dtype, depth + 1, work, reads)


def apply(op: str, *args: Value) -> Value:
    """An operator in Python's spelling (`neg` for the sign), or a function by name."""
    if op == "select":
        return select(*args)
    if op in ("and", "or"):
        return _connective(op, *args)
    if op == "not":
        return negation(args[0])
    if op in ("**", "<<", ">>") and all(arg.dtype in (*INTEGERS, *BOOLEANS) for arg in args):
        amount = args[1]
        known = isinstance(amount, Index) and amount.expr.op == CONST
        if (op == "**" and not known) or (known and amount.expr.const < 0):  # type: ignore[union-attr]
            raise SortError(f"{op} on integers needs a constant that is not negative on its right")
    exprs = [arg.expr for arg in args if isinstance(arg, Index)]
    if len(exprs) == len(args) and (folded := _in_engine(op, exprs)) is not None:
        return Index(folded)
    if op == "neg" and isinstance(args[0], Const):
        return Const(-args[0].value)
    if op in ("min", "max"):
        dtype = common(args[0].dtype, args[1].dtype)
        args = (cast(args[0], dtype), cast(args[1], dtype))
    return _node(op, args, signature(op, [arg.dtype for arg in args])[1])


def _in_engine(op: str, args: list[Expr]) -> Expr | None:
    if op in _CODES:
        code = _CODES[op]
        result = operators.binary(code, args[0], args[1])
        # These stay with the engine only where it can rewrite them as arithmetic, as in `i & 7`.
        may_call = code == infix.POWER or infix.works_on_bits(code)
        return None if may_call and any(p.op == CALL for p in postorder([result])) else result
    if op in ("min", "max"):
        return operators.least_or_greatest(MIN if op == "min" else MAX, args)
    if op == "neg":
        return operators.negative(args[0])
    if op == "abs":
        return operators.absolute(args[0])
    return operators.invert(operators.number(args[0])) if op == "~" else None


def cast(value: Value, dtype: DType) -> Value:
    if value.dtype is dtype:
        return value
    if dtype is TRUTH:
        return truth(value)
    if dtype is INT and isinstance(value, Index):
        return Index(operators.number(value.expr))
    return _node("cast", (value,), dtype)


def assigned(value: Value, dtype: DType) -> Value:
    """The value as an array element holds it. Unlike a cast, that refuses what does not fit."""
    narrows = dtype in INTEGERS and (value.dtype in FLOATS or (value.dtype, dtype) == (I64, I32))
    return cast(cast(value, INT) if narrows else value, dtype)


def truth(value: Value) -> Value:
    return value if value.dtype in BOOLEANS else apply("!=", value, Index(ZERO))


def negation(value: Value) -> Value:
    value = truth(value)
    if isinstance(value, Index):
        return Index(logic.negation(value.expr))
    return _node("not", (value,), TRUTH)


def known(condition: Value) -> bool | None:
    """The outcome of a condition that is a constant."""
    if isinstance(condition, Index) and condition.expr.op == CONST:
        return condition.expr is TRUE
    return None


def _connective(op: str, a: Value, b: Value) -> Value:
    if isinstance(a, Index) and isinstance(b, Index):
        return Index((logic.all_of if op == "and" else logic.any_of)([a.expr, b.expr]))
    for one, other in ((a, b), (b, a)):
        if known(one) is not None:
            return other if known(one) == (op == "and") else one
    return _node(op, (a, b), TRUTH)


def select(condition: Value, a: Value, b: Value) -> Value:
    """`a if condition else b`. The branch not taken is not evaluated."""
    dtype = common(a.dtype, b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    if known(condition) is not None:
        return a if known(condition) else b
    if isinstance(condition, Index) and isinstance(a, Index) and isinstance(b, Index):
        return Index(logic.select(condition.expr, a.expr, b.expr))
    return _node("select", (condition, a, b), dtype)


def rebuild(value: Apply, args: list[Value]) -> Value:
    if tuple(args) == value.args:
        return value
    return cast(args[0], value.dtype) if value.op == "cast" else apply(value.op, *args)


def guard(value: Apply, position: int) -> bool | None:
    """What the first operand must be for another one to be evaluated; None if it always is."""
    if position == 0 or value.op not in ("select", "and", "or"):
        return None
    return position == 1 and value.op != "or"


def implied(condition: Value, outcome: bool) -> Expr:
    """What the engine may assume once a condition has had this outcome."""
    if isinstance(condition, Index):
        return condition.expr if outcome else logic.negation(condition.expr)
    if isinstance(condition, Apply):
        if condition.op == "not":
            return implied(condition.args[0], not outcome)
        if condition.op == ("and" if outcome else "or"):
            return logic.all_of([implied(arg, outcome) for arg in condition.args])
    return TRUE


def store(buffer: Buffer, indices: tuple[Expr, ...], value: Value) -> Store:
    # An assignment to a Python variable converts nothing, so the text has to.
    return Store(buffer, indices, assigned(value, buffer.dtype) if buffer.scalar else value)


def same_indices(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> bool:
    return all(map(operator.is_, a, b))


def same_element(value: Value, target: Load | Store) -> bool:
    """Whether the value is a load of the element that `target` names."""
    return (
        isinstance(value, Load)
        and value.buffer is target.buffer
        and same_indices(value.indices, target.indices)
    )


ALWAYS: Final = Index(TRUE)
