"""Accessors for the tables of torch's ShapeEnv, by sympy symbol. `env` is the ShapeEnv."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint


def get_hints(env: Any) -> Mapping[Any, Any]:
    """Returns the value in the traced call of each symbol of `env` that does not depend on data."""
    hints: Mapping[Any, Any] = env.backed_var_to_val
    return hints


def has_hint(env: Any, expression: Any) -> bool:
    """Returns whether every symbol of the sympy `expression` has a hint in `env`."""
    return bool(expression.free_symbols <= env.backed_var_to_val.keys())


def evaluate_at_hints(env: Any, expression: Any) -> Any:
    """Returns the sympy `expression` with each symbol replaced by its hint in `env`."""
    return expression.xreplace(env.backed_var_to_val)


def get_ranges(env: Any) -> Mapping[Any, Any]:
    """Returns torch's `ValueRanges` for each symbol of `env`. A loop variable has none."""
    ranges: Mapping[Any, Any] = env.var_to_range
    return ranges


def is_replaced(env: Any, symbol: Any) -> bool:
    """Returns whether `env` has replaced `symbol` by an expression."""
    return symbol in env.replacements


def get_replacement_location(env: Any, symbol: Any) -> Any:
    """Returns torch's `SLoc` for the guard that made `env` replace `symbol`."""
    return env.replacements_slocs[symbol]


def get_sources(env: Any, symbol: Any) -> Sequence[Any]:
    """Returns the `Source`s of `symbol` in `env`, such as `L['x'].size()[0]`; none for data."""
    sources: Sequence[Any] = env.var_to_sources.get(symbol, ())
    return sources


def get_dim_names(env: Any) -> Mapping[str, str]:
    """Returns the name of the declared `Dim` for each source name in `env` that has one."""
    names: Mapping[str, str] = env.source_name_to_debug_name
    return names


def get_creation_stack(env: Any, symbol: Any) -> Any:
    """Returns the captured stack at which `env` created the unbacked `symbol`, or None."""
    return env.var_to_stack.get(symbol)


def get_range_locations(env: Any, symbol: Any) -> Any:
    """Returns the `SLoc`s `.lower` and `.upper` of the range of `symbol` in `env`, or None."""
    return env.var_to_range_sloc.get(symbol)


def get_guards(env: Any) -> Sequence[Any]:
    """Returns the `ShapeGuard`s of `env`, in the order of their creation."""
    guards: Sequence[Any] = env.guards
    return guards


def discard_guard(env: Any, index: int) -> None:
    """Replaces guard `index` of `env` by True. The adapter identifies the others by index."""
    env.guards[index] = env.guards[index]._replace(expr=sympy.true)


def find_constrained_sizes(env: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each symbolic input size of `env` that is declared dynamic, with its constraint."""
    for tracked in env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(tracked.fake.shape if constraints else (), constraints):
            if constraint is not None and isinstance(size, torch.SymInt):
                yield size, constraint


def has_declared_range(constraint: Any) -> bool:
    """Returns whether `constraint` is that of a named `Dim`, or of `mark_dynamic` with a range."""
    return isinstance(constraint, StrictMinMaxConstraint)


def drop_declared_ranges(env: Any, symbols: set[Any]) -> None:
    """Lets guards on `symbols` narrow the ranges that were declared for input sizes of `env`."""
    for tracked in env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or []
        for axis, constraint in enumerate(constraints):
            size = tracked.fake.shape[axis] if has_declared_range(constraint) else None
            if isinstance(size, torch.SymInt) and size.node.expr in symbols:
                constraints[axis] = None
