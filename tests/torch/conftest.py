import logging
from unittest import mock

import pytest

import dimwise.torch


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """Detaches pytest's log capture, for which torch would print each graph after each pass."""
    logging.getLogger("torch.__trace").handlers.clear()


@pytest.fixture(autouse=True, scope="session")
def skip_guard_profiling():
    """Dynamo flushes the CPU's caches after each compile, only to time the guards."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0):
        yield


@pytest.fixture
def plugin():
    """The plug-in, with each answer cross-checked."""
    import torch

    torch._dynamo.reset()
    with dimwise.torch.enabled(check=True):
        yield dimwise.torch
    torch._dynamo.reset()
