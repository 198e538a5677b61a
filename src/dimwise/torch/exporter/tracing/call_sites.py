"""Classifies the expression that a frame of the model is evaluating, from its source."""

import ast
import builtins
import inspect
import linecache
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

type Span = tuple[tuple[int, int], tuple[int, int]]
"""The (line, column) of the start and of the end of an expression."""
type Location = tuple[str, Span]
"""A file, and an expression in it."""

_REPORTERS = re.compile(r"p?print|debug|info|warn|warning|error|critical|exception|log|\w+_once")
_CHECKS = re.compile(r"(\w*_)?(check|assert)(_\w+)?")
_PROFILER_LABELS = ("record_function", "range_push")


@lru_cache(maxsize=16)
def _parse_source(source: str) -> ast.Module:
    """Returns the syntax tree of `source`; an empty one if it is not Python."""
    try:
        return ast.parse(source)
    except SyntaxError, ValueError:
        return ast.Module([], [])


def parse_file(file: str) -> ast.Module:
    """Returns the syntax tree of `file`; an empty one if its source is not available."""
    return _parse_source("".join(linecache.getlines(file)))


def _get_span(node: ast.expr | ast.stmt) -> Span:
    """Returns the span of `node`."""
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def get_current_span(frame: FrameType) -> Span:
    """Returns the span of the instruction that `frame` is executing."""
    return get_instruction_span(frame.f_code, frame.f_lasti)


def get_instruction_span(code: CodeType, offset: int) -> Span:
    """Returns the span of the instruction at `offset` of `code`."""
    position = next(islice(code.co_positions(), offset // 2, None))
    line, end_line, column, end_column = (number or 0 for number in position)
    return (line, column), (end_line, end_column)


def _is_within(inner: Span, spans: list[Span]) -> bool:
    """Returns whether one of `spans` contains `inner`."""
    return any(start <= inner[0] and inner[1] <= end for start, end in spans)


def _get_callee_name(call: ast.Call) -> str:
    """Returns the name of the function or method that `call` calls; empty if it has none."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _iterate_messages(tree: ast.AST) -> Iterator[ast.expr]:
    """Yields the expressions of `tree` that are raised, printed or logged."""
    for node in ast.walk(tree):
        match node:
            case ast.Raise(exc=ast.expr() as message) | ast.Assert(msg=ast.expr() as message):
                yield message
            case ast.Expr(ast.Call() as call) if _REPORTERS.fullmatch(_get_callee_name(call)):
                yield call
            case ast.Expr(ast.Call() as call) if _CHECKS.fullmatch(_get_callee_name(call)):
                yield from call.args[1:] + [keyword.value for keyword in call.keywords]
            case ast.Call() if _get_callee_name(node) in _PROFILER_LABELS:
                yield node


@lru_cache(maxsize=16)
def _find_message_spans(tree: ast.Module) -> list[Span]:
    """Returns the spans of the messages in `tree`, and of locals that only messages read."""
    spans = list(map(_get_span, _iterate_messages(tree)))
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        used_names = {
            node.id
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            if not _is_within(_get_span(node), spans)
        }
        used_names.update(*(n.names for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal))))
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                    if name not in used_names and _is_text(node.value):
                        spans.append(_get_span(node.value))
    return spans


def _is_text(expression: ast.expr) -> bool:
    """Returns whether `expression` is an f-string, or is built from a string literal."""
    match expression:
        case ast.JoinedStr() | ast.Constant(str()):
            return True
        case ast.BinOp(left=operand) | ast.Call(ast.Attribute(operand)):
            return _is_text(operand)
    return False


def is_building_message(frame: FrameType) -> bool:
    """Returns whether `frame` is evaluating text that is only raised, printed or logged."""
    spans = _find_message_spans(parse_file(frame.f_code.co_filename))
    return _is_within(get_current_span(frame), spans)


def is_calling_memoized_function(frame: FrameType) -> bool:
    """Returns whether `frame` is calling a function that `functools.lru_cache` wraps."""
    span, variables = get_current_span(frame), {**frame.f_globals, **frame.f_locals}

    def resolve_name(node: ast.expr) -> object:
        """Returns the value of the dotted name `node`; None for any other expression."""
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(resolve_name(node.value), node.attr, None)
        return variables.get(node.id) if isinstance(node, ast.Name) else None

    return any(
        hasattr(resolve_name(node.func), "cache_info")
        for node in ast.walk(parse_file(frame.f_code.co_filename))
        if isinstance(node, ast.Call) and _get_span(node)[1] == span[1]
    )


def _iterate_enclosing_handlers(frame: FrameType) -> Iterator[ast.ExceptHandler | ast.withitem]:
    """Yields the `except` clauses and context managers around the current line of `frame`."""
    start = get_current_span(frame)[0]
    for node in _list_handlers(parse_file(frame.f_code.co_filename)):
        if _get_span(node.body[0])[0] <= start <= _get_span(node.body[-1])[1]:
            yield from node.handlers if isinstance(node, ast.Try) else node.items


def _may_match(clause: ast.expr | None, kind: type) -> bool:
    """Returns whether the classes in `clause` may include `kind`: all but other built-in ones."""
    names = re.findall(r"\w+", ast.unparse(clause)) if clause else ["BaseException"]
    classes = [getattr(builtins, name, None) for name in names]
    return any(not isinstance(other, type) or issubclass(kind, other) for other in classes)


def can_catch_error(frame: FrameType, error: BaseException) -> bool:
    """Returns whether `frame` is within a `try` or a `with` that may stop `error`.

    Of the context managers, only torch's are known to let each error pass.
    """
    return any(
        _may_match(handler.type, type(error))
        if isinstance(handler, ast.ExceptHandler)
        else not ast.unparse(handler).startswith("torch.")
        for handler in _iterate_enclosing_handlers(frame)
    )


def is_recovering_from(frame: FrameType, kind: type) -> bool:
    """Returns whether `frame` is within a `try` or `suppress` that goes on after a `kind`."""
    for handler in _iterate_enclosing_handlers(frame):
        match handler:
            case ast.ExceptHandler(clause, body=body) if not isinstance(body[-1], ast.Raise):
                if _may_match(clause, kind):
                    return True
            case ast.withitem(ast.Call(args=args) as call) if _get_callee_name(call) == "suppress":
                if any(_may_match(argument, kind) for argument in args):
                    return True
    return False


@lru_cache(maxsize=16)
def _list_handlers(tree: ast.Module) -> list[ast.Try | ast.With]:
    """Returns the statements in `tree` that can catch an error."""
    return [node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With))]
