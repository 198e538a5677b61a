"""Chooses transformations. Each one still proves itself legal, or is left out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Final

from dimwise.errors import DivisionByZeroError
from dimwise.expr.logic import is_comparison
from dimwise.expr.node import Expr
from dimwise.expr.polynomial import subtract
from dimwise.expr.traversal import postorder
from dimwise.index.joining import count_divisions
from dimwise.loops.analysis.accesses import Access, accesses, stride_estimate
from dimwise.loops.analysis.dependences import Conflict, carried, contested, fusion_preventing
from dimwise.loops.analysis.scopes import (
    Frame,
    Frames,
    blocks_of,
    context_of,
    each_block,
    holds,
    inside,
    with_block,
)
from dimwise.loops.errors import TransformError
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, Loop, Program, Statement
from dimwise.loops.ir.values import cost, depth_of
from dimwise.loops.ir.walk import (
    Names,
    has_loop,
    is_long,
    mentions_any,
    own_expressions,
    perfect_nest,
    statements,
    with_blocks,
)
from dimwise.loops.transforms.array_contraction import shrink
from dimwise.loops.transforms.flatten import unflatten
from dimwise.loops.transforms.fuse import fused, gathered, same_count
from dimwise.loops.transforms.inline import Inliner
from dimwise.loops.transforms.partition import own_cuts, partition
from dimwise.loops.transforms.reorder import reorder
from dimwise.loops.transforms.simplify import Simplifier, simplify

type OnRefusal = Callable[[TransformError], object]

# Recomputing this many cheap operations costs less than a trip through memory.
_MAX_RECOMPUTED: Final = 8
_MAX_INLINED_DEPTH: Final = 40
# The statements of a block that all its temporaries may scan, and that each one always may.
_LIFETIME_BUDGET: Final = 50_000
_MIN_LIFETIME: Final = 32
_FUSION_REACH: Final = 8
# Each fusion tests the whole loop so far, and a longer one gains nothing from the cache.
_MAX_FUSED_STATEMENTS: Final = 64
_MAX_PARTITIONED_STATEMENTS: Final = 400


def _against_inlining(inliner: Inliner) -> str | None:
    """Why inlining would not pay, if it would not."""
    stores, loads = inliner.stores, inliner.loads
    if not stores or not loads or stores[-1].top >= loads[0].top:
        return "its writes do not all come before its reads"
    operands = [store.statement.operand for store in stores]
    exprs = (e for store in stores for e in own_expressions(store.statement) if e.args)
    if any(v and depth_of(v) > _MAX_INLINED_DEPTH for v in operands) or any(map(is_long, exprs)):
        return "its value is too long"
    work = sum(map(cost, operands)) + len(stores) - 1
    depth = max(len(store.loops) for store in stores)
    for load in loads if work else ():
        # Each element would be computed again in every iteration of a loop that it ignores.
        ignores = any(not any(mentions_any(i, {lp.var}) for i in load.indices) for lp in load.loops)
        if ignores or (len(load.loops) > depth and len(load.loops) > len(load.indices) > 1):
            return f"{load} would compute each element many times"
    if work * (len(loads) - 1) > _MAX_RECOMPUTED or (len(loads) > 1 and work and depth == 0):
        return f"it costs too much to compute at each of its {len(loads)} reads"
    return None


def _step_cost(access: Access, var: Expr) -> float:
    """Any jump costs a cache line, however long it is; a store costs more than a load."""
    stride = stride_estimate(access, var)
    return (stride if stride <= 1 else 8 + stride.bit_length() / 16) * (2 + access.writes)


def _unmarked(block: Block) -> Block:
    plain = [
        replace(s, parallel=False, vector=False) if isinstance(s, Loop) and s.marked else s
        for s in block
    ]
    return tuple(with_blocks(s, _unmarked) if s.has_loop else s for s in plain)


class _Pending:
    """The rest of a block, as a stack that knows how far down each buffer is still used."""

    def __init__(self, block: Block) -> None:
        self.statements: list[Statement] = []
        self._last_uses: dict[Buffer, int] = {}
        self.push(block)

    def push(self, block: Block) -> None:
        for statement in reversed(block):
            for buffer in statement.reads | statement.writes:
                self._last_uses.setdefault(buffer, len(self.statements))
            self.statements.append(statement)

    def pop(self) -> Statement:
        statement = self.statements.pop()
        for buffer in statement.reads | statement.writes:
            if self._last_uses[buffer] == len(self.statements):
                del self._last_uses[buffer]
        return statement

    def lifetime(self, buffer: Buffer) -> int:
        """How many statements there are through the last one that uses the buffer."""
        return len(self.statements) - self._last_uses.get(buffer, len(self.statements))


class Optimizer:
    """Each pass maps a block to a block, in a context that holds the facts around it."""

    def __init__(self, program: Program, on_refusal: OnRefusal | None = None) -> None:
        self.on_refusal = on_refusal
        self.frames: Frames = ()
        self.program = program
        self.ctx = context_of(program)
        self.names = Names.of(program)
        self.spare_statements = _MAX_PARTITIONED_STATEMENTS

    def simplify(self, block: Block) -> Block:
        return simplify(self.ctx, block, self.program.buffers, self.names)

    def _refuse(self, action: str, reason: str | Conflict, outer: Frames = ()) -> None:
        """A witness takes time to find, so none is sought unless somebody listens."""
        if self.on_refusal is None:
            return
        if isinstance(reason, str):
            self.on_refusal(TransformError(f"will not {action}: {reason}"))
        else:
            with inside(self.ctx, *outer):
                error = reason.error(self.ctx, action, (*self.frames, *outer))
            self.on_refusal(error)

    def _attempt[T](self, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except TransformError as error:
            refusal = error
        except DivisionByZeroError:
            refusal = TransformError("cannot transform code that would then divide by zero")
        if self.on_refusal is not None:
            self.on_refusal(refusal)
        return None

    def _within(
        self, block: Block, change: Callable[[Block], Block], wanted: Callable[[Block], bool]
    ) -> Block:
        outer = self.frames

        def enter(frame: Frame, inner: Block) -> Block:
            self.frames = (*outer, frame)
            changed = change(inner)
            self.frames = outer
            return changed

        return tuple(each_block(self.ctx, s, enter) if wanted(s.inner) else s for s in block)

    def _temporaries(self, block: Block, change: Callable[[Block, Buffer], Block]) -> Block:
        block = self._within(
            block,
            lambda inner: self._temporaries(inner, change),
            lambda inner: any(statement.has_alloc for statement in inner),
        )
        # Each change sees only the statements in its buffer's lifetime, which keeps this linear.
        done: list[Statement] = []
        pending, tried = _Pending(block), set()
        reach = max(
            _MIN_LIFETIME, _LIFETIME_BUDGET // (1 + sum(isinstance(s, Alloc) for s in block))
        )
        while pending.statements:
            statement = pending.pop()
            if not isinstance(statement, Alloc) or statement.buffer.name in tried:
                done.append(statement)
                continue
            tried.add(statement.buffer.name)
            if pending.lifetime(statement.buffer) > reach:
                self._refuse(
                    f"move {statement.buffer.name}", "it lives through too many statements"
                )
                done.append(statement)
                continue
            lifetime = (
                statement,
                *[pending.pop() for _ in range(pending.lifetime(statement.buffer))],
            )
            changed = self._attempt(partial(change, lifetime, statement.buffer))
            pending.push(lifetime if changed is None else changed)
        return tuple(done)

    def inline(self, block: Block) -> Block:
        def attempt(block: Block, buffer: Buffer) -> Block:
            inliner = Inliner(self.ctx, self.frames, block, buffer)
            if (reason := _against_inlining(inliner)) is None:
                return inliner.result()
            self._refuse(f"inline {buffer.name}", reason)
            return block

        return self._temporaries(block, attempt)

    def shrink(self, block: Block) -> Block:
        return self._temporaries(
            block, lambda block, buffer: shrink(self.ctx, self.frames, block, buffer)
        )

    def unflatten(self, block: Block) -> Block:
        """Trades divisions of a loop's variable for more loops."""
        if not any(count_divisions(e) for s in statements(block) for e in own_expressions(s)):
            return block
        result: list[Statement] = []
        for statement in block:
            nest = None
            if isinstance(statement, Loop):
                nest = self._attempt(partial(unflatten, self.ctx, statement, self.names))
            if nest is None:
                result += self._within((statement,), self.unflatten, has_loop)
            else:
                result += self.unflatten(Simplifier(self.ctx, self.names).loop(nest))
        return tuple(result)

    def order(self, block: Block) -> Block:
        """Puts innermost the loop that walks memory in the smallest steps."""
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Loop) and len(nest := perfect_nest(statement)) > 1:
                found = accesses(nest[-1].body, statement.reads | statement.writes)
                strides = {loop: sum(_step_cost(a, loop.var) for a in found) for loop in nest}
                order = sorted(nest, key=lambda loop: -strides[loop])
                if order != nest:
                    step = partial(reorder, self.ctx, self.frames, nest, order)
                    statement = self._attempt(step) or statement
                if not has_loop(nest[-1].body):
                    result.append(statement)
                    continue
            result += self._within((statement,), self.order, has_loop)
        return tuple(result)

    def fuse(self, block: Block) -> Block:
        result: Block = ()
        for statement in block:
            result = (*result, statement)
            if isinstance(statement, Loop):
                last = len(result) - 1
                earlier = (k for k in reversed(range(last)) if isinstance(result[k], Loop))
                for first in islice(earlier, _FUSION_REACH):
                    if (merged := self._fused(result, first, last)) is not None:
                        result = merged
                        break
        return self._within(result, self.fuse, _has_neighbouring_loops)

    def _fused(self, block: Block, first: int, second: int) -> Block | None:
        a, b = block[first], block[second]
        assert isinstance(a, Loop) and isinstance(b, Loop)
        if not (contested(a, b) or a.reads & b.reads):
            return None
        if a.length + b.length > _MAX_FUSED_STATEMENTS:
            outcome: Loop | Conflict | str = "the loop would be too long"
        elif gathered(block, first, second, a) is None:
            outcome = "neither can pass the statements between them"
        else:
            outcome = self._fusion(a, b)
        if isinstance(outcome, Loop):
            return gathered(block, first, second, outcome)
        self._refuse(f"fuse the loops over {a.var} and {b.var}", outcome)
        return None

    def _fusion(self, a: Loop, b: Loop) -> Loop | Conflict | str:
        """The fused loop, or what speaks against it."""
        ctx = self.ctx
        # Independent iterations are worth more than the locality that fusion brings.
        serial = carried(ctx, a) is not None
        if serial != (carried(ctx, b) is not None):
            return "only one of them has independent iterations"
        if not holds(ctx, same_count(a, b)):
            return "their extents are not proved equal"
        if clash := fusion_preventing(ctx, a, b, subtract(b.start, a.start)):
            return clash
        loop = fused(a, b, self.names)
        if not serial and carried(ctx, loop):
            return "the iterations would no longer be independent"
        return loop

    def partition(self, block: Block) -> Block:
        if not _has_comparison(block):
            return block
        result: list[Statement] = []
        pending = list(reversed(block))
        while pending:
            statement = pending.pop()
            cuts = own_cuts(self.ctx, statement) if isinstance(statement, Loop) else None
            if cuts and isinstance(statement, Loop):
                size = sum(1 + cost(s.operand) // 8 for s in statements((statement,)))
                if size * len(cuts) <= self.spare_statements:
                    self.spare_statements -= size * len(cuts)
                    pending += reversed(
                        partition(self.ctx, statement, cuts, self.names, keep_loops=False)
                    )
                    continue
                self._refuse(f"split the loop over {statement.var}", "the code would grow too long")
            result += self._within((statement,), self.partition, _has_comparison)
        return tuple(result)

    def mark(self, block: Block, outer: Frames = (), *, threads: bool = True) -> Block:
        """`threads` is whether a loop here may be parallel: none is yet, or it continues a nest."""
        result = []
        for statement in block:
            inner_threads = threads
            if isinstance(statement, Loop):
                innermost = not has_loop(statement.body)
                if clash := carried(self.ctx, statement, outer=outer):
                    self._refuse(f"mark the loop over {statement.var} independent", clash, outer)
                else:
                    statement = replace(statement, parallel=threads, vector=innermost)
                nest = perfect_nest(statement)
                if statement.parallel:
                    inner_threads = len(nest) > 1 and has_loop(nest[1].body)
            for field, frame, inner in blocks_of(statement):
                if has_loop(inner):
                    inner = self.mark(inner, (*outer, frame), threads=inner_threads)
                    statement = with_block(statement, field, inner)
            result.append(statement)
        return tuple(result)


def _has_comparison(block: Block) -> bool:
    loops = tuple(statement for statement in block if statement.has_loop)
    exprs = [e for statement in statements(loops) for e in own_expressions(statement) if e.args]
    return any(map(is_comparison, postorder(exprs)))


def _has_neighbouring_loops(block: Block) -> bool:
    blocks = [block, *[statement.inner for statement in statements(block)]]
    return any(sum(isinstance(s, Loop) for s in inner) > 1 for inner in blocks)


def optimize(program: Program, on_refusal: OnRefusal | None = None) -> Program:
    """`on_refusal` hears, in order, of each step that is illegal, unproved or not worth taking."""
    steps = Optimizer(program, on_refusal)
    block = steps.simplify(_unmarked(program.body))
    inlined = steps.inline(block)
    block = block if inlined == block else steps.simplify(inlined)
    block = steps.order(steps.unflatten(block))
    fused = steps.shrink(steps.fuse(block))
    block = block if fused == block else steps.simplify(steps.inline(fused))
    return program.with_body(steps.mark(steps.partition(block)))
