"""The size space that `export`, `verify` and `warm_up` search, and the inputs at each point."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import (
    _check_dynamic_shapes,
    _IntWrapper,
    _normalize_dynamic_shapes,
    _tree_map_with_path,
)
from torch.fx.experimental.dynamic_spec import ParamsSpec, ShapesSpec
from torch.utils import _pytree as pytree

from dimwise import Expr, InputError, Range
from dimwise.expr.node import CONST, SYMBOL
from dimwise.expr.operators import as_expr
from dimwise.expr.symbols import symbol
from dimwise.torch.domain.declared_dims import (
    DeclaredDim,
    arrange_arguments,
    bind_arguments,
    build_dynamic_shapes,
    match_affine,
    read_dynamic_shapes,
)
from dimwise.torch.domain.input_generation import can_fill_shape, resize_input
from dimwise.torch.domain.size_constraints import (
    Constraints,
    is_linear,
    list_constraints,
    read_constraints,
    solve_equation,
)
from dimwise.torch.domain.size_set import Point, SizeSet, evaluate_at_point, format_point
from dimwise.torch.domain.structured_specs import translate_shapes_spec

type Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class DynamicAxis:
    """A dynamic dimension of the flattened call inputs; `dim` is None for an integer input."""

    leaf_index: int
    dim: int | None

    def get_size(self, leaves: list[Any]) -> Any:
        """Returns the size of this dimension in the flattened inputs `leaves`."""
        return (
            leaves[self.leaf_index] if self.dim is None else leaves[self.leaf_index].shape[self.dim]
        )


def get_search_bounds(dim: DeclaredDim) -> Range:
    """Returns the range that a search covers for the root of `dim`.

    It is the declared range, except that `Dim.AUTO` and `Dim.DYNAMIC` with no `min` start at 1
    unless the example is smaller. They do not ask for empty inputs, and covering those would add a
    path, or a compilation, for each operator that treats an empty tensor specially.
    """
    if dim.is_named or dim.spec.min is not None:
        return dim.root.bounds
    return Range(min(dim.root.example, 1), dim.root.bounds.upper)


def _check_declaration(arguments: dict[str, Any], dynamic_shapes: Any) -> None:
    """Raises what torch does if `dynamic_shapes` does not match `arguments`.

    Unlike torch, it allows a named `Dim` for an integer.
    """
    wrapped = pytree.tree_map_only(int, _IntWrapper, arguments)
    try:
        _check_dynamic_shapes(wrapped, dynamic_shapes)
    except ValueError:
        anonymous = _tree_map_with_path(
            lambda _, x, spec: Dim.DYNAMIC if type(x) is int and isinstance(spec, Dim) else spec,
            arrange_arguments(arguments, dynamic_shapes),
            dynamic_shapes,
            tree_name="inputs",
        )
        _check_dynamic_shapes(wrapped, anonymous)


class DynamicShapeSpec:
    """One root symbol for each `Dim`, and each dynamic input dimension as an expression of them."""

    def __init__(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        dynamic_shapes: Any,
        constraints: Constraints = (),
    ) -> None:
        """Reads `dynamic_shapes` for the example call `function(*args, **kwargs)`.

        An equation in `constraints` that defines one size as a sum of others eliminates its root,
        so an axis or an integer may be that sum. The other constraints are the facts of `region`.
        """
        if not isinstance(args, tuple):
            raise InputError(f"args must be a tuple of example inputs, not {type(args).__name__}")
        args, kwargs = tuple(args), dict(kwargs or {})
        if isinstance(dynamic_shapes, (ShapesCollection, AdditionalInputs)):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(function, args, kwargs)  # type: ignore[no-untyped-call]
        self.leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.ranges: dict[Expr, Range] = {}
        self.axes: dict[DynamicAxis, Expr] = {}
        self.example: Point = {}
        self.inferable_roots: dict[Expr, bool] = {}
        """The roots of `Dim.AUTO` and `Dim.DYNAMIC`, and whether each may be specialized."""
        self._facts: tuple[Expr, ...] = ()
        """The constraints, and the bounds of eliminated roots, on the remaining roots."""
        self._definitions: dict[Expr, Expr] = {}
        """The value of each root that a constraint eliminated."""
        self._labels: dict[DynamicAxis, str] = {}
        self._example_inputs: Inputs = args, kwargs
        self._bind_signature(function)
        if isinstance(dynamic_shapes, (ShapesSpec, ParamsSpec)):
            dynamic_shapes, implied = translate_shapes_spec(
                dynamic_shapes, function, self._arguments
            )
            constraints = [*implied, *list_constraints(constraints)]
        if dynamic_shapes := _normalize_dynamic_shapes(dynamic_shapes, function, args, kwargs):
            _check_declaration(self._arguments, dynamic_shapes)
        for dim in read_dynamic_shapes(self._arguments, dynamic_shapes):
            root = symbol(dim.root.name)
            axis = DynamicAxis(self._leaf_indices[dim.input_index], dim.axis)
            self.ranges[root], self.example[root.name] = get_search_bounds(dim), dim.root.example
            self.axes[axis], self._labels[axis] = dim.from_root.apply(root), dim.label
            if not dim.is_named:
                self.inferable_roots[root] = dim.spec.type == Dim.AUTO.type
        for predicate in read_constraints(constraints, self.example):
            self._add_constraint(predicate)

    def rebind_signature(self, function: Any) -> DynamicShapeSpec:
        """Returns a copy for `function`, which accepts the same call with another signature."""
        spec = copy.copy(self)
        spec._bind_signature(function)
        return spec

    def _bind_signature(self, function: Any) -> None:
        """Binds the example to `function`, whose parameter order may differ from the call's."""
        args, kwargs = self._example_inputs
        self._arguments = bind_arguments(function, args, kwargs)
        indices = count()
        arg_indices = [[next(indices) for _ in pytree.tree_leaves(arg)] for arg in args]
        kwarg_indices = {
            name: [next(indices) for _ in pytree.tree_leaves(arg)] for name, arg in kwargs.items()
        }
        bound_indices = bind_arguments(function, arg_indices, kwarg_indices)
        self._leaf_indices: list[int] = pytree.tree_leaves(bound_indices)

    @property
    def region(self) -> SizeSet:
        """The set of all declared points."""
        return SizeSet(self.ranges, self._facts)

    def infer_root(
        self, equation: Expr, is_static: Callable[[Expr], bool] = lambda _: True
    ) -> dict[Expr, Expr]:
        """Eliminates a root of `Dim.AUTO` or `Dim.DYNAMIC` that `equation` determines.

        A root becomes a constant only if `is_static` holds for it. Returns the substitution, which
        is empty if there is no such root.
        """
        for root, value in solve_equation(equation, reversed(self.inferable_roots)):
            if not self._is_nonnegative(value):
                continue
            if value.op == CONST and not self.inferable_roots[root]:
                raise InputError(f"{root} is Dim.DYNAMIC, but the model specializes it to {value}")
            if value.op != CONST or is_static(root):
                return self._eliminate_root(root, value)
        return {}

    def _is_nonnegative(self, value: Expr) -> bool:
        """Returns whether the ranges alone show that `value` is at least 0."""
        lower_bound = SizeSet(self.ranges).compute_bounds(value).lower
        return lower_bound is not None and lower_bound >= 0

    def _add_constraint(self, predicate: Expr) -> None:
        """Eliminates a root that `predicate` defines as a size; else records it as a fact.

        Only a linear definition eliminates: torch cannot check, or solve for, another input shape.
        """
        predicate = predicate.substitute(self._definitions)
        # An integer input is eliminated first, so that shapes are computed from shapes. Of two
        # shapes the larger goes, so that both are at least 2 where the root is.
        in_shapes = {s for a, e in self.axes.items() if a.dim is not None for s in e.free_symbols}
        solutions = solve_equation(predicate, reversed(self.ranges))
        for root, value in sorted(solutions, key=lambda s: (s[0] in in_shapes, s[1].const < 0)):
            if value.op != CONST and is_linear(value) and self._is_nonnegative(value):
                self._definitions[root] = root
                self._eliminate_root(root, value)
                return
        if not SizeSet(self.ranges).can_prove(predicate):
            self._facts += (predicate,)

    def _eliminate_root(self, root: Expr, value: Expr) -> dict[Expr, Expr]:
        """Replaces `root` by `value` in the axes and facts, and returns that substitution."""
        lower, upper = self.ranges.pop(root)
        del self.example[root.name]
        self.inferable_roots.pop(root, None)
        substitution = {root: value}
        facts = [*self._facts, root >= lower, *([] if upper is None else [root <= upper])]
        facts = [fact.substitute(substitution) for fact in facts]
        self._facts = tuple(fact for fact in facts if not SizeSet(self.ranges).can_prove(fact))
        self.axes = {axis: size.substitute(substitution) for axis, size in self.axes.items()}
        self._definitions = {r: e.substitute(substitution) for r, e in self._definitions.items()}
        return substitution

    def adapt_make_inputs(
        self, make_inputs: Callable[..., Any] | None
    ) -> Callable[..., Any] | None:
        """Returns `make_inputs` as a function of the roots: it also gets the constrained sizes."""
        if make_inputs is None or not self._definitions:
            return make_inputs
        return lambda **point: make_inputs(
            **point, **{r.name: evaluate_at_point(e, point) for r, e in self._definitions.items()}
        )

    def find_source_axis(self, root: Expr) -> DynamicAxis:
        """Returns an axis whose size is affine in `root`, preferring one that equals `root`."""
        axes = [a for a, s in self.axes.items() if match_affine(s) and s.free_symbols[0] is root]
        return min(axes, key=lambda axis: self.axes[axis].op != SYMBOL)

    def _compute_shapes(self, point: Point) -> dict[int, list[int]]:
        """Returns the shape at `point` of each tensor input, by leaf index."""
        shapes = {i: list(x.shape) for i, x in enumerate(self.leaves) if torch.is_tensor(x)}
        for axis, size in self.axes.items():
            if axis.dim is not None:
                shapes[axis.leaf_index][axis.dim] = int(evaluate_at_point(size, point) or 0)
        return shapes

    def generate_inputs(self, point: Point, *, is_traced: bool = False) -> Inputs:
        """Returns new inputs with the sizes at `point`, which the model may mutate.

        With `is_traced`, a large tensor is not initialized, so that it occupies no memory pages.
        """
        leaves = list(self.leaves)
        for axis, size in self.axes.items():
            if axis.dim is None:
                leaves[axis.leaf_index] = evaluate_at_point(size, point)
        for index, shape in self._compute_shapes(point).items():
            leaves[index] = resize_input(leaves[index], shape, is_traced=is_traced)
        inputs: Inputs = pytree.tree_unflatten(leaves, self._structure)
        return inputs

    def has_sizes(self, inputs: Inputs, point: Point) -> bool:
        """Returns whether the dynamic axes of `inputs` have the sizes at `point`."""
        leaves = pytree.tree_leaves(inputs)
        return all(a.get_size(leaves) == evaluate_at_point(s, point) for a, s in self.axes.items())

    def can_fill_inputs(self, point: Point) -> bool:
        """Returns whether the dynamic inputs at `point` are small enough to be filled and run."""
        shapes = self._compute_shapes(point)
        return all(can_fill_shape(shapes.get(axis.leaf_index, ())) for axis in self.axes)

    def read_point(self, inputs: Any) -> Point:
        """Returns the sizes of `inputs`, which are `args` or `(args, kwargs)`.

        Raises `InputError` if they are not the example's structure, or no declared sizes.
        """
        leaves = pytree.tree_leaves(inputs)
        if len(leaves) != len(self.leaves):
            raise InputError(f"the inputs have {len(leaves)} leaves; expected {len(self.leaves)}")
        point = {}
        for root, (lower, upper) in self.ranges.items():
            axis = self.find_source_axis(root)
            size = solve_for_root(self.axes[axis], as_expr(axis.get_size(leaves))).const
            if (lower is not None and size < lower) or (upper is not None and size > upper):
                raise InputError(f"the inputs have {root}={size}, which is not declared")
            point[root.name] = size
        return point

    def validate_inputs(self, inputs: Any, point: Point) -> Inputs:
        """Returns `inputs`, the result of `make_inputs` for `point`, as `(args, kwargs)`.

        Raises `InputError` if their structure or their sizes are not the expected ones.
        """
        if not isinstance(inputs, tuple):
            inputs = (inputs,)
        candidates: list[Inputs] = [(inputs, {}), inputs]
        for candidate in candidates:
            leaves, structure = pytree.tree_flatten(candidate)
            if structure != self._structure:
                continue
            for axis, size in self.axes.items():
                if (actual := axis.get_size(leaves)) != (
                    expected := evaluate_at_point(size, point)
                ):
                    raise InputError(
                        f"make_inputs({format_point(point)}) returned "
                        f"{self._labels[axis]} == {actual}; expected {expected}"
                    )
            return candidate
        raise InputError(
            "make_inputs must return args or (args, kwargs), with the structure of the example"
        )

    def build_independent_dims(self, widen: Callable[[Expr, int], int] | None = None) -> Any:
        """Returns `dynamic_shapes` with a separate `Dim` for each axis that can vary.

        `widen` maps a size and its upper bound to the bound to declare.
        """
        input_indices = {leaf: index for index, leaf in enumerate(self._leaf_indices)}
        region, entries, used_names = self.region, [], set()
        for index, (axis, size) in enumerate(self.axes.items()):
            is_new_root = size.op == SYMBOL and size.name not in used_names
            used_names.add(name := size.name if is_new_root else f"_size{index}")
            lower, upper = region.compute_bounds(size)
            if lower != upper:
                upper = widen(size, upper) if widen and upper else upper
                spec = Dim.DYNAMIC if axis.dim is None else Dim(name, min=lower, max=upper)
                entries.append((input_indices[axis.leaf_index], axis.dim, spec))
        return build_dynamic_shapes(self._arguments, entries)


def solve_for_root(expression: Expr, size: Expr) -> Expr:
    """Returns the value of the one symbol of the affine `expression` at which it equals `size`."""
    if (affine := match_affine(expression)) is None:
        raise ValueError(f"expression {expression} is not affine in one symbol")
    root: Expr = affine.invert(size)
    return root
