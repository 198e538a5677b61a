"""`report` sees subgraphs and in-place writes, and `suggest_dims` offers only correct sizes."""

import pytest
import torch
from torch.export import Dim

import dimwise.torch
from support.function_model import Model


def look_up_in_branch(table, x):
    positions = torch.arange(x.shape[0])
    return torch.cond(x.shape[0] > 8, lambda x: x + table(positions), lambda x: x * 2, (x,))


def look_up_in_short_branch(table, x):
    positions = torch.arange(x.shape[0])
    return torch.cond(x.shape[0] > 8, lambda x: x * 2, lambda x: x + table(positions), (x,))


def look_up_without_grad(table, x):
    with torch.no_grad():
        positions = torch.arange(x.shape[0]) + 2
    with torch.no_grad():
        return x + table(positions)


def clamp_through_view(table, x):
    positions = torch.arange(x.shape[0])
    alias = positions[None]
    positions.view(-1).clamp_(max=11)
    return x + table(alias)


def shift_in_place(table, x):
    positions = torch.arange(x.shape[0])
    positions += 3
    return x + table(positions)


def clamp_a_copy(table, x):
    positions = torch.arange(x.shape[0])
    return table(positions.clone().clamp_(max=11)) + table(positions)


@pytest.mark.parametrize(
    ("function", "expected_upper"),
    [
        (look_up_in_branch, 12),
        (look_up_in_short_branch, 20),
        (look_up_without_grad, 10),
        (clamp_through_view, 20),
        (shift_in_place, 9),
        (clamp_a_copy, 12),
    ],
)
def test_the_reported_maximum_is_the_largest_size_that_runs(function, expected_upper, tmp_path):
    model, shapes = Model(function, torch.nn.Embedding(12, 4)), ({0: Dim("n", min=3, max=20)},)
    program = torch.export.export(model, (torch.ones(5, 4),), dynamic_shapes={"inputs": shapes})
    torch.export.save(program, tmp_path / "model.pt2")
    for source in program, tmp_path / "model.pt2":
        report = dimwise.torch.report(source)
        assert list(report.ranges.values()) == [(3, expected_upper)] and not report.conditions
    model(torch.ones(expected_upper, 4))
    if expected_upper < 20:
        with pytest.raises(Exception, match="index out of range"):
            model(torch.ones(expected_upper + 1, 4))


@pytest.mark.parametrize(
    ("function", "expected_minimums"),
    [
        (lambda x: x * 2, [1, 1]),
        (lambda x: x * 2 if x.shape[0] > 1 else x, [2, 1]),
        (lambda x: x if x.shape[1] == 1 else x * 2, [1, 2]),
        (lambda x: x * 2 if x.shape[0] else x.sum(), [1, 1]),
        (lambda x: x * 2 if x.shape[0] + x.shape[1] > 2 else x, [2, 2]),
    ],
)
def test_suggested_dims_exclude_the_sizes_of_another_branch(function, expected_minimums):
    dims = dimwise.torch.suggest_dims(Model(function), (torch.ones(10, 4),))
    assert [dim.min for dim in dims["inputs"][0].values()] == expected_minimums
