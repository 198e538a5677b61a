"""Explains why torch rejected declared sizes, and what to declare or change."""

import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from dimwise.expr.node import Expr
from dimwise.program.constraints import format_expression
from dimwise.program.limits import MAX_SIZE
from dimwise.torch.diagnostics.constraints import Constraint, Location, collect_constraints
from dimwise.torch.diagnostics.dim_declaration import Declaration
from dimwise.torch.diagnostics.dim_printer import format_dim_constructor, format_dynamic_shapes
from dimwise.torch.diagnostics.dim_solver import DimSolver, Variable, create_context
from dimwise.torch.diagnostics.fix_suggestions import suggest_source_fix
from dimwise.torch.diagnostics.source_lines import SourceLine
from dimwise.torch.diagnostics.symbol_names import find_symbol_names
from dimwise.torch.domain.declared_dims import split_dim
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.snapshot import take_snapshot

_FIXES_HEADING = "Suggested fixes:"
_SMALL_EXAMPLE_FIX = "torch specializes a size that is 0 or 1 in the example. Use a larger example."
_MAX_LISTED = 5


def _format_causes(
    variables: Mapping[Expr, Variable], solution: DimSolver, violated: list[Expr]
) -> list[str]:
    """Returns a paragraph for each line that excludes values of the `violated` `variables`.

    A reason in `solution` is omitted if it excludes no value that earlier ones admit.
    """
    context, declared_context = create_context(variables), create_context(variables)
    names = {symbol.name: variable.name for symbol, variable in variables.items()}
    reasons = [(c, symbol) for symbol in violated for c in solution.reasons.get(symbol, ())]
    failures: dict[Location, list[str]] = {}
    fixes: dict[tuple[Location, str], None] = {}
    for (predicate, line), symbol in sorted(reasons, key=lambda pair: _get_sort_key(pair[0])):
        if len(predicate.free_symbols) > 1 and not variables[symbol].is_named:
            continue  # torch may unify such dims
        # Rewrite the roots that the solver introduced, such as `_n` for `n = 4 * _n`.
        while new_roots := [s for s in predicate.free_symbols if s not in variables]:
            predicate = predicate.substitute({s: solution.introduced[s] for s in new_roots})
        if (point := context.witness(~predicate)) is None:
            continue
        context.assume(predicate, check=False)
        sizes = ", ".join(f"{names[s.name]}={point[s.name]}" for s in predicate.free_symbols)
        condition = format_expression(declared_context.simplify(predicate), names)
        failures.setdefault(line, []).append(f"{condition}, which fails at {sizes}.")
        is_specialized = not solution.values[symbol].free_symbols
        if line is None and is_specialized and variables[symbol].example < 2:
            fixes[line, _SMALL_EXAMPLE_FIX] = None
        elif isinstance(line, SourceLine):
            if fix := suggest_source_fix(line, is_specialization=is_specialized):
                fixes[line, fix] = None
    paragraphs = []
    for line, (first, *others) in list(failures.items())[:_MAX_LISTED]:
        subject = f"{line}\n  This line" if line else "the trace"
        rows = [f"dimwise: {subject} needs {first}"]
        rows += [f"It also needs {other}" for other in others[: _MAX_LISTED - 1]]
        paragraphs.append("\n  ".join(rows + [fix for at, fix in fixes if at == line]))
    if len(failures) > _MAX_LISTED:
        paragraphs.append("dimwise: further lines have conditions too.")
    return paragraphs


def _get_sort_key(constraint: Constraint) -> tuple[bool, bool]:
    """Returns a key that sorts a `constraint` on several sizes before the bounds that it implies.

    Constraints with no source line come last.
    """
    return constraint.line is None, len(constraint.predicate.free_symbols) == 1


def find_violated_dims(declaration: Declaration, solution: DimSolver) -> list[Expr]:
    """Returns the variables of `declaration` that torch rejects, given `solution`.

    These are the named Dims that lose values, and each `Dim.DYNAMIC` that is specialized.
    """
    violated: dict[Expr, None] = {}
    for dim in declaration.dims:
        symbol = declaration.get_symbol(dim)
        before, value = declaration.variables[symbol], solution.values[symbol]
        if not dim.is_named:
            is_violated = dim.spec.type == Dim.DYNAMIC.type and not value.free_symbols
        elif value is symbol:
            after = solution.roots[symbol]
            is_violated = (after.traced_lower, after.upper) != (before.traced_lower, before.upper)
        else:
            is_violated = True
        if is_violated:
            violated[symbol] = None
    return list(violated)


