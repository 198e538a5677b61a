"""Temporary variables, for questions about all positions in a range."""

from dimwise.expr.node import Expr
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context


def fresh_symbols(ctx: Context, count: int, beside: list[Expr]) -> list[Expr]:
    """Symbols that neither the context nor the expressions use."""
    taken = {own.name for e in beside for own in symbols_of(e)}
    found: list[Expr] = []
    number = 0
    while len(found) < count:
        candidate = symbol(f"_t{number}")
        number += 1
        if candidate.name not in taken and not ctx.prover.is_in_use(candidate):
            found.append(candidate)
    return found
