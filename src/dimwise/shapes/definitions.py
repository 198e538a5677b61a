"""Symbols that stand for expressions: precomputed sizes, and unbacked ones that a check fixes."""

from typing import Final

from dimwise.expr.division import floordiv
from dimwise.expr.node import AND, EQ, SYMBOL, Expr, constant
from dimwise.expr.polynomial import combination
from dimwise.expr.substitution import substitute_repeatedly
from dimwise.expr.traversal import mentions
from dimwise.shapes.guard_store import GuardStore

_MAX_UNBACKED: Final = 16


def expanded(e: Expr, definitions: dict[Expr, Expr]) -> Expr:
    """`e` with defined symbols written out."""
    return substitute_repeatedly(e, definitions.get) if definitions else e


def expanded_where_backed(e: Expr, definitions: dict[Expr, Expr], ledger: GuardStore) -> Expr:
    """The same, by only those definitions that have a hint."""

    def meaning_of(symbol: Expr) -> Expr | None:
        meaning = definitions.get(symbol)
        return meaning if meaning is not None and ledger.is_backed(meaning) else None

    return substitute_repeatedly(e, meaning_of)


def solve_unbacked(fact: Expr, ledger: GuardStore, definitions: dict[Expr, Expr]) -> None:
    """Defines an unbacked symbol by each equality in a fact, so that it may come to have a hint.

    The prover solves equalities too, but for whichever symbol suits it.
    """
    for part in fact.args if fact.op == AND else [fact]:
        if part.op == EQ:
            _solve(expanded(part, definitions), ledger, definitions)


def _solve(equality: Expr, ledger: GuardStore, definitions: dict[Expr, Expr]) -> None:
    if equality.op != EQ:
        return
    key = equality.args[0]
    terms = [key.term(index) for index in range(len(key.coefs))]
    unbacked = [term for term in terms if term.op == SYMBOL and term in ledger.unbacked]
    if len(unbacked) > _MAX_UNBACKED:
        return
    symbol = ledger.newest_unbacked(
        [u for u in unbacked if not any(term is not u and mentions(term, u) for term in terms)]
    )
    for index, term in enumerate(terms):
        if term is symbol:
            coef = key.coefs[index]
            # The equality makes the division exact.
            rest = combination(term, coef, key, -1, equality.const)
            definitions[term] = floordiv(rest, constant(coef))
