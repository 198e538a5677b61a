"""Compiled nearest resizing equals eager where a fractional factor keeps or doubles a size."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

from support.torch_models import export

pytestmark = pytest.mark.usefixtures("plugin")

SIZES = {1: [(7,), (3,), (2,)], 2: [(7, 9), (3, 2), (120, 3)], 3: [(7, 9, 6), (3, 2, 3), (2, 8, 3)]}


def assert_equals_eager(compiled, function, x):
    results = [run(x.requires_grad_()) for run in (compiled, function)]
    weights = torch.randn_like(results[1])
    gradients = [torch.autograd.grad(result, x, weights)[0] for result in results]
    assert torch.equal(*results)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("rank", "mode", "factor", "layout"),
    [
        (1, "nearest", 1.3, torch.contiguous_format),
        (1, "nearest-exact", 2.3, torch.contiguous_format),
        (2, "nearest", 1.3, torch.contiguous_format),
        (2, "nearest", 2.3, torch.channels_last),
        (2, "nearest-exact", 1.3, torch.contiguous_format),
        (3, "nearest", 1.3, torch.channels_last_3d),
        (3, "nearest-exact", 1.3, torch.contiguous_format),
    ],
)
def test_one_inductor_graph_equals_eager(rank, mode, factor, layout):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    compiled = torch.compile(resize, dynamic=True, fullgraph=True)
    for index, size in enumerate(SIZES[rank]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            x = torch.randn(5, 4, *size).contiguous(memory_format=layout)
            assert_equals_eager(compiled, resize, x)


@pytest.mark.parametrize(
    ("factor", "size", "dynamic", "calls_aten"),
    [
        (1.3, 3, False, True),
        (1.3, 9, False, False),
        (1.3, 9, True, True),
        *((factor, 9, True, False) for factor in (0.5, 1.5, 2.0, 3.3)),
    ],
)
def test_only_ambiguous_factors_call_aten(factor, size, dynamic, calls_aten):
    graphs = []

    def record_graph(module, example_inputs):
        graphs.append(module.code)
        return module

    def resize(x):
        return F.interpolate(x, scale_factor=factor)

    backend = aot_autograd(fw_compiler=record_graph, decompositions=select_decomp_table())
    x = torch.randn(2, 4, size, size)
    assert torch.equal(torch.compile(resize, backend=backend, dynamic=dynamic)(x), resize(x))
    assert ("aten.upsample_nearest2d" in graphs[-1]) == calls_aten


def test_a_data_dependent_batch_is_resized():
    def resize_selected(x):
        return F.interpolate(x[x[:, 0, 0, 0] > 0], scale_factor=1.3)

    compiled = torch.compile(resize_selected, backend="aot_eager", fullgraph=True)
    for x in torch.randn(6, 2, 3, 3), -torch.ones(6, 2, 3, 3):
        assert_equals_eager(compiled, resize_selected, x)


def test_export_decomposes_to_core_operators():
    program = export(partial(F.interpolate, scale_factor=1.3), torch.randn(1, 2, 3))
    assert "aten.upsample" not in program.run_decompositions().graph_module.code


@pytest.mark.slow
def test_aot_inductor_equals_eager(tmp_path):
    def resize(x):
        return F.interpolate(x[None, None] + 1, scale_factor=1.3) * 2

    program = export(resize, torch.randn(7, 9), torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    run = torch._inductor.aoti_load_package(path)
    for x in map(torch.randn, SIZES[2]):
        torch.testing.assert_close(run(x), resize(x))
