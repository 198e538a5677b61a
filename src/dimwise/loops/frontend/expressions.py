"""Reads the expressions of a kernel from Python's syntax tree."""

import ast
import math
from collections.abc import Callable
from copy import copy
from functools import reduce
from typing import Final

from dimwise.errors import LimitError, ParseError
from dimwise.expr.node import CONST, ZERO, Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.polynomial import add
from dimwise.loops.frontend.mixed import MixedValues
from dimwise.loops.ir import dtypes, values
from dimwise.loops.ir.dtypes import BOOLEANS, F64, FLOAT, INT, INTEGERS, TRUTH, DType
from dimwise.loops.ir.nodes import Buffer, Const, Index, Load, Value
from dimwise.loops.ir.walk import Names
from dimwise.loops.limits import MAX_VALUE_DEPTH

type Globals = Callable[[str], str | float | None]
"""What a name outside the kernel stands for: a number, or a dotted name such as `math.exp`."""

OPERATORS: Final[dict[type, str]] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"},
    **{ast.Mod: "%", ast.Pow: "**", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.USub: "neg", ast.Invert: "~"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
}
TYPES: Final = {
    **{dtype.value: dtype for dtype in dtypes.NUMPY_NAMES},
    **{name: dtype for dtype, name in dtypes.NUMPY_NAMES.items()},
    "bool_": dtypes.BOOL,
    "int": INT,
    "float": FLOAT,
}
_CONSTANTS: Final = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_MATH_SPELLINGS: Final = {
    **{"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"},
    **{"fabs": "abs", "pow": "**"},
}
_NUMPY_SPELLINGS: Final = {"absolute": "abs", "power": "**"}
_ARITY: Final = {**dtypes.NUMPY_FUNCTIONS, "abs": 1, "erf": 1, "**": 2, "where": 3}


def quote(node: ast.AST) -> str:
    text = ast.unparse(node).partition("\n")[0]
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


