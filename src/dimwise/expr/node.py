"""The one node class, and the table that makes equal expressions the same object.

| `op`                   | Meaning                                                            |
|------------------------|--------------------------------------------------------------------|
| `CONST`                | the integer or boolean `const`, or the float `real`                |
| `SYMBOL`               | `name`, of `kind`                                                  |
| `SUM`                  | `const + coefs[0]*args[0] + ...`; each arg is an atom or a product |
| `PRODUCT`              | two or more atoms multiplied; a power repeats its atom             |
| `GROUP`                | the sum `args[0]`, as a factor too large to multiply out           |
| `DIV`, `MOD`           | Python's `args[0] // args[1]` and `args[0] % args[1]`              |
| `MIN`, `MAX`           | of two or more integers                                            |
| `WHERE`                | `args[1] if args[0] else args[2]`                                  |
| `CALL`                 | the function `name` of `dimwise.expr.functions`                    |
| `GE`, `LE`, `EQ`, `NE` | the polynomial `args[0]` compared with `const`                     |
| `AND`, `OR`            | evaluated left to right, only as far as needed                     |
| `NOT`                  | of a float comparison, which a NaN keeps from being flipped        |

Nodes are never changed, their lists included. Compare them with `is`: `==` builds a predicate,
so `node in a_list` does not work, while sets and dicts do.
"""

from _thread import RLock
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from typing import Any, Final, final
from weakref import ref

from mypy_extensions import i64, mypyc_attr

from dimwise.errors import LimitError, UndecidedError
from dimwise.expr import infix
from dimwise.expr.limits import MAX_BITS, MAX_DEPTH
from dimwise.interrupts import allow_interrupt

CONST: Final = 0
SYMBOL: Final = 1
SUM: Final = 2
PRODUCT: Final = 3
GROUP: Final = 4
DIV: Final = 5
MOD: Final = 6
MIN: Final = 7
MAX: Final = 8
WHERE: Final = 9
CALL: Final = 10
GE: Final = 11
LE: Final = 12
EQ: Final = 13
NE: Final = 14
AND: Final = 15
OR: Final = 16
NOT: Final = 17

OP_NAMES: Final = {
    CONST: "const",
    SYMBOL: "symbol",
    SUM: "sum",
    PRODUCT: "product",
    GROUP: "group",
    DIV: "div",
    MOD: "mod",
    MIN: "min",
    MAX: "max",
    WHERE: "where",
    CALL: "call",
    GE: "ge",
    LE: "le",
    EQ: "eq",
    NE: "ne",
    AND: "and",
    OR: "or",
    NOT: "not",
}
"""Pickles and users' back ends rely on these names. Nothing relies on the numbers."""

# Sorts.
INT: Final = 0
BOOL: Final = 1
FLOAT: Final = 2

# Flags.
PARTIAL: Final = 1  # may be undefined somewhere
REMAINDER: Final = 2  # a polynomial with a remainder among its atoms
NONLINEAR: Final = 4  # a polynomial with a product among its terms
MIXED: Final = 8  # a float that Python may compute as an integer, such as max(0.0, n)

_LONG: Final = 64  # operands

NO_ARGS: Final[list[Expr]] = []
NO_COEFS: Final[list[int]] = []
UNIT_COEFS: Final[list[int]] = [1]


