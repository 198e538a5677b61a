"""Skips the tests that need a missing library, unless `DIMWISE_REQUIRED_LIBRARIES` names it.

That variable holds import names separated by spaces. The make targets set it to what they install.
"""

import logging
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parent
OPTIONAL_LIBRARIES = ["torch", "executorch", "onnxruntime", "sympy", "transformers"]
REQUIRED_LIBRARIES = os.environ.get("DIMWISE_REQUIRED_LIBRARIES", "").split()


def _is_installed(library):
    """Returns whether `library` is importable, and not merely a directory of tests of that name."""
    spec = find_spec(library)
    tests = str(TESTS_DIRECTORY / library)
    return spec is not None and set(spec.submodule_search_locations or ()) != {tests}


MISSING_LIBRARIES = {
    library for library in OPTIONAL_LIBRARIES + REQUIRED_LIBRARIES if not _is_installed(library)
}
sys.modules.update(dict.fromkeys(MISSING_LIBRARIES))  # importing one raises ModuleNotFoundError


def pytest_configure():
    if missing := sorted(MISSING_LIBRARIES.intersection(REQUIRED_LIBRARIES)):
        raise pytest.UsageError(f"DIMWISE_REQUIRED_LIBRARIES: not installed: {', '.join(missing)}")


def _skip_if_library_is_missing(error):
    """Skips if `error` comes from importing one of `MISSING_LIBRARIES`."""
    if isinstance(error, ModuleNotFoundError):
        if (library := (error.name or "").partition(".")[0]) in MISSING_LIBRARIES:
            pytest.skip(f"needs {library}", allow_module_level=True)


def _fail_if_required_import_skipped(report):
    """Returns `report`, as a failure if `importorskip` skipped it for a required library.

    That happens to a library which is installed but lacks a submodule or a dependency.
    """
    if report.skipped and (match := re.search(r"could not import .?'(\w+)", str(report.longrepr))):
        if match[1] in REQUIRED_LIBRARIES:
            report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


class _SkippedDirectory(pytest.Dir):
    """The tests of a missing library. Their subdirectories' `conftest.py` files may import it."""

    def collect(self):
        pytest.skip(f"needs {self.path.name}", allow_module_level=True)


class _Module(pytest.Module):
    """A test module that is skipped if it imports a missing library."""

    def collect(self):
        try:
            return super().collect()
        except pytest.Collector.CollectError as error:
            _skip_if_library_is_missing(error.__cause__)
            raise


def pytest_collect_directory(path, parent):
    if path.parent == TESTS_DIRECTORY and path.name in MISSING_LIBRARIES:
        return _SkippedDirectory.from_parent(parent, path=path)


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_required_import_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_required_import_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_library_is_missing(error)
        raise


@pytest.fixture(autouse=True)
def check_retries(request, caplog):
    """Fails a test whose trace is retried under torch's rules, unless it is marked `retries`."""
    caplog.set_level(logging.INFO, logger="dimwise.torch.retry")
    yield
    retries = [r for r in caplog.get_records("call") if r.name == "dimwise.torch.retry"]
    is_expected = request.node.get_closest_marker("retries") is not None
    assert bool(retries) == is_expected, [repr(retry.exc_info[1]) for retry in retries]
