"""Decides the predicates of a ShapeEnv, each from the facts that its `QueryPurpose` permits."""

from collections.abc import Sequence
from typing import Any

from dimwise import Range
from dimwise.expr.logic import at_least, at_most, connective, negation
from dimwise.expr.node import (
    AND,
    CALL,
    CONST,
    DIV,
    EQ,
    INT,
    MAX,
    MIN,
    MOD,
    OR,
    PARTIAL,
    SYMBOL,
    TRUE,
    WHERE,
    Expr,
    boolean,
)
from dimwise.expr.polynomial import factors_of, terms_of
from dimwise.expr.traversal import postorder, symbols_of
from dimwise.program.limits import MAX_SIZE
from dimwise.torch.install.statistics import statistics
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.caches import Cache, CacheLifetime
from dimwise.torch.shape_env.cross_check import build_range_predicate, check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.lazy_context import LazyContext

_ANSWERS: Cache[tuple[CachedExpr, QueryPurpose], bool | None] = Cache(
    "answers by purpose", CacheLifetime.NEW_FACT
)
_REQUIRES_MIN_SIZE_TWO: Cache[CachedExpr, bool] = Cache(
    "checks that require size >= 2", CacheLifetime.REPLACEMENT
)


def decide_predicate(cached: CachedExpr, purpose: QueryPurpose) -> bool | None:
    """Returns the truth value of `cached` from the facts for `purpose`, or None if unknown.

    Only a proved value is stored in `cached.answer`, which the fast paths read.
    """
    current, adapter = cached.current, cached.adapter
    if purpose is QueryPurpose.PROOF or purpose is QueryPurpose.BRANCH:
        if current.answer is None and current.decided_epoch != adapter.epoch:
            current.answer = _prove_predicate(adapter, current)
            current.decided_epoch = adapter.epoch
        if current.answer is not None or purpose is QueryPurpose.PROOF:
            if adapter.is_hinted(current):  # the proof of any other may be retracted
                cached.answer = current.answer
            return current.answer
        if current.choice is not None:
            return current.choice
    answers: dict[tuple[CachedExpr, QueryPurpose], bool | None] = adapter.caches.get_table(_ANSWERS)
    if (current, purpose) not in answers:
        if purpose is QueryPurpose.BRANCH:
            answer = _choose_branch(adapter, current)
        else:
            answer = _decide_at_entry(adapter, current, purpose)
        answers[current, purpose] = answer
    return answers[current, purpose]


def requires_min_size_two(cached: CachedExpr) -> bool:
    """Returns whether `cached`, a true predicate of input sizes, may fail at a size of 0 or 1."""
    cache: dict[CachedExpr, bool] = cached.adapter.caches.get_table(_REQUIRES_MIN_SIZE_TWO)
    if cached not in cache:
        is_hinted = cached.adapter.is_hinted(cached)
        cache[cached] = is_hinted and not decide_predicate(cached, QueryPurpose.CODE)
    return cache[cached]


def find_size_one_guards(cached: CachedExpr, *, answer: bool) -> list[Expr]:
    """Returns the guards that `answer` for `cached` needs if it may be wrong at a size of 1.

    Export assumes `size >= 2` and enforces no such minimum. A predicate on data cannot be a guard,
    so its guards are those minimums.
    """
    adapter = cached.adapter
    query = adapter.fact_store.substitute_facts(cached.node if answer else negation(cached.node))
    sizes = [
        symbol
        for symbol in symbols_of(query)
        if adapter.get_traced_bounds(symbol)[0] == 2 and adapter.get_enforced_bounds(symbol)[0] != 2
    ]
    context = select_context(cached, QueryPurpose.PROOF)
    if not sizes or _decide_under_assumptions(
        context, query, [at_least(size, 1) for size in sizes]
    ):
        return []
    if adapter.is_hinted(cached):
        return [query]
    minimums = [at_least(size, 2) for size in sizes]
    return minimums if _decide_under_assumptions(context, query, minimums) else []


def is_decided_by_ranges(cached: CachedExpr) -> bool:
    """Returns whether interval arithmetic on torch's ranges decides `cached`, as torch would."""
    context = cached.adapter.torch_ranges.get_context(cached.node)
    return context.prover.decide_by_ranges(cached.node) is not None


