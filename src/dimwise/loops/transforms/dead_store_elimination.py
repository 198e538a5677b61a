"""Dead-store elimination, the last step of `simplify()`.

Before::

    t = x[0]
    y[0] = 1
    y[0] = 2

After::

    y[0] = 2

Temporaries and statements that are left empty go too.
"""

from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import accesses
from dimwise.loops.analysis.inverse import is_covered
from dimwise.loops.analysis.scopes import blocks_of, inside
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, If, Let, Loop, Statement, Store, reads_of
from dimwise.loops.ir.values import negation
from dimwise.loops.ir.walk import mentions_any, own_expressions, statements, with_blocks


def without(block: Block, dead: set[Statement]) -> Block:
    """The block less these stores and temporaries, and less whatever only held them."""
    doomed = {s.buffer for s in dead if isinstance(s, (Store, Alloc))}

    def prune(block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if statement in dead:
                continue
            if statement.inner and statement.writes & doomed:
                result += tidied(with_blocks(statement, prune))
            else:
                result.append(statement)
        return tuple(result)

    return prune(block)


def tidied(statement: Statement) -> Block:
    """What is left of a statement whose blocks may have lost their contents."""
    if isinstance(statement, (Loop, If, Let)) and not statement.writes:
        return ()
    if isinstance(statement, If) and not statement.body:
        return (If(negation(statement.condition), statement.orelse),)
    if isinstance(statement, Let):
        exprs = (e for inner in statements(statement.body) for e in own_expressions(inner))
        if not any(mentions_any(e, {statement.var}) for e in exprs):
            return statement.body
    return (statement,)


def remove_dead(ctx: Context, block: Block, outputs: list[Buffer]) -> Block:
    while True:
        dead = _unread(block, outputs) or (_may_supersede(block) and _superseded(ctx, block))
        if not dead:
            return _allocate_late(block)
        block = without(block, dead)


def _unread(block: Block, outputs: list[Buffer]) -> set[Statement]:
    """The stores to temporaries that no output and no condition depends on."""
    stores: dict[Buffer, list[Statement]] = {}
    pending = list(outputs)
    for statement in statements(block):
        if isinstance(statement, Store):
            stores.setdefault(statement.buffer, []).append(statement)
        else:
            pending += reads_of(statement.operand)
    while pending:
        for statement in stores.pop(pending.pop(), ()):
            pending += statement.reads
    return {store for group in stores.values() for store in group}


def _superseded(ctx: Context, block: Block) -> set[Statement]:
    """The stores whose elements are overwritten, or go out of scope, before any load."""
    dead: set[Statement] = set()
    ending = {statement.buffer for statement in block if isinstance(statement, Alloc)}
    later: dict[Buffer, list[Statement]] = {}
    for statement in reversed(block):
        ending -= statement.reads
        for buffer in statement.reads:
            later.pop(buffer, None)
        for buffer in statement.writes - statement.reads:
            if buffer in ending or buffer in later:
                overwriting = accesses(tuple(later.get(buffer, ())), {buffer})
                for store in accesses((statement,), {buffer}):
                    if buffer in ending or is_covered(ctx, store, overwriting):
                        dead.add(store.statement)
            # The nearest few are enough, and keep an unrolled loop from costing its square.
            later[buffer] = [statement, *later.get(buffer, [])[:3]]
        for _, frame, inner in blocks_of(statement):
            if _may_supersede(inner):
                with inside(ctx, frame):
                    dead |= _superseded(ctx, inner)
    return dead


def _may_supersede(block: Block) -> bool:
    """Whether the block, or one inside it, has a store that no load is known to follow."""
    unread = {statement.buffer for statement in block if isinstance(statement, Alloc)}
    for statement in reversed(block):
        unread -= statement.reads
        fresh = statement.writes - statement.reads
        if not unread.isdisjoint(fresh) or any(_may_supersede(b[2]) for b in blocks_of(statement)):
            return True
        unread |= fresh
    return False


def _allocate_late(block: Block) -> Block:
    """Moves each temporary down to its first use, and drops one that has none."""
    waiting: dict[Buffer, Alloc] = {}
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Alloc):
            waiting[statement.buffer] = statement
            continue
        if waiting:
            used = [b for b in statement.reads | statement.writes if b in waiting]
            result += [waiting.pop(buffer) for buffer in sorted(used, key=lambda b: b.name)]
        result.append(with_blocks(statement, _allocate_late) if statement.has_alloc else statement)
    return tuple(result)
