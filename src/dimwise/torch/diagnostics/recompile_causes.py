"""Describes the graphs that `torch.compile` created for a function, and each recompile's cause."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.source import ConstantSource

from dimwise.expr.node import INT, Expr
from dimwise.program.constraints import format_expression
from dimwise.program.graph import format_location
from dimwise.program.guard_parser import SOURCE_PATTERN, format_source
from dimwise.torch.diagnostics.constraints import collect_constraints
from dimwise.torch.diagnostics.error_handling import suppress_diagnostic_errors
from dimwise.torch.diagnostics.recompile_advice import (
    evaluate_source_chain,
    get_integer_advice,
    get_size_advice,
)
from dimwise.torch.shape_env.snapshot import take_snapshot

_MISMATCH_PATTERN = re.compile(
    r"tensor '(.*)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)"
)
_EQUALITY_PATTERN = re.compile(r"(\w+(?:\.\w+|\[[^\]]*\])*) == (-?\d+)")
_MAX_LISTED = 12


@dataclass(frozen=True)
class Recompile:
    """The reason why the latest graph of a function rejected a call."""

    changed: dict[str, tuple[int, int]]
    """Each size in the condition that differs: its traced value, and its value in this call."""
    condition: str
    """The condition that failed; torch's own text if it is not about sizes."""
    line: str | None
    """The line that created the condition, as `file.py:12: text`."""

    def __str__(self) -> str:
        """Returns the changed sizes, the failed condition and its source line."""
        changes = ", ".join(f"{name} went from {a} to {b}" for name, (a, b) in self.changed.items())
        text = (f"{changes}, which fails " if changes else "torch says: ") + self.condition
        return f"{text}\n      {self.line}" if self.line else text


@dataclass(frozen=True)
class CompiledGraph:
    """One compilation of a function."""

    seconds: float
    cause: Recompile | None
    """None for the first graph."""


@dataclass
class CompiledFunction:
    """A function that `torch.compile` compiled, with its graphs in order."""

    name: str
    location: str
    graphs: list[CompiledGraph] = field(default_factory=list)

    def __str__(self) -> str:
        """Returns the totals, and a row for each graph if there are several."""
        count, seconds = len(self.graphs), sum(graph.seconds for graph in self.graphs)
        rows = [f"{self.name} ({self.location}): {count} graph{'s' * (count > 1)}, {seconds:.1f} s"]
        for number, graph in enumerate(self.graphs[:_MAX_LISTED] if count > 1 else [], 1):
            rows.append(f"  {number}. {graph.seconds:.1f} s: {graph.cause or 'the first call'}")
        return "\n".join(rows + [f"  and {count - _MAX_LISTED} more"] * (count > _MAX_LISTED))


class SizeGuards:
    """The guards of one graph on its input sizes. It keeps no torch object alive."""

    def __init__(self, env: Any) -> None:
        """Copies the sources, hints and guards of the input sizes from the ShapeEnv `env`."""
        snapshot = take_snapshot(env)
        self.sources: dict[Expr, str] = {}
        self._hints: dict[Expr, int] = {}
        self._lower_bounds: dict[Expr, int] = {}
        for symbol, traced in snapshot.symbols.items():
            if symbol.sort == INT and traced.sources and traced.hint is not None:
                if not isinstance(traced.sources[0], ConstantSource):
                    self.sources[symbol], self._hints[symbol] = traced.sources[0].name, traced.hint
                    self._lower_bounds[symbol] = min(2, traced.traced_range.lower or 0)
        self._constraints = [
            constraint
            for constraint in collect_constraints(snapshot)
            if all(symbol in self.sources for symbol in constraint.predicate.free_symbols)
        ]

    def find_failure(self, frame: Any) -> Recompile | None:
        """Returns the first guard that the inputs in `frame` fail, or None."""
        values: dict[Expr, int] = {}
        for symbol, source in self.sources.items():
            with suppress_diagnostic_errors():  # the input may have another type now
                value = eval(source, {"L": frame.f_locals, "G": frame.f_globals})  # as torch does
                values |= {symbol: value} if type(value) is int else {}
        names = {symbol.name: format_source(source) for symbol, source in self.sources.items()}
        for predicate, line in self._constraints:
            if all(s in values for s in predicate.free_symbols) and not predicate.evaluate(values):
                differing = [s for s in predicate.free_symbols if values[s] != self._hints[s]]
                changed = {names[s.name]: (self._hints[s], values[s]) for s in differing}
                condition = format_expression(predicate, names)
                return Recompile(changed, condition, str(line) if line else None)
        for symbol, value in values.items():
            if value < self._lower_bounds[symbol] and ".size()" in self.sources[symbol]:
                name = names[symbol.name]
                condition = f"{name} > {value}: torch specializes a size of {value}"
                return Recompile({name: (self._hints[symbol], value)}, condition, None)
        return None


def explain_recompile(reason: str, size_guards: SizeGuards | None, frame: Any) -> Recompile:
    """Returns why the graph with `size_guards` rejected the call in `frame`.

    `reason` is torch's text, such as `0/1: x.size()[0] % 4 == 0  # ...`.
    """
    text = reason.partition(": ")[2].partition("\nUser stack trace")[0].strip()
    condition = text.partition("  #")[0].strip()
    mismatch = _MISMATCH_PATTERN.search(condition)
    if size_guards:
        sources = (SOURCE_PATTERN.sub(r"\1\2", source) for source in size_guards.sources.values())
        has_size = any(re.search(rf"(?<![\w.]){re.escape(s)}(?![\w.])", condition) for s in sources)
        if (mismatch or has_size) and (failure := size_guards.find_failure(frame)):
            return failure
    if mismatch:
        name = f"{mismatch[1]}.shape[{mismatch[2]}]"
        expected, actual = int(mismatch[3]), int(mismatch[4])
        advice = get_size_advice(mismatch[1], evaluate_source_chain(mismatch[1], frame), expected)
        return Recompile({name: (expected, actual)}, f"{name} == {expected}: {advice}", None)
    comment = re.search(r"  # (.*?) *# (\S+):(\d+) in ", text)
    line = format_location(comment[2], comment[3], comment[1]) if comment else None
    if equality := _EQUALITY_PATTERN.fullmatch(condition):
        source, expected = equality[1], int(equality[2])
        if (chain := evaluate_source_chain(source, frame)) and type(chain[-1]) is int:
            advice = get_integer_advice(source, chain)
            return Recompile({source: (expected, chain[-1])}, f"{condition}: {advice}", line)
    return Recompile({}, condition, line)
