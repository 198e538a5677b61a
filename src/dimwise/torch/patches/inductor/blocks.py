"""Matches an index as a strided block, for Triton's block pointers, TMA and tiling."""

from typing import Any

from torch._inductor.codegen.block_analysis import BlockPatternMatcher

from dimwise.expr.factoring import split_by
from dimwise.expr.logic import equal
from dimwise.expr.node import ONE, ZERO
from dimwise.expr.polynomial import multiply, total
from dimwise.expr.traversal import mentions
from dimwise.index.blocks import match_block, slice_sizes
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.inductor.index_reader import (
    cache_per_shape_env,
    enter_loops,
    find_loop_extents,
    get_code_context,
    get_current_env,
    get_index_reader,
)
from dimwise.torch.patches.inductor.index_writer import IndexWriter
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.cross_check import check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _match_block(
    adapter: ShapeEnvAdapter, index: Any, variable: Any, numel: Any
) -> tuple[list[Any], ...]:
    """Returns the dims, strides and per-dim indices of `index` as a block; () if it is not one.

    `variable` runs over `range(numel)`. For example, `7*(i % n) + 100*(i // n)` with `numel` equal
    to `m*n` has dims `[m, n]`, strides `[100, 7]` and indices `[i // n, i % n]`.
    """
    reader = get_index_reader(adapter)
    e, x = adapter.apply_replacements(reader.read_integer(index)), reader.read_variable(variable)
    loops = find_loop_extents(adapter, {variable: numel}, x)
    with enter_loops(adapter, loops, e, x) as context:
        block = match_block(context, e, x)
        # Inductor takes the offset from the terms without `variable`, and accepts no other.
        if block is None or context.simplify(block.offset) is not ZERO:
            return ()
        writer, divisors = IndexWriter(adapter, context), slice_sizes(block.dims)
        dim_indices = [variable if divisors[0] is ONE else writer.quotient(x, divisors[0])]
        dim_indices += [
            writer.write_modular_indexing(x, *pair) for pair in zip(divisors[1:], block.dims[1:])
        ]
        dims, strides = [*map(writer.write, block.dims)], [*map(writer.write, block.strides)]
    if statistics.is_checking:
        offsets = [
            multiply(reader.read_integer(a), reader.read_integer(b))
            for a, b in zip(dim_indices, strides)
        ]
        check_at_samples(adapter, equal(e, total(offsets)), QueryPurpose.CODE, loops=loops)
    return dims, strides, dim_indices


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _match_affine_stride(adapter: ShapeEnvAdapter, index: Any, variable: Any) -> tuple[Any, ...]:
    """Returns `(stride,)` if `index` is `stride * variable`, and () otherwise."""
    reader = get_index_reader(adapter)
    x = reader.read_variable(variable)
    stride, remainder = split_by(reader.read_integer(index), x, 1)
    if remainder is not ZERO or mentions(stride, x):
        return ()
    return (IndexWriter(adapter, get_code_context(adapter, stride)).write(stride),)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of Inductor's block matchers to `patches`."""
    original_block = patches.original(BlockPatternMatcher, "match_mod_div_block_expr")
    original_affine = patches.original(BlockPatternMatcher, "match_affine_block_expr")

    @patches.replace(BlockPatternMatcher)
    def match_mod_div_block_expr(index: Any, index_var: Any, numel: Any, num_dims: int) -> Any:
        """Matches `index` as a block of any rank, whatever `num_dims` is."""
        block = _match_block(get_current_env(), index, index_var, numel)
        if block is None:
            return original_block(index, index_var, numel, num_dims)
        return tuple(part.copy() for part in block) or None

    @patches.replace(BlockPatternMatcher)
    def match_affine_block_expr(index: Any, index_var: Any) -> Any:
        """Returns the stride of `index_var` in `index`, or None if it is not a multiple."""
        stride = _match_affine_stride(get_current_env(), index, index_var)
        if stride is None:
            return original_affine(index, index_var)
        return stride[0] if stride else None
