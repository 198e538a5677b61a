"""Computing the elements of a temporary where they are read: `inline("t")`.

Before::

    t = empty((n,), f32)
    for i in range(n):
        t[i] = x[i] * 2
    for j in range(n):
        y[j] = t[n - j - 1]

After::

    for j in range(n):
        y[j] = x[n - j - 1] * 2

Legal if one known iteration writes each element that is read, and its operands do not change.
"""

from dataclasses import replace

from dimwise.errors import DivisionByZeroError, LimitError
from dimwise.expr.logic import any_of, negation
from dimwise.expr.node import TRUE, Expr
from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import accesses, depends_on_data, leaves
from dimwise.loops.analysis.dependences import conflict, runs_before
from dimwise.loops.analysis.inverse import Inverse, invert
from dimwise.loops.analysis.scopes import Frames, holds_within, inside
from dimwise.loops.errors import TransformError, listing
from dimwise.loops.ir import values
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, Index, Load, Statement, Store, Value
from dimwise.loops.ir.walk import Names, Rewriter, Substitution, allocated, own_expressions
from dimwise.loops.transforms.dead_store_elimination import without


class Inliner(Rewriter):
    """For a block that allocates the buffer, in a context with the facts of `outer`."""

    def __init__(self, ctx: Context, outer: Frames, block: Block, buffer: Buffer) -> None:
        self.ctx = ctx
        self.outer = outer
        self.source = block
        self.buffer = buffer
        found = accesses(block, {buffer})
        self.stores = [access for access in found if access.writes]
        self.loads = [access for access in found if not access.writes]
        self.inverses: list[Inverse] = []
        self.action = f"inline {buffer.name}"

    def _refusal(self, reason: str) -> TransformError:
        return TransformError(f"cannot {self.action}: {reason}")

    def result(self) -> Block:
        try:
            if self.loads:
                self._check_stores()
                self._check_coverage()
                self._check_operands()
            dead: set[Statement] = {store.statement for store in self.stores}
            dead.update(s for s in self.source if isinstance(s, Alloc) and s.buffer is self.buffer)
            block = self.block(without(self.source, dead))
        except DivisionByZeroError:
            raise self._refusal("an index would divide by zero") from None
        except LimitError as error:
            raise self._refusal(str(error)) from None
        return block

    def _check_stores(self) -> None:
        if not self.stores:
            raise self._refusal("nothing writes it")
        if any(self.buffer in store.statement.reads for store in self.stores):
            raise self._refusal("it is computed from its own earlier values, as in a reduction")
        if self.stores[-1].top >= self.loads[0].top:
            raise self._refusal(
                "its writes do not all come before its reads; within one loop, shrink it first"
            )
        for store in reversed(self.stores):
            inverse = invert(store)
            operand_exprs = tuple(own_expressions(store.statement))
            if inverse is None or depends_on_data(store.frames, operand_exprs):
                raise self._refusal(f"the write of {store} has an index or condition from data")
            for local in store.statement.reads & allocated((self.source[store.top],)):
                raise self._refusal(f"it is computed from {local.name}, which is local to its loop")
            if not inverse.is_unique(self.ctx):
                clash = conflict(
                    self.ctx, [(store, store)], runs_before(store, store), [], concurrent=True
                )
                if clash is not None:
                    raise clash.error(self.ctx, self.action, self.outer)
                raise self._refusal(f"could not prove which iteration of {store} writes an element")
            self.inverses.append(inverse)
        # Across statements the later store wins. Within one, no two may write the same element.
        rivals = [
            (a, b) for a in self.stores for b in self.stores if a.top == b.top and a.rank < b.rank
        ]
        if clash := conflict(self.ctx, rivals, TRUE, [], concurrent=True):
            raise clash.error(self.ctx, self.action, self.outer)

    def _check_coverage(self) -> None:
        for load in self.loads:
            written = any_of([inverse.covers(load.indices) for inverse in self.inverses])
            if not holds_within(self.ctx, load.frames, written):
                exact = not depends_on_data((*self.outer, *load.frames), load.indices)
                with inside(self.ctx, *load.frames):
                    point = self.ctx.witness(negation(written)) if exact else None
                raise self._refusal(
                    f"could not prove that each element of {load} has been written"
                    if point is None
                    else f"{load} reads an element that was not written, at {listing(point)}"
                )

    def _check_operands(self) -> None:
        """No operand may change between the first store and the load that now needs it."""
        operands = frozenset().union(*[store.statement.reads for store in self.stores])
        first, last = self.stores[0].top, self.loads[-1].top
        span = self.source[first : last + 1]
        changed = {buffer for statement in span for buffer in statement.writes & operands}
        if not changed:
            return
        found = accesses(span, changed | {self.buffer})
        writes = [access for access in found if access.writes and access.buffer in changed]
        for load in found:
            if load.buffer is self.buffer and not load.writes:
                for leaf, frames in leaves(self._value_at(load.indices), load.frames):
                    if isinstance(leaf, Load) and leaf.buffer in changed:
                        moved = replace(
                            load, buffer=leaf.buffer, indices=leaf.indices, frames=frames
                        )
                        for write in writes:
                            order = runs_before(write, moved)
                            if clash := conflict(
                                self.ctx, [(write, moved)], order, [], concurrent=True
                            ):
                                raise clash.error(self.ctx, self.action, self.outer)

    def _value_at(self, indices: tuple[Expr, ...]) -> Value:
        result = None
        for inverse in reversed(self.inverses):
            store = inverse.store.statement
            assert isinstance(store, Store)
            value = Substitution(inverse.iteration(indices), Names(set())).value(store.value)
            value = values.assigned(value, self.buffer.dtype)
            if result is not None:
                value = values.select(Index(inverse.covers(indices)), value, result)
            result = value
        assert result is not None
        return result

    def statement(self, statement: Statement) -> Block:
        return super().statement(statement) if self.buffer in statement.reads else (statement,)

    def load(self, load: Load) -> Value:
        return self._value_at(load.indices) if load.buffer is self.buffer else load
