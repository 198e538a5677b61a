"""Keeps the engine's representation of one torch ShapeEnv synchronized with it.

A patch converts torch's sympy expression, queries it for a purpose, and converts the answer back
with `adapter.write_sympy`. For example, where `s0` has the hint 16:

    adapter = get_adapter(env)
    cached = adapter.read_sympy(sympy.Eq(Mod(s0, 4), 0))
    decide_predicate(cached, QueryPurpose.PROOF)  # None
    env.evaluate_expr(sympy.Eq(Mod(s0, 8), 0))    # adds a guard, which advances adapter.epoch
    decide_predicate(cached, QueryPurpose.PROOF)  # True

The adapter observes the tables of `env`. A new fact or a narrower range is added incrementally. A
wider range or a removed replacement rebuilds the adapter's state.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.errors import DimwiseError
from dimwise.expr.node import BOOL, CONST, INT, SYMBOL, Expr
from dimwise.expr.operators import to_float
from dimwise.expr.substitution import substitute_repeatedly
from dimwise.expr.traversal import symbols_of
from dimwise.sympy.torch_writer import TorchWriter
from dimwise.torch.install.statistics import statistics
from dimwise.torch.shape_env import facts
from dimwise.torch.shape_env.cached_expr import CachedExpr, EnvReader
from dimwise.torch.shape_env.caches import CacheLifetime, Caches
from dimwise.torch.shape_env.fact_store import FactStore, QueryPurpose
from dimwise.torch.shape_env.facts import Bounds, Enforcement, Fact, to_finite_bound
from dimwise.torch.shape_env.lazy_context import LazyContext
from dimwise.torch.shape_env.observable_dict import ObservableDict

live_adapters: WeakSet[ShapeEnvAdapter] = WeakSet()


class ShapeEnvAdapter:
    """Tracks the ranges, replacements, guards and runtime asserts of one ShapeEnv."""

    def __init__(self, env: Any) -> None:
        """Reads the facts of the ShapeEnv `env`, and makes its tables observable."""
        self.env = env
        self.reader = EnvReader(env)
        self.cached_exprs: dict[Expr, CachedExpr] = {}
        self.epoch = 0
        """Increases whenever a fact is added or retracted."""
        self.caches = Caches()
        self.operations: dict[Any, Any] = {}
        """The results of SymNode arithmetic, until a replacement. A plain dict, for speed."""
        self.exported = facts.is_exporting(env)
        self.purpose = QueryPurpose.PROOF
        """The current purpose of torch's own calls of `_maybe_evaluate_static`."""
        self.deferred_guards: dict[Expr, None] = {}
        """Guards that upstream torch would have added, where `size >= 2` decided a branch."""
        self.proved_from_asserts: list[CachedExpr] = []
        self.stale_asserts: list[Expr] = []
        """Asserts that contain a replaced symbol, and that Inductor will never emit."""
        self.replaced_by: dict[Any, list[Any]] = {}
        """For each sympy symbol, the symbols whose replacement contains it."""
        self.unexpanded_axioms: list[Any] = []
        """The axioms that were stored without the implications that torch would add."""
        self.decide_in_scope: Callable[[CachedExpr], bool | None] = lambda _: None
        """Decides a predicate from the exporter's current branch. No cache may hold the answer."""
        self.pruned_guard_count = 0
        """The number of pruned guards that the statistics already count as avoided."""
        self.post_export_guard_indices: set[int] = set()
        """The indices in `env.guards` of the guards that were added after tracing."""
        self._exported_ranges: dict[Any, Any] | None = None
        self._is_restoring = False
        self._guard_count = 0
        self._assumptions: list[Expr] = []
        self._declared_ranges: tuple[int, dict[Any, Bounds]] = 0, {}
        self._conversions: dict[Any, CachedExpr | None] = {}
        self._dependents: dict[Expr, list[CachedExpr]] = {}
        env.var_to_range = ObservableDict(env.var_to_range, self, self._handle_range_change)
        env.replacements = ObservableDict(env.replacements, self, self._handle_replacement_change)
        env.axioms = ObservableDict(env.axioms, self, self._handle_axiom_change)
        self._rebuild_state()
        live_adapters.add(self)

    # Expressions

    def read_sympy(self, expr: Any) -> CachedExpr | None:
        """Returns the `CachedExpr` of the sympy `expr`, or None if the engine cannot read it."""
        if not isinstance(expr, sympy.Basic):
            expr = sympy.sympify(expr, strict=True)
        try:
            return self._conversions[expr]
        except KeyError:
            pass
        try:
            cached = self.intern_node(self.reader.read(expr))
        except DimwiseError as error:
            statistics.record_fallback(error)
            cached = None
        self._conversions[expr] = cached
        return cached

    def intern_node(self, node: Expr) -> CachedExpr:
        """Returns the unique `CachedExpr` of `node`, whose symbols the adapter has read."""
        cached = self.cached_exprs.get(node)
        if cached is None:
            cached = CachedExpr(self, node)
            symbols = symbols_of(node)
            if not self._replacements.keys().isdisjoint(symbols):
                self._update_current_form(cached)
            self.cached_exprs[node] = cached
            for symbol in symbols:
                self._dependents.setdefault(symbol, []).append(cached)
        return cached

    def write_sympy(self, node: Expr) -> Any:
        """Returns the sympy form of the engine expression `node`."""
        return self.writer.write(node)

    def apply_replacements(self, node: Expr) -> Expr:
        """Returns `node` with torch's replacements applied."""
        try:
            return substitute_repeatedly(node, self._replacements.get)
        except DimwiseError:  # a divisor has become 0, so the code is unreachable
            return node

    def get_hint(self, symbol: Expr) -> int | None:
        """Returns the integer value of `symbol` in the traced call, or None if it has none."""
        return to_finite_bound(self.env.backed_var_to_val.get(self.reader.symbols.get(symbol)))

    def is_hinted(self, cached: CachedExpr) -> bool:
        """Returns whether every symbol of `cached` has a hint, so that torch can guard on it."""
        if not cached.hinted:
            backed, originals = self.env.backed_var_to_val, self.reader.symbols
            cached.hinted = all(originals[symbol] in backed for symbol in symbols_of(cached.node))
        return cached.hinted

    # Ranges

    def get_sympy_minimum(self, symbol: Expr) -> int | None:
        """Returns the minimum that the sympy assumptions of `symbol` imply: 0 or 1.

        The result is None if there is no such assumption, or if the hint violates it.
        """
        original, hint = self.reader.symbols.get(symbol), self.get_hint(symbol)
        if original is None or not original.is_nonnegative:
            return None
        minimum = 1 if original.is_positive else 0
        return minimum if hint is None or hint >= minimum else None

    def get_traced_bounds(self, symbol: Expr, ranges: Mapping[Any, Any] | None = None) -> Bounds:
        """Returns the bounds of the integer `symbol` in `ranges`, by default torch's table."""
        table = self.env.var_to_range if ranges is None else ranges
        lower = upper = None
        if (value_range := table.get(self.reader.symbols.get(symbol))) is not None:
            lower, upper = to_finite_bound(value_range.lower), to_finite_bound(value_range.upper)
        minimum = self.get_sympy_minimum(symbol)
        if minimum is not None and (lower is None or lower < minimum):
            lower = minimum if upper is None or minimum <= upper else lower
        return lower, upper

    def get_enforced_bounds(self, symbol: Expr) -> Bounds:
        """Returns the bounds of `symbol` that a guard, an assert or the caller enforces."""
        original = self.reader.symbols.get(symbol)
        if not self.exported or original not in self.env.backed_var_to_val:
            return self.get_traced_bounds(symbol)
        ranges = self._exported_ranges
        traced = self.get_traced_bounds(symbol, ranges if ranges and original in ranges else None)
        if self._declared_ranges[0] != (count := len(self.env.tracked_fakes or ())):
            self._declared_ranges = count, facts.get_declared_ranges(self.env)
        return facts.compute_exported_bounds(traced, self._declared_ranges[1].get(original))

    def override_bounds(self, ranges: Mapping[Any, Any]) -> Callable[[Expr], Bounds]:
        """Returns a bounds getter that prefers the caller's `ranges` to the enforced bounds."""
        originals = self.reader.symbols
        return lambda s: (
            self.get_traced_bounds(s, ranges)
            if originals[s] in ranges
            else self.get_enforced_bounds(s)
        )

    def create_context(self, get_bounds: Callable[[Expr], Bounds], axioms: Any = ()) -> LazyContext:
        """Returns a new context with the bounds from `get_bounds` and the sympy `axioms`."""
        lazy_context = LazyContext(get_bounds, self.get_hint, self.apply_replacements)
        lazy_context.pending = [axiom.node for axiom in map(self.read_sympy, axioms) if axiom]
        return lazy_context

    # Lifecycle of a program

    @property
    def is_lowering(self) -> bool:
        """Returns whether tracing has finished, so that nothing checks a new guard."""
        return not self._is_restoring and (self._exported_ranges is not None or self.env.frozen)

    def mark_exported(self) -> bool:
        """Marks the trace as an exported program. Returns False if it was already marked."""
        if is_new := self._exported_ranges is None:
            self._exported_ranges = dict(self.env.var_to_range)
            if not self.exported:
                self.exported = True
                self.retract_facts()
            # torch queries an input's sizes before it records their declared ranges.
            for lazy_context in (self.enforced_ranges, *self.fact_store.contexts):
                for symbol in list(lazy_context.declared):
                    lazy_context.refresh_bounds(symbol)
            self._advance_epoch()
        return is_new

    @contextmanager
    def restore_guards(self) -> Iterator[None]:
        """Treats the guards added in the block as the program's own, which loading had lost."""
        self._is_restoring = True
        self.retract_facts()
        try:
            yield
        finally:
            self._is_restoring = False
            self.retract_facts()

    @contextmanager
    def assume_axioms(self, axioms: Any) -> Iterator[None]:
        """Assumes the sympy `axioms` in the block, which compiles a variant that requires them."""
        previous = self._assumptions
        self._assumptions = previous + self.create_context(self.get_traced_bounds, axioms).pending
        self.retract_facts()
        try:
            yield
        finally:
            self._assumptions = previous
            self.retract_facts()

    def defer_guard(self, predicate: Expr) -> None:
        """Adds `predicate` to the exported program's guards, without adding it to the ShapeEnv."""
        self.deferred_guards[predicate] = None

    def bind_symbol(self, original: Any) -> None:
        """Records that a pass over the graph binds the unbacked sympy symbol `original`."""
        cached = self.read_sympy(original)
        if cached is None:
            return
        if self.fact_store.rewind_asserts(cached.node):
            self._advance_epoch()
            if self.proved_from_asserts:
                self._clear_torch_caches()
            while self.proved_from_asserts:
                self.proved_from_asserts.pop().answer = None
        self.reach_symbol(cached.node)

    def reach_symbol(self, symbol: Expr) -> None:
        """Activates the asserts that have run once the unbacked `symbol` is bound."""
        if self.fact_store.reach_symbol(symbol):
            self._advance_epoch()

    # Synchronization with the ShapeEnv

    def read_asserts(self, binding_symbols: Any) -> None:
        """Reads the new runtime asserts that torch stores under the sympy `binding_symbols`."""
        for key in binding_symbols:
            batch = self.env.deferred_runtime_asserts.get(key, ())
            for assertion in batch[self._assert_counts.get(key, 0) :]:
                if (predicate := self._read_predicate(assertion.expr)) is not None:
                    symbol = None if key is None else self.reader.read(key)
                    fact = facts.read_assert_fact(self.env, assertion, predicate, symbol)
                    self.fact_store.add_assert(fact)
                    for operand in symbols_of(predicate):
                        self._asserts_by_symbol.setdefault(operand, []).append(predicate)
                    self._advance_epoch()
            self._assert_counts[key] = len(batch)

    def _read_guards(self) -> None:
        """Adds the guards that the ShapeEnv gained since the last call to the fact store."""
        guards = self.env.guards
        for index in range(self._guard_count, len(guards)):
            is_post_export = index in self.post_export_guard_indices
            if (predicate := self._read_predicate(guards[index].expr)) is not None:
                if not (is_post_export and self._is_restoring):
                    enforcement = Enforcement.NONE if is_post_export else Enforcement.ENTRY
                    self.fact_store.add_guard(Fact(predicate, enforcement))
                    self._advance_epoch()
        self._guard_count = len(guards)

    def _read_predicate(self, expr: Any) -> Expr | None:
        """Returns the sympy `expr` as a predicate, or None if it is constant or unreadable."""
        cached = self.read_sympy(expr)
        is_fact = cached is not None and cached.node.sort == BOOL and cached.node.op != CONST
        return cached.node if cached is not None and is_fact else None

    def _rebuild_state(self) -> None:
        """Discards all derived state, and reads the facts of the ShapeEnv again."""
        self._replacements: dict[Expr, Expr] = {}
        self._guard_count = 0
        self._assert_counts: dict[Any, int] = {}
        self._asserts_by_symbol: dict[Expr, list[Expr]] = {}
        self.torch_ranges = self.create_context(self.get_traced_bounds)
        """The context of torch's own ranges alone, whether or not they are enforced."""
        self.enforced_ranges = self.create_context(self.get_enforced_bounds)
        self.sympy_assumptions = self.create_context(
            lambda symbol: (self.get_sympy_minimum(symbol), None)
        )
        """The context of sympy's sign assumptions on the symbols."""
        self.fact_store: FactStore = FactStore(
            lambda: self.create_context(self.get_enforced_bounds), self.apply_replacements
        )
        self.writer = TorchWriter(self.reader, self.enforced_ranges.compute_rough_bounds)
        for cached in self.cached_exprs.values():
            cached.current = cached
            cached.answer = cached.choice = cached.sympy_form = None
        self._invalidate_operations()
        for symbol, target in self.env.replacements.items():
            self._handle_replacement_change(symbol, None, target)
        for predicate in self._assumptions:
            self.fact_store.add_guard(Fact(predicate, Enforcement.ENTRY))
        self._read_guards()
        self.read_asserts(self.env.deferred_runtime_asserts)

    def retract_facts(self) -> None:
        """Rebuilds the state and clears torch's caches, because a fact no longer holds."""
        self._rebuild_state()
        self._clear_torch_caches()

    def _clear_torch_caches(self) -> None:
        """Clears torch's fake tensor cache and the caches of ShapeEnv's methods."""
        self.env.fake_tensor_cache.clear()
        for method in vars(ShapeEnv).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()

    def _advance_epoch(self) -> None:
        """Increments `epoch`, and clears the caches that a new fact invalidates."""
        self.epoch += 1
        self.caches.expire_tables(CacheLifetime.NEW_FACT)

    def _invalidate_operations(self) -> None:
        """Increments `epoch`, and clears the cached operations and all other caches."""
        self.epoch += 1
        self.operations.clear()
        self.caches.expire_tables(CacheLifetime.REPLACEMENT)

    def _update_current_form(self, cached: CachedExpr) -> None:
        """Sets `cached.current` to the form of `cached` after replacements."""
        node = self.apply_replacements(cached.node)
        cached.current = cached if node is cached.node else self.intern_node(node)

    def _handle_range_change(self, original: Any, old: Any, new: Any) -> None:
        """Updates the contexts after the range of `original` changed from `old` to `new`."""
        symbol = self.reader.nodes.get(original)
        if symbol is None:
            return
        if old is not None and (new is None or not new.issubset(old)):
            self.retract_facts()
            return
        self._advance_epoch()
        for lazy_context in (self.torch_ranges, self.enforced_ranges, *self.fact_store.contexts):
            lazy_context.refresh_bounds(symbol)

    def _handle_replacement_change(self, original: Any, old: Any, new: Any) -> None:
        """Updates the state after the replacement of `original` changed from `old` to `new`."""
        if new is None:
            self.retract_facts()
            return
        source, target = self.read_sympy(original), self.read_sympy(new)
        if source is None or target is None:
            return
        symbol, value = source.node, target.current.node
        if symbol.sort != INT:
            value = to_float(value)
        if old is not None and value is not source.current.node:
            self.retract_facts()
        elif old is None and value.sort == symbol.sort and symbol not in set(symbols_of(value)):
            self._replace_symbol(symbol, value)

    def _replace_symbol(self, symbol: Expr, value: Expr) -> None:
        """Substitutes `value` for `symbol` in the cached expressions and the facts."""
        self._replacements[symbol] = value
        self._invalidate_operations()
        outdated = self._dependents.get(symbol, [])
        for cached in outdated.copy():
            self._update_current_form(cached)
        for other in symbols_of(value):
            self._dependents[other] += outdated
        for lazy_context in self.fact_store.contexts:
            lazy_context.restate_facts(symbol)
        if self.get_hint(symbol) is None:
            asserts = self._asserts_by_symbol.pop(symbol, [])
            if value.op == SYMBOL and self.get_hint(value) is None:
                self.fact_store.rename_symbol(symbol, value)
                self._asserts_by_symbol.setdefault(value, []).extend(asserts)
            else:
                self.stale_asserts += asserts

    def _handle_axiom_change(self, axiom: Any, old: Any, new: Any) -> None:
        """Reads the new guards, as torch stores an `axiom` immediately after each guard.

        It ignores the values `old` and `new`.
        """
        if self.is_lowering:
            self.post_export_guard_indices.update(range(self._guard_count, len(self.env.guards)))
        self._read_guards()


def get_adapter(env: Any) -> ShapeEnvAdapter | None:
    """Returns the adapter of the ShapeEnv `env`, and creates it on first use.

    The result is None if torch validates or replays `env`, and so must observe every operation.
    """
    if type(env) is not ShapeEnv:
        return None
    table: Any = env.var_to_range
    if type(table) is ObservableDict and table.owner.env is env:
        adapter: ShapeEnvAdapter = table.owner
        return adapter
    if env._translation_validation_enabled or env.should_record_events:
        return None
    return ShapeEnvAdapter(env)


def read_expression(env: Any, expr: Any) -> CachedExpr | None:
    """Returns the `CachedExpr` of the sympy `expr` in `env`, or None if torch must handle it."""
    adapter = get_adapter(env)
    return (
        None if adapter is None or not isinstance(expr, sympy.Basic) else adapter.read_sympy(expr)
    )
