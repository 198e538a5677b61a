"""The keys of a query. Others are ignored."""

from typing import Literal

import msgspec


class SymbolInfo(msgspec.Struct, gc=False, omit_defaults=True):
    vr: tuple[int | float | str | None, int | float | str | None] = (None, None)
    hint: int | float | None = None
    real: bool = False
    size_like: bool = False


class Query(msgspec.Struct, gc=False, omit_defaults=True):
    expr: str
    kind: Literal["decide", "bounds", "simplify", "block"] | None = None
    env: dict[str, SymbolInfo] = {}
    axioms: list[str] = []
    loops: dict[str, int | str] = {}
    var: str | None = None
    numel: int | str | None = None
    size_oblivious: bool = False
