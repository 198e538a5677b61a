"""The largest value of one dim at which a program's arena fits a capacity."""

from collections.abc import Callable, Sequence

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.memory.buffers import MAX_BYTES, Buffer, CapacityError, Plan
from dimwise.memory.program.lifetimes import Lifetimes
from dimwise.program.limits import MAX_SIZE

_MAX_REJECTED_VALUES = 10_000


def find_largest_size(
    lifetimes: Lifetimes,
    name: str,
    facts: Sequence[Expr],
    plan_buffers: Callable[[list[Buffer]], Plan],
) -> tuple[int, Plan]:
    """Returns the largest accepted value of the dim `name` that fits, and a plan valid up to it.

    `lifetimes` gives the buffers under `facts`, and `plan_buffers` plans them within the capacity.
    Its `CapacityError` propagates if the minimum does not fit. The search doubles the value until
    it fails, then bisects, then steps down to a value that the program accepts.
    """
    constraints, dim = lifetimes.constraints, lifetimes.constraints.get_dim(name)
    accepted = constraints.create_context([*constraints.conditions, *facts])
    lower, upper = accepted.bounds(dim)
    min_size = max(int(lower or 0), 1 if upper is None or upper >= 1 else 0)
    max_size = MAX_SIZE if upper is None else min(int(upper), MAX_BYTES)

    def plan_with_limit(value: int) -> Plan:
        """Returns a plan that is valid for every size of the dim up to `value`."""
        return plan_buffers(lifetimes.compute_buffers([*facts, dim <= value]))

    feasible, best_plan, infeasible = min_size, plan_with_limit(min_size), max_size + 1
    while infeasible - feasible > 1:
        value = min(2 * feasible + 1, (feasible + infeasible) // 2)
        try:
            feasible, best_plan = value, plan_with_limit(value)
        except CapacityError:
            infeasible = value
    with accepted.assuming(dim <= feasible):
        start = min(feasible, int(accepted.bounds(dim).upper or feasible))
    for value in range(start, max(min_size, start - _MAX_REJECTED_VALUES) - 1, -1):
        if accepted.decide(dim == value) is not False:
            return value, best_plan
    raise InputError(f"{name} fits up to {feasible}, but the program accepts no value near it")
