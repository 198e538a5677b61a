"""The environment that a tracer holds: it makes symbols, answers branches and keeps the guards."""

import math
from _thread import RLock, get_ident
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import ContradictionError, InputError
from dimwise.expr.api import maximum
from dimwise.expr.evaluate import Point
from dimwise.expr.infix import EQUAL, NOT_EQUAL
from dimwise.expr.logic import at_least, negation
from dimwise.expr.node import BOOL, CONST, FLOAT, PARTIAL, SYMBOL, TRUE, ZERO, Expr, Value, constant
from dimwise.expr.operators import as_expr, binary, integer, truth
from dimwise.expr.printer import brief
from dimwise.index.context import Context
from dimwise.prove.declaration import Declaration
from dimwise.prove.explanation import assignments
from dimwise.prove.prover import Range
from dimwise.prove.solver import THOROUGH
from dimwise.shapes import static
from dimwise.shapes.arguments import checked_ends, checked_hint, fresh_symbol
from dimwise.shapes.conditions import Condition, caller
from dimwise.shapes.definitions import expanded, expanded_where_backed, solve_unbacked
from dimwise.shapes.domain import requirements
from dimwise.shapes.error_messages import data_dependent_error
from dimwise.shapes.guard_store import GuardStore
from dimwise.shapes.kinds import SymbolKind
from dimwise.shapes.values import MAX_REMEMBERED, Environment, SymValue

_VERSION: Final = 1
_MAX_PROTECTORS: Final = 2000
_STEPS_BEFORE_GUARDING: Final = 2000


