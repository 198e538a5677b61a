"""Which facts bear on an expression: those that a chain of shared symbols leads to."""

import sys
from typing import Final

from dimwise.expr.node import Expr
from dimwise.expr.traversal import symbols_of

ALL: Final = sys.maxsize >> 2


def connected(by_symbol: dict[Expr, list[Expr]], e: Expr, limit: int = ALL) -> list[Expr]:
    """The facts that reach `e`, nearest first. It stops once it has more than `limit`."""
    found: list[Expr] = []
    seen: set[Expr] = set()
    source, position = e, 0
    while by_symbol:
        for symbol in symbols_of(source):
            facts = None if symbol in seen else by_symbol.get(symbol)
            if facts is not None:
                seen.add(symbol)
                for fact in facts:
                    if fact not in seen:
                        seen.add(fact)
                        found.append(fact)
                        if len(found) > limit:
                            return found
        if position == len(found):
            break
        source, position = found[position], position + 1
    return found


def _by_symbol(facts: list[Expr]) -> dict[Expr, list[Expr]]:
    table: dict[Expr, list[Expr]] = {}
    for fact in facts:
        for symbol in symbols_of(fact):
            table.setdefault(symbol, []).append(fact)
    return table


def linked(facts: list[Expr], e: Expr) -> list[Expr]:
    """Those of the facts that reach `e`, in their order and without repeats."""
    reached = set(connected(_by_symbol(facts), e))
    return [fact for fact in dict.fromkeys(facts) if fact in reached]


def components(facts: list[Expr]) -> list[list[Expr]]:
    """Splits the facts, keeping their order, so that no two parts share a symbol."""
    table = _by_symbol(facts)
    parts: list[list[Expr]] = []
    part_of: dict[Expr, list[Expr]] = {}
    for fact in facts:
        if fact not in part_of:
            parts.append([])
            for member in [fact, *connected(table, fact)]:
                part_of[member] = parts[-1]
        part_of[fact].append(fact)
    return parts
