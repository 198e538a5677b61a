import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import dimwise.torch
from support.torch_models import export, size

LOAD_SCRIPT = """
import sys, torch
for path in sys.argv[1:]:
    program = torch.export.load(path + ".pt2")
    # Upstream torch retraces the arithmetic to decompose, and miscomputes the first program's.
    for variant in (program, program.run_decompositions() if "pad_and_sum" in path else program):
        for x, expected in torch.load(path + ".pt"):
            torch.testing.assert_close(variant.module()(x), expected)
assert "dimwise" not in sys.modules
"""


def compute_size_arithmetic(x):
    a, b = x.shape
    return x.new_zeros(a // 2 + 1) + a // 2 // -3 + (2 * a + 2) * (2 * b) % 12 + (3 - a) % b


def pad_and_sum(x):
    kept = x[x[:, 0] > 0]
    return torch.nn.functional.pad(x, (0, -x.shape[1] % 4)).sum(0) + kept.sum()


@pytest.mark.slow
def test_saved_programs_run_without_the_plugin(plugin, tmp_path):
    paths = []
    for function in (compute_size_arithmetic, pad_and_sum):
        paths.append(str(tmp_path / function.__name__))
        program = export(function, torch.randn(7, 5), Dim.AUTO, Dim.AUTO)
        torch.export.save(program, paths[-1] + ".pt2")
        inputs = [torch.randn(shape) for shape in [(7, 5), (4, 5), (13, 9), (6, 7)]]
        torch.save([(x, function(x)) for x in inputs], paths[-1] + ".pt")
    subprocess.run([sys.executable, "-c", LOAD_SCRIPT, *paths], check=True)


def test_a_program_is_decomposed_after_uninstall():
    with dimwise.torch.enabled():
        program = export(pad_and_sum, torch.randn(7, 5), Dim.AUTO, Dim.AUTO)
    x = torch.randn(9, 6)
    torch.testing.assert_close(program.run_decompositions().module()(x), pad_and_sum(x))


def test_disk_caches_are_not_shared_with_upstream_torch():
    def function(x):
        return x.new_zeros(1) + x.shape[0] // 2 // -3

    def reset_and_compile():
        torch._dynamo.reset()
        counters.clear()
        result = torch.compile(function, dynamic=True)(torch.ones(7))
        return result.item(), counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        upstream_result, _ = reset_and_compile()
        with dimwise.torch.enabled():
            assert [reset_and_compile(), reset_and_compile()] == [(-1, 0), (-1, 1)]
        assert reset_and_compile() == (upstream_result, 1)


def test_cached_graphs_keep_the_guards_that_proofs_used(plugin):
    env = ShapeEnv()
    a, b, c = size(env, "a", 16), size(env, "b", 16), size(env, "c", 8)

    def is_accepted(value):
        code = env.produce_guards_expression([a], guards=env.get_pruned_guards([a]))
        return env.evaluate_guards_expression(code, [value])

    assert a % 8 == 0 and b % 16 == 0 and c % 4 == 0 and a == b
    assert is_accepted(32) and not is_accepted(24)
    assert a % c == 0
    assert not is_accepted(32)
