"""Inductor's size reasoning against plain evaluation, with the kernels' own remainder."""

import itertools
import math
import random

import pytest
import sympy
import torch
from torch._inductor import bounds, sizevars
from torch._inductor.codegen import triton_utils
from torch._inductor.codegen.block_analysis import BlockPatternMatcher
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import BlockPtrOptions, TritonKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.index_propagation import IndexPropagation
from torch._inductor.utils import sympy_index_symbol
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Identity, ModularIndexing
from torch.utils._sympy.value_ranges import ValueRanges

import dimwise.torch
from support.scale import SEED, cases

i, j, k = (sympy_index_symbol(name) for name in ("d0", "d1", "d2"))


@pytest.fixture
def graph():
    """A graph being lowered, with the sizes `m` and `n`, traced at 3 and 5."""
    with dimwise.torch.enabled():
        env = ShapeEnv()
        lowering = GraphLowering(torch.fx.symbolic_trace(torch.nn.Identity()), shape_env=env)
        lowering.m, lowering.n = (
            env.create_symbol(hint, torch._dynamo.source.LocalSource(name), DimDynamic.DYNAMIC)
            for name, hint in [("m", 3), ("n", 5)]
        )
        with V.set_graph_handler(lowering):
            yield lowering


def compute_c_remainder(x, d):
    return x % abs(d) if x >= 0 else -(-x % abs(d))


OPERATIONS = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: pow,
    FloorDiv: lambda x, d: x // d,
    ModularIndexing: lambda x, d, m: compute_c_remainder(x // d, m),
    functions.Mod: compute_c_remainder,
    functions.PythonMod: lambda x, d: x % d,
    functions.Min: min,
    functions.Max: max,
    Identity: lambda x: x,
}


def evaluate_index(e, point):
    """Returns the value that a kernel computes for `e` at `point`."""
    if e.is_Atom:
        return point[e] if e.is_Symbol else int(e)
    return OPERATIONS[type(e)](*(evaluate_index(arg, point) for arg in e.args))


def make_random_nest(rng, graph):
    sizes = [sympy.Integer(size) for size in (2, 3, 4, 8)] + [graph.m, graph.n, graph.n + 1]
    ranges = {v: math.prod(rng.sample(sizes, rng.randint(1, 2))) for v in (i, j)}

    def make_index(depth):
        if depth == 0:
            flipped = ranges[i] - 1 - i
            return rng.choice([i, j, i * ranges[j] + j, i + j * ranges[i], flipped, j - 2])
        x, d, m = make_index(depth - 1), rng.choice(sizes), rng.choice(sizes)
        makers = [
            lambda: FloorDiv(x, d),
            lambda: ModularIndexing(x, rng.choice([1, d]), m),
            lambda: ModularIndexing(x, 1, d) + rng.choice([d, m]) * FloorDiv(x, d),
            lambda: ModularIndexing(x, 1, d) + d * ModularIndexing(x, d, m),
            lambda: rng.choice([d, -1]) * x + make_index(depth - 1),
            lambda: rng.choice([Identity(x - 1), functions.Min(x, d), x + 1]),
        ]
        return rng.choice(makers)()

    # torch expands an index first, which can itself change a negative remainder.
    return ranges, sympy.expand(make_index(rng.randint(1, 3)))


def sample_points(rng, graph, ranges):
    for _ in range(25):
        point = {graph.m: rng.randint(2, 6), graph.n: rng.randint(2, 9)}
        for variable, extent in ranges.items():
            last = evaluate_index(extent, point) - 1
            point[variable] = rng.choice([0, last, rng.randint(0, last), rng.randint(0, last)])
        yield point


@pytest.mark.fuzz
def test_queries_on_random_indices(graph):
    rng, sizes = random.Random(SEED), graph.sizevars
    for _ in range(cases(150)):
        ranges, e = make_random_nest(rng, graph)
        simplified = sizes.simplify_with_ranges(e, ranges)
        reevaluated = simplified.xreplace({i: k}).xreplace({k: i})  # torch re-evaluates each node
        stride = sizevars.stride_at_vec_range(e, i, 4)
        limits = bounds.bound_sympy(e, {i: ValueRanges(0, 100), j: ValueRanges(0, 100)})
        is_nonnegative = IndexPropagation(None, ranges, {}).statically_true(e >= 0)
        merged, reindex, prune = sizes._simplify_loops([i, j], [*ranges.values()], [e])
        for point in sample_points(rng, graph, ranges):
            expected, case = evaluate_index(e, point), (e, ranges, point)
            assert evaluate_index(simplified, point) == expected, (simplified, case)
            assert evaluate_index(reevaluated, point) == expected, (reevaluated, case)
            assert limits.lower <= expected <= limits.upper, (limits, case)
            assert expected >= 0 or not is_nonnegative, case
            if not stride.has(i) and point[i] % 4 < 3:
                step = evaluate_index(e, {**point, i: point[i] + 1}) - expected
                assert evaluate_index(stride, point) == step, (stride, case)
            if len(merged) == 1:
                (inner,), (outer,) = prune([i, j]), {i, j} - {*prune([i, j])}
                flat = point[outer] * evaluate_index(ranges[inner], point) + point[inner]
                original_indices = dict(zip([i, j], map(int, reindex([flat]))))
                assert evaluate_index(e, {**point, **original_indices}) == expected, case
    assert not dimwise.torch.summary().fallbacks


