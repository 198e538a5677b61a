"""The checks of `setup.py`, the lock file, and `DIMWISE_REQUIRED_LIBRARIES`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools.errors import PlatformError, SetupError

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
setup = SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))

GC_DEALLOCATOR = """Context_dealloc(ContextObject *self)
{
    PyObject_GC_UnTrack(self);
    CPy_TRASHCAN_BEGIN(self, Context_dealloc)
    Context_clear(self);
    CPy_TRASHCAN_END(self)
}
"""
ACYCLIC_DEALLOCATOR = """Node_dealloc(NodeObject *self)
{
    CPy_TRASHCAN_BEGIN(self, Node_dealloc)
    Node_clear(self);
    CPy_TRASHCAN_END(self)
}
"""


def test_each_compiled_pattern_matches_a_module():
    root = ROOT / "src/dimwise"
    assert root / "expr/node.py" in setup.find_compiled_modules(root, setup.COMPILED)
    with pytest.raises(SetupError, match=r"'expr/renamed\.py' matches no module"):
        setup.find_compiled_modules(root, [*setup.COMPILED, "expr/renamed.py"])


def test_trashcan_is_removed_only_from_acyclic_classes():
    expected = GC_DEALLOCATOR + "Node_dealloc(NodeObject *self)\n{\n    Node_clear(self);\n}\n"
    assert setup.remove_acyclic_trashcan(GC_DEALLOCATOR + ACYCLIC_DEALLOCATOR) == expected


@pytest.mark.parametrize(
    "source",
    ["", GC_DEALLOCATOR, ACYCLIC_DEALLOCATOR + ACYCLIC_DEALLOCATOR.replace(")\n{", ") {")],
    ids=["empty", "no acyclic class", "one unmatched deallocator"],
)
def test_unrecognized_c_code_fails_the_build(source):
    with pytest.raises(SetupError, match="C code has changed"):
        setup.remove_acyclic_trashcan(source)


def test_free_threaded_python_gets_only_the_interpreted_build(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    monkeypatch.setenv("DIMWISE_INTERPRETED", "1")
    assert setup.create_extensions() == []
    monkeypatch.delenv("DIMWISE_INTERPRETED")
    with pytest.raises(PlatformError, match="needs the GIL"):
        setup.create_extensions()


def test_lock_file_satisfies_every_dependency_group():
    _, *lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)", line) for line in lines]
    assert all(pins)
    versions = {canonicalize_name(pin[1]): pin[2] for pin in pins}
    groups = PROJECT["dependency-groups"]
    assert groups["runtime"] == PROJECT["project"]["dependencies"]
    for group in [*groups.values(), PROJECT["build-system"]["requires"]]:
        for requirement in (Requirement(entry) for entry in group if isinstance(entry, str)):
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier


def run_pytest(directory, files, required_libraries):
    """Runs pytest on `files` (path to text) in `directory`, with this suite's `conftest.py`."""
    shutil.copy(ROOT / "tests/conftest.py", directory)
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    # A None entry in sys.modules makes the library unimportable, whether it is installed or not.
    code = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(['-q']))"
    variables = {
        "DIMWISE_REQUIRED_LIBRARIES": required_libraries,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_missing_library_skips_unless_it_is_required(tmp_path):
    files = {
        "torch/nested/conftest.py": "import torch",
        "torch/nested/test_nested.py": "def test_nested(): assert False",
        "test_module.py": "import torch",
        "test_functions.py": "def test_import(): import torch\ndef test_other(): pass",
    }
    result = run_pytest(tmp_path, files, "")
    assert result.returncode == 0 and "1 passed, 3 skipped" in result.stdout
    result = run_pytest(tmp_path, files, "torch")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "not installed: torch" in result.stderr


@pytest.mark.parametrize(("prefix", "outcome"), [("", "1 error"), ("def test_it(): ", "1 failed")])
def test_importorskip_fails_for_a_required_library(tmp_path, prefix, outcome):
    files = {"test_import.py": f"import pytest\n{prefix}pytest.importorskip('json.missing')"}
    assert "1 skipped" in run_pytest(tmp_path, files, "").stdout
    result = run_pytest(tmp_path, files, "json")
    assert result.returncode != 0 and outcome in result.stdout
