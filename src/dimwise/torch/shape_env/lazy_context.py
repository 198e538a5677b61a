"""An engine context that loads torch's ranges and facts only when a query needs them."""

from collections.abc import Callable
from contextlib import suppress

from dimwise import Context, Range
from dimwise.errors import ContradictionError
from dimwise.expr.node import CONST, INT, Expr
from dimwise.expr.traversal import symbols_of
from dimwise.torch.shape_env.facts import Bounds


class LazyContext:
    """One subset of the ranges and facts of a ShapeEnv."""

    def __init__(
        self,
        get_bounds: Callable[[Expr], Bounds],
        get_hint: Callable[[Expr], int | None],
        resolve: Callable[[Expr], Expr],
    ) -> None:
        """Creates a context without facts.

        `get_bounds` and `get_hint` describe an integer symbol. `resolve` applies torch's
        replacements to a fact.
        """
        self.get_bounds = get_bounds
        self.get_hint = get_hint
        self.resolve = resolve
        self.pending: list[Expr] = []
        self.declared: dict[Expr, Bounds] = {}
        self._facts_by_symbol: dict[Expr, list[Expr]] = {}
        self._context = Context()

    def get_context(self, *queries: Expr) -> Context:
        """Returns the engine context, with all pending facts and the symbols of `queries`."""
        while self.pending:
            facts, self.pending = dict.fromkeys(self.pending), []
            for recorded in facts:
                fact = self.resolve(recorded)
                if fact.op != CONST:
                    self._declare_symbols(fact)
                    for symbol in symbols_of(fact):
                        self._facts_by_symbol.setdefault(symbol, []).append(fact)
                    # torch accepts asserts that no data can satisfy: they fail at run time.
                    self._context.prover.try_assume(fact)
        for query in queries:
            self._declare_symbols(query)
        return self._context

    def compute_rough_bounds(self, expression: Expr) -> Range:
        """Returns the bounds of `expression` by interval arithmetic."""
        return self.get_context(expression).rough_bounds(expression)

    def refresh_bounds(self, symbol: Expr) -> None:
        """Reads the bounds of `symbol` again, after its range has narrowed."""
        if symbol in self.declared:
            self._declare_symbol(symbol)

    def restate_facts(self, symbol: Expr) -> None:
        """Marks the facts that contain `symbol` as pending, after it has been replaced."""
        self.pending += self._facts_by_symbol.pop(symbol, [])

    def _declare_symbols(self, expression: Expr) -> None:
        """Declares each integer symbol of `expression` that is not declared yet."""
        for symbol in symbols_of(expression):
            if symbol not in self.declared and symbol.sort == INT:
                self._declare_symbol(symbol)

    def _declare_symbol(self, symbol: Expr) -> None:
        """Declares `symbol` with its current bounds, and with its hint if that is within them."""
        bounds = self.get_bounds(symbol)
        if bounds != self.declared.get(symbol):
            self.declared[symbol] = lower, upper = bounds
            hint = self.get_hint(symbol)
            if hint is not None and not (
                (lower is None or lower <= hint) and (upper is None or hint <= upper)
            ):
                hint = None
            with suppress(ContradictionError):
                self._context.declare(symbol, min=lower, max=upper, hint=hint)
