"""Turns the conditions of a trace into one Python function."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from dimwise.emit.api import to_function
from dimwise.expr.logic import all_of
from dimwise.expr.node import PARTIAL, Expr
from dimwise.shapes.conditions import Condition


def compile_conditions(
    parameters: list[Expr], conditions: list[Condition], zeros: dict[Expr, tuple[float, Condition]]
) -> Any:
    """A function that tests them all, with an attribute `failed` that finds the first to fail."""
    # Those that cannot divide by zero go first, as they may protect the others.
    ordered = sorted(conditions, key=lambda condition: condition.expr.flags & PARTIAL)

    def test_of(p: Expr) -> Callable[..., bool]:
        # Inputs at which it has no value would have stopped the program.
        return to_function(p, parameters, undefined=False)

    single_test_of = cache(test_of)

    passes = test_of(all_of([condition.expr for condition in ordered]))
    signs = [(to_function(e, parameters), sign, item) for e, (sign, item) in zeros.items()]

    def failed(*args: Any, **named: Any) -> Condition | None:
        if not passes(*args, **named):
            return next(item for item in ordered if not single_test_of(item.expr)(*args, **named))
        for zero, sign, item in signs:
            if math.copysign(1, zero(*args, **named)) != sign:
                return item
        return None

    admits: Any = (lambda *args, **named: failed(*args, **named) is None) if signs else passes
    admits.__name__ = admits.__qualname__ = "guards"
    admits.failed = failed
    return admits
