"""The nodes of the IR.

A tensor is a `Value`, which is assigned once and which calls may write in place. A number is an
engine `Expr` over three kinds of symbols: the declared sizes, the indices of enclosing loops, and
data symbols, each of which one node binds to a scalar result or to a size of a result.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from dimwise import Expr
from dimwise.expr.node import TRUE
from dimwise.expr.symbols import symbol
from dimwise.torch.exporter.ir.scopes import Scope

type Shape = tuple[Expr, ...]
type Modes = tuple[tuple[Any, ...], ...]
"""Outermost first: `(is_grad_enabled,)`, or the arguments of `torch.autocast`."""

_symbol_numbers = count()


def create_symbol(prefix: str, *, is_real: bool = False) -> Expr:
    """Returns a new integer symbol, or with `is_real` a float one, whose name has `prefix`."""
    return symbol(f"_{prefix}{next(_symbol_numbers):06}", real=is_real)


@dataclass(eq=False)
class Value:
    """A tensor, or with no `shape` a scalar result or an opaque object."""

    example: Any
    """The fake tensor of the trace. Only its dtype and device hold for this value."""
    shape: Shape | None
    dim_order: tuple[int, ...] | None = None
    """For a result of a conditional or a carry, its dimensions from outermost to innermost."""

    @property
    def kind(self) -> Hashable:
        """The properties that two values must share for one to replace the other."""
        if self.shape is None:
            return type(self.example).__name__
        return self.example.dtype, self.example.device, len(self.shape)


class Binding(NamedTuple):
    """The source of a data symbol: size `dim` of a node's result, or with None that scalar."""

    result_index: int
    dim: int | None


@dataclass(eq=False, kw_only=True)
class Node:
    """One step of a block."""

    results: list[Value] = field(default_factory=list)
    bindings: dict[Expr, Binding] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    """The source location and module stack, as in `fx.Node.meta`."""
    modes: Modes = ()

    @property
    def arguments(self) -> list[Any]:
        """The values, expressions and constants that this node reads, without its blocks."""
        return []

    @property
    def blocks(self) -> list[Block]:
        """The nested blocks, which may read any earlier value of the enclosing ones."""
        return []


@dataclass(eq=False)
class Block:
    """A sequence of nodes, and the values that it passes to the node that owns it."""

    nodes: list[Node]
    results: list[Any]
    """Values. Those of a program's outermost block may also be expressions and constants."""
    scope: Scope
    """The sizes and loop indices at which the block runs."""
    condition: Expr = TRUE
    """For an arm, the predicate that selects it. For a loop's body, see `Loop`."""


@dataclass(eq=False, kw_only=True)
class Call(Node):
    """A call of the operator `target`. `leaves` are its arguments, flattened by `structure`."""

    target: Any
    leaves: list[Any]
    structure: Any
    returns_list: bool = False
    aliases: list[tuple[int, int]] = field(default_factory=list)
    """`(result index, leaf index)` for each result that may share the storage of an argument."""
    written: list[int] = field(default_factory=list)
    """The indices of the leaves that the call writes in place."""

    @property
    def arguments(self) -> list[Any]:
        """The flattened arguments."""
        return self.leaves


@dataclass(eq=False, kw_only=True)
class Check(Node):
    """Raises `message` at run time unless `predicate` holds."""

    predicate: Expr
    message: str

    @property
    def arguments(self) -> list[Any]:
        """The predicate."""
        return [self.predicate]


@dataclass(eq=False, kw_only=True)
class Conditional(Node):
    """Runs the one of `arms` whose condition holds, and returns its results.

    The conditions are disjoint, and one holds wherever the program accepts its inputs. A condition
    on data gives exactly two arms, whose scopes are the enclosing one.
    """

    arms: list[Block]
    lines: tuple[str, ...] = ()
    """The model's lines that branch."""
    site: Hashable = None
    """The statement after which the arms were joined."""
    is_on_data: bool = False
    location: Any = None
    """For a branch on data, the file and the span of its test."""
    merged: Block | None = None
    """Straight-line code that equals each arm where that runs."""

    @property
    def arguments(self) -> list[Any]:
        """The conditions."""
        return [arm.condition for arm in self.arms]

    @property
    def blocks(self) -> list[Block]:
        """The arms."""
        return self.arms


@dataclass(eq=False, kw_only=True)
class Loop(Node):
    """Runs `body` for `index` from 0 to `trip_count - 1`, which is at least once.

    `carries` are `initial` in the first iteration, and the body's first results in each later one.
    Their shapes do not change. The results are the final carries, followed by each further result
    of the body stacked along a new dimension 0.

    With no `trip_count`, the loop runs again if the body's `condition` holds at its end, and
    nothing is stacked.
    """

    index: Expr
    trip_count: Expr | None
    initial: list[Value]
    carries: list[Value]
    body: Block
    line: str = ""
    site: Any = None
    integer_carries: set[Value] = field(default_factory=set)
    """The carries that hold a Python `int`, which does not overflow in eager."""

    @property
    def arguments(self) -> list[Any]:
        """The trip count and the initial carries."""
        return [self.trip_count, *self.initial]

    @property
    def blocks(self) -> list[Block]:
        """The body."""
        return [self.body]


def walk_nodes(nodes: list[Node]) -> Iterator[Node]:
    """Yields `nodes` in program order, each before the nodes of its blocks."""
    for node in nodes:
        yield node
        for block in node.blocks:
            yield from walk_nodes(block.nodes)
