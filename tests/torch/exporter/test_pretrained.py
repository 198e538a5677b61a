"""The examples with pretrained models, which download them and compare themselves with eager."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "dinov2_any_image",
        "wav2vec2_any_length",
        "mamba_any_length",
        "smollm2_prefill_and_decode",
        "smollm2_generate_onnx",
        "whisper_generate_onnx",
    ],
)
def test_example(name):
    result = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert b"equals eager" in result.stdout