def select_context(cached: CachedExpr, purpose: QueryPurpose) -> LazyContext:
    """Returns the context for querying `cached` for `purpose`.

    A query about input sizes alone never uses an assert.
    """
    adapter: ShapeEnvAdapter = cached.adapter
    if purpose is QueryPurpose.CODE or purpose is QueryPurpose.CHECK or adapter.is_hinted(cached):
        return adapter.fact_store.guarded
    for symbol in symbols_of(cached.node):
        if adapter.get_hint(symbol) is None:
            adapter.reach_symbol(symbol)
    return adapter.fact_store.asserted


def _prove_predicate(adapter: ShapeEnvAdapter, cached: CachedExpr) -> bool | None:
    """Returns the truth value of `cached` from the `PROOF` facts of `adapter`, or None."""
    answer = _decide_by_torch_ranges(adapter, cached.node)
    if answer is not None:
        return answer
    lazy_context = select_context(cached, QueryPurpose.PROOF)
    premises = adapter.fact_store.find_subgraph_asserts(cached.node)
    query = adapter.fact_store.substitute_facts(cached.node)
    answer = decide_in_context(adapter, lazy_context, query, premises)
    if answer is None and (minimums := _list_assumed_minimums(adapter, query, inside_atoms=False)):
        answer = _decide_under_assumptions(lazy_context, query, premises + minimums)
    if answer is not None:
        _check_answer(adapter, query, QueryPurpose.PROOF, answer=answer)
        if adapter.is_hinted(cached):
            if _is_size_equation(query if answer else negation(query)):
                return None  # torch's guard replaces a symbol, which other code in torch expects
            statistics.guards_avoided += 1
        else:
            adapter.proved_from_asserts.append(cached)
    return answer


def _is_size_equation(predicate: Expr) -> bool:
    """Returns whether `predicate` is a linear equation between symbols."""
    return predicate.op == EQ and all(term.op == SYMBOL for term in terms_of(predicate.args[0]))


def _choose_branch(adapter: ShapeEnvAdapter, cached: CachedExpr) -> bool | None:
    """Returns the outcome of a branch on the unproved `cached`, if a guard would be redundant.

    It uses the unenforced guards of `adapter`, and then `size >= 2`, which may add a deferred
    guard. The result is None if neither decides the branch.
    """
    fact_store, answer = adapter.fact_store, None
    query = fact_store.substitute_facts(cached.node)
    if fact_store.has_post_export_guards and adapter.is_hinted(cached):
        answer = decide_in_context(adapter, fact_store.all_guards, query)
    if answer is None and (minimums := _list_assumed_minimums(adapter, query, inside_atoms=True)):
        answer = _decide_under_assumptions(
            select_context(cached, QueryPurpose.BRANCH), query, minimums
        )
        if answer is not None and not _is_decided_upstream(adapter, cached, minimums):
            # torch rejects a guard on a named Dim, so it is added to the program after tracing.
            predicate = query if answer else negation(query)
            for guard in [predicate] if adapter.is_hinted(cached) else minimums:
                adapter.defer_guard(guard)
    if answer is not None:
        _check_answer(adapter, query, QueryPurpose.BRANCH, answer=answer)
        if adapter.is_hinted(cached):
            cached.choice = answer
    return answer


def _is_decided_upstream(
    adapter: ShapeEnvAdapter, cached: CachedExpr, minimums: list[Expr]
) -> bool:
    """Returns whether `minimums` resolve each `min` and `max` in `cached`, as in `x[-2:]`.

    Upstream torch would have resolved those first, and then answered without a guard. `adapter`
    belongs to the ShapeEnv of `cached`.
    """
    if not adapter.is_hinted(cached):
        return False
    lazy_context = adapter.fact_store.guarded
    for atom in postorder([cached.node]):
        if atom.op in (DIV, MOD, WHERE, CALL):
            return False
        if atom.op in (MIN, MAX):
            if not any(
                _decide_under_assumptions(lazy_context, atom == arg, minimums) for arg in atom.args
            ):
                return False
    return True


def _decide_at_entry(
    adapter: ShapeEnvAdapter, cached: CachedExpr, purpose: QueryPurpose
) -> bool | None:
    """Returns the value of `cached` for `purpose` before any assert of `adapter`, or None."""
    # An assert on data is never dropped for `size >= 2`: no guard could replace it.
    uses_torch_ranges = purpose is QueryPurpose.CHECK and adapter.is_hinted(cached)
    answer = _decide_by_torch_ranges(adapter, cached.node) if uses_torch_ranges else None
    if answer is None:
        query = adapter.fact_store.substitute_facts(cached.node)
        answer = decide_in_context(adapter, adapter.fact_store.guarded, query)
        if purpose is QueryPurpose.CHECK and not answer:
            if _decide_by_torch_ranges(adapter, cached.node) is False:
                return False
            return None  # an assert that must fail may be in a branch that does not run
        if answer is not None:
            _check_answer(adapter, query, purpose, answer=answer)
    return answer


