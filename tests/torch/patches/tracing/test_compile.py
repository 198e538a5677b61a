import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

from support.scale import SEED, cases
from support.torch_models import export


def compile_dynamic(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)


def test_remainder_that_sympy_folds_to_zero_matches_eager(plugin):
    def function(x):
        a, b = x.shape
        return x + 1 if (2 * a + 2) * (2 * b) % 12 == 0 else x - 1

    run = compile_dynamic(function)
    for shape in [(4, 5), (5, 4), (4, 6), (7, 5)]:
        x = torch.randn(shape)
        torch.testing.assert_close(run(x), function(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_nested_division_by_a_negative_matches_eager(plugin, backend):
    def function(x):
        return x.new_zeros(1) + x.shape[0] // 2 // -3

    run = compile_dynamic(function, backend)
    for rows in (7, 6, 13):
        torch.testing.assert_close(run(torch.ones(rows)), function(torch.ones(rows)))


def transpose_blocks(x, k):
    return F.pad(x, (0, -x.shape[1] % k)).view(x.shape[0], -1, k).transpose(1, 2).flatten(1)


STEPS = [
    transpose_blocks,
    lambda x, k: x.t(),
    lambda x, k: x[:, ::k],
    lambda x, k: x[1:] if x.shape[0] > k else x,
    lambda x, k: x[:, : (x.shape[1] + 1) // k + 1],
    lambda x, k: x[:, -k:],
    lambda x, k: x[:, x.shape[1] // k :],
    lambda x, k: F.pad(x, (k, x.shape[0] % k, 0, 1)),
    lambda x, k: torch.cat([x[::2], x[1::2]]) + x,
    lambda x, k: torch.cat([x, x[:, :1].expand(-1, k)], 1),
    lambda x, k: x.repeat(k, 1).reshape(x.shape[1], -1),
    lambda x, k: x.reshape(1, -1).expand(k, -1),
    lambda x, k: x * 2 if x.numel() % k == 0 else x - x.shape[1] // -k,
    lambda x, k: x + min(x.shape[0], 2 * k) - max(1, x.shape[1] // k),
]


def make_random_program(rng):
    steps = [(rng.choice(STEPS), rng.randint(2, 4)) for _ in range(rng.randint(2, 5))]

    def program(x):
        for step, k in steps:
            x = step(x, k)
        return x + 0

    return program


def make_random_input(rng, minimum):
    return torch.randn(rng.randint(minimum, 13), rng.randint(minimum, 13))


@pytest.mark.fuzz
def test_random_compiled_programs_match_eager(plugin):
    rng = random.Random(SEED)
    for _ in range(cases(8)):
        torch._dynamo.reset()
        program = make_random_program(rng)
        run = compile_dynamic(program)
        for attempt in range(40):
            x = make_random_input(rng, 2)
            # Recompiling is slow, so after a few, only the sizes that the guards accept are run.
            with torch.compiler.set_stance("default" if attempt < 3 else "eager_on_recompile"):
                torch.testing.assert_close(run(x), program(x))


@pytest.mark.fuzz
@pytest.mark.slow
def test_random_exported_programs_match_eager(plugin):
    rng, accepted_count = random.Random(SEED), 0
    for index in range(cases(20)):
        program = make_random_program(rng)
        exported = export(program, make_random_input(rng, 5), Dim.AUTO, Dim.AUTO)
        run = (exported if index % 3 else exported.run_decompositions()).module()
        for _ in range(40):
            x = make_random_input(rng, 2)
            try:
                result = run(x)
            except AssertionError as error:
                assert "Guard failed" in str(error)
                continue
            torch.testing.assert_close(result, program(x))
            accepted_count += 1
    assert accepted_count > 100


def test_a_size_of_one_never_takes_the_wrong_branch(plugin):
    """An exported program accepts 1 although torch traces as if each size were at least 2."""

    def branch(x):
        return x + 1 if (x.shape[0] + 1) // 2 < x.shape[0] else x - 1

    with pytest.raises(AssertionError, match="Guard failed"):
        export(branch, torch.ones(6), Dim.AUTO).module()(torch.ones(1))
    clamp = export(lambda x: x * max(1, x.shape[0] // 2), torch.ones(6), Dim.AUTO).module()
    assert clamp(torch.ones(1)).item() == 1


def test_gradients_through_cond_match_eager(plugin):
    def function(x):
        y = transpose_blocks(x, 4)[:, ::2]
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y * y.shape[1], (y,)).sum()

    run = compile_dynamic(function)
    for shape in [(3, 10), (2, 11), (5, 18), (4, 9)]:
        for sign in (1, -1):
            x = (sign * torch.rand(shape)).requires_grad_()
            torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (run, function)))


def test_specialized_floats_need_no_second_trace(plugin):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4))
    backend, ids = CompileCounterWithBackend("aot_eager"), torch.randint(9, (3, 5))
    run = compile_dynamic(model, backend)
    torch.testing.assert_close(run(ids), model(ids))
    assert backend.frame_count == 1
    model[1].eps = 0.5
    torch.testing.assert_close(run(ids), model(ids))


def test_floats_that_vary_stay_dynamic(plugin):
    backend, x = CompileCounterWithBackend("aot_eager"), torch.randn(5)
    run = compile_dynamic(lambda x, scale: x * scale, backend)
    for scale in (0.5, 1.5, -2.0):
        torch.testing.assert_close(run(x, scale), x * scale)
    assert backend.frame_count == 1


def test_cached_outputs_keep_their_layout_and_aliasing(plugin):
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def describe_outputs(x):
        outputs = [x[1:, ::2], x.t() * 2, x.view(torch.int32), x.to(torch.complex64).conj()[1:]]
        return [
            (
                str((y.shape, y.stride(), y.storage_offset(), y.dtype, y.is_conj(), y._is_view())),
                y.untyped_storage()._cdata == x.untyped_storage()._cdata,
            )
            for y in outputs
        ]

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            x = mode.from_tensor(torch.randn(7, 10))
        computed, hits = describe_outputs(x), FakeTensorMode.cache_info().hits
        assert describe_outputs(x) == computed and FakeTensorMode.cache_info().hits > hits


def test_branch_on_a_float_remainder_matches_eager(plugin):
    def program(x, p):
        return torch.nn.functional.normalize(x, p=p) + (1 if p % 2 == 0 else 2)

    run = compile_dynamic(program)
    for p in (0.5, 2.0, 3.0):
        x = torch.rand(3, 4)
        torch.testing.assert_close(run(x, p), program(x, p))


def test_float_from_a_masked_signed_integer_matches_eager(plugin):
    def program(x, k):
        return x + (k & 3) * 0.5

    run = compile_dynamic(program)
    for k in (7, -6, 10):
        torch.testing.assert_close(run(torch.ones(3), k), program(torch.ones(3), k))
