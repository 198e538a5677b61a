"""Marking a loop's iterations independent: `parallel("i")` or `vector("i")`.

Before::

    for i in range(n):
        x[i] = 1

After::

    for i in range(n):  # parallel
        x[i] = 1

Legal if the loop carries no dependence.
"""

from dataclasses import replace

from dimwise.index.context import Context
from dimwise.loops.analysis.dependences import carried
from dimwise.loops.analysis.scopes import each_block, inside
from dimwise.loops.analysis.sites import Site
from dimwise.loops.ir.nodes import Block, Loop
from dimwise.loops.ir.walk import (
    statements,
)


def recheck_marks(ctx: Context, block: Block) -> Block:
    """Drops the marks that a transformation has made wrong or unprovable."""
    result = []
    for statement in block:
        if isinstance(statement, Loop) and statement.marked and carried(ctx, statement):
            statement = replace(statement, parallel=False, vector=False)
        if any(isinstance(inner, Loop) and inner.marked for inner in statements(statement.inner)):
            statement = each_block(ctx, statement, lambda _, inner: recheck_marks(ctx, inner))
        result.append(statement)
    return tuple(result)


def check_independent(ctx: Context, site: Site, mark: str) -> None:
    with inside(ctx, *site.frames):
        if clash := carried(ctx, site.loop):
            raise clash.error(ctx, f"mark the loop over {site.loop.var} {mark}", site.frames)
