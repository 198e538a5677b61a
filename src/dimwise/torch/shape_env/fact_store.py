"""Selects the facts that a query may use, by its purpose and its position in the graph."""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from dimwise.expr.logic import at_least, at_most, connective, equals, negation
from dimwise.expr.node import AND, EQ, GE, LE, NE, OR, SYMBOL, Expr, boolean
from dimwise.expr.traversal import symbols_of
from dimwise.torch.shape_env.facts import Enforcement, Fact, get_binding_index
from dimwise.torch.shape_env.lazy_context import LazyContext


class QueryPurpose(Enum):
    """The purpose of an answer, which determines the facts that it may depend on.

    Every purpose may use the enforced ranges and guards. For example, take an export with `n`
    declared from 1, the guard `m % 8 == 0`, and the asserts `u0 <= u1` and `u1 <= m`:

        Query              BRANCH  PROOF  CHECK  CODE   Required fact
        m % 4 == 0         True    True   True   True   the guard
        n >= 2             True    True   True   None   torch's own range of n
        u0 <= m            True    True   None   None   both asserts
        (n + 1) // 2 < n   True    None   None   None   n >= 2; BRANCH adds a deferred guard
    """

    BRANCH = auto()
    """A branch that torch would otherwise guard on. Uses the facts of `PROOF`, and any guard."""
    PROOF = auto()
    """A shortcut while tracing. A query about data also uses the asserts that have run."""
    CHECK = auto()
    """Dropping a runtime assert. Uses no other assert, as torch may fail to emit that one."""
    CODE = auto()
    """Generated code. Uses neither `size >= 2` nor asserts, as kernels may run before them."""


