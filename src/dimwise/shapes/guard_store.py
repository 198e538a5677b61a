"""What a trace has declared, guarded and asserted, and the order in which to test it."""

from typing import Any, final

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.prove.declaration import Declaration
from dimwise.shapes.conditions import Condition
from dimwise.shapes.pruning import prune_guards


@final
class GuardStore:
    def __init__(self) -> None:
        self.declarations: list[tuple[Declaration, str, int]] = []
        """Each with the file and the line that made it. An unbacked symbol has no hint."""
        self.hints: dict[Expr, Any] = {}
        self.unbacked: dict[Expr, int] = {}
        """The place of each unbacked symbol in the order of creation, from 1."""
        self.recorded: list[Condition] = []
        self.asserts: list[Condition] = []
        self.zeros: dict[Expr, tuple[float, Condition]] = {}
        """The floats fixed at zero, and the sign of each, which no comparison can tell."""
        self._pruned = 0

    def declare(self, declaration: Declaration, filename: str, line: int) -> None:
        self.declarations.append((declaration, filename, line))
        if declaration.hint is None:
            self.unbacked[declaration.symbol] = len(self.unbacked) + 1
        else:
            self.hints[declaration.symbol] = declaration.hint

    def is_backed(self, e: Expr) -> bool:
        for symbol in symbols_of(e):
            if symbol not in self.hints:
                return False
        return True

    def newest_unbacked(self, expressions: list[Expr]) -> Expr | None:
        newest: Expr | None = None
        latest = 0
        for e in expressions:
            for symbol in symbols_of(e):
                place = self.unbacked.get(symbol, 0)
                if place > latest:
                    newest, latest = symbol, place
        return newest

    def undeclared(self, e: Expr) -> Expr | None:
        for symbol in symbols_of(e):
            if symbol not in self.unbacked and symbol not in self.hints:
                return symbol
        return None

    def require_declared(self, e: Expr) -> None:
        symbol = self.undeclared(e)
        if symbol is not None:
            raise InputError(f"{symbol.name} was not made by this ShapeEnv")

    def guards(self) -> list[Condition]:
        if len(self.recorded) > self._pruned:
            ranges = Context()
            for item, _, _ in self.declarations:
                if item.hint is not None:
                    ranges.declare(item.symbol, item.low, item.high, item.hint)
            first = {guard.expr: guard for guard in reversed(self.recorded)}
            kept = prune_guards(ranges, [guard.expr for guard in self.recorded])
            self.recorded = [first[p] for p in kept]
            self._pruned = len(kept)
        return self.recorded.copy()

    def _declared_ranges(self, *, backed: bool) -> list[list[Condition]]:
        return [
            [
                Condition(p, filename, line, "declared range", None if backed else item.symbol)
                for p in item.facts()
            ]
            for item, filename, line in self.declarations
            if (item.hint is not None) == backed
        ]

    def runtime_asserts(self) -> list[Condition]:
        batches: list[list[Condition]] = [[]]
        batches += self._declared_ranges(backed=False)
        for item in self.asserts:
            batches[0 if item.symbol is None else self.unbacked[item.symbol]].append(item)
        return [item for batch in batches for item in batch]

    def entry_conditions(self) -> list[Condition]:
        """All that can be tested before the program starts."""
        ranges = [item for batch in self._declared_ranges(backed=True) for item in batch]
        return ranges + self.guards() + [item for item in self.asserts if item.symbol is None]

    def state(self) -> dict[str, Any]:
        """This part of a pickle. Its layout must stay readable in every later release."""
        return {
            "symbols": [
                (d.symbol, d.low, d.high, d.hint, f, line) for d, f, line in self.declarations
            ],
            "guards": [item.fields() for item in self.recorded],
            "asserts": [item.fields() for item in self.asserts],
            "zeros": list(self.zeros.items()),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for symbol, low, high, hint, filename, line in state["symbols"]:
            self.declare(Declaration(symbol, low, high, hint), filename, line)
        self.zeros = dict(state.get("zeros", ()))
        self.recorded = [Condition(*fields) for fields in state["guards"]]
        self.asserts = [Condition(*fields) for fields in state["asserts"]]
