"""The functions that users call to print or compile one expression or several."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dimwise.emit.c import CPrinter
from dimwise.emit.code import Code
from dimwise.emit.function import compile_function
from dimwise.emit.python import PythonPrinter
from dimwise.emit.triton import TritonPrinter
from dimwise.emit.width import fits
from dimwise.expr.node import Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context
from dimwise.text.parser import parse


def _is_many(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


def _roots(values: Any, known: dict[str, Expr] | None) -> list[Expr]:
    items = values if _is_many(values) else [values]
    return [parse(item, known) if isinstance(item, str) else as_expr(item) for item in items]


def _known(ctx: Context | None) -> dict[str, Expr] | None:
    return None if ctx is None else ctx.prover.symbols


def to_python(
    values: object,
    *,
    names: Mapping[Any, str] | None = None,
    prefix: str = "t",
    share: bool = True,
) -> Code:
    """Python source for an expression, or for each of several.

    `names` maps symbols, or their names, to the code that stands for them. Temporaries begin with
    `prefix`; without `share` there are none, and each result stands alone.
    """
    return PythonPrinter(names, prefix, share=share).code(_roots(values, None))


def to_c(
    values: object,
    ctx: Context | None = None,
    *,
    names: Mapping[Any, str] | None = None,
    prefix: str = "t",
    share: bool = True,
    bits: int = 64,
) -> Code:
    """C source over variables of type `int64_t`, or `int32_t` if `bits` is 32.

    A division is a bare `/` or `%` only where the facts of `ctx` make that right.
    """
    roots = _roots(values, _known(ctx))
    return CPrinter(ctx or Context(), bits, names, prefix, share=share).code(roots)


def to_triton(
    values: object,
    ctx: Context | None = None,
    *,
    names: Mapping[Any, str] | None = None,
    prefix: str = "t",
    share: bool = True,
    bits: int | None = None,
) -> Code:
    """Triton source. Symbols are widened to 64 bits unless `fits_int32` holds or `bits` is 32."""
    roots, facts = _roots(values, _known(ctx)), ctx or Context()
    if bits is None:
        bits = 32 if fits(roots, facts, 32) else 64
    return TritonPrinter(facts, bits, names, prefix, share=share).code(roots)


def fits_int32(values: object, ctx: Context) -> bool:
    """Whether every integer that the printed code computes is proved to fit in 32 bits."""
    return fits(_roots(values, ctx.prover.symbols), ctx, 32)


def fits_int64(values: object, ctx: Context) -> bool:
    """Whether every integer that the printed code computes is proved to fit in 64 bits."""
    return fits(_roots(values, ctx.prover.symbols), ctx, 64)


def to_function(
    values: object, parameters: Iterable[object] | None = None, *, undefined: object = ...
) -> Callable[..., Any]:
    """A fast function that gives the value of an expression, or a tuple for several.

    It takes the `parameters`, by position or by name: by default all symbols, sorted by name.
    Where there is no value it returns `undefined`, or raises if that is not given.
    """
    roots = _roots(values, None)
    symbols: list[Expr] | None = None
    if parameters is not None:
        used = {symbol.name: symbol for root in roots for symbol in symbols_of(root)}
        symbols = [
            used[p] if isinstance(p, str) and p in used else _roots(p, None)[0] for p in parameters
        ]
    return compile_function(roots, symbols, many=_is_many(values), undefined=undefined)
