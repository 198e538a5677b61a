"""Implements `check=True`: evaluates each answer at sizes that can occur at run time.

The sample points come from the enforced facts, and never from the context that gave the answer. So
an answer that depends on an unenforced fact is detected like any other wrong answer.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dimwise import Range
from dimwise.errors import DimwiseError
from dimwise.expr.evaluate import Point
from dimwise.expr.logic import all_of, at_least, at_most
from dimwise.expr.node import INT, Expr
from dimwise.expr.printer import brief
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.statistics import CrossCheckError, statistics
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.facts import Bounds, Enforcement

_SAMPLE_COUNT = 24


def build_range_predicate(expression: Expr, values: Range) -> Expr:
    """Returns the predicate that `expression` lies in the range `values`."""
    lower = [] if values.lower is None else [at_least(expression, values.lower)]
    upper = [] if values.upper is None else [at_most(expression, values.upper)]
    return all_of(lower + upper)


def check_at_samples(
    adapter: ShapeEnvAdapter,
    predicate: Expr,
    purpose: QueryPurpose,
    *,
    loops: Mapping[Expr, Expr] | None = None,
    assumptions: Sequence[Expr] = (),
    get_bounds: Callable[[Expr], Bounds] | None = None,
) -> None:
    """Raises CrossCheckError if `predicate` is false at a point that is valid for `purpose`.

    `adapter` supplies the facts, and `loops` the extent of each loop variable. `assumptions` and
    `get_bounds` are the caller's own premises: predicates, and a function that returns the bounds
    of a symbol.
    """
    loops = loops or {}
    get_bounds = get_bounds or (
        adapter.get_enforced_bounds if purpose is QueryPurpose.CODE else adapter.get_traced_bounds
    )
    expressions = [predicate, *loops.values(), *assumptions]
    facts = _collect_enforced_facts(adapter, predicate, purpose)
    premises = [*assumptions, *_find_connected_facts(expressions, facts)]
    symbols = [s for s in _collect_symbols(expressions + premises) if s not in loops]
    for point in _generate_points(adapter, symbols, loops, get_bounds):
        try:
            if not all(point.truth(premise) for premise in premises):
                continue
            if point.truth(predicate):
                statistics.checked += 1
                continue
        except DimwiseError:  # undefined at this point
            continue
        values = {symbol.name: point.values[symbol] for symbol in symbols_of(predicate)}
        raise CrossCheckError(f"dimwise relied on {brief(predicate)}, which is false at {values}")


def _collect_enforced_facts(
    adapter: ShapeEnvAdapter, predicate: Expr, purpose: QueryPurpose
) -> list[Expr]:
    """Returns the facts of `adapter` that hold where `predicate` is used for `purpose`."""
    fact_store = adapter.fact_store
    # A branch that an unenforced guard decides has the same outcome as under torch's hint.
    premises = [
        fact.predicate
        for fact in fact_store.facts
        if fact.enforcement is Enforcement.ENTRY
        or (purpose is QueryPurpose.BRANCH and fact.enforcement is Enforcement.NONE)
    ]
    uses_asserts = purpose in (QueryPurpose.BRANCH, QueryPurpose.PROOF)
    if uses_asserts and not adapter.is_hinted(adapter.intern_node(predicate)):
        premises += [*fact_store.get_active_asserts(), *fact_store.find_subgraph_asserts(predicate)]
    return [adapter.apply_replacements(fact) for fact in premises]


def _collect_symbols(expressions: Sequence[Expr]) -> list[Expr]:
    """Returns the distinct symbols of `expressions`, in order of occurrence."""
    return list({symbol: None for expression in expressions for symbol in symbols_of(expression)})


def _find_connected_facts(expressions: list[Expr], facts: list[Expr]) -> list[Expr]:
    """Returns the `facts` that share a symbol with `expressions`, directly or transitively."""
    reached, connected = set(_collect_symbols(expressions)), []
    while adjacent := [fact for fact in facts if not reached.isdisjoint(symbols_of(fact))]:
        facts = [fact for fact in facts if reached.isdisjoint(symbols_of(fact))]
        reached.update(_collect_symbols(adjacent))
        connected += adjacent
    return connected


def _generate_points(
    adapter: ShapeEnvAdapter,
    symbols: list[Expr],
    loops: Mapping[Expr, Expr],
    get_bounds: Callable[[Expr], Bounds],
) -> Iterator[Point]:
    """Yields values for `symbols`, within `get_bounds`, and for the variables of `loops`.

    The first point has the hints of `adapter`. The others move some symbols to a bound, or by a
    small or large offset.
    """
    rng, ranges = random.Random(0), {s: get_bounds(s) for s in symbols if s.sort == INT}

    def sample_value(symbol: Expr) -> int:
        """Returns a random value within the bounds of `symbol`."""
        (lower, upper), hint = ranges[symbol], adapter.get_hint(symbol) or 0
        step = rng.randint(-3, 9) * rng.choice([1, 1, 2, 8, 56, 512])
        value = rng.choice([step, hint + step, hint + step, lower or 0, upper or step])
        value = value if lower is None else max(value, lower)
        return value if upper is None else min(value, upper)

    for sample_index in range(_SAMPLE_COUNT):
        values: dict[Expr, Any] = dict.fromkeys(symbols, 0.5)
        for symbol, (lower, upper) in ranges.items():
            hint = adapter.get_hint(symbol)
            keeps_hint = hint is not None and (sample_index == 0 or rng.random() < 0.4)
            is_in_range = (
                hint is not None and (lower or 0) <= hint and (upper is None or hint <= upper)
            )
            values[symbol] = hint if keeps_hint and is_in_range else sample_value(symbol)
        point = Point(values)
        try:
            for variable, extent in loops.items():
                last = point.integer(extent) - 1
                point.assign(variable, rng.choice([0, last, rng.randint(0, last)]))
        except DimwiseError, ValueError:  # the loop does not run
            continue
        yield point
