"""`DIMWISE=1` and `dimwise torch`, from a wheel installed in an environment of its own."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from dimwise.cli.main import main

ROOT = Path(__file__).parents[3]
IS_INSTALLED = "sys.modules['dimwise.torch'].is_installed()"
PRINT_STARTUP_STATE = "import sys; print(sys.meta_path); print(*sys.modules)"
SPAWN_SCRIPT = f"""
import os, sys
os.environ["TORCHINDUCTOR_FREEZING"] = "1"
import torch

class Half(torch.nn.Module):
    def forward(self, x):
        return x[: x.shape[0] // 2] * 2

def run_worker(rank):
    assert {IS_INSTALLED}
    shapes = ({{0: torch.export.Dim("n", min=16)}},)
    torch.export.export(Half(), (torch.ones(20),), dynamic_shapes=shapes)

if __name__ == "__main__":
    assert {IS_INSTALLED} and not {{"sympy", "torch._dynamo"}} & sys.modules.keys()
    assert torch._inductor.config.freezing
    os.chdir("..")
    torch.multiprocessing.spawn(run_worker, nprocs=1)
"""


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Runs the new environment's Python, which imports everything but dimwise from this one."""
    directory = tmp_path_factory.mktemp("wheel")
    shutil.copytree(
        ROOT / "src", directory / "project/src", ignore=shutil.ignore_patterns("*.egg-info")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory / "project")
    environment = {k: v for k, v in os.environ.items() if not re.match("PYTHONPATH|DIMWISE", k)}

    def run_command(executable, *arguments, cwd=directory, **variables):
        command = [executable, *arguments]
        result = subprocess.run(
            command, env=environment | variables, cwd=cwd, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    build = ["wheel", "--no-deps", "--no-build-isolation", "./project"]
    run_command(sys.executable, "-m", "pip", *build, DIMWISE_INTERPRETED="1")
    venv.create(directory / "env", symlinks=True)
    interpreter = directory / "env/bin/python"
    (packages,) = directory.glob("env/lib/*/site-packages")
    (wheel,) = directory.glob("dimwise-*-py3-none-any.whl")
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        interpreter,
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    )
    (packages / "parent_environment.pth").write_text(sysconfig.get_path("purelib"))
    return lambda *arguments, **options: run_command(interpreter, *arguments, **options)


@pytest.mark.parametrize(("value", "hook_count"), [(None, 0), ("0", 0), ("1", 1), (" On ", 1)])
def test_startup_imports_only_the_hook_and_installs_it_once(run_python, value, hook_count):
    variables = {} if value is None else {"DIMWISE": value}
    result = run_python("-Werror", "-c", PRINT_STARTUP_STATE, **variables)
    finders, modules = result.stdout.splitlines()
    assert finders.count("_dimwise_autoinstall") == hook_count
    # A .start file has no condition, so from 3.15 on Python always imports its module.
    is_imported = value is not None or sys.version_info >= (3, 15)
    expected = ["_dimwise_autoinstall"] if is_imported else []
    assert [name for name in modules.split() if re.search("dimwise|torch", name)] == expected
    assert "typing" not in modules.split()
    assert result.stderr == ""


def test_startup_uses_no_deprecated_import_line(run_python):
    trace = run_python("-v", "-c", "pass", DIMWISE="1").stderr
    assert not re.search("dimwise.pth.* deprecated", trace)
    assert ("dimwise.start" in trace) == (sys.version_info >= (3, 15))


def test_sitecustomize_installs_no_second_hook(run_python):
    directory = str(ROOT / "src/dimwise/cli/startup")
    variables = {"DIMWISE": "1", "DIMWISE_SUMMARY": "1", "PYTHONPATH": directory}
    result = run_python("-c", PRINT_STARTUP_STATE, **variables)
    assert result.stdout.splitlines()[0].count("_dimwise_autoinstall") == 1
    assert result.stderr == "dimwise: this process did not import torch\n"


@pytest.mark.slow
def test_command_installs_plugin_in_module_and_spawned_worker(run_python, tmp_path, capsys):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/job.py").write_text(SPAWN_SCRIPT)
    command = ["-m", "dimwise", "torch", "--check", "--record", "queries.jsonl", "-m", "job"]
    worker_summary, main_summary = run_python(*command, cwd=tmp_path / "work").stderr.splitlines()[
        -2:
    ]
    assert re.match(r"dimwise, process \d+: [1-9]\d* of .* answers confirmed", worker_summary)
    assert main_summary.startswith("dimwise: 0 of 0 questions")
    assert main(["run", str(tmp_path / "work/queries.jsonl")]) == 0
    assert True in [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_plugin_installs_under_pytest_when_dimwise_is_imported_first(run_python, tmp_path):
    (tmp_path / "test_installed.py").write_text(
        f"import sys, dimwise.sympy.torch_writer\ndef test_installed(): assert {IS_INSTALLED}\n"
    )
    assert "1 passed" in run_python("-m", "pytest", "-q", cwd=tmp_path, DIMWISE="1").stdout


@pytest.mark.slow
def test_plugin_installs_in_each_torchrun_rank(run_python, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import sys, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        f"count = torch.tensor(int({IS_INSTALLED}))\n"
        "torch.distributed.all_reduce(count)\n"
        "assert count == 2\n"
        "torch.distributed.destroy_process_group()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = {"DIMWISE": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run_python("-m", "torch.distributed.run", *options, "rank.py", cwd=tmp_path, **variables)
