"""Evaluation from the facts alone, with no hints and no guards."""

from typing import Final

from dimwise.expr.logic import all_of, at_least, at_most
from dimwise.expr.node import BOOL, CONST, INT, Expr, boolean, constant
from dimwise.expr.symbols import OBLIVIOUS_MAX, OBLIVIOUS_MIN
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context

_MAX_FACTS: Final = 64


def evaluated(ctx: Context, e: Expr) -> Expr:
    """A constant if the facts leave `e` one value, and otherwise `e` simplified."""
    if e.sort == BOOL:
        answer = ctx.decide(e)
        if answer is not None:
            return boolean(answer)
    e = ctx.simplify(e)
    if e.sort == INT and e.op != CONST:
        low, high = ctx.bounds(e)
        if low is not None and low == high:
            return constant(low)
    return e


def related_symbols(ctx: Context, e: Expr) -> list[Expr]:
    """The symbols of `e`, then those of the nearest facts."""
    topics = [e] + ctx.prover.related_facts(e, _MAX_FACTS)
    return list(dict.fromkeys([symbol for topic in topics for symbol in symbols_of(topic)]))


def evaluated_obliviously(ctx: Context, e: Expr, size_like: set[Expr]) -> Expr:
    """As `evaluated`, with each size-like symbol in `[2, 2**48]` unless it then has no value."""
    with ctx.assuming():
        for symbol in related_symbols(ctx, e):
            if symbol in size_like:
                ends = [at_least(symbol, OBLIVIOUS_MIN), at_most(symbol, OBLIVIOUS_MAX)]
                ctx.prover.try_assume(all_of(ends), check=True)
        return evaluated(ctx, e)


def restricted(ctx: Context, e: Expr, kept: dict[Expr, int]) -> Context:
    """What `ctx` knows that bears on `e` and concerns only the `kept` symbols."""
    result = Context()
    for symbol in related_symbols(ctx, e):
        if symbol in kept:
            low, high = ctx.rough_bounds(symbol)
            result.declare(symbol, low, high)
    for fact in ctx.prover.related_facts(e, _MAX_FACTS):
        if all(symbol in kept for symbol in symbols_of(fact)):
            result.assume(fact, check=False)
    return result
