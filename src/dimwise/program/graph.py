"""An exported program as plain data: the input of reports and memory plans, with no code."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dimwise.errors import DimwiseError
from dimwise.expr.node import Expr
from dimwise.program.limits import is_unbounded
from dimwise.prove.prover import Range
from dimwise.text.parser import parse

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n {4}(.*))?')
_IN_TORCH = re.compile(r"(^|[\\/])torch[\\/]|^<")


@dataclass(frozen=True)
class Tensor:
    """The metadata of a tensor. A size or stride that the parser does not support is None."""

    sizes: list[Expr | None]
    strides: list[Expr | None]
    element_bytes: int
    dtype_and_device: object
    """Comparable for equality only; each reader has its own representation."""


@dataclass(frozen=True)
class CallNode:
    """One operator call. `operands` and `results` refer to values by name."""

    name: str
    operator: str
    """The qualified overload name, such as `aten.view.default`."""
    operands: dict[str, list[str]]
    constants: dict[str, Any]
    """Integer and boolean arguments, and lists of them, in which a symbolic item is None."""
    results: list[str | None]
    bodies: dict[str, Graph]
    stack: str

    @property
    def aten_name(self) -> str:
        """The base name of an ATen operator, such as `view`; empty for any other operator."""
        return self.operator.split(".")[1] if self.operator.startswith("aten.") else ""

    @property
    def is_cond(self) -> bool:
        """Whether this is a `cond`. Its first operand is the predicate, its first body for True."""
        return self.operator.removeprefix("higher_order.") == "cond"

    @property
    def is_scan(self) -> bool:
        """Whether this is a `scan`, or a `map`, which is a scan with no carry."""
        return self.operator.removeprefix("higher_order.") in ("scan", "map_impl")

    @property
    def is_while_loop(self) -> bool:
        """Whether this is a `while_loop`. Its first body is the condition."""
        return self.operator.removeprefix("higher_order.") == "while_loop"

    def bind_body_inputs(self, body: Graph) -> dict[str, list[str]]:
        """Returns the operands that each input of `body`, one of `bodies`, may be or be part of."""
        arguments = list(self.operands.values())[1 if self.is_cond else 0 :]
        operands = [name for names in arguments for name in names]
        if len(operands) != len(body.inputs):
            return dict.fromkeys(body.inputs, operands)
        return {name: [operand] for name, operand in zip(body.inputs, operands)}

    @property
    def line(self) -> str | None:
        """The innermost stack frame outside torch, as `file.py:12: text`; None if absent."""
        frames = [frame for frame in _FRAME.findall(self.stack) if not _IN_TORCH.search(frame[0])]
        return format_location(*frames[-1]) if frames else None


@dataclass(frozen=True)
class Graph:
    """The calls of one graph in execution order, and its values by name."""

    nodes: list[CallNode]
    outputs: list[str]
    tensors: dict[str, Tensor]
    scalars: dict[str, Expr | None]
    inputs: list[str]

    def get_trip_count(self, node: CallNode) -> Expr | None:
        """Returns how often the scan `node` runs its body; None if unknown or `node` is no scan."""
        if not node.is_scan:
            return None
        *_, scanned, _ = (v for k, v in node.operands.items() if k != "mutated_arg_indices")
        return self.tensors[scanned[0]].sizes[0]


@dataclass(frozen=True)
class ProgramGraph:
    """The top-level graph of a program, with its signature and its size constraints."""

    graph: Graph
    inputs: dict[str, Any]
    """The user inputs by name: a `Tensor`, an expression or a constant."""
    arguments: list[str]
    """The parameters of the model's `forward` that the example inputs bind."""
    weight_bytes: int
    ranges: dict[Expr, Range]
    """torch's `range_constraints`."""
    hints: dict[Expr, int]
    guards: list[str]
    """Python source text over the inputs, which `program.module()` checks."""
    custom: dict[str, Any] = field(default_factory=dict)
    """The custom metadata of the graph module."""


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expr | None:
    """Returns `text` as an expression, or None if the parser rejects it."""
    try:
        return parse(text)
    except DimwiseError:
        return None


def read_ranges(bounds: dict[str, tuple[Any, Any]]) -> dict[Expr, Range]:
    """Returns a `Range` for each parseable integer expression in `bounds`.

    A bound that is missing, or at least `MAX_SIZE` in magnitude, becomes None.
    """
    return {
        size: Range(
            *(None if bound is None or is_unbounded(bound) else int(bound) for bound in pair)
        )
        for text, pair in bounds.items()
        if (size := parse_expression(text)) is not None
        and not text.startswith("z")  # torch's prefix for float symbols
    }


def format_location(file: str, line_number: int | str, text: str) -> str:
    """Returns `file:line_number: text`, with the directory of `file` only for an `__init__.py`."""
    parts = re.split(r"[\\/]", file)
    name = "/".join(parts[-2:]) if parts[-1] == "__init__.py" else parts[-1]
    return f"{name}:{line_number}: {text.strip()}" if text.strip() else f"{name}:{line_number}"
