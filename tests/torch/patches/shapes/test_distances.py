"""Distance operators take sizes that depend on data, 0 included."""

import io
import math

import pytest
import torch
import torch.nn.functional as F

from support.torch_models import Function, export

pytestmark = pytest.mark.usefixtures("plugin")

DISTANCES = {
    "cdist": lambda rows, x: torch.cdist(rows, x[:3] + 1),
    "cdist p=1": lambda rows, x: torch.cdist(x + 1, rows, p=1),
    "cdist matmul": lambda rows, x: torch.cdist(rows, rows + 1, 2, "use_mm_for_euclid_dist"),
    "cdist batch": lambda rows, x: torch.cdist(rows.view(-1, 2, 2), x[:3, :2] + 1, p=math.inf),
    "cdist columns": lambda rows, x: torch.cdist(rows.T, rows.T + 1),
    "pdist": lambda rows, x: F.pdist(rows),
    "pairwise_distance": lambda rows, x: F.pairwise_distance(rows, rows * 2),
    "cosine_similarity": lambda rows, x: F.cosine_similarity(rows[:, None], x[None], -1),
    "dist": lambda rows, x: torch.dist(rows, rows + 1),
}


def select_rows(name):
    return lambda x: DISTANCES[name](x[x[:, 0] > 0], x)


def make_input(selected_count):
    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(selected_count))
    x[:, 0] = x[:, 0].abs() * torch.where(torch.arange(30) < selected_count, 1, -1)
    return x


def assert_equals_eager(run, function, selected_counts=(0, 1, 2, 7, 30)):
    for x in map(make_input, selected_counts):
        torch.testing.assert_close(run(x), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", DISTANCES)
def test_exported_distances_equal_eager(name):
    function, archive = select_rows(name), io.BytesIO()
    torch.export.save(export(function, make_input(5)), archive)
    program = torch.export.load(io.BytesIO(archive.getvalue()))
    for variant in program, program.run_decompositions({}), program.run_decompositions():
        assert_equals_eager(variant.module(), function)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["cdist", "cdist batch", "pdist"])
def test_compiled_gradients_equal_eager(name, backend):
    def make_gradient(function):
        return lambda x: torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x)[0]

    compiled = torch.compile(select_rows(name), backend=backend, fullgraph=True)
    # In eager too, ATen's backward of pdist crashes on 0 rows.
    counts = [1, 2, 30] if name == "pdist" else [0, 1, 2, 30]
    assert_equals_eager(make_gradient(compiled), make_gradient(select_rows(name)), counts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cdist", "cdist p=1", "cdist matmul", "pdist"])
def test_onnx_distances_equal_eager(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(Function(select_rows(name)).eval(), (make_input(5),))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert_equals_eager(
        lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0]), select_rows(name)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: torch.cdist(rows, rows, p=-1), "non-negative p"),
        (lambda rows: torch.cdist(rows.long(), rows.long()), "floating-point"),
        (lambda rows: torch.cdist(rows, rows[:, :2]), "same number of columns"),
        (lambda rows: torch.cdist(rows, rows[:, 0]), "at least 2D"),
        (lambda rows: F.pdist(rows, p=-1), "non-negative p"),
    ],
)
def test_invalid_arguments_are_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        export(lambda x: function(x[x[:, 0] > 0]), make_input(5))
