"""Loops that stock ExecuTorch computes wrongly match eager with `backend_config()`."""

import pytest

pytest.importorskip("executorch.exir")

import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

from dimwise.executorch import backend_config
from support.function_model import Model

pytestmark = pytest.mark.filterwarnings("ignore")


def lower_model(model, shape, dims):
    program = torch.export.export(model, (torch.randn(shape),), dynamic_shapes={"inputs": (dims,)})
    return to_edge(program).to_executorch(backend_config())


def check_lowered(model, shapes, dims):
    program = Runtime.get().load_program(lower_model(model, shapes[0], dims).buffer)
    method = program.load_method("forward")
    model.check(lambda x: tuple(method.execute([x])), shapes)


def test_scan_body_views_its_carry_and_an_invariant_input():
    def run_scan(x):
        total = x.sum(0)

        def run_step(state, row):
            state = (state.view(2, 2).sin() + total.view(2, 2)).view(4) + row
            return state, state.clone()

        return scan(run_step, torch.ones(4), x)

    check_lowered(Model(run_scan), [(5, 4), (1, 4), (9, 4)], {0: Dim("n", min=1, max=9)})


@pytest.mark.slow
def test_map_body_views_an_invariant_input():
    def run_map(x):
        return (map_rows(lambda row, total: total.view(2, 2).sin() + row[0], x, x.sum(0)),)

    check_lowered(Model(run_map), [(5, 4)], None)


def test_scan_with_dynamic_carry_and_stacked_rows():
    def run_step(state, row):
        state = (state + row).tanh()
        return state, (state.repeat(2, 1), state.sum())

    def run_scan(x):
        state, outputs = scan(run_step, torch.ones(x.shape[1:]), x)
        return state, *outputs

    dims = {dim: Dim(name, min=1, max=6) for dim, name in enumerate(["n", "rows", "columns"])}
    check_lowered(Model(run_scan), [(5, 3, 4), (1, 1, 1), (6, 6, 6), (2, 1, 3)], dims)


@pytest.mark.slow
def test_scan_that_stacks_the_previous_carry_through_an_elided_copy():
    def run_step(state, row):
        return state + row, state.to(torch.float32, copy=True)

    check_lowered(Model(lambda x: scan(run_step, torch.ones(4), x)), [(5, 4)], None)


@pytest.mark.slow
def test_weights_of_a_scan_body_take_no_arena_memory():
    def run_scan(table, x):
        return scan(lambda state, row: (state + table.sum(0), state + row), torch.ones(4), x)

    table = torch.ones(1000, 4)
    plan = lower_model(Model(run_scan, table), (5, 4), None).executorch_program.execution_plan[0]
    assert 0 < plan.non_const_buffer_sizes[1] < table.nbytes
