"""Makes ExecuTorch's verifier accept `torch.sym_min` and `sym_max`, which its runtime has.

Closed forms add them to a graph, so the verifier would reject programs that pass without the
plug-in. The same holds for the operands of asserts, which ExecuTorch removes before it emits a
program. Remove this patch when ExecuTorch's `_EXECUTORCH_SYM_OPS` lists all these operators.
"""

import sys
from typing import Any

import torch
from torch._export.verifier import Verifier
from torch.fx import GraphModule

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.tracing.float_asserts import find_assert_only_nodes

_REGISTRY = "executorch.exir.passes.executorch_prim_ops_registry"
_EXTREMA = {torch.sym_min, torch.sym_max}
_added_extrema: set[Any] = set()
"""The operators that the patch added to ExecuTorch's table, and removes on uninstall."""


def register_extrema_operators() -> None:
    """Adds `sym_min` and `sym_max` to ExecuTorch's table permanently, for `dimwise.executorch`.

    It does nothing unless ExecuTorch is already imported, because that import is slow.
    """
    if _REGISTRY in sys.modules:
        sys.modules[_REGISTRY]._EXECUTORCH_SYM_OPS.update(_EXTREMA)
        _added_extrema.clear()


def _remove_added_extrema() -> None:
    """Removes the operators that only the patch added from ExecuTorch's table."""
    while _added_extrema:
        sys.modules[_REGISTRY]._EXECUTORCH_SYM_OPS.discard(_added_extrema.pop())


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of the verifier's graph check to `patches`."""
    original = patches.original(Verifier, "_check_graph_module")
    patches.on_uninstall(_remove_added_extrema)

    @patches.replace(Verifier)
    def _check_graph_module(self: Any, gm: Any) -> None:
        """Verifies `gm`, and accepts the extrema and the operators that only asserts use."""
        if _REGISTRY not in sys.modules:
            original(self, gm)
            return
        allowed = sys.modules[_REGISTRY]._EXECUTORCH_SYM_OPS
        _added_extrema.update(_EXTREMA - allowed)
        allowed.update(_EXTREMA)
        graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
        nodes = [node for graph in graphs for node in find_assert_only_nodes(graph)]
        added = {node.target for node in nodes if node.op == "call_function"} - allowed
        allowed.update(added)
        try:
            original(self, gm)
        finally:
            allowed.difference_update(added)
