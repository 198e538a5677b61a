"""Visiting nodes without deep recursion, which would crash the compiled build."""

from collections.abc import Callable, Container
from typing import Final

from dimwise.expr.node import AND, CONST, DIV, MOD, OR, PARTIAL, SUM, SYMBOL, WHERE, Expr

SHALLOW: Final = 24
"""Plain recursion is safe up to this depth."""


def postorder(roots: list[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, after its operands. A node that `enter` refuses is left out, unopened."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = roots[::-1]
    opened = [False] * len(stack)
    while stack:
        node = stack.pop()
        if opened.pop():
            order.append(node)
        elif node not in seen:
            seen.add(node)
            if enter is None or enter(node):
                stack.append(node)
                opened.append(True)
                for arg in reversed(node.args):
                    stack.append(arg)
                    opened.append(False)
    return order


def deep_operands(e: Expr, done: Container[Expr]) -> list[Expr]:
    """The deep nodes below `e` that are not yet `done`, innermost first.

    A memoised recursive function that visits these first never recurses deeply.
    """
    for arg in e.args:
        if arg.depth > SHALLOW and arg not in done:
            return postorder(e.args, lambda node: node.depth > SHALLOW and node not in done)
    return []


def symbols_of(e: Expr) -> list[Expr]:
    """The symbols in `e`, in an order that depends only on `e`."""
    if e.op == SYMBOL:
        return [e]
    if e.depth == 2 and len(e.args) == 1:
        e = e.args[0]
    if e.depth == 1 and e.mask != 0 and (e.op == SUM or len(e.args) == 1):
        return e.args
    found = e.cached_symbols
    if found is None:
        found = []
        seen: set[Expr] = set()
        stack = e.args.copy()
        while stack:
            node = stack.pop()
            if node.mask != 0 and node not in seen:
                seen.add(node)
                if node.op == SYMBOL:
                    found.append(node)
                else:
                    stack.extend(node.args)
        e.cached_symbols = found
    return found


def divisors_of(e: Expr) -> list[Expr]:
    """The symbolic divisors that are always evaluated with `e`, so not 0 where it is defined."""
    found = e.cached_divisors
    if found is None:
        found = []
        stack, seen = [e], {e}
        while stack:
            node = stack.pop()
            if (node.op == DIV or node.op == MOD) and node.args[1].op != CONST:
                found.append(node.args[1])
            is_lazy = node.op == WHERE or node.op == AND or node.op == OR
            for arg in node.args[:1] if is_lazy else node.args:
                if arg.flags & PARTIAL and arg not in seen:
                    seen.add(arg)
                    stack.append(arg)
        e.cached_divisors = found
    return found


def mentions(e: Expr, symbol: Expr) -> bool:
    if e is symbol:
        return True
    if e.mask & symbol.mask != 0:
        for other in symbols_of(e):
            if other is symbol:
                return True
    return False
