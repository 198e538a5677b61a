"""Prevents `torch.compile(dynamic=True)` from tracing a model twice.

Dynamic shapes make every Python float symbolic too, such as a layer's `eps`. Most are then
specialized by a guard, or unused. torch detects that only after tracing the whole model, and
restarts with a list of them. This patch computes the list during the first attempt. Remove it when
torch does so itself.
"""

import inspect
from typing import Any

import sympy
import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import TensorifyState

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env import tables

_LOOKUPS = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)


def _is_used(node: Any) -> bool:
    """Returns whether an operator may use the scalar `node`.

    An embedding uses its `norm_type` only if it also has a `max_norm`.
    """
    for user in node.users:
        if user.target not in _LOOKUPS:
            return True
        arguments = inspect.signature(user.target).bind(*user.args, **user.kwargs).arguments
        if arguments.get("max_norm") is not None or arguments.get("norm_type") is not node:
            return True
    return False


def _find_float_symbols(graph: Any) -> set[Any]:
    """Returns the float symbols that `graph` computes with."""
    floats: list[Any] = []
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and _is_used(node):
            floats.append(value)
        wrapped = getattr(value, "item_memo", None)
        if isinstance(wrapped, torch.SymFloat) and any(u.target != "item" for u in node.users):
            floats.append(wrapped)
    return {symbol for value in floats for symbol in value.node._expr.free_symbols}


def register_patches(patches: PatchSet) -> None:
    """Adds the early specialization of float inputs to `patches`."""
    original = patches.original(OutputGraph, "remove_tensorify_specialized_graphargs")
    original_compile = patches.original(OutputGraph, "compile_and_call_fx_graph")
    specialize = patches.original(TensorifyState, "specialize")

    @patches.replace(OutputGraph)
    def remove_tensorify_specialized_graphargs(self: Any) -> None:
        """First marks each unused or constant float symbol as specialized."""
        env = self.shape_env
        floats = [s for s, hint in tables.get_hints(env).items() if isinstance(hint, sympy.Float)]
        used = _find_float_symbols(self.graph) if floats else set()
        for symbol in floats:
            if symbol not in used or env.replace(symbol).is_number:
                specialize(symbol.name)
        original(self)

    @patches.replace(OutputGraph)
    def compile_and_call_fx_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Discards this frame's specializations afterwards: torch's set is global, by name."""
        previous = TensorifyState.force_specializations.copy()
        try:
            return original_compile(self, *args, **kwargs)
        except TensorifyScalarRestartAnalysis:
            previous = TensorifyState.force_specializations.copy()  # the next attempt needs it
            raise
        finally:
            TensorifyState.force_specializations.intersection_update(previous)
