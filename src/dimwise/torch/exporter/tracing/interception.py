"""Diverts the guards of one ShapeEnv, so that it learns nothing that holds in only one arm."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from dimwise import Expr
from dimwise.expr.logic import all_of, negation
from dimwise.expr.node import BOOL
from dimwise.expr.symbols import symbol
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.symbols import Symbols
from dimwise.torch.install.scopes import patch_in_scope
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.checkpoints import count_asserts

type Method = Callable[..., Any]
_OVERLAP_UNKNOWN = 2
"""torch's callers only ask whether an overlap is certain, which needs a stride of 0."""


class GuardHandler(Protocol):
    """Receives what the ShapeEnv would have recorded."""

    @property
    def scope(self) -> Scope:
        """The sizes for which torch is tracing now."""

    def add_guard(self, predicate: Expr, specialized_size: Expr | None) -> None:
        """Takes `predicate`, which holds at the point and may fix `specialized_size`."""

    def decide_on_data(self, expression: Any) -> Any:
        """Returns a value for the sympy `expression`, which depends on data, or None to raise."""

    def add_assert(self, predicate: Any, message: str) -> None:
        """Takes the runtime assert of the sympy `predicate`, which the ShapeEnv has recorded."""


def _guard_on_sizes(symbols: Symbols, handler: GuardHandler, original: Any) -> Any:
    """Returns the sympy expression `original` at the point, and gives `handler` the guard."""
    expression = symbols.read(original)
    value = None if expression is None else symbols.evaluate_hint(expression)
    size = None
    if expression is None or value is None:  # all that is certain is that it holds at this point
        value = tables.evaluate_at_hints(symbols.env, original)
        predicate = all_of([symbol(name) == hint for name, hint in symbols.point.items()])
    elif expression.sort == BOOL:
        predicate = expression if value else negation(expression)
        if isinstance(original, sympy.Eq if value else sympy.Ne) and original.rhs.is_Integer:
            size = symbols.read(original.lhs)
    else:
        predicate, size = expression == value, expression
    if not ShapeEnv._suppress_guards_tls():
        handler.add_guard(predicate, size if size is not None and size.free_symbols else None)
    return sympy.sympify(value)


def _wrap_overlap_test(original: Method) -> Method:
    """Returns torch's test for overlapping elements, `original`, without needless guards."""

    def has_internal_overlap(tensor: Any) -> Any:
        """Returns the answer for `tensor`. torch would ask whether each size exceeds 1."""
        if tensor._has_symbolic_sizes_strides:
            if all(statically_known_true(stride != 0) for stride in tensor.stride()):
                return _OVERLAP_UNKNOWN
        return original(tensor)

    return has_internal_overlap


@contextmanager
def intercept_guards(symbols: Symbols, handler: GuardHandler) -> Iterator[None]:
    """Passes the guards and asserts of the ShapeEnv of `symbols` to `handler` within the block."""

    def eliminate_data(env: Any, expression: Any) -> Any:
        """Returns `expression` without its unbacked symbols, or None if it depends on them."""
        if tables.has_hint(env, expression):
            return expression
        remainder = env._maybe_evaluate_static(expression, unbacked_only=True)
        return remainder if remainder is not None and tables.has_hint(env, remainder) else None

    def wrap_evaluate(original: Method) -> Method:
        """Returns `ShapeEnv.evaluate_expr` without guards, given its `original`."""

        def evaluate_expr(
            env: Any,
            orig_expr: Any,
            hint: Any = None,
            fx_node: Any = None,
            fallback_value: Any = None,
            **kwargs: Any,
        ) -> Any:
            """Returns the value of `orig_expr` at the point, or as the handler decides it."""
            if env is symbols.env and getattr(orig_expr, "free_symbols", None):
                if (backed := eliminate_data(env, orig_expr)) is not None:
                    return (
                        _guard_on_sizes(symbols, handler, backed) if backed.free_symbols else backed
                    )
                if fallback_value is None and env._maybe_evaluate_static(orig_expr) is None:
                    if (value := handler.decide_on_data(orig_expr)) is not None:
                        return sympy.sympify(value)
            return original(env, orig_expr, hint, fx_node, fallback_value, **kwargs)

        return evaluate_expr

    def wrap_assert(original: Method) -> Method:
        """Returns `ShapeEnv.guard_or_defer_runtime_assert` with a report, given its `original`."""

        def guard_or_defer_runtime_assert(
            env: Any, orig_expr: Any, msg: str, fx_node: Any = None
        ) -> Any:
            """Guards on `orig_expr`, or asserts it with `msg` if it depends on data."""
            if env is not symbols.env:
                return original(env, orig_expr, msg, fx_node)
            if tables.has_hint(env, orig_expr):
                return env.evaluate_expr(orig_expr)
            assert_count = count_asserts(env)
            holds = original(env, orig_expr, msg, fx_node)
            if count_asserts(env) > assert_count:
                handler.add_assert(orig_expr, msg)
            return holds

        return guard_or_defer_runtime_assert

    def decide_in_scope(cached: Any) -> bool | None:
        """Returns the value of the adapter's predicate `cached` in the handler's scope, or None."""
        scope = handler.scope
        if (predicate := symbols.read_cached(cached)) is None:
            return None
        if (value := symbols.evaluate_hint(predicate)) is None:
            return None
        return bool(value) if scope.can_prove(predicate if value else negation(predicate)) else None

    adapter: Any = get_adapter(symbols.env)
    with (
        ExitStack() as stack,
        patch_in_scope(torch, "_debug_has_internal_overlap", _wrap_overlap_test),
        patch_in_scope(ShapeEnv, "evaluate_expr", wrap_evaluate),
        patch_in_scope(ShapeEnv, "guard_or_defer_runtime_assert", wrap_assert),
    ):
        stack.callback(setattr, adapter, "decide_in_scope", adapter.decide_in_scope)
        adapter.decide_in_scope = decide_in_scope
        yield
