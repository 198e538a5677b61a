"""How indices move with their loop variables."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dimwise.errors import InputError
from dimwise.expr.logic import at_least, at_most, equals, less
from dimwise.expr.node import ZERO, Expr, constant
from dimwise.expr.operators import integer
from dimwise.expr.polynomial import add, combination, multiply, shift, subtract
from dimwise.expr.substitution import substitute
from dimwise.expr.traversal import mentions
from dimwise.index.context import Context
from dimwise.index.fresh import fresh_symbols


def stride_of(ctx: Context, index: object, variable: object) -> Expr | None:
    """How far one step of the variable moves the index; None unless provably always as far."""
    return _step(ctx, integer(ctx.prover.expr(index)), ctx.prover.expr(variable), 0)


def vector_stride(ctx: Context, index: object, variable: object, width: int) -> Expr | None:
    """The stride between the lanes of a vector that starts at a multiple of `width`."""
    if width < 2:
        raise InputError(f"a vector has at least 2 lanes, not {width}")
    return _step(ctx, integer(ctx.prover.expr(index)), ctx.prover.expr(variable), width)


def _step(ctx: Context, e: Expr, x: Expr, width: int) -> Expr | None:
    step = subtract(substitute(e, {x: shift(x, 1)}), e)
    if not mentions(step, x):
        return step
    prover = ctx.prover
    prover.absorb_lazy_facts()
    extent, own = prover.extents.get(x), prover.store.ranges.of(x)
    vector, lane = fresh_symbols(ctx, 2, [e])
    here = combination(vector, width, lane, 1, 0) if width else vector
    facts = [at_least(here, own.lo)] if own.has_lo else []
    if own.has_hi:
        facts.append(at_most(here, own.hi - 1))
    if extent is not None:
        facts.append(less(shift(here, 1), extent))
    with prover.scope(facts, loops={lane: constant(width - 1)} if width else None) as is_live:
        if not is_live:
            return ZERO  # the variable never takes a step
        after = ctx.simplify(substitute(e, {x: shift(here, 1)}))
        step = ctx.simplify(subtract(after, ctx.simplify(substitute(e, {x: here}))))
    return None if mentions(step, vector) or mentions(step, lane) else step


class MergedLoops(NamedTuple):
    """`loops` maps the variables that are left to their extents, outermost first. `groups` gives,
    for each of them, the original variables whose digits it counts through."""

    loops: dict[Expr, Expr]
    indices: list[Expr]
    groups: list[list[Expr]]


def merge_loops(ctx: Context, indices: Iterable[Any], loops: Mapping[Any, Any]) -> MergedLoops:
    """Drops loops of extent 1, and merges neighbours that every index walks as one loop.

    `loops` maps variables to extents, outermost first. A merged loop keeps its innermost variable.
    The context must have no facts about the variables beyond their loops' own.
    """
    exprs = [integer(ctx.prover.expr(index)) for index in indices]
    nest = {
        ctx.prover.expr(variable): integer(ctx.prover.expr(extent))
        for variable, extent in loops.items()
    }
    if any(mentions(extent, variable) for extent in nest.values() for variable in nest):
        raise InputError("loops cannot be merged while an extent depends on one of their variables")
    # Stand-ins, so that what is known of a variable in its old loop says nothing of the new one.
    stand_ins = dict(zip(nest, fresh_symbols(ctx, len(nest), [*exprs, *nest, *nest.values()])))
    once = {x: ZERO for x, extent in nest.items() if ctx.proves(equals(extent, 1))}
    exprs = [substitute(e, {**stand_ins, **once}) for e in exprs]
    extents = {stand_ins[x]: extent for x, extent in nest.items() if x not in once}
    groups: list[list[Expr]] = []
    for x in nest:
        if x in once:
            continue
        outer = stand_ins[groups[-1][-1]] if groups else None
        if outer is not None and _walk_as_one(ctx, exprs, extents, outer, stand_ins[x]):
            exprs = [substitute(e, {outer: ZERO}) for e in exprs]
            extents[stand_ins[x]] = multiply(extents.pop(outer), extents[stand_ins[x]])
            groups[-1].append(x)
        else:
            groups.append([x])
    originals = {stand_in: x for x, stand_in in stand_ins.items()}
    merged = {group[-1]: extents[stand_ins[group[-1]]] for group in groups}
    return MergedLoops(merged, [substitute(e, originals) for e in exprs], groups)


def _walk_as_one(
    ctx: Context, exprs: list[Expr], extents: dict[Expr, Expr], outer: Expr, inner: Expr
) -> bool:
    """Whether `index(outer, inner) == index(0, outer*extent + inner)` for every index."""
    flat = {outer: ZERO, inner: add(multiply(outer, extents[inner]), inner)}
    gaps = [gap for gap in [subtract(substitute(e, flat), e) for e in exprs] if gap is not ZERO]
    if not gaps:
        return True
    with ctx.prover.scope(loops=extents) as is_live:
        return is_live and all(ctx.proves(equals(gap, 0)) for gap in gaps)
