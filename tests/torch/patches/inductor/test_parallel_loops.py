"""C++ kernels with symbolic sizes choose their parallelism at run time."""

import shutil
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from torch.export import Dim

import dimwise.torch
from support.pipelines.generated_code import count_serial_loops

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
LONG = 20011


@pytest.fixture(autouse=True)
def sources(monkeypatch):
    """Installs the plug-in, and yields the list of generated sources."""
    sources, thread_count = [], torch.get_num_threads()
    monkeypatch.setattr(GraphLowering, "save_output_code", sources.append)
    torch._dynamo.reset()
    torch.set_num_threads(2)
    with (
        dimwise.torch.enabled(),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield sources
    torch.set_num_threads(thread_count)
    torch._dynamo.reset()


def compute_mixture(x):
    return (
        x.softmax(-1) * 100,
        F.layer_norm(x + 1, x.shape[-1:]),
        x * x[:, :1],
        x.T.clone(memory_format=torch.contiguous_format),
        x.amax(0),
        (x * 3).argmax(1),
        x.abs().amax(),
        (x - 2).argmin(),
        x[:, ::2].var(),
        x.double().sum(),
    )


def compile_package(example, shapes, directory, options):
    class Mixture(torch.nn.Module):
        forward = staticmethod(compute_mixture)

    program = torch.export.export(Mixture(), (example,), dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(directory / "model.pt2"), inductor_configs=dict(options)
    )
    return torch._inductor.aoti_load_package(path)


def check_sizes(compiled, function, sizes):
    for size in sizes:
        x = torch.randn(size)
        torch.testing.assert_close(compiled(x), function(x), atol=1e-4, rtol=1e-4)


def test_an_index_error_in_a_parallel_loop_is_raised(sources):
    table = torch.randn(9, 32)
    compiled = torch.compile(lambda indices: F.embedding(indices, table) * 2, dynamic=True)
    for count in 2, 4096:
        indices = torch.randint(9, (count,))
        torch.testing.assert_close(compiled(indices), table[indices] * 2)
        indices[-1] = 9
        with pytest.raises(RuntimeError, match="index out of bounds"):
            compiled(indices)
    (source,) = sources
    assert "#pragma omp parallel" in source


def test_the_condition_follows_the_sizes_of_the_call(monkeypatch):
    calls = []
    monkeypatch.setattr(
        AsyncCompile, "cpp_pybinding", lambda _, types, source: lambda *a: calls.append((source, a))
    )
    compiled = torch.compile(lambda x: x.softmax(-1), dynamic=True)
    for row_count in 2, 4096:
        compiled(torch.randn(row_count, 16))
    source, args = calls[-1]
    assert count_serial_loops(source, args) == 0
    assert count_serial_loops(source.replace(">= 2 * 512", ">= 2 * 512 * 512"), args) == 1


@pytest.mark.slow
def test_a_scatter_traced_at_a_small_size_keeps_the_last_write(sources):
    def scatter_rows(indices, rows):
        return torch.zeros(3, 8).index_put((indices,), rows)

    compiled = torch.compile(scatter_rows, dynamic=True)
    for count in 5, 4096:
        rows = torch.randn(count, 8)
        assert torch.equal(compiled(torch.zeros(count, dtype=torch.long), rows)[0], rows[-1])
    assert "#pragma omp" not in sources[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (37, {}),
        (LONG, {}),
        (LONG, {"cpp.threads": 5}),
        (LONG, {"cpp.dynamic_threads": True}),
        (LONG, {"cpp.simdlen": 1}),
    ],
)
def test_every_version_equals_eager(tmp_path, monkeypatch, columns, options):
    monkeypatch.setattr("os.cpu_count", lambda: 2)  # Inductor then omits `num_threads`.
    shapes = ({0: Dim("rows", min=1), 1: Dim("columns", min=3)},)
    sizes = [(1, columns), (2, 3 * columns), (9, columns + 5), (1, 3 * LONG + 1), (1, 1027)]
    package = compile_package(torch.randn(3, columns), shapes, tmp_path, options)
    for thread_count in 1, 2, 7:
        torch.set_num_threads(thread_count)
        check_sizes(package, compute_mixture, [*sizes, (2, 5), (4099, 35)])
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        source = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".cpp"))
    assert b"run_loops" in source and (b"if (!(2 * " in source) == (columns == LONG)


@pytest.mark.slow
def test_the_cpp_wrapper_runs_a_long_row_in_parallel(sources):
    def normalize_rows(x):
        return x.softmax(-1) * LONG

    compiled = torch.compile(normalize_rows, dynamic=True, options={"cpp_wrapper": True})
    check_sizes(compiled, normalize_rows, [(2, LONG), (1, LONG), (65, LONG + 1)])
    (source,) = sources
    assert "_arr[tid]" in source


@pytest.mark.slow
@pytest.mark.parametrize("columns", [7, 19])
def test_a_reduction_over_rows_is_parallel_under_a_short_vector_loop(sources, columns):
    def reduce_columns(x):
        return x.amax(0), x.var(0), x.argmin(0), x.log_softmax(0)

    compiled = torch.compile(reduce_columns, options={"cpp.threads": 8})
    x = torch.randn(3, columns)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    check_sizes(compiled, reduce_columns, [(2, columns), (4001, columns), (LONG, columns)])
    assert "_arr[tid]" in sources[0]