def explain_export_error(
    message: str, env: Any, model: Any, args: Any, kwargs: Any, shapes: Any
) -> str:
    """Returns torch's `message` with the causes and with `dynamic_shapes` that would export.

    `env` is the ShapeEnv of the export of `model` with `args`, `kwargs` and `shapes`. The suggested
    fixes stay last, because programs parse them to the end; wrong ones are replaced.
    """
    declaration = Declaration(model, args, kwargs, shapes)
    solution = declaration.solve_guards(env)
    violated = find_violated_dims(declaration, solution)
    if not (causes := _format_causes(declaration.variables, solution, violated)):
        return message
    specs = declaration.build_specs(solution)
    code = textwrap.indent(format_dynamic_shapes(declaration.build_shapes(specs)), "    ")
    details = "\n".join([*causes, "dimwise: with the model as it is, these shapes export:", code])
    summary, _, fixes = message.partition(_FIXES_HEADING)
    try:
        refined = Declaration(
            model, args, kwargs, refine_dynamic_shapes_from_suggested_fixes(message, shapes)
        )
        are_fixes_valid = not find_violated_dims(refined, refined.solve_guards(env))
        are_fixes_valid &= len(refined.variables) >= len(solution.roots)
    except Exception:  # torch has no fixes, or cannot apply its own
        are_fixes_valid = False
    if not are_fixes_valid:
        fixes = "".join(f"\n  {fix}" for fix in _format_fixes(declaration, specs))
    return f"{summary.rstrip()}\n\n{details}\n" + (f"\n{_FIXES_HEADING}{fixes}" if fixes else "")


def _format_fixes(declaration: Declaration, specs: list[Any]) -> list[str]:
    """Returns the changes from the named Dims of `declaration` to `specs`, in torch's syntax."""
    ranges, relations = {}, {}
    named = [(dim, spec) for dim, spec in zip(declaration.dims, specs) if dim.is_named]
    declared_roots = {format_dim_constructor(split_dim(dim.spec)[0]) for dim, _ in named}
    for dim, spec in named:
        if spec is None:
            relations[dim.root.name] = str(dim.root.example)
        elif isinstance(spec, Dim):
            root, _ = split_dim(spec)
            if format_dim_constructor(root) not in declared_roots:
                ranges[root.__name__] = format_dim_constructor(root, "'")
            if spec.__name__ != dim.spec.__name__:
                relations[dim.spec.__name__] = spec.__name__
    return [f"{name} = {text}" for name, text in (ranges | relations).items()]


def explain_marked_dims(env: Any, placeholders: Any, contexts: Any) -> str:
    """Returns the lines whose guards in `env` violate `mark_dynamic`.

    `placeholders` are the graph's inputs, and `contexts` their symbolic contexts.
    """
    snapshot = take_snapshot(env)
    names = find_symbol_names(env, snapshot)
    symbols = {traced.original: symbol for symbol, traced in snapshot.symbols.items()}
    variables: dict[Expr, Variable] = {}
    ranged_symbols: set[Expr] = set()
    for tensor, context in zip(placeholders, contexts or ()):
        marks = getattr(context, "constraint_sizes", None) or ()
        for size, mark in zip(tensor.shape if isinstance(tensor, torch.Tensor) else (), marks):
            symbol = symbols.get(size.node._expr) if isinstance(size, torch.SymInt) else None
            if symbol is None or mark is None or mark.warn_only:
                continue
            lower, upper = 0, MAX_SIZE
            if tables.has_declared_range(mark):
                lower, upper = int(max(mark.vr.lower, 0)), int(min(mark.vr.upper, MAX_SIZE))
                ranged_symbols.add(symbol)
            name, example = names.get(symbol.name, symbol.name), snapshot.symbols[symbol].hint or 0
            variables[symbol] = Variable(name, example, lower, upper)
    constraints = [
        constraint
        for constraint in collect_constraints(snapshot)
        if all(symbol in variables for symbol in constraint.predicate.free_symbols)
    ]
    solution = DimSolver(variables, constraints, {})
    violated = [s for s in variables if s in ranged_symbols or not solution.values[s].free_symbols]
    return "".join(f"\n{cause}" for cause in _format_causes(variables, solution, violated))
