"""Defers the patches until the first trace, because preparing them imports Dynamo and Inductor.

When one of torch's tracing modules is imported, its entry points get a wrapper that applies all the
patches before the call proceeds. The import itself applies no patch and imports nothing: it may be
part of an import cycle and holds module locks, and `torch.optim` imports Dynamo without tracing.
"""

import functools
import sys
from collections.abc import Callable
from threading import RLock
from types import ModuleType
from typing import Any

from _dimwise_autoinstall import ImportHook
from dimwise.torch.install.patch_set import PatchSet

ENTRY_POINTS = {
    # Every symbolic size belongs to a ShapeEnv.
    "torch.fx.experimental.symbolic_shapes": ["ShapeEnv.__init__"],
    # These are patched, or call patched functions, before they create a ShapeEnv.
    "torch._dynamo.convert_frame": ["_compile", "compile_frame"],
    "torch.export._trace": ["_export"],
    "torch._inductor.compile_fx": ["compile_fx", "compile_fx_inner"],
}
"""The functions that start a trace, by module."""


def may_have_traced() -> bool:
    """Returns whether a module in `ENTRY_POINTS` is imported, so that a ShapeEnv may exist."""
    return any(name in sys.modules for name in ENTRY_POINTS)


class Triggers(ImportHook):
    """The wrappers of the entry points, and the import hook that adds them."""

    def __init__(self, apply_patches: Callable[[], None]) -> None:
        """Creates an inactive hook whose wrappers call `apply_patches`, which is idempotent."""
        self._apply_patches = apply_patches
        self._patch_sets: list[PatchSet] = []
        self._lock = RLock()  # Never held during an import, so that it cannot deadlock with one.

    def is_tracked(self, name: str) -> bool:
        """Returns whether the module `name` has entry points."""
        return name in ENTRY_POINTS

    def execute_module(self, loader: Any, module: ModuleType) -> None:
        """Executes `module` with `loader`, then wraps its entry points."""
        loader.exec_module(module)
        patch_set = PatchSet()
        for path in ENTRY_POINTS[module.__name__]:
            *class_names, name = path.split(".")
            owner = functools.reduce(getattr, class_names, module)
            patch_set.set(owner, name, self._create_trigger(owner, name))
        with self._lock:
            if self in sys.meta_path:
                self._patch_sets.append(patch_set)
                patch_set.apply()

    def _create_trigger(self, owner: Any, name: str) -> Callable[..., Any]:
        """Returns the wrapper of the function `name` of `owner`. Patches wrap it in turn."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def apply_and_call(*args: Any, **kwargs: Any) -> Any:
            """Applies the patches, and passes `args` and `kwargs` through those of `name`."""
            is_outermost = getattr(owner, name) is apply_and_call
            self._apply_patches()
            current = getattr(owner, name)
            is_newly_patched = is_outermost and current is not apply_and_call
            return (current if is_newly_patched else original)(*args, **kwargs)

        return apply_and_call

    def revert(self) -> None:
        """Removes the import hook and the wrappers. The patches must have been reverted."""
        with self._lock:
            self.unregister()
            for patch_set in self._patch_sets:
                patch_set.revert()
