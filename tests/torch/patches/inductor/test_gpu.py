"""Triton kernels on a GPU against eager, on both sides of the limit of 32-bit indices."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import pad

from support.scale import SEED, cases
from support.view_programs import check_random_programs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

# Each takes a matrix of bytes with 100 columns, and gives at most twice as many.
VIEWS = {
    "transposed": lambda x: x.t().reshape(x.shape) + 1,
    "rolled": lambda x: x.flatten().roll(7).view_as(x).flip(0) + 1,
    "concatenated": lambda x: torch.cat([x[:, :1] * 2, x[:, 1:], x[:, :3]], 1).t().contiguous(),
    "padded": lambda x: pad(x, (1, 3)).view(-1, 8)[:, ::2] + 1,
    "summed": lambda x: x.t().reshape(-1, 4).sum(1, dtype=torch.uint8),
    "expanded": lambda x: expand_columns(x.view(-1, 4)[:, :3].flatten()) + 1,
}


def expand_columns(flat):
    """Reads at `(i // 64 + 73*j) // 3`, where `i + 64*73*j` passes 2**31 long before the sizes."""
    matrix = flat[: flat.shape[0] // 73 * 73].view(-1, 73)
    return matrix[:, :2, None].expand(-1, -1, 64).flatten(1)[:, :65]


def make_rows(row_count):
    return torch.randint(0, 256, (row_count, 100), dtype=torch.uint8, device="cuda")


class Model(torch.nn.Module):
    def forward(self, x):
        return VIEWS["transposed"](x)


@pytest.fixture(autouse=True)
def use_gpu(plugin):
    with torch.device("cuda"), torch._dynamo.config.patch(recompile_limit=64):
        yield
    torch.cuda.empty_cache()


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(SEED, SEED + cases(4)))
@pytest.mark.parametrize("blocks", [False, True])
def test_random_programs(seed, blocks):
    options = {"triton.use_block_ptr": blocks, "triton.prefer_nd_tiling": blocks}
    with torch._inductor.config.patch(options):
        check_random_programs(seed, 12)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_around_the_int32_limit(name, dynamic):
    compiled = torch.compile(VIEWS[name], dynamic=dynamic, fullgraph=True)
    for row_count in (33, 2**24, 2**31 // 104, 2**31 // 100, 2**31 // 100 + 1):
        x = make_rows(row_count)
        assert torch.equal(compiled(x), VIEWS[name](x)), row_count


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_aligned_and_unaligned_sizes(mode):
    compiled = torch.compile(VIEWS["transposed"], dynamic=True, mode=mode)
    for shape in [(32, 128), (33, 128), (33, 127)] * 3:
        x = torch.randn(shape)
        assert torch.equal(compiled(x), VIEWS["transposed"](x)), shape


def test_first_unaligned_call_in_a_cuda_graph_capture():
    compiled = torch.compile(VIEWS["transposed"], dynamic=True)
    compiled(torch.randn(32, 128))
    x, graph = torch.zeros(33, 127), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compiled(x)
    x.normal_()
    graph.replay()
    assert torch.equal(actual, VIEWS["transposed"](x))


@pytest.mark.parametrize("max_size", [None, 2**25])
def test_aot_inductor_package_built_from_a_small_example(max_size):
    shapes = {"x": {0: Dim.AUTO(max=max_size)}}
    program = torch.export.export(Model(), (make_rows(33),), dynamic_shapes=shapes)
    package = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    for x in make_rows(5), make_rows(2**31 // 100):
        assert torch.equal(package(x), Model()(x))
    x = make_rows(2**31 // 100 + 1)
    if max_size is None:  # torch then guards that 32 bits are enough, and upstream never checks it
        with pytest.raises(RuntimeError):
            package(x)
    else:
        assert torch.equal(package(x), Model()(x))
