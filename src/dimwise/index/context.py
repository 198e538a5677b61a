"""The facade that users hold."""

from _thread import _local
from collections.abc import Iterable
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import InputError, SortError
from dimwise.expr import symbols
from dimwise.expr.node import INT, SYMBOL, Expr
from dimwise.expr.operators import as_expr, integer, number
from dimwise.expr.printer import brief
from dimwise.expr.traversal import mentions
from dimwise.index.simplifier import simplify
from dimwise.prove.assumptions import Scope, StrictScope, this_thread
from dimwise.prove.declaration import Declaration
from dimwise.prove.explanation import Explanation
from dimwise.prove.prover import Prover, Range
from dimwise.text.parser import parse

_VERSION: Final = 1


@final
@mypyc_attr(weakrefs=True)
class Context:
    """Symbols and facts, and the answers that follow from them.

    Methods take expressions, plain numbers and booleans, or text for `parse`. Threads may share a
    context: each sees every declaration and every fact assumed outside a scope, and only its own
    scopes.
    """

    def __init__(self) -> None:
        self._first: Final = Prover({})
        self._others: Final[list[Any]] = []

    @property
    def prover(self) -> Prover:
        """The running thread's prover: the interface for dimwise's own packages, not for users."""
        if self._first.thread is this_thread():
            return self._first
        if not self._others:
            self._others.append(_local())  # of several that race, all take the first
        own: dict[str, Prover] = self._others[0].__dict__
        if not own:
            own["prover"] = Prover(self._first.journal)
        return own["prover"]

    def parse(self, text: str) -> Expr:
        """Reads an expression over this context's symbols."""
        return parse(text, self.prover.symbols)

    # Symbols and facts

    def symbol(
        self, name: str, min: Any = None, max: Any = None, hint: Any = None, real: bool = False
    ) -> Expr:
        """An integer symbol, or a float if `real`. The hint is one run's value, never a fact."""
        return self.declare(symbols.symbol(name, real=real), min, max, hint)

    def declare(self, symbol: Expr, min: Any = None, max: Any = None, hint: Any = None) -> Expr:
        """Gives a symbol a range, or narrows its range, for the life of the context."""
        if symbol.op != SYMBOL:
            raise SortError(f"{brief(symbol)} is not a symbol")
        self.prover.declare(Declaration(symbol, min, max, hint))
        return symbol

    def assume(self, fact: object, check: bool = True) -> None:
        """Adds a fact until the current scope ends.

        A contradiction raises, and leaves the context as it was. Without `check`, only those
        that ranges reveal are found.
        """
        prover = self.prover
        prover.assume(prover.predicate(fact), check=check)

    def assume_lazily(self, facts: Iterable[Any]) -> None:
        """Adds many facts, which are taken in only when a question needs more than ranges.

        That question raises if it finds a contradiction, and the offending fact is dropped.
        """
        prover = self.prover
        prover.assume_lazily([prover.predicate(fact) for fact in facts])

    @property
    def symbols(self) -> dict[str, Expr]:
        """The declared symbols and the loop variables in scope, by name."""
        return self.prover.symbols.copy()

    @property
    def facts(self) -> list[Expr]:
        """The declared ranges and the assumed facts that are in force."""
        return self.prover.facts

    # Scopes

    def assuming(self, *facts: object) -> Scope:
        """A `with` block in which the facts hold."""
        prover = self.prover
        return StrictScope(prover, [prover.predicate(fact) for fact in facts], None, check=True)

    def loop(self, variable: object, extent: object) -> Scope:
        """A `with` block in which `0 <= variable < extent`. It gives the variable."""
        prover = self.prover
        index = symbols.symbol(variable) if isinstance(variable, str) else as_expr(variable)
        count = integer(prover.expr(extent))
        if index.op != SYMBOL or index.sort != INT:
            raise SortError(f"{brief(index)} is not an integer symbol")
        if mentions(count, index):
            raise InputError(f"the extent of the loop over {index.name} depends on {index.name}")
        return StrictScope(prover, [], {index: count}, check=True)

    def push(self) -> None:
        """Opens a scope by hand."""
        self.prover.scope().__enter__()

    def pop(self) -> None:
        """Ends the innermost scope, and drops the facts assumed in it."""
        self.prover.end_innermost_scope()

    # Questions

    def decide(self, claim: object) -> bool | None:
        """True if the claim always holds, False if it never does, None if that is not known."""
        prover = self.prover
        return prover.decide(prover.predicate(claim))

    def proves(self, claim: object) -> bool:
        """Whether the claim is known to hold always. Spends nothing on refuting it."""
        prover = self.prover
        return prover.proves(prover.predicate(claim))

    def bounds(self, value: object) -> Range:
        """The tightest range found for an expression. That of a float says nothing of NaN."""
        prover = self.prover
        return prover.bounds(number(prover.expr(value)))

    def rough_bounds(self, value: object) -> Range:
        """A range from interval arithmetic alone: quicker than `bounds`, and perhaps wider."""
        prover = self.prover
        return prover.rough_bounds(number(prover.expr(value)))

    def witness(self, claim: object = True) -> dict[str, Any] | None:
        """Values, by name, that meet the facts and the claim; None if none are found."""
        prover = self.prover
        return prover.witness(prover.predicate(claim))

    def explain(self, claim: object) -> Explanation:
        """The answer with the facts that its proof needs, or with a point for each outcome."""
        prover = self.prover
        return prover.explain(prover.predicate(claim))

    def simplify(self, value: object) -> Expr:
        """An expression that is equal wherever the facts hold and `value` is defined.

        It never has more distinct divisions and remainders, and simplifies to itself.
        """
        prover = self.prover
        return simplify(prover, prover.expr(value))

    def __reduce__(self) -> Any:
        prover = self.prover
        if prover.in_scope:
            raise InputError("a context cannot be copied or pickled inside a scope")
        declared = [(d.symbol, d.low, d.high, d.hint) for d in prover.declarations]
        return Context, (), {"version": _VERSION, "symbols": declared, "facts": prover.assumed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise InputError(f"this context has format {state['version']}; upgrade dimwise")
        for symbol, low, high, hint in state["symbols"]:
            self.declare(symbol, low, high, hint)
        for fact in state["facts"]:
            self.assume(fact, check=False)
