"""What the transformations of a loop or a perfect nest share."""

from dataclasses import replace

from dimwise.expr.division import floordiv
from dimwise.expr.extrema import extremum
from dimwise.expr.logic import all_of, at_least
from dimwise.expr.node import MAX, ZERO, Expr
from dimwise.expr.polynomial import add, shift
from dimwise.index.context import Context
from dimwise.loops.analysis.scopes import holds
from dimwise.loops.errors import TransformError
from dimwise.loops.ir.nodes import Block, Loop
from dimwise.loops.ir.walk import (
    mentions_any,
)
from dimwise.shapes.domain import defined


def nested(loops: list[Loop], body: Block) -> Loop:
    for loop in reversed(loops[1:]):
        body = (replace(loop, body=body),)
    return replace(loops[0], body=body)


def trip_count(ctx: Context, loop: Loop) -> Expr:
    extent = loop.extent
    return extent if holds(ctx, at_least(extent, 0)) else extremum(MAX, [extent, ZERO])


def check_hoisting(ctx: Context, loop: Loop, past: list[Loop], action: str) -> None:
    ends = (loop.start, loop.stop)
    for other in past:
        if any(mentions_any(end, {other.var}) for end in ends):
            raise TransformError(f"cannot {action}: the range of {loop.var} depends on {other.var}")
    if past and not holds(ctx, all_of([defined(end) for end in ends])):
        raise TransformError(
            f"cannot {action}: could not prove that the range of {loop.var} divides by no zero"
        )


def check_factor(ctx: Context, loop: Loop, factor: Expr) -> None:
    if not holds(ctx, all_of([defined(factor), at_least(factor, 1)])):
        raise TransformError(
            f"cannot split the loop over {loop.var}: could not prove that {factor} is positive"
        )


def ceil_div(count: Expr, factor: Expr) -> Expr:
    """For a positive factor, in the form that C divides without regard to signs."""
    return floordiv(add(count, shift(factor, -1)), factor)
