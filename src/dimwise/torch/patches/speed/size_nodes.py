"""Makes Dynamo read each distinct size from a tensor once.

Each `x.shape` would add a node for the shape and one for each size: over a third of a transformer's
graph, which torch merges or deletes after tracing.
"""

from typing import Any

import torch
from torch._dynamo import utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._subclasses.fake_tensor import FakeTensor

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.sym_nodes import get_cached_expr

_Constant: Any = ConstantVariable
_Symbolic: Any = SymNodeVariable


def _make_size_variable(tx: Any, tensor: Any, dim: int, size: Any) -> Any:
    """Returns Dynamo's variable for `size`, which is dimension `dim` of `tensor`, in frame `tx`.

    Sizes with the same expression share a node: a guard or an assert has checked that they are
    equal.
    """
    if type(size) is int:
        return _Constant.create(size)
    cached, tracer = get_cached_expr(size.node), tx.output.current_tracer
    if cached is not None and cached.current.value is not None:
        return _Constant.create(cached.current.value)
    proxies = vars(tracer).setdefault("size_proxies", {})
    proxy = None if cached is None else proxies.get(cached.current)
    if proxy is not None and not proxy.node._erased:
        return _Symbolic.create(tx, proxy, proxy.node.meta["example_value"])
    proxy = tracer.create_proxy("call_method", "size", (tensor.as_proxy(), dim), {})
    tracer.track_produced_symints(size, proxy)
    if cached is not None:
        proxies[cached.current] = proxy
    return _Symbolic.create(tx, proxy, size)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `TensorVariable._method_size_stride` to `patches`."""
    patches.require(SymNodeVariable, "create")
    patches.require(SizeVariable, "as_proxy")
    original = patches.original(TensorVariable, "_method_size_stride")

    @patches.replace(TensorVariable)
    def _method_size_stride(self: Any, name: str, dim: Any = None) -> Any:
        """Returns shared variables for symbolic sizes, where the original would request a node."""
        example = self.proxy.node.meta.get("example_value")
        if name != "size" or self.valid_size() or type(example) is not FakeTensor:
            return original(self, name, dim)
        tx: Any = InstructionTranslator.current_tx()
        # A subgraph's inputs, and an exported graph, follow from the tensors that are read.
        if tx.export or tx.output.current_tracer.parent or example.layout is not torch.strided:
            return original(self, name, dim)
        if (axis := utils.guard_if_dyn(dim)) is None:
            sizes = [_make_size_variable(tx, self, *pair) for pair in enumerate(example.shape)]
            return SizeVariable(sizes)
        return _make_size_variable(tx, self, axis, example.size(axis))
