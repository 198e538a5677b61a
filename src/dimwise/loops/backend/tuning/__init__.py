"""Schedules for the machine, applied on the way to C. None changes a bit of any result.

They move only whole iterations of loops that are marked independent, or operands whose order cannot
matter, so they need no proof of their own.
"""

from dimwise.loops.backend.tuning.extrema import in_lanes
from dimwise.loops.backend.tuning.interleave import interleaved
from dimwise.loops.backend.tuning.transpose import tiled
from dimwise.loops.ir.nodes import Block, Loop, Statement
from dimwise.loops.ir.walk import Names, has_check, has_loop, with_blocks


def tune(block: Block, names: Names) -> Block:
    return _nests(_extrema(block, names), names)


def _extrema(block: Block, names: Names) -> Block:
    result: list[Statement] = []
    for statement in block:
        tuned = in_lanes(statement, names) if isinstance(statement, Loop) else None
        if tuned is None and has_loop(statement.inner):
            tuned = with_blocks(statement, lambda inner: _extrema(inner, names))
        result.append(tuned or statement)
    return tuple(result)


def _nests(block: Block, names: Names) -> Block:
    result: list[Statement] = []
    for statement in block:
        tuned = None
        if isinstance(statement, Loop) and statement.marked and has_loop(statement.body):
            if not has_check(statement.body):
                tuned = tiled(statement, names) or interleaved(statement, names)
        result += tuned or [with_blocks(statement, lambda inner: _nests(inner, names))]
    return tuple(result)
