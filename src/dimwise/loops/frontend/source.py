"""Finds the kernels in source text or behind a function, and what their global names mean."""

import ast
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

import numpy as np

from dimwise.errors import InputError, LimitError, ParseError
from dimwise.loops.frontend.statements import read_function
from dimwise.loops.ir.nodes import Program
from dimwise.loops.limits import MAX_SOURCE

_UNKNOWN = "?"
_OURS = "dimwise.loops"


@contextmanager
def _python_errors() -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        raise ParseError(f"line {error.lineno or 1}: {error.msg}") from None
    except RecursionError, MemoryError:
        raise LimitError("the source is nested too deeply") from None


def _parse(source: str) -> tuple[list[ast.stmt], list[str]]:
    if len(source) > MAX_SOURCE:
        raise LimitError(f"the source is longer than {MAX_SOURCE} characters")
    lines = re.split(r"\r\n?|\n", source.removeprefix("\ufeff"))
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    try:
        if not first[:1].isspace():
            return ast.parse("\n".join(lines)).body, lines
        # Indented text, as in a method or a triple-quoted string, is read as a block.
        wrapper = ast.parse("\n".join(["if 1:", *lines]))
    except SyntaxError as error:
        error.lineno = (error.lineno or 1) - first[:1].isspace()
        raise
    except ValueError as error:
        raise ParseError(f"the source is not Python: {error}") from None
    block = ast.increment_lineno(wrapper, -1).body
    assert isinstance(block[0], ast.If)
    return block[0].body + block[1:], lines


def _module_names(module: list[ast.stmt]) -> dict[str, str | float]:
    """Imports, and the constants that are assigned once. Other names mean nothing to a kernel."""
    meanings: dict[str, str | float] = {}
    bindings: Counter[str] = Counter()
    for node in module:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            bindings[node.name] += 1
            continue
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                bindings[inner.id] += 1
        if isinstance(node, ast.Import):
            for alias in node.names:
                meanings[alias.asname or alias.name] = alias.name.replace(_OURS, "numpy")
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if alias.name == "*" and node.module == "math":
                    meanings.update({name: f"math.{name}" for name in dir(math)})
                else:
                    dotted = f"{node.module}.{alias.name}".replace(_OURS, "numpy")
                    meanings[alias.asname or alias.name] = dotted
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            with suppress(ValueError, TypeError, OverflowError):
                if isinstance(number := ast.literal_eval(node.value), (int, float)):
                    meanings[node.targets[0].id] = number
    for name, count in bindings.items():
        if count > 1 or not isinstance(meanings.get(name), (int, float)):
            meanings[name] = _UNKNOWN
    return meanings


def read_source(source: str, name: str | None = None) -> list[Program]:
    """The function of that name, or else each one that has an annotated parameter."""
    if not isinstance(source, str):
        raise InputError(f"expected source text, not {type(source).__name__}")
    with _python_errors():
        module, lines = _parse(source)
        functions = {node.name: node for node in module if isinstance(node, ast.FunctionDef)}
        if name is not None and name not in functions:
            raise ParseError(
                f"no function is named {name!r}; found: {', '.join(functions) or 'none'}"
            )
        if not functions:
            raise ParseError("the source defines no function")
        annotated = [f for f in functions.values() if any(a.annotation for a in f.args.args)]
        chosen = [functions[name]] if name is not None else annotated or list(functions.values())
        outside = _module_names(module)
        return [read_function(function, lines, outside.get) for function in chosen]


def _meaning(value: object) -> str | float:
    if type(value) in (int, float, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, ModuleType):
        return value.__name__.replace(_OURS, "numpy")
    name = getattr(value, "__name__", "")
    for module in (math, np):
        if isinstance(name, str) and vars(module).get(name) is value:
            return f"{module.__name__}.{name}"
    return _UNKNOWN


def read_callable(function: Callable[..., object]) -> Program:
    try:
        text, first_line = inspect.getsourcelines(function)
    except OSError, TypeError:
        raise InputError("this function's source is not available: pass it to parse()") from None
    visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    with _python_errors():
        module, lines = _parse("\n" * (first_line - 1) + "".join(text))
        if not isinstance(module[0], ast.FunctionDef):
            raise ParseError("a kernel is defined with def")
        return read_function(
            module[0], lines, lambda name: _meaning(visible[name]) if name in visible else None
        )
