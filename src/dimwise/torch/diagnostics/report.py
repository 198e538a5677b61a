"""`report`: describes the sizes that an exported program accepts. A saved one needs no torch."""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from dimwise import Context, Range
from dimwise.errors import ContradictionError, InputError
from dimwise.expr.node import Expr
from dimwise.program import read_program
from dimwise.program.constraints import ProgramConstraints, merge_inequalities
from dimwise.program.graph import Tensor
from dimwise.program.metadata import PathsRecord, read_paths_record
from dimwise.shapes.pruning import prune_guards

_MAX_TIGHTENING_STEPS = 64


@dataclass(frozen=True, repr=False)
class Report:
    """The sizes that a program accepts, named after its `Dim`s, or else as `x.shape[0]`."""

    inputs: dict[str, str]
    """The shape or value of each input."""
    ranges: dict[str, Range]
    """The lower and upper bound of each size."""
    conditions: list[str]
    """The other predicates that the sizes must satisfy."""
    lines: dict[str, str] = field(default_factory=dict)
    """The model's line for a condition, or for a bound such as `n >= 28`, where known."""
    paths: dict[str, list[str]] = field(default_factory=dict)
    """For a program from `dimwise.torch.export`: each path's condition and its branches' lines."""
    raising: dict[str, list[str]] = field(default_factory=dict)
    """The same for the declared sizes at which the model raises."""
    loops: list[str] = field(default_factory=list)
    data_branches: list[str] = field(default_factory=list)
    """The lines of its converted loops, and of its branches on data."""
    has_while_loop: bool = False

    def __repr__(self) -> str:
        """Returns the report as text, with a section for each kind of entry."""

        def format_entry(text: str, keys: list[str]) -> list[str]:
            """Returns a row for `text`, and one for each distinct source line of `keys`."""
            lines = dict.fromkeys(self.lines[key] for key in keys if key in self.lines)
            return [f"  {text}", *(f"      from {line}" for line in lines)]

        rows = ["Inputs", *(f"  {names}: {shape}" for names, shape in _group_inputs(self.inputs))]
        rows.append("Sizes" if self.ranges else "Every size is fixed.")
        for name, (lower, upper) in self.ranges.items():
            text = ("" if lower is None else f"{lower} <= ") + name
            text += "" if upper is None else f" <= {upper}"
            rows += format_entry(text, [f"{name} >= {lower}", f"{name} <= {upper}"])
        rows += ["Conditions"] if self.conditions else []
        for condition in self.conditions:
            rows += format_entry(condition, [condition])
        listed_paths = self.paths if len(self.paths) > 1 else {}
        for title, paths in ("Paths", listed_paths), ("The model raises at", self.raising):
            rows += [title] if paths else []
            seen: set[str] = set()
            for condition, lines in paths.items():
                rows += [f"  {condition}", *(f"      from {x}" for x in lines if x not in seen)]
                seen.update(lines)
        for title, lines in ("Loops", self.loops), ("Branches on data", self.data_branches):
            rows += [title, *(f"  {line}" for line in lines)] if lines else []
        if self.has_while_loop:
            rows.append("The program has a while_loop, which ExecuTorch lacks.")
        return "\n".join(rows)

    def _repr_html_(self) -> str:
        """Returns the report as HTML, for notebooks."""
        rows = [html.escape(row) for row in repr(self).split("\n")]
        return "<pre>" + "\n".join(r if r[:1] == " " else f"<b>{r}</b>" for r in rows) + "</pre>"


def report(program: Any) -> Report:
    """Returns the sizes that `program` accepts. Print the result, or read its fields.

    Args:
        program: An `ExportedProgram`, or the path of a .pt2 file. No code in the file is run.
    """
    graph = read_program(program)
    record = read_paths_record({"custom": graph.custom}) or PathsRecord()
    try:
        return replace(
            _build_report(ProgramConstraints(graph)),
            paths={path.condition: path.lines for path in record.paths},
            raising={path.condition: path.lines for path in record.refused},
            loops=record.loops,
            data_branches=record.data_branches,
            has_while_loop=record.has_while_loop,
        )
    except ContradictionError as error:
        raise InputError(f"the program accepts no sizes: {error}") from None


