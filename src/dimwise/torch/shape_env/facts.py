"""Reads the ranges, guards and runtime asserts of a ShapeEnv, each with its enforcement.

torch stores them all in one table, which is safe only because it proves little from them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import sympy
import torch
from torch.fx.experimental import symbolic_shapes

from dimwise.expr.node import Expr
from dimwise.torch.shape_env.tables import find_constrained_sizes, has_declared_range

type Bounds = tuple[int | None, int | None]


class Enforcement(Enum):
    """The mechanism that checks a fact at run time."""

    ENTRY = auto()
    """A guard, checked before the program starts: by Dynamo, `module()` or an AOTInductor entry."""
    GRAPH = auto()
    """A runtime assert that torch emits, right after it binds the last of its symbols."""
    NONE = auto()
    """A guard that was added after tracing, or an assert that torch does not emit."""


@dataclass(frozen=True)
class Fact:
    """The predicate of a guard or runtime assert, with its enforcement."""

    predicate: Expr
    enforcement: Enforcement
    binding_symbol: Expr | None = None
    """The data-dependent symbol after whose binding an assert runs."""
    in_subgraph: bool = False
    """Whether it runs only in a branch or a loop body, and so implies nothing outside it."""


def to_finite_bound(value: Any) -> int | None:
    """Returns `value`, a bound of one of torch's integer ranges, or None if it is infinite."""
    return int(value) if isinstance(value, sympy.Integer) else None


def is_loaded(env: Any) -> bool:
    """Returns whether `torch.export.load` created `env`, which then has ranges but no guards."""
    return env.tracked_fakes is None and env.assume_static_by_default and not env.co_fields


def is_exporting(env: Any) -> bool:
    """Returns whether the trace of `env` will run without Dynamo, which alone checks guards."""
    if env.trace_asserts or torch.compiler.is_exporting() or is_loaded(env):
        return True
    context = torch._guards.TracingContext.try_get()
    return context is not None and bool(getattr(context.fake_mode, "export", False))


def get_declared_ranges(env: Any) -> dict[Any, Bounds]:
    """Returns the range of each named `Dim` of `env` by symbol. The caller must satisfy it."""
    return {
        size.node._expr: (
            to_finite_bound(constraint.vr.lower),
            to_finite_bound(constraint.vr.upper),
        )
        for size, constraint in find_constrained_sizes(env)
        if has_declared_range(constraint)
    }


def compute_exported_bounds(traced: Bounds, declared: Bounds | None) -> Bounds:
    """Returns the bounds that an exported program accepts for a size.

    The program checks no minimum of 2 or less, so such a minimum in the `traced` bounds is lowered
    to that of the `declared` bounds, or to 0.
    """
    lower, upper = traced
    if lower is None or lower > 2:
        return traced
    return min(lower, (declared and declared[0]) or 0), upper


def is_in_subgraph(files: Iterable[str]) -> bool:
    """Returns whether a stack with frames from `files` is tracing a branch or a loop body."""
    return any("higher_order_op" in file for file in files)


def read_assert_fact(
    env: Any, assertion: Any, predicate: Expr, binding_symbol: Expr | None
) -> Fact:
    """Returns the fact for `assertion`, a `RuntimeAssert` of `env`.

    `predicate` is its engine form, and `binding_symbol` the symbol after whose binding it runs.
    """
    if symbolic_shapes._has_uninterpretable_sympy_function(assertion.expr):
        return Fact(predicate, Enforcement.NONE)
    # A fact about one symbol has no effect wherever that symbol is not bound.
    if len(assertion.expr.free_symbols) == 1 and not env.runtime_asserts_frozen:
        return Fact(predicate, Enforcement.GRAPH, binding_symbol)
    files = [frame.filename.replace("\\", "/") for frame in assertion.stack.summary()]
    if any(file.endswith("torch/_inductor/graph.py") for file in files):
        return Fact(predicate, Enforcement.NONE)  # Inductor has already listed the asserts to emit
    in_subgraph = not files or is_in_subgraph(files)
    return Fact(
        predicate, Enforcement.GRAPH, binding_symbol, in_subgraph and binding_symbol is not None
    )


def get_binding_index(symbol: Expr) -> int:
    """Returns the index of the unbacked `symbol` in torch's binding order: 1 for `u1`."""
    return int("".join(filter(str.isdigit, symbol.name)) or 0)
