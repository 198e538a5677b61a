"""The one reader and writer of `dynamic_shapes`.

`arguments` is the example inputs by parameter name, as `bind_arguments` returns them. An input
index counts the leaves of `arguments`, so it follows the signature's order and not the call's.

`Dim.AUTO` and `Dim.DYNAMIC` with no `min` start at 0, as a named `Dim` does. For an integer input
with a negative example, they start at the example.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _combine_args, _DimHint, _tree_map_with_path
from torch.utils import _pytree as pytree

from dimwise import Expr, InputError, Range
from dimwise.program.guard_parser import format_source


class AffineMap(NamedTuple):
    """The function `factor * root + offset`, which is the form of every derived `Dim`."""

    factor: int = 1
    offset: int = 0

    @classmethod
    def from_function(cls, function: Callable[[int], int]) -> AffineMap:
        """Returns the map that agrees with `function` at 0 and 1."""
        return cls(function(1) - function(0), function(0))

    def apply(self, root: Any) -> Any:
        """Returns the size for `root`, which is an int, an `Expr` or a `Dim`."""
        return self.factor * root + self.offset

    def invert(self, size: Any) -> Any:
        """Returns the root for `size`, an int or an `Expr`, rounded down if there is none."""
        return (size - self.offset) // self.factor


class RootDim(NamedTuple):
    """An independent size: a named `Dim`, or one use of `Dim.AUTO` or `Dim.DYNAMIC`."""

    name: str
    """Unique in the declaration. `Dim.AUTO` and `Dim.DYNAMIC` get a name such as `x_dim0`."""
    bounds: Range
    example: int


@dataclass(frozen=True)
class DeclaredDim:
    """A dimension of a tensor input, or an integer input, that is declared dynamic."""

    input_index: int
    axis: int | None
    """Not negative; None for an integer input."""
    source: str
    """torch's source name, such as `L['x'].size()[0]`."""
    spec: Any
    """The entry of `dynamic_shapes`: a `Dim`, `Dim.AUTO` or `Dim.DYNAMIC`."""
    root: RootDim
    from_root: AffineMap

    @property
    def label(self) -> str:
        """The size as Python source, such as `x.shape[0]`."""
        return format_source(self.source)

    @property
    def is_named(self) -> bool:
        """Whether `spec` is a `Dim`, and not `Dim.AUTO` or `Dim.DYNAMIC`."""
        return isinstance(self.spec, Dim)


def split_dim(dim: Any) -> tuple[Any, AffineMap]:
    """Returns the root `Dim` of the named or derived `dim`, and the map from the root to `dim`."""
    return getattr(dim, "root", dim), AffineMap.from_function(getattr(dim, "fn", int))


def match_affine(expression: Expr) -> AffineMap | None:
    """Returns `expression` as an increasing affine map of its one symbol, or None if it is not."""
    if len(expression.free_symbols) != 1:
        return None
    (root,) = expression.free_symbols
    try:
        affine = AffineMap.from_function(lambda value: expression.evaluate({root: value}))
    except ArithmeticError, ValueError:
        return None
    return affine if affine.factor > 0 and affine.apply(root) is expression else None


