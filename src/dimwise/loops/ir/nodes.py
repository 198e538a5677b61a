"""The loop IR. Nodes are never changed, and compare by identity, as the engine's expressions do.

Within a program each buffer has a name of its own, and no variable shadows another.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from dimwise.expr import node
from dimwise.expr.node import ONE, ZERO, Expr
from dimwise.expr.polynomial import multiply, subtract, total
from dimwise.loops.ir.dtypes import FLOAT, INT, TRUTH, DType


def _times(e: Expr, stride: Expr) -> Expr:
    return e if stride is ONE else multiply(e, stride)


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """An array, or a plain variable if `scalar`. Strides count elements; None is row-major."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...] = ()
    strides: tuple[Expr, ...] | None = None
    scalar: bool = False

    def layout(self) -> tuple[Expr, ...]:
        if self.strides is not None:
            return self.strides
        strides = [ONE] * len(self.shape)
        for dim in range(len(strides) - 1, 0, -1):
            strides[dim - 1] = _times(self.shape[dim], strides[dim])
        return tuple(strides)

    def offset(self, indices: tuple[Expr, ...]) -> Expr:
        return total(list(map(_times, indices, self.layout())))


@dataclass(frozen=True, eq=False, slots=True)
class Size:
    """An integer parameter. It is not negative unless `signed`."""

    symbol: Expr
    signed: bool = False

    @property
    def name(self) -> str:
        return self.symbol.name


@dataclass(frozen=True, eq=False, slots=True)
class Const:
    """A Python float."""

    value: float

    @property
    def dtype(self) -> DType:
        return FLOAT


@dataclass(eq=False, slots=True)
class Index:
    """An integer or a predicate of the engine, used as a value."""

    expr: Expr

    @property
    def dtype(self) -> DType:
        return TRUTH if self.expr.sort == node.BOOL else INT


@dataclass(eq=False, slots=True)
class Load:
    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(eq=False, slots=True)
class Apply:
    """An operator, a function, `cast` or `select`. Build it with `dimwise.loops.ir.values`."""

    op: str
    args: tuple[Value, ...]
    dtype: DType
    depth: int
    cost: int
    reads: frozenset[Buffer]


type Value = Const | Index | Load | Apply


def parts(value: Value | None) -> Iterator[Value]:
    """The value and all its operands, left to right."""
    stack = [] if value is None else [value]
    while stack:
        part = stack.pop()
        yield part
        if isinstance(part, Apply):
            stack.extend(reversed(part.args))


_NOTHING: Final[frozenset[Buffer]] = frozenset()


class _Summary:
    """What passes ask of every statement, worked out once. Statements are never changed.

    `operand` is the value that the statement itself computes, and `inner` holds the statements
    directly inside it. `reads`, `writes`, `has_loop`, `has_alloc` and `length`, which counts
    statements, cover any depth.
    """

    def _summarise(self, operand: Value | None, inner: Block = ()) -> None:
        self.operand = operand
        self.inner = inner
        self.reads: frozenset[Buffer] = reads_of(operand)
        self.writes: frozenset[Buffer] = _NOTHING
        self.has_loop: bool = False
        self.has_alloc: bool = False
        self.length: int = 1
        if inner:
            self.reads = self.reads.union(*[statement.reads for statement in inner])
            self.writes = self.writes.union(*[statement.writes for statement in inner])
            for statement in inner:
                self.has_loop |= statement.has_loop
                self.has_alloc |= statement.has_alloc
                self.length += statement.length

    def touches(self, buffer: Buffer) -> bool:
        return buffer in self.reads or buffer in self.writes


def reads_of(value: Value | None) -> frozenset[Buffer]:
    if isinstance(value, Apply):
        return value.reads
    return frozenset((value.buffer,)) if isinstance(value, Load) else _NOTHING


@dataclass(eq=False)
class Store(_Summary):
    """Converts the value to the buffer's type. A reduction is a store that loads its own target."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Value

    def __post_init__(self) -> None:
        self._summarise(self.value)
        self.writes = frozenset((self.buffer,))


@dataclass(eq=False)
class Alloc(_Summary):
    """A temporary, without contents, that lives to the end of the block."""

    buffer: Buffer

    def __post_init__(self) -> None:
        self._summarise(None)
        self.has_alloc = True


@dataclass(eq=False)
class Loop(_Summary):
    """A mark says that the iterations were proved independent."""

    var: Expr
    start: Expr
    stop: Expr
    body: Block
    parallel: bool = False
    vector: bool = False
    # Other than 1 only in the C back end, after every analysis.
    step: int = 1

    def __post_init__(self) -> None:
        self._summarise(None, self.body)
        self.has_loop = True

    def with_body(self, body: Block) -> Loop:
        if body == self.body:
            return self
        return Loop(self.var, self.start, self.stop, body, self.parallel, self.vector, self.step)

    @property
    def marked(self) -> bool:
        return self.parallel or self.vector

    @property
    def extent(self) -> Expr:
        """Negative where `stop` is less than `start`."""
        return self.stop if self.start is ZERO else subtract(self.stop, self.start)


@dataclass(eq=False)
class If(_Summary):
    condition: Value
    body: Block
    orelse: Block = ()

    def __post_init__(self) -> None:
        self._summarise(self.condition, self.body + self.orelse)


@dataclass(eq=False)
class Let(_Summary):
    """Gives an integer from data, or a long one, a symbol, so that indices can mention it."""

    var: Expr
    value: Value
    body: Block

    def __post_init__(self) -> None:
        self._summarise(self.value, self.body)


@dataclass(eq=False)
class Check(_Summary):
    """Stops the kernel unless the condition holds. Only the C back end sees these."""

    condition: Expr
    message: str

    def __post_init__(self) -> None:
        self._summarise(Index(self.condition))


@dataclass(eq=False, slots=True)
class Checked(Apply):
    """Its operand, after checks that run only if it is evaluated. Only the C back end sees it."""

    checks: tuple[Check, ...]

    @staticmethod
    def of(leaf: Load | Index, checks: list[Check]) -> Checked:
        return Checked("checked", (leaf,), leaf.dtype, 0, 0, reads_of(leaf), tuple(checks))


@dataclass(eq=False)
class Prefetch(_Summary):
    """A hint that an element will be wanted soon. Only the C back end sees these."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._summarise(None)


type Statement = Store | Alloc | Loop | If | Let | Check | Prefetch
type Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Program:
    name: str
    params: tuple[Size | Buffer, ...]
    facts: tuple[Expr, ...]
    body: Block

    @property
    def sizes(self) -> list[Size]:
        return [param for param in self.params if isinstance(param, Size)]

    @property
    def buffers(self) -> list[Buffer]:
        return [param for param in self.params if isinstance(param, Buffer)]

    def with_body(self, body: Block) -> Program:
        return Program(self.name, self.params, self.facts, body)
