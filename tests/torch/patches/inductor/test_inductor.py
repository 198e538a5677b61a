"""Programs compiled by Inductor with the plug-in, against eager."""

import shutil

import pytest
import torch

import dimwise.torch
from support.scale import SEED, cases
from support.view_programs import check_random_programs, numbered

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.fixture(autouse=True)
def plugin():
    torch._dynamo.reset()
    with (
        dimwise.torch.enabled(),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._dynamo.config.patch(recompile_limit=64),
    ):
        yield
    torch._dynamo.reset()


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(SEED, SEED + cases(2)))
def test_random_views_slices_pads_and_concatenations(seed):
    check_random_programs(seed, 60)


def test_negative_indices_and_remainders():
    def program(x):
        n = x.shape[0]
        shifted = torch.arange(n) - 5
        return x[shifted.fmod(3)], shifted.fmod(4) * 2, shifted % 4, x + n // 2 // -3

    compiled = torch.compile(program, dynamic=True, fullgraph=True)
    for n in (7, 8, 33):
        torch.testing.assert_close(compiled(numbered(n)), program(numbered(n)))


def test_tokens_reshaped_into_a_feature_map():
    """SegFormer's sequence reduction, on which upstream torch's range analysis fails."""
    patches, reduction = torch.nn.Conv2d(3, 16, 7, 4, 3), torch.nn.Conv2d(16, 16, 2, 2)

    def program(image):
        features = patches(image)
        tokens = torch.layer_norm(features.flatten(2).transpose(1, 2), [16])
        return reduction(tokens.transpose(1, 2).reshape(features.shape))

    compiled = torch.compile(program, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for image in (torch.randn(2, 3, 32, 40), torch.randn(5, 3, 45, 61)):
            torch.testing.assert_close(compiled(image), program(image), atol=1e-4, rtol=1e-4)


def test_many_data_dependent_sizes_share_one_dependency():
    def program(values, lengths):
        sizes = lengths.tolist()
        for size in sizes:
            torch._check(size >= 0)
        torch._check(sum(sizes) == values.shape[0])
        return torch.cat([part * 2 for part in torch.split(values, sizes)][::-1])

    dependency_counts = []

    def record_dependencies(nodes):
        scalars = {n.get_name() for n in nodes if type(n.node) is torch._inductor.ir.DynamicScalar}
        for node in nodes:
            used = node.node.get_free_symbol_uses(unbacked_only=True)
            dependency_counts.append(
                (len(used), len(node.ancestors & scalars), len(node.read_writes.reads))
            )
        return nodes

    compiled = torch.compile(program, dynamic=True, fullgraph=True)
    for lengths in (torch.arange(14) % 4, torch.arange(14).flip(0)):
        values = numbered(int(lengths.sum()))
        with (
            torch._inductor.config.patch(_pre_fusion_custom_pass=record_dependencies),
            torch._dynamo.config.patch(capture_scalar_outputs=True),
        ):
            torch.testing.assert_close(compiled(values, lengths), program(values, lengths))
    assert all(ancestors >= used for used, ancestors, _ in dependency_counts)
    assert any(used > 8 and reads <= 3 for used, _, reads in dependency_counts)
