"""Expressions as Python source."""

from keyword import iskeyword
from typing import Final
from unicodedata import normalize

from dimwise.emit.code import CodePrinter
from dimwise.expr.node import CONST, FLOAT, Expr
from dimwise.expr.precedence import EXPONENT, PRIMARY, UNARY

_FROM_MATH: Final = {
    "fpow": "pow",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "log2": "log2",
    "floor": "floor",
    "ceil": "ceil",
}
_RESERVED: Final = frozenset("__debug__ abs float int is_dense math max min round".split())
_IMPORTS: Final = {
    "math": "import math\n",
    "is_dense": "from dimwise.expr.functions import is_dense\n",
}


def python_name(name: str) -> str:
    # Python reads identifiers in this normal form, in which different symbols may coincide.
    name = name if name.isascii() else normalize("NFKC", name)
    return name + "_" if iskeyword(name) or name == "__debug__" else name


class PythonPrinter(CodePrinter):
    def safe_name(self, name: str) -> str:
        name = python_name(name)
        return name + "_" if name in _RESERVED else name

    def helpers(self) -> str:
        return "".join([text for name, text in _IMPORTS.items() if name in self.needed])

    def form(self, e: Expr) -> tuple[str, int]:
        if e.op == CONST and e.sort == FLOAT and e.name in ("inf", "-inf", "nan"):
            return ("(1e999 - 1e999)" if e.name == "nan" else e.name.replace("inf", "1e999")), UNARY
        return super().form(e)

    def call(self, e: Expr) -> tuple[str, int]:
        if e.name in _FROM_MATH:
            self.needed.add("math")
            return self.applied("math." + _FROM_MATH[e.name], e.args)
        if e.name == "is_dense":
            self.needed.add("is_dense")
            return self.applied("is_dense", e.args)
        if e.name == "pow":
            return "**".join([self.operand(arg, PRIMARY) for arg in e.args]), EXPONENT
        return super().call(e)