@final
@mypyc_attr(weakrefs=True)
class ShapeEnv(Environment):
    """The symbols of one trace, and what it has come to rely on.

    With `duck_sizing`, sizes with equal hints are taken to be equal. With `specialize_zero_one`,
    a size whose hint is 0 or 1 is that constant, and any other is at least 2. `log` names a query
    file to append each question to.

    Methods take this environment's values, plain numbers, and text over its symbols.
    """

    def __init__(
        self, *, duck_sizing: bool = False, specialize_zero_one: bool = False, log: Any = None
    ) -> None:
        super().__init__()
        self.duck_sizing = duck_sizing
        self.specialize_zero_one = specialize_zero_one
        self.context = Context()
        """Every range, guard and check so far, as facts."""
        self.symbols: dict[str, SymValue] = {}
        self._ledger = GuardStore()
        self._point = Point(self._ledger.hints)
        self._size_like: set[Expr] = set()
        self._ducks: dict[int, Expr] = {}
        self._counters: dict[int, int] = {}
        self._precomputed: dict[Expr, Expr] = {}
        self._hoisted: dict[Expr, Expr] = {}
        # Precomputed sizes, and the unbacked symbols that checks have solved for.
        self._definitions: dict[Expr, Expr] = {}
        # The threads inside `suppress_guards`, once for each block.
        self._suppressing: list[int] = []
        # Held while a symbol or a condition goes into both the ledger and the context.
        self._lock = RLock()
        self._log: Any = None
        if log is not None:
            from dimwise.queries.log import QueryLog

            self._log = QueryLog(log)

    # Symbols

    def size(self, name: Any = None, hint: Any = None, *, min: Any = 0, max: Any = None) -> Any:
        """An integer input, which is `hint` in the traced run. Branching on it records a guard."""
        example = checked_hint(hint, real=False)
        with self._lock:
            return self._size(self._fresh(SymbolKind.SIZE, name), example, min, max)

    def _size(self, symbol: Expr, example: int, min: Any, max: Any) -> SymValue:
        low, high = checked_ends(symbol, min, max, example)
        if self.specialize_zero_one and 0 <= example <= 1:
            self._declare(symbol, example, example, example)
            return SymValue(self, constant(example))
        if self.specialize_zero_one and example >= 2 and (low is None or low < 2):
            low = 2
        value = self._declare(symbol, low, high, example)
        twin = self._ducks.setdefault(example, symbol) if self.duck_sizing else symbol
        if twin is symbol:
            return value
        self._record(binary(EQUAL, symbol, twin), "duck sizing")
        return self.symbols[twin.name]

    def backed_float(
        self, name: Any = None, hint: Any = None, *, min: Any = None, max: Any = None
    ) -> Any:
        """A float input, which is `hint` in the traced run."""
        example = checked_hint(hint, real=True)
        with self._lock:
            symbol = self._fresh(SymbolKind.FLOAT, name)
            low, high = checked_ends(symbol, min, max, example)
            return self._declare(symbol, low, high, example)

    def unbacked(
        self, name: Any = None, *, min: Any = None, max: Any = None, size_like: bool = False
    ) -> Any:
        """An integer that depends on data. Its ends, which may be symbolic, are runtime asserts."""
        if size_like:
            min = 0 if min is None else maximum(min, 0)
        with self._lock:
            value = self._unbacked(self._fresh(SymbolKind.UNBACKED_INT, name), min, max)
        if size_like:
            self._size_like.add(value.expr)
        return value

    def unbacked_float(self, name: Any = None, *, min: Any = None, max: Any = None) -> Any:
        """A float that depends on data."""
        with self._lock:
            return self._unbacked(self._fresh(SymbolKind.UNBACKED_FLOAT, name), min, max)

    def _unbacked(self, symbol: Expr, min: Any, max: Any) -> SymValue:
        symbolic_min, symbolic_max = isinstance(min, Value), isinstance(max, Value)
        if (symbolic_min or symbolic_max) and min is not None and max is not None:
            self.check(min <= max, f"the range of {symbol.name}")
        low, high = checked_ends(
            symbol, None if symbolic_min else min, None if symbolic_max else max, None
        )
        value = self._declare(symbol, low, high, None)
        if symbolic_min:
            self.check(value >= min, "declared range")
        if symbolic_max:
            self.check(value <= max, "declared range")
        return value

    def _fresh(self, kind: SymbolKind, name: Any) -> Expr:
        return fresh_symbol(kind, name, self.context.prover.symbols, self._counters)

    def _declare(self, symbol: Expr, low: Any, high: Any, hint: Any) -> SymValue:
        declaration = Declaration(symbol, low, high, hint)
        self.context.prover.declare(declaration)
        filename, line = caller()
        self._ledger.declare(declaration, filename, line)
        value = self.symbols[symbol.name] = SymValue(self, symbol)
        return value

    def value(self, value: object) -> Any:
        """An expression, a number or text, as a value of this environment."""
        return SymValue(self, self._node(value))

    def _node(self, value: object) -> Expr:
        if isinstance(value, SymValue):
            value._require_env(self)
            return value.expr
        return self.context.prover.expr(value)

    def _resolved(self, value: object) -> Expr:
        return expanded(self._node(value), self._definitions)

    # Precomputed sizes

    def precompute(self, value: object) -> Any:
        """A symbol, `ps0` and so on, that stands for an expression; always the same one."""
        e = integer(expanded(self._node(value), self._precomputed))
        if e.op == CONST or e.op == SYMBOL:
            return SymValue(self, e)
        with self._lock:
            symbol = self._hoisted.get(e)
            if symbol is None:
                self._ledger.require_declared(e)
                symbol = self.context.declare(self._fresh(SymbolKind.PRECOMPUTED_SIZE, None))
                self._hoisted[e] = symbol
                self._precomputed[symbol] = self._definitions[symbol] = e
                self.symbols[symbol.name] = SymValue(self, symbol)
        return self.symbols[symbol.name]

    @property
    def precomputed(self) -> dict[str, Expr]:
        """What each precomputed size stands for, by name."""
        return {symbol.name: e for symbol, e in self._precomputed.items()}

    def expand(self, value: object) -> Any:
        """The value with its precomputed sizes written out again."""
        return SymValue(self, expanded(self._node(value), self._precomputed))

    # Questions that record nothing

    def _asking(self, kind: str, e: Expr, *, size_oblivious: bool = False) -> None:
        if self._log is not None and e.op != CONST:
            filename, line = caller()
            keys = {"size_oblivious": size_oblivious, "source": f"{filename}:{line}"}
            self._log.record(self.context, kind, e, self._size_like, **keys)

    def statically_known_true(self, claim: object) -> bool:
        """Whether the facts prove the claim. False says nothing."""
        if isinstance(claim, SymValue) and claim._env is self and claim._truth is not None:
            return claim._truth
        p = truth(self._resolved(claim))
        self._asking("decide", p)
        return self.context.proves(p)

    def evaluate_static(
        self, value: object, *, size_oblivious: bool = False, unbacked_only: bool = False
    ) -> Any:
        """The Python value that the facts give, or None.

        `size_oblivious` takes size-like symbols to be from 2 to 2**48. `unbacked_only` uses only
        what is known of unbacked symbols, and gives a symbolic value if just backed ones remain.
        """
        e, ctx = self._resolved(value), self.context
        if unbacked_only:
            ctx = static.restricted(ctx, e, self._ledger.unbacked)
        else:
            self._asking("decide" if e.sort == BOOL else "bounds", e, size_oblivious=size_oblivious)
        if size_oblivious:
            e = static.evaluated_obliviously(ctx, e, self._size_like)
        else:
            e = static.evaluated(ctx, e)
        if e.op == CONST:
            return e.constant()
        return SymValue(self, e) if unbacked_only and self._ledger.is_backed(e) else None

    def bounds(self, value: object) -> Range:
        """The tightest range found from all the facts."""
        e = self._resolved(value)
        self._asking("bounds", e)
        return self.context.bounds(e)

    def simplify(self, value: object) -> Any:
        """An equal value under the facts, with solved equalities applied."""
        e = self._resolved(value)
        self._asking("simplify", e)
        # The prover may solve for a backed symbol in terms of unbacked ones, which loses its hint.
        e = self.context.simplify(
            expanded_where_backed(e, self.context.prover.solved, self._ledger)
        )
        return SymValue(self, expanded(e, self._definitions))

    def hint(self, value: object) -> Any:
        """The value in the traced run; None if it depends on data."""
        e = self._backed_form(self._resolved(value))
        return None if e is None else self._at_hints(e)

    def _backed_form(self, e: Expr) -> Expr | None:
        """An equal expression that has a hint."""
        if not self._ledger.is_backed(e):
            self._asking("decide" if e.sort == BOOL else "bounds", e)
            e = expanded(static.evaluated(self.context, e), self._definitions)
            if not self._ledger.is_backed(e):
                return None
        return e

    def _at_hints(self, e: Expr) -> Any:
        if len(self._point.computed) > MAX_REMEMBERED:
            self._point.computed.clear()
        return self._point.value(e)

    # Branches

    def _branch(self, value: SymValue, *, otherwise: bool | None) -> bool:
        """What `bool(value)` does. `otherwise` is the answer if it depends on data."""
        claim = truth(self._resolved(value))
        p = self._backed_form(claim)
        if p is None:
            if otherwise is None:
                raise data_dependent_error(self.context, claim, self._size_like, needs_value=False)
            return otherwise
        outcome: bool = self._at_hints(p)
        if self._guard(p if outcome else negation(p)):
            value._truth = outcome
        return outcome

    def _specialize(self, value: SymValue) -> Any:
        """The hint, under a guard that the value equals it: what `int()` and `float()` do."""
        if value.expr.sort == BOOL:
            return bool(value)
        wanted = self._resolved(value)
        e = self._backed_form(wanted)
        if e is None:
            raise data_dependent_error(self.context, wanted, self._size_like, needs_value=True)
        result = self._at_hints(e)
        is_nan = e.sort == FLOAT and math.isnan(result)
        if e.sort == FLOAT and e.op != CONST and result == 0 and not self._is_suppressed():
            filename, line = caller()
            zero = Condition(binary(EQUAL, e, ZERO), filename, line, f"the sign of {result}")
            self._ledger.zeros.setdefault(e, (math.copysign(1.0, result), zero))
        if self._guard(binary(NOT_EQUAL, e, e) if is_nan else binary(EQUAL, e, as_expr(result))):
            value._concrete = result
        return result

    def _guard(self, p: Expr) -> bool:
        """Relies on a predicate that holds at the hints. Returns whether it now holds for good."""
        self._asking("decide", p)
        # The facts of a scope that the caller opened on the context will end with it.
        in_scope = self.context.prover.in_scope
        # Pruning tries harder, but from ranges and guards alone.
        steps = THOROUGH if in_scope or self._ledger.asserts else _STEPS_BEFORE_GUARDING
        if not self.context.prover.proves(p, steps=steps):
            if self._is_suppressed():
                return False
            self._record(p, "")
        return not in_scope

    def _record(self, p: Expr, message: str) -> None:
        filename, line = caller()
        guard = Condition(p, filename, line, message)
        self._rely_on(guard, "the traced run fails a check", is_guard=True)

    def _rely_on(self, condition: Condition, note: str, *, is_guard: bool) -> None:
        with self._lock:
            records = self._ledger.recorded if is_guard else self._ledger.asserts
            # Recorded first, so that an interrupt never leaves a fact that nothing enforces.
            records.append(condition)
            try:
                self.context.assume(condition.expr, check=not is_guard)
            except ContradictionError as error:
                records.pop()
                raise _noted(error, note) from None

    def _require(self, p: Expr, note: str) -> bool:
        """Whether an operation's precondition holds: by a guard, or else by a runtime assert."""
        resolved = expanded(p, self._definitions)
        backed = self._backed_form(resolved)
        if backed is None:
            # Symbols from elsewhere, such as loop variables, are no inputs of the program.
            if not self._is_suppressed() and self._ledger.undeclared(resolved) is None:
                self.check(p, note)
            return True
        outcome: bool = self._at_hints(backed)
        self._guard(backed if outcome else negation(backed))
        return outcome

    def _is_suppressed(self) -> bool:
        return len(self._suppressing) > 0 and get_ident() in self._suppressing

    def _is_recording(self) -> bool:
        return not self._is_suppressed() and not self.context.prover.in_scope

    def _branch_or(self, claim: object, *, otherwise: bool | None) -> bool:
        value = claim if isinstance(claim, SymValue) else SymValue(self, self._node(claim))
        value._require_env(self)
        return self._branch(value, otherwise=otherwise) if value._truth is None else value._truth

    def guard_or_false(self, claim: object) -> bool:
        """As `bool()`, but False where that would depend on data."""
        return self._branch_or(claim, otherwise=False)

    def guard_or_true(self, claim: object) -> bool:
        """As `bool()`, but True where that would depend on data."""
        return self._branch_or(claim, otherwise=True)

    def guard_size_oblivious(self, claim: object) -> bool:
        """As `bool()`, but taking size-like unbacked symbols to be from 2 to 2**48."""
        p = truth(self._resolved(claim))
        if not self._ledger.is_backed(p):
            self._asking("decide", p, size_oblivious=True)
            narrowed = static.evaluated_obliviously(self.context, p, self._size_like)
            if self._ledger.is_backed(narrowed):
                return self._branch_or(narrowed, otherwise=None)
        return self._branch_or(claim, otherwise=None)

    @contextmanager
    def suppress_guards(self) -> Iterator[None]:
        """A block in which branches follow the hints, and leave no guard or fact behind."""
        thread = get_ident()
        self._suppressing.append(thread)
        try:
            yield
        finally:
            self._suppressing.remove(thread)

    # Runtime asserts

    def check(self, claim: object, message: str = "") -> None:
        """Records a runtime assert, which is a fact from here on.

        If the facts or the hints rule it out, it raises `ContradictionError` and changes nothing.
        """
        p = truth(expanded(self._node(claim), self._precomputed))
        self._ledger.require_declared(p)
        prover = self.context.prover
        # What a scope makes true ends with it, while a check holds from here on.
        if p is not TRUE and (prover.in_scope or not prover.decide_by_ranges(p)):
            self._require_true_at_hints(expanded(p, self._definitions), message)
            filename, line = caller()
            condition = Condition(p, filename, line, message, self._testable_after(p))
            self._rely_on(condition, message, is_guard=False)
        with self._lock:
            solve_unbacked(p, self._ledger, self._definitions)

    def _require_true_at_hints(self, p: Expr, note: str) -> None:
        if p.op != CONST and self._ledger.is_backed(p) and not self._at_hints(p):
            point = assignments({s.name: self._ledger.hints[s] for s in p.free_symbols})
            problem = f"{brief(p)} is false in the traced run, at {point}"
            raise _noted(ContradictionError(problem, (p,)), note)

    def _testable_after(self, p: Expr) -> Expr | None:
        """An assert that divides also waits for those that keep its divisor from 0."""
        needs = [p]
        if p.flags & PARTIAL and not self._ledger.is_backed(p):
            for requirement in requirements(p):
                if self.context.proves(requirement):
                    needs += self.context.prover.related_facts(requirement, _MAX_PROTECTORS)
        return self._ledger.newest_unbacked(needs)

    def check_is_size(self, value: object) -> None:
        """Checks that a value is not negative. An unbacked symbol becomes size-like."""
        e = integer(self._node(value))
        self.check(at_least(e, 0), "a size")
        for symbol in (e, expanded(e, self._definitions)):
            if symbol in self._ledger.unbacked:
                self._size_like.add(symbol)

    # What the trace relies on

    @property
    def guards(self) -> list[Condition]:
        """The guards, without any that the others and the declared ranges imply."""
        with self._lock:
            return self._ledger.guards()

    @property
    def runtime_asserts(self) -> list[Condition]:
        """The checks and unbacked ranges, ordered by the `symbol` that makes each testable."""
        return self._ledger.runtime_asserts()

    def compile_guards(self) -> Any:
        """A function of the backed symbols that tells whether the trace, so far, is valid for them.

        Its `failed` attribute takes the same arguments, and gives the first condition that fails.
        """
        from dimwise.shapes.compiling import compile_conditions

        ledger = self._ledger
        with self._lock:
            return compile_conditions(list(ledger.hints), ledger.entry_conditions(), ledger.zeros)

    def __reduce__(self) -> Any:
        ledger = self._ledger
        state = {
            "version": _VERSION,
            "duck_sizing": self.duck_sizing,
            "specialize_zero_one": self.specialize_zero_one,
            "context": self.context,
            **ledger.state(),
            "size_like": [symbol for symbol in ledger.unbacked if symbol in self._size_like],
            "ducks": list(self._ducks.items()),
            "precomputed": list(self._precomputed.items()),
            "definitions": list(self._definitions.items()),
        }
        return ShapeEnv, (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise InputError(f"this ShapeEnv has format {state['version']}; upgrade dimwise")
        self.duck_sizing = state["duck_sizing"]
        self.specialize_zero_one = state["specialize_zero_one"]
        self.context = state["context"]
        self._ledger.restore(state)
        self._size_like = set(state["size_like"])
        self._ducks = dict(state["ducks"])
        self._precomputed = dict(state["precomputed"])
        self._hoisted = {e: symbol for symbol, e in self._precomputed.items()}
        self._definitions = dict(state["definitions"])
        self.symbols = {name: SymValue(self, e) for name, e in self.context.prover.symbols.items()}

    def __copy__(self) -> Any:
        import copy

        return copy.deepcopy(self)  # two environments must never share their facts


def _noted(error: ContradictionError, note: str) -> ContradictionError:
    return ContradictionError(f"{note}: {error}", error.facts) if note else error
