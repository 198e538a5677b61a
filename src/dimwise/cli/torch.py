"""`dimwise torch script.py ARGS`: executes `python script.py ARGS` with `DIMWISE=1` set."""

import argparse
import os
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from dimwise.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds this subcommand's arguments to `parser`."""
    parser.usage = "%(prog)s [-h] [--record FILE] [--check] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--record", metavar="FILE", help="add each query to a query file")
    parser.add_argument("--check", action="store_true", help="test each answer by evaluation")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(options: argparse.Namespace) -> int:
    """Replaces this process with the script or module in `options`; Windows uses a subprocess."""
    command = [sys.executable, *_build_python_arguments(options)]
    if find_spec("torch") is None:
        raise InputError("this command needs torch 2.16 or later: install dimwise[torch]")
    environment = dict(os.environ, DIMWISE="1", DIMWISE_SUMMARY="1")
    if options.check:
        environment["DIMWISE_CHECK"] = "1"
    if options.record is not None:
        open(options.record, "a").close()  # a bad path fails now, and not inside the script
        environment["DIMWISE_RECORD"] = os.path.abspath(options.record)
    if not _has_startup_file():
        directories = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, directories))
    if os.name == "nt":  # there, exec returns to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def _build_python_arguments(options: argparse.Namespace) -> list[str]:
    """Returns the interpreter arguments that run the script or module in `options`."""
    if options.module:
        return ["-m", *options.module, *options.script]
    script: list[str] = options.script[options.script[:1] == ["--"] :]
    if not script:
        raise InputError("name a script, or a module after -m")
    if script[0] != "-" and not os.path.exists(script[0]):
        raise InputError(f"there is no script named {script[0]}")
    return ["--", *script]


def _has_startup_file() -> bool:
    """Returns whether a site directory holds `dimwise.pth`, and so `dimwise.start` beside it."""
    user_directories = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    directories = site.getsitepackages() + user_directories
    return any(Path(directory, "dimwise.pth").exists() for directory in directories)
