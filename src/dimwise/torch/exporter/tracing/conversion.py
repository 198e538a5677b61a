"""Replaces the code of the model's functions that branch, for the duration of an export."""

import ast
import copy
import gc
import inspect
import warnings
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any

from dimwise.torch.exporter.tracing.call_sites import parse_file
from dimwise.torch.exporter.tracing.rewriting import FunctionRewriter, can_rewrite
from dimwise.torch.install.code_objects import walk_code

_ROOT_FUNCTION = "_search_model"
"""The tracer's function that calls the model."""
type Function = ast.FunctionDef | ast.Lambda


def _list_definitions(tree: ast.AST, code: CodeType) -> list[Function]:
    """Returns the functions in `tree` that may be the source of `code`, the smallest first."""
    positions = [p for p in code.co_positions() if None not in p and (p[0], p[2]) != (p[1], p[3])]
    found: list[Function] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            found += [node] * (
                min([node.lineno, *(n.lineno for n in node.decorator_list)]) == code.co_firstlineno
            )
        elif (
            isinstance(node, ast.Lambda)
            and code.co_name == "<lambda>"
            and node.lineno == code.co_firstlineno
        ):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            found += [node] * all(start <= (p[0], p[2]) and (p[1], p[3]) <= end for p in positions)
    return found[::-1]


def _compile_statement(module: ast.Module, line: int, file: str) -> list[CodeType]:
    """Returns the code objects of the top-level statement of `module` at `line` of `file`.

    The imports stay, as the compiler treats imported names in its own way.
    """
    body = [
        node
        for node in module.body
        if not isinstance(node, (ast.FunctionDef, ast.ClassDef))
        or node.lineno <= line <= (node.end_lineno or 0)
    ]
    with warnings.catch_warnings(action="ignore"):
        return list(walk_code(compile(ast.Module(body, []), file, "exec", dont_inherit=True)))


def _summarize_code(code: CodeType) -> object:
    """Returns the parts of `code` that its source determines."""
    constants = [_summarize_code(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return (
        code.co_firstlineno,
        code.co_code,
        code.co_names,
        code.co_varnames,
        code.co_freevars,
        constants,
    )


def _replace_constants(code: CodeType, replace: Any) -> CodeType:
    """Returns `code` with `replace(constant)` for each of its constants."""
    constants = tuple(map(replace, code.co_consts))
    is_same = all(new is old for new, old in zip(constants, code.co_consts))
    return code if is_same else code.replace(co_consts=constants)


def convert_code(code: CodeType) -> CodeType | None:
    """Returns the rewritten `code`; None if its source is missing, edited or unsupported."""
    module = parse_file(code.co_filename)
    if (function := next(iter(_list_definitions(module, code)), None)) is None or not can_rewrite(
        function
    ):
        return None
    compiled = _compile_statement(module, function.lineno, code.co_filename)
    if _summarize_code(code) not in (
        _summarize_code(c) for c in compiled if c.co_name == code.co_name
    ):
        return None
    rewriter, body = FunctionRewriter(), function.body
    function.body = copy.deepcopy(body)
    try:
        local_names = frozenset(code.co_varnames + code.co_cellvars)
        rewriter.rewrite_function(function, local_names, frozenset(code.co_freevars))
        compiled = _compile_statement(module, function.lineno, code.co_filename)
    except SyntaxError:  # too many nested blocks
        return None
    finally:
        function.body = body

    def embed_objects(constant: Any) -> Any:
        """Returns the object for the placeholder `constant`, also within nested code."""
        if isinstance(constant, CodeType):
            return _replace_constants(constant, embed_objects)
        return rewriter.constants.get(constant, constant) if type(constant) is str else constant

    marked = (
        c for c in compiled if any(type(k) is str and k in rewriter.constants for k in c.co_consts)
    )
    converted = next(marked, None)
    is_valid = converted is not None and (converted.co_name, converted.co_freevars) == (
        code.co_name,
        code.co_freevars,
    )
    return embed_objects(converted) if is_valid else None


def _find_functions(frame: FrameType) -> list[FunctionType]:
    """Returns the functions whose code `frame` runs."""
    code, owner = frame.f_code, None
    for name in code.co_qualname.split("."):
        owner = (
            frame.f_globals.get(name)
            if owner is None
            else inspect.getattr_static(owner, name, False)
        )
    for _ in range(8):  # through decorators
        if type(owner) is FunctionType and owner.__code__ is code:
            return [owner]
        owner = inspect.getattr_static(owner, "__wrapped__", None)
    return [
        item
        for item in gc.get_referrers(code)
        if type(item) is FunctionType and item.__code__ is code
    ]


class Converter:
    """The converted functions of one export. Outside a trace they behave as the originals."""

    def __init__(self) -> None:
        """Starts with none."""
        self._conversions: dict[tuple[str, CodeType], CodeType | None] = {}
        self._originals: dict[FunctionType, CodeType] = {}
        self._sources: dict[int, tuple[CodeType, CodeType]] = {}
        """By id, each installed code object and the original one."""
        self._visited: dict[int, CodeType] = {}

    def _build_code(self, original: CodeType) -> CodeType:
        """Returns `original` with the conversions of itself and of its nested functions."""
        code = self._conversions.get((original.co_filename, original)) or original
        code = _replace_constants(
            code, lambda c: self._build_code(c) if isinstance(c, CodeType) else c
        )
        self._sources[id(code)] = code, original
        return code

    def convert_frame(self, frame: FrameType) -> bool:
        """Converts the function of `frame` for its later calls. Returns whether it did."""
        code = frame.f_code
        if id(code) in self._visited:
            return False
        self._visited[id(code)] = code
        original = self._sources.get(id(code), (code, code))[1]
        key = code.co_filename, original
        if any(type(constant) is type(ast) for constant in code.co_consts):  # it calls the runtime
            return False
        if key not in self._conversions:
            self._conversions[key] = convert_code(original)
        if self._conversions[key] is None:
            return False
        # A caller that defines the function creates it anew on each call.
        callers = takewhile(
            lambda f: f.f_code.co_name != _ROOT_FUNCTION, (f for f, _ in walk_stack(frame))
        )
        for other in {id(f.f_code): f for f in (*callers, frame)}.values():
            if other.f_code.co_filename == code.co_filename and any(
                nested is code for nested in walk_code(other.f_code)
            ):
                for function in _find_functions(other):
                    source = self._sources.get(id(other.f_code), (None, other.f_code))[1]
                    function.__code__ = self._build_code(
                        self._originals.setdefault(function, source)
                    )
        return True

    @property
    def has_conversions(self) -> bool:
        """Whether a function has been converted."""
        return any(self._conversions.values())

    def restore_functions(self) -> None:
        """Gives each converted function its original code back."""
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code
        self._visited.clear()
