"""Whether two accesses can meet in one element. What cannot be ruled out counts as a conflict."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Final

from dimwise.expr.factoring import split_by
from dimwise.expr.logic import all_of, any_of, equal, less, negation
from dimwise.expr.node import CONST, FALSE, ZERO, Expr, boolean
from dimwise.expr.polynomial import subtract
from dimwise.expr.substitution import substitute
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.loops.analysis.accesses import Access, accesses, depends_on_data
from dimwise.loops.analysis.scopes import Frames, inside
from dimwise.loops.errors import AccessInstance, Collision, TransformError, circumstances
from dimwise.loops.ir.dtypes import BOOLEANS, INTEGERS
from dimwise.loops.ir.nodes import Apply, Block, Buffer, Let, Loop, Statement, Store, parts
from dimwise.loops.ir.values import same_element
from dimwise.loops.ir.walk import allocated, mentions_any
from dimwise.loops.limits import MAX_PAIRS
from dimwise.shapes.domain import defined

_SECOND_COPY: Final = 1
_GLANCES_A_PROOF: Final = 40
_COMMUTATIVE: Final = ("+", "*", "&", "|", "^", "min", "max", "minimum", "maximum")


def primed(var: Expr) -> Expr:
    """The variable in the second of two iterations. Its kind keeps it from any user's name."""
    return symbol(var.name + "_second", kind=_SECOND_COPY)


def _variables(frames: Frames) -> list[Expr]:
    return [frame.var for frame in frames if isinstance(frame, (Loop, Let))]


@dataclass(frozen=True, eq=False)
class Conflict:
    """Two accesses, and when they meet. That is None if there were too many pairs to try them."""

    first: Access
    second: Access
    meeting: Expr | None

    def error(self, ctx: Context, action: str, outer: Frames) -> TransformError:
        """The refusal, with a witness if there is one. `ctx` has the facts of `outer`."""
        first, second = self.first, self.second
        if self.meeting is None:
            return TransformError(
                f"cannot {action}: {first.buffer.name} has too many accesses to compare"
            )
        exact = not any(depends_on_data((*outer, *a.frames), a.indices) for a in (first, second))
        copy = {var: primed(var) for var in _variables(second.frames)}
        indices = [*first.indices, *[substitute(index, copy) for index in second.indices]]
        # The meeting says nothing of a divisor that the two indices share.
        point = ctx.witness(all_of([*map(defined, indices), self.meeting])) if exact else None
        if point is None:
            one, other = (
                AccessInstance(str(access), access.writes, {}) for access in (first, second)
            )
            return TransformError(
                f"cannot {action}: could not prove that {one} and {other} never collide"
                + ("" if exact else ", which depends on data")
            )
        own = {var.name: point.get(var.name, 0) for var in _variables((*outer, *first.frames))}
        others = {var.name: point.get(var.name, 0) for var in _variables(outer)}
        others |= {var.name: point.get(primed(var).name, 0) for var in _variables(second.frames)}
        copies = {var.name for var in copy.values()}
        sizes = {name: n for name, n in point.items() if name not in own and name not in copies}

        def value(e: Expr) -> int:
            return int(e.evaluate({s: point.get(s.name, 0) for s in symbols_of(e)}))

        element = tuple(map(value, first.indices))
        collision = Collision(
            AccessInstance(str(first), first.writes, own),
            AccessInstance(str(second), second.writes, others),
            element,
            sizes,
        )
        where = first.buffer.name + (str(list(element)) if element else "")
        given = circumstances({}, sizes)
        return TransformError(
            f"cannot {action}: {collision.first} and {collision.second} collide in {where}{given}",
            collision,
        )


def _stride(access: Access, dim: int, var: Expr) -> tuple[int, Expr] | None:
    """The `c` and `r` of an index `c*var + r`, if `r` is the same in all iterations."""
    index = access.indices[dim]
    if index is var:
        return 1, ZERO
    if not index.args:
        return None
    slope, rest = split_by(index, var, 1)
    if slope.op != CONST or mentions_any(rest, set(_variables(access.frames))):
        return None
    return slope.const, rest


def _are_pinned(
    firsts: list[Access], seconds: list[Access], apart: list[tuple[Expr, Expr]]
) -> bool:
    """Whether they can meet only where the two variables of some pair in `apart` are equal.

    So it is if, in one dimension, each index is `c*var + r + k`, with `k` constants that are less
    than `c` apart.
    """
    for dim in range(len(firsts[0].indices)):
        for u, v in apart:
            if (model := _stride(firsts[0], dim, u)) is None:
                continue
            offsets = []
            for access, var in [*[(a, u) for a in firsts], *[(b, v) for b in seconds]]:
                own = _stride(access, dim, var)
                if own is None or own[0] != model[0]:
                    break
                offset = ZERO if own[1] is model[1] else subtract(own[1], model[1])
                if offset.op != CONST:
                    break
                offsets.append(offset.const)
            else:
                if max(offsets) - min(offsets) < abs(model[0]):
                    return True
    return False


