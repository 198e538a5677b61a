"""A dict that reports its changes. torch writes to a ShapeEnv's tables from many places."""

from collections.abc import Callable
from typing import Any


class ObservableDict(dict[Any, Any]):
    """Calls `on_change(key, old, new)` after each change, with None for an absent value.

    Copies and pickles of it are plain dicts.
    """

    def __init__(
        self, contents: dict[Any, Any], owner: Any, on_change: Callable[[Any, Any, Any], None]
    ) -> None:
        """Copies `contents`. `owner` is the object that observes it through `on_change`."""
        super().__init__(contents)
        self.owner = owner
        self.on_change = on_change

    def __setitem__(self, key: Any, value: Any) -> None:
        """Sets `key` to `value`, and reports the change unless the object is the same."""
        old = self.get(key)
        super().__setitem__(key, value)
        if old is not value:
            self.on_change(key, old, value)

    def __delitem__(self, key: Any) -> None:
        """Removes `key`, and reports the change."""
        self.on_change(key, super().pop(key), None)

    def __ior__(self, other: Any) -> ObservableDict:  # type: ignore[misc]
        """Updates this dict from `other`, and returns it."""
        self.update(other)
        return self

    def __reduce__(self) -> Any:
        """Returns the pickle recipe of a plain dict."""
        return dict, (), None, None, iter(self.items())

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Sets each item of `dict(*args, **kwargs)`, and reports each change."""
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """Returns the value of `key`, which is first set to `default` if it is absent."""
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        """Removes `key` and returns its value, or returns `default` if it is absent."""
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        """Removes and returns the last item, and reports the change."""
        key, value = super().popitem()
        self.on_change(key, value, None)
        return key, value

    def clear(self) -> None:
        """Removes all items, and reports each removal."""
        while self:
            self.popitem()
