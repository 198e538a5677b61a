"""The versions of Triton kernels, and their selection at launch, on an emulated H100."""

import re
from unittest import mock

import pytest
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

from dimwise.torch.patches.inductor.triton import versions
from support.cuda.access_traces import Launch, compare_kernel_versions
from support.cuda.emulation import emulate_cuda
from support.cuda.packages import emulate_packages


@pytest.fixture(autouse=True)
def use_emulated_gpu(plugin):
    with emulate_cuda():
        yield


@pytest.fixture
def launches():
    with compare_kernel_versions() as launches:
        yield launches


@pytest.fixture
def compiled_names():
    """The name of each kernel that is compiled."""
    names, compile_kernel = [], AsyncCompile.triton

    def record_name(self, name, *args, **kwargs):
        names.append(name)
        return compile_kernel(self, name, *args, **kwargs)

    with mock.patch.object(AsyncCompile, "triton", record_name):
        yield names


def allocate_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda", dtype=dtype)


def add_first_row(x):
    return x + x[0]


def scale_by_cube(x):
    return add_first_row(x) * x.shape[1] ** 3


def test_only_the_innermost_size_selects_the_version(launches, compiled_names):
    compiled = torch.compile(add_first_row, dynamic=True)
    compiled(allocate_tensor(64, 768))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(allocate_tensor(7, 40))
        assert len(compiled_names) == 1
        compiled(allocate_tensor(64, 767))
    aligned = Launch(0, True, {"ks0": 8, "xnumel": 8})
    assert launches == [aligned, aligned, Launch(1, True, {})]
    assert len(compiled_names) == 2


def test_proved_facts_leave_one_kernel_and_no_dispatcher(launches):
    def sum_rows(x):
        torch._check(x.shape[1] % 8 == 0)
        return x.sum(1)

    _, (code,) = run_and_get_code(torch.compile(sum_rows, dynamic=True), allocate_tensor(64, 768))
    assert "Dispatcher" not in code
    assert launches == [Launch(0, True, {"ks0": 8, "r0_numel": 8})]


def test_product_of_sizes_beyond_int32_selects_the_wide_version(launches):
    compiled = torch.compile(scale_by_cube, dynamic=True)
    for column_count in 16, 1290, 1291:
        compiled(allocate_tensor(5, column_count, dtype=torch.float32))
    assert [launch.is_narrow for launch in launches] == [True, True, False]


def test_kernel_with_64_bit_indices_is_narrowed_at_small_sizes(launches):
    compiled = torch.compile(add_first_row, dynamic=True)
    with torch._inductor.config.patch(avoid_32bit_indexing_guards=True):
        for shape in (64, 768), (2**20 - 1, 1024), (2**21 + 1, 1024):
            compiled(allocate_tensor(*shape))
    assert [launch.is_narrow for launch in launches] == [True, True, False]


def test_emulation_rejects_a_false_declaration():
    compiled = torch.compile(add_first_row, dynamic=True)
    build_version = versions._VersionBuilder.build_version

    def build_unchecked_version(*args, **kwargs):
        version = build_version(*args, **kwargs)
        return version._replace(multiples=[(name, 1) for name, _ in version.multiples])

    with mock.patch.object(versions._VersionBuilder, "build_version", build_unchecked_version):
        compiled(allocate_tensor(3, 16, dtype=torch.float32))
    with pytest.raises(AssertionError, match="ks0 is 15, but declared as a multiple of 4"):
        compiled(allocate_tensor(3, 15, dtype=torch.float32))


def test_comparison_of_versions_detects_an_overflow(launches):
    compiled = torch.compile(scale_by_cube, dynamic=True)
    with mock.patch.object(versions, "_prove_int32", lambda *_: True):
        compiled(allocate_tensor(5, 16, dtype=torch.float32))
    with pytest.raises(AssertionError, match="differs from Inductor's own kernel"):
        compiled(allocate_tensor(5, 1291, dtype=torch.float32))


def test_values_and_gradients_in_each_version():
    def compute_loss(x):
        return (torch.cat([x.roll(1, 1), x * x[0]], 1).softmax(1) * x[:, :1]).pow(2).sum()

    compiled = torch.compile(compute_loss, dynamic=True)
    for shape in (6, 16), (5, 13), (3, 8):
        x = torch.randn(shape, requires_grad=True)
        actual = torch.autograd.grad(compiled(x.cuda()), x)
        torch.testing.assert_close(actual, torch.autograd.grad(compute_loss(x), x))


def test_warm_up_compiles_every_version(plugin, launches, compiled_names):
    compiled = torch.compile(add_first_row, dynamic=True)
    compiled(x := allocate_tensor(8, 64))
    plugin.warm_up(compiled, (x,), dynamic_shapes={"x": {0: Dim("rows", min=2, max=64)}})
    assert {launch.version_index for launch in launches} == {0}
    assert len(compiled_names) == 2


def test_first_launch_in_a_cuda_graph_capture_does_not_autotune(launches):
    compiled = torch.compile(add_first_row, dynamic=True)
    compiled(allocate_tensor(8, 64))
    with (
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        mock.patch.object(CachingAutotuner, "use_first_config", autospec=True) as use_first_config,
    ):
        compiled(allocate_tensor(8, 63))
    assert use_first_config.call_args.args[0].fn.__name__.endswith("_version1")


def test_generated_module_does_not_need_dimwise(launches):
    compiled = torch.compile(add_first_row, dynamic=True)
    _, (code,) = run_and_get_code(compiled, allocate_tensor(8, 64))
    assert "class KernelDispatcher" in code and not re.search("(import|from) dimwise", code)


def test_pool_keeps_only_the_masks_that_can_fail():
    def pool(x):
        return torch.nn.functional.max_pool1d(x, 3, 2, 1)

    compiled = torch.compile(pool, dynamic=True)
    _, (code,) = run_and_get_code(compiled, torch.randn(3, 5, 16).cuda())
    # Both ends for the unit height and the middle tap, and the far end for each other tap.
    assert code.partition("= KernelDispatcher(")[0].count("| True") == 6
    for x in torch.randn(3, 5, 16), torch.randn(2, 3, 7):
        torch.testing.assert_close(compiled(x.cuda()).cpu(), pool(x))


class ScaledRows(torch.nn.Module):
    def forward(self, x):
        scaled = scale_by_cube(x)
        return scaled, add_first_row(scaled.flip(0).sum(1, keepdim=True) * x).t().contiguous()


@pytest.mark.slow
def test_aot_inductor_package_selects_the_version():
    shapes = {"x": {0: Dim.AUTO, 1: Dim.AUTO}}
    program = torch.export.export(ScaledRows(), (torch.rand(12, 16).cuda(),), dynamic_shapes=shapes)
    with emulate_packages() as launches:
        path = torch._inductor.aoti_compile_and_package(program)
        package, signatures = torch._inductor.aoti_load_package(path), []
        for shape in (12, 16), (8, 40), (5, 13), (3, 1291):
            x = torch.rand(shape) + 1
            launches.clear()
            actual = [output.cpu() for output in package(x.cuda())]
            torch.testing.assert_close(actual, [*ScaledRows()(x)], atol=0, rtol=1e-4)
            signatures.append([autotuner.triton_meta for autotuner in launches])
    assert signatures[0] == signatures[1] != signatures[2]
    assert ["'i64'" in str(signature) for signature in signatures] == [False, False, False, True]
