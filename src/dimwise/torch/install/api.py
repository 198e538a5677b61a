"""Installs and uninstalls the plug-in, with one reference for each block that needs it."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import RLock, get_ident
from typing import Any

from dimwise.errors import InputError
from dimwise.queries.log import QueryLog
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.registry import (
    Installation,
    check_private_apis,
    is_tested_release,
    prepare_installation,
    resolve_skipped_patches,
)
from dimwise.torch.install.statistics import Summary, statistics
from dimwise.torch.install.triggers import Triggers, may_have_traced


@dataclass(eq=False)
class _Reference:
    """Keeps the plug-in installed, and holds the options that were passed with it."""

    thread_id: int | None
    """The thread of an `enabled()` block; None for an `install()` outside every block."""
    log: QueryLog | None = None
    check: bool = False


class _Plugin:
    """The installed plug-in, whose patches are applied all at once or not yet."""

    def __init__(self, skipped: dict[str, str]) -> None:
        """Creates the state for the patches that are not in `skipped`, with none applied."""
        self.skipped = skipped
        self.installation = Installation()
        self.triggers = Triggers(self.apply_patches)
        self._is_pending = True
        self._is_applying = False

    def apply_patches(self) -> None:
        """Applies the patches once, while other threads wait. After an error, none is applied."""
        if not self._is_pending:
            return
        with _state_lock:
            if not self._is_pending or self._is_applying:
                return
            try:
                self._is_applying = True
                self.installation = prepare_installation(self.skipped)
                self.installation.apply()
                self.skipped |= self.installation.skipped
                self._is_pending = False
            except BaseException:
                self.installation.revert()
                raise
            finally:
                self._is_applying = False
            self.triggers.unregister()

    def revert(self) -> None:
        """Restores torch. The caller holds `_state_lock`."""
        self._is_pending = False
        try:
            self.installation.revert()
        finally:
            self.triggers.revert()


scope_lock = RLock()
"""Held for the duration of a scoped patch. It is always acquired before `_state_lock`."""
active_scopes: ContextVar[tuple[PatchSet, ...]] = ContextVar("active_scopes", default=())
"""The scoped patch sets that the current context has entered."""
_state_lock = RLock()
_installed: list[_Plugin] = []
_references: list[_Reference] = []


def _find_reference(thread_id: int | None) -> _Reference | None:
    """Returns the latest reference with `thread_id`, or None."""
    return next((entry for entry in reversed(_references) if entry.thread_id == thread_id), None)


def _update_options() -> None:
    """Sets the query log and cross-checking from the options of the live references."""
    logs = [entry.log for entry in _references if entry.log is not None]
    statistics.log = logs[-1] if logs else None
    statistics.is_checking = any(entry.check for entry in _references)


def _acquire_reference(
    reference: _Reference,
    may_defer: bool,
    /,
    *,
    record: str | os.PathLike[str] | None = None,
    check: bool = False,
    skip: Collection[str] = (),
) -> None:
    """Registers `reference` with `record` and `check`, and installs the patches not in `skip`.

    With `may_defer`, they are applied at the first trace if it is certain to be intercepted.
    """
    skip = [skip] if isinstance(skip, str) else skip
    with _state_lock:
        is_new = not _installed
        if skip and not is_new:
            raise InputError("the plug-in is already installed: call uninstall() before using skip")
        try:
            if is_new:
                # An untested release is checked now, so that `install()` raises and not a trace.
                may_defer &= is_tested_release() and not may_have_traced()
                _installed.append(_Plugin(resolve_skipped_patches(skip)))
            if not may_defer:
                _installed[0].apply_patches()
            elif is_new:
                _installed[0].triggers.register()
            if record is not None:
                reference.log = QueryLog(record)
        except BaseException:
            if is_new:
                _revert_installation()
            raise
        if is_new:
            statistics.reset()
            statistics.skipped = _installed[0].skipped
        reference.check |= check
        if reference not in _references:
            _references.append(reference)
        _update_options()


def _release_reference(reference: _Reference | None) -> None:
    """Removes `reference` if it is registered, and uninstalls the plug-in if no other is left."""
    with _state_lock:
        _references[:] = [entry for entry in _references if entry is not reference]
        if not _references:
            _revert_installation()
        _update_options()


def _revert_installation() -> None:
    """Reverts the installed patches, if any. The caller holds `_state_lock`."""
    if _installed:
        try:
            _installed[0].revert()
        finally:
            _installed.clear()


def install(
    *,
    record: str | os.PathLike[str] | None = None,
    check: bool = False,
    skip: Collection[str] = (),
) -> None:
    """Installs the plug-in for the whole process. A second call only adds its options.

    `record` is the path of a query file to which each query is written. `check` tests each answer
    by evaluation. `skip` omits patches, to isolate a faulty one: `["speed.fake_cache"]`, or the
    package `["speed"]`. A call inside an `enabled()` block lasts until that block ends.

    In a process that has not imported torch's tracers yet, the first trace applies the patches.
    """
    with _state_lock:
        reference = _find_reference(get_ident()) or _find_reference(None) or _Reference(None)
        _acquire_reference(reference, True, record=record, check=check, skip=skip)


def uninstall() -> None:
    """Restores torch, after waiting for a running export. Traced programs and values stay valid."""
    if active_scopes.get():
        raise InputError("uninstall() cannot be called while dimwise.torch.export traces a model")
    with scope_lock, _state_lock:
        _revert_installation()
        for reference in _references:
            reference.log, reference.check = None, False
        # Inside a block, an outer `install()` keeps its reference in case the block reinstalls.
        _release_reference(None if _find_reference(get_ident()) else _find_reference(None))


def is_installed() -> bool:
    """Returns whether the plug-in is installed."""
    return bool(_installed)


@contextmanager
def enabled(**options: Any) -> Iterator[None]:
    """Installs the plug-in for one block, with the `options` of `install`.

    It stays installed until the last block of any thread ends, or after that if `install()` was
    called outside a block.
    """
    reference = _Reference(get_ident())
    try:
        _acquire_reference(reference, False, **options)
        yield
    finally:
        with _state_lock:
            _release_reference(reference)
            if not _installed:
                _release_reference(_find_reference(None))


def require_private_apis(package: str) -> None:
    """Raises `UnsupportedTorchError` unless the private APIs that `package` calls are as tested."""
    with _state_lock:
        check_private_apis(package, _installed[0].installation.patch_sets if _installed else ())


def summary() -> Summary:
    """Returns the statistics of the plug-in since it was last installed."""
    return statistics.create_summary()
