"""Finds the conditions on sizes under which a model takes each path, raises, or is not traced."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from dimwise import Expr, InputError
from dimwise.errors import LimitError
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.exporter.tracing.tracer import MakeInputs, Tracer
from dimwise.torch.install.scopes import enter_exporter
from dimwise.torch.verification.comparison import summarize_error


@dataclass
class ModelConditions:
    """Predicates on the declared sizes. `paths`, `rejected` and `untraced` partition the sizes."""

    paths: list[Expr] = field(default_factory=list)
    rejected: list[Expr] = field(default_factory=list)
    """Where the model raises."""
    untraced: list[Expr] = field(default_factory=list)
    untraced_reason: str = ""
    branches: list[tuple[Expr, Expr]] = field(default_factory=list)
    """`(path, test)` for each arm of a branch that is joined within a path."""
    data_branches: dict[Any, str] = field(default_factory=dict)
    """The line of each branch on data, by its location."""


class ConditionProbe(torch.nn.Module):
    """Wraps a model so that a trace collects its conditions, whatever the model returns."""

    def __init__(self, model: Callable[..., Any], deadline: float) -> None:
        """Wraps `model`. A trace that starts after `deadline`, a monotonic time, fails."""
        super().__init__()
        self.model, self._deadline = model, deadline

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """Calls the model with `args` and `kwargs`, and discards its outputs."""
        if torch.compiler.is_exporting() and time.monotonic() > self._deadline:
            raise LimitError("the timeout expired")
        self.model(*args, **kwargs)


def find_model_conditions(
    probe: ConditionProbe, spec: DynamicShapeSpec, make_inputs: MakeInputs
) -> ModelConditions:
    """Returns the conditions of the model in `probe` over `spec`, traced with `make_inputs`.

    Tracing unifies the sizes of `Dim.AUTO` in `spec` that an operator requires to be equal.
    """
    with enter_exporter():
        try:
            exploration = Tracer(probe, spec, make_inputs, needs_program=False).explore_sizes()
        except Exception as error:
            if type(error) is InputError:
                raise
            reason = f"torch cannot trace the example ({summarize_error(error)})"
            return ModelConditions(untraced=[spec.region.condition], untraced_reason=reason)
    return ModelConditions(
        [path.scope.condition for path in exploration.paths],
        [path.scope.condition for path in exploration.refusals],
        [region.condition for region in exploration.uncovered],
        "; and ".join(exploration.reasons),
        [(scope.condition, test) for scope, tests, _ in exploration.branches for test in tests],
        exploration.data_branches,
    )
