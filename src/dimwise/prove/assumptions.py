"""What one thread takes to be true: a context's declarations and facts, and its own scopes.

Whatever holds for the life of a context is numbered in a journal that all threads share. Each
thread replays the journal into a store of its own, so questions need no lock and no thread sees
another's scopes.
"""

from _thread import _local
from collections.abc import Sequence
from functools import partial
from typing import Any, Final, final
from weakref import ref

from dimwise.errors import ContradictionError, InputError
from dimwise.expr.logic import all_of, at_least, is_comparison, less, negation
from dimwise.expr.node import EQ, INT, SUM, Expr, depth_of
from dimwise.expr.polynomial import terms_of
from dimwise.expr.traversal import symbols_of
from dimwise.interrupts import allow_interrupt, watch_exits
from dimwise.prove.chaining import Chainer
from dimwise.prove.connectivity import ALL
from dimwise.prove.declaration import Declaration
from dimwise.prove.explanation import essential, listing
from dimwise.prove.facts import Facts
from dimwise.prove.solver import Solver

Journal = dict[int, Declaration | Expr | list[Expr]]
"""Declarations, facts and batches of lazy facts, by their place in the order."""

_MAX_CHECKED_FACTS: Final = 16
_threads: Final = _local()


def this_thread() -> object:
    """An object that stands for the running thread. Unlike a thread's id, it is never reused."""
    return _threads.__dict__


