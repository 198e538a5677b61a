"""`dimwise torch` against `python`, on scripts that do not wait for torch to load."""

import os
import subprocess
import sys

import pytest

from dimwise.cli.main import main

DESCRIBES_ITSELF = """
import atexit, pickle, sys
class Local: pass
atexit.register(lambda: print(len(pickle.dumps(Local()))))
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, "torch" in sys.modules)
print(getattr(sys.modules.get("sitecustomize"), "MINE", None), input())
if sys.argv[-1] == "fail":
    raise KeyError(1)
sys.exit(3)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["app/__main__.py", "--check", "--", "a b", "-m"],
        ["app", "fail"],
        ["-m", "app", "--record", "--", "-h"],
        ["-m", "absent"],
    ],
    ids=" ".join,
)
def test_a_script_runs_as_under_python(arguments, tmp_path, monkeypatch):
    for folder in ("app", "site", "site/torch"):
        (tmp_path / folder).mkdir()
    (tmp_path / "app/__main__.py").write_text(DESCRIBES_ITSELF)
    (tmp_path / "site/sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    def run(*launcher):
        command = [sys.executable, *launcher, *arguments]
        done = subprocess.run(command, input="typed", capture_output=True, text=True, cwd=tmp_path)
        return done.returncode, done.stdout, done.stderr

    status, out, err = run()
    summary = "dimwise: this process did not import torch\n"
    assert run("-m", "dimwise", "torch") == (status, out, err + summary)
    assert "True typed" in out or "absent" in arguments


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.py"], "absent.py"), ([], "name a script"), (["-m"], "name a script")],
)
def test_nothing_to_run(arguments, words, capsys):
    assert main(["torch", *arguments]) == 2
    assert words in capsys.readouterr().err
