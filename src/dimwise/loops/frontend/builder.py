"""Makes elementwise and reduction nests from a shape and a lambda.

It writes the kernel's text, so that one reader types and checks kernels from every source.
"""

from collections.abc import Callable, Sequence
from keyword import iskeyword
from typing import Any, Final

import numpy as np

from dimwise.errors import InputError, UndecidedError
from dimwise.expr.node import Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.symbols import symbol
from dimwise.loops.frontend.expressions import TYPES
from dimwise.loops.ir import dtypes
from dimwise.loops.ir.dtypes import BOOLEANS, FLOAT, FLOATS, I64, INT, TRUTH, DType
from dimwise.loops.ir.walk import Names

_UFUNCS: Final = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//"},
    **{"remainder": "%", "power": "**", "left_shift": "<<", "right_shift": ">>"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **{"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="},
    **{"equal": "==", "not_equal": "!=", "negative": "neg", "invert": "~", "absolute": "abs"},
}
_REDUCTIONS: Final = {
    "sum": "{0} + {1}",
    "prod": "{0} * {1}",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
}


def _dtype(given: Any) -> DType:
    try:
        return dtypes.strong(TYPES[given if given in TYPES else np.dtype(given).name])
    except KeyError, TypeError:
        raise InputError(f"{given!r} is not one of f32, f64, i32, i64 and bool") from None


class Term(np.lib.mixins.NDArrayOperatorsMixin):
    """A value in a lambda. Python's operators and NumPy's functions, such as `exp`, work on it."""

    def __init__(self, text: str, dtype: DType) -> None:
        self.text = text
        self.dtype = dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        op, args = _UFUNCS.get(ufunc.__name__, ufunc.__name__), [_term(arg) for arg in inputs]
        if method != "__call__" or (op not in dtypes.NUMPY_FUNCTIONS and op == ufunc.__name__):
            raise InputError(f"a kernel cannot use numpy.{ufunc.__name__}")
        texts = [arg.text for arg in args]
        if op in ("neg", "~"):
            text = f"({op.replace('neg', '-')}{texts[0]})"
        else:
            text = (
                f"{op}({', '.join(texts)})" if op.isidentifier() else f"({f' {op} '.join(texts)})"
            )
        return Term(text, dtypes.signature(op, [arg.dtype for arg in args])[1])

    def astype(self, dtype: Any) -> Term:
        return Term(f"{_dtype(dtype).value.replace('bool', 'bool_')}({self.text})", _dtype(dtype))

    def __bool__(self) -> bool:
        raise UndecidedError("a kernel's value is not known yet: use builder.select, & and |")


def _term(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.generic):
        return _term(value.item()).astype(value.dtype)
    if isinstance(value, float):
        return Term(f"({value!r})", FLOAT)
    e = as_expr(value)
    return Term(f"({e})", [INT, TRUTH, FLOAT][e.sort])


def _listing(items: Sequence[Any]) -> str:
    return ", ".join(_term(item).text for item in items)


class Tensor:
    """An array of a kernel that is being built. Index it inside a lambda."""

    def __init__(self, name: str, dtype: DType, shape: Sequence[Any]) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = tuple(shape)

    def __getitem__(self, indices: Any) -> Term:
        items = indices if isinstance(indices, tuple) else (indices,)
        return Term(f"{self.name}[{_listing(items) or '()'}]", self.dtype)

    __iter__ = None