class Assumptions:
    """The part of a `Prover` that changes what is known."""

    def __init__(self, journal: Journal) -> None:
        self.journal: Final = journal
        self.thread: Final = this_thread()
        self.store: Final = Facts()
        self.solver: Final = Solver(self.store)
        # How much of the journal is in force, and how much of it stays so when scopes end.
        self._replayed = 0
        self._settled = 0
        self._symbols: dict[str, Expr] = {}
        self._extents: dict[Expr, Expr] = {}
        self._new_symbols: list[Declaration] = []
        self._lazy: list[Expr] = []
        self._scopes: list[Scope] = []
        self._ended: dict[Scope, object] = {}
        # New facts never undo a proof, so this cache follows the scopes and never expires.
        self._proved: dict[Expr, bool] = {}

    def _expire(self) -> None:
        """Drops the answers that other facts may change."""
        if self.solver.samples:
            self.solver.samples.clear()

    def refresh(self) -> None:
        """Undoes ended scopes and interrupted work, and takes in the rest of the journal."""
        if self._ended:
            for scope in list(self._ended):
                if self._is_open(scope):
                    self._lazy = []
                    self._replayed = min(self._replayed, max(scope.replayed, self._settled))
                    del self._scopes[scope.depth :]
                del self._ended[scope]
        while len(self.store.trail.marks) > len(self._scopes):
            self._expire()
            self.store.undo()
            self.solver.note_undone()
        while self._replayed < len(self.journal):
            self._replay(self.journal[self._replayed])
            self._advance()

    def _advance(self) -> None:
        self._replayed += 1
        if not self._scopes:
            self._settled = self._replayed

    def _replay(self, entry: Declaration | Expr | list[Expr]) -> None:
        """An entry that clashes with this thread's scopes is left out until they end."""
        if isinstance(entry, Declaration):
            if entry.symbol not in self._extents and self._may_name(entry.symbol):
                self._try_add(entry, check=False, publish=False)
        elif isinstance(entry, Expr):
            if not self._mentions_loop(entry):
                self._try_add(entry, check=False, publish=False)
        else:
            self._lazy = self._lazy + [fact for fact in entry if not self._mentions_loop(fact)]
            self._expire()

    def _mentions_loop(self, fact: Expr) -> bool:
        return len(self._scopes) > 0 and any(s in self._extents for s in symbols_of(fact))

    def _may_name(self, symbol: Expr) -> bool:
        return self._symbols.get(symbol.name, symbol) is symbol

    def _publish(self, entry: Declaration | Expr | list[Expr]) -> bool:
        """Appends to the journal, unless another thread has done so since the last refresh."""
        return self.journal.setdefault(self._replayed, entry) is entry

    def _try_add(self, entry: Declaration | Expr, *, check: bool, publish: bool) -> bool:
        """All or nothing: False on a contradiction, or if the journal has moved on."""
        store, added = self.store, False
        store.push()
        try:
            if isinstance(entry, Declaration):
                consistent = entry.restrict(store)
            elif check and not self._is_unconstrained(entry):
                consistent = self._add_checked(entry)
            else:
                consistent = store.add(entry)
            if consistent and (not publish or self._publish(entry)):
                self._record(entry)
                added = True
        finally:
            store.finish(keep=added)
        if added and publish:
            self._advance()
        return added

    def _record(self, entry: Declaration | Expr) -> None:
        trail = self.store.trail
        if isinstance(entry, Declaration):
            symbol = entry.symbol
            if symbol.name not in self._symbols:
                trail.put(self._symbols, symbol.name, symbol)
                trail.put(self.store.rank, symbol, len(self._symbols))
            if entry.hint is not None:
                trail.put(self.solver.hints, symbol, entry.hint)
        elif entry.depth > 2:  # it may have been stored in another form
            trail.put(self._proved, entry, value=True)
        trail.append(self.solver.entries, entry)
        self._expire()

    # Symbols and facts

    def declare(self, declaration: Declaration) -> None:
        """Narrows a symbol for the life of the context, or a loop variable for this scope."""
        symbol = declaration.symbol
        while True:
            self.refresh()
            if self._declare_new(declaration):
                return
            if not self._may_name(symbol):
                raise InputError(
                    f"this context already has another kind of symbol named {symbol.name}"
                )
            if self._try_add(declaration, check=False, publish=symbol not in self._extents):
                return
            if self._replayed == len(self.journal):
                raise self.contradiction(declaration.facts())

    def _declare_new(self, declaration: Declaration) -> bool:
        """A new symbol clashes with nothing, so its range need not be undone with any scope."""
        symbol, store = declaration.symbol, self.store
        if symbol.sort != INT or symbol.name in self._symbols or self._settled < self._replayed:
            return False
        values = declaration.interval()
        if values is None or not self.solver.is_new(symbol) or not self._publish(declaration):
            return False
        if values.has_lo or values.has_hi:
            store.ranges.known[symbol] = values
            store.forget()
        if declaration.hint is not None:
            self.solver.hints[symbol] = declaration.hint
        store.rank[symbol] = len(self._symbols) + 1
        self._symbols[symbol.name] = symbol
        self._new_symbols.append(declaration)
        self._expire()
        self._replayed = self._settled = self._replayed + 1
        return True

    def try_assume(self, fact: Expr, *, check: bool = False) -> bool:
        """Adds a fact until the current scope ends. A contradiction gives False, and no change.

        Without `check`, only the contradictions that ranges reveal are found.
        """
        allow_interrupt()
        while True:
            self.absorb_lazy_facts()
            if self._try_add(fact, check=check, publish=not self._scopes):
                return True
            if self._replayed == len(self.journal):
                return False

    def assume(self, fact: Expr, *, check: bool = False) -> None:
        """As `try_assume`, but a contradiction raises."""
        if not self.try_assume(fact, check=check):
            raise self.contradiction([fact])

    def assume_lazily(self, facts: list[Expr]) -> None:
        """Adds the plainest facts now, and the others once a question needs more than ranges."""
        later: list[Expr] = []
        for fact in facts:
            if fact.depth > 1:
                later.append(fact)
                continue
            self.refresh()
            while not self._try_add(fact, check=False, publish=not self._scopes):
                if self._replayed == len(self.journal):
                    raise self.contradiction([fact])
                self.refresh()
        if later:
            self.refresh()
            if self._scopes:
                self._lazy = self._lazy + later
                self._expire()
            else:
                while not self._publish(later):
                    self.refresh()

    def absorb_lazy_facts(self) -> None:
        """Puts the lazily assumed facts into force. One that contradicts the rest is dropped."""
        self.refresh()
        facts, store, added = self._lazy, self.store, False
        if not facts:
            return
        store.push()
        try:
            # Shallow facts narrow the ranges that settle deep ones without rewriting.
            if all(store.add(fact) for fact in sorted(facts, key=depth_of)):
                for fact in facts:
                    self._record(fact)
                added = True
        finally:
            store.finish(keep=added)
        if not added:  # one by one, to find the culprit
            for position, fact in enumerate(facts):
                if not self._try_add(fact, check=False, publish=False):
                    self._lazy = facts[position + 1 :]
                    raise self.contradiction([fact])
        self._lazy = []

    def _is_unconstrained(self, p: Expr) -> bool:
        """Whether ranges alone can tell if `p` may hold, as it ties loose symbols together."""
        store = self.store
        if not is_comparison(p) or p.depth > 2 or p.args[0].flags:
            return False
        if p.depth == 2 and p.args[0].op != SUM:
            return False
        used: list[Expr] = []
        for term in terms_of(p.args[0]):
            if len(used) <= 2 and store.about(term):
                used.append(term)
        if not used:
            return True
        if p.op == EQ or p.depth < 2 or len(used) > 2:
            return False
        return len(used) == 1 or store.are_apart(used[0], used[1])

    def _add_checked(self, p: Expr) -> bool:
        store, model = self.store, self.solver.model()
        if model is not None and model.reaches(p, stay=True):
            return store.add(p)
        relevant = store.connected(p, _MAX_CHECKED_FACTS)
        if len(relevant) > _MAX_CHECKED_FACTS:
            return not Chainer(store, model).proves(negation(p)) and store.add(p)
        return store.add(p) and self.solver.is_consistent(p, store.connected(p, 1000))

    def contradiction(self, new: list[Expr]) -> ContradictionError:
        """The error for facts that cannot be added, which names those that they contradict."""
        culprits = essential(self.facts, all_of(new), lambda kept: _contradict(kept + new))
        message = f"{listing(new)} cannot hold"
        if culprits:
            message += f", given {listing(culprits)}"
        return ContradictionError(message, tuple(culprits + new))

    # What is known. The tables are not copies, and must not be changed.

    @property
    def declarations(self) -> list[Declaration]:
        self.refresh()
        return self._new_symbols + [e for e in self.solver.entries if isinstance(e, Declaration)]

    @property
    def assumed(self) -> list[Expr]:
        self.refresh()
        return [e for e in self.solver.entries if isinstance(e, Expr)] + self._lazy

    @property
    def facts(self) -> list[Expr]:
        """The declared ranges and the assumed facts that are in force."""
        return [fact for item in self.declarations for fact in item.facts()] + self.assumed

    @property
    def symbols(self) -> dict[str, Expr]:
        self.refresh()
        return self._symbols

    @property
    def hints(self) -> dict[Expr, Any]:
        self.refresh()
        return self.solver.hints

    @property
    def extents(self) -> dict[Expr, Expr]:
        """The extent of each loop variable in scope, outermost first."""
        self.refresh()
        return self._extents

    @property
    def solved(self) -> dict[Expr, Expr]:
        """The symbols that equalities have been solved for, and what each equals."""
        self.absorb_lazy_facts()
        return self.store.solved

    def related_facts(self, e: Expr, limit: int = ALL) -> list[Expr]:
        """The facts, beyond ranges, that reach `e` through shared symbols, nearest first.

        It stops once past `limit`.
        """
        self.absorb_lazy_facts()
        return self.store.connected(e, limit)

    def is_in_use(self, symbol: Expr) -> bool:
        self.absorb_lazy_facts()
        store = self.store
        return (
            symbol.name in self._symbols or symbol in store.ranges.known or symbol in store.watchers
        )

    # Scopes

    @property
    def in_scope(self) -> bool:
        self.refresh()
        return len(self._scopes) > 0

    def scope(
        self,
        facts: Sequence[Expr] = (),
        *,
        loops: dict[Expr, Expr] | None = None,
        check: bool = False,
    ) -> Scope:
        """A `with` block in which `0 <= variable < extent` for the loops, and the facts hold.

        It gives False if they are found to contradict what is known, so that the block is dead.
        What is assumed inside the block ends with it.
        """
        return Scope(self, list(facts), loops, check=check)

    def mark_loop(self, variable: Expr, extent: Expr) -> None:
        """Records, for the current scope, a loop whose facts the caller assumes."""
        self.refresh()
        self.store.trail.put(self._extents, variable, extent)
        if variable.name not in self._symbols:
            self._record(Declaration(variable, None, None, None))

    def try_assume_loop(self, variable: Expr, extent: Expr) -> bool:
        """Adds `0 <= variable < extent` to the current scope. False if the loop never runs."""
        self.mark_loop(variable, extent)
        for fact in (at_least(extent, 1), at_least(variable, 0), less(variable, extent)):
            if not self.try_assume(fact):
                return False
        return True

    def _is_open(self, scope: Scope) -> bool:
        return scope.depth < len(self._scopes) and self._scopes[scope.depth] is scope

    def _open(self, scope: Scope) -> None:
        if self.thread is not this_thread():
            raise InputError("a scope must be entered by the thread that asked for it")
        self.absorb_lazy_facts()
        if self._is_open(scope):
            raise InputError("this scope is already open")
        scope.depth, scope.replayed = len(self._scopes), self._replayed
        self.store.push()
        self._scopes.append(scope)

    def end_innermost_scope(self) -> None:
        if not self.in_scope:
            raise InputError("there is no scope to end")
        self._scopes[-1].end()


