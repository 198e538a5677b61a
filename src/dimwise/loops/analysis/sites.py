"""Places in a program: finding one by a user's name for it, and replacing what stands there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from dimwise.errors import InputError
from dimwise.expr.node import (
    CALL,
    FLOAT,
    SYMBOL,
    Expr,
)
from dimwise.expr.operators import as_expr
from dimwise.expr.traversal import postorder
from dimwise.loops.analysis.scopes import Branch, Frames, blocks_of, with_block
from dimwise.loops.errors import TransformError
from dimwise.loops.ir.nodes import Alloc, Block, Buffer, Loop, Program, Statement
from dimwise.text.parser import parse


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    """The place of a statement. `put` gives the program's body with another block there."""

    block: Block
    position: int
    frames: Frames
    put: Callable[[Block], Block]

    @property
    def statement(self) -> Statement:
        return self.block[self.position]

    @property
    def loop(self) -> Loop:
        assert isinstance(self.statement, Loop)
        return self.statement

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.statement, Alloc)
        return self.statement.buffer

    def replaced(self, new: Block) -> Block:
        return self.put(self.block[: self.position] + new + self.block[self.position + 1 :])

    def _with_block(self, field: str, block: Block) -> Block:
        return self.replaced((with_block(self.statement, field, block),))

    def inner(self) -> Iterator[Site]:
        for field, frame, block in blocks_of(self.statement):
            yield from sites(block, (*self.frames, frame), partial(self._with_block, field))


def sites(
    block: Block, frames: Frames = (), put: Callable[[Block], Block] = lambda block: block
) -> Iterator[Site]:
    for position in range(len(block)):
        site = Site(block, position, frames, put)
        yield site
        yield from site.inner()


def loop_sites(program: Program) -> dict[str, Site]:
    """Loops by handle: the variable's name, or `i#0`, `i#1`, ... where several share it."""
    by_name: dict[str, list[Site]] = {}
    order = []
    for site in sites(program.body):
        if isinstance(site.statement, Loop):
            name = site.statement.var.name
            order.append((name, len(by_name.setdefault(name, [])), site))
            by_name[name].append(site)
    return {name if len(by_name[name]) == 1 else f"{name}#{k}": site for name, k, site in order}


def find_loop(program: Program, handle: str, near: Site | None = None) -> Site:
    """A shared name is enough if just one loop inside or around `near` has it."""
    found = loop_sites(program)
    if handle in found:
        return found[handle]
    named = [key for key in found if handle in (key.partition("#")[0], f"{key}#0")]
    if near is not None:
        related = [
            key
            for key in named
            if near.statement in found[key].frames or found[key].statement in near.frames
        ]
        named = related or named
    if len(named) == 1:
        return found[named[0]]
    if named:
        raise TransformError(f"several loops are named {handle}: choose from {', '.join(named)}")
    raise TransformError(
        f"there is no loop {handle!r}; the loops are: {', '.join(found) or 'none'}"
    )


def find_temporary(program: Program, name: str) -> Site:
    found = {
        s.statement.buffer.name: s for s in sites(program.body) if isinstance(s.statement, Alloc)
    }
    if name in found:
        return found[name]
    if any(param.name == name for param in program.params):
        raise TransformError(f"{name} is a parameter, not a temporary")
    raise TransformError(
        f"there is no temporary {name!r} (simplify removes unused ones); "
        f"the temporaries are: {', '.join(found) or 'none'}"
    )


def expression(program: Program, given: object, frames: Frames = ()) -> Expr:
    """A user's number, text or expression, over the sizes and the frames' variables."""
    known = {size.name: size.symbol for size in program.sizes}
    known |= {frame.var.name: frame.var for frame in frames if not isinstance(frame, Branch)}
    e = parse(given, known) if isinstance(given, str) else as_expr(given)
    for node in postorder([e]):
        if node.op == CALL or node.sort == FLOAT:
            raise InputError(f"{e} is not integer arithmetic")
        if node.op == SYMBOL and known.get(node.name) is not node:
            raise InputError(f"{node} is unknown here; known are: {', '.join(known) or 'no names'}")
    return e
