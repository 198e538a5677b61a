import csv
import io
import tempfile

import pytest

torch = pytest.importorskip("torch")

from torch.export import Dim, export  # noqa: E402

from dimwise.cli.main import main  # noqa: E402
from dimwise.memory.program import program_buffers  # noqa: E402
from dimwise.program import read_program  # noqa: E402


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export_model(model, example, rows=None):
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    return export(model, (example,), dynamic_shapes=None if rows is None else ({0: rows},))


def compute_lifetimes(model, example=None, rows=None):
    """Returns (lower, upper, size) by buffer name, and checks that saving and loading keep it."""
    program = export_model(model, torch.ones(4, 6) if example is None else example, rows)
    with tempfile.TemporaryDirectory() as directory:
        torch.export.save(program, file := f"{directory}/model.pt2")
        actual = [
            {b.id: (b.lower, b.upper, b.size) for b in program_buffers(source)}
            for source in (program, torch.export.load(file), file)
        ]
    assert actual[0] == actual[1] == actual[2]
    return actual[0]


def test_a_view_keeps_its_base_alive():
    def model(x):
        view = x.sin().t()[1:]
        return x.cos().exp().sum() + view

    actual = compute_lifetimes(model)
    assert set(actual) == {"x", "sin", "cos", "exp", "sum_1", "add"}
    assert (actual["sin"], actual["x"], actual["add"]) == ((0, 7, 96), (0, 4, 96), (6, 8, 80))


def test_reshape_has_a_buffer_only_where_it_copies():
    assert compute_lifetimes(lambda x: x.reshape(-1).contiguous()) == {"x": (0, 2, 96)}
    assert compute_lifetimes(lambda x: x.t().reshape(-1)) == {
        "x": (0, 2, 96),
        "reshape": (1, 3, 96),
    }
    assert compute_lifetimes(lambda x: x.to(torch.float64))["to"][2] == 192


def test_in_place_results_and_splits_are_views():
    actual = compute_lifetimes(lambda x: x.sin().relu_().split(2)[1].cos())
    assert actual == {"x": (0, 1, 96), "sin": (0, 4, 96), "cos": (3, 5, 48)}


def test_each_result_of_a_node_has_its_own_lifetime():
    actual = compute_lifetimes(lambda x: x.max(1)[1] + 1)
    assert sorted(actual.values()) == [(0, 1, 16), (0, 1, 96), (0, 2, 32), (1, 3, 32)]


def test_weights_are_excluded():
    assert set(compute_lifetimes(torch.nn.Linear(6, 2))) == {"input", "linear"}


def test_the_tensors_of_a_body_are_planned():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.repeat(5, 1).sum(0), lambda x: x.sum(0), (x,))

    actual = compute_lifetimes(model)
    lower, upper, size = actual["cond.true_graph_0.repeat"]
    assert size == 480
    assert actual["x"][1] > upper
    assert actual["getitem"][0] <= lower


def test_a_size_is_the_bound_of_the_whole_byte_count():
    def model(x):
        torch._check(x.shape[0] <= 18)
        return torch.ones(x.shape[0], 20 - x.shape[0])

    actual = compute_lifetimes(model, rows=Dim.DYNAMIC)
    assert actual["x"][2] == 18 * 6 * 4
    assert 10 * 10 * 4 <= actual["ones"][2] < 18 * 18 * 4


def test_the_command_names_the_tensors_at_the_peak(tmp_path, capsys):
    program = export_model(lambda x: x.sin().repeat(1, 3).sum(), torch.ones(4, 6), Dim("n", max=10))
    torch.export.save(program, tmp_path / "model.pt2")
    assert main(["plan", str(tmp_path / "model.pt2")]) == 0
    out, err = capsys.readouterr()
    sizes = {row["id"]: int(row["size"]) for row in csv.DictReader(io.StringIO(out))}
    assert sizes == {"x": 240, "sin": 240, "repeat": 720, "sum_1": 4}
    assert "4 buffers in 960 bytes" in err
    assert err.split("live at the peak:")[1].split() == ["720", "repeat", "240", "sin"]


def test_the_command_names_a_dim_with_no_maximum(tmp_path, capsys):
    torch.export.save(
        export_model(torch.sin, torch.ones(4, 6), 2 * Dim("n")), tmp_path / "model.pt2"
    )
    assert main(["plan", str(tmp_path / "model.pt2")]) == 2
    assert "dim 0 of input 'x'" in capsys.readouterr().err