def _decide_by_torch_ranges(adapter: ShapeEnvAdapter, predicate: Expr) -> bool | None:
    """Returns the value of `predicate` by the ranges of `adapter` or an equal fact, or None."""
    query = adapter.fact_store.substitute_facts(predicate)
    if query.op == CONST:
        return query is TRUE
    context = adapter.torch_ranges.get_context(query)
    answer = context.prover.decide_by_ranges(query)
    if answer is not None:
        statistics.record_query(context, "decide", query, decided=True)
        _check_answer(adapter, query, QueryPurpose.PROOF, answer=answer)
    return answer


def _list_assumed_minimums(
    adapter: ShapeEnvAdapter, query: Expr, *, inside_atoms: bool
) -> list[Expr]:
    """Returns the unenforced minimums that torch assumes in export for the sizes in `query`.

    Upstream torch applies them to polynomials, but not inside an atom such as a division. Without
    `inside_atoms`, the result omits the sizes in atoms. With it, the result has all the minimums if
    one of their sizes is in an atom, and is empty otherwise. `adapter` supplies the ranges.
    """
    if not adapter.exported:
        return []
    symbols = [symbol for symbol in symbols_of(query) if adapter.get_hint(symbol) is not None]
    unenforced = {
        s: lower
        for s in symbols
        if (lower := adapter.get_traced_bounds(s)[0]) != adapter.get_enforced_bounds(s)[0]
    }
    atom_symbols: set[Expr] = set()
    for atom in postorder([query]) if unenforced else ():
        if atom.op in (DIV, MOD, MIN, MAX, WHERE, CALL):
            atom_symbols.update(symbols_of(atom))
    if inside_atoms and atom_symbols.isdisjoint(unenforced):
        return []
    kept = [symbol for symbol in unenforced if inside_atoms or symbol not in atom_symbols]
    return [at_least(symbol, unenforced[symbol] or 0) for symbol in kept]


def _check_answer(
    adapter: ShapeEnvAdapter, query: Expr, purpose: QueryPurpose, *, answer: bool
) -> None:
    """Cross-checks, if enabled, that `query` of `adapter` has the value `answer` for `purpose`."""
    if statistics.is_checking:
        check_at_samples(adapter, query if answer else negation(query), purpose)


def decide_in_context(
    adapter: ShapeEnvAdapter, lazy_context: LazyContext, query: Expr, premises: Sequence[Expr] = ()
) -> bool | None:
    """Returns the value of `query` in `lazy_context` under `premises`, or None if unknown.

    `query` must have the replacements of `adapter` applied.
    """
    if query.op == CONST:
        return query is TRUE
    context = lazy_context.get_context(query)
    answer = context.decide(query)
    if answer is None:
        # int(a / b) is a // b only below 2**53, which a dimension of a tensor never reaches.
        symbols = symbols_of(query) if query.flags & PARTIAL and _has_calls(query) else []
        limits = [at_most(s, MAX_SIZE) for s in symbols if adapter.get_sympy_minimum(s) is not None]
        answer = _decide_under_assumptions(lazy_context, query, [*premises, *limits])
    statistics.record_query(context, "decide", query, decided=answer is not None)
    return answer


def compute_bounds(
    adapter: ShapeEnvAdapter, lazy_context: LazyContext, expression: Expr, purpose: QueryPurpose
) -> Range:
    """Returns the bounds of `expression` in `lazy_context`, cross-checked for `purpose`.

    `adapter` supplies the facts for the cross-check.
    """
    context = lazy_context.get_context(expression)
    answer = context.bounds(expression)
    statistics.record_query(context, "bounds", expression, decided=True)
    if statistics.is_checking:
        predicate = build_range_predicate(expression, answer)
        check_at_samples(adapter, predicate, purpose, get_bounds=lazy_context.get_bounds)
    return answer


