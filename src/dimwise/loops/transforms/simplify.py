"""Simplifying indices and conditions under the loops and branches around them: `simplify()`.

Before::

    for i in range(n):
        for j in range(1):
            if i + j < n:
                x[(i + j) % n] = 1

After::

    for i in range(n):
        x[i] = 1
"""

from dataclasses import replace

from dimwise.errors import DivisionByZeroError
from dimwise.expr.logic import at_most, less
from dimwise.expr.node import BOOL, CONST, Expr, boolean
from dimwise.index.context import Context
from dimwise.loops.analysis.scopes import Branch, inside
from dimwise.loops.ir import values
from dimwise.loops.ir.nodes import Block, Buffer, If, Index, Let, Loop, Store, Value
from dimwise.loops.ir.walk import Names, Rewriter, Substitution, greatest_literal, is_long
from dimwise.loops.limits import MAX_NEW_LITERAL
from dimwise.loops.transforms.dead_store_elimination import remove_dead, tidied
from dimwise.prove.solver import BRIEF


class Simplifier(Rewriter):
    """With `keep_loops`, loops that run once stay, so that their handles go on working."""

    def __init__(self, ctx: Context, names: Names, *, keep_loops: bool = False) -> None:
        self.ctx = ctx
        self.names = names
        self.keep_loops = keep_loops

    def expr(self, e: Expr) -> Expr:
        if e.op == CONST:
            return e
        try:
            new = self.ctx.simplify(e)
        except DivisionByZeroError:  # left for the bounds check to report
            return e
        if new is e or not new.args:
            return new
        return e if greatest_literal(new) > max(MAX_NEW_LITERAL, greatest_literal(e)) else new

    def value(self, value: Value) -> Value:
        if isinstance(value, Index) and value.expr.sort == BOOL:
            answer = self.ctx.decide(value.expr)
            if answer is not None:
                return Index(boolean(answer))
        return super().value(value)

    def guarded(self, value: Value, condition: Value, outcome: bool) -> Value:
        if values.known(condition) is not None:
            return self.value(value)
        with inside(self.ctx, Branch(condition, outcome)) as live:
            return self.value(value) if live else value

    def store(self, store: Store) -> Block:
        (new,) = super().store(store)
        assert isinstance(new, Store)
        return () if values.same_element(new.value, new) else (new,)

    def loop(self, loop: Loop) -> Block:
        start, stop = self.expr(loop.start), self.expr(loop.stop)
        if start is not loop.start or stop is not loop.stop:
            loop = replace(loop, start=start, stop=stop)
        if not self.keep_loops and self._at_most_once(loop):
            once = self._substituted(loop.var, start, loop.body)
            if once is not None:
                return self.branch(If(Index(less(start, stop)), once))
        with inside(self.ctx, loop) as live:
            body = self.block(loop.body) if live else ()
        return tidied(Loop(loop.var, start, stop, body, loop.parallel, loop.vector))

    def _at_most_once(self, loop: Loop) -> bool:
        return self.ctx.prover.proves(at_most(loop.extent, 1), steps=BRIEF)

    def _substituted(self, var: Expr, value: Expr, body: Block) -> Block | None:
        try:
            return Substitution({var: value}, self.names).block(body)
        except DivisionByZeroError:
            return None

    def let(self, let: Let) -> Block:
        value = self.value(let.value)
        if isinstance(value, Index) and not is_long(value.expr):
            body = self._substituted(let.var, value.expr, let.body)
            if body is not None:
                return self.block(body)
        return tidied(Let(let.var, value, self.block(let.body)))

    def branch(self, branch: If) -> Block:
        condition = self.value(branch.condition)
        outcome = values.known(condition)
        if outcome is not None:
            return self.block(branch.body if outcome else branch.orelse)
        blocks = []
        for outcome, block in ((True, branch.body), (False, branch.orelse)):
            with inside(self.ctx, Branch(condition, outcome)) as live:
                blocks.append(self.block(block) if live else ())
        return tidied(If(condition, *blocks))


def simplify(ctx: Context, block: Block, outputs: list[Buffer], names: Names) -> Block:
    return remove_dead(ctx, Simplifier(ctx, names).block(block), outputs)
