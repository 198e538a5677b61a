"""A few seeds of the differential fuzzer. `make fuzz-pipelines` runs many."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.cuda.environment import find_include_directories
from support.pipelines.campaign import Campaign
from support.pipelines.generated_code import CodeSummary, find_regressions
from support.scale import SEED, cases

FIRST_SEED = SEED * 10**6


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend_name", "count"),
    [("export", 8), ("aot_eager", 10), ("cpp", 1), ("onnx", 4), ("executorch", 3)],
)
def test_plugin_is_never_worse_than_stock_torch(backend_name, count):
    if library := {"executorch": "executorch", "onnx": "onnxruntime"}.get(backend_name):
        pytest.importorskip(library)
    campaign = Campaign(backend_name, code_interval=5)
    faults = list(campaign.find_faults(range(FIRST_SEED, FIRST_SEED + cases(count))))
    assert not faults, "\n".join(faults)
    assert 2 * campaign.tally["programs with a result equal to eager's"] >= cases(count)


@pytest.mark.fuzz
@pytest.mark.skipif(not find_include_directories(), reason="needs torch for CUDA")
@pytest.mark.slow
def test_command_line_finds_no_fault_on_triton():
    arguments = ["triton", str(FIRST_SEED), str(cases(1)), "--hash-seeds", "2"]
    result = subprocess.run(
        [sys.executable, "-m", "support.pipelines", *arguments],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "triton: correct" in result.stdout and "generated code: compared" in result.stdout


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kernel_count": 4}, ["kernel_count"]),
        ({"parallel_loop_count": 1}, ["parallel_loop_count"]),
        ({"attention_kernels": []}, ["attention_kernels"]),
        ({"serial_loop_count": 1}, ["serial_loop_count"]),
        ({"max_block_count": 49}, ["max_block_count"]),
        ({"max_block_count": 50}, []),
        ({"kernel_count": 2, "parallel_loop_count": 1}, []),
    ],
)
def test_code_comparison_names_the_worse_fields(changes, expected):
    stock = CodeSummary(3, 2, ["flash_attention"], 100)
    assert find_regressions(stock._replace(**changes), stock) == expected
