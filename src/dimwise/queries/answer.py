"""Builds the context that a query describes, and answers it."""

import math
from typing import Any, Final, final

from dimwise.errors import InputError
from dimwise.expr.logic import at_least, less
from dimwise.expr.node import BOOL, CONST, FLOAT, Expr, constant
from dimwise.expr.operators import integer, truth
from dimwise.expr.printer import show
from dimwise.expr.symbols import OBLIVIOUS_MAX, OBLIVIOUS_MIN, symbol
from dimwise.index.blocks import match_block
from dimwise.index.context import Context
from dimwise.prove.declaration import Declaration
from dimwise.queries.schema import Query
from dimwise.text.parser import parse

_NO_END: Final = {"int_oo": math.inf, "oo": math.inf, "-int_oo": -math.inf, "-oo": -math.inf}
_MAX_REMEMBERED: Final = 2_000_000


@final
class Answerer:
    """Answers each query in a context of its own."""

    def __init__(self) -> None:
        # A log repeats the facts in force with every question.
        self.parsed: dict[str, Expr] = {}
        self.characters = 0
        self.symbols: dict[str, Expr] = {}
        self.floats: dict[str, Expr] = {}

    def parse(self, text: str) -> Expr:
        if self.floats and any(name in text for name in self.floats):
            return parse(text, self.floats)
        e = self.parsed.get(text)
        if e is None:
            e = parse(text, self.symbols)
            self._remember(text)
            self.parsed[text] = e
        return e

    def _remember(self, text: str) -> None:
        self.characters += len(text) + 100
        if self.characters > _MAX_REMEMBERED:
            self.parsed.clear()
            self.symbols.clear()
            self.characters = 0

    def _symbol(self, name: str) -> Expr:
        found = self.symbols.get(name)
        if found is None:
            self._remember(name)
            found = self.symbols[name] = symbol(name)
        return found

    def _end(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        found = _NO_END.get(value)
        if found is not None:
            return found
        e = self.parse(value)
        if e.op != CONST:
            raise InputError(f"the end of a range must be a number, not {value[:80]!r}")
        return e.constant()

    def context(self, query: Query) -> Context:
        ctx = Context()
        prover = ctx.prover
        loops = query.loops
        if query.var is not None and query.numel is not None:
            loops = {**loops, query.var: query.numel}
        self.floats.clear()
        for name, info in query.env.items():
            if name in loops:
                continue
            low, high = self._end(info.vr[0]), self._end(info.vr[1])
            if info.size_like and query.size_oblivious:
                narrow_low = OBLIVIOUS_MIN if low is None else max(low, OBLIVIOUS_MIN)
                narrow_high = OBLIVIOUS_MAX if high is None else min(high, OBLIVIOUS_MAX)
                if narrow_low <= narrow_high:
                    low, high = narrow_low, narrow_high
            if info.real:
                self.floats[name] = ctx.symbol(name, low, high, info.hint, real=True)
                if low == -math.inf and high == math.inf:  # within a range, so not NaN
                    ctx.assume(self.floats[name] <= math.inf, check=False)
            else:
                prover.declare(Declaration(self._symbol(name), low, high, info.hint))
        facts = [truth(self.parse(axiom)) for axiom in query.axioms]
        for name, extent in loops.items():
            count = integer(self.parse(extent)) if isinstance(extent, str) else constant(extent)
            index = ctx.declare(self._symbol(name), 0)
            prover.mark_loop(index, count)
            facts += [at_least(count, 1), less(index, count)]
        prover.assume_lazily(facts)
        return ctx

    def answer(self, query: Query) -> Any:
        """The value of the `answer` key."""
        ctx = self.context(query)
        return self.ask(ctx, self.parse(query.expr), query)

    def ask(self, ctx: Context, e: Expr, query: Query) -> Any:
        kind = query.kind or ("decide" if e.sort == BOOL else "bounds")
        if kind == "decide":
            return ctx.decide(truth(e))
        if kind == "bounds":
            low, high = ctx.bounds(e)
            infinity = "oo" if e.sort == FLOAT else "int_oo"
            return [_spelled(low, "-" + infinity), _spelled(high, infinity)]
        if kind == "simplify":
            return show(ctx.simplify(e))
        if query.var is None or query.numel is None:
            raise InputError("a block query needs `var` and `numel`")
        block = match_block(ctx, e, self._symbol(query.var))
        if block is None:
            return None
        return {
            "dims": [show(dim) for dim in block.dims],
            "strides": [show(stride) for stride in block.strides],
            "offset": show(block.offset),
        }


def _spelled(end: Any, absent: str) -> Any:
    if end is None:
        return absent
    return ("oo" if end > 0 else "-oo") if isinstance(end, float) and math.isinf(end) else end
