"""Drops the guards that the others imply."""

from typing import Final

from dimwise.expr.logic import negation
from dimwise.expr.node import Expr
from dimwise.index.context import Context
from dimwise.prove.connectivity import components, linked
from dimwise.shapes.domain import requirements

_FEW: Final = 8


def prune_guards(ctx: Context, guards: list[Expr]) -> list[Expr]:
    """Some of the guards, which admit the same points of `ctx`; it is left as it was.

    `ctx` holds what is checked before any guard, such as the declared ranges, and not the guards.
    A point where a guard has no value is not admitted. Guards that always have one come first,
    in their order. A guard that earlier ones kept from dividing by zero is still protected by
    those before it, even where it implies them.
    """
    safe: list[Expr] = []
    risky: list[Expr] = []
    for guard in dict.fromkeys(guards):
        (risky if _unproved(ctx, requirements(guard)) else safe).append(guard)
    at_risk = set(risky)
    kept: set[Expr] = set()
    later: list[Expr] = []
    for group in components(safe + risky):
        needed = _irredundant(ctx, [guard for guard in group if guard not in at_risk])
        dividing = [guard for guard in group if guard in at_risk]
        if dividing:
            needed = _protected(ctx, needed + dividing, at_risk)
            later += [guard for guard in needed if guard in at_risk]
        kept.update(needed)
    return [guard for guard in safe if guard in kept] + later


def _unproved(ctx: Context, claims: list[Expr]) -> list[Expr]:
    return [claim for claim in claims if not ctx.proves(claim)]


def _is_implied(ctx: Context, guard: Expr, *, by_ranges: bool = False) -> bool:
    proved = ctx.prover.decide_by_ranges(guard) is True if by_ranges else ctx.proves(guard)
    # A proof says nothing of the points where the guard has no value, which it must still reject.
    return proved and not _unproved(ctx, requirements(guard))


def _irredundant(ctx: Context, guards: list[Expr]) -> list[Expr]:
    # Ranges alone remove most, and proofs are far cheaper among the few that remain.
    if len(guards) > _FEW:
        guards = _sift(ctx, guards, by_ranges=True)
    return _sift(ctx, guards, by_ranges=False)


def _sift(ctx: Context, guards: list[Expr], *, by_ranges: bool) -> list[Expr]:
    """Tests each guard against all the others still kept. Halving assumes each log(n) times."""
    if len(guards) < 2:
        return [guard for guard in guards if not _is_implied(ctx, guard, by_ranges=by_ranges)]
    middle = len(guards) // 2
    earlier = _sift_given(ctx, guards[:middle], guards[middle:], by_ranges=by_ranges)
    return earlier + _sift_given(ctx, guards[middle:], earlier, by_ranges=by_ranges)


def _sift_given(
    ctx: Context, guards: list[Expr], others: list[Expr], *, by_ranges: bool
) -> list[Expr]:
    with ctx.prover.scope(others):
        return _sift(ctx, guards, by_ranges=by_ranges)


def _protected(ctx: Context, guards: list[Expr], at_risk: set[Expr]) -> list[Expr]:
    """The irredundant guards, with those put back that keep a later one from having no value."""
    needed = set(_irredundant(ctx, guards))
    if len(needed) == len(guards):
        return guards
    result: list[Expr] = []
    dropped: list[Expr] = []
    with ctx.assuming():
        for guard in guards:
            if guard not in needed:
                dropped.append(guard)
                continue
            for requirement in requirements(guard) if dropped else []:
                for protector in _protectors(ctx, requirement, result, dropped, at_risk):
                    if not _is_implied(ctx, protector):
                        result.append(protector)
                        ctx.assume(protector, check=False)
            result.append(guard)
            ctx.assume(guard, check=False)
    return result


def _protectors(
    ctx: Context, requirement: Expr, kept: list[Expr], dropped: list[Expr], at_risk: set[Expr]
) -> list[Expr]:
    """Those of the dropped guards that the requirement rests on."""
    if ctx.proves(requirement):
        return []
    related = set(linked(kept + dropped, requirement))
    candidates = [guard for guard in dropped if guard in related]
    for guard in candidates:
        if guard not in at_risk:
            with ctx.assuming(guard):
                if ctx.proves(requirement):
                    return [guard]
    with ctx.assuming(*candidates):
        was_unprotected = ctx.prover.find_point(negation(requirement)) is not None
    return [] if was_unprotected else candidates
