"""The dynamic sizes of one input structure, and the constraints between them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dimwise import Expr, InputError, Range
from dimwise.expr.symbols import symbol
from dimwise.torch.domain.size_set import Point, SizeSet, evaluate_at_point, format_point


class Axis(NamedTuple):
    """An axis of the tensor at `path`, or with a `dim` of None the integer there."""

    path: str
    dim: int | None

    def __str__(self) -> str:
        """Returns the size as Python source, such as `mask.shape[1]`."""
        return self.path if self.dim is None else f"{self.path}.shape[{self.dim}]"


@dataclass
class Declaration:
    """The calls that one program serves."""

    static_sizes: dict[Axis, int] = field(default_factory=dict)
    size_names: dict[Axis, str] = field(default_factory=dict)
    """The name of each axis that is not in `static_sizes`. Axes with one name are equal."""
    ranges: dict[str, Range] = field(default_factory=dict)
    constraints: list[tuple[str, Expr]] = field(default_factory=list)
    """The equations, as `(name of a size, its value)`."""

    def list_predicates(self) -> list[Expr]:
        """Returns `constraints` as predicates."""
        return [symbol(name) == value for name, value in self.constraints]

    def list_axes(self, name: str) -> list[Axis]:
        """Returns the axes of the size `name`."""
        return [axis for axis, size_name in self.size_names.items() if size_name == name]

    def format_range(self, name: str) -> str:
        """Returns the range of the size `name` as a comparison."""
        lower, upper = self.ranges[name]
        if lower == upper:
            return f"{name} == {lower}"
        return f"{name} >= {lower}" if upper is None else f"{lower} <= {name} <= {upper}"

    def find_violation(self, sizes: dict[Axis, int]) -> str | None:
        """Returns a message for the first of `sizes` that is not as declared, or None."""
        for axis, value in self.static_sizes.items():
            if sizes[axis] != value:
                return f"{axis} is {sizes[axis]}; expected {value}, as in every recorded call"
        point: Point = {}
        for axis, name in self.size_names.items():
            value, (lower, upper) = sizes[axis], self.ranges[name]
            if point.setdefault(name, value) != value:
                return f"{axis} is {value}; expected {point[name]}, as {self.list_axes(name)[0]}"
            if value < (lower or 0) or (upper is not None and value > upper):
                return f"{axis} is {value}; expected {self.format_range(name)}"
        for name, expression in self.constraints:
            if (expected := evaluate_at_point(expression, point)) != point[name]:
                operands = format_point({s.name: point[s.name] for s in expression.free_symbols})
                return (
                    f"{self.list_axes(name)[0]} is {point[name]}; expected {expected}, "
                    f"by {name} == {expression} at {operands}"
                )
        return None

    def find_nearest_point(self, example: dict[Axis, int]) -> Point:
        """Returns declared sizes that keep as much of `example` as the ranges allow."""
        ranges = {symbol(name): bounds for name, bounds in self.ranges.items()}
        region = SizeSet(ranges, self.list_predicates())
        for name in self.ranges:
            subset = region.create_subset(symbol(name) == example[self.list_axes(name)[0]])
            region = region if subset.point is None else subset
        if (point := region.find_extreme_point(preferred_minimum=2)) is None:
            facts = [*map(self.format_range, self.ranges), *map(str, self.list_predicates())]
            raise InputError(f"no sizes satisfy all of {', '.join(facts)}")
        return point
