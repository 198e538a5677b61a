"""Creates the fake tensors and sizes that stand for the results of a conditional or a loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from dimwise import Expr
from dimwise.expr.node import FLOAT, MAX, ONE
from dimwise.expr.substitution import rebuild
from dimwise.torch.exporter.ir.nodes import Value
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.state import TraceState
from dimwise.torch.exporter.tracing.symbols import create_value_range
from dimwise.torch.shape_env.tracing_mode import sym_max


def _drop_empty_clamps(stride: Expr) -> Expr:
    """Returns `stride` without `max(size, 1)`, which matters only if the tensor is empty."""
    if stride.op == MAX and len(stride.args) == 2 and any(arg is ONE for arg in stride.args):
        return next(arg for arg in stride.args if arg is not ONE)
    return rebuild(stride, [*map(_drop_empty_clamps, stride.args)]) if stride.args else stride


def find_dim_order(
    state: TraceState, tensors: Sequence[tuple[Any, Scope, Any]]
) -> tuple[int, ...] | None:
    """Returns an order of dimensions in which each of `tensors` is dense, or None.

    Each tensor comes with its scope, and with the proxies of its run, or None for the current one.
    """
    layouts = []
    with torch._C.DisableTorchFunction():
        for tensor, scope, proxies in tensors:
            if state.recorder.find_value(tensor, proxies) in state.recorder.uncertain_layouts:
                return None
            sizes = [state.symbols.read(size) for size in (*tensor.shape, *tensor.stride())]
            if any(size is None for size in sizes):
                return None
            known: Any = sizes
            layouts.append(
                (known[: tensor.dim()], [*map(_drop_empty_clamps, known[tensor.dim() :])], scope)
            )

    def is_dense(
        order: Sequence[int], shape: list[Expr], strides: list[Expr], scope: Scope
    ) -> bool:
        """Returns whether `shape` and `strides` are dense in `order` within `scope`."""
        expected = ONE
        for dim in reversed(order):
            if not (strides[dim] is expected or shape[dim] is ONE):
                if not scope.can_prove((shape[dim] <= 1) | (strides[dim] == expected)):
                    return False
            expected = expected * _drop_empty_clamps(shape[dim])
        return True

    dims = range(len(layouts[0][0]))
    orders = [tuple(dims)]
    for _, strides, _ in layouts:
        values = [stride.substitute(dict.fromkeys(stride.free_symbols, 1009)) for stride in strides]
        orders.append(tuple(sorted(dims, key=lambda dim: -values[dim].const)))
    return next(
        (order for order in orders if all(is_dense(order, *layout) for layout in layouts)), None
    )


def create_number(state: TraceState, expression: Expr, *, is_size: bool = False) -> Any:
    """Returns `expression` as a traced number. With `is_size`, its new data symbols are sizes."""
    symbols, env = state.symbols, state.symbols.env
    for symbol in expression.free_symbols:
        if symbol not in symbols.sizes:
            with env.ignore_fresh_unbacked_symbols():
                is_float = symbol.sort == FLOAT
                number = (
                    env.create_unbacked_symfloat() if is_float else env.create_unbacked_symint()
                )
            symbols.define_symbol(number.node._expr, symbol)
            symbols.sizes[symbol] = state.recorder.track_object(number)
            if is_size:
                env._update_var_to_range(number.node._expr, create_value_range(0, None))
    return symbols.compute_size(expression)


def create_index(state: TraceState, index: Expr) -> None:
    """Creates the traced number for the loop index `index`, which is in the scope and the point."""
    state.recorder.track_object(state.symbols.create_backed_size(index, state.scope.ranges[index]))


def create_tensor(state: TraceState, value: Value, *, requires_grad: bool) -> Any:
    """Returns a traced tensor that reads `value`, which is dense in its `dim_order`."""
    shape = [create_number(state, size, is_size=True) for size in value.shape or ()]
    strides, stride = [1] * len(shape), 1
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction(), state.suspend_guards():
        for dim in reversed(value.dim_order or range(len(shape))):
            strides[dim], stride = stride, stride * sym_max(shape[dim], 1)
        options = {"dtype": value.example.dtype, "device": value.example.device}
        tensor = torch.empty_strided(shape, strides, **options)
        if requires_grad:
            with torch.enable_grad():
                tensor.copy_(tensor.new_empty((), requires_grad=True))
    return state.recorder.track_object(tensor, value)
