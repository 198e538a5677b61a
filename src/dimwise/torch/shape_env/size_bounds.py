"""Reads a torch size for a memory plan, with or without the plug-in. It modifies no ShapeEnv."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from dimwise.errors import DimwiseError
from dimwise.expr.logic import at_least, at_most
from dimwise.expr.node import GE, INT, LE, Expr
from dimwise.expr.traversal import symbols_of
from dimwise.program.limits import is_unbounded
from dimwise.shapes.env import ShapeEnv
from dimwise.shapes.values import SymValue
from dimwise.sympy.reader import Reader
from dimwise.torch.shape_env import facts
from dimwise.torch.shape_env.fact_store import find_reachable_asserts
from dimwise.torch.shape_env.facts import Enforcement, Fact


class _FactSnapshot:
    """The facts of one ShapeEnv at one time."""

    def __init__(self, source: Any, state: object) -> None:
        """Reads the facts of the torch ShapeEnv `source`. `state` identifies their version."""
        self.state = state
        self.reader = Reader()
        self.is_program = source.tracked_fakes is not None or source.assume_static_by_default
        self.hints = dict(source.backed_var_to_val)
        self.symbols = sorted({s for key in source.var_to_range for s in key.free_symbols}, key=str)
        self._create_env()  # registers the symbols with the reader
        self.enforced = [*self._read_ranges(source)]
        for symbol, target in source.replacements.items():
            with suppress(DimwiseError):  # a fact that cannot be read only loosens a bound
                self.enforced.append(self.reader.read(symbol) == self.reader.read(target))
        self.subgraph_asserts: dict[Expr, list[Expr]] = {}
        for fact in self._read_asserts(source):
            if fact.in_subgraph and fact.binding_symbol is not None:
                self.subgraph_asserts.setdefault(fact.binding_symbol, []).append(fact.predicate)
            elif fact.enforcement is Enforcement.GRAPH:
                self.enforced.append(fact.predicate)
        self.guards: list[Expr] = []
        for guard in source.guards:
            with suppress(DimwiseError):
                self.guards.append(self.reader.read(guard.expr))
        self._envs: dict[tuple[Expr, ...], ShapeEnv] = {}

    def _read_ranges(self, source: Any) -> Iterator[Expr]:
        """Yields the enforced ranges of the ShapeEnv `source` as predicates."""
        declared = facts.get_declared_ranges(source)
        for key, value_range in source.var_to_range.items():
            with suppress(DimwiseError):
                expression = self.reader.read(key)
                lower, upper = value_range.lower, value_range.upper
                if expression.sort != INT:
                    yield from [] if is_unbounded(lower) else [expression >= float(lower)]
                    yield from [] if is_unbounded(upper) else [expression <= float(upper)]
                    continue
                bounds = facts.to_finite_bound(lower), facts.to_finite_bound(upper)
                if self.is_program and key in self.hints:
                    # Lowering narrows torch's table, and nothing enforces the narrower range.
                    bounds = declared.get(key) or facts.compute_exported_bounds(bounds, None)
                yield from [] if bounds[0] is None else [at_least(expression, bounds[0])]
                yield from [] if bounds[1] is None else [at_most(expression, bounds[1])]

    def _read_asserts(self, source: Any) -> Iterator[Fact]:
        """Yields the runtime asserts of the ShapeEnv `source` that the engine can read."""
        for key, batch in source.deferred_runtime_asserts.items():
            binding_symbol = None if key is None else source.unbacked_renamings.get(key, key)
            for assertion in batch:
                with suppress(DimwiseError):
                    predicate = self.reader.read(assertion.expr.xreplace(source.unbacked_renamings))
                    symbol = None if binding_symbol is None else self.reader.read(binding_symbol)
                    yield facts.read_assert_fact(source, assertion, predicate, symbol)

    def create_value(self, expression: Expr, extra_facts: list[Expr]) -> SymValue:
        """Returns `expression` in an environment of the enforced facts and `extra_facts`."""
        key = tuple(extra_facts)
        if key not in self._envs:
            env = self._envs[key] = self._create_env()
            for fact in self.enforced + extra_facts:
                if not (fact.op in (GE, LE) and is_unbounded(fact.const)):
                    env.context.prover.try_assume(fact)
        return SymValue(self._envs[key], expression)

    def _create_env(self) -> ShapeEnv:
        """Returns a new dimwise ShapeEnv with the symbols and no facts."""
        env = ShapeEnv()
        for symbol in self.symbols:
            hint = self.hints.get(symbol)
            if hint is None or not hint.is_Number:
                value = (env.unbacked if symbol.is_integer else env.unbacked_float)(symbol.name)
            elif symbol.is_integer:
                value = env.size(symbol.name, int(hint), min=None)
            else:
                value = env.backed_float(symbol.name, float(hint))
            self.reader.nodes[symbol] = value.expr
        return env


_snapshots: WeakKeyDictionary[Any, _FactSnapshot] = WeakKeyDictionary()


def read_size(size: Any) -> SymValue:
    """Returns `size`, a SymInt, SymFloat or SymBool, as a value of an equivalent ShapeEnv."""
    source = size.node.shape_env
    state = (
        source.var_to_range.copy(),
        source.replacements.copy(),
        len(source.guards),
        sum(map(len, source.deferred_runtime_asserts.values())),
    )
    snapshot = _snapshots.get(source)
    if snapshot is None or snapshot.state != state:
        snapshot = _snapshots[source] = _FactSnapshot(source, state)
    expression = snapshot.reader.read(size.node.expr)
    subgraph_asserts = find_reachable_asserts(
        symbols_of(expression), snapshot.subgraph_asserts, lambda predicate: predicate
    )
    if snapshot.is_program:
        # A runtime checks no guard, but it rejects a tensor that exceeds its planned size. So
        # guards are used only where the size would otherwise have no upper bound.
        value = snapshot.create_value(expression, subgraph_asserts)
        if (
            not snapshot.guards
            or expression.sort != INT
            or value.env.bounds(value).upper is not None
        ):
            return value
    return snapshot.create_value(expression, subgraph_asserts + snapshot.guards)