def has_single_value(
    adapter: ShapeEnvAdapter, expr: Any, lower: int | None = None, upper: int | None = None
) -> bool:
    """Returns whether the guards restrict the sympy size `expr` to its hint.

    Only values from `lower` to `upper` count. Like torch's own diagnostics, it assumes the traced
    ranges of `adapter`. No generated code depends on it.
    """
    cached = adapter.read_sympy(expr)
    if cached is None or not adapter.is_hinted(cached) or (size := cached.current.node).op == CONST:
        return False
    symbols = symbols_of(size)
    example = size.evaluate({symbol: adapter.get_hint(symbol) or 0 for symbol in symbols})
    limits = [at_least(symbol, adapter.get_traced_bounds(symbol)[0] or 0) for symbol in symbols]
    limits += [] if lower is None else [at_least(size, lower)]
    limits += [] if upper is None else [at_most(size, upper)]
    queries = at_least(size, example), at_most(size, example)
    return all(
        _decide_under_assumptions(adapter.fact_store.guarded, query, limits) for query in queries
    )


def find_deciding_limits(cached: CachedExpr) -> list[Expr]:
    """Returns limits on unbacked integers that make float rounding exact and decide `cached`."""
    adapter, node = cached.adapter, cached.node
    if adapter.is_hinted(cached) or not _has_calls(node):
        return []
    limits = {s: at_most(s, MAX_SIZE) for s in symbols_of(node) if s.sort == INT}
    bounded = [
        s for s in limits if adapter.get_hint(s) is None or adapter.get_sympy_minimum(s) is not None
    ]
    lazy_context = select_context(cached, QueryPurpose.PROOF)
    if _decide_under_assumptions(lazy_context, node, [limits[s] for s in bounded]) is None:
        return []
    return [limits[symbol] for symbol in bounded if adapter.get_hint(symbol) is None]


def decide_with_min_size_two(cached: CachedExpr) -> tuple[bool | None, list[Expr]]:
    """Decides `cached`, a predicate on data, with `size >= 2` assumed as in upstream torch.

    Returns the truth value or None, and the predicates `size >= 2` that the value requires.
    """
    adapter = cached.adapter
    lazy_context = select_context(cached, QueryPurpose.PROOF)
    sizes = [s for s in adapter.reader.symbols if s.sort == INT and (adapter.get_hint(s) or 0) >= 2]
    minimums = [
        at_least(size, 2) for size in sizes if adapter.get_enforced_bounds(size)[0] in (0, 1)
    ]
    if (answer := _decide_under_assumptions(lazy_context, cached.node, minimums)) is None:
        return None, []
    for minimum in minimums.copy():
        others = [other for other in minimums if other is not minimum]
        if _decide_under_assumptions(lazy_context, cached.node, others) is not None:
            minimums = others
    return answer, minimums


def eliminate_unbacked_symbols(cached: CachedExpr, purpose: QueryPurpose) -> CachedExpr:
    """Returns the undecided `cached` without the unbacked parts that cannot affect its value.

    For example, `(u0 >= 0) & (n > 10)` becomes `n > 10` if the facts for `purpose` prove `u0 >= 0`.
    """
    adapter: ShapeEnvAdapter = cached.adapter
    node = cached.node
    if adapter.is_hinted(cached) or all(adapter.get_hint(s) is None for s in symbols_of(node)):
        return cached
    if purpose is QueryPurpose.CHECK:  # a guard would reject inputs that never reach the assert
        return cached
    if node.op == AND or node.op == OR:
        operands = []
        for operand in map(adapter.intern_node, node.args):
            answer = None if adapter.is_hinted(operand) else decide_predicate(operand, purpose)
            if answer is None:
                operands.append(eliminate_unbacked_symbols(operand, purpose).node)
            else:
                operands.append(boolean(answer))
        return adapter.intern_node(connective(node.op, operands))
    key = node if node.sort == INT else node.args[0]
    if all(atom.op == SYMBOL for part in terms_of(key) for atom in factors_of(part)):
        return cached
    simplified = adapter.intern_node(
        select_context(cached, purpose).get_context(node).simplify(node)
    )
    return simplified if adapter.is_hinted(simplified) else cached


def _has_calls(expression: Expr) -> bool:
    """Returns whether `expression` contains a function call, such as a float conversion."""
    return any(node.op == CALL for node in postorder([expression]))


def _decide_under_assumptions(
    lazy_context: LazyContext, query: Expr, assumptions: list[Expr]
) -> bool | None:
    """Returns the value of `query` in `lazy_context` under `assumptions`, or None.

    It is None too if `assumptions` is empty or contradictory.
    """
    if not assumptions:
        return None
    context = lazy_context.get_context(query, *assumptions)
    with context.prover.scope(assumptions, check=True) as is_feasible:
        return context.decide(query) if is_feasible else None