def compute_max_magnitude(e, point):
    """Returns the largest magnitude at `point` of a subexpression of `e` with a loop variable.

    Other subexpressions are sizes, which have 64 bits.
    """
    parts = [part for part in sympy.preorder_traversal(e) if part.has(i, j)]
    return max((abs(evaluate_index(part, point)) for part in parts), default=0)


@pytest.mark.parametrize(
    "e",
    [
        FloorDiv(FloorDiv(i, 64) + 100 * j, 3),
        ModularIndexing(FloorDiv(i, 64) + 100 * j, 3, 7),
        ModularIndexing(1009 * ModularIndexing(j, 1, 1013) + i, 1, 1013),
    ],
)
@pytest.mark.parametrize("is_static", [True, False])
def test_an_index_that_fits_32_bits_still_does(graph, e, is_static):
    ranges = {i: sympy.Integer(128), j: sympy.Integer(2**23) if is_static else graph.n}
    simplified = graph.sizevars.simplify_with_ranges(e, ranges)
    last = {i: 127, j: 2**23 - 1, graph.n: 2**23}
    assert evaluate_index(simplified, last) == evaluate_index(e, last)
    assert (
        compute_max_magnitude(e, last) < 2**31 and compute_max_magnitude(simplified, last) < 2**31
    )


@pytest.mark.fuzz
def test_random_indices_need_no_wider_integers(graph):
    rng = random.Random(SEED)
    for _ in range(cases(150)):
        ranges, e = make_random_nest(rng, graph)
        simplified = graph.sizevars.simplify_with_ranges(e, ranges)
        # Any size would do for the limit of 32 bits, so those past it show the smallest growth.
        point = {graph.m: rng.choice([2, 2**40]), graph.n: rng.choice([2, 2**40])}
        point |= {
            variable: evaluate_index(extent, point) - 1 for variable, extent in ranges.items()
        }
        corners = [point | zeros for zeros in ({}, {i: 0}, {j: 0})]
        allowed = [
            2**31,
            evaluate_index(ranges[i] * ranges[j], point),
            *(compute_max_magnitude(e, p) for p in corners),
        ]
        assert max(compute_max_magnitude(simplified, p) for p in corners) <= max(allowed), (
            e,
            simplified,
            ranges,
            point,
        )


def test_mixed_radix_digits_are_recombined(graph):
    m, n = graph.m, graph.n
    e = ModularIndexing(i, 1, m) + m * ModularIndexing(i, m, n) + m * n * FloorDiv(i, m * n)
    assert graph.sizevars.simplify_with_ranges(e, {i: 7 * m * n}) == i
    e = ModularIndexing(i * n + j, n, m)
    assert graph.sizevars.simplify_with_ranges(e, {i: m, j: n}) == i


def test_a_remainder_that_may_be_negative_is_unchanged(graph):
    e = ModularIndexing(i - 2, 1, 4)
    assert graph.sizevars.simplify_with_ranges(e, {i: graph.n}) == e
    assert not graph.sizevars.statically_known_geq(e, 0)
    assert not IndexPropagation(None, {i: graph.n}, {}).statically_true(e >= 0)


def test_a_simplified_operand_keeps_its_sign(graph):
    eights = ModularIndexing(i, 1, 8) - i  # a multiple of the modulus, once it is simplified
    e = ModularIndexing(graph.m * j + eights, 1, 2)
    simplified = graph.sizevars.simplify_with_ranges(e, {i: graph.n, j: graph.n})
    assert evaluate_index(simplified, {graph.m: 5, i: 8, j: 1}) == -1


def test_a_remainder_is_never_given_a_negative_operand(graph):
    m, n = graph.m, graph.n
    # In normal form the multiple of n is gone, which leaves -1 - i.
    e = ModularIndexing(m * n - 1 - i, 1, n, evaluate=False)
    simplified = graph.sizevars.simplify_with_ranges(e, {i: m * n})
    assert [evaluate_index(simplified, {m: 2, n: 3, i: position}) for position in range(6)] == [
        2,
        1,
        0,
        2,
        1,
        0,
    ]


def test_static_queries_add_no_guards(graph):
    sizes, m, n = graph.sizevars, graph.m, graph.n
    assert sizes.statically_known_equals(FloorDiv(n, 2) + FloorDiv(n + 1, 2), n)
    assert sizes.statically_known_lt(n, m * n) and sizes.statically_known_leq(n, n)
    assert sizes.statically_known_gt(m * n, 3) and not sizes.statically_known_gt(m * n, 4)
    assert sizes.statically_known_multiple_of(n - functions.Mod(n, 8), 4)
    assert sizes.statically_known_multiple_of(m * n + m, n + 1)
    assert not sizes.statically_known_multiple_of(5, functions.PythonMod(n, 2))
    assert not sizes.statically_known_lt(m, n) and not sizes.is_size_one_or_false(n)
    assert not sizes.shape_env.guards
    sizes.check_lt(m, n)
    assert sizes.statically_known_lt(m, n)


