"""Loop fission: `distribute("i")`.

Before::

    for i in range(n):
        x[i] = 1
        y[i] = x[i]

After::

    for i in range(n):
        x[i] = 1
    for i in range(n):
        y[i] = x[i]

Legal if the new loops could be fused again.
"""

from dimwise.expr.node import ZERO
from dimwise.index.context import Context
from dimwise.loops.analysis.dependences import fusion_preventing
from dimwise.loops.analysis.scopes import Frames
from dimwise.loops.errors import TransformError
from dimwise.loops.ir.nodes import Alloc, Block, Loop, Statement


def distribute(ctx: Context, outer: Frames, loop: Loop, after: int | None) -> Block:
    """One loop for each statement, or two that part after that many. `empty` lines don't count."""
    action = f"distribute the loop over {loop.var}"
    working = [statement for statement in loop.body if not isinstance(statement, Alloc)]
    if after is not None and not 0 < after < len(working):
        raise TransformError(f"cannot {action} after statement {after} of {len(working)}")
    # Statements that share a temporary of the loop's own have to stay together.
    tied: dict[int, str] = {}
    homes: dict[int, list[Statement]] = {}
    for alloc in loop.body:
        if isinstance(alloc, Alloc):
            users = [k for k, statement in enumerate(working) if statement.touches(alloc.buffer)]
            if users:
                tied.update(dict.fromkeys(range(users[0] + 1, users[-1] + 1), alloc.buffer.name))
                homes.setdefault(users[0], []).append(alloc)
    wanted = list(range(1, len(working))) if after is None else [after]
    cuts = [cut for cut in wanted if cut not in tied]
    if wanted and not cuts:
        raise TransformError(f"cannot {action}: {tied[wanted[0]]} is local to one iteration")
    pieces = []
    for start, stop in zip([0, *cuts], [*cuts, len(working)]):
        body = [s for k in range(start, stop) for s in (*homes.get(k, ()), working[k])]
        pieces.append(
            Loop(loop.var, loop.start, loop.stop, tuple(body), loop.parallel, loop.vector)
        )
    for position, later in enumerate(pieces):
        for earlier in pieces[:position]:
            if clash := fusion_preventing(ctx, earlier, later, ZERO):
                raise clash.error(ctx, action, outer)
    return tuple(pieces)
