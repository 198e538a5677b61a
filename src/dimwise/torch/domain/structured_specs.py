"""Translates torch's `ShapesSpec` and `ParamsSpec` into `dynamic_shapes` made of `Dim`s."""

import inspect
import re
from typing import Any

import sympy
import torch
from torch.export import Dim
from torch.fx.experimental.dynamic_spec import IntVar, ParamsSpec, ShapesSpec, TensorSpec
from torch.utils import _pytree as pytree

from dimwise import Expr, InputError
from dimwise.expr.symbols import symbol
from dimwise.sympy import from_sympy
from dimwise.torch.domain.declared_dims import build_dynamic_shapes, match_affine


def _select_child(spec: Any, key: Any) -> Any:
    """Returns the entry of the container `spec` for the pytree `key`; None if it has none."""
    name = getattr(key, "idx", getattr(key, "key", getattr(key, "name", None)))
    if spec is None or isinstance(spec, (TensorSpec, int, torch.SymInt)):
        return None
    return dict(spec.items() if hasattr(spec, "items") else enumerate(spec)).get(name)


class _DimTable:
    """The `Dim` of each variable of a spec, and the constraints that relate them."""

    def __init__(self) -> None:
        """Creates an empty table."""
        self.dims: dict[Any, Any] = {}
        self.constraints: list[Expr] = []

    def add_dim(self, key: Any, name: str, lower: int | None, upper: int | None) -> Any:
        """Returns the `Dim` of `key`; a new one is called `name`, from `lower` to `upper`."""
        if key not in self.dims:
            name = re.sub(r"\W|^(?=\d)", "_", name)
            while any(dim.__name__ == name for dim in self.dims.values()):
                name += "_"
            self.dims[key] = Dim(name, min=lower, max=upper)
        return self.dims[key]

    def read_expression(self, value: Any) -> Expr:
        """Returns the `SymInt` or `SymBool` `value` in terms of the names of the `Dim`s."""
        expression = value.node.expr
        if unknown := expression.free_symbols - self.dims.keys():
            raise InputError(
                f"{expression} in a ShapesSpec needs {min(map(str, unknown))} to be a size, or an "
                "integer input with min >= 0, by itself"
            )
        names = {
            s: sympy.Symbol(self.dims[s].__name__, integer=True) for s in expression.free_symbols
        }
        return from_sympy(expression.xreplace(names))

    def create_derived_dim(self, size: Any) -> Any:
        """Returns a `Dim` for the symbolic `size`, with a constraint unless it is affine."""
        expression = self.read_expression(size)
        if (affine := match_affine(expression)) is not None:
            (variable,) = size.node.expr.free_symbols
            dim = self.dims[variable] if affine.factor == 1 else affine.factor * self.dims[variable]
            return dim + affine.offset if affine.offset else dim
        dim = self.add_dim(size.node.expr, "size", 0, None)
        self.constraints.append(symbol(dim.__name__) == expression)
        return dim


def translate_shapes_spec(
    spec: Any, function: Any, arguments: dict[str, Any]
) -> tuple[Any, list[Expr]]:
    """Returns `dynamic_shapes` and constraints for the `ShapesSpec` or `ParamsSpec` `spec`.

    `arguments` are the example's, bound to the parameters of `function`.
    """
    params = (spec._params if isinstance(spec, ShapesSpec) else spec) or ParamsSpec()
    by_name: dict[str, Any] = dict(params._named_args)
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    if unknown := by_name.keys() - parameters.keys():
        raise InputError(f"the ShapesSpec names {sorted(unknown)}, which are not parameters")
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            is_positional = parameter.kind == parameter.VAR_POSITIONAL
            by_name[name] = params._varargs if is_positional else params._varkw
    entries: list[tuple[int, int | None, Any]] = []
    for index, (path, leaf) in enumerate(pytree.tree_leaves_with_path(arguments)):
        entry: Any = by_name
        for key in path:
            entry = _select_child(entry, key)
        if isinstance(entry, TensorSpec):
            if not isinstance(leaf, torch.Tensor) or leaf.dim() != len(entry):
                raise InputError(f"input {pytree.keystr(path)} is no tensor of rank {len(entry)}")
            entries += [(index, axis, size) for axis, size in enumerate(entry)]
        elif isinstance(entry, IntVar) and (entry.min is None or entry.min < 0):
            lower = min(leaf, 0) if entry.min is None else entry.min
            entries.append((index, None, Dim.DYNAMIC(min=lower, max=entry.max)))
        elif isinstance(entry, torch.SymInt):
            entries.append((index, None, entry))
    table = _DimTable()
    for *_, size in entries:
        if isinstance(size, IntVar):
            table.add_dim(size.sympy_sym, size.name, size.min, size.max)
    for position, (index, axis, size) in enumerate(entries):
        if isinstance(size, torch.SymInt):
            is_free_integer = axis is None and not size.node.expr.free_symbols <= table.dims.keys()
            dim = Dim.DYNAMIC if is_free_integer else table.create_derived_dim(size)
            entries[position] = index, axis, dim
    assumptions = map(table.read_expression, getattr(spec, "assumptions", ()))
    return build_dynamic_shapes(arguments, entries), [*table.constraints, *assumptions]
