"""Makes Inductor lower a reshape to index arithmetic without guarding on how sizes compare."""

import sys
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy import functions

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, is_dynamic

ModularIndexing: Any = functions.ModularIndexing


def _make_flat_reindexer(old_size: Any, new_size: Any) -> Any:
    """Returns a function from an index in `new_size` to one in `old_size`; it compares no sizes."""
    new_strides, old_strides = map(ir.FlexibleLayout.contiguous_strides, (new_size, old_size))

    def reindex(index: Any) -> Any:
        """Returns the old index that has the same row-major offset as `index`."""
        flat = sympy.Add(*map(sympy.Mul, index, new_strides))
        return tuple(ModularIndexing(flat, *pair) for pair in zip(old_strides, old_size))

    return reindex


def register_patches(patches: PatchSet) -> None:
    """Adds the guard-free lowering of reshapes to `patches`."""
    enable_rules(patches, rules.LOWERED_RESHAPE)
    original_indexer = patches.original(ir.View, "dynamic_reshape_indexer")
    original = patches.original(fake_impls, "_compute_stride")
    patches.require(ir.View, "create")
    view_create_code = ir.View.create.__code__

    def dynamic_reshape_indexer(old_size: Any, new_size: Any, dense_dim: Any = None) -> Any:
        """Also reindexes where torch fails on a dynamic `old_size` or `new_size`.

        That includes an empty tensor, which Inductor recognizes only by a literal 0.
        """
        try:
            return original_indexer(old_size, new_size, dense_dim)
        except IndexError, GuardOnDataDependentSymNode:
            if not is_dynamic(*old_size, *new_size):
                raise
            return _make_flat_reindexer(old_size, new_size)
        except AssertionError:
            is_empty = sympy.Eq(sympy.Mul(*new_size), 0)
            if not is_dynamic(*new_size) or not V.graph.sizevars.evaluate_expr(is_empty):
                raise
        return lambda index: (sympy.S.Zero,) * len(old_size)

    patches.set(ir.View, "dynamic_reshape_indexer", staticmethod(dynamic_reshape_indexer))

    @patches.replace(fake_impls)
    def _compute_stride(
        old_shape: Any, old_stride: Any, new_shape: Any, size_oblivious: bool = False
    ) -> Any:
        """Adds no guard for Inductor, which computes indices where no strides are proved."""
        if sys._getframe(1).f_code is view_create_code and get_guard_elision_env(
            *old_shape, *new_shape
        ):
            size_oblivious = True
        return original(old_shape, old_stride, new_shape, size_oblivious)
