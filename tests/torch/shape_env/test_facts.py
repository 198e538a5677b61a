"""A fact is used only where something has already enforced it."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.sizevars import SizeVarAllocator
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false, statically_known_true
from torch.utils._sympy.functions import ModularIndexing
from torch.utils._sympy.symbol import SymT, make_symbol

import dimwise as dw
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.queries import decide_predicate
from support.tensor_programs import Ring, in_prefix
from support.torch_models import size

T = torch.tensor


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export_function(function, inputs, *dims, **options):
    shapes = {"inputs": dims} if dims else None
    return torch.export.export(Model(function), inputs, dynamic_shapes=shapes, **options)


def save_and_load(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


def compile_aoti_package(program):
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))


def get_input_size(program, dim=0):
    return program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[dim]


def compile_dynamic(function, backend="aot_eager"):
    return torch.compile(function, dynamic=True, fullgraph=True, backend=backend)


@pytest.fixture(autouse=True)
def capture_scalar_outputs(plugin):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


def sum_blocks_of_four(x, k):
    u = k[0].item()
    torch._check(u >= 0)
    return x.view(u, 4).sum()


def test_query_purpose_selects_the_facts():
    answers = []

    def record_answers(x, y, k):
        n, m, u0, u1 = x.shape[0], y.shape[0], k[0].item(), k[1].item()
        for fact in m % 8 == 0, u0 <= u1, u1 <= m:
            torch._check(fact)
        for query in m % 4 == 0, n >= 2, u0 <= m, (n + 1) // 2 < n:
            answers.append([decide_predicate(query.node.term, purpose) for purpose in QueryPurpose])
        return x + 1

    inputs = torch.ones(8), torch.ones(16), T([1, 2])
    export_function(record_answers, inputs, {0: Dim("n", min=1, max=64)}, {0: Dim.AUTO}, None)
    assert answers == [
        [True, True, True, True],
        [True, True, True, None],
        [True, True, None, None],
        [True, None, None, None],
    ]


# Unenforced guards


def simplify_wrapped_index(width):
    variable = make_symbol(SymT.INDEX, 0, integer=True, nonnegative=True)
    sizevars = SizeVarAllocator(width.node.shape_env)
    index = ModularIndexing(variable, 1, 128)
    return index, sizevars.simplify_with_ranges(index, {variable: width.node.expr})


def test_post_export_guard_narrows_no_range_and_simplifies_no_index():
    program = export_function(torch.sin, (torch.ones(50),), {0: Dim("w", min=8, max=1000)})
    width = get_input_size(program)
    assert 192 * width <= 20480 and width < 100
    assert not statically_known_true(width < 128)
    assert width < 128 and len(width.node.shape_env.guards) == 2
    assert width.node.shape_env.var_to_range[width.node.expr].upper == 1000
    assert dw.eval_upper_bound(width) == 1000
    index, simplified = simplify_wrapped_index(width)
    assert simplified == index


def test_cross_check_detects_an_answer_from_an_unenforced_guard(plugin):
    width = get_input_size(
        export_function(torch.sin, (torch.ones(50),), {0: Dim("w", min=8, max=1000)})
    )
    assert 192 * width <= 20480
    fact_store = get_adapter(width.node.shape_env).fact_store
    fact_store.guarded.pending.append(fact_store.facts[-1].predicate)
    with pytest.raises(plugin.CrossCheckError, match="% 128"):
        simplify_wrapped_index(width)


@pytest.mark.parametrize("minimum", [0, 1, 2])
def test_generated_code_uses_the_declared_minimum(minimum):
    rows = get_input_size(
        export_function(torch.sin, (torch.ones(8),), {0: Dim("n", min=minimum, max=64)})
    )
    sizevars = SizeVarAllocator(rows.node.shape_env)
    known = [sizevars.statically_known_geq(rows.node.expr, bound) for bound in (0, 1, 2)]
    assert known == [bound <= minimum for bound in (0, 1, 2)]


def test_branch_that_requires_min_size_two_is_guarded_and_not_statically_known():
    def branch_on_half(x):
        n = x.shape[0]
        assert not statically_known_true((n + 1) // 2 < n)
        return x + 1 if (n + 1) // 2 < n else x - 1

    run = export_function(branch_on_half, (torch.ones(8),), {0: Dim("n", min=1, max=64)}).module()
    assert run(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="Guard failed"):
        run(torch.ones(1))


@pytest.mark.parametrize("strict", [False, True])
def test_model_check_is_enforced_for_sizes_below_two(strict):
    def check_minimum(x):
        torch._check(x.shape[0] > 1)
        return x + 1

    program = export_function(check_minimum, (torch.ones(8),), {0: Dim("n", max=64)}, strict=strict)
    assert program.module()(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(torch.ones(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() + (100 if x.shape[0] // 4 == x.shape[0] else 1),
        lambda x: x.t().reshape(-1).narrow(0, 0, x.shape[1]).sum(),
    ],
)
def test_predicate_that_fails_only_for_an_empty_input_is_guarded(function):
    dims = {0: Dim("n", max=9), 1: Dim("m", min=4, max=12)}
    run = export_function(function, (torch.ones(3, 5),), dims).run_decompositions().module()
    assert run(torch.ones(1, 4)) == function(torch.ones(1, 4))
    with pytest.raises(AssertionError, match="Guard failed"):
        run(torch.ones(0, 4))


@pytest.mark.slow
def test_aoti_package_matches_eager_over_the_declared_range():
    conv, table = nn.Conv2d(3, 8, 3).requires_grad_(requires_grad=False), torch.randn(128)

    def run_network(image, x, a, b, c, k):
        y, u = conv(image), k[0].item()
        for predicate in u >= 0, u <= c.shape[0], u <= a.shape[0] + 1:
            torch._check(predicate)
        wrapped = y + table[torch.arange(y.shape[3]) % 128]
        return wrapped, x.t().reshape(-1)[-2:] + 1, (c * a + b).narrow(0, 0, u)

    def make_inputs(width, rows):
        x = torch.arange(64.0).view(16, 4)[4 : 4 + rows]
        return torch.randn(1, 3, 64, width), x, *torch.randn(3, rows + 1).clone().unbind(), T([2])

    dims = {3: Dim("w", min=8, max=1000)}, {0: Dim("n", min=1, max=64)}, *[{0: Dim.AUTO}] * 3, None
    run = compile_aoti_package(export_function(run_network, make_inputs(50, 8), *dims))
    for arguments in make_inputs(8, 1), make_inputs(200, 8), make_inputs(1000, 2):
        torch.testing.assert_close(run(*arguments), run_network(*arguments), rtol=1e-4, atol=1e-4)


def test_aoti_package_enforces_the_guards_of_a_loaded_program():
    def branch_on_length(x, y):
        return x + y if x.shape[0] % 3 != 0 and x.shape[0] > 4 else x - y

    program = save_and_load(
        export_function(branch_on_length, (torch.ones(8), torch.ones(8)), *[{0: Dim.AUTO}] * 2)
    )
    run = compile_aoti_package(program)
    assert run(torch.ones(5), torch.ones(5)).tolist() == [2] * 5
    for lengths in (9, 9), (4, 4), (8, 7):
        with pytest.raises(RuntimeError, match="compiled for sizes with"):
            run(*map(torch.ones, lengths))


def test_a_loaded_program_keeps_its_guards_when_decomposed():
    program = export_function(
        lambda x: x + 1 if x.shape[0] % 2 else x - 1, (torch.ones(5),), {0: Dim.AUTO}
    )
    run = save_and_load(program).run_decompositions().module()
    assert run(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(AssertionError, match="Guard failed"):
        run(torch.ones(4))


# Runtime asserts that do not run


def test_subgraph_assert_does_not_decide_an_outer_branch():
    def f(x, k, p):
        y = torch.cond(p, sum_blocks_of_four, lambda x, k: x.sum(), (x, k))
        return y * (100 if x.shape[0] % 4 == 0 else 1)

    run = compile_dynamic(f)
    assert run(torch.ones(8), T([2]), T(data=True)) == 800
    assert run(torch.ones(6), T([2]), T(data=False)) == 6


def test_subgraph_assert_does_not_constrain_outer_data():
    def f(x, k, p):
        outer = k[1].item()

        def scale_checked(x, k):
            inner = k[0].item()
            torch._check(outer <= inner)
            torch._check(inner <= x.shape[0])
            return x * (2 if inner - outer >= 0 else 3)

        y = torch.cond(p, scale_checked, lambda x, k: x.clone(), (x, k))
        return y * (100 if guard_or_false(outer <= x.shape[0]) else 1)

    assert compile_dynamic(f)(torch.ones(4), T([2, 9]), T(data=False)).tolist() == [1] * 4


def test_subgraph_assert_does_not_narrow_an_input_range():
    def f(x, k, p):
        return torch.cond(p, lambda x, k: in_prefix(x, k, 4), lambda x, k: x.sum(), (x, k))

    inputs = torch.ones(8), T([0, 5]), T(data=True)
    run = export_function(f, inputs, {0: Dim("n", min=2, max=64)}, None, None).module()
    assert run(*inputs) == 5 and run(torch.ones(2), T([0, 0]), T(data=False)) == 2


def test_branches_may_have_contradictory_asserts():
    def f(x, k, p):
        return torch.cond(p, sum_blocks_of_four, lambda x, k: sum_blocks_of_four(x[2:], k), (x, k))

    assert compile_dynamic(f)(torch.ones(10), T([2]), T(data=False)) == 8


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 1, 2)])
def test_a_check_on_a_replaced_symbol_still_runs(order):
    def f(x, a, b):
        total, used, n = a[0].item(), b[0].item(), x.shape[0]
        predicates = used >= 0, used <= total, total == n, used <= n
        for index in order:
            torch._check(predicates[index])
        return x.narrow(0, 0, used) + 0.5

    run, x = compile_dynamic(f, "inductor"), torch.arange(100.0)[:5].detach()
    assert run(x, T([5]), T([2])).tolist() == [0.5, 1.5]
    with pytest.raises(RuntimeError):
        run(x, T([5]), T([8]))


@pytest.mark.parametrize(("u", "v"), [(101, 4), (8, 4), (7, -1)])
def test_no_check_is_dropped_for_one_that_torch_never_emits(u, v):
    def f(a, b):
        u, v = a.item(), b.item()
        for predicate in u >= 0, torch.sym_int(v / 2) >= 0, v >= 0, u <= 7.5, u <= v + 8:
            torch._check(predicate)
        return a + b

    run = export_function(f, (T(4), T(4))).module()
    assert run(T(7), T(0)) == 7
    with pytest.raises(RuntimeError):
        run(T(u), T(v))


def test_a_cached_backward_is_keyed_on_its_forwards_asserts():
    def sum_checked(x, k):
        u = k[0].item()
        torch._check(u >= 0)
        torch._check(u <= x.shape[0])
        return Ring.apply(x, u).sum()

    def sum_unchecked(x, k):
        u = k[0].item()
        torch._check(u >= 0)
        return Ring.apply(x, u).sum()

    for f, u in (sum_checked, 3), (sum_unchecked, 6):
        x = torch.ones(5, requires_grad=True)
        compile_dynamic(f, "inductor")(x, T([u])).backward()
    assert x.grad.tolist() == [2, 1, 1, 1, 1]


# Retracing


def test_retrace_activates_an_assert_when_its_last_symbol_is_bound():
    env = ShapeEnv()
    n, start, end = size(env, "n", 8), env.create_unbacked_symint(), env.create_unbacked_symint()
    torch._check(start <= end)
    torch._check(end <= n)
    assert statically_known_true(start <= n)
    get_adapter(env).bind_symbol(start.node.expr)
    assert not statically_known_true(start <= n)
    get_adapter(env).bind_symbol(end.node.expr)
    assert statically_known_true(start <= n)


def trim_padding(x, lengths):
    longest = lengths.max().item()
    return x[:, :longest] * (torch.arange(longest) < lengths[:, None])


def slice_prefix(x, lengths):
    return x[:, : (n := lengths[0].item())], torch.arange(n)


@pytest.mark.parametrize("function", [trim_padding, slice_prefix])
def test_retrace_accepts_a_slice_that_later_facts_resolve(function):
    x = torch.randn(2, 8)
    run = export_function(function, (x, T([3, 5]))).run_decompositions().module()
    for lengths in T([1, 1]), T([8, 2]), T([0, 0]):
        torch.testing.assert_close(run(x, lengths), function(x, lengths))


def test_a_guard_with_a_minimum_is_not_narrowed_by_decomposing():
    def f(x, y):
        torch._check(torch.sym_min(x.shape[0], 4) <= y.shape[0])
        torch._check((x.shape[0] % 3 == 0) | (y.shape[0] > 8))
        return x.sum() + y.sum()

    program = export_function(f, (torch.ones(3), torch.ones(5)), *[{0: Dim.AUTO}] * 2)
    run = program.run_decompositions().module()
    assert run(torch.ones(7), torch.ones(9)) == 16
    with pytest.raises(AssertionError, match="Guard failed"):
        run(torch.ones(6), torch.ones(3))


def test_guards_deferred_by_torch_remain_runtime_asserts():
    def f(x, y, t):
        k = torch.sym_min(x.shape[0], 4)
        torch._check(k <= y.shape[0])
        torch._check(t[0].item() <= y.shape[0] + 1)
        return y[:k].sum()

    inputs, dims = (torch.ones(3), torch.ones(5), T([2])), ({0: Dim.AUTO}, {0: Dim.AUTO}, None)
    program = export_function(f, inputs, *dims, prefer_deferred_runtime_asserts_over_guards=True)
    run = program.run_decompositions().module()
    assert run(torch.ones(6), torch.ones(9), T([2])) == 4
    with pytest.raises(RuntimeError):
        run(torch.ones(6), torch.ones(3), T([2]))


def test_suffix_slice_is_correct_with_size_oblivious_tracing():
    def sum_suffix(x):
        return x[max(0, x.shape[0] - 10) :].sum()

    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = export_function(sum_suffix, (torch.ones(20),), {0: Dim("n", min=2, max=64)})
        run = program.run_decompositions().module()
    assert [run(torch.ones(n)) for n in (2, 10, 11, 64)] == [2, 10, 10, 10]


# What other parts of torch read


def test_replacements_are_one_step_long():
    env = ShapeEnv()
    a, b, c = (size(env, name, 5) for name in "abc")
    assert b == c and a == b and a == c
    assert not any(t.free_symbols & env.replacements.keys() for t in env.replacements.values())


def test_a_check_with_a_quotient_narrows_the_range():
    def f(x, k):
        torch._check(x.shape[0] <= 64)
        u = k.item()
        torch._check(u >= 0)
        torch._check((u + 3) // 4 <= x.shape[0])
        return torch.ones(u) + x.sum()

    program = export_function(f, (torch.ones(32), T(2)), {0: Dim.AUTO(max=64)}, None)
    assert 256 in [known.upper for known in program.range_constraints.values()]


def test_dtensor_size_proxies_are_reconstructed():
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def append_first_row(x):
        return torch.cat([x, x[:1]]).flatten() * 2

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        cases = [(append_first_row, Replicate(), 70), (append_first_row, Shard(0), 130)]
        for f, placement, length in [
            *cases,
            (lambda x: (x[1:] @ x.t()).flatten(), Replicate(), 30),
        ]:
            torch._dynamo.reset()
            x = DTensor.from_local(torch.ones(6, 10), mesh, [placement], run_check=False)
            assert compile_dynamic(f)(x).shape == (length,)
    finally:
        torch.distributed.destroy_process_group()


def test_the_fake_tensor_cross_check_passes():
    def f(x, lengths):
        return x.new_empty(lengths.sum().item()).fill_(1) + x.nonzero().shape[0]

    with torch._dynamo.config.patch(fake_tensor_cache_crosscheck_enabled=True):
        program = export_function(f, (torch.ones(4), T([1, 2]))).run_decompositions({})
    assert program.module()(torch.ones(4), T([1, 1])).tolist() == [5, 5]


def test_specialized_float_does_not_affect_the_next_function():
    compile_dynamic(lambda x, s: x + 1 if s > 0 else x, "eager")(torch.ones(3), 0.5)
    scale = compile_dynamic(lambda x, s: x * s, "eager")
    assert [scale(torch.ones(3), 0.5 + i)[0] for i in range(12)][-1] == 11.5


def test_draft_export_reports_the_user_frame():
    def f(x, k):
        w = k.item() * 3 + 1
        return x + 1 if w > 10 else x - 1

    report = torch.export.draft_export(Model(f), (torch.ones(3), T(4)))._report
    assert "dimwise/torch" not in str(report) and "w: [" in str(report)
    assert report.expressions_created


def test_draft_export_shows_the_variables_of_one_line():
    def f(x, k):
        w, unrelated, sizes = k.item(), x + 1, [x.shape[0], "rows"]
        is_long = bool(w > sizes[0] + x.ndim)
        return unrelated * is_long

    shapes = (({0: Dim.DYNAMIC}, None),)
    program = torch.export.draft_export(Model(f), (torch.ones(3), T(4)), dynamic_shapes=shapes)
    frame_locals = program._report.failures[0].data["frame_locals"]
    assert frame_locals["loc"] == "is_long = bool(w > sizes[0] + x.ndim)"
    assert list(frame_locals["locals"]) == ["w", "sizes", "x"]
    assert list(frame_locals["symbols"]) == frame_locals["locals"]["sizes"]


def test_derived_dim_accepts_a_root_range_from_one_to_two():
    root = Dim("rows", min=1, max=2)
    inputs = torch.ones(2, 2), torch.ones(3, 2)
    program = export_function(lambda x, y: F.relu(x + y[1:]), inputs, {0: root}, {0: root + 1})
    assert program.module()(torch.ones(1, 2), torch.ones(2, 2)).tolist() == [[2, 2]]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_an_assert_that_equates_data_with_a_size_runs(backend, length):
    def f(y, k):
        count = k.item()
        torch._check(count == y.shape[0])
        return y + torch.ones(count)

    run, y = compile_dynamic(f, backend), torch.zeros(length)
    assert torch.equal(run(y, T(length)), y + 1)
    with pytest.raises(RuntimeError):
        run(y, T(length + 2))


def test_a_guard_made_inside_a_branch_reaches_the_exported_program():
    def scale(v):
        return v * (2 if (v.shape[0] + 1) // 2 < v.shape[0] else 3)

    def f(x, p):
        return torch.cond(p, scale, torch.neg, (x,))

    module = export_function(f, (torch.ones(6), T(True)), {0: Dim.AUTO}, None).module()
    assert torch.equal(module(torch.ones(2), T(True)), torch.full((2,), 2.0))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(1), T(True))


def test_cond_accepts_a_clamped_slice_of_any_length():
    def f(x, p):
        return torch.cond(p, lambda v: v.sum(), lambda v: -v.sum(), (x[-8:],))

    module = export_function(
        f, (torch.ones(6), T(True)), {0: Dim("n", min=0, max=99)}, None
    ).module()
    for n in (0, 1, 8, 99):
        assert module(torch.ones(n), T(False)) == -min(n, 8)


def test_an_assert_on_data_is_not_dropped_for_a_size_of_at_least_two():
    def f(x, k):
        count = k.item()
        torch._check(count <= 2)
        torch._check(count <= x.shape[0])
        return x + count

    module = export_function(f, (torch.ones(6), T(1)), {0: Dim.AUTO}, None).module()
    assert module(torch.ones(1), T(1)) == 2
    with pytest.raises(RuntimeError):
        module(torch.ones(1), T(2))


def test_slice_whose_length_is_constant_upstream_adds_no_guard():
    def subtract_neighbors(x):
        return x[-2:][1:] - x[:-1]

    module = export_function(
        subtract_neighbors, (torch.ones(5),), {0: Dim("n", min=1, max=9)}
    ).module()
    for x in map(torch.randn, (1, 2, 9)):
        assert torch.equal(module(x), subtract_neighbors(x))


def test_query_that_requires_equal_sizes_compiles():
    def f(x, k):
        count = k.item()
        torch._check(count <= x.shape[0])
        return x + 1 if count <= x.shape[1] else x - 1

    assert torch.equal(compile_dynamic(f)(torch.zeros(4, 4), T(3)), torch.ones(4, 4))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_assert_on_a_value_that_nothing_else_uses_runs(strict):
    def f(y, k):
        torch._check(k.item() == y.shape[0])
        return y + 1

    program = export_function(f, (torch.ones(5), T(5)), {0: Dim.AUTO}, None, strict=strict)
    for module in (program.module(), save_and_load(program).run_decompositions().module()):
        assert module(torch.ones(3), T(3)).sum() == 6
        with pytest.raises(RuntimeError):
            module(torch.ones(3), T(4))


def test_strict_export_does_not_guard_on_whether_an_output_is_a_view():
    def f(x):
        suffix = x[:, -x.shape[0] :]
        return suffix, suffix.reshape(-1)

    module = export_function(
        f, (torch.ones(6, 4),), {0: Dim.AUTO, 1: Dim.AUTO}, strict=True
    ).module()
    for x in map(torch.randn, [(4, 0), (4, 1), (2, 9)]):
        torch.testing.assert_close(module(x), f(x))
