"""The sizes, guards and runtime asserts of a finished trace, as engine expressions.

It reads any ShapeEnv, with or without the plug-in, and does not modify it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.utils import _pytree as pytree

from dimwise import Range
from dimwise.errors import DimwiseError
from dimwise.expr.node import Expr
from dimwise.sympy.reader import Reader
from dimwise.torch.shape_env.facts import to_finite_bound


@dataclass(frozen=True)
class Condition:
    """A guard or a runtime assert."""

    predicate: Expr | None
    """The predicate before replacements, or None if the engine cannot read it."""
    original: Any
    """torch's sympy form."""
    location: Any
    """torch's `SLoc` for a guard, and its captured stack for a runtime assert."""


@dataclass(frozen=True)
class TracedSymbol:
    """A symbol of the trace, with its sources, hint, range and replacement."""

    original: Any
    sources: tuple[Any, ...]
    """torch's `Source`s, such as `L['x'].size()[0]`. A data-dependent symbol has none."""
    hint: int | None
    traced_range: Range
    """The range at the end of the trace: narrowed by guards, and by `size >= 2`."""
    replacement: Expr | None


@dataclass(frozen=True)
class ShapeEnvSnapshot:
    """The symbols, guards and runtime asserts of a ShapeEnv at one time."""

    symbols: dict[Expr, TracedSymbol]
    guards: list[Condition]
    asserts: list[Condition]
    reader: Reader
    """Reads any other sympy expression of the ShapeEnv."""


def find_shape_env(graph_module: Any) -> Any:
    """Returns the ShapeEnv of the traced `graph_module`, or None.

    torch's own lookup raises under another fake mode.
    """
    for node in graph_module.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.SymInt):
                return value.node.shape_env
            if (mode := maybe_get_fake_mode(value)) is not None:
                return mode.shape_env
    return None


def take_snapshot(env: Any) -> ShapeEnvSnapshot:
    """Returns the current symbols, guards and runtime asserts of the ShapeEnv `env`."""
    reader = Reader()

    def read_optional_expression(expr: Any) -> Expr | None:
        """Returns the engine form of the sympy `expr`, or None if it is None or unreadable."""
        try:
            return None if expr is None else reader.read(expr)
        except DimwiseError:
            return None

    symbols = {
        symbol: TracedSymbol(
            original,
            tuple(env.var_to_sources.get(original, ())),
            to_finite_bound(env.backed_var_to_val.get(original)),
            Range(to_finite_bound(value_range.lower), to_finite_bound(value_range.upper)),
            read_optional_expression(env.replacements.get(original)),
        )
        for original, value_range in env.var_to_range.items()
        if original.is_Symbol and (symbol := read_optional_expression(original)) is not None
    }
    asserts = [item for batch in env.deferred_runtime_asserts.values() for item in batch]
    return ShapeEnvSnapshot(
        symbols,
        [
            Condition(read_optional_expression(guard.expr), guard.expr, guard.sloc)
            for guard in env.guards
        ],
        [Condition(read_optional_expression(item.expr), item.expr, item.stack) for item in asserts],
        reader,
    )
