"""Visiting and rewriting statements and values."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Final

from dimwise.expr import substitution
from dimwise.expr.node import CONST, MOD, Expr
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import postorder, symbols_of
from dimwise.loops.ir import values
from dimwise.loops.ir.dtypes import NUMPY_FUNCTIONS
from dimwise.loops.ir.nodes import (
    Alloc,
    Apply,
    Block,
    Buffer,
    Check,
    Checked,
    If,
    Index,
    Let,
    Load,
    Loop,
    Prefetch,
    Program,
    Statement,
    Store,
    Value,
    parts,
)
from dimwise.loops.limits import MAX_NEW_LITERAL, MAX_SUBSTITUTED

RESERVED: Final = frozenset(
    [
        *("range", "min", "max", "abs", "int", "float", "bool", "bool_", "empty", "erf"),
        *("f32", "f64", "i32", "i64", "inf", "nan", *NUMPY_FUNCTIONS),
    ]
)
"""The names that a printed kernel may use, which its variables must not hide."""


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth, in the order of the text."""
    stack = list(reversed(block))
    while stack:
        statement = stack.pop()
        yield statement
        stack += statement.inner[::-1]


def own_expressions(statement: Statement) -> Iterator[Expr]:
    """The engine's expressions in a statement, without those of the statements inside it."""
    if isinstance(statement, Loop):
        yield from (statement.start, statement.stop)
    elif isinstance(statement, Alloc):
        yield from statement.buffer.shape
    elif isinstance(statement, Store):
        yield from statement.indices
    for part in parts(statement.operand):
        if isinstance(part, Load):
            yield from part.indices
        elif isinstance(part, Index):
            yield part.expr


def allocated(block: Block) -> set[Buffer]:
    holders = tuple([statement for statement in block if statement.has_alloc])
    return {s.buffer for s in statements(holders) if isinstance(s, Alloc)}


def has_loop(block: Block) -> bool:
    return any(statement.has_loop for statement in block)


def mentions_any(e: Expr, symbols: set[Expr]) -> bool:
    return not symbols.isdisjoint(symbols_of(e))


def greatest_literal(e: Expr) -> int:
    return max(abs(n) for node in postorder([e]) for n in (node.const, *node.coefs))


def is_long(e: Expr) -> bool:
    """Whether it should keep a name, as writing it out again and again could grow without end.

    The text may double each time. So may the digits of a chain such as `j = (3*j + 1) % n`, whose
    remainders the engine merges.
    """
    lengths: dict[Expr, int] = {}
    for node in postorder([e]):
        lengths[node] = 1 + sum([lengths[arg] for arg in node.args])
        if lengths[node] > MAX_SUBSTITUTED:
            return True
    return e.op == MOD and greatest_literal(e.args[0]) > MAX_NEW_LITERAL


def binders(block: Block) -> set[Expr]:
    return {s.var for s in statements(block) if isinstance(s, (Loop, Let))}


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with `change` applied to each block directly inside it."""
    if isinstance(statement, Loop):
        return statement.with_body(change(statement.body))
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.orelse))
    if isinstance(statement, Let):
        return Let(statement.var, statement.value, change(statement.body))
    return statement


def with_operand(statement: Statement, value: Value) -> Statement:
    """The statement with another value in place of the one that it computes."""
    if value is statement.operand:
        return statement
    if isinstance(statement, If):
        return replace(statement, condition=value)
    assert isinstance(statement, (Store, Let))
    return replace(statement, value=value)


def has_check(block: Block) -> bool:
    return any(
        isinstance(statement, Check)
        or any(isinstance(p, Checked) for p in parts(statement.operand))
        for statement in statements(block)
    )


class Names:
    """Hands out names that nothing in a program has yet."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.counts: dict[str, int] = {}

    @staticmethod
    def of(program: Program) -> Names:
        taken = {param.name for param in program.params}
        for statement in statements(program.body):
            if isinstance(statement, (Loop, Let)):
                taken.add(statement.var.name)
            elif isinstance(statement, Alloc):
                taken.add(statement.buffer.name)
        return Names(taken)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken or name in RESERVED:
            self.counts[stem] = self.counts.get(stem, 1) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def symbol(self, stem: str) -> Expr:
        return symbol(self.fresh(stem))