class FactStore:
    """The guards and runtime asserts of one ShapeEnv, grouped into contexts by enforcement.

    A graph is traced many times over one ShapeEnv, and each pass may use an assert only after it
    has bound the assert's last symbol. For example, the first trace of

        u0 = a.item()
        y = x[:u0]
        u1 = b.item()
        torch._check(u0 <= u1)
        torch._check(u1 <= n)

    cannot prove `u0 <= n` at the slice, but it ends with both asserts active. When a retrace binds
    `u0`, `rewind_asserts(u0)` makes both pending, so the slice gets the answer of the first trace.
    `reach_symbol(u1)` activates them again.
    """

    def __init__(
        self, create_context: Callable[[], LazyContext], resolve: Callable[[Expr], Expr]
    ) -> None:
        """Creates an empty store.

        `create_context` returns a new context of the enforced ranges, and `resolve` applies torch's
        replacements to an expression.
        """
        self._create_context, self._resolve = create_context, resolve
        self.facts: list[Fact] = []
        self.guarded = create_context()
        """The facts that hold when the program starts."""
        self.asserted = create_context()
        """`guarded`, and the asserts of the outermost graph that have run."""
        self.all_guards = create_context()
        """`guarded`, and the unenforced guards. It only prevents duplicates of those guards."""
        self.has_post_export_guards = False
        self._truth_values: dict[Expr, bool] = {}
        self._subgraph_asserts: dict[Expr, list[Expr]] = {}
        self._active_asserts: list[Fact] = []
        self._pending_asserts: list[tuple[int, Fact]] = []
        """The asserts that the current pass has not reached, by descending binding index."""
        self._binding_index: int | None = None

    @property
    def contexts(self) -> tuple[LazyContext, ...]:
        """Returns all contexts of the store."""
        return self.guarded, self.asserted, self.all_guards

    def add_guard(self, fact: Fact) -> None:
        """Adds the guard `fact` to each context that its enforcement permits."""
        self._record_fact(fact)
        if fact.enforcement is Enforcement.ENTRY:
            for lazy_context in self.contexts:
                lazy_context.pending.append(fact.predicate)
        elif fact.predicate.op != NE:  # no artifact checks `!=`, so it must imply no guard
            self.all_guards.pending.append(fact.predicate)
            self.has_post_export_guards = True

    def add_assert(self, fact: Fact) -> None:
        """Adds the runtime assert `fact` to its subgraph, or activates it if torch emits it."""
        self._record_fact(fact)
        if fact.in_subgraph and fact.binding_symbol is not None:
            self._subgraph_asserts.setdefault(fact.binding_symbol, []).append(fact.predicate)
        elif fact.enforcement is Enforcement.GRAPH:
            self._activate_assert(fact)

    def _record_fact(self, fact: Fact) -> None:
        """Stores `fact`, and the truth values of its direct implications and their negations."""
        self.facts.append(fact)
        for predicate in _list_implications(fact.predicate):
            self._truth_values[predicate], self._truth_values[negation(predicate)] = True, False

    def _activate_assert(self, fact: Fact) -> None:
        """Makes the assert `fact` available to queries about data."""
        self._active_asserts.append(fact)
        self.asserted.pending.append(fact.predicate)

    def substitute_facts(self, predicate: Expr) -> Expr:
        """Returns `predicate` with constants for the parts that repeat a fact, as torch does."""
        known = self._truth_values.get(predicate)
        if known is not None:
            return boolean(known)
        if (predicate.op == AND or predicate.op == OR) and self._truth_values:
            return connective(
                predicate.op, [self.substitute_facts(part) for part in predicate.args]
            )
        return predicate

    def find_subgraph_asserts(self, query: Expr) -> list[Expr]:
        """Returns the subgraph asserts that have run wherever the symbols of `query` are bound."""
        return find_reachable_asserts(symbols_of(query), self._subgraph_asserts, self._resolve)

    def rename_symbol(self, old: Expr, new: Expr) -> None:
        """Moves the subgraph asserts of the symbol `old` to its replacement `new`."""
        if old in self._subgraph_asserts and new.op == SYMBOL:
            self._subgraph_asserts.setdefault(new, []).extend(self._subgraph_asserts.pop(old))

    def get_enforced_guards(self) -> list[Expr]:
        """Returns the predicates of the enforced guards."""
        return [fact.predicate for fact in self.facts if fact.enforcement is Enforcement.ENTRY]

    def get_active_asserts(self) -> Iterable[Expr]:
        """Returns the predicates of the outermost graph's asserts that have run."""
        return (fact.predicate for fact in self._active_asserts)

    def rewind_asserts(self, symbol: Expr) -> bool:
        """Starts a new pass if `symbol` is bound again. Returns whether that retracts a fact."""
        index, previous = get_binding_index(symbol), self._binding_index
        self._binding_index = index
        if previous is not None and index >= previous:
            return False
        indexed = [(self._get_assert_index(fact), fact) for fact in self._active_asserts]
        if not any(i > index and len(symbols_of(f.predicate)) > 1 for i, f in indexed):
            return False
        self._pending_asserts += [(i, fact) for i, fact in indexed if i > index]
        self._pending_asserts.sort(key=lambda pair: -pair[0])
        self.asserted, self._active_asserts = self._create_context(), []
        self.asserted.pending += self.get_enforced_guards()
        for i, fact in indexed:
            if i <= index:
                self._activate_assert(fact)
        return True

    def reach_symbol(self, symbol: Expr) -> bool:
        """Records that `symbol` is bound. Returns whether that activates a pending assert."""
        pending, count = self._pending_asserts, len(self._pending_asserts)
        # A symbol after all pending asserts is new in this pass, and does not show its progress.
        if pending and (index := get_binding_index(symbol)) <= pending[0][0]:
            while pending and pending[-1][0] <= index:
                self._activate_assert(pending.pop()[1])
        return len(pending) < count

    def _get_assert_index(self, fact: Fact) -> int:
        """Returns the binding index after which the assert `fact` runs, or -1 if it has none."""
        symbol = None if fact.binding_symbol is None else self._resolve(fact.binding_symbol)
        return get_binding_index(symbol) if symbol is not None and symbol.op == SYMBOL else -1


def find_reachable_asserts(
    symbols: list[Expr], asserts: dict[Expr, list[Expr]], resolve: Callable[[Expr], Expr]
) -> list[Expr]:
    """Returns the asserts that have run wherever `symbols` are bound, after `resolve`.

    `asserts` maps each binding symbol to its predicates. An assert runs where its last symbol is
    bound, and its other symbols are bound there too, so the search is transitive.
    """
    found: list[Expr] = []
    seen = set(worklist := symbols.copy() if asserts else [])
    while worklist:
        for predicate in map(resolve, asserts.get(worklist.pop(), ())):
            found.append(predicate)
            worklist += [symbol for symbol in symbols_of(predicate) if symbol not in seen]
            seen.update(worklist)
    return found


def _list_implications(predicate: Expr) -> list[Expr]:
    """Returns `predicate`, and the adjacent comparisons that torch also stores as axioms."""
    if predicate.op not in (EQ, GE, LE):
        return [predicate]
    key, bound = predicate.args[0], predicate.const
    if predicate.op == EQ:
        return [predicate, at_least(key, bound), at_most(key, bound)]
    if predicate.op == GE:
        return [predicate, at_least(key, bound - 1), negation(equals(key, bound - 1))]
    return [predicate, at_most(key, bound + 1), negation(equals(key, bound + 1))]
