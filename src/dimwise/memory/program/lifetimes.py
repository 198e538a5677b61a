"""Finds the tensors of a program that need memory, and the lifetime of each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from dimwise.errors import ContradictionError, InputError
from dimwise.expr.api import prod
from dimwise.expr.node import Expr
from dimwise.expr.operators import as_expr
from dimwise.memory.buffers import Buffer
from dimwise.program.constraints import ProgramConstraints
from dimwise.program.graph import CallNode, Graph, ProgramGraph, Tensor

# These return views, though their schemas do not say so.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
# These return their operand or a view of it if they can, and otherwise a copy.
_COPY_IF_NEEDED = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to", "type_as"}
# These reallocate their operand if its storage is too small.
_RESIZING = {"resize_", "resize_as_"}

type _Dims = list[tuple[Expr, Expr]]
"""The size and stride of each dim."""


@dataclass(eq=False)
class _Storage:
    """An allocation of `size` bytes that is live in the time interval `[lower, upper)`."""

    name: str
    size: Expr
    lower: int
    upper: int


class Lifetimes:
    """The storages of one program and their lifetimes, which do not depend on the sizes."""

    def __init__(self, program: ProgramGraph) -> None:
        self.constraints = ProgramConstraints(program)
        self._context = self.constraints.create_context()
        self._storages: list[_Storage] = []
        self._time = 0
        tensors = {name: t for name, t in program.inputs.items() if isinstance(t, Tensor)}
        self._visit_graph(
            program.graph, "", {n: [self._allocate_storage(n, t, 0)] for n, t in tensors.items()}
        )

    def compute_buffers(self, facts: Sequence[Expr] = ()) -> list[Buffer]:
        """Returns a buffer for each storage, at its maximum size under the ranges and `facts`."""
        upper = self.constraints.compute_upper_bounds(
            {s.size: s.name for s in reversed(self._storages)}, facts
        )
        return [Buffer(s.name, s.lower, s.upper, upper[s.size]) for s in self._storages]

    def _visit_graph(
        self, graph: Graph, prefix: str, storages_by_value: dict[str, list[_Storage]]
    ) -> None:
        """Allocates the storages of `graph`, with `prefix` before their names.

        `storages_by_value` maps each value to the storages that it may alias, and is updated.
        """
        for node in graph.nodes:
            start = self._time
            # The bodies of `cond`, `map` or `no_grad` run while the node's operands and results
            # are all live.
            viewed = [
                storage
                for name, body in node.bodies.items()
                for storage in self._visit_body(
                    node, body, f"{prefix}{node.name}.{name}.", storages_by_value
                )
            ]
            self._extend_lifetimes(
                storages_by_value, [name for names in node.operands.values() for name in names]
            )
            for result_index, result in enumerate(node.results):
                if result is not None and (tensor := graph.tensors.get(result)):
                    base = _find_view_base(node, result_index)
                    is_copy = self._has_own_storage(node, graph.tensors.get(base or ""), tensor)
                    storages_by_value[result] = list(
                        viewed if is_copy else storages_by_value.get(base or "", ())
                    )
                    if is_copy is not False:
                        storages_by_value[result].append(
                            self._allocate_storage(prefix + result, tensor, start)
                        )
            self._time += 1
        self._extend_lifetimes(storages_by_value, graph.outputs)
        self._time += 1

    def _visit_body(
        self, node: CallNode, body: Graph, prefix: str, storages_by_value: dict[str, list[_Storage]]
    ) -> list[_Storage]:
        """Allocates the storages of `body`, with `prefix`; returns those that its results view.

        They include storages in `storages_by_value` of the operands of `node`, which runs `body`.
        """
        inner_storages = {
            name: [s for operand in operands for s in storages_by_value.get(operand, ())]
            for name, operands in node.bind_body_inputs(body).items()
        }
        self._visit_graph(body, prefix, inner_storages)
        return [
            storage
            for output in body.outputs
            for storage in inner_storages.get(output, ())
            if storage.name != prefix + output
        ]

    def _extend_lifetimes(
        self, storages_by_value: dict[str, list[_Storage]], names: list[str]
    ) -> None:
        """Keeps live, through the current node, the `storages_by_value` of each of `names`."""
        for name in names:
            for storage in storages_by_value.get(name, ()):
                storage.upper = self._time + 1

    def _allocate_storage(self, name: str, tensor: Tensor, lower: int) -> _Storage:
        """Adds and returns a storage called `name` for `tensor`, live from the time `lower`."""
        sizes = [size for size in tensor.sizes if size is not None]
        if len(sizes) < len(tensor.sizes):
            raise InputError(f"cannot plan memory for {name!r}, whose size dimwise cannot read")
        size = prod([tensor.element_bytes, *sizes])
        self._storages.append(_Storage(name, size, lower, self._time + 1))
        return self._storages[-1]

    def _has_own_storage(self, node: CallNode, base: Tensor | None, result: Tensor) -> bool | None:
        """Returns whether `result` of `node` is not a view of `base`; None if sizes decide."""
        if base is None:
            return True
        if node.aten_name in _RESIZING:
            return None
        if node.aten_name not in _COPY_IF_NEEDED:
            return False
        if base.dtype_and_device != result.dtype_and_device or node.constants.get("copy"):
            return True
        has_format = "memory_format" in node.operands
        if node.aten_name in ("to", "type_as") and not has_format:
            return False
        layouts = [*base.sizes, *base.strides, *result.sizes, *result.strides]
        known = [value for value in layouts if value is not None]
        if len(known) < len(layouts):
            return None
        try:  # an empty tensor needs no storage
            with self._context.assuming(*(n >= 1 for n in base.sizes if n is not None)):
                dims = self._coalesce_dims(base)
                is_view = self._can_prove_equal(dims, self._coalesce_dims(result))
                # If the trace returned its operand, equal layouts say nothing of other sizes.
                if is_view and (node.aten_name == "contiguous" or has_format):
                    is_view = self._can_prove_dense(dims)
        except ContradictionError:
            return False
        if is_view:
            return False
        return None if any(value.free_symbols for value in known) else True

    def _can_prove_equal(self, left: _Dims, right: _Dims) -> bool:
        """Returns whether `left` and `right` have the same sizes and strides at every size."""
        pairs = [pair for dims in zip(left, right) for pair in zip(*dims)]
        return len(left) == len(right) and all(self._context.proves(a == b) for a, b in pairs)

    def _can_prove_dense(self, dims: _Dims) -> bool:
        """Returns whether some order of `dims` is contiguous at every size."""
        remaining, extent = dict(enumerate(dims)), as_expr(1)
        while remaining:
            matches = (i for i, dim in remaining.items() if self._context.proves(dim[1] == extent))
            if (index := next(matches, None)) is None:
                return False
            extent *= remaining.pop(index)[0]
        return True

    def _coalesce_dims(self, tensor: Tensor) -> _Dims:
        """Returns the fewest (size, stride) pairs that visit `tensor` in order, at every size.

        Sizes (n, 1, 6) with strides (6, 6, 1) give [(6*n, 1)].
        """
        dims: _Dims = []
        for size, stride in zip(tensor.sizes, tensor.strides):
            if size is None or stride is None or self._context.proves(size == 1):
                continue
            if dims and self._context.proves(dims[-1][1] == size * stride):
                dims[-1] = dims[-1][0] * size, stride
            else:
                dims.append((size, stride))
        return dims


@cache
def _find_schema(operator: str) -> Any:
    """Returns the schema of `operator`; None for control flow or an unregistered custom one."""
    if not re.fullmatch(r"\w+\.\w+\.\w+", operator, re.ASCII):
        return None
    namespace, name, overload = operator.split(".")
    try:
        return torch._C._get_schema(
            f"{namespace}::{name}", "" if overload == "default" else overload
        )
    except RuntimeError:
        return None


def _find_view_base(node: CallNode, result_index: int) -> str | None:
    """Returns the operand that result `result_index` of `node` may be a view of, or None."""
    schema, argument = _find_schema(node.operator), None
    if node.aten_name in _UNMARKED_VIEWS | _COPY_IF_NEEDED:
        argument = "self"
    elif schema is not None and schema.returns:
        alias = schema.returns[min(result_index, len(schema.returns) - 1)].alias_info
        # A list of views, as `split` returns, shows no alias set.
        shared = [
            a.name
            for a in schema.arguments
            if alias and a.alias_info and alias.before_set <= a.alias_info.before_set
        ]
        argument = shared[0] if shared else None
    return next(iter(node.operands.get(argument or "", ())), None)