class SourceBuilder:
    """Parameters come in the order in which they are made, outputs included."""

    def __init__(self, name: str) -> None:
        self._names = Names(set())
        self._name = self._claim(name)
        self._params: list[str] = []
        self._lines: list[str] = []

    def _claim(self, name: str) -> str:
        if not name.isidentifier() or iskeyword(name):
            raise InputError(f"{name[:80]!r} is not a Python identifier")
        if self._names.fresh(name) != name:
            raise InputError(f"the name {name} is in use")
        return name

    def size(self, name: str) -> Expr:
        self._params.append(f"{self._claim(name)}: size")
        return symbol(name)

    def scalar(self, name: str, dtype: Any) -> Term:
        self._params.append(f"{self._claim(name)}: {_dtype(dtype).value}")
        return Term(name, _dtype(dtype))

    def array(
        self, name: str, dtype: Any, shape: Sequence[Any], strides: Sequence[Any] | None = None
    ) -> Tensor:
        tensor = Tensor(self._claim(name), _dtype(dtype), shape)
        layout = "" if strides is None else f".strides({_listing(strides)})"
        self._params.append(f"{name}: {tensor.dtype.value}[{_listing(shape) or '()'}]{layout}")
        return tensor

    def require(self, fact: Expr) -> None:
        """An `assert` about the sizes."""
        self._lines.append(f"assert {_term(fact).text}")

    @staticmethod
    def select(condition: Any, a: Any, b: Any) -> Term:
        """`a if condition else b`. The branch not taken is not read, and may be out of range."""
        test, first, second = _term(condition), _term(a), _term(b)
        dtype = dtypes.common(first.dtype, second.dtype)
        return Term(f"({first.text} if {test.text} else {second.text})", dtype)

    def _counters(self, stem: str, count: int) -> list[Expr]:
        return [self._names.symbol(f"{stem}{dim}") for dim in range(count)]

    def _result(self, name: str, dtype: DType, shape: Sequence[Any], output: bool) -> Tensor:
        if output:
            return self.array(name, dtype.value, shape)
        extents = _listing(shape) + "," * (len(shape) == 1)
        self._lines.append(f"{self._claim(name)} = empty(({extents}), {dtype.value})")
        return Tensor(name, dtype, shape)

    def compute(
        self, name: str, shape: Sequence[Any], element: Callable[..., Any], output: bool = False
    ) -> Tensor:
        """`name[i, ...] = element(i, ...)`, in loops `name_i0`, `name_i1` and so on."""
        counters = self._counters(f"{name}_i", len(shape))
        value = _term(element(*counters))
        result = self._result(name, dtypes.strong(value.dtype), shape, output)
        self._lines += _nest(counters, shape, [f"{result[tuple(counters)].text} = {value.text}"])
        return result

    def reduce(
        self,
        name: str,
        shape: Sequence[Any],
        over: Sequence[Any],
        element: Callable[..., Any],
        op: str = "sum",
        output: bool = False,
    ) -> Tensor:
        """Combines `element(i, ..., k, ...)` over each `k`, in loops `name_k0` and so on."""
        if op not in _REDUCTIONS:
            raise InputError(f"a reduction is one of {', '.join(_REDUCTIONS)}, not {op!r}")
        outer, inner = (
            self._counters(f"{name}_i", len(shape)),
            self._counters(f"{name}_k", len(over)),
        )
        value = _term(element(*outer, *inner))
        if value.dtype in BOOLEANS:
            value = value.astype(I64.value)
        dtype, total = dtypes.strong(value.dtype), self._names.fresh(f"{name}_total")
        start: object = int(op == "prod")
        if op in ("min", "max"):
            limits: Any = None if dtype in FLOATS else np.iinfo(dtypes.NUMPY_NAMES[dtype])
            ends = ("-inf", "inf") if limits is None else (limits.min, limits.max)
            start = ends[op == "min"]
        result = self._result(name, dtype, shape, output)
        body = [
            f"{total} = {dtype.value}({start})",
            *_nest(inner, over, [f"{total} = " + _REDUCTIONS[op].format(total, value.text)]),
            f"{result[tuple(outer)].text} = {total}",
        ]
        self._lines += _nest(outer, shape, body)
        return result

    def source(self) -> str:
        """The text of the kernel so far."""
        lines = [
            f"def {self._name}({', '.join(self._params)}):",
            *_indented(self._lines or ["pass"]),
        ]
        return "\n".join(lines)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def _nest(counters: list[Expr], extents: Sequence[Any], body: list[str]) -> list[str]:
    for var, extent in reversed(list(zip(counters, extents))):
        body = [f"for {var} in range({_term(extent).text}):", *_indented(body)]
    return body