@mypyc_attr(weakrefs=True, acyclic=True)
class Value:
    """Python's operators, for expressions and for wrappers that tie one to an environment."""

    def node(self) -> Expr:
        raise NotImplementedError

    def lift(self, result: Expr, operands: list[object]) -> Any:
        """Wraps `result`, computed from `operands`, of which this value is one."""
        return result

    def combine(self, operator: int, left: object, right: object) -> Any:
        """Applies a binary operator of `dimwise.expr.infix`; this value is one operand."""
        return methods.combine(operator, left, right)

    def __add__(self, other: object) -> Any:
        return self.combine(infix.ADD, self, other)

    def __radd__(self, other: object) -> Any:
        return self.combine(infix.ADD, other, self)

    def __sub__(self, other: object) -> Any:
        return self.combine(infix.SUBTRACT, self, other)

    def __rsub__(self, other: object) -> Any:
        return self.combine(infix.SUBTRACT, other, self)

    def __mul__(self, other: object) -> Any:
        return self.combine(infix.MULTIPLY, self, other)

    def __rmul__(self, other: object) -> Any:
        return self.combine(infix.MULTIPLY, other, self)

    def __floordiv__(self, other: object) -> Any:
        return self.combine(infix.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: object) -> Any:
        return self.combine(infix.FLOOR_DIVIDE, other, self)

    def __mod__(self, other: object) -> Any:
        return self.combine(infix.MODULO, self, other)

    def __rmod__(self, other: object) -> Any:
        return self.combine(infix.MODULO, other, self)

    def __divmod__(self, other: object) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> Any:
        return other // self, other % self

    def __truediv__(self, other: object) -> Any:
        return self.combine(infix.DIVIDE, self, other)

    def __rtruediv__(self, other: object) -> Any:
        return self.combine(infix.DIVIDE, other, self)

    def __pow__(self, other: object) -> Any:
        return self.combine(infix.POWER, self, other)

    def __rpow__(self, other: object) -> Any:
        return self.combine(infix.POWER, other, self)

    def __lshift__(self, other: object) -> Any:
        return self.combine(infix.SHIFT_LEFT, self, other)

    def __rlshift__(self, other: object) -> Any:
        return self.combine(infix.SHIFT_LEFT, other, self)

    def __rshift__(self, other: object) -> Any:
        return self.combine(infix.SHIFT_RIGHT, self, other)

    def __rrshift__(self, other: object) -> Any:
        return self.combine(infix.SHIFT_RIGHT, other, self)

    def __and__(self, other: object) -> Any:
        return self.combine(infix.BIT_AND, self, other)

    def __rand__(self, other: object) -> Any:
        return self.combine(infix.BIT_AND, other, self)

    def __or__(self, other: object) -> Any:
        return self.combine(infix.BIT_OR, self, other)

    def __ror__(self, other: object) -> Any:
        return self.combine(infix.BIT_OR, other, self)

    def __xor__(self, other: object) -> Any:
        return self.combine(infix.BIT_XOR, self, other)

    def __rxor__(self, other: object) -> Any:
        return self.combine(infix.BIT_XOR, other, self)

    def __lt__(self, other: object) -> Any:
        return self.combine(infix.LESS, self, other)

    def __le__(self, other: object) -> Any:
        return self.combine(infix.LESS_EQUAL, self, other)

    def __gt__(self, other: object) -> Any:
        return self.combine(infix.GREATER, self, other)

    def __ge__(self, other: object) -> Any:
        return self.combine(infix.GREATER_EQUAL, self, other)

    def __eq__(self, other: object) -> Any:
        return self.combine(infix.EQUAL, self, other)

    def __ne__(self, other: object) -> Any:
        return self.combine(infix.NOT_EQUAL, self, other)

    def __neg__(self) -> Any:
        return self.lift(methods.negative(self.node()), [self])

    def __pos__(self) -> Any:
        return self.lift(methods.number(self.node()), [self])

    def __abs__(self) -> Any:
        return self.lift(methods.absolute(self.node()), [self])

    def __invert__(self) -> Any:
        return self.lift(methods.invert(self.node()), [self])

    def __floor__(self) -> Any:
        return self.lift(methods.to_integer("floor", self.node()), [self])

    def __ceil__(self) -> Any:
        return self.lift(methods.to_integer("ceil", self.node()), [self])

    def __trunc__(self) -> Any:
        return self.lift(methods.to_integer("trunc", self.node()), [self])

    def __round__(self, digits: object = None) -> Any:
        places = None if digits is None else methods.as_expr(digits)
        return self.lift(methods.rounded(self.node(), places), [self, digits])

    def __str__(self) -> str:
        return methods.show(self.node())

    def __repr__(self) -> str:
        return methods.show(self.node())


