"""Expressions as Python functions, compiled to bytecode."""

import operator
from collections.abc import Callable
from typing import Any, Final, final

from dimwise.emit.python import PythonPrinter, python_name
from dimwise.errors import DivisionByZeroError, InputError, LimitError, SortError, UndefinedError
from dimwise.expr.evaluate import Point
from dimwise.expr.functions import FUNCTIONS
from dimwise.expr.infix import POWER
from dimwise.expr.limits import MAX_EXPONENT
from dimwise.expr.node import CALL, FLOAT, INT, MAX, MIN, PRODUCT, SYMBOL, Expr
from dimwise.expr.precedence import CONDITIONAL, SHIFT
from dimwise.expr.printer import brief
from dimwise.expr.traversal import postorder

# Powers have limits, which the evaluator's own functions keep.
_OPERATORS: Final = frozenset(
    ["fneg"] + [name for name, f in FUNCTIONS.items() if f.operator not in (None, POWER)]
)
# Every name that the function uses besides its parameters begins with `_dw_`.
_GLOBALS: Final[dict[str, Any]] = {
    "_dw_" + name: entry.compute for name, entry in FUNCTIONS.items()
}
_GLOBALS["_dw_errors"] = (ArithmeticError, ValueError)


def _index(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise SortError(f"expected an integer, not {type(value).__name__}") from None


_GLOBALS.update(_dw_type=type, _dw_int=int, _dw_index=_index)


@final
class _FunctionPrinter(PythonPrinter):
    def safe_name(self, name: str) -> str:
        return python_name(name)

    def repeated_operands(self, e: Expr) -> list[Expr]:
        return e.args if (e.op == MIN or e.op == MAX) and len(e.args) == 2 else []

    def extremum(self, e: Expr) -> tuple[str, int]:
        if len(e.args) > 2:
            return self.applied("_dw_fmin" if e.op == MIN else "_dw_fmax", e.args)
        a, b = self.operand(e.args[0], SHIFT), self.operand(e.args[1], SHIFT)
        return f"{a} if {a} {'<' if e.op == MIN else '>'} {b} else {b}", CONDITIONAL

    def call(self, e: Expr) -> tuple[str, int]:
        return super().call(e) if e.name in _OPERATORS else self.applied("_dw_" + e.name, e.args)


def compile_function(
    roots: list[Expr], parameters: list[Expr] | None, *, many: bool, undefined: object
) -> Callable[..., Any]:
    """A function of the parameters that gives the one root's value, or a tuple if `many`."""
    order = postorder(roots)
    symbols = _parameters(order, parameters)
    names = _parameter_names(symbols)

    def interpret(*values: object) -> Any:
        point = Point(dict(zip(symbols, values)))
        try:
            results = tuple([point.value(root) for root in roots])
        except DivisionByZeroError, UndefinedError:
            if undefined is ...:
                raise
            return undefined
        return results if many else results[0]

    arguments = ", ".join(names.values())
    # NumPy's numbers would wrap, or round to fewer digits.
    body = [
        f"{name} = _dw_float({name})"
        if symbol.sort == FLOAT
        else f"if _dw_type({name}) is not _dw_int: {name} = _dw_index({name})"
        for symbol, name in names.items()
    ]
    try:
        _check_growth(order)
        code = _FunctionPrinter(names, "_dw_t", share=True).code(roots)
    except LimitError:  # the evaluator caps values as it goes, and never repeats a node
        pass
    else:
        value = "(" + "".join([text + ", " for text in code.results]) + ")" if many else code.result
        body += ["try:"] + [" " + line for line in code.lines] + [f" return {value}"]
        body += ["except _dw_errors:", " pass"]  # the evaluator raises our own errors
    body.append(f"return _dw_interpret({arguments})")
    namespace = {**_GLOBALS, "_dw_interpret": interpret}
    source = f"def compiled({arguments}):\n " + "\n ".join(body)
    exec(compile(source, "<dimwise>", "exec"), namespace)
    function: Callable[..., Any] = namespace.pop("compiled")
    return function


def _parameters(order: list[Expr], given: list[Expr] | None) -> list[Expr]:
    used = [node for node in order if node.op == SYMBOL]
    if given is None:
        return sorted(used, key=lambda symbol: (symbol.name, symbol.hash))
    known: set[Expr] = set()
    for parameter in given:
        if parameter.op != SYMBOL:
            raise SortError(f"{brief(parameter)} is not a symbol, so it cannot be a parameter")
        if parameter in known:
            raise InputError(f"{parameter.name} is among the parameters twice")
        known.add(parameter)
    for symbol in used:
        if symbol not in known:
            raise InputError(f"{symbol.name} is not among the parameters")
    return given


def _parameter_names(symbols: list[Expr]) -> dict[Expr, str]:
    names: dict[Expr, str] = {}
    taken: set[str] = set()
    for symbol in symbols:
        name = python_name(symbol.name)
        while name in taken or name in _GLOBALS or name == "_dw_interpret":
            name += "_"
        names[symbol] = name
        taken.add(name)
    return names


def _check_growth(order: list[Expr]) -> None:
    """Refuses products of products, whose values could outgrow memory in one call."""
    degrees: dict[Expr, int] = {}
    for node in order:
        degree = 1 if node.op == SYMBOL else 0
        for arg in node.args:
            degree = degree + degrees[arg] if node.op == PRODUCT else max(degree, degrees[arg])
        if node.op == CALL and node.sort == INT:
            degree = max(degree, 64)
        if degree > MAX_EXPONENT:
            raise LimitError(f"an expression has a degree above {MAX_EXPONENT}")
        degrees[node] = degree
