"""The graphs that loops become: scans that need no `item`, stacked rows, and `while_loop`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from support.function_model import Model

pytestmark = pytest.mark.filterwarnings("ignore")

aten, higher_order = torch.ops.aten, torch.ops.higher_order
DIMS = {0: Dim("n", min=1, max=200)}
SHAPES = [(n, 4) for n in (1, 2, 3, 4, 5, 9, 23)]


def export_and_check(model):
    program = model.export(torch.randn(9, 4), DIMS)
    with torch.no_grad():
        model.check(program, SHAPES)
    return program


def list_targets(module):
    return [node.target for graph in module.modules() for node in graph.graph.nodes]


def find_scans(program):
    graphs = program.graph_module.modules()
    return [
        node for graph in graphs for node in graph.graph.nodes if node.target is higher_order.scan
    ]


def compute_with_index(x):
    y, total = x[0] * 0, 0
    for i in range(x.shape[0]):
        y = (y + x[-1 - i] * (i / 8) + torch.arange(i, i + 4)).sin() + (total - 3) // 2
        total = (total + i) % 5
    return y


def read_sliding_windows(x):
    y = x[0] * 0
    for i in range(x.shape[0] - 2):
        y = (y + x[i : i + 3].flip(0).cumsum(0).sum(0)).tanh()
    return y


def add_previous_rows(x):
    x = x.clone()
    for i in range(1, x.shape[0]):
        row = x[i]
        x[i] += x[i - 1].tanh()
        x[0] += row  # `row` shows the write above.
    return x


def branch_on_index(x):
    y = x[0] * 0
    for i, row in enumerate(x):
        y = y + row if i % 3 == 0 else y.cos()
    return y


@pytest.mark.parametrize(
    "function", [compute_with_index, read_sliding_windows, add_previous_rows, branch_on_index]
)
def test_loop_becomes_a_scan_that_keeps_its_index_in_a_tensor(function):
    targets = list_targets(export_and_check(Model(function)).graph_module)
    assert higher_order.scan in targets
    assert aten.item.default not in targets


def write_columns(x):
    output = torch.ones(4, x.shape[0])
    for i in range(x.shape[0]):
        output[:, i] += x[i].sin()
    return output


def write_rows_backward(x):
    output = torch.zeros(x.shape[0] + 1, 4)
    for i in reversed(range(x.shape[0])):
        output[i + 1] = x[i] * i
    return output


def write_chunks_with_gaps(x):
    output = torch.ones(3 * x.shape[0], 4)
    for i in range(x.shape[0]):
        output[3 * i : 3 * i + 2] = x[i]
    return output


@pytest.mark.parametrize("function", [write_columns, write_rows_backward, write_chunks_with_gaps])
def test_written_rows_are_stacked_and_not_carried(function):
    (scan,) = find_scans(export_and_check(Model(function)))
    assert scan.args[1] == []


def test_overlapping_windows_are_carried():
    def add_overlapping(x):
        output = torch.zeros(x.shape[0] + 1, 4)
        for i in range(x.shape[0]):
            output[i : i + 2] += x[i]
        return output

    (scan,) = find_scans(export_and_check(Model(add_overlapping)))
    assert len(scan.args[1]) == 1


def attend_to_prefixes(layer, x):
    state, outputs = torch.zeros(4), []
    for i in range(x.shape[0]):
        state = layer(state + x[: i + 1].sum(0)).tanh()
        outputs.append(state)
    return torch.stack(outputs)


def test_body_with_varying_shapes_and_no_gradient_is_a_scan():
    program = export_and_check(Model(attend_to_prefixes, nn.Linear(4, 4)))
    assert higher_order.while_loop not in list_targets(program.graph_module)


def test_body_with_varying_shapes_has_the_gradient_of_eager():
    model = Model(attend_to_prefixes, nn.Linear(4, 4)).requires_grad_()
    module, x = export_and_check(model).module(), torch.randn(5, 4)
    actual, expected = (
        torch.autograd.grad(run(x).square().sum(), run.layer0.weight) for run in (module, model)
    )
    torch.testing.assert_close(actual, expected)


def test_loop_on_data_runs_until_its_condition_fails():
    def halve_sums(x):
        y = x.sum(0)
        while y.abs().sum() > 1:
            y = y / 2
        return y

    assert higher_order.while_loop in list_targets(export_and_check(Model(halve_sums)).graph_module)
