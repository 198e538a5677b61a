"""Finds one expression for a size that each arm of a conditional computes in its own way."""

from collections.abc import Sequence

import dimwise as dw
from dimwise import Expr
from dimwise.expr.logic import all_of, any_of, negation
from dimwise.expr.node import AND, INT, MOD
from dimwise.expr.traversal import postorder
from dimwise.torch.exporter.ir.arithmetic import select_size
from dimwise.torch.exporter.ir.integer_conditions import restate_in_integers
from dimwise.torch.exporter.ir.nodes import Block
from dimwise.torch.exporter.ir.scopes import Scope

type Column = Sequence[tuple[Block, Expr]]
"""Arms, each with its own expression."""


def find_common_size(column: Column) -> Expr | None:
    """Returns an expression that is proved to equal each one of `column` in its arm, or None.

    It also tries the forms of a pad, a broadcast and a crop. For `4 - n % 4` where
    `n % 4 != 0`, and 0 elsewhere, it finds `(4 - n % 4) % 4`.
    """
    own = list(dict.fromkeys(size for _, size in column))
    if len(own) == 1:
        return own[0]
    if any(size.sort != own[0].sort or not arm.scope.has_symbols(size) for arm, size in column):
        return None
    candidates = list(own)
    if own[0].sort == INT:
        conditions = [arm.condition for arm, _ in column]
        moduli = [part.args[1] for part in postorder(own + conditions) if part.op == MOD]
        candidates += [size % modulus for size in own for modulus in moduli]
        candidates += [
            (size + m - 1) // m * m for size in own for m in moduli if not m.free_symbols
        ]
        candidates += [dw.max(own), dw.min(own)]
    for candidate in candidates:
        if all(arm.scope.can_prove_equal(candidate, size) for arm, size in column):
            return candidate
    return None


def unify_sizes(column: Column, scope: Scope) -> Expr | None:
    """As `find_common_size`, or else arithmetic on the conditions of the arms within `scope`."""
    if (common := find_common_size(column)) is not None:
        return common
    first = column[0][1]
    if any(size.sort != INT or not scope.has_symbols(size) for _, size in column):
        return None
    if not all(scope.has_symbols(arm.condition) for arm, _ in column):
        return None
    same = [arm for arm, size in column if arm.scope.can_prove_equal(first, size)] or [column[0][0]]
    rest = [(arm, size) for arm, size in column if arm not in same]
    if (other := unify_sizes(rest, scope)) is None:
        return None
    return select_size(
        find_separating_test(same, [arm for arm, _ in rest], scope), first, other, scope
    )


def find_separating_test(
    included: Sequence[Block], excluded: Sequence[Block], scope: Scope
) -> Expr:
    """Returns a short predicate in `scope` that holds in `included`, and not in `excluded`."""

    def list_facts(arm: Block) -> list[Expr]:
        """Returns the conjuncts of the condition of `arm`."""
        return arm.condition.args if arm.condition.op == AND else [arm.condition]

    for arm in [*included, *excluded]:
        for fact in list_facts(arm):
            test = fact if arm in included else negation(fact)
            if all(other.scope.can_prove(test) for other in included):
                if all(other.scope.can_prove(negation(test)) for other in excluded):
                    return restate_in_integers(test, scope)
    cases: list[Expr] = []
    for arm in included:
        if not arm.scope.can_prove(any_of(cases)):
            required: list[Expr] = []
            for other in excluded:
                refuted = [
                    fact for fact in list_facts(arm) if other.scope.can_prove(negation(fact))
                ]
                required += refuted[:1] or list_facts(arm)
            cases.append(all_of(required))
    return restate_in_integers(any_of(cases), scope)
