"""`RecordedCalls`: the result of `record_calls`, and the methods that adjust its declaration."""

import copy
import keyword
import re
from collections.abc import Iterator
from typing import Any

import torch

from dimwise import InputError
from dimwise.torch.recording.call_group import CallGroup
from dimwise.torch.recording.declaration import Axis


class RecordedCalls:
    """The calls of some modules, grouped by the structure of their inputs.

    Each group becomes one program. `print(calls)` shows the groups with their sizes, and
    `calls[name]` selects one, so that a setting applies to it alone.
    """

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        """Creates an empty record for `modules`."""
        self.modules = modules
        self.groups: list[CallGroup] = []
        self.errors: dict[str, str] = {}
        """By module name, why a call could not be recorded."""

    def __getitem__(self, name: str) -> RecordedCalls:
        """Returns a view of the group `name`, which shares its settings with this object."""
        view = copy.copy(self)
        view.groups, view.errors = [group for group in self.groups if group.name == name], {}
        if not view.groups:
            raise InputError(f"no group is named {name!r}; the groups are {', '.join(self)}")
        view.modules = [view.groups[0].module]
        return view

    def __iter__(self) -> Iterator[str]:
        """Yields the names of the groups."""
        return (group.name for group in self.groups)

    def __len__(self) -> int:
        """Returns the number of groups."""
        return len(self.groups)

    def __repr__(self) -> str:
        """Returns the inputs, sizes and constraints of each group."""
        errors = [f"{name}: {error}" for name, error in self.errors.items()]
        return "\n".join([*map(str, self.groups), *errors]) or "no recorded call"

    def get_groups(self) -> list[CallGroup]:
        """Returns the groups; raises `InputError` if there is none, or a call is missing."""
        for name, error in self.errors.items():
            raise InputError(f"a call of {name} was not recorded: {error}")
        if not self.groups:
            raise InputError(
                "no call was recorded; inside record_calls, call the module itself, "
                "not its forward method or a compiled function"
            )
        return self.groups

    def _find_axes(self, name: str) -> list[tuple[CallGroup, list[Axis]]]:
        """Returns each group that has the size `name`, with the axes of that size."""
        declarations = [(group, group.infer_declaration()) for group in self.groups]
        if found := [(group, d.list_axes(name)) for group, d in declarations if name in d.ranges]:
            return found
        names = dict.fromkeys(name for _, d in declarations for name in d.ranges)
        raise InputError(f"no size is named {name}; the sizes are {', '.join(names) or 'none'}")

    def set_range(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        """Sets the least value `min` and the greatest value `max` of the size `name`."""
        if not all(bound is None or type(bound) is int for bound in (min, max)):
            raise InputError(f"the bounds of {name} must be integers, not {min!r} and {max!r}")
        found = self._find_axes(name)
        for group, axes in found:
            lower, upper = group.infer_declaration().ranges[name]
            lower, upper = (lower or 0) if min is None else min, upper if max is None else max
            is_negative = lower < 0 and any(axis.dim is not None for axis in axes)
            if is_negative or (upper is not None and upper < lower):
                raise InputError(f"{name} cannot range from {lower} to {upper}")
        for group, axes in found:
            for bounds, bound in (group.overrides.minimums, min), (group.overrides.maximums, max):
                bounds.update({} if bound is None else dict.fromkeys(axes, bound))

    def set_max(self, **maximums: int) -> None:
        """Sets the greatest value of each size in `maximums`, such as `batch=8`."""
        for name, maximum in maximums.items():
            self.set_range(name, max=maximum)

    def set_static(self, **values: int) -> None:
        """Fixes each size in `values`, such as `batch=1`, so that its axes are static."""
        for name, value in values.items():
            self.set_range(name, min=value, max=value)

    def set_dynamic(self, inputs: str, axis: int | None = None, *, name: str | None = None) -> None:
        """Makes `axis` of the tensors that match `inputs` dynamic, or with no axis the integers.

        In `inputs`, `*` matches any text. The matches that are equal in every call are one size,
        which is called `name`, and is equal to no other size unless that has the same `name`.
        """
        pattern = re.compile(".*".join(map(re.escape, inputs.split("*"))))
        matches = [(g, _select_axes(g.axes, pattern, axis)) for g in self.groups]
        if not any(axes for _, axes in matches):
            kind = "integer" if axis is None else f"tensor with an axis {axis}"
            raise InputError(f"no {kind} matches {inputs!r}; print the calls to see the inputs")
        if name is not None:
            _check_size_name(name)
        token = name or object()
        for group, axes in matches:
            axes += group.infer_declaration().list_axes(name) if name and axes else []
            group.overrides.groups.update(dict.fromkeys(axes, token))
            group.overrides.names.update(dict.fromkeys(axes if name else (), name or ""))

    def rename_sizes(self, **new_names: str) -> None:
        """Renames each size in `new_names`, such as `keys_length="cached"`."""
        found = {name: self._find_axes(name) for name in new_names}
        for new_name in new_names.values():
            _check_size_name(new_name)
        for group in self.groups:
            names = [new_names.get(name, name) for name in group.infer_declaration().ranges]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{group.name} would have two sizes named {repeated[0]}")
        for name, new_name in new_names.items():
            for group, axes in found[name]:
                group.overrides.names.update(dict.fromkeys(axes, new_name))

    def remove_constraints(self, name: str) -> None:
        """Removes the sums and clamps in which the size `name` occurs."""
        for group, axes in self._find_axes(name):
            group.overrides.unconstrained.update(axes)


def _select_axes(axes: list[Axis], pattern: re.Pattern[str], dim: int | None) -> list[Axis]:
    """Returns the `axes` whose path matches `pattern` and that are `dim`, counted from any end."""
    ranks = {axis.path: axis.dim + 1 for axis in axes if axis.dim is not None}
    return [
        axis
        for axis in axes
        if pattern.fullmatch(axis.path)
        and dim in (axis.dim, None if axis.dim is None else axis.dim - ranks[axis.path])
    ]


def _check_size_name(name: Any) -> None:
    """Raises `InputError` unless `name` can be the name of a `Dim` and a keyword argument."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"the name of a size must be an identifier, not {name!r}")