def _group_inputs(inputs: dict[str, str]) -> list[tuple[str, str]]:
    """Returns `(names, shape)` for each group of `inputs` that differ only in a name's digits."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, shape in inputs.items():
        groups.setdefault((re.sub(r"\d+", "0", name), shape), []).append(name)
    return [
        (
            ", ".join(names) if len(names) < 3 else f"{names[0]} ... {names[-1]} ({len(names)})",
            shape,
        )
        for (_, shape), names in groups.items()
    ]


def _format_input(constraints: ProgramConstraints, value: Any, aliases: dict[Expr, Expr]) -> str:
    """Returns the input `value`, or its shape, with `aliases` and the names in `constraints`."""
    if isinstance(value, Tensor):
        dims = ["?" if n is None else _format_input(constraints, n, aliases) for n in value.sizes]
        return f"[{', '.join(dims)}]"
    if isinstance(value, Expr):
        return constraints.format_expression(_resolve_aliases(value, aliases))
    return repr(value)


def _tighten_bounds(context: Context, symbol: Expr) -> Range:
    """Returns the bounds of `symbol`, moved inward past each value that `context` excludes."""
    bounds = list(context.bounds(symbol))
    for index, step in enumerate((1, -1)):
        for _ in range(_MAX_TIGHTENING_STEPS):
            if (bound := bounds[index]) is None or context.decide(symbol == bound) is not False:
                break
            bounds[index] = bound + step
    return Range(*bounds)


def _find_aliases(constraints: ProgramConstraints, predicates: Iterable[Expr]) -> dict[Expr, Expr]:
    """Returns a representative for each symbol that `predicates` equate with another.

    A symbol that has a `Dim` name in `constraints` is preferred, and then the earliest.
    """
    order = {
        symbol: (not constraints.names[symbol.name].isidentifier(), index)
        for index, symbol in enumerate(constraints.symbols)
    }
    aliases: dict[Expr, Expr] = {}
    for predicate in predicates:
        predicate = _resolve_aliases(predicate, aliases)
        if len(predicate.free_symbols) == 2:
            kept, alias = sorted(predicate.free_symbols, key=order.__getitem__)
            if predicate is (kept == alias):
                aliases = {s: kept if target is alias else target for s, target in aliases.items()}
                aliases[alias] = kept
    return aliases


def _resolve_aliases(expression: Expr, aliases: dict[Expr, Expr]) -> Expr:
    """Returns `expression` with each symbol in `aliases` replaced by its representative."""
    substitution = {s: aliases[s] for s in expression.free_symbols if s in aliases}
    return expression.substitute(substitution) if substitution else expression


def _build_report(constraints: ProgramConstraints) -> Report:
    """Returns the report of the inputs, ranges and conditions in `constraints`, with no paths."""
    declared, symbols, graph = (
        constraints.create_context(),
        constraints.symbols,
        constraints.program,
    )
    guards = merge_inequalities(
        {p: constraints.lines.get(p) for p in constraints.conditions if not declared.proves(p)}
    )
    accepted, aliases = constraints.create_context(list(guards)), _find_aliases(constraints, guards)
    ranges, lines, box = {}, {}, Context()
    for symbol in (symbol for symbol in symbols if symbol not in aliases):
        name = constraints.names[symbol.name]
        lower, upper = ranges[name] = _tighten_bounds(accepted, symbol)
        box.declare(symbol, lower, upper, graph.hints.get(symbol))
        for sign, bound, step in ((">=", lower, -1), ("<=", upper, 1)):
            if bound is not None and bound + step >= 0:
                lines[f"{name} {sign} {bound}"] = constraints.find_rejecting_line(
                    {symbol: bound + step}
                )

    # Ranges of expressions, such as `a + b <= 512`, are conditions too.
    input_ranges = [p for p in constraints.ranges if all(s in symbols for s in p.free_symbols)]
    predicates = {_resolve_aliases(p, aliases): guards.get(p) for p in [*guards, *input_ranges]}
    conditions = []
    for predicate in prune_guards(box, list(predicates)):
        conditions.append(text := constraints.format_expression(box.simplify(predicate)))
        lines[text] = predicates[predicate]
        if not lines[text] and (point := box.witness(~predicate)):
            values = {symbol: point[symbol.name] for symbol in predicate.free_symbols}
            lines[text] = constraints.find_rejecting_line(values)
    conditions += [text for text, guard in constraints.guards.items() if guard is None]
    inputs = {name: _format_input(constraints, x, aliases) for name, x in graph.inputs.items()}
    return Report(inputs, ranges, conditions, {key: line for key, line in lines.items() if line})