def save_model(tmp_path, *arguments):
    torch.export.save(export_model(*arguments), tmp_path / "model.pt2")
    return str(tmp_path / "model.pt2")


def test_the_command_plans_at_a_given_size_and_counts_weights(tmp_path, capsys):
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6, bias=False))
    model[1].weight = model[0].weight
    file = save_model(tmp_path, model, torch.ones(4, 6), Dim("n", min=3))
    assert main(["plan", file, "--size", "input.shape[0]=10"]) == 0
    assert "weights 168 bytes; with the arena 648" in capsys.readouterr().err
    assert {b.size for b in program_buffers(file, {"input.shape[0]": 7})} == {7 * 24}
    for option, expected_message in [
        ("input.shape[0]=2", "not accept"),
        ("m=5", "it has input.shape[0]"),
    ]:
        assert main(["plan", file, "--size", option]) == 2
        assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "capacity", "largest"),
    [(Dim("n"), 48_047, 1000), (Dim("n", max=9), 48_000, 9), (4 * Dim("n", min=2), 48 * 23, 20)],
)
def test_the_command_finds_the_largest_size_that_fits(rows, capacity, largest, tmp_path, capsys):
    file = save_model(tmp_path, torch.sin, torch.ones(8, 6), rows)
    assert main(["plan", file, "--largest", "x.shape[0]", "--capacity", str(capacity)]) == 0
    assert f"bytes: {largest}\n" in capsys.readouterr().err
    assert main(["plan", file, "--largest", "x.shape[0]", "--capacity", "47"]) == 1
    assert main(["plan", file, "--largest", "x.shape[0]"]) == 2


def test_a_data_dependent_size_shrinks_with_its_source(tmp_path):
    file = save_model(tmp_path, torch.nonzero, torch.ones(4, 6), Dim("n", max=100))
    assert max(b.size for b in program_buffers(file, {"x.shape[0]": 5})) == 5 * 6 * 2 * 8


def test_a_guard_does_not_shrink_the_plan():
    """Only `program.module()` checks it; a runtime would write past the buffer."""

    def model(x):
        return x.sin() if x.shape[0] * x.shape[1] <= 30 else x.cos()

    program = export(Function(model), (torch.ones(4, 6),), dynamic_shapes=([Dim.AUTO(max=9)] * 2,))
    assert {b.size for b in program_buffers(program)} == {9 * 9 * 4}


@pytest.mark.parametrize(
    "copy_if_needed",
    [
        lambda x: x.contiguous(),
        lambda x: x.to(memory_format=torch.contiguous_format, copy=False).reshape(-1),
    ],
)
def test_a_copy_that_only_other_sizes_need_has_a_buffer(copy_if_needed):
    import dimwise.torch

    model = Function(lambda x: copy_if_needed(x[:, :16]).sum())
    shapes = ({1: Dim("n", min=2, max=32)},)
    program = dimwise.torch.export(model, (torch.ones(1000, 12),), dynamic_shapes=shapes)
    assert sum(buffer.size for buffer in program_buffers(program)) >= 1000 * (32 + 16) * 4


def test_a_view_at_every_size_has_no_buffer():
    def model(x):
        return x.flatten(1).contiguous().reshape(-1).to(torch.float32)

    assert set(compute_lifetimes(model, torch.ones(4, 6, 2), Dim("n", max=9))) == {"x"}


def test_a_view_that_a_body_returns_keeps_its_base_alive():
    def model(x):
        base = x.sin()
        with torch.no_grad():
            view = base.relu_()[1:]
        return x.cos().exp().sum() + view

    actual = compute_lifetimes(model)
    assert actual["sin"][1] > actual["add"][0]


def test_weights_in_one_storage_count_its_size_once(tmp_path):
    model = Function(lambda x: x @ (model.chunks[0] + model.chunks[1] + model.chunks[2]))
    model.chunks = torch.nn.ParameterList(torch.randn(18, 4).chunk(3))
    model.register_buffer("view", model.chunks[0].detach()[:2])
    program = export_model(model, torch.ones(4, 6))
    torch.export.save(program, tmp_path / "model.pt2")
    assert [read_program(x).weight_bytes for x in (program, tmp_path / "model.pt2")] == [288] * 2
