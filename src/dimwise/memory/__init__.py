"""Plans one arena for buffers with known lifetimes and bounded sizes."""

from dimwise.memory.buffers import Buffer, CapacityError, InvalidPlanError, Plan
from dimwise.memory.planner import DEFAULT_BUDGET, plan
from dimwise.memory.plotting import plot
from dimwise.memory.verifier import verify

__all__ = [
    "DEFAULT_BUDGET",
    "Buffer",
    "CapacityError",
    "InvalidPlanError",
    "Plan",
    "plan",
    "plot",
    "verify",
]
