"""What tracing a model yields."""

from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from dimwise import Expr
from dimwise.expr.logic import all_of
from dimwise.torch.domain.size_set import Point
from dimwise.torch.domain.worklist import Guard, Uncovered
from dimwise.torch.exporter.ir.nodes import Block, Value
from dimwise.torch.exporter.ir.scopes import Scope


@dataclass
class ProgramTemplate:
    """torch's program for the trace. Unless the trace `is_plain`, it has inputs and no body."""

    program: ExportedProgram
    input_names: dict[Value, str]
    root_meta: dict[str, Any]
    """The metadata for a node that belongs to no line of the model."""


@dataclass(eq=False)
class TracedPath:
    """What the model does at `point`, and so in all of `scope`, where `guards` hold."""

    point: Point
    guards: list[Guard]
    scope: Scope
    error: BaseException | None
    block: Block | None = None
    out_spec: Any = None
    data_branch: str = ""
    """The line of the last branch on data before `error`."""
    caught_errors: list[tuple[Point, Exception]] = field(default_factory=list)

    @property
    def condition(self) -> Expr:
        """The conjunction of the guards."""
        return all_of([guard.predicate for guard in self.guards])


@dataclass
class Exploration:
    """The disjoint paths through a whole model. Each has its joined branches."""

    paths: list[TracedPath] = field(default_factory=list)
    refusals: list[TracedPath] = field(default_factory=list)
    """Where the model itself raises."""
    uncovered: list[Uncovered] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why those were left."""
    cause: BaseException | None = None
    block: Block | None = None
    """All paths as one; None if their outputs differ, as `difference` describes."""
    difference: str = ""
    branches: list[tuple[Scope, list[Expr], tuple[str, ...]]] = field(default_factory=list)
    """For each joined branch on sizes: where it runs, the conditions of its arms, and its lines."""
    data_branches: dict[Any, str] = field(default_factory=dict)
    """The line of each branch on data, by its location."""
    loop_lines: list[str] = field(default_factory=list)
    template: ProgramTemplate | None = None
    plain_symbols: Any = None
    """If one run of the model covered all sizes, the symbols of the template's complete program."""
    tying_equations: list[Expr] = field(default_factory=list)
