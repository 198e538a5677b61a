"""Implements `DIMWISE=1`: installs the plug-in once this process has imported torch.

`dimwise.pth` and `dimwise.start` call `install_import_hook` at interpreter startup. This module is
outside the package so that a process which never imports torch loads nothing else.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would double the startup time
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_is_hook_installed = False


def _is_enabled(variable: str) -> bool:
    """Returns whether the environment variable named `variable` has a true value."""
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


class ImportHook:
    """A meta path finder whose subclasses run code around the import of selected modules."""

    def is_tracked(self, name: str) -> bool:
        """Returns whether `execute_module` executes the module `name`."""
        raise NotImplementedError

    def execute_module(self, loader: Any, module: ModuleType) -> None:
        """Executes the tracked `module` with its original `loader`."""
        raise NotImplementedError

    def register(self) -> None:
        """Makes this hook the first finder. A running import keeps the list that it iterates."""
        sys.meta_path = [self, *sys.meta_path]

    def unregister(self) -> None:
        """Removes this hook from the finders, if it is among them."""
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Returns the later finders' spec for a tracked module `name`, with its loader wrapped."""
        finders = sys.meta_path
        if not self.is_tracked(name) or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _TrackingLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _TrackingLoader:
    """Wraps `loader`, and lets `hook` execute the module."""

    def __init__(self, loader: Any, hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Gives `module` its original loader, and passes both to the hook."""
        if module.__spec__ is not None:
            module.__spec__.loader = module.__loader__ = self._loader
        self._hook.execute_module(self._loader, module)


class _InstallHook(ImportHook):
    """Tracks the imports of torch and of dimwise's modules, and then installs the plug-in.

    The plug-in imports both, so it cannot be installed while either is partially initialized.
    """

    def __init__(self) -> None:
        self._import_depth = 0

    def is_tracked(self, name: str) -> bool:
        """Returns whether the module `name` is torch or part of dimwise."""
        return name == "torch" or name.partition(".")[0] == "dimwise"

    def execute_module(self, loader: Any, module: ModuleType) -> None:
        """Executes `module` with `loader`, and installs the plug-in after the outermost import."""
        self._import_depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._import_depth -= 1
        # With `dimwise.torch` too, or the import of torch in `install()` would install twice.
        if not self._import_depth and ("torch" in sys.modules or "dimwise.torch" in sys.modules):
            self.unregister()
            import dimwise.torch

            record = os.environ.get("DIMWISE_RECORD") or None
            dimwise.torch.install(record=record, check=_is_enabled("DIMWISE_CHECK"))


def _print_summary(main_process_id: int | None) -> None:
    """Prints the plug-in's summary to stderr.

    A process whose id is not `main_process_id` prints only if it traced something, because most
    child processes are data loaders.
    """
    plugin = sys.modules.get("dimwise.torch")
    summary = plugin.summary() if plugin else None
    if os.getpid() == main_process_id:
        print(f"dimwise: {summary or 'this process did not import torch'}", file=sys.stderr)
    elif summary and (summary.questions or summary.functions):
        rank = os.environ.get("RANK")
        label = f"process {os.getpid()}" if rank is None else f"rank {rank}"
        sys.stderr.write(f"dimwise, {label}: {summary}\n")


def install_import_hook() -> None:
    """Adds the import hook and the exit summary if `DIMWISE` is true, at most once per process."""
    global _is_hook_installed
    if _is_hook_installed or not _is_enabled("DIMWISE"):
        return
    import atexit

    _is_hook_installed = True
    _InstallHook().register()
    if _is_enabled("DIMWISE_SUMMARY"):
        atexit.register(_print_summary, os.getpid())
        os.environ["DIMWISE_SUMMARY"] = "inherited"
    elif os.environ.get("DIMWISE_SUMMARY") == "inherited":
        atexit.register(_print_summary, None)
