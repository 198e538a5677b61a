"""Runs the test files in `emulated/`, which need the CUDA stub or Triton's interpreter.

Both, like the hash seed, must be set when the process starts, so each test here starts pytest.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from support.cuda.environment import build_cuda_environment, find_include_directories

pytestmark = pytest.mark.skipif(not find_include_directories(), reason="needs torch for CUDA")


@pytest.mark.parametrize(
    ("hash_seed", "file_names", "markers"),
    [
        (
            "3",
            "triton_values.py interpreted_triton.py cuda_kernels.py kernel_versions.py",
            "not slow",
        ),
        pytest.param("3", "kernel_versions.py", "slow", marks=pytest.mark.slow),
        *(pytest.param(seed, "triton_values.py", "", marks=pytest.mark.slow) for seed in "012456"),
    ],
)
def test_files_pass_in_subprocess(hash_seed, file_names, markers, tmp_path):
    paths = [Path(__file__).with_name("emulated") / name for name in file_names.split()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *paths]
    command += ["--show-capture=no", "-pno:cacheprovider", "-m", markers]
    environment = build_cuda_environment(tmp_path) | {"PYTHONHASHSEED": hash_seed}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
