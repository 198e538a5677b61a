"""Compares each report with the sizes at which its program runs."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import dimwise as dw
from dimwise.cli.main import main


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export_function(function, example, *dims):
    """Exports `function` on a tensor of the shape `example`, declared as `dims`."""
    return torch.export.export(Model(function), (torch.ones(example),), dynamic_shapes=(dims,))


def branch_on_shape(x):
    return x + 1 if x.shape[0] * x.shape[1] < 40 and x.shape[1] % 3 != 1 else x


def check_shape(x):
    torch._check(x.shape[0] <= x.shape[1])
    return x + 1


PROGRAMS = {
    "any size": torch.sin,
    "a branch": branch_on_shape,
    "a check": check_shape,
    "blocks": lambda x: x.view(x.shape[0], x.shape[1] // 3, 3),
    "an inferred size": lambda x: x.view(x.shape[0], -1),
    "a maximum": lambda x: x.amax(1),
    "an element": lambda x: x[1],
    "a convolution": lambda x: F.conv1d(x[:, None], torch.ones(1, 1, 3)),
    "a pool": lambda x: F.avg_pool1d(x[:, None], 2),
    "topk": lambda x: x.topk(2).values,
    "position embedding": lambda x: F.embedding(
        torch.arange(x.shape[1])[None] + 2, torch.ones(12, 1)
    ),
    "a difference": lambda x: torch.ones(x.shape[0] - 2) * x.sum(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_report_admits_exactly_the_sizes_that_run(plugin, name, tmp_path):
    program = export_function(PROGRAMS[name], (4, 9), Dim.AUTO(max=7), Dim.AUTO)
    torch.export.save(program, tmp_path / "model.pt2")
    report = plugin.report(program)
    assert plugin.report(tmp_path / "model.pt2") == report
    assert plugin.report(torch.export.load(tmp_path / "model.pt2")) == report
    module = program.module()
    for shape in itertools.product(range(9), range(14)):
        names = {"x": torch.ones(shape)}
        admitted = all(
            low <= eval(size, names) <= (99 if high is None else high)
            for size, (low, high) in report.ranges.items()
        ) and all(eval(condition, names) for condition in report.conditions)
        try:
            module(names["x"])
        except AssertionError, RuntimeError, IndexError, ZeroDivisionError:
            assert not admitted, (shape, report)
        else:
            assert admitted, (shape, report)


def test_names_and_lines_are_preserved_by_saving_and_decomposition(plugin, tmp_path):
    program = export_function(
        branch_on_shape, (4, 9, 6), Dim("batch", min=3, max=4), Dim.AUTO, 2 * Dim("half", min=2)
    )
    torch.export.save(program.run_decompositions(), tmp_path / "model.pt2")
    for report in plugin.report(program), plugin.report(tmp_path / "model.pt2"):
        assert report.inputs == {"x": "[batch, x.shape[1], 2*half]"}
        assert report.ranges["batch"] == (3, 4) and report.ranges["half"] == (2, None)
        assert "3 <= batch <= 4" in str(report) and len(report.conditions) == 2
        assert all("test_reports.py:" in report.lines[text] for text in report.conditions)
        assert "3 &lt;= batch" in report._repr_html_()


def test_the_command_needs_no_torch(tmp_path, capsys):
    torch.export.save(
        export_function(torch.sin, (4, 6), Dim("n", max=9), None), tmp_path / "model.pt2"
    )
    code = "import sys; sys.modules['torch'] = None; import dimwise.__main__"
    command = [sys.executable, "-c", code, "report", tmp_path / "model.pt2"]
    expected = "Inputs\n  x: [x.shape[0], 6]\nSizes\n  0 <= x.shape[0] <= 9\n"
    assert subprocess.run(command, capture_output=True, text=True).stdout == expected
    assert main(["report", str(tmp_path / "absent.pt2")]) == 2
    assert "absent.pt2" in capsys.readouterr().err


def test_a_static_program_is_reported_and_a_module_is_rejected(plugin):
    program = export_function(torch.sin, (4, 6), None, None)
    assert "Every size is fixed" in str(plugin.report(program))
    assert "custom" not in program.graph_module.meta
    with pytest.raises(dw.InputError, match="ExportedProgram"):
        plugin.report(program.module())


class Attention(torch.nn.Module):
    def forward(self, query, past):
        for keys, values in past:
            keys, values = torch.cat([keys, query], 2), torch.cat([values, query], 2)
            query = F.scaled_dot_product_attention(query, keys, values)
        return query


def test_cache_inputs_are_grouped_and_equal_dims_are_merged(plugin):
    example = torch.ones(2, 3, 5, 8), [(torch.ones(2, 3, 7, 8), torch.ones(2, 3, 7, 8))]
    free = dict.fromkeys((0, 2), Dim.AUTO)
    program = torch.export.export(Attention(), example, dynamic_shapes=(free, [(free, free)]))
    row = "past_0_0, past_0_1: [query.shape[0], 3, past_0_0.shape[2], 8]"
    assert row in str(plugin.report(program))
    ((keys, values),) = plugin.suggest_dims(Attention(), example)["past"]
    assert keys[2] is values[2]
