"""The preconditions that operators impose on sizes, besides those that torch guards on.

torch traces as if each size were at least 2, so it records no guard for what fails only at 0 or 1.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from dimwise.expr.api import prod
from dimwise.expr.logic import all_of, any_of
from dimwise.expr.node import BOOL, FALSE, INT, TRUE, Expr
from dimwise.expr.operators import as_expr
from dimwise.program.graph import CallNode, Graph

_KEEPS_VALUES = {"alias", "clone", "contiguous", "expand", "reshape", "to", "unsqueeze", "view"}
_IN_PLACE_NAME = re.compile(r"\w*[^_]_|__i\w+__")
_CUSTOM_OPERATOR = re.compile(r"\w+\.\w+\.\w+")


class NonzeroSizes(Enum):
    """The sizes that an operator requires to be nonzero."""

    EXPLICIT = auto()
    """The other sizes of a target shape that contains -1. Beside a 0, the -1 is ambiguous."""
    SPATIAL = auto()
    """The trailing dims that a window slides over."""
    REDUCED = auto()
    """The reduced dims, for a reduction that has no identity element."""


class EmptyInputRule(NamedTuple):
    """A family of ATen operators that reject empty inputs."""

    name_pattern: str
    """Its one group, if it has one, captures the number of spatial dims."""
    sizes: NonzeroSizes
    needs_guard: bool = False
    """Whether the plug-in guards on the sizes, because the decomposition accepts a 0.

    Eager must then raise at every such 0. It does not for a convolution of an empty batch, or for
    adaptive average pooling to size 1.
    """


_EMPTY_INPUT_RULES = (
    EmptyInputRule(r"view|reshape|unflatten", NonzeroSizes.EXPLICIT, needs_guard=True),
    EmptyInputRule(r"_unsafe_view", NonzeroSizes.EXPLICIT),
    EmptyInputRule(
        r"(?:avg|max)_pool(\d)d(?:_with_indices)?", NonzeroSizes.SPATIAL, needs_guard=True
    ),
    EmptyInputRule(r"_?upsample_\w+?(\d)d(?:_aa)?", NonzeroSizes.SPATIAL, needs_guard=True),
    EmptyInputRule(r"adaptive_(?:avg|max)_pool(\d)d", NonzeroSizes.SPATIAL),
    EmptyInputRule(r"conv(?:_transpose)?(\d)d|convolution", NonzeroSizes.SPATIAL),
    EmptyInputRule(r"(?:a|arg)?(?:max|min)|aminmax|kthvalue|mode", NonzeroSizes.REDUCED),
)


@lru_cache(maxsize=4096)
def find_empty_input_rule(name: str) -> tuple[EmptyInputRule | None, int | None]:
    """Returns the rule for the ATen operator `name`, and the spatial rank that `name` states."""
    for rule in _EMPTY_INPUT_RULES:
        if match := re.fullmatch(rule.name_pattern, name):
            return rule, int(match[1]) if match.lastindex else None
    return None, None


def find_runtime_asserts(graph: Graph) -> Iterator[tuple[Expr, CallNode]]:
    """Yields each runtime assert of `graph` with its node, except those local to a subgraph."""
    for node in graph.nodes:
        if node.operator == "aten._assert_scalar.default":
            for name in node.operands.get("self", ()):
                if (predicate := graph.scalars.get(name)) is not None and predicate.sort == BOOL:
                    yield predicate, node


def _iterate_bodies(graph: Graph, node: CallNode) -> Iterator[tuple[Graph, Expr]]:
    """Yields each body of `node`, a call in `graph`, with a predicate under which it is run.

    The predicate is false for a body that data selects, as no size is known to run it.
    """
    conditions = [TRUE if len(node.bodies) == 1 else FALSE] * len(node.bodies)
    if node.is_cond:
        names = next(iter(node.operands.values()), [])
        predicate = graph.scalars.get(names[0]) if names else None
        if predicate is not None and predicate.sort == BOOL:
            conditions = [predicate, ~predicate]
    elif node.is_scan:
        trip_count = graph.get_trip_count(node)
        conditions = [FALSE if trip_count is None else trip_count > 0]
    yield from zip(node.bodies.values(), conditions)


def find_preconditions(graph: Graph) -> Iterator[tuple[Expr, CallNode]]:
    """Yields each predicate that a node of `graph` or a subgraph requires, with that node.

    A predicate in a branch of a `cond` is required only where that branch is taken.
    """
    yield from find_unchecked_preconditions(graph)
    yield from _find_shape_preconditions(graph)


def _find_shape_preconditions(graph: Graph) -> Iterator[tuple[Expr, CallNode]]:
    """Yields the preconditions on shapes in `graph`, and the asserts of its subgraphs."""
    for node in graph.nodes:
        for body, condition in _iterate_bodies(graph, node):
            for predicate, inner in [*find_runtime_asserts(body), *_find_shape_preconditions(body)]:
                yield any_of([~condition, predicate]), inner
        first_operand = next(iter(node.operands.values()), [])
        for result in node.results:
            output_shape = _get_shape(graph, [result] if result else [])
            yield from ((size >= 0, node) for size in output_shape)
        if node.aten_name and (input_shape := _get_shape(graph, first_operand)):
            output_shape = _get_shape(graph, [name for name in node.results if name])
            for predicate in _derive_operator_preconditions(node, input_shape, output_shape):
                yield predicate, node


@dataclass(frozen=True)
class _IndexTensor:
    """A tensor that is computed from an `arange`."""

    limit: Expr | None
    """The exclusive maximum of its values, if known."""
    writes: list[CallNode]
    """The in-place writes to its storage so far. All views of the storage share the list."""
    write_count: int = 0
    """The length of `writes` at which `limit` holds."""

    def get_limit(self) -> Expr | None:
        """Returns `limit`, or None if the storage was written since it was computed."""
        return self.limit if self.write_count == len(self.writes) else None


def find_unchecked_preconditions(graph: Graph) -> Iterator[tuple[Expr, CallNode]]:
    """Yields the preconditions in `graph` that tracing checks at no size, each with its node.

    Attention requires as many values as keys. A table indexed by `arange` must be long enough:
    `embedding(table, arange(n) + 2)` requires `table.shape[0] >= n + 2`.
    """
    return _find_index_preconditions(graph, {})


def _find_index_preconditions(
    graph: Graph, indices: dict[str, _IndexTensor]
) -> Iterator[tuple[Expr, CallNode]]:
    """Yields the unchecked preconditions in `graph`, and adds its index tensors to `indices`."""
    for node in graph.nodes:
        name = node.aten_name
        input_shape = _get_shape(graph, next(iter(node.operands.values()), []))
        if node.bodies:
            yield from _find_body_preconditions(graph, node, indices)
        elif "scaled_dot_product" in name:
            keys, values = (
                _get_shape(graph, node.operands.get(part, [])) for part in ("key", "value")
            )
            if len(keys) >= 2 and len(values) >= 2:
                yield keys[-2] == values[-2], node
        elif name in ("embedding", "index"):
            operands = node.operands.get("indices", [])
            if name == "embedding" or len(operands) == len(input_shape):
                for size, operand in zip(input_shape, operands):
                    if operand in indices and (limit := indices[operand].get_limit()) is not None:
                        yield size >= limit, node
        else:
            _track_index_tensors(graph, node, indices)


def _find_body_preconditions(
    graph: Graph, node: CallNode, indices: dict[str, _IndexTensor]
) -> Iterator[tuple[Expr, CallNode]]:
    """Yields the unchecked preconditions in the bodies of `node` in `graph`; updates `indices`."""
    is_wrapper = "wrap" in node.operator
    for body, condition in _iterate_bodies(graph, node):
        bindings = node.bind_body_inputs(body) if is_wrapper or node.is_cond else {}
        inner_indices = {
            name: indices[operands[0]]
            for name, operands in bindings.items()
            if len(operands) == 1 and operands[0] in indices
        }
        for predicate, inner in _find_index_preconditions(body, inner_indices):
            yield any_of([~condition, predicate]), inner
        if is_wrapper and len(body.outputs) == len(node.results):
            pairs = zip(node.results, body.outputs)
            indices |= {a: inner_indices[b] for a, b in pairs if a and b in inner_indices}


def _track_index_tensors(graph: Graph, node: CallNode, indices: dict[str, _IndexTensor]) -> None:
    """Updates `indices` with the results and the in-place writes of `node`, a call in `graph`."""
    name, first_operand = node.aten_name, next(iter(node.operands.values()), [])
    source = indices.get(first_operand[0]) if first_operand else None
    limit = source.get_limit() if source else None
    step = node.constants.get("step", None if "step" in node.operands else 1)
    if name == "arange" and step == 1:
        limit = _get_integer_argument(graph, node, "end")
    elif name in ("add", "add_") and limit is not None and "alpha" not in node.operands:
        shift = _get_integer_argument(graph, node, "other")
        limit = None if shift is None else limit + shift
    elif name == "slice":
        output_shape = _get_shape(graph, [result for result in node.results if result])
        limit = limit if prod(_get_shape(graph, first_operand)) is prod(output_shape) else None
    elif name not in _KEEPS_VALUES:
        limit = None

    written = node.operands.get("out", [])
    if _IN_PLACE_NAME.fullmatch(name):
        written = first_operand
    elif not name and _CUSTOM_OPERATOR.fullmatch(node.operator):  # its schema is not saved
        written = [operand for operands in node.operands.values() for operand in operands]
    for operand in written:
        if operand in indices:
            indices[operand].writes.append(node)
    # A result of any other operator may be a view of the first operand.
    writes = source.writes if source and name not in ("add", "clone") else []
    for result in node.results:
        if result and (source or limit is not None):
            indices[result] = _IndexTensor(limit, writes, len(writes))


def _get_integer_argument(graph: Graph, node: CallNode, argument: str) -> Expr | None:
    """Returns the integer `argument` of `node`, a call in `graph`; None if it has none."""
    if isinstance(constant := node.constants.get(argument), int):
        return as_expr(int(constant))
    value = graph.scalars.get(next(iter(node.operands.get(argument, ())), ""))
    return value if value is not None and value.sort == INT else None


def _get_shape(graph: Graph, names: list[str]) -> list[Expr]:
    """Returns the shape of the first of `names` in `graph`; empty if any size is unknown."""
    tensor = graph.tensors.get(names[0]) if names else None
    sizes = [size for size in tensor.sizes if size is not None] if tensor else []
    return sizes if tensor and len(sizes) == len(tensor.sizes) else []


def _derive_operator_preconditions(
    node: CallNode, input_shape: list[Expr], output_shape: list[Expr]
) -> list[Expr]:
    """Returns the predicates that `node` requires of its `input_shape` and `output_shape`."""
    name, constants = node.aten_name, node.constants
    rule, spatial_rank = find_empty_input_rule(name)
    nonzero_sizes = rule.sizes if rule else None
    if nonzero_sizes is NonzeroSizes.EXPLICIT:
        target_shape = next((value for value in constants.values() if isinstance(value, list)), [])
        if -1 in target_shape:
            start = constants.get("dim", 0) % len(input_shape)  # `unflatten` reshapes one dim
            sizes = [size for size, n in zip(output_shape[start:], target_shape) if n != -1]
            return [as_expr(prod(sizes)) >= 1]
    elif nonzero_sizes is NonzeroSizes.SPATIAL:
        rank = spatial_rank or len(input_shape) - 2
        inputs, outputs, exemption = input_shape[-rank:], output_shape[-rank:], FALSE
        if name.startswith("conv") and len(input_shape) == rank + 2:
            exemption = input_shape[0] == 0  # no kernel runs for an empty batch
        elif name.startswith("adaptive_avg"):
            exemption = all_of([size == 1 for size in outputs])  # computed as a mean
        if name.startswith("adaptive"):
            outputs = []
        return [any_of([exemption, n >= 1]) for n in inputs] + [n >= 1 for n in outputs]
    elif nonzero_sizes is NonzeroSizes.REDUCED and "other" not in node.operands:
        axes = constants.get("dim", -1 if name in ("kthvalue", "mode") else [])
        axes = [axes] if isinstance(axes, int) else axes or range(len(input_shape))
        return [input_shape[axis % len(input_shape)] >= 1 for axis in axes if axis is not None]
    elif name in ("select", "topk"):
        axis, count = constants.get("dim", -1), constants.get("index", constants.get("k"))
        if isinstance(axis, int) and isinstance(count, int):
            min_size = count if name == "topk" else max(count + 1, -count)
            return [input_shape[axis % len(input_shape)] >= min_size]
    return []
