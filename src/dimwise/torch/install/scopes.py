"""Scoped patch sets: replacements that last for one block, and act only in its context.

A scoped replacement wraps whatever the installed patches left, so it is the outermost wrapper.
Other threads pass through it to the original. One thread at a time holds scopes, which makes them
nest. Exports need that exclusion anyway: while torch traces, it replaces `Module.__call__` and
backend flags for the whole process, and two overlapping traces restore them in the wrong order.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from dimwise.torch.install.api import active_scopes, enabled, require_private_apis, scope_lock
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.registry import Installation, require_declaration

type Function = Callable[..., Any]


@contextmanager
def enter_exporter() -> Iterator[None]:
    """Runs a block with the plug-in installed, after any other thread has left the exporter."""
    with scope_lock, enabled():
        require_private_apis("exporter")
        yield


@contextmanager
def patch_in_scope(owner: Any, names: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Replaces each of the space-separated functions `names` of `owner` by `wrap(original)`.

    Each function must be declared in `PRIVATE_APIS["exporter"]`, which fingerprints it.
    """
    with scope_lock, enabled():
        patch_set = PatchSet()
        for name in names.split():
            require_declaration("exporter", owner, name)
            original = patch_set.original(owner, name)
            dispatcher = _create_dispatcher(patch_set, original, wrap(original))
            patch_set.set(owner, name, dispatcher, everywhere=False)
        installation = Installation([patch_set])
        try:
            installation.apply()
            with active_scopes.set((*active_scopes.get(), patch_set)):
                yield
        finally:
            installation.revert()


def _create_dispatcher(patch_set: PatchSet, original: Function, replacement: Function) -> Function:
    """Returns a function that is `replacement` in the scope of `patch_set`, else `original`."""

    @functools.wraps(original)
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        """Passes `args` and `kwargs` to the function for the current context."""
        return (replacement if patch_set in active_scopes.get() else original)(*args, **kwargs)

    return dispatch_call


def get_caller_frame() -> FrameType:
    """Returns the frame that called the patched function. Only a scoped replacement may call it."""
    return sys._getframe(3)  # Above this function, the replacement and the dispatcher.
