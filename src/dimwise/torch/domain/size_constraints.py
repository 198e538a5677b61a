"""Reads `constraints=`: relations between declared sizes, such as `total == cached + length`."""

from collections.abc import Iterable, Iterator

from dimwise import Expr, InputError, parse
from dimwise.expr.node import AND, BOOL, CONST, EQ, SUM, SYMBOL
from dimwise.expr.traversal import divisors_of
from dimwise.torch.domain.size_set import Point, evaluate_at_point, format_point

type Constraints = str | Expr | Iterable[str | Expr]


def read_constraints(constraints: Constraints, example: Point) -> list[Expr]:
    """Returns the conjuncts of `constraints`, each after the conditions that make it defined.

    Raises `InputError` for one that is no predicate on the sizes in `example`, or is false there.
    """
    predicates: list[Expr] = []
    for constraint in list_constraints(constraints):
        predicate = constraint if isinstance(constraint, Expr) else parse(constraint)
        if predicate.sort != BOOL:
            raise InputError(f"the constraint {constraint} is not a comparison")
        names = [symbol.name for symbol in predicate.free_symbols]
        if unknown := [name for name in names if name not in example]:
            raise InputError(
                f"the constraint {constraint} names {', '.join(unknown)}; "
                f"the declared sizes are {', '.join(example) or 'none'}"
            )
        if not evaluate_at_point(predicate, example):
            sizes = format_point({name: example[name] for name in names})
            raise InputError(f"the constraint {constraint} is false for the example ({sizes})")
        for conjunct in predicate.args if predicate.op == AND else [predicate]:
            predicates += [*(divisor != 0 for divisor in divisors_of(conjunct)), conjunct]
    return predicates


def list_constraints(constraints: Constraints) -> list[str | Expr]:
    """Returns `constraints` as a list, which has one item if it is a single constraint."""
    return [constraints] if isinstance(constraints, (str, Expr)) else list(constraints)


def solve_equation(equation: Expr, roots: Iterable[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Yields `(root, value)` for each of `roots` that `equation` determines without a division."""
    if equation.op != EQ:
        return
    difference = equation.args[0] - equation.const
    for root in roots:
        for value in (root - difference, root + difference):
            if root in set(difference.free_symbols) and root not in set(value.free_symbols):
                yield root, value


def is_linear(expression: Expr) -> bool:
    """Returns whether `expression` is a constant plus constant multiples of symbols."""
    terms = expression.args if expression.op == SUM else [expression]
    return all(term.op in (CONST, SYMBOL) for term in terms)
