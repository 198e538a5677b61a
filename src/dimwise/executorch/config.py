"""Builds the `ExecutorchBackendConfig` that uses dimwise's passes."""

import copy
import dataclasses
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

from dimwise.errors import SortError
from dimwise.executorch.loops import LoopPass
from dimwise.executorch.planning import MemoryPlanner
from dimwise.executorch.remainders import FloorRemainderPass
from dimwise.executorch.shapes import UpperBoundShapePass
from dimwise.memory import DEFAULT_BUDGET


def backend_config(
    base: ExecutorchBackendConfig | None = None, *, budget: int = DEFAULT_BUDGET, **options: Any
) -> ExecutorchBackendConfig:
    """Returns a config for `to_executorch` that bounds dims and plans memory with dimwise.

    Everything else comes from `base` and `options`, the settings of their `memory_planning_pass`
    included. `base` is not modified. Each arena gets `budget` search steps.
    """
    config = dataclasses.replace(base or ExecutorchBackendConfig(), **options)
    base_planning = config.memory_planning_pass
    if isinstance(base_planning, dict):
        # Methods that share a pass must keep sharing it: it holds their common mutable buffers.
        copies = {
            id(method_pass): _copy_with_planner(method_pass, budget)
            for method_pass in base_planning.values()
        }
        planning = _PassesByMethod(
            {name: copies[id(method_pass)] for name, method_pass in base_planning.items()}
        )
        planning.default_pass = _copy_with_planner(MemoryPlanningPass(), budget)
    else:
        planning = _copy_with_planner(base_planning, budget)
    return dataclasses.replace(
        config,
        passes=[*config.passes, LoopPass(), FloorRemainderPass()],
        sym_shape_eval_pass=UpperBoundShapePass(),
        memory_planning_pass=planning,
    )


class _PassesByMethod(dict[str, Any]):
    """Passes by method name. ExecuTorch would give a method that is not listed its own planner."""

    default_pass: Any

    def get(self, name: str, default: Any = None, /) -> Any:
        """Returns the pass for the method `name`, or `default_pass`; `default` is ignored."""
        return super().get(name, self.default_pass)


def _copy_with_planner(planning_pass: Any, budget: int) -> Any:
    """Returns a copy of `planning_pass` with fresh state and a `MemoryPlanner(budget)`."""
    if not isinstance(planning_pass, MemoryPlanningPass):
        raise SortError(
            f"memory_planning_pass must be a MemoryPlanningPass, not {type(planning_pass).__name__}"
        )
    copied_pass = copy.copy(planning_pass)
    copied_pass.state = type(planning_pass.state)()
    copied_pass.memory_planning_algo = MemoryPlanner(budget)
    return copied_pass
