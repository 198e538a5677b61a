"""Rebuilding expressions from new operands, and substitution."""

from collections.abc import Callable
from typing import Any

from mypy_extensions import i64

from dimwise.errors import DivisionByZeroError, UndefinedError
from dimwise.expr.division import floordiv, mod
from dimwise.expr.extrema import extremum
from dimwise.expr.functions import FUNCTIONS, call
from dimwise.expr.infix import (
    POWER,
)
from dimwise.expr.logic import compare, connective, negation, select
from dimwise.expr.node import (
    AND,
    CALL,
    DIV,
    FLOAT,
    GROUP,
    INT,
    MAX,
    MIN,
    MOD,
    NOT,
    OR,
    PRODUCT,
    SUM,
    WHERE,
    Expr,
    boolean,
)
from dimwise.expr.operators import as_expr, binary, integer, negative, power, to_float, truth
from dimwise.expr.polynomial import Terms, product
from dimwise.expr.traversal import postorder, symbols_of


def construct(op: int, args: list[Expr], coefs: list[int], const: int, name: str) -> Expr:
    """The normal form of a node with operands, given by its fields."""
    if op == SUM:
        terms = Terms(const)
        for index in range(len(args)):
            terms.add(args[index], coefs[index])
        return terms.build()
    if op == PRODUCT:
        return product([arg.args[0] if arg.op == GROUP else arg for arg in args])
    if op == GROUP:  # the product around it decides afresh whether to multiply out
        return args[0]
    if op == DIV:
        return floordiv(args[0], args[1])
    if op == MOD:
        return mod(args[0], args[1])
    if op == MIN or op == MAX:
        return extremum(op, args)
    if op == WHERE:
        return select(args[0], args[1], args[2])
    if op == AND or op == OR:
        return connective(op, args)
    if op == NOT:
        return negation(args[0])
    if op != CALL:
        return compare(op, args[0], const)
    if name == "pow":
        return power(args[0], args[1])
    operator = FUNCTIONS[name].operator
    if operator is not None and operator != POWER:  # `**` refuses a base of either sort
        return binary(operator, args[0], args[1])
    return negative(args[0]) if name == "fneg" else call(name, args)


def rebuild(e: Expr, args: list[Expr]) -> Expr:
    """`e` with other operands of the same sorts."""
    for index in range(len(args)):
        if args[index] is not e.args[index]:
            return construct(e.op, args, e.coefs, e.const, e.name)
    return e


def substitute(e: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """`e` with symbols, or other atoms, replaced all at once by expressions of their sorts."""
    mask: i64 = 0
    for old in replacements:
        mask |= old.mask
    done: dict[Expr, Expr] = {}
    undefined: dict[Expr, ArithmeticError] = {}
    for node in postorder([e], lambda node: node.mask & mask != 0):
        new = replacements.get(node)
        if new is None:
            try:
                args = [done.get(arg, arg) for arg in node.args]
                if undefined:
                    _avoid_undefined(node, args, undefined)
                new = rebuild(node, args)
            except (DivisionByZeroError, UndefinedError) as error:
                undefined[node] = error
                continue
        done[node] = new
    if e in undefined:
        raise undefined[e]
    return done.get(e, e)


def substitute_repeatedly(e: Expr, meaning_of: Callable[[Expr], Expr | None]) -> Expr:
    """Replaces symbols until none has a meaning. No meaning may lead back to its own symbol."""
    while True:
        chosen: dict[Expr, Expr] = {}
        for symbol in symbols_of(e):
            meaning = meaning_of(symbol)
            if meaning is not None:
                chosen[symbol] = meaning
        if not chosen:
            return e
        e = substitute(e, chosen)


def _avoid_undefined(node: Expr, args: list[Expr], undefined: dict[Expr, ArithmeticError]) -> None:
    """Replaces operands that have no value but may never be reached, and raises for the others."""
    for index, arg in enumerate(node.args):
        if arg not in undefined:
            continue
        if node.op == WHERE and index > 0 and args[0] is not boolean(index == 1):
            if node.args[3 - index] not in undefined:
                args[index] = args[3 - index]
                continue
        elif node.op == AND or node.op == OR:
            if any(earlier is not boolean(node.op == AND) for earlier in args[:index]):
                args[index] = boolean(node.op == OR)
                continue
        raise undefined[arg]


def replacements_from(e: Expr, values: Any, named: dict[str, object]) -> dict[Expr, Expr]:
    """Replacements for `e` from what a user gives: keys may be names and values plain numbers."""
    by_name = {symbol.name: symbol for symbol in symbols_of(e)}
    result: dict[Expr, Expr] = {}
    for key, value in [*(values.items() if values else ()), *named.items()]:
        old = by_name.get(key) if isinstance(key, str) else as_expr(key)
        if old is not None:
            new = as_expr(value)
            if old.sort == INT:
                result[old] = integer(new)
            else:
                result[old] = to_float(new) if old.sort == FLOAT else truth(new)
    return result