class Rewriter:
    """Rebuilds code. Subclasses override the parts that they change."""

    def expr(self, e: Expr) -> Expr:
        return e

    def indices(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple([self.expr(index) for index in indices])

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return buffer, self.indices(indices)

    def load(self, load: Load) -> Value:
        buffer, indices = self.element(load.buffer, load.indices)
        if buffer is load.buffer and values.same_indices(indices, load.indices):
            return load
        return Load(buffer, indices)

    def value(self, value: Value) -> Value:
        if isinstance(value, Load):
            return self.load(value)
        if isinstance(value, Index):
            e = self.expr(value.expr)
            return value if e is value.expr else Index(e)
        if not isinstance(value, Apply):
            return value
        first = self.value(value.args[0])
        args = [first]
        for position in range(1, len(value.args)):
            needs = values.guard(value, position)
            arg = value.args[position]
            # An operand that is no longer reached may now divide by zero, so it is left alone.
            if needs is None:
                arg = self.value(arg)
            elif values.known(first) in (None, needs):
                arg = self.guarded(arg, first, needs)
            args.append(arg)
        return values.rebuild(value, args)

    def guarded(self, value: Value, condition: Value, outcome: bool) -> Value:
        return self.value(value)

    def block(self, block: Block) -> Block:
        return tuple([new for statement in block for new in self.statement(statement)])

    def statement(self, statement: Statement) -> Block:
        if isinstance(statement, Store):
            return self.store(statement)
        if isinstance(statement, Loop):
            return self.loop(statement)
        if isinstance(statement, If):
            return self.branch(statement)
        if isinstance(statement, Let):
            return self.let(statement)
        if isinstance(statement, Alloc):
            return self.alloc(statement)
        if isinstance(statement, Prefetch):
            return (Prefetch(*self.element(statement.buffer, statement.indices)),)
        return (Check(self.expr(statement.condition), statement.message),)

    def store(self, store: Store) -> Block:
        return (values.store(*self.element(store.buffer, store.indices), self.value(store.value)),)

    def alloc(self, alloc: Alloc) -> Block:
        return (alloc,)

    def loop(self, loop: Loop) -> Block:
        start, stop = self.expr(loop.start), self.expr(loop.stop)
        if start.op == CONST and stop.op == CONST and stop.const <= start.const:
            return ()
        var, body = self.bound(loop.var, loop.body)
        return (Loop(var, start, stop, body, loop.parallel, loop.vector, loop.step),)

    def let(self, let: Let) -> Block:
        value = self.value(let.value)
        var, body = self.bound(let.var, let.body)
        return (Let(var, value, body),)

    def bound(self, var: Expr, body: Block) -> tuple[Expr, Block]:
        return var, self.block(body)

    def branch(self, branch: If) -> Block:
        condition = self.value(branch.condition)
        outcome = values.known(condition)
        if outcome is not None:
            return self.block(branch.body if outcome else branch.orelse)
        return (If(condition, self.block(branch.body), self.block(branch.orelse)),)


class Substitution(Rewriter):
    """Replaces symbols, and renames the variables that would capture a replacement.

    A `copy` can stand beside its original, as its temporaries get names of their own.
    """

    def __init__(self, mapping: dict[Expr, Expr], names: Names, *, copy: bool = False) -> None:
        self.mapping = mapping
        self.names = names
        self.copy = copy
        self.introduced = {s for new in mapping.values() for s in symbols_of(new)}
        self.buffers: dict[Buffer, Buffer] = {}

    def expr(self, e: Expr) -> Expr:
        if not e.args:
            return self.mapping.get(e, e)
        return substitution.substitute(e, self.mapping)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        return self.buffers.get(buffer, buffer), self.indices(indices)

    def alloc(self, alloc: Alloc) -> Block:
        old = alloc.buffer
        name = self.names.fresh(old.name) if self.copy else old.name
        self.buffers[old] = Buffer(name, old.dtype, self.indices(old.shape), None, old.scalar)
        return (Alloc(self.buffers[old]),)

    def let(self, let: Let) -> Block:
        if self.copy:
            self.introduced.add(let.var)
        return super().let(let)

    def bound(self, var: Expr, body: Block) -> tuple[Expr, Block]:
        if var not in self.introduced:
            return var, self.block(body)
        outer, new = self.mapping, self.names.symbol(var.name)
        self.mapping = {**outer, var: new}
        body = self.block(body)
        self.mapping = outer
        return new, body


def perfect_nest(loop: Loop) -> list[Loop]:
    """The loop, and each loop that is all of the body of the one before."""
    nest = [loop]
    while len(nest[-1].body) == 1 and isinstance(nest[-1].body[0], Loop):
        nest.append(nest[-1].body[0])
    return nest
