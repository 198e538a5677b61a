"""Checks that a program serves the declared sizes, and rejects those below their minimums."""

from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.exporter.tracing.model_errors import get_failing_line
from dimwise.torch.exporter.tracing.results import Exploration

_MAX_UNCHECKED_MINIMUM = 2
"""`ExportedProgram.module()` checks only the minimums above this one."""


def find_collapsed_size(spec: DynamicShapeSpec, exploration: Exploration) -> str | None:
    """Describes a size of `spec` that has one value on all paths of `exploration`, if any.

    `Dim.AUTO` may have one value if the model raises at all others, as for a layer's features.
    """
    for root, (lower, upper) in spec.ranges.items():
        if lower == upper or spec.inferable_roots.get(root):
            continue
        value = spec.example[root.name]
        if spec.region.can_prove(root == value):
            continue
        if all(path.scope.can_prove(root == value) for path in exploration.paths):
            lines = dict.fromkeys(
                filter(None, (get_failing_line(p.error) for p in exploration.refusals if p.error))
            )
            return (
                f"{root} is declared dynamic, but only {root}={value} runs. Declare it static, or "
                "pass make_inputs if the resized example is not a valid input. The model raises at"
                + "".join(f"\n      {line}" for line in lines or ["each other size"])
            )
    return None


def build_minimum_guards(spec: DynamicShapeSpec) -> list[str]:
    """Returns torch's guard code for each minimum in `spec` that torch would not check."""
    guards = []
    for axis, size in spec.axes.items():
        lower = spec.region.compute_bounds(size).lower
        if size.free_symbols and lower is not None and lower <= _MAX_UNCHECKED_MINIMUM:
            source = f"L['flat_args'][{axis.leaf_index}]"
            if axis.dim is None:
                guards.append(f"{source} >= {lower}")
            elif lower > 0:
                guards.append(f"{source}.size()[{axis.dim}] >= {lower}")
    return guards
