"""A few seeds of the Python fuzzer, and its oracle. `make fuzz-python` runs many."""

import pytest

from support.python_programs.campaign import (
    CORRECT,
    FAULT,
    Campaign,
    draw_runnable_program,
    judge_stage,
)
from support.python_programs.generator import KINDS
from support.scale import SEED, cases

FIRST_SEED = SEED * 10**6


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("route", "count"),
    [
        ("module", 8),
        pytest.param("loaded", 6, marks=pytest.mark.slow),
        pytest.param("onnx", 6, marks=pytest.mark.slow),
        pytest.param("executorch", 6, marks=pytest.mark.slow),
    ],
)
def test_random_programs_match_eager(route, count, tmp_path):
    if library := {"executorch": "executorch", "onnx": "onnxruntime"}.get(route):
        pytest.importorskip(library)
    campaign = Campaign(route, tmp_path)
    faults = list(campaign.find_faults(range(FIRST_SEED, FIRST_SEED + cases(count))))
    assert not faults, "\n".join(faults)
    assert campaign.tally["module", CORRECT], campaign.format_summary()


def change_output(module, args, outputs):
    return outputs[0], outputs[1] + (args[0].shape[0] == 5)


def change_input(module, args, outputs):
    args[0].add_(1)


def change_buffer(module, args, outputs):
    module.total.add_(1)


def raise_error(module, args, outputs):
    raise RuntimeError("only the hook raises")


@pytest.mark.parametrize("hook", [change_output, change_input, change_buffer, raise_error])
def test_oracle_reports_each_kind_of_difference(hook, tmp_path):
    program, _ = draw_runnable_program(0, KINDS, "module", tmp_path)
    model = program.build_model(tmp_path)
    assert judge_stage("module", model, program, tmp_path) == (CORRECT, "")
    model = program.build_model(tmp_path)
    model.register_forward_hook(hook)
    assert judge_stage("module", model, program, tmp_path)[0] == FAULT