def _update(access: Access) -> str | None:
    """The operator of the exact reduction, such as `count[k] += 1`, that the access is part of."""
    store = access.statement
    if not isinstance(store, Store) or store.buffer is not access.buffer:
        return None
    value = store.value
    if not isinstance(value, Apply) or value.op not in _COMMUTATIVE:
        return None
    if value.dtype is not store.buffer.dtype or value.dtype not in (*INTEGERS, *BOOLEANS):
        return None
    loads = [part for part in parts(value) if getattr(part, "buffer", None) is store.buffer]
    alone = len(loads) == 1 and any(same_element(arg, store) for arg in value.args)
    return value.op if alone else None


def conflict(
    ctx: Context,
    pairs: Iterable[tuple[Access, Access]],
    order: Expr,
    apart: list[tuple[Expr, Expr]],
    *,
    concurrent: bool = False,
) -> Conflict | None:
    """A pair that may meet in iterations that satisfy `order`, which is over `primed` variables.

    `order` must imply that the two variables of each pair in `apart` differ. Exact reductions
    may swap places, unless they are `concurrent`.
    """
    tried = glanced = 0
    for a, b in pairs:
        if a.buffer is not b.buffer or not (a.writes or b.writes):
            continue
        if (glanced := glanced + 1) > _GLANCES_A_PROOF * MAX_PAIRS or tried > MAX_PAIRS:
            return Conflict(a, b, None)
        if _are_pinned([a], [b], apart):
            continue
        if not concurrent and _update(a) is not None and _update(a) == _update(b):
            continue
        if any(i is not j and i.op == j.op == CONST for i, j in zip(a.indices, b.indices)):
            continue
        tried += 1
        copy = {var: primed(var) for var in _variables(b.frames)}
        same = [equal(mine, substitute(other, copy)) for mine, other in zip(a.indices, b.indices)]
        if any(test is FALSE for test in same):
            continue
        meeting = all_of([order, *a.facts, *[substitute(fact, copy) for fact in b.facts], *same])
        if not ctx.proves(negation(meeting)):
            return Conflict(a, b, meeting)
    return None


def _distinct(found: list[Access]) -> dict[Buffer, list[Access]]:
    """By buffer, less those that no dependence test can tell from an earlier one."""
    by_buffer: dict[Buffer, dict[object, Access]] = {}
    for access in found:
        # Nodes are interned, and comparing them with `==` would build a predicate.
        key = *map(id, access.indices), access.frames, access.writes, _update(access)
        by_buffer.setdefault(access.buffer, {}).setdefault(key, access)
    return {buffer: list(group.values()) for buffer, group in by_buffer.items()}


def pairs_of(
    firsts: list[Access], seconds: list[Access], apart: list[tuple[Expr, Expr]]
) -> Iterator[tuple[Access, Access]]:
    """The pairs, one of them a write, that are not told apart at a glance. See `conflict`."""
    mine = _distinct(firsts)
    others = mine if seconds is firsts else _distinct(seconds)
    for buffer, group in mine.items():
        rivals = others.get(buffer, [])
        if rivals and not _are_pinned(group, rivals, apart):
            writes = [access for access in rivals if access.writes]
            for a in group:
                yield from ((a, b) for b in (rivals if a.writes else writes))


def shared_accesses(loop: Loop, private: Block) -> list[Access]:
    """The accesses to what the loop writes, but for the temporaries made inside `private`."""
    return accesses((loop,), loop.writes - allocated(private))


def carried(
    ctx: Context, loop: Loop, only: set[Buffer] | None = None, outer: Frames = ()
) -> Conflict | None:
    """A conflict between two iterations of a loop, which keeps them from running at once.

    `outer` holds the frames around the loop whose facts the context lacks.
    """
    found = shared_accesses(loop, loop.body) if only is None else accesses((loop,), only)
    apart = [(loop.var, loop.var)]
    pairs = pairs_of(found, found, apart)
    if (first := next(pairs, None)) is None:
        return None
    with inside(ctx, *outer):
        return conflict(
            ctx, chain([first], pairs), less(loop.var, primed(loop.var)), apart, concurrent=True
        )


def contested(a: Statement, b: Statement) -> frozenset[Buffer]:
    """The buffers that one statement writes and the other touches."""
    return (a.writes & (b.reads | b.writes)) | (b.writes & a.reads)


def fusion_preventing(ctx: Context, first: Loop, second: Loop, shift: Expr) -> Conflict | None:
    """A conflict of the first loop with an earlier iteration of the second.

    That is what tells the two loops from one with both bodies. `shift` is how much greater the
    second's variable is than the first's in the same iteration.
    """
    buffers = contested(first, second)
    order = less(primed(second.var), first.var + shift)
    apart = [(first.var, second.var)] if shift is ZERO else []
    pairs = pairs_of(accesses((first,), buffers), accesses((second,), buffers), apart)
    return conflict(ctx, pairs, order, apart)


def runs_before(a: Access, b: Access) -> Expr:
    """When an execution of `a` comes before one of `b`, whose variables are `primed`."""
    result = boolean(a.rank < b.rank)
    shared = [mine.var for mine, other in zip(a.loops, b.loops) if mine is other]
    for var in reversed(shared):
        result = any_of([less(var, primed(var)), all_of([equal(var, primed(var)), result])])
    return result
