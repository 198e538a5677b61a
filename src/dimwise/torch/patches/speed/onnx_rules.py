"""Tries a rule of the ONNX optimizer only on nodes of its pattern's root operator.

For some rules the optimizer first indexes the whole graph, at every node. That is quadratic, and
dynamic shapes leave more nodes. Remove this patch when onnxscript tests the operator first.

Saves 60% of the ONNX export of a 30-layer Llama (CPU time, optimizing one graph both ways).
"""

import importlib
from functools import cache
from typing import Any

from torch.onnx._internal.exporter._onnx_program import ONNXProgram

from dimwise.torch.install.patch_set import PatchSet, UnsupportedTorchError


def _patch_rules(patches: PatchSet) -> None:
    """Adds the replacement of `RewriteRule.try_rewrite` to `patches`."""
    rewriter = importlib.import_module("onnxscript.rewriter")
    original = patches.original(rewriter.RewriteRule, "try_rewrite")

    @cache
    def get_root_operator(rule: Any) -> str | None:
        """Returns the operator of the first output node of the pattern of `rule`; None for any."""
        identifier = rule._target_pattern.output_nodes[0].op_identifier()
        return None if identifier is None else str(identifier[1])

    @patches.replace(rewriter.RewriteRule)
    def try_rewrite(
        self: Any, model: Any, graph_or_function: Any, node: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns None without matching if `node` is not of the rule's root operator."""
        if get_root_operator(self) not in (None, node.op_type):
            return None
        return original(self, model, graph_or_function, node, *args, **kwargs)

    for rule in rewriter._DEFAULT_REWRITE_RULES:
        get_root_operator(rule)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `ONNXProgram.optimize` to `patches`."""
    original = patches.original(ONNXProgram, "optimize")

    @patches.replace(ONNXProgram)
    def optimize(self: Any) -> None:
        """Runs the original with `RewriteRule.try_rewrite` patched."""
        # onnxscript is slow to import, so it is patched only here, and only if it is compatible.
        rules = PatchSet()
        try:
            _patch_rules(rules)
        except UnsupportedTorchError, AttributeError:
            rules = PatchSet()
        rules.apply()
        try:
            original(self)
        finally:
            rules.revert()