def bind_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns `args` and `kwargs` by the parameter names of `function`, in signature order."""
    return dict(_combine_args(function, args, kwargs))


def arrange_arguments(arguments: dict[str, Any], dynamic_shapes: Any) -> Any:
    """Returns `arguments` in the outer container of `dynamic_shapes`: a tuple, list or dict."""
    is_positional = isinstance(dynamic_shapes, (tuple, list))
    return type(dynamic_shapes)(arguments.values()) if is_positional else arguments


def read_dynamic_shapes(arguments: dict[str, Any], dynamic_shapes: Any) -> list[DeclaredDim]:
    """Returns the dimensions of `arguments` that `dynamic_shapes` declares dynamic, in order.

    Raises `InputError` if an example size contradicts its declaration.
    """
    entries = list(_iterate_entries(arguments, dynamic_shapes)) if dynamic_shapes else []
    used_names = {split_dim(spec)[0].__name__ for *_, spec in entries if isinstance(spec, Dim)}
    roots: dict[str, RootDim] = {}
    dims = []
    for input_index, axis, path, size, spec in entries:
        source = f"L{path}" + ("" if axis is None else f".size()[{axis}]")
        label = format_source(source)
        if isinstance(spec, Dim):
            root_dim, from_root = split_dim(spec)
            name, lower, upper = root_dim.__name__, root_dim.min, root_dim.max
        elif isinstance(spec, _DimHint) and spec.type != Dim.STATIC.type:
            name = "_".join(re.findall(r"\w+", path)) + ("" if axis is None else f"_dim{axis}")
            while name in used_names:
                name += "_"
            used_names.add(name)
            lower = min(size, 0) if spec.min is None else spec.min
            from_root, upper = AffineMap(), spec.max
        elif isinstance(spec, int) and spec != size:
            raise InputError(f"{label} is declared as {spec}, but is {size} in the example")
        else:
            continue
        bounds = Range(lower, upper if isinstance(upper, int) else None)
        root = roots.setdefault(name, RootDim(name, bounds, from_root.invert(size)))
        if root.bounds != bounds:
            ranges = f"{_format_bounds(root.bounds)}, and {_format_bounds(bounds)}"
            raise InputError(f"two Dims named {name} have different ranges: {ranges}")
        if from_root.apply(root.example) != size:
            raise InputError(
                f"{label} is declared as {spec.__name__}, but is {size} at {name}={root.example}"
            )
        if root.example < lower or (bounds.upper is not None and root.example > bounds.upper):
            raise InputError(
                f"the example has {name}={root.example}, "
                f"but {name} is declared {_format_bounds(bounds)}"
            )
        dims.append(DeclaredDim(input_index, axis, source, spec, root, from_root))
    return dims


def _iterate_entries(
    arguments: dict[str, Any], dynamic_shapes: Any
) -> Iterator[tuple[int, int | None, str, Any, Any]]:
    """Yields `(input index, axis, path, example size, spec)` for the entries of `dynamic_shapes`.

    The path is the input's in `arguments`, such as `['past'][0]`.
    """
    specs: list[Any] = []
    inputs = arrange_arguments(arguments, dynamic_shapes)
    _tree_map_with_path(
        lambda _path, _leaf, spec: specs.append(spec), inputs, dynamic_shapes, tree_name="inputs"
    )
    for index, ((path, leaf), spec) in enumerate(
        zip(pytree.tree_leaves_with_path(arguments), specs)
    ):
        if not isinstance(leaf, torch.Tensor):
            yield index, None, pytree.keystr(path), leaf, spec
            continue
        for axis, axis_spec in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
            if not -leaf.dim() <= axis < leaf.dim():
                if axis_spec is None:
                    continue
                label = format_source(f"L{pytree.keystr(path)}")
                raise InputError(f"axis {axis} is out of range for {label}, of rank {leaf.dim()}")
            axis %= leaf.dim()
            yield index, axis, pytree.keystr(path), leaf.shape[axis], axis_spec


def _format_bounds(bounds: Range) -> str:
    """Returns `bounds` as `1 to 12` or `at least 1`."""
    lower, upper = bounds
    return f"at least {lower}" if upper is None else f"{lower} to {upper}"


def build_dynamic_shapes(inputs: Any, entries: Iterable[tuple[int, int | None, Any]]) -> Any:
    """Returns `dynamic_shapes` nested like `inputs`, from `entries` of (input index, axis, spec).

    A size with no entry, or with a spec of None, is static.
    """
    specs: dict[int, Any] = {}
    for input_index, axis, spec in entries:
        if axis is None:
            specs[input_index] = spec
        elif spec is not None:
            specs.setdefault(input_index, {})[axis] = spec
    indices = count()
    return _tree_map_with_path(lambda *_: specs.get(next(indices)), inputs)
