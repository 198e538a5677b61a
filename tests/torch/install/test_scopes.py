"""Scoped patches and `enabled()` blocks under threads and Ctrl-C. Events fix each interleaving."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch
from torch.export import Dim, _trace

import dimwise.torch
from dimwise.errors import InputError
from dimwise.torch.install import patch_set, scopes
from dimwise.torch.install.statistics import statistics
from support.function_model import Model
from support.torch_snapshot import find_differences, snapshot_torch

TIMEOUT = 300
DIMS = {0: Dim("n", min=2, max=20)}


def branch_on_length(x):
    return x + 1 if x.shape[0] > 8 else x - 1


def run_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(TIMEOUT)


def export_upstream():
    model = Model(branch_on_length)
    return torch.export.export(model, (torch.ones(4),), dynamic_shapes={"inputs": (DIMS,)})


@pytest.fixture
def assert_torch_unchanged():
    Model(branch_on_length).export(torch.ones(4), DIMS)  # triggers torch's lazy imports
    before, flag = snapshot_torch(), torch.backends.mkldnn.enabled
    yield
    assert not dimwise.torch.is_installed() and torch.backends.mkldnn.enabled == flag
    changed = find_differences(before, snapshot_torch())
    assert not [key for key in changed if callable(before.get(key))]  # counters may change


class ObservedLock:
    """Wraps a lock, and sets `is_contended` when a thread has to wait for it."""

    def __init__(self, lock):
        self.lock, self.is_contended = lock, threading.Event()

    def __enter__(self):
        if not self.lock.acquire(blocking=False):
            self.is_contended.set()
            self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


def test_overlapping_exports_are_both_correct(assert_torch_unchanged, monkeypatch):
    monkeypatch.setattr(scopes, "scope_lock", lock := ObservedLock(scopes.scope_lock))
    second = Model(lambda x: x * 2 if x.shape[0] > 5 else x * 3)
    futures, example, is_started = SimpleQueue(), torch.ones(4), threading.Event()

    def start_second_export(x):
        if not is_started.is_set():
            is_started.set()
            futures.put(pool.submit(second.export, example, DIMS))
            assert lock.is_contended.wait(TIMEOUT)
        return branch_on_length(x)

    first = Model(start_second_export)
    with ThreadPoolExecutor(1) as pool:
        program = first.export(torch.ones(4), DIMS)
    first.check(program, range(2, 21))
    second.check(futures.get().result(), range(2, 21))


def test_an_upstream_export_in_another_thread_keeps_its_dim_checks(assert_torch_unchanged):
    def run_upstream_export(x):
        with pytest.raises(torch._dynamo.exc.UserError, match="Constraints violated"):
            run_in_thread(export_upstream)
        # torch clears its own globals after each export, so the outer one could not finish.
        raise NotImplementedError("checked")

    with pytest.raises(NotImplementedError, match="checked"):
        Model(run_upstream_export).export(torch.ones(4), DIMS)


def test_ctrl_c_in_the_model_restores_torch(assert_torch_unchanged):
    def raise_interrupt(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Model(raise_interrupt).export(torch.ones(4), DIMS)


@pytest.mark.parametrize("step", ["install", "enter scope", "exit scope", "uninstall"])
def test_ctrl_c_between_two_assignments_restores_torch(assert_torch_unchanged, monkeypatch, step):
    assign_attribute = patch_set._assign_attribute

    def assign_and_interrupt(*args):
        monkeypatch.undo()
        assign_attribute(*args)
        raise KeyboardInterrupt

    def begin_step(name):
        if name == step:
            monkeypatch.setattr(patch_set, "_assign_attribute", assign_and_interrupt)

    begin_step("install")
    with pytest.raises(KeyboardInterrupt), dimwise.torch.enabled():
        begin_step("enter scope")
        with scopes.patch_in_scope(torch.SymInt, "__format__ __hash__", lambda original: original):
            begin_step("exit scope")
        begin_step("uninstall")


def test_a_scoped_replacement_acts_only_in_its_context():
    def is_contiguous():
        return torch._prims_common.is_contiguous_or_false(torch.ones(1))

    original = torch._prims_common.is_contiguous_or_false
    with scopes.patch_in_scope(torch._prims_common, original.__name__, lambda _: lambda x: False):
        assert is_contiguous() is False and run_in_thread(is_contiguous) is True
        with pytest.raises(InputError, match="uninstall"):
            dimwise.torch.uninstall()
    assert torch._prims_common.is_contiguous_or_false is original


def test_only_declared_functions_can_be_patched_in_a_scope():
    with pytest.raises(LookupError, match="_strict_export is not declared"):
        with scopes.patch_in_scope(_trace, "_strict_export", lambda original: original):
            pass


def test_installation_applies_no_scoped_patch():
    original = _trace.produce_guards_and_solve_constraints
    with dimwise.torch.enabled():
        assert _trace.produce_guards_and_solve_constraints is original


def test_blocks_that_overlap_in_threads_keep_the_plugin_and_their_options():
    block = dimwise.torch.enabled(check=True)
    with ThreadPoolExecutor(1) as pool:
        with dimwise.torch.enabled():
            pool.submit(block.__enter__).result(TIMEOUT)
        state = dimwise.torch.is_installed(), statistics.is_checking
        pool.submit(block.__exit__, None, None, None).result(TIMEOUT)
    assert state == (True, True)
    assert not dimwise.torch.is_installed() and not statistics.is_checking


def test_install_in_another_thread_outlasts_a_block():
    with dimwise.torch.enabled():
        run_in_thread(dimwise.torch.install)
    is_installed = dimwise.torch.is_installed()
    dimwise.torch.uninstall()
    assert is_installed


def test_install_inside_a_block_ends_with_the_block():
    with dimwise.torch.enabled():
        dimwise.torch.uninstall()
        dimwise.torch.install(check=True)
        assert dimwise.torch.is_installed() and statistics.is_checking
    assert not dimwise.torch.is_installed() and not statistics.is_checking
