"""What the schedules ask of a loop, and how they cut it into groups of iterations."""

from dataclasses import replace

from dimwise.expr.division import mod
from dimwise.expr.extrema import extremum
from dimwise.expr.node import MAX, Expr, constant
from dimwise.expr.polynomial import shift, subtract
from dimwise.loops.analysis.accesses import accesses, stride_estimate
from dimwise.loops.ir.nodes import Block, Loop
from dimwise.loops.ir.walk import (
    mentions_any,
)


def is_fixed(loop: Loop, var: Expr) -> bool:
    return not any(mentions_any(end, {var}) for end in (loop.start, loop.stop))


def strides_of(loop: Loop, *variables: Expr) -> list[list[int]]:
    found = accesses(loop.body, loop.reads | loop.writes)
    return [[stride_estimate(access, var) for var in variables] for access in found]


def whole_groups(loop: Loop, first: Expr, width: int, body: Block) -> Loop:
    """A loop in which `first` begins each full group of the loop's iterations."""
    return Loop(first, loop.start, shift(loop.stop, 1 - width), body, loop.parallel, step=width)


def remainder(loop: Loop, width: int) -> Loop:
    """The iterations that fill no group."""
    rest = extremum(MAX, [loop.start, subtract(loop.stop, mod(loop.extent, constant(width)))])
    return replace(loop, start=rest, parallel=False)