def test_hints_evaluate_at_the_traced_sizes(graph):
    sizes, m, n = graph.sizevars, graph.m, graph.n
    assert sizes.optimization_hint(FloorDiv(m * n, 2)) == sizes.guarding_hint_or_throw(m + 4) == 7
    assert sizes.stride_hints(m * n * i + 2 * j + 9, [i, j, k]) == [15, 2, 0]
    unbacked = sizes.shape_env.create_unbacked_symint().node.expr
    assert [sizes.optimization_hint(2 * unbacked, fallback) for fallback in (8, 9)] == [16, 18]


def test_sizes_asserted_equal_get_one_hint(graph):
    sizes = graph.sizevars
    u, v, w = (sizes.shape_env.create_unbacked_symint().node.expr for _ in range(3))
    sizes.check_equals(u * v + w * w, graph.m * graph.n)
    assert sizes.optimization_hint(4 * u * v + 4 * w * w + 1) == 61
    assert sizes.optimization_hint(u + graph.n, fallback=10) == 15


def test_loops_merge_in_any_order(graph):
    m, n = graph.m, graph.n
    for order in itertools.permutations([(i, m), (j, n), (k, sympy.Integer(4))]):
        variables, sizes = map(list, zip(*order))
        merge = graph.sizevars._simplify_loops
        assert merge(variables, sizes, [4 * n * i + 4 * j + k])[0] == [4 * m * n]
        assert set(merge(variables, sizes, [5 * n * i + 5 * j + k])[0]) == {m * n, 4}


def test_floats_and_predicates_among_a_loop_nests_formulas(graph):
    m, n, merge = graph.m, graph.n, graph.sizevars._simplify_loops
    assert merge([i, j], [m, n], [n * i + j, functions.ToFloat(n), n > 7])[0] == [m * n]
    assert merge([i, j], [m, n], [n * i + j, functions.ToFloat(j)])[0] == [m, n]
    assert merge([i, j], [m, n], [n * i + j, j > 1])[0] == [m, n]


def test_block_matchers_return_dims_and_strides(graph):
    m, n, match = graph.m, graph.n, BlockPatternMatcher.match_mod_div_block_expr
    e = 7 * ModularIndexing(i, 1, n) - ModularIndexing(i, n, 4) + 100 * FloorDiv(i, 4 * n)
    dims, strides, positions = match(e, i, 4 * m * n, 2)
    assert (dims, strides) == ([m, 4, n], [100, -1, 7])
    assert positions == [FloorDiv(i, 4 * n), ModularIndexing(i, n, 4), ModularIndexing(i, 1, n)]
    assert match(e, i, 4 * m * n + 1, 3) is None
    assert match(FloorDiv(i + 4, 4, evaluate=False), i, 4 * n, 2) is None
    assert BlockPatternMatcher.match_affine_block_expr(m * i + n * i, i) == m + n
    assert BlockPatternMatcher.match_affine_block_expr(i * i, i) is None


def test_triton_loads_a_strided_view_through_a_block_pointer(graph, monkeypatch):
    # torch queries the installed Triton, which this test does not require.
    monkeypatch.setattr(triton_utils, "has_triton_block_ptr", lambda: True)
    numel, stride, one = 32 * graph.n, graph.m * graph.n, sympy.S.One
    with torch._inductor.config.patch({"triton.use_block_ptr": True}):
        with graph.set_current_device(torch.device("cpu")):
            kernel = TritonKernel(
                {"x": numel, "r0_": one},
                features=SIMDKernelFeatures([], numel, one),
                override_persistent_reduction=False,
                override_cooperative_reduction=False,
            )
            with kernel:
                (a, _, c), _ = kernel.set_ranges([graph.n, 4, 8], [])
                options = kernel.indexing(stride * a + graph.m * c + 3, block_ptr=True)
    assert isinstance(options, BlockPtrOptions)
    strides = [graph.sizevars.remove_precomputed_replacements(s) for s in options.strides]
    assert (options.shape, strides) == ([graph.n, 8], [stride, graph.m])
    assert options.order == [1, 0]
    assert options.constant_offset == 3


def test_shape_env_distinguishes_c_remainder_from_floor_remainder(graph):
    env, signed = graph.sizevars.shape_env, ModularIndexing(graph.n - 9, 1, 4)
    assert env._maybe_evaluate_static(sympy.Eq(signed, functions.PythonMod(graph.n - 9, 4))) is None
    env._set_replacement(graph.n, graph.m + 2, "a guard")
    assert env.replace(signed) == ModularIndexing(graph.m - 7, 1, 4)


def test_strides_that_sympy_cannot_compare_are_ordered_by_their_hints(graph):
    strides = [8 * FloorDiv(graph.n, 2), sympy.Integer(1), sympy.Integer(8)]
    assert torch._inductor.ir.get_stride_order(strides) == [2, 0, 1]