class Scope:
    """A `with` block on a prover. Leaving it only marks it; the prover undoes it when next used.

    That one step is safe from any thread, and cannot be interrupted half way.
    """

    def __init__(
        self, owner: Assumptions, facts: list[Expr], loops: dict[Expr, Expr] | None, *, check: bool
    ) -> None:
        self.owner: Final = owner
        self.facts: Final = facts
        self.loops: Final = loops
        self.check: Final = check
        # Its place among the open scopes, and how much of the journal lies outside it.
        self.depth = 0
        self.replayed = 0
        self._exit: object = None

    def begin(self) -> Any:
        """Assumes what holds in the block, and gives the value for `as`."""
        if self.loops is not None:
            for variable, extent in self.loops.items():
                if not self.owner.try_assume_loop(variable, extent):
                    return False
        for fact in self.facts:
            if not self.owner.try_assume(fact, check=self.check):
                return False
        return True

    def end(self) -> None:
        self.owner._ended[self] = None
        self._exit = None

    def watch(self, bound_exit: object) -> None:
        """Ends the scope when the `with` statement lets go of its `__exit__`, called or not."""
        if not self.owner._is_open(self) or self in self.owner._ended:
            self._exit = ref(bound_exit, partial(self.owner._ended.__setitem__, self))

    def __enter__(self) -> Any:
        self.owner._open(self)
        try:
            return self.begin()
        except BaseException:
            self.end()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.end()


watch_exits(Scope)


@final
class StrictScope(Scope):
    """A scope that raises where a plain one gives False. It gives its one loop's variable."""

    def begin(self) -> Any:
        owner = self.owner
        for fact in self.facts:
            owner.assume(fact, check=self.check)
        for variable, extent in (self.loops or {}).items():
            if owner.is_in_use(variable):
                raise InputError(
                    f"{variable.name} is already in use, so it cannot be a loop variable"
                )
            owner.mark_loop(variable, extent)
            owner.declare(Declaration(variable, 0, None, None))
            owner.assume(at_least(extent, 1), check=self.check)
            owner.assume(less(variable, extent))  # a positive extent leaves it a value to take
            return variable
        return None


def assume_all(target: Assumptions, facts: list[Expr]) -> bool:
    """False if the facts are found to contradict each other, which is checked at the last."""
    for position, fact in enumerate(facts):
        if not target.try_assume(fact, check=position == len(facts) - 1):
            return False
    return True


def _contradict(facts: list[Expr]) -> bool:
    return not assume_all(Assumptions({}), facts)
