"""Declares a size with one valid value as a constant in the inputs of an ONNX model.

The ONNX exporter turns guards into runtime asserts, and then drops those. A specialized size keeps
its symbol, so a runtime would accept other sizes and compute with the traced one. Remove this patch
when torch replaces such a symbol under `prefer_deferred_runtime_asserts_over_guards`.
"""

from typing import Any

from torch.onnx._internal.exporter._onnx_program import ONNXProgram

from dimwise.torch.install.patch_set import PatchSet


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of the constructor of `ONNXProgram` to `patches`."""
    original = patches.original(ONNXProgram, "__init__")

    @patches.replace(ONNXProgram)
    def __init__(self: Any, model: Any, exported_program: Any) -> None:
        """Fixes each input size of `model` whose range in `exported_program` is one value."""
        ranges = {} if exported_program is None else exported_program.range_constraints
        constants = {str(size): int(r.lower) for size, r in ranges.items() if r.is_singleton()}
        for value in model.graph.inputs if constants else ():
            if value.shape is not None:
                sizes = [constants.get(str(size), size) for size in value.shape]
                value.shape = type(value.shape)(sizes)
        original(self, model, exported_program)