class ExpressionReader:
    def __init__(self, outside: Globals, names: Names) -> None:
        self.outside = outside
        self.names = names
        self.locals = set(names.taken)
        self.scope: dict[str, Value | Buffer] = {}
        # Integers read from data, which get their symbols before the current statement.
        self.pending: list[tuple[Expr, Value]] = []
        self.reached: Value = values.ALWAYS
        self.depth = 0
        self.mixed = MixedValues()

    def value(self, node: ast.expr) -> Value:
        self.depth += 1
        try:
            if self.depth > MAX_VALUE_DEPTH:
                raise LimitError(f"a value is nested more than {MAX_VALUE_DEPTH} levels deep")
            return self._value(node)
        finally:
            self.depth -= 1

    def variable(self, name: str, buffer: Buffer) -> Value:
        return Load(buffer, ())

    def _value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name) and node.id in self.scope:
            found = self.scope[node.id]
            if not isinstance(found, Buffer):
                return found
            if not found.scalar:
                raise ParseError(f"{node.id} is an array: a kernel works on one element at a time")
            return self.variable(node.id, found)
        if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
            return _number(node.value)
        if isinstance(node, ast.Subscript):
            return Load(*self.element(node))
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            left = self.value(node.left)
            return self.mixed.apply(OPERATORS[type(node.op)], left, self.value(node.right))
        if isinstance(node, ast.UnaryOp):
            if isinstance(node.op, ast.Not):
                return values.negation(self.condition(node.operand))
            operand = self.value(node.operand)
            if isinstance(node.op, ast.UAdd):
                return values.cast(operand, INT) if operand.dtype is TRUTH else operand
            return self.mixed.apply(OPERATORS[type(node.op)], operand)
        if isinstance(node, ast.Compare) and all(type(op) in OPERATORS for op in node.ops):
            return self._comparison(node)
        if isinstance(node, ast.BoolOp):
            return self._connective(node, self._boolean)
        if isinstance(node, ast.IfExp):
            condition = self.condition(node.test)
            a = self._when(condition, self.value, node.body)
            b = self._when(values.negation(condition), self.value, node.orelse)
            return self.mixed.apply("select", condition, a, b)
        if isinstance(node, ast.Call) and not node.keywords:
            return self._call(node)
        if isinstance(node, (ast.Name, ast.Attribute)):
            return self._constant(node)
        raise ParseError(f"a kernel cannot contain {quote(node)}")

    def condition(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BoolOp):
            return self._connective(node, self.condition)
        return values.truth(self.value(node))

    def _boolean(self, node: ast.expr) -> Value:
        value = self.value(node)
        if value.dtype not in BOOLEANS:
            raise ParseError(f"`and` and `or` take bools, and {quote(node)} is a number")
        return value

    def _when(self, condition: Value, read: Callable[[ast.expr], Value], node: ast.expr) -> Value:
        outer = self.reached
        self.reached = values.apply("and", outer, condition)
        result = read(node)
        self.reached = outer
        return result

    def _connective(self, node: ast.BoolOp, read: Callable[[ast.expr], Value]) -> Value:
        op = "and" if isinstance(node.op, ast.And) else "or"
        result = read(node.values[0])
        for operand in node.values[1:]:
            goes_on = result if op == "and" else values.negation(result)
            result = values.apply(op, result, self._when(goes_on, read, operand))
        return result

    def _comparison(self, node: ast.Compare) -> Value:
        left = self.value(node.left)
        result: Value = values.ALWAYS
        for op, operand in zip(node.ops, node.comparators):
            right = self._when(result, self.value, operand)
            result = values.apply("and", result, values.apply(OPERATORS[type(op)], left, right))
            left = right
        return result

    def library_name(self, node: ast.expr) -> tuple[str, str]:
        """The module (`math`, `numpy`, or none for a bare name) and the name in it."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            meaning = self.outside(node.id)
            if meaning is None:
                return "", node.id
            module, _, name = str(meaning).rpartition(".")
            if module in ("math", "numpy"):
                return module, name
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            base = node.value.id
            meaning = self.outside(base) or {"np": "numpy"}.get(base, base)
            if base not in self.locals and meaning in ("math", "numpy"):
                return str(meaning), node.attr
        return "", ""

    def _constant(self, node: ast.Name | ast.Attribute) -> Value:
        if isinstance(node, ast.Name):
            if node.id in self.locals:
                raise ParseError(
                    f"{node.id} may have no value here: a variable lasts to the end of the block "
                    "that first assigns it"
                )
            meaning = self.outside(node.id)
            if isinstance(meaning, (int, float)):
                return _number(meaning)
        name = self.library_name(node)[1]
        if name not in _CONSTANTS:
            raise ParseError(f"{quote(node)} is not a parameter, a variable or a constant")
        return Const(_CONSTANTS[name])

    def _call(self, node: ast.Call) -> Value:
        module, name = self.library_name(node.func)
        if name == "len" and len(node.args) == 1 and self._array(node.args[0]).shape:
            return Index(self._array(node.args[0]).shape[0])
        if name == "float" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            if node.args[0].value in ("inf", "-inf", "nan"):
                return Const(float(str(node.args[0].value)))
        args = [self.value(arg) for arg in node.args]
        if name in TYPES and len(args) == 1:
            # A copy, as a conversion leaves no value mixed.
            return values.cast(
                copy(args[0]), TRUTH if name == "bool" and not module else TYPES[name]
            )
        if name in ("min", "max") and not module and len(args) >= 2:
            return reduce(lambda a, b: self.mixed.apply(name, a, b), args)
        op = (_MATH_SPELLINGS if module == "math" else _NUMPY_SPELLINGS).get(name, name)
        if op not in _ARITY:
            raise ParseError(f"{quote(node.func)} is not a function that a kernel can call so")
        if len(args) != _ARITY[op]:
            raise ParseError(f"{name} takes {_ARITY[op]} argument(s), not {len(args)}")
        if op == "erf" or (name == "abs" and not module):
            return self.mixed.apply(op, *args)
        if module == "math":
            # These work in double precision, and return Python's own numbers.
            rounds = op in ("floor", "ceil", "trunc")
            if rounds and args[0].dtype is INT:
                return args[0]
            result = values.apply(op, *[values.cast(arg, F64) for arg in args])
            return values.cast(result, INT if rounds else TRUTH if op in dtypes.TESTS else FLOAT)
        if op in dtypes.NUMPY_FUNCTIONS:
            return values.apply(op, *args)
        operands = args[op == "where" :]
        dtype: DType = dtypes.strong(reduce(dtypes.promote, [arg.dtype for arg in operands]))
        if op == "where":
            a, b = (values.cast(arg, dtype) for arg in operands)
            return values.select(values.truth(args[0]), a, b)
        if op == "**" and isinstance(args[1], Const) and args[1].value == 0.5:
            return values.apply("sqrt", values.cast(args[0], dtype))  # as `numpy.power` does
        return values.apply(op, values.cast(args[0], dtype), *args[1:])

    def _array(self, node: ast.expr) -> Buffer:
        found = self.scope.get(node.id) if isinstance(node, ast.Name) else None
        if not isinstance(found, Buffer) or found.scalar:
            raise ParseError(f"{quote(node)} is not an array here")
        return found

    def element(self, node: ast.Subscript) -> tuple[Buffer, tuple[Expr, ...]]:
        buffer, items = self._array(node.value), elements(node.slice)
        if len(items) != len(buffer.shape):
            raise ParseError(
                f"{buffer.name} has {len(buffer.shape)} dimension(s), but {quote(node)} "
                f"has {len(items)} index(es)"
            )
        indices = [self.integer(item) for item in items]
        for dim, item in enumerate(items):
            # Only a written `x[-1]` counts from the end; a computed one is out of range.
            if isinstance(item, ast.UnaryOp) and isinstance(item.operand, ast.Constant):
                if indices[dim].op == CONST and indices[dim].const < 0:
                    indices[dim] = add(buffer.shape[dim], indices[dim])
        return buffer, tuple(indices)

    def integer(self, node: ast.expr) -> Expr:
        value = self.value(node)
        if value.dtype not in INTEGERS:
            raise ParseError(f"{quote(node)} is {value.dtype.value}, where an integer belongs")
        if isinstance(value, Index):
            return value.expr
        var = self.names.symbol("index")
        self.pending.append((var, values.select(self.reached, value, Index(ZERO))))
        return var


def elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _number(number: float) -> Value:
    return Const(number) if isinstance(number, float) else Index(as_expr(number))
