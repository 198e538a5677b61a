"""Finds the largest set of sizes around an example that satisfies guards and that Dims can express.

A Dim is a range, or `factor * root + offset`. Guards that relate several sizes in other ways stay
guards, which torch accepts.

Worked example: `a` is declared in [3, 40] with example 8, and `b` in [5, 30] with example 16. The
constraints are `b == 2*a` and `a % 4 == 0`.

1. Unify: `b == 2*a` eliminates `b`, whose range becomes the constraints `2*a >= 5`, `2*a <= 30`.
2. Narrow: all three constraints are now on `a` alone. Around 8, step 1 reaches only 8, and step 4
   reaches 4, 8 and 12. So `a` is replaced by `4*_a`, with a new root `_a` in [1, 3].
3. No constraint is left. The result is `a = 4*_a` and `b = 8*_a`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple

from dimwise import Context, parse
from dimwise.errors import DimwiseError
from dimwise.expr.node import CALL, DIV, EQ, MAX, MIN, MOD, SUM, SYMBOL, Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.traversal import postorder
from dimwise.program.constraints import merge_inequalities
from dimwise.program.limits import MAX_SIZE
from dimwise.torch.diagnostics.constraints import Constraint, substitute_constraints

_MAX_STEP = 1024
_CANDIDATE_STEP_COUNT = 8
_SCAN_LENGTH = 64


@dataclass(frozen=True)
class Variable:
    """An independent size with its declared range. An `upper` of `MAX_SIZE` means unbounded."""

    name: str
    example: int
    lower: int = 0
    upper: int = MAX_SIZE
    is_named: bool = True
    """Whether it is a named `Dim`, and not `Dim.AUTO` or `Dim.DYNAMIC`."""

    @property
    def traced_lower(self) -> int:
        """The lower bound in a trace: torch assumes at least 2, unless the example is smaller."""
        return max(self.lower, min(2, self.example))

    @property
    def finite_upper(self) -> int | None:
        """The upper bound, or None if there is none."""
        return None if self.upper == MAX_SIZE else self.upper


def create_context(variables: Mapping[Expr, Variable]) -> Context:
    """Returns a context that declares `variables` with the ranges that torch traces with."""
    context = Context()
    for symbol, variable in variables.items():
        context.declare(symbol, variable.traced_lower, variable.finite_upper, variable.example)
    return context


class DimSolver:
    """Solves constraints for Dims, on construction.

    Attributes:
        roots: The variables that are still free, and new ones, each with its final range.
        values: Each given variable as an expression of the roots.
        reasons: For each given variable that lost values, the constraints that excluded them.
        remaining: The constraints on several roots, which their ranges do not imply.
        introduced: Each new root as an expression of the variable that it replaces.
    """

    def __init__(
        self,
        variables: Mapping[Expr, Variable],
        constraints: list[Constraint],
        replacements: dict[Expr, Expr],
    ) -> None:
        """Solves `constraints` on `variables`, some of which torch has `replacements` for."""
        self.roots = dict(variables)
        self.values = {symbol: symbol for symbol in variables}
        self.reasons: dict[Expr, list[Constraint]] = {}
        merged = merge_inequalities(dict(substitute_constraints(constraints, {})))
        self.remaining = [Constraint(*item) for item in merged.items()]
        self.introduced: dict[Expr, Expr] = {}
        self._replacements = list(replacements.items())
        while (
            self._unify_roots()
            or self._narrow_root()
            or self._remove_clamp()
            or self._apply_replacement()
        ):
            pass
        context = create_context(self.roots)
        self._implied = [c for c in self.remaining if context.proves(c.predicate)]
        self.remaining = [c for c in self.remaining if not context.proves(c.predicate)]

    def exclude_small_sizes(self) -> None:
        """Raises the minimum of each root in a constraint that only the traced ranges imply.

        torch proves `a + b > 2` from `a >= 2` and `b >= 2`, so both must start at 2.
        """
        context = Context()
        for symbol, variable in self.roots.items():
            context.declare(symbol, variable.lower, variable.finite_upper, variable.example)
        for predicate, _ in self._implied:
            for root in () if context.proves(predicate) else predicate.free_symbols:
                self.roots[root] = replace(self.roots[root], lower=self.roots[root].traced_lower)

    def _eliminate_root(self, root: Expr, value: Expr | int) -> None:
        """Substitutes `value` for `root` in the values and the remaining constraints."""
        del self.roots[root]
        for symbol, expression in self.values.items():
            if _has_symbol(expression, root):
                self.values[symbol] = expression.substitute({root: as_expr(value)})
        self.remaining = substitute_constraints(self.remaining, {root: value})

    def _record_reasons(self, root: Expr, constraints: list[Constraint]) -> None:
        """Adds `constraints` to the reasons of each variable that depends on `root`."""
        for symbol, value in self.values.items():
            if constraints and _has_symbol(value, root):
                self.reasons.setdefault(symbol, []).extend(constraints)

    def _unify_roots(self) -> bool:
        """Eliminates `a` by one constraint `a == k*b + c`, and returns whether there was one."""
        for constraint in self.remaining:
            predicate, roots = constraint.predicate, self.roots
            if predicate.op != EQ or (side := predicate.args[0]).op != SUM or len(side.args) != 2:
                continue
            if any(term.op != SYMBOL for term in side.args) or side.coefs[0] * side.coefs[1] > 0:
                continue
            weights = {symbol: abs(weight) for symbol, weight in zip(side.args, side.coefs)}
            order = {symbol: index for index, symbol in enumerate(roots)}
            kept, eliminated = sorted(
                weights,
                key=lambda s: (-weights[s], roots[s].example, not roots[s].is_named, order[s]),
            )
            if weights[eliminated] == 1:
                variable = roots[eliminated]
                self._record_reasons(eliminated, [constraint])
                self.remaining.append(Constraint(eliminated >= variable.lower))
                if variable.upper < MAX_SIZE:
                    self.remaining.append(Constraint(eliminated <= variable.upper))
                value = weights[kept] * (kept - roots[kept].example) + variable.example
                self._eliminate_root(eliminated, value)
                return True
        return False

    def _remove_clamp(self) -> bool:
        """Simplifies one equation whose `min` or `max` the ranges decide, so that it can unify.

        Returns whether there was one.
        """
        context = create_context(self.roots)
        for index, (predicate, line) in enumerate(self.remaining):
            if predicate.op == EQ and _has_operator(predicate, MIN, MAX):
                simplified = context.simplify(predicate)
                if simplified.op == EQ and not _has_operator(simplified, MIN, MAX):
                    self.remaining[index] = Constraint(simplified, line)
                    return True
        return False

    def _apply_replacement(self) -> bool:
        """Applies one of torch's replacements that no Dim can express; returns whether it did."""
        while self._replacements:
            symbol, replacement = self._replacements.pop(0)
            value = replacement.substitute({s: self.values[s] for s in replacement.free_symbols})
            if symbol in self.roots and not _has_symbol(value, symbol):
                satisfied = [
                    c for c in self.remaining if not substitute_constraints([c], {symbol: value})
                ]
                self._record_reasons(symbol, satisfied[:1] or [Constraint(symbol == value)])
                self._eliminate_root(symbol, value)
                return True
        return False

    def _narrow_root(self) -> bool:
        """Solves the univariate constraints on one root, and returns whether there were any."""
        univariate = [c for c in self.remaining if len(c.predicate.free_symbols) == 1]
        if not univariate:
            return False
        (root,) = univariate[0].predicate.free_symbols
        constraints = [c for c in univariate if c.predicate.free_symbols[0] is root]
        predicates = {constraint.predicate for constraint in constraints}
        self.remaining = [c for c in self.remaining if c.predicate not in predicates]
        variable = self.roots[root]
        solver = _UnivariateSolver(root, variable, constraints)
        step, lower, upper = progression = solver.find_best_progression()
        self._record_reasons(root, solver.find_limiting_constraints(progression))
        if lower == upper:
            self._eliminate_root(root, lower)
        elif step == 1:
            self.roots[root] = replace(variable, lower=lower, upper=upper)
        else:
            # torch specializes a root whose example is 0 or 1, so the example must be at least 2.
            example = max(2, variable.example // step)
            offset = variable.example - step * example
            new_lower = (lower - offset) // step
            new_upper = MAX_SIZE if upper + step > MAX_SIZE else (upper - offset) // step
            new_root = parse(f"{root.name}_")
            self.roots[new_root] = Variable(
                f"_{variable.name}", example, new_lower, new_upper, variable.is_named
            )
            self.introduced[new_root] = (root - offset) // step
            self._eliminate_root(root, step * new_root + offset)
        return True


def _has_symbol(expression: Expr, symbol: Expr) -> bool:
    """Returns whether `symbol` occurs in `expression`."""
    return any(free_symbol is symbol for free_symbol in expression.free_symbols)


def _has_operator(expression: Expr, *operators: int) -> bool:
    """Returns whether one of `operators` occurs in `expression`."""
    return any(node.op in operators for node in postorder([expression]))


class _Progression(NamedTuple):
    """The values from `lower` to `upper` inclusive, at intervals of `step`."""

    step: int
    lower: int
    upper: int

    def compute_score(self) -> int:
        """Returns the number of steps, doubled for a contiguous range, which is more useful."""
        return (self.upper - self.lower) // self.step * (2 if self.step == 1 else 1)


class _UnivariateSolver:
    """Finds an arithmetic progression through the example on which all constraints hold."""

    def __init__(self, symbol: Expr, variable: Variable, constraints: list[Constraint]) -> None:
        """Keeps the `constraints` on `symbol` that the range of `variable` does not imply."""
        self.symbol, self.variable = symbol, variable
        context = Context()
        context.declare(symbol, variable.lower, variable.upper, None)
        self.constraints = [c for c in constraints if not context.proves(c.predicate)]

    def _is_satisfied(self, predicate: Expr, value: int) -> bool:
        """Returns whether `predicate` is defined and true at `value`."""
        try:
            return bool(predicate.evaluate({self.symbol: value}))
        except DimwiseError:
            return False

    def _find_violations(self, value: int) -> list[Constraint]:
        """Returns the constraints that fail at `value`."""
        return [c for c in self.constraints if not self._is_satisfied(c.predicate, value)]

    def _extend_progression(self, step: int) -> _Progression:
        """Returns the longest valid progression through the example with this `step`."""
        return _Progression(step, self._find_last_value(-step), self._find_last_value(step))

    def find_best_progression(self) -> _Progression:
        """Returns the progression with the highest score among a few candidate steps."""
        example = self.variable.example
        best = self._extend_progression(1)
        is_full_range = (best.lower, best.upper) == (self.variable.lower, self.variable.upper)
        is_specialized = any(c.predicate is (self.symbol == example) for c in self.constraints)
        if is_full_range or is_specialized or not self._is_periodic():
            return best  # a step that only skips one excluded value gives no useful set
        for min_step in 2, best.upper - best.lower + 2:
            steps = (
                step
                for step in range(min_step, _MAX_STEP + 1)
                if not all(map(self._find_violations, (example + step, example - step)))
            )
            for step in islice(steps, _CANDIDATE_STEP_COUNT):
                best = max(best, self._extend_progression(step), key=_Progression.compute_score)
        return best

    def _is_periodic(self) -> bool:
        """Returns whether some constraint alternates between true and false as the size grows."""
        sizes = range(self.variable.example, self.variable.example + 3 * _MAX_STEP)
        return any(
            len(list(islice(groupby(sizes, partial(self._is_satisfied, predicate)), 5))) == 5
            for predicate, _ in self.constraints
            if _has_operator(predicate, DIV, MOD, CALL)
        )

    def _find_last_value(self, step: int) -> int:
        """Returns the last value `example + k * step` up to which all constraints provably hold.

        It evaluates the first values, and finds larger `k` by proof and exponential search.
        """
        start = self.variable.example
        max_count = ((self.variable.upper if step > 0 else self.variable.lower) - start) // step
        for count in range(1, min(max_count, _SCAN_LENGTH) + 1):
            if self._find_violations(start + count * step):
                return start + (count - 1) * step
        step_count = parse("steps")
        substitution = {self.symbol: start + step_count * step}
        predicates = [predicate.substitute(substitution) for predicate, _ in self.constraints]
        proved, unproved, candidate = min(max_count, _SCAN_LENGTH), max_count + 1, max_count
        while unproved - proved > 1:
            context = Context()
            context.declare(step_count, 0, candidate, None)
            if all(map(context.proves, predicates)):
                proved = candidate
            else:
                unproved = candidate
            candidate = min(4 * proved, (proved + unproved) // 2)
        return start + proved * step

    def find_limiting_constraints(self, progression: _Progression) -> list[Constraint]:
        """Returns the constraints that exclude the declared values adjacent to `progression`."""
        step, lower, upper = progression
        adjacent = {lower - step, upper + step, *range(lower + 1, lower + min(step, _SCAN_LENGTH))}
        if step > 1:
            adjacent |= {self._find_last_value(1) + 1, self._find_last_value(-1) - 1}
        sample = range(max(0, lower - _SCAN_LENGTH), lower + _SCAN_LENGTH)

        @cache
        def count_failures(predicate: Expr) -> int:
            """Returns the number of values near the lower bound at which `predicate` fails."""
            return sum(not self._is_satisfied(predicate, value) for value in sample)

        strongest = [
            max(violations, key=lambda c: (c.line is not None, count_failures(c.predicate)))
            for value in sorted(adjacent)
            if self.variable.lower <= value <= self.variable.upper
            and (violations := self._find_violations(value))
        ]
        return substitute_constraints(strongest, {})
