"""Records replacements of parts of torch, applies them and restores the originals."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from dimwise.errors import DimwiseError

_ABSENT = object()


class UnsupportedTorchError(DimwiseError, RuntimeError):
    """A part of torch that the plug-in depends on is missing or has changed."""


class Change(NamedTuple):
    """The assignment of `value` to the attribute `name` of `owner`; see `PatchSet.set`."""

    owner: Any
    name: str
    value: Any
    everywhere: bool


def _get_parameter_names(function: Any) -> list[str]:
    """Returns the names of the parameters of `function`."""
    return list(inspect.signature(function).parameters)


def get_qualified_name(owner: Any, name: str) -> str:
    """Returns the dotted name of the attribute `name` of the module, class or instance `owner`."""
    if inspect.ismodule(owner):
        return f"{owner.__name__}.{name}"
    if inspect.isclass(owner):
        return f"{owner.__module__}.{owner.__qualname__}.{name}"
    return f"{type(owner).__qualname__}.{name}"


class PatchSet:
    """The changes that one patch requests. They take effect in `apply`, after all are checked."""

    def __init__(self, earlier: Sequence[PatchSet] = ()) -> None:
        """Creates an empty set, to be applied after the patch sets in `earlier`."""
        self.dependencies: dict[str, Any] = {}
        """Each member of torch that the patch has requested, by qualified name."""
        self.changes: list[Change] = []
        self._earlier_values = {
            (id(owner), name): value for other in earlier for owner, name, value, _ in other.changes
        }
        self._originals: list[tuple[Change, object]] = []
        self._uninstall_callbacks: list[Callable[[], None]] = []

    def original(self, owner: Any, name: str) -> Any:
        """Returns the attribute `name` of `owner`: torch's, or an earlier patch's replacement."""
        if not hasattr(owner, name):
            raise UnsupportedTorchError(f"{get_qualified_name(owner, name)} is missing")
        member = self.dependencies[get_qualified_name(owner, name)] = getattr(owner, name)
        replacement = self._earlier_values.get((id(owner), name), member)
        return replacement.__func__ if isinstance(replacement, staticmethod) else replacement

    def require(self, owner: Any, names: str) -> None:
        """Declares a dependency on each of the space-separated attributes `names` of `owner`."""
        for name in names.split():
            self.original(owner, name)

    def set(self, owner: Any, name: str, value: object, *, everywhere: bool = True) -> None:
        """Requests that the attribute `name` of `owner`, which need not exist, be set to `value`.

        With `everywhere`, modules of torch that imported a function by name get `value` too.
        """
        self.changes.append(Change(owner, name, value, everywhere))

    def replace[Function: Callable[..., Any]](
        self, owner: Any, name: str | None = None
    ) -> Callable[[Function], Function]:
        """Returns a decorator for the replacement of the function `name` of `owner`.

        `name` defaults to that of the replacement, which must have the original's parameters.
        A replacement that ends in `*args, **kwargs` must match only the parameters before them.
        """

        def register_replacement(function: Function) -> Function:
            """Checks the signature of `function`, records the change and returns `function`."""
            attribute = name or function.__name__
            original = self.original(owner, attribute)
            actual = _get_parameter_names(getattr(owner, attribute))
            expected = _get_parameter_names(function)
            if expected[-2:] == ["args", "kwargs"]:
                actual, expected = actual[: len(expected) - 2], expected[:-2]
            if actual != expected:
                raise UnsupportedTorchError(
                    f"{get_qualified_name(owner, attribute)} has the signature "
                    f"({', '.join(actual)}) instead of ({', '.join(expected)})"
                )
            for member in ("cache_clear", "cache_info"):
                if hasattr(original, member) and not hasattr(function, member):
                    setattr(function, member, getattr(original, member))
            is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
            self.set(owner, attribute, staticmethod(function) if is_static else function)
            return function

        return register_replacement

    def on_uninstall(self, callback: Callable[[], None]) -> None:
        """Registers `callback` to run after torch has been restored."""
        self._uninstall_callbacks.append(callback)

    def apply(self) -> None:
        """Makes the changes. Each original is saved first, so `revert` can follow an interrupt."""
        for change in self.changes:
            original = vars(change.owner).get(change.name, _ABSENT)
            self._originals.append((change, original))
            _assign_attribute(change, original, change.value)

    def revert(self) -> None:
        """Restores the originals. A second call completes an interrupted one."""
        while self._originals:
            change, original = self._originals[-1]
            _assign_attribute(change, change.value, original)
            self._originals.pop()

    def run_uninstall_callbacks(self) -> None:
        """Runs the callbacks that `on_uninstall` registered."""
        for callback in self._uninstall_callbacks:
            callback()


def _assign_attribute(change: Change, old: object, new: object) -> None:
    """Sets the attribute of `change`, and imported aliases of `old`, to `new`. It is idempotent."""
    owner, name, _, everywhere = change
    if new is _ABSENT:
        if name in vars(owner):
            delattr(owner, name)
        return
    setattr(owner, name, new)
    if everywhere and inspect.ismodule(owner) and callable(old):
        for namespace in _list_torch_namespaces(tuple(sys.modules)):
            if name in namespace and namespace[name] is old:
                namespace[name] = new


@lru_cache(maxsize=1)
def _list_torch_namespaces(module_names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Returns the globals of each submodule of torch among the imported `module_names`."""
    modules = (sys.modules.get(name) for name in module_names if name.startswith("torch."))
    return [vars(module) for module in modules if type(module) is ModuleType]
