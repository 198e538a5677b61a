"""The symbolic sizes of a program: their names, their ranges and the predicates on them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from dimwise.errors import ContradictionError, DimwiseError, InputError
from dimwise.expr.api import prod
from dimwise.expr.logic import all_of
from dimwise.expr.node import BOOL, GE, INT, LE, SYMBOL, TRUE, Expr
from dimwise.expr.traversal import divisors_of
from dimwise.index.context import Context
from dimwise.program.graph import Graph, ProgramGraph, Tensor, parse_expression
from dimwise.program.guard_parser import (
    SOURCE_PATTERN,
    GuardSource,
    find_sources,
    format_source,
    parse_guard,
)
from dimwise.program.metadata import read_sizes_record
from dimwise.program.operator_preconditions import find_preconditions, find_runtime_asserts
from dimwise.shapes.error_messages import FormatOptions
from dimwise.shapes.errors import UnboundedError
from dimwise.shapes.sizes import unbounded_error
from dimwise.text.parser import parse

_FUNCTION_NAMES = {name: name for name in ("min", "max", "where", "float", "int", "floor", "ceil")}


def format_expression(expression: Expr, names: Mapping[str, str] | None = None) -> str:
    """Returns `expression` as Python text, with its symbols renamed according to `names`."""
    return FormatOptions("", dict(names or {}), _FUNCTION_NAMES).text(expression)


def merge_inequalities[Line](predicates: Mapping[Expr, Line]) -> dict[Expr, Line]:
    """Returns `predicates` with each pair `a <= b` and `a >= b` replaced by `a == b`."""
    merged: dict[Expr, Line] = {}
    for predicate, line in predicates.items():
        if predicate.op in (GE, LE):
            operand, bound = predicate.args[0], predicate.const
            if (operand >= bound) in predicates and (operand <= bound) in predicates:
                predicate = operand == bound
        merged.setdefault(predicate, line)
    return merged


def _find_nonzero_bounds(graph: Graph) -> Iterator[Expr]:
    """Yields, for each `nonzero` in `graph` or a subgraph, that its mask bounds its row count."""
    for node in graph.nodes:
        for body in node.bodies.values():
            yield from _find_nonzero_bounds(body)
        if node.operator == "aten.nonzero.default":
            mask, indices = (
                graph.tensors[n or ""] for n in (*node.operands["self"], *node.results)
            )
            if indices.sizes[0] is not None and all(size is not None for size in mask.sizes):
                yield indices.sizes[0] <= prod(mask.sizes)


class ProgramConstraints:
    """The constraints that a `ProgramGraph` imposes on the sizes of its inputs."""

    def __init__(self, program: ProgramGraph) -> None:
        """Reads the input sizes, their names and their ranges from `program`."""
        self.program = program
        self._record = read_sizes_record({"custom": program.custom})
        self.dims: dict[str, Expr] = {}
        """Each dim of each input, as `x.shape[0]`, and each integer input that is symbolic."""
        for name, value in program.inputs.items():
            if isinstance(value, Tensor):
                sizes = {f"{name}.shape[{axis}]": size for axis, size in enumerate(value.sizes)}
                self.dims |= {label: size for label, size in sizes.items() if size is not None}
            elif isinstance(value, Expr) and value.sort == INT:
                self.dims[name] = value
        self.symbols = {s: None for size in self.dims.values() for s in size.free_symbols}
        self.names = {s.name: self._get_display_name(s) for s in self.symbols}
        self.ranges = self._collect_range_facts()

    def _get_display_name(self, symbol: Expr) -> str:
        """Returns the `Dim` name of `symbol`, or else the first input dim that equals it.

        A direct argument of `forward` takes precedence over an input inside a container.
        """
        labels = [label for label, size in self.dims.items() if size is symbol]
        direct = [label for label in labels if label.split(".")[0] in self.program.arguments]
        return self._record.names.get(symbol.name) or (direct or labels or [symbol.name])[0]

    def _collect_range_facts(self) -> list[Expr]:
        """Returns the ranges of the program as predicates, with each tensor dim non-negative."""
        facts = [size >= 0 for label, size in self.dims.items() if label.endswith("]")]
        for size, (lower, upper) in self.program.ranges.items():
            if size.sort == INT:
                # A program does not check a minimum of 1 or 2 on its inputs.
                if lower is not None:
                    facts.append(
                        size >= (0 if lower in (1, 2) and self._is_on_inputs(size) else lower)
                    )
                if upper is not None:
                    facts.append(size <= upper)
        return [fact for fact in dict.fromkeys(facts) if fact is not TRUE]

    def _is_on_inputs(self, expression: Expr) -> bool:
        """Returns whether every symbol of `expression` occurs in the size of an input."""
        return all(symbol in self.symbols for symbol in expression.free_symbols)

    def format_expression(self, expression: Expr) -> str:
        """Returns `expression` as text, with each symbol under its display name."""
        return format_expression(expression, self.names)

    def create_context(self, facts: Sequence[Expr] = ()) -> Context:
        """Returns a new `Context` that assumes the ranges of the program and `facts`."""
        context = Context()
        for fact in [*self.ranges, *facts]:
            context.assume(fact, check=False)
        return context

    @cached_property
    def guards(self) -> dict[str, Expr | None]:
        """The text of each guard, mapped to its predicate, or to None if it cannot be parsed."""
        return {format_source(code): self._parse_guard(code) for code in self.program.guards}

    @cached_property
    def conditions(self) -> dict[Expr, str | None]:
        """The predicates on the inputs besides their ranges, each with its node's line or None."""
        graph = self.program.graph
        found: dict[Expr, str | None] = {g: None for g in self.guards.values() if g is not None}
        # A guard raises where it divides by 0.
        found |= {divisor != 0: None for guard in found for divisor in divisors_of(guard)}
        for predicate, node in [*find_runtime_asserts(graph), *find_preconditions(graph)]:
            if predicate is not TRUE and predicate not in found and self._is_on_inputs(predicate):
                found[predicate] = node.line
        return found

    def _parse_guard(self, code: str) -> Expr | None:
        """Returns the guard text `code` as a predicate on the inputs; None if unsupported."""
        try:
            guard = parse_guard(code, {s: self._resolve_source(s) for s in find_sources(code)})
        except DimwiseError:
            return None
        return guard if guard.sort == BOOL and self._is_on_inputs(guard) else None

    def _resolve_source(self, source: GuardSource) -> Expr | None:
        """Returns the size, stride or integer input that `source` refers to, or None.

        torch names an input after its path, in lower case: `L['past'][3]` is `past_3`.
        """
        if (match := SOURCE_PATTERN.fullmatch(source.base)) is None:
            return None
        inputs, argument, keys = self.program.inputs, match[1], re.findall(r"\w+", match[2])
        value: Any = None
        if argument == "flat_args" and argument not in self.program.arguments and keys:
            value = {str(index): value for index, value in enumerate(inputs.values())}.get(keys[0])
        elif [name.lower() for name in self.program.arguments].count(argument.lower()) <= 1:
            candidates = ["_".join([argument, *keys]).lower(), "_".join(keys).lower()]  # **kwargs
            value = next((inputs[name] for name in candidates if name in inputs), None)
        if source.tensor_property and isinstance(value, Tensor):
            axes = value.sizes if source.tensor_property == "size" else value.strides
            return axes[source.dim] if source.dim < len(axes) else None
        return value if isinstance(value, Expr) and not source.tensor_property else None

    @cached_property
    def lines(self) -> dict[Expr, str]:
        """The model's source line for each traced guard and each precondition of a node."""
        recorded = [(parse_expression(text), line) for text, line in self._record.lines.items()]
        found: dict[Expr, str] = {}
        for predicate, line in [*recorded, *self.conditions.items()]:
            if predicate is not None and line:
                found.setdefault(predicate, line)
        return found

    def find_rejecting_line(self, point: Mapping[Expr, int]) -> str | None:
        """Returns the first source line that rejects `point`, whatever the other sizes are."""
        for predicate, line in self.lines.items():
            with suppress(DimwiseError):  # the predicate is undefined at `point`
                is_bound = all(symbol in point for symbol in predicate.free_symbols)
                if is_bound and not predicate.evaluate(point):
                    return line
        return None

    def get_dim(self, name: str) -> Expr:
        """Returns the size called `name`: a `Dim` name, or a label such as `x.shape[0]`."""
        named = {text: parse(symbol) for symbol, text in self.names.items()}
        if (size := (self.dims | named).get(name)) is None:
            known = f"it has {', '.join(named)}" if named else "all its sizes are fixed"
            raise InputError(f"the program has no dim named {name}; {known}")
        return size

    def can_accept(self, facts: Sequence[Expr]) -> bool:
        """Returns False if the program provably rejects every input that satisfies `facts`."""
        try:
            return (
                self.create_context(list(self.conditions)).decide(all_of(list(facts))) is not False
            )
        except ContradictionError:
            return False

    def specialize_dims(self, values: Mapping[str, int]) -> list[Expr]:
        """Returns `dim == value` for each item of `values`; raises if the program rejects them."""
        facts = [self.get_dim(name) == value for name, value in values.items()]
        if facts and not self.can_accept(facts):
            assignment = ", ".join(f"{name}={value}" for name, value in values.items())
            raise InputError(f"the program does not accept {assignment}; `dimwise report` says why")
        return facts

    def compute_upper_bounds(
        self, sizes: dict[Expr, str], facts: Sequence[Expr]
    ) -> dict[Expr, int]:
        """Returns an upper bound under `facts` for each key of `sizes`.

        `sizes` maps each size to the tensor that an `UnboundedError` names. Guards are used only
        if nothing else gives a bound: `program.module()` checks them, but not every runtime does.
        """
        graph = self.program.graph
        facts = [*facts, *(predicate for predicate, _ in find_runtime_asserts(graph))]
        facts += _find_nonzero_bounds(graph)
        context, guarded, bounds = self.create_context(facts), None, {}
        for size, tensor in reversed(sizes.items()):
            if (upper := context.bounds(size).upper) is None:
                guarded = guarded or self.create_context([*facts, *self.conditions])
                upper = guarded.bounds(size).upper
            if upper is None:
                error = unbounded_error(context, size)
                fixes = "; ".join(map(self._suggest_bound, error.symbols)) or str(error)
                problem = (
                    f"cannot plan memory for {tensor!r}, whose size {self.format_expression(size)}"
                )
                raise UnboundedError(f"{problem} is unbounded: {fixes}", error.symbols)
            bounds[size] = max(0, int(upper))
        return bounds

    def _suggest_bound(self, symbol: str) -> str:
        """Returns a message that locates the unbounded `symbol` and says how to bound it."""
        graph = self.program.graph
        locations = {f"{name!r}": size for name, size in graph.scalars.items() if size is not None}
        locations = {location: size for location, size in locations.items() if size.op == SYMBOL}
        for name, tensor in reversed(graph.tensors.items()):
            kind = "input " if name in self.program.inputs else ""
            sizes = {f"dim {axis} of {kind}{name!r}": n for axis, n in enumerate(tensor.sizes)}
            locations = {location: n for location, n in sizes.items() if n is not None} | locations
        matches = (text for text, n in locations.items() if symbol in map(str, n.free_symbols))
        location = next(matches, symbol)
        if symbol in self.names:
            return (
                f"{location} has no maximum: give it a size to plan at, or a maximum in "
                "dynamic_shapes, as in Dim('n', max=1024) or Dim.AUTO(max=1024)"
            )
        return (
            f"{location} depends on data and has no maximum: "
            "give it one in the model, as in torch._check(n <= 1024)"
        )
