"""What a symbol stands for. The kind is a field of the symbol, and never read from its name."""

from collections.abc import Iterable
from enum import IntEnum

from dimwise.errors import SortError
from dimwise.expr.node import SYMBOL, Expr
from dimwise.expr.operators import as_expr
from dimwise.expr.printer import brief
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import symbols_of


class SymbolKind(IntEnum):
    """Pickles store these numbers, so they never change. A plain symbol has kind 0."""

    SIZE = 1
    UNBACKED_INT = 2
    FLOAT = 3
    UNBACKED_FLOAT = 4
    TMP = 5
    INDIRECT = 6
    PRECOMPUTED_SIZE = 7
    INDEX = 8
    REDUCTION_INDEX = 9
    TEMPLATE_INDEX = 10
    XBLOCK = 11
    YBLOCK = 12
    VIEW = 13

    @property
    def prefix(self) -> str:
        return _PREFIXES[self]


_PREFIXES = {
    SymbolKind.SIZE: "s",
    SymbolKind.UNBACKED_INT: "u",
    SymbolKind.FLOAT: "zf",
    SymbolKind.UNBACKED_FLOAT: "zuf",
    SymbolKind.TMP: "tmp",
    SymbolKind.INDIRECT: "indirect",
    SymbolKind.PRECOMPUTED_SIZE: "ps",
    SymbolKind.INDEX: "i",
    SymbolKind.REDUCTION_INDEX: "r",
    SymbolKind.TEMPLATE_INDEX: "idx",
    SymbolKind.XBLOCK: "x",
    SymbolKind.YBLOCK: "y",
    SymbolKind.VIEW: "view",
}
_FLOATS = (SymbolKind.FLOAT, SymbolKind.UNBACKED_FLOAT)
type Kinds = SymbolKind | Iterable[SymbolKind]


def make_symbol(kind: SymbolKind, name: int | str) -> Expr:
    """A symbol of that kind. A number is put after the kind's prefix, as in `u3`."""
    if not isinstance(kind, SymbolKind):
        raise SortError(f"expected a dw.SymbolKind, not {kind!r}")
    text = name if isinstance(name, str) else f"{_PREFIXES[kind]}{name}"
    return symbol(text, real=kind in _FLOATS, kind=int(kind))


def symbol_is_type(value: object, kinds: Kinds) -> bool:
    """Whether a symbol is of that kind, or of one of those kinds."""
    e = as_expr(value)
    if e.op != SYMBOL:
        raise SortError(f"{brief(e)} is not a symbol; free_symbol_is_type takes any expression")
    return free_symbol_is_type(e, kinds)


def free_symbol_is_type(value: object, kinds: Kinds) -> bool:
    """Whether any symbol in an expression is of that kind, or of one of those kinds."""
    wanted = {SymbolKind(kind) for kind in (kinds if isinstance(kinds, Iterable) else [kinds])}
    return any(inner.kind in wanted for inner in symbols_of(as_expr(value)))
