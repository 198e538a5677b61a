"""Prevents a masked load in the tail of a vector loop from reading lanes past the loop's end.

Inductor masks a pad or a concatenation only against the other operands. If the last operand is
empty, a case that upstream torch traces separately, the unused lanes would dereference a null
pointer. Remove this patch when Inductor applies the tail's lane count to masked loads.
"""

from typing import Any

import sympy
import torch
from torch._inductor.codegen import cpp, cpp_utils
from torch._inductor.virtualized import V

from dimwise.torch.install.patch_set import PatchSet


def _restrict_mask_to_tail(kernel: Any, mask: Any) -> Any:
    """Returns `mask` with the lanes beyond the element count of `kernel` cleared."""
    mask_type, lanes = kernel._get_mask_type(torch.float), kernel._get_mask_cast(mask, torch.float)
    lane_count = cpp_utils.cexpr_index(kernel.num_elems)  # type: ignore[no-untyped-call]
    line = f"{mask_type}::set({mask_type}::from(0), {lanes}, {lane_count})"
    narrowed = kernel.cse.generate(kernel.compute, line, dtype=torch.bool)
    narrowed.is_vec, narrowed.dependent_itervars = True, mask.dependent_itervars
    return narrowed


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `CppVecOverrides.masked` to `patches`."""
    patches.require(cpp.CppVecKernel, "_get_mask_type _get_mask_cast _get_vec_load_line")
    original = patches.original(cpp.CppVecOverrides, "masked")

    @patches.replace(cpp.CppVecOverrides)
    def masked(mask: Any, body: Any, other: Any) -> Any:
        """Restricts a vector `mask` to the valid lanes in a tail of symbolic length."""
        kernel: Any = V.kernel
        is_tail = isinstance(kernel.num_elems, sympy.Expr) and kernel.num_elems.free_symbols
        if is_tail and getattr(mask, "is_vec", False):
            mask = _restrict_mask_to_tail(kernel, mask)
        return original(mask, body, other)