@final
@mypyc_attr(weakrefs=True, acyclic=True)
class Expr(Value):
    """An integer, boolean or float expression in normal form.

    Compiled, it is hidden from the cycle collector, so nothing that it holds may lead back to it.
    """

    def __init__(
        self,
        op: int,
        sort: int,
        args: list[Expr],
        coefs: list[int],
        const: int,
        name: str,
        kind: int,
        hash: i64,
        base: Expr | None = None,
    ) -> None:
        """With a `base`, the node has its operands as well as `args`."""
        depth: i64 = 0 if base is None else base.depth
        flags: i64 = 0 if base is None else base.flags
        mask: i64 = 0 if base is None else base.mask
        for arg in args:
            if arg.depth >= depth:
                depth = arg.depth + 1
            flags |= arg.flags
            mask |= arg.mask
        if op == PRODUCT:
            flags |= NONLINEAR
        elif op != SUM:
            flags &= PARTIAL | MIXED if sort == FLOAT else PARTIAL
            if op == SYMBOL:
                mask = 1
                mask <<= hash % 60
            elif op == MOD:
                flags |= REMAINDER
            elif op == CALL and name == "exact":
                flags |= MIXED
            if op == CALL or ((op == DIV or op == MOD) and args[1].op != CONST):
                flags |= PARTIAL
        # Compiled, fields lie in this order: those that every walk reads share a cache line.
        # A hash of the structure, the same in every process. It orders terms and operands.
        self.hash: Final[i64] = hash
        self.op: Final[int] = op
        self._args = args
        # Stands for `_args` and `_coefs` until they are read: see `lazy_operands.py`.
        self.growth: object = None
        self.depth: Final[i64] = depth
        self.const: Final = const
        self._coefs = coefs
        self.sort: Final = sort
        self.flags: Final[i64] = flags
        # One bit for each symbol inside, shared when there are many: rules most symbols out.
        self.mask: Final[i64] = mask
        self.name: Final = name
        self.kind: Final = kind
        # Derived values, filled in on first use.
        self.cached_key: Expr | None = None
        self.cached_rewrite: Expr | None = None
        self.cached_negation: ref[Expr] | None = None
        self.cached_symbols: list[Expr] | None = None
        self.cached_divisors: list[Expr] | None = None
        self.cached_atoms: list[Expr] | None = None
        self.cached_splits: dict[Expr, tuple[Expr, Expr]] | None = None
        self.cached_number: object = None  # of a float constant, or the fraction that is rounded

    def node(self) -> Expr:
        return self

    @property
    def args(self) -> list[Expr]:
        """The operands. The list must not be changed."""
        if self.growth is not None:
            self._list_operands()
        return self._args

    @property
    def coefs(self) -> list[int]:
        """What each term of a sum is multiplied by."""
        if self.growth is not None:
            self._list_operands()
        return self._coefs

    def _list_operands(self) -> None:
        growth: Any = self.growth
        if growth is not None:  # another thread may have been quicker
            self._args, self._coefs = growth.listed()
            self.growth = None

    def is_long(self) -> bool:
        return self.growth is not None or len(self._args) >= _LONG

    def term(self, index: int) -> Expr:
        """The term that `coefs[index]` multiplies. An atom is its own only term."""
        return self.args[index] if self.op == SUM else self

    @property
    def operation(self) -> str:
        """What the node does to its `args`: "sum", "div", "sqrt" and so on."""
        return self.name if self.op == CALL else OP_NAMES[self.op]

    @property
    def real(self) -> float:
        """The value of a float constant."""
        value = self.cached_number
        if not isinstance(value, float):
            value = self.cached_number = float(self.name)
        return value

    @property
    def free_symbols(self) -> tuple[Expr, ...]:
        """The symbols inside, sorted by name."""
        return methods.free_symbols(self)

    def substitute(self, values: Any = None, /, **named: object) -> Expr:
        """Replaces symbols, given as themselves or by name, all at once."""
        return methods.substituted(self, values, named)

    def evaluate(self, values: Any = None, /, **named: object) -> Any:
        """The Python value when the symbols, given as themselves or by name, have these values."""
        return methods.evaluated(self, values, named)

    def constant(self) -> Any:
        """The Python value of a constant."""
        if self.op == CALL and self.mask == 0:  # an exact integer among floats
            return self.args[0].const
        if self.op != CONST:
            raise UndecidedError(
                f"{methods.brief(self)} has no single value. Ask a context, with ctx.decide(...) "
                "or ctx.bounds(...); write &, | and ~ for and, or and not; and use dw.min, "
                "dw.max and dw.where in place of Python's own."
            )
        if self.sort == INT:
            return self.const
        return self.real if self.sort == FLOAT else self.const != 0

    def __hash__(self) -> int:
        return self.hash

    def __bool__(self) -> bool:
        return bool(self.constant())

    def __int__(self) -> int:
        return int(self.constant())

    def __float__(self) -> float:
        return float(self.constant())

    def __index__(self) -> int:
        return int(methods.integer(self).constant())

    def __reduce__(self) -> Any:
        return methods.reduced(self)

    def __copy__(self) -> Expr:
        return self

    def __deepcopy__(self, memo: object) -> Expr:
        return self


