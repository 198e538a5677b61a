"""Determines where the rules that elide guards apply."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._inductor.virtualized import V

sym_min: Any = torch.sym_min
sym_max: Any = torch.sym_max
_uses_torch_rules: ContextVar[bool] = ContextVar("uses_torch_rules", default=False)
is_at_declared_minimums: ContextVar[bool] = ContextVar("at_declared_minimums", default=False)


class _GeneralizedSizeCounts(threading.local):
    """Counts the sizes that this thread has kept more general than upstream torch would."""

    constant_count = 0
    """Slice lengths and example sizes of 0 or 1 that stay symbolic."""
    equal_count = 0
    """Equal sizes that keep separate symbols."""


generalized_sizes = _GeneralizedSizeCounts()
_torch_values: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def get_torch_values(env: Any) -> dict[Any, Any]:
    """Returns the mutable map from a symbol or clamp of `env` to its value in upstream torch."""
    return _torch_values.setdefault(env, {})


def is_constant_in_torch(value: Any) -> bool:
    """Returns whether upstream torch has a Python number or bool for the symbolic `value`."""
    env = getattr(value.node, "shape_env", None)
    if env is None or not (replacements := _torch_values.get(env)):
        return False
    expression = value.node._expr
    while (replaced := expression.xreplace(replacements)) != expression:
        expression = replaced
    return not expression.free_symbols and bool(value.node._expr.free_symbols)


def can_elide_guards(env: Any) -> bool:
    """Returns whether `env` is the ShapeEnv of Dynamo, of export or of a loaded program.

    These trace a program once as it is written, which shows whether it can distinguish a view from
    a copy. `make_fx` and other users of a bare ShapeEnv do not, and keep torch's own rules.
    """
    if env is None or _uses_torch_rules.get():
        return False
    return env.tracked_fakes is not None or bool(env.assume_static_by_default)


def is_building_package() -> bool:
    """Returns whether AOTInductor is compiling, so that a guard would reject sizes."""
    return V.aot_compilation is True


def is_dynamic(*sizes: Any) -> bool:
    """Returns whether one of Inductor's sympy `sizes` is symbolic, and the rules apply to it."""
    symbolic = any(isinstance(size, sympy.Expr) and size.free_symbols for size in sizes)
    return symbolic and can_elide_guards(V.graph.sizevars.shape_env)


def get_guard_elision_env(*values: Any) -> Any:
    """Returns the ShapeEnv of the first SymInt in `values` if it can elide guards, else None."""
    for value in values:
        if isinstance(value, torch.SymInt):
            env = getattr(value.node, "shape_env", None)
            return env if can_elide_guards(env) else None
    return None


def is_size_source(source: Any) -> bool:
    """Returns whether `source`, the source of a symbol, is the size of a tensor."""
    return isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE


def get_hint(value: Any) -> int | None:
    """Returns the integer `value` in the traced call, or None if it is unbacked or ragged."""
    hint = getattr(value.node, "hint", None) if isinstance(value, torch.SymInt) else value
    return hint if type(hint) is int else None


@contextmanager
def use_torch_rules() -> Iterator[None]:
    """Specializes and guards sizes as upstream torch does, within the block."""
    with _uses_torch_rules.set(True):
        yield


@contextmanager
def use_declared_minimums() -> Iterator[None]:
    """Stops export from assuming `size >= 2` within the block, so that `n > 1` adds a guard."""
    with is_at_declared_minimums.set(True):
        yield
