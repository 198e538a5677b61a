"""Records SymNode arithmetic in torch's proxy tracer, which is on one of two mode stacks."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor, sym_node
from torch.utils._thunk import Thunk

from dimwise.expr.node import SYMBOL

wrap_node: Any = sym_node.wrap_node
_pre_dispatch: Any = torch._ops.mode_stack_state_for_pre_dispatch()  # type: ignore[no-untyped-call]
_ORIGINAL_DISPATCH = proxy_tensor.ProxyTorchDispatchMode.__sym_dispatch__
_MAX_DEFERRED_DEPTH = 12
"""The longest chain of deferred operations. Adding one to the graph recurses along its chain."""

# The tracer is `dispatch_tracer() or pre_dispatch_modes[0]`. Each operation checks both.
pre_dispatch_modes: list[Any] = _pre_dispatch._ModeStackStateForPreDispatch__infra_modes
get_dispatch_tracer: Callable[[], Any] = partial(
    torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY
)


def _add_graph_node(tracer: Any, function: Any, left: Any, right: Any, result: Any) -> Any:
    """Adds `result = function(left, right)` to the graph of `tracer`, and returns its proxy."""
    operands = wrap_node(left), wrap_node(right)
    return proxy_tensor._compute_proxy(tracer, function, operands, wrap_node(result))


def record_operation(mode: Any, function: Any, left: Any, right: Any, result: Any) -> Any:
    """Records `result = function(left, right)` in the proxy tracer `mode`.

    Returns the SymNode of the result, or None if torch must run the operation itself.

    Nearly all traced operations serve shape checks and would be deleted as dead code, so an
    operation enters the graph only when it is used. Export traces the user's own code, where the
    position of a node matters, and there the tracer decides.
    """
    if type(mode).__sym_dispatch__ is not _ORIGINAL_DISPATCH:
        return None
    if left.constant is not None:
        if right.constant is not None:
            return None
        if function is operator.mul and left.constant == 1 and left.pytype is int:
            return right
    elif function is operator.mul and right.constant == 1 and right.pytype is int:
        return left
    tracer = mode.tracer
    a, b = left.deferred_depth, right.deferred_depth
    depth = (a if a > b else b) + 1
    thunk = Thunk(partial(_add_graph_node, tracer, function, left, right, result))
    # torch reconstructs untraced sizes, such as DTensor's, from the first node of each symbol.
    # That node is not deferred, so that it cannot depend on such a size in turn.
    cached = result.term.current
    is_first = cached.node.op == SYMBOL and cached.to_sympy() not in tracer.sympy_expr_tracker
    if tracer.enable_thunkify or not (depth > _MAX_DEFERRED_DEPTH or mode.pre_dispatch or is_first):
        result.deferred_depth = depth
    else:
        with proxy_tensor.disable_proxy_modes_tracing():
            thunk.force()
    if is_first:
        proxy_tensor.set_proxy_slot(wrap_node(result), tracer, thunk)
    else:
        tracer.symnode_tracker[wrap_node(result)] = thunk
    return result
