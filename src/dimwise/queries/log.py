"""Writes questions, each with the facts that bear on it, as a file that `dimwise run` replays."""

import json
import math
import os
from collections.abc import Container
from typing import Any, Final

from dimwise.expr.node import FLOAT, Expr
from dimwise.expr.printer import show
from dimwise.expr.traversal import symbols_of
from dimwise.index.context import Context

_MAX_REMEMBERED: Final = 100_000


def query_of(
    ctx: Context,
    kind: str,
    e: Expr,
    size_like: Container[Expr] = (),
    also: list[Expr] | None = None,
) -> dict[str, Any]:
    """The query of that kind about `e`. It describes the symbols of `also` too."""
    topics = [e] + (also or [])
    axioms = dict.fromkeys([fact for topic in topics for fact in ctx.prover.related_facts(topic)])
    symbols = {symbol.name: symbol for part in [*topics, *axioms] for symbol in symbols_of(part)}
    env: dict[str, Any] = {}
    for name in sorted(symbols):
        symbol = symbols[name]
        low, high = ctx.rough_bounds(symbol)
        no_end = "oo" if symbol.sort == FLOAT else "int_oo"
        info: dict[str, Any] = {"vr": [_finite(low, "-" + no_end), _finite(high, no_end)]}
        hint = _finite(ctx.prover.hints.get(symbol), None)
        if hint is not None:
            info["hint"] = hint
        if symbol.sort == FLOAT:
            info["real"] = True
        if symbol in size_like:
            info["size_like"] = True
        env[name] = info
    return {"kind": kind, "expr": show(e), "env": env, "axioms": [show(fact) for fact in axioms]}


def _finite(number: Any, otherwise: str | None) -> Any:
    return number if number is not None and -math.inf < number < math.inf else otherwise


class QueryLog:
    """Appends queries to a file, without repeats. Threads and processes may share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._written: set[int] = set()
        self._append(b"")  # a bad path fails here, not at the first question

    def record(
        self, ctx: Context, kind: str, e: Expr, size_like: Container[Expr] = (), **keys: Any
    ) -> None:
        """Writes a question in the context as it stands. `keys` are added to the query.

        Expressions among them, such as the `var` and `numel` of a block, are written as text.
        """
        extra = {key: value for key, value in keys.items() if isinstance(value, Expr)}
        query = query_of(ctx, kind, e, size_like, list(extra.values()))
        line = json.dumps({**query, **keys, **{key: show(value) for key, value in extra.items()}})
        if hash(line) not in self._written:
            if len(self._written) >= _MAX_REMEMBERED:
                self._written.clear()
            self._written.add(hash(line))
            self._append(line.encode() + b"\n")

    def _append(self, data: bytes) -> None:
        # One write a line, so that a crash loses nothing and writers do not interleave.
        with open(self.path, "ab") as file:
            file.write(data)
