"""Defines symbols for the offsets of a split into many data-dependent lengths.

The offset of part N is a sum of N lengths, which Inductor would sort, substitute into and print in
every pass over every kernel that reads the part.
"""

from typing import Any

import sympy
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo

from dimwise.torch.install.patch_set import PatchSet

_MAX_TERMS = 6
_MAX_INLINE_LENGTHS = 16
_DefinedOffset: Any = ir.DynamicSelectStorageOffset


def _is_jagged(sizes: Any) -> bool:
    """Returns whether `sizes` is a sequence with more than `_MAX_INLINE_LENGTHS` unbacked symbols.

    Each length must be a symbol or a number, as Inductor prints an offset with `str`.
    """
    if not isinstance(sizes, (list, tuple)):
        return False
    lengths = [*map(sympy.sympify, sizes)]
    return (
        all(n.is_Atom for n in lengths)
        and len(free_unbacked_symbols(lengths)) > _MAX_INLINE_LENGTHS
    )


def _define_offset(offset: Any) -> Any:
    """Returns a new symbol that the wrapper code sets to `offset` and checks to be at least 0."""
    env = V.graph.sizevars.shape_env
    with env.ignore_fresh_unbacked_symbols():
        symbol = env.create_unbacked_symint().node.expr
    env.constrain_symbol_range(symbol, 0, int_oo)
    zero = sympy.S.Zero
    definition = _DefinedOffset(symbol, zero, offset, zero, zero, clamp=False)
    definition.name = V.graph.register_buffer(definition)
    V.graph.register_operation(definition)
    return symbol


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of Inductor's `split` lowering to `patches`."""
    patches.require(_DefinedOffset, "__init__ codegen get_free_symbol_uses")
    patches.require(lowering, "split_with_sizes")
    original = patches.original(lowering, "split")
    slice_ = patches.original(lowering, "slice_")

    def split(x: Any, sizes: Any, dim: int = 0) -> Any:
        """Returns the slices of `x` along `dim`, with a symbol for each long sum of `sizes`."""
        if not _is_jagged(sizes):
            return original(x, sizes, dim)
        parts, start = [], sympy.S.Zero
        for size in sizes:
            if len(start.args) > _MAX_TERMS:
                start = _define_offset(start)
            parts.append(slice_(x, dim, start, start + size, clamp=False))
            start += size
        return parts

    patches.set(lowering, "split", split, everywhere=False)
