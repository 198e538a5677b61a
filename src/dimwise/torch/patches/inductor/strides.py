"""Computes the stride of an index across vector lanes, and merges loops."""

from itertools import permutations
from typing import Any

import sympy
from torch._inductor import sizevars

from dimwise.expr.division import mod
from dimwise.expr.evaluate import Point
from dimwise.expr.logic import equal, less
from dimwise.expr.node import ZERO, Expr, constant
from dimwise.expr.operators import integer
from dimwise.expr.polynomial import add, multiply, shift
from dimwise.expr.substitution import substitute
from dimwise.expr.traversal import symbols_of
from dimwise.index.strides import merge_loops, stride_of, vector_stride
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.inductor.index_reader import (
    cache_per_shape_env,
    get_code_context,
    get_current_env,
    get_index_reader,
)
from dimwise.torch.patches.inductor.index_writer import IndexWriter
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.cross_check import check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose

_varying = sympy.Function("varying")
"""`varying(x)` is a stride that depends on `x`. Inductor tests only for that dependence."""


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _compute_stride(adapter: ShapeEnvAdapter, index: Any, variable: Any, width: int | None) -> Any:
    """Returns the stride of `variable` in `index`, within aligned vectors of `width` if given."""
    if not index.has(variable):
        return sympy.S.Zero
    reader = get_index_reader(adapter)
    e, x = reader.read_integer(index), reader.read_variable(variable)
    context = get_code_context(adapter, e, x)
    step = vector_stride(context, e, x, width) if width and width > 1 else stride_of(context, e, x)
    if step is None:
        return _varying(variable)
    if statistics.is_checking:
        lanes = [less(mod(x, constant(width)), constant(width - 1))] if width and width > 1 else []
        next_index = substitute(e, {x: shift(x, 1)})
        check_at_samples(
            adapter, equal(next_index, add(e, step)), QueryPurpose.CODE, assumptions=lanes
        )
    return IndexWriter(adapter, context).write(step)


def _cross_check_merge(
    adapter: ShapeEnvAdapter, indices: list[Expr], loops: dict[Expr, Expr]
) -> None:
    """Checks at sample points that merging the two `loops` preserves each of `indices`."""
    outer, inner = loops
    flat = {outer: ZERO, inner: add(multiply(outer, loops[inner]), inner)}
    for e in indices:
        check_at_samples(adapter, equal(e, substitute(e, flat)), QueryPurpose.CODE, loops=loops)


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _merge_loop_sizes(
    adapter: ShapeEnvAdapter,
    variables: tuple[Any, ...],
    sizes: tuple[Any, ...],
    indices: tuple[Any, ...],
) -> list[Any]:
    """Returns `sizes` after merging loops, with None for a loop of size 1 or a merged outer loop.

    Two of `variables` merge if each of `indices` depends on them only through their flattened
    index. For example, `n*i + j` over sizes `[m, n]` gives `[None, m*n]`.
    """
    reader = get_index_reader(adapter)
    merged: list[Any] = [None if size == 1 else size for size in sizes]
    loops = {
        i: reader.read_variable(variables[i]) for i, size in enumerate(merged) if size is not None
    }
    extents = {i: adapter.apply_replacements(reader.read_integer(sizes[i])) for i in loops}
    unit_loops = {
        reader.read(v): ZERO for i, v in enumerate(variables) if i not in loops and v != 0
    }
    varying_indices = [index for index in indices if sympy.sympify(index).has(*variables)]
    exprs = [
        substitute(adapter.apply_replacements(integer(reader.read(index))), unit_loops)
        for index in varying_indices
    ]
    context = get_code_context(adapter, *exprs, *extents.values())
    # Any sample values can exclude a pair, as a missed merge is still correct.
    sample_sizes = {
        s: adapter.get_hint(s) or 7 for e in [*exprs, *extents.values()] for s in symbols_of(e)
    }
    origin = {**sample_sizes, **dict.fromkeys(loops.values(), 0)}

    def evaluate_indices(variable: Expr, value: int) -> list[int]:
        """Returns the indices at the sample sizes, with `variable` at `value` and others at 0."""
        point = Point({**origin, variable: value})
        return [point.integer(e) for e in exprs]

    def evaluate_at_extent(loop: int) -> list[int]:
        """Returns the indices with the variable of loop number `loop` at its extent."""
        return evaluate_indices(loops[loop], Point(origin).integer(extents[loop]))

    # Loops can merge only if the indices at outer == 1 equal those at inner == its extent.
    first_steps = {i: evaluate_indices(x, 1) for i, x in loops.items()}
    changed = True
    while changed:
        changed = False
        for inner, outer in permutations(sorted(loops, reverse=True), 2):
            if (
                inner in loops
                and outer in loops
                and first_steps[outer] == evaluate_at_extent(inner)
            ):
                x, y = loops[inner], loops[outer]
                nest = merge_loops(context, exprs, {y: extents[outer], x: extents[inner]})
                if len(nest.groups) == 1 and len(nest.groups[0]) == 2:
                    if statistics.is_checking:
                        _cross_check_merge(adapter, exprs, {y: extents[outer], x: extents[inner]})
                    exprs, extents[inner] = nest.indices, nest.loops[x]
                    merged[inner], merged[outer] = merged[inner] * merged[outer], None
                    del loops[outer]
                    changed = True
    return merged


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of Inductor's stride analysis and loop merging to `patches`."""
    original_stride = patches.original(sizevars, "stride_at_vec_range")
    original_loops = patches.original(sizevars.SizeVarAllocator, "_simplify_loops_impl")

    @patches.replace(sizevars)
    def stride_at_vec_range(index: Any, var: Any, vec_length: int | None = None) -> Any:
        """Returns the engine's stride of `var` in `index`, within vectors of `vec_length`."""
        stride = _compute_stride(get_current_env(), index, var, vec_length)
        return original_stride(index, var, vec_length) if stride is None else stride

    @patches.replace(sizevars.SizeVarAllocator)
    def _simplify_loops_impl(self: Any, index_vars: Any, sizes: Any, index_formulas: Any) -> Any:
        """Returns the merged `sizes`, and the functions that convert an index to and from them."""
        expanded = tuple(self.simplify(size) for size in sizes)
        merged = _merge_loop_sizes(
            self.shape_env, tuple(index_vars), expanded, tuple(index_formulas)
        )
        if merged is None:
            return original_loops(self, index_vars, sizes, index_formulas)
        kept_positions = [position for position, size in enumerate(merged) if size is not None]

        def reindex(index: Any) -> list[Any]:
            """Returns the index in the original loops for `index` in the merged loops."""
            values = dict(zip(kept_positions, index, strict=True))
            return [values.get(position, sympy.S.Zero) for position in range(len(merged))]

        def prune(index: Any) -> list[Any]:
            """Returns the items of `index` that belong to the remaining loops."""
            return [item for item, size in zip(index, merged, strict=True) if size is not None]

        return [merged[position] for position in kept_positions], reindex, prune
