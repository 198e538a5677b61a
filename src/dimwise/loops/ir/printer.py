"""Programs as plain Python, which runs with NumPy and reads back."""

import math
from typing import Final

from dimwise.expr import printer as engine
from dimwise.expr.infix import INFIX
from dimwise.expr.node import ZERO, Expr
from dimwise.expr.precedence import CONDITIONAL, CONJUNCTION, DISJUNCTION, NEGATION, PRIMARY, UNARY
from dimwise.loops.ir.dtypes import BOOL, COMPARISONS, INT, NUMPY_FUNCTIONS, NUMPY_NAMES, DType
from dimwise.loops.ir.nodes import (
    Alloc,
    Apply,
    Block,
    Buffer,
    Const,
    If,
    Index,
    Let,
    Load,
    Loop,
    Program,
    Size,
    Store,
    Value,
)
from dimwise.loops.ir.values import cast, same_element

_INFIX: Final = {
    "or": DISJUNCTION,
    "and": CONJUNCTION,
    **{entry.sign: entry.precedence for entry in INFIX.values()},
}
_PREFIX: Final = {
    "not": ("not ", NEGATION),
    "neg": ("-", UNARY),
    "~": ("~", UNARY),
}
_UPDATES: Final = ("+", "-", "*", "/", "&", "|", "^")


class PythonPrinter:
    def __init__(self) -> None:
        self.engine = engine.Printer()
        self.lines: list[str] = []
        self.imports: set[str] = set()
        self.uses_erf = False

    def exprs(self, exprs: tuple[Expr, ...]) -> str:
        return ", ".join([self.engine.text(e) for e in exprs])

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return buffer.name if buffer.scalar else f"{buffer.name}[{self.exprs(indices) or '()'}]"

    def dtype(self, dtype: DType) -> str:
        if dtype is BOOL:
            self.imports.add("bool_")
            return "bool_"
        if dtype in NUMPY_NAMES:
            self.imports.add(f"{NUMPY_NAMES[dtype]} as {dtype.value}")
        return dtype.value

    def value(self, value: Value, precedence: int = 0) -> str:
        text, own = self._form(value)
        return text if own >= precedence else f"({text})"

    def _form(self, value: Value) -> tuple[str, int]:
        if isinstance(value, Load):
            return self.element(value.buffer, value.indices), PRIMARY
        if isinstance(value, Index):
            return self.engine.text(value.expr), self.engine.precedences[value.expr]
        if isinstance(value, Const):
            text = repr(value.value)
            if not math.isfinite(value.value):
                self.imports.add(text.lstrip("-"))
            return text, UNARY if text.startswith("-") else PRIMARY
        op, args = value.op, value.args
        if op == "checked":
            return self._form(args[0])
        if op in _INFIX:
            precedence = _INFIX[op]
            left = self.value(args[0], precedence + (op == "**" or op in COMPARISONS))
            return f"{left} {op} {self.value(args[1], precedence + 1)}", precedence
        if op in _PREFIX:
            sign, precedence = _PREFIX[op]
            return sign + self.value(args[0], precedence), precedence
        if op == "select":
            condition, a = (self.value(arg, DISJUNCTION) for arg in args[:2])
            return f"{a} if {condition} else {self.value(args[2])}", CONDITIONAL
        if op in NUMPY_FUNCTIONS:
            self.imports.add(op)
        self.uses_erf |= op == "erf"
        name = self.dtype(value.dtype) if op == "cast" else op
        return f"{name}({', '.join([self.value(arg) for arg in args])})", PRIMARY

    def block(self, block: Block, indent: str) -> None:
        before = len(self.lines)
        self._statements(block, indent)
        if len(self.lines) == before:
            self.lines.append(indent + "pass")

    def _statements(self, block: Block, indent: str) -> None:
        for statement in block:
            if isinstance(statement, Store):
                self.lines.append(indent + self._store(statement))
            elif isinstance(statement, Loop):
                self.lines.append(indent + self._header(statement))
                self.block(statement.body, indent + "    ")
            elif isinstance(statement, If):
                self._branch(statement, "if", indent)
            elif isinstance(statement, Let):
                value = self.value(cast(statement.value, INT))
                self.lines.append(f"{indent}{statement.var.name} = {value}")
                self._statements(statement.body, indent)
            elif isinstance(statement, Alloc) and not statement.buffer.scalar:
                buffer = statement.buffer
                shape = self.exprs(buffer.shape) + "," * (len(buffer.shape) == 1)
                self.imports.add("empty")
                self.lines.append(
                    f"{indent}{buffer.name} = empty(({shape}), {self.dtype(buffer.dtype)})"
                )

    def _store(self, store: Store) -> str:
        target, value = self.element(store.buffer, store.indices), store.value
        if isinstance(value, Apply) and value.op in _UPDATES and same_element(value.args[0], store):
            return f"{target} {value.op}= {self.value(value.args[1])}"
        return f"{target} = {self.value(value)}"

    def _header(self, loop: Loop) -> str:
        ends = self.exprs((loop.stop,) if loop.start is ZERO else (loop.start, loop.stop))
        marks = ", ".join(["parallel"] * loop.parallel + ["vector"] * loop.vector)
        return f"for {loop.var.name} in range({ends}):" + (marks and "  # " + marks)

    def _branch(self, branch: If, word: str, indent: str) -> None:
        self.lines.append(f"{indent}{word} {self.value(branch.condition)}:")
        self.block(branch.body, indent + "    ")
        if len(branch.orelse) == 1 and isinstance(branch.orelse[0], If):
            self._branch(branch.orelse[0], "elif", indent)
        elif branch.orelse:
            self.lines.append(indent + "else:")
            self.block(branch.orelse, indent + "    ")

    def parameter(self, param: Size | Buffer) -> str:
        if isinstance(param, Size):
            return f"{param.name}: {'int' if param.signed else 'size'}"
        text = f"{param.name}: {param.dtype.value}"
        if not param.scalar:
            text += f"[{self.exprs(param.shape) or '()'}]"
        return text if param.strides is None else f"{text}.strides({self.exprs(param.strides)})"

    def function(self, program: Program) -> str:
        params = ", ".join([self.parameter(param) for param in program.params])
        self.lines = [f"def {program.name}({params}):"]
        self.lines += [f"    assert {self.engine.text(fact)}" for fact in program.facts]
        self.block(program.body, "    ")
        return "\n".join(self.lines) + "\n"


def function_text(program: Program) -> str:
    return PythonPrinter().function(program)


def module_text(programs: list[Program]) -> str:
    """The functions, after the imports that they need."""
    printer = PythonPrinter()
    functions = [printer.function(program) for program in programs]
    imports = ["from math import erf\n"] * printer.uses_erf
    if printer.imports:
        imports.append(f"from numpy import {', '.join(sorted(printer.imports))}\n")
    return "\n\n".join(["\n".join(imports), *functions] if imports else functions)
