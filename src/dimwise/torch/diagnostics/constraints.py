"""The guards of a trace, as predicates with their source lines."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from dimwise.errors import DimwiseError
from dimwise.expr.node import AND, TRUE, Expr
from dimwise.torch.diagnostics.source_lines import SourceLine, get_source_line
from dimwise.torch.shape_env.snapshot import ShapeEnvSnapshot

type Location = SourceLine | str | None
"""A line of the model, or its text as `file.py:12: text`; None if unknown."""


class Constraint(NamedTuple):
    """A predicate on sizes, and the line of the model that requires it."""

    predicate: Expr
    line: Location = None


def collect_constraints(snapshot: ShapeEnvSnapshot) -> list[Constraint]:
    """Returns one constraint for each conjunct of each readable guard in `snapshot`."""
    return [
        Constraint(conjunct, get_source_line(guard.location))
        for guard in snapshot.guards
        if (predicate := guard.predicate) is not None
        for conjunct in (predicate.args if predicate.op == AND else [predicate])
    ]


def substitute_constraints(
    constraints: list[Constraint], values: Mapping[Expr, Expr | int]
) -> list[Constraint]:
    """Returns `constraints` with `values` substituted, less duplicate, true and undefined ones."""
    lines: dict[Expr, Location] = {}
    for predicate, line in constraints:
        with suppress(DimwiseError):
            if substitution := {s: values[s] for s in predicate.free_symbols if s in values}:
                predicate = predicate.substitute(substitution)
            if predicate is not TRUE:
                lines[predicate] = lines.get(predicate) or line
    return [Constraint(*item) for item in lines.items()]
