"""Parses the source line of a guard, to suggest a change that removes the guard."""

import ast
import linecache
import re

from dimwise.torch.diagnostics.source_lines import SourceLine

_FIX_BY_BUILTIN = {
    "range": (
        "A Python loop specializes its iteration count. "
        "Operate on the whole tensor, or use torch.while_loop."
    ),
    "int": "int() specializes the size. Remove the call, or use // or torch.sym_int().",
    "float": "float() specializes the size. Remove the call, or use torch.sym_float().",
    "len": "len() specializes the size. Use {}.shape[0] instead.",
}
_CONVERSION_FIX = (
    "It converts the size to a Python number. "
    "Pass sizes only to torch, and compute with operators, torch.sym_min and torch.sym_max."
)
_BRANCH_FIX = (
    "The model branches on it. dimwise.torch.export takes the same arguments as "
    "torch.export.export, and covers both sides."
)
_ASSERTION_FIX = "The model asserts it, so declare only sizes that satisfy it."
_CHECK_PATTERN = re.compile(r"torch\._(check|assert)")


def _find_ast_nodes(line: SourceLine) -> list[ast.AST]:
    """Returns the AST nodes that span `line`, outermost first; none if its file does not parse."""
    try:
        tree = ast.parse("".join(linecache.getlines(line.file)))
    except SyntaxError, ValueError:  # a notebook cell with magics, or a modified file
        return []
    return [node for node in ast.walk(tree) if _is_on_line(node, line)]


def _is_on_line(node: ast.AST, line: SourceLine) -> bool:
    """Returns whether the source range of `node` includes `line`."""
    return getattr(node, "lineno", 1) <= line.number <= (getattr(node, "end_lineno", 0) or 0)


def suggest_conversion_fix(line: SourceLine | None) -> str | None:
    """Returns a symbolic alternative if `line` converts a size to a Python number, else None."""
    if line is None or line.usage not in ("number", None):
        return None
    nodes = _find_ast_nodes(line)
    calls = {ast.unparse(n.func): n for n in nodes if isinstance(n, ast.Call) and n.args}
    if any(isinstance(node, ast.For) and _is_on_line(node.iter, line) for node in nodes):
        return _FIX_BY_BUILTIN["range"]
    for name, fix in _FIX_BY_BUILTIN.items():
        if name in calls:
            return fix.format(ast.unparse(calls[name].args[0]))
    return _CONVERSION_FIX if line.usage else None


def suggest_source_fix(line: SourceLine, *, is_specialization: bool) -> str | None:
    """Returns advice on the guard created at `line`, or None if an operator requires that guard.

    `is_specialization` is True if the guard equates a size with a constant.
    """
    if (is_specialization or line.usage) and (fix := suggest_conversion_fix(line)):
        return fix
    is_branch = line.usage == "bool"
    for node in _find_ast_nodes(line):
        is_check = isinstance(node, ast.Call) and _CHECK_PATTERN.search(ast.unparse(node.func))
        if is_check or isinstance(node, ast.Assert):
            return _ASSERTION_FIX
        if isinstance(node, (ast.If, ast.While, ast.IfExp)) and _is_on_line(node.test, line):
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
                return _ASSERTION_FIX
            is_branch |= line.usage is None
        is_branch |= line.usage is None and isinstance(node, ast.BoolOp)
    return _BRANCH_FIX if is_branch else None