_MASK: Final = (1 << 60) - 1
_PRIME: Final = 0x9E3779B97F4A7CD
_table: Final[dict[int, ref[Expr]]] = {}
_sweep_at: Final[list[int]] = [4096]
# By the hash that each would have had, the nodes that another one kept from having it.
_displaced: Final[dict[int, list[ref[Expr]]]] = {}
_collision_lock: Final = RLock()
# Atomic, so it spares what a thread has just put in the slot.
_remove_if_dead: Final = _remove_dead_weakref


def _mix(hash: i64, value: i64) -> i64:
    # Masking makes a wrapped 64-bit product and an unbounded one agree.
    mixed: i64 = ((hash ^ value) * 0x2545F4914F6CDD1D + 0x1B873593) & _MASK
    return mixed ^ (mixed >> 29)


def _fingerprint(value: int) -> i64:
    bits = value.bit_length()
    if bits < 60:
        return value
    if bits > MAX_BITS:
        raise LimitError(f"an integer has more than {MAX_BITS} bits")
    return _mix(_mix(bits, 0), value % _PRIME)


def _hash_of_head(op: int, sort: int, const: int, kind: int) -> i64:
    return _mix(_mix(kind * 128 + op * 4 + sort, 0), _fingerprint(const))


def hash_of_operands(args: list[Expr], coefs: list[int], others: i64 = 0) -> i64:
    """A hash that ignores their order, so that it can take in `others` already hashed."""
    total = others
    for index in range(len(args)):
        coef = coefs[index] if index < len(coefs) else 1
        total = (total + _mix(_mix(args[index].hash, 0), _fingerprint(coef))) & _MASK
    return total


def intern(
    op: int, sort: int, args: list[Expr], coefs: list[int], const: int, name: str, kind: int = 0
) -> Expr:
    """The one node with these fields, which must be in normal form. It keeps the lists."""
    hash = _hash_of_head(op, sort, const, kind)
    for index in range(len(name)):
        hash = _mix(hash, ord(name[index]))
    if len(args) >= _LONG and (op == SUM or op == MIN or op == MAX):
        hash = _mix(hash, hash_of_operands(args, coefs))
    else:
        for arg in args:
            hash = _mix(hash, arg.hash)
        for coef in coefs:
            hash = _mix(hash, _fingerprint(coef))
    slot: object = hash
    while True:
        found = _at(slot)
        if found is not None and _has_fields(found, op, sort, args, coefs, const, name, kind):
            return found
        if found is not None or (_displaced and slot in _displaced):
            return _intern_colliding(hash, op, sort, args, coefs, const, name, kind)
        fresh = Expr(op, sort, args, coefs, const, name, kind, hash)
        if _store(slot, fresh):
            return fresh


