"""The planner's front door: checks the input, bounds symbolic sizes, plans and verifies."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

from dimwise.errors import InputError, SortError
from dimwise.expr.node import Expr
from dimwise.index.context import Context
from dimwise.memory.arena import Arena
from dimwise.memory.budget import Budget
from dimwise.memory.buffers import Buffer, CapacityError, Plan, whole
from dimwise.memory.verifier import verify
from dimwise.shapes.errors import UnboundedError
from dimwise.shapes.sizes import eval_upper_bound, unbounded_error

DEFAULT_BUDGET = 400_000_000


def plan(
    buffers: Iterable[Buffer],
    *,
    capacity: int | None = None,
    alignment: int = 1,
    context: Context | None = None,
    budget: int = DEFAULT_BUDGET,
    progress: Callable[[int, int], object] | None = None,
) -> Plan:
    """Gives each buffer an offset in one arena, so that no two live buffers share a byte.

    Args:
        buffers: What to place. Their ids must differ.
        capacity: Return the first plan that fits these bytes, instead of looking for the smallest.
        alignment: Makes every offset a multiple of this, as well as of its buffer's alignment.
        context: Holds the facts that bound sizes which are plain expressions.
        budget: The steps after which the search gives up. The greedy orders run even with 0.
        progress: Called now and then during the search with the steps spent and the best size.

    Raises:
        CapacityError: No plan within `capacity` exists, or none was found within the budget.
    """
    alignment = _at_least(1, alignment, "the alignment")
    budget = _at_least(0, budget, "the budget")
    if capacity is not None:
        capacity = _at_least(0, capacity, "the capacity")
    concrete = tuple(_concrete(buffer, alignment, context) for buffer in buffers)
    ids = [buffer.id for buffer in concrete]
    if len(set(ids)) < len(ids):
        raise InputError(f"more than one buffer has the id {Counter(ids).most_common(1)[0][0]!r}")

    arena = Arena(concrete)

    def report(spent: int) -> None:
        if progress is not None:
            progress(min(spent, budget), arena.size())

    steps = Budget(report)
    arena.fill_greedily(capacity or 0, steps)
    if capacity is None:
        arena.minimize(steps, budget)
    else:
        arena.fit(capacity, steps, budget)

    offsets = dict(zip(ids, arena.offsets()))
    size = verify(concrete, offsets)
    best = Plan(concrete, offsets, size, arena.lower_bound, optimal=size <= arena.proved)
    if capacity is None or size <= capacity:
        return best
    if capacity < arena.lower_bound:
        verdict = f"is impossible: {arena.lower_bound:,} bytes are needed at one time"
    elif capacity < arena.floor:
        verdict = f"is impossible: a buffer that is never live still spans {arena.floor:,} bytes"
    elif capacity < arena.proved:
        verdict = "is impossible: the search ruled out every placement"
    else:
        verdict = f"was not found in {budget:,} steps, though one may exist: raise the budget"
    raise CapacityError(
        f"a plan within {capacity:,} bytes {verdict} (the best one found takes {size:,})",
        capacity < arena.proved,
        best,
    )


def _at_least(least: int, value: int, what: str) -> int:
    value = whole(value, what)
    if value < least:
        raise InputError(f"{what} must be at least {least}, not {value}")
    return value


def _concrete(buffer: Buffer, alignment: int, context: Context | None) -> Buffer:
    """`buffer` with an int for its size, and an alignment that includes the arena's."""
    if not isinstance(buffer, Buffer):
        raise SortError(f"expected a Buffer, not {buffer!r}")
    if type(buffer.size) is int and buffer.alignment % alignment == 0:
        return buffer
    size = whole(_upper_bound(buffer, context), f"the size of buffer {buffer.id!r}")
    return Buffer(
        buffer.id, buffer.lower, buffer.upper, size, math.lcm(buffer.alignment, alignment)
    )


def _upper_bound(buffer: Buffer, context: Context | None) -> Any:
    size = buffer.size
    if isinstance(size, (Number, str)):
        return size
    try:
        if not isinstance(size, Expr):
            return eval_upper_bound(size)
        facts = context or Context()
        if (upper := facts.bounds(size).upper) is None:
            raise unbounded_error(facts, size)
        return upper
    except UnboundedError as error:
        advice = ", and pass plan the context" if isinstance(size, Expr) and not context else ""
        raise UnboundedError(f"buffer {buffer.id!r}: {error}{advice}", error.symbols) from None
