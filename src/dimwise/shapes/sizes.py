"""Sizes for ahead-of-time runtimes. They take plain numbers, our values and `torch.SymInt`."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

from dimwise.adapters import SIZE_READERS
from dimwise.errors import ContradictionError
from dimwise.expr.infix import LESS_EQUAL
from dimwise.expr.node import CONST, Expr
from dimwise.expr.operators import absolute, as_expr, binary
from dimwise.expr.printer import brief
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.shapes.branching import env_of
from dimwise.shapes.errors import UnboundedError
from dimwise.shapes.static import related_symbols
from dimwise.shapes.values import SymValue

_MAX_SUSPECTS: Final = 12


def _is_from_torch(size: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool))


def _value(size: object) -> SymValue:
    if isinstance(size, SymValue):
        return size
    if _is_from_torch(size):
        value: SymValue = SIZE_READERS["torch"](size)
        return value
    return SymValue(env_of(size), as_expr(size))


def eval_expr(size: object) -> Any:
    """The value in the traced run, or None if it depends on data. It records no guard."""
    return size if isinstance(size, int) else _value(size).hint


def eval_upper_bound(size: object) -> Any:
    """The least upper bound found from all the facts. With none, it raises `UnboundedError`."""
    if isinstance(size, int):
        return size
    value = _value(size)
    upper = value.env.bounds(value).upper
    if upper is None:
        raise unbounded_error(value.env.context, value.env.simplify(value).expr)
    return upper


def eval_shape(shape: Iterable[object]) -> list[Any]:
    """`eval_expr` of each size."""
    return [eval_expr(size) for size in shape]


def eval_shape_upper_bound(shape: Iterable[object]) -> list[Any]:
    """`eval_upper_bound` of each size."""
    return [eval_upper_bound(size) for size in shape]


def collect_free_symbols(shape: Iterable[object]) -> set[Any]:
    """The symbols left once equalities are solved: sympy's for torch's sizes, or else ours."""
    found: set[Any] = set()
    for size in shape:
        if isinstance(size, SymValue):
            found.update(symbols_of(size.env.simplify(size).expr))
        elif _is_from_torch(size):
            foreign: Any = size
            found.update(foreign.node.expr.free_symbols)
        else:
            found.update(symbols_of(as_expr(size)))
    return found


def unbounded_error(ctx: Context, e: Expr) -> UnboundedError:
    suspects = [symbol for symbol in related_symbols(ctx, e) if None in ctx.rough_bounds(symbol)]
    culprits, word = suspects, " and "
    if len(suspects) <= _MAX_SUSPECTS:
        culprits = [
            symbol
            for symbol in suspects
            if not _is_bounded_with(ctx, e, [other for other in suspects if other is not symbol])
        ]
        if not culprits:
            word = " or "
            culprits = [s for s in suspects if _is_bounded_with(ctx, e, [s])] or suspects
    culprits = sorted(culprits, key=lambda symbol: symbol.name)
    wanted = [f"{symbol.name} {_missing_ends(ctx, symbol)}" for symbol in culprits[:_MAX_SUSPECTS]]
    if len(culprits) > _MAX_SUSPECTS:
        wanted.append(f"{len(culprits) - _MAX_SUSPECTS} more symbols theirs")
    message = f"{brief(e)} has no upper bound"
    if wanted and e.op != CONST:
        message += f": give {word.join(wanted)}"
    return UnboundedError(message, tuple([symbol.name for symbol in culprits]))


def _missing_ends(ctx: Context, symbol: Expr) -> str:
    ends = zip(("a minimum", "a maximum"), ctx.rough_bounds(symbol))
    return " and ".join([name for name, end in ends if end is None])


def _is_bounded_with(ctx: Context, e: Expr, limited: list[Expr]) -> bool:
    """Whether `e` would have an upper bound if these symbols had both ends."""
    limits = [binary(LESS_EQUAL, absolute(symbol), as_expr(1 << 40)) for symbol in limited]
    with suppress(ContradictionError), ctx.assuming(*limits):
        return ctx.bounds(e).upper is not None
    return False