def intern_grown(
    base: Expr, added: list[Expr], const: int, operands_hash: i64, growth: object
) -> Expr | None:
    """A new node like the long `base`, with more operands. None if there may be one already."""
    hash = _mix(_hash_of_head(base.op, INT, const, 0), operands_hash)
    if _at(hash) is not None or hash in _displaced:
        return None
    fresh = Expr(base.op, INT, added, NO_COEFS, const, "", 0, hash, base)
    fresh.growth = growth
    return fresh if _store(hash, fresh) else None


def _intern_colliding(
    wanted: int,
    op: int,
    sort: int,
    args: list[Expr],
    coefs: list[int],
    const: int,
    name: str,
    kind: int,
) -> Expr:
    """Takes the next free hash, since live nodes are ordered by theirs and so may not share one."""
    with _collision_lock:
        entries = _displaced.setdefault(wanted, [])
        entries[:] = [entry for entry in entries if entry() is not None]
        for node in [_at(wanted), *[entry() for entry in entries]]:
            if node is not None and _has_fields(node, op, sort, args, coefs, const, name, kind):
                return node
        hash = wanted
        while True:
            if _at(hash) is None:
                fresh = Expr(op, sort, args, coefs, const, name, kind, hash)
                entries.append(ref(fresh))
                if _store(hash, fresh):
                    return fresh
                entries.pop()
            else:
                hash += 1


def _has_fields(
    node: Expr,
    op: int,
    sort: int,
    args: list[Expr],
    coefs: list[int],
    const: int,
    name: str,
    kind: int,
) -> bool:
    if node.op != op or node.sort != sort or node.const != const or node.kind != kind:
        return False
    own_args, own_coefs = node.args, node.coefs
    if len(own_args) != len(args) or len(own_coefs) != len(coefs) or node.name != name:
        return False
    for index in range(len(args)):
        if own_args[index] is not args[index]:
            return False
    for index in range(len(coefs)):
        if own_coefs[index] != coefs[index]:
            return False
    return True


def _at(slot: Any) -> Expr | None:
    """The live node with this hash. A dead one makes way."""
    entry = _table.get(slot)
    if entry is None:
        return None
    node = entry()
    if node is None:
        _remove_if_dead(_table, slot)
    return node


def _store(slot: Any, node: Expr) -> bool:
    """Fills an empty slot, unless another thread has got there first."""
    if node.depth > MAX_DEPTH:
        raise LimitError(f"an expression is nested more than {MAX_DEPTH} levels deep")
    if node.hash & 1023 == 0:  # all long work makes nodes
        allow_interrupt()
    if len(_table) >= _sweep_at[0]:
        # Sweeping when the table has doubled costs less than a callback on every reference.
        for other in list(_table):
            _remove_if_dead(_table, other)
        _sweep_at[0] = 2 * len(_table) + 4096
    entry = ref(node)
    return _table.setdefault(slot, entry) is entry


def atom(op: int, args: list[Expr]) -> Expr:
    """An integer atom, already in normal form."""
    return intern(op, INT, args, UNIT_COEFS, 0, "")


def hash_of(node: Expr) -> int:
    return node.hash


def depth_of(node: Expr) -> int:
    return node.depth


_INTEGERS: Final = [intern(CONST, INT, NO_ARGS, NO_COEFS, n, "") for n in range(-64, 1025)]
ZERO: Final = _INTEGERS[64]
ONE: Final = _INTEGERS[65]
FALSE: Final = intern(CONST, BOOL, NO_ARGS, NO_COEFS, 0, "")
TRUE: Final = intern(CONST, BOOL, NO_ARGS, NO_COEFS, 1, "")


def constant(value: int) -> Expr:
    if -64 <= value <= 1024:
        return _INTEGERS[value + 64]
    return intern(CONST, INT, NO_ARGS, NO_COEFS, value, "")


def boolean(value: bool) -> Expr:
    return TRUE if value else FALSE


def float_constant(value: float) -> Expr:
    return intern(CONST, FLOAT, NO_ARGS, NO_COEFS, 0, repr(value))


# The one import that runs backward: the methods above are themselves built on `Expr`.
from dimwise.expr import methods  # noqa: E402
