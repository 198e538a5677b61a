"""The loads and stores of a block, each with the loops and conditions around it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dimwise.errors import DimwiseError
from dimwise.expr.evaluate import Point
from dimwise.expr.logic import all_of, at_least, less
from dimwise.expr.node import CONST, Expr
from dimwise.expr.traversal import mentions, symbols_of
from dimwise.loops.analysis.scopes import Branch, Frames, blocks_of, facts_of
from dimwise.loops.ir.nodes import (
    Apply,
    Block,
    Buffer,
    Index,
    Let,
    Load,
    Loop,
    Statement,
    Store,
    Value,
)
from dimwise.loops.ir.printer import PythonPrinter
from dimwise.loops.ir.values import guard
from dimwise.loops.ir.walk import mentions_any


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Buffer
    indices: tuple[Expr, ...]
    frames: Frames
    statement: Statement
    # The position in the block of the statement that holds it, and its rank in the text.
    top: int
    rank: int
    writes: bool

    @cached_property
    def facts(self) -> list[Expr]:
        return [fact for frame in self.frames for fact in facts_of(frame)]

    @property
    def loops(self) -> list[Loop]:
        return [frame for frame in self.frames if isinstance(frame, Loop)]

    def __str__(self) -> str:
        return PythonPrinter().element(self.buffer, self.indices)


def depends_on_data(frames: Frames, exprs: tuple[Expr, ...]) -> bool:
    """Whether arrays' contents decide if the place is reached, or what the expressions are."""
    if any(
        isinstance(frame, Branch) and not isinstance(frame.condition, Index) for frame in frames
    ):
        return True
    unknown = {frame.var for frame in frames if isinstance(frame, Let)}
    facts = [fact for frame in frames for fact in facts_of(frame)] if unknown else []
    return any(mentions_any(e, unknown) for e in (*exprs, *facts))


def leaves(value: Value | None, frames: Frames) -> Iterator[tuple[Load | Index, Frames]]:
    """Loads and engine expressions in the order of evaluation, each under its conditions."""
    stack = [(value, frames)]
    while stack:
        part, around = stack.pop()
        if isinstance(part, Apply):
            for position in reversed(range(len(part.args))):
                needs = guard(part, position)
                inner = around if needs is None else (*around, Branch(part.args[0], needs))
                stack.append((part.args[position], inner))
        elif isinstance(part, (Load, Index)):
            yield part, around


def accesses(block: Block, buffers: frozenset[Buffer] | set[Buffer]) -> list[Access]:
    """The accesses to these buffers, in the order of the text."""
    found: list[Access] = []

    def visit(statement: Statement, frames: Frames, top: int, rank: int) -> int:
        if buffers.isdisjoint(statement.reads) and buffers.isdisjoint(statement.writes):
            return rank
        for leaf, around in leaves(statement.operand, frames):
            if isinstance(leaf, Load) and leaf.buffer in buffers:
                found.append(
                    Access(leaf.buffer, leaf.indices, around, statement, top, rank, writes=False)
                )
        if isinstance(statement, Store) and statement.buffer in buffers:
            target = statement.buffer, statement.indices
            found.append(Access(*target, frames, statement, top, rank + 1, writes=True))
        rank += 2
        for _, frame, inner in blocks_of(statement):
            for child in inner:
                rank = visit(child, (*frames, frame), top, rank)
        return rank

    rank = 0
    for top, statement in enumerate(block):
        rank = visit(statement, (), top, rank)
    return found


def estimate(e: Expr, known: dict[Expr, int] | None = None) -> int:
    """The value at sizes of about 100. It guides choices, and never a proof."""
    if e.op == CONST:
        return e.const
    point = {symbol: 100 + symbol.hash % 7 for symbol in symbols_of(e)}
    try:
        return Point({**point, **(known or {})}).integer(e)
    except DimwiseError:
        return 100


def stride_estimate(access: Access, var: Expr) -> int:
    """About how far apart, in elements, the access is in neighbouring iterations."""
    distance = 0
    for dim, index in enumerate(access.indices):
        if mentions(index, var):
            step = 1 if index is var else estimate(index, {var: 2}) - estimate(index, {var: 1})
            distance += step * estimate(access.buffer.layout()[dim])
    return abs(distance)


def within(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    """The predicate that the indices are in range."""
    return all_of([p for i, n in zip(indices, shape) for p in (at_least(i, 0), less(i, n))])
