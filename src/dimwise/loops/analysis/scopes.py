"""What is known at a place in a program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dimwise.expr.logic import at_least, less, less_equal
from dimwise.expr.node import (
    AND,
    TRUE,
    ZERO,
    Expr,
)
from dimwise.index.context import Context
from dimwise.loops.ir.nodes import Block, If, Let, Loop, Program, Statement, Value
from dimwise.loops.ir.values import implied


@dataclass(frozen=True, eq=False, slots=True)
class Branch:
    condition: Value
    outcome: bool


type Frame = Loop | Let | Branch
type Frames = tuple[Frame, ...]


def facts_of(frame: Frame) -> list[Expr]:
    if isinstance(frame, Loop):
        return [less_equal(frame.start, frame.var), less(frame.var, frame.stop)]
    return [implied(frame.condition, frame.outcome)] if isinstance(frame, Branch) else []


def context_of(program: Program) -> Context:
    """A context with what holds on entry: the checks before a call make sure of it."""
    ctx = Context()
    for size in program.sizes:
        ctx.declare(size.symbol, None if size.signed else 0)
    for fact in program.facts:
        ctx.assume(fact)
    for extent in dict.fromkeys([extent for buffer in program.buffers for extent in buffer.shape]):
        lowest = ctx.rough_bounds(extent).lower
        if lowest is None or lowest < 0:
            ctx.assume(at_least(extent, 0))
    return ctx


@contextmanager
def inside(ctx: Context, *frames: Frame) -> Iterator[bool]:
    """Assumes the frames' facts for a block. Gives False if they are found to be contradictory."""
    if not frames:
        yield True  # ending even an empty scope would drop the context's caches
        return
    with ctx.prover.scope():
        yield all(_assume(ctx, frame) for frame in frames)


def _assume(ctx: Context, frame: Frame) -> bool:
    if isinstance(frame, Loop) and frame.start is ZERO:
        return ctx.prover.try_assume_loop(frame.var, frame.stop)
    facts = facts_of(frame)
    if isinstance(frame, Loop):
        facts.insert(0, less(frame.start, frame.stop))
    check = isinstance(frame, Branch)
    return all(fact is TRUE or ctx.prover.try_assume(fact, check=check) for fact in facts)


def holds(ctx: Context, claim: Expr) -> bool:
    return claim is TRUE or ctx.proves(claim)


def holds_within(ctx: Context, frames: Frames, claim: Expr) -> bool:
    """Whether the claim is proved under the frames' facts, which often state it outright."""
    stated = {TRUE, *[fact for frame in frames for fact in facts_of(frame)]}
    if stated.issuperset(claim.args if claim.op == AND else [claim]):
        return True
    with inside(ctx, *frames) as live:
        return not live or ctx.proves(claim)


def blocks_of(statement: Statement) -> list[tuple[str, Frame, Block]]:
    """The blocks directly inside a statement, each with its field and its frame."""
    if isinstance(statement, If):
        return [
            ("body", Branch(statement.condition, outcome=True), statement.body),
            ("orelse", Branch(statement.condition, outcome=False), statement.orelse),
        ]
    return [("body", statement, statement.body)] if isinstance(statement, (Loop, Let)) else []


def each_block(
    ctx: Context, statement: Statement, change: Callable[[Frame, Block], Block]
) -> Statement:
    """Changes the blocks directly inside a statement, each under the facts of its frame."""
    for field, frame, block in blocks_of(statement):
        if block:
            with inside(ctx, frame):
                statement = with_block(statement, field, change(frame, block))
    return statement


def with_block(statement: Statement, field: str, block: Block) -> Statement:
    if isinstance(statement, Loop):
        return statement.with_body(block)
    fields: dict[str, Any] = {field: block}
    return statement if block == getattr(statement, field) else replace(statement, **fields)
