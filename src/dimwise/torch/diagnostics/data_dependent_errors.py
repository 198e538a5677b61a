"""Explains a guard on a data-dependent value."""

from contextlib import suppress
from typing import Any

import torch

from dimwise import Context
from dimwise.errors import DimwiseError
from dimwise.expr.node import BOOL, INT, Expr
from dimwise.shapes.error_messages import FormatOptions, advise
from dimwise.torch.diagnostics.fix_suggestions import suggest_conversion_fix
from dimwise.torch.diagnostics.source_lines import (
    SourceLine,
    find_current_line,
    find_stack_line,
    get_source_line,
)
from dimwise.torch.diagnostics.symbol_names import find_symbol_names
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.snapshot import ShapeEnvSnapshot, take_snapshot
from dimwise.torch.source_locations import find_model_frame

_FUNCTION_NAMES = {
    "min": "torch.sym_min",
    "max": "torch.sym_max",
    "where": "torch.sym_ite",
    "not": "torch.sym_not",
    "float": "torch.sym_float",
    "int": "torch.sym_int",
    **{name: f"math.{name}" for name in ("sqrt", "exp", "log", "log2")},
}


def _create_context(snapshot: ShapeEnvSnapshot) -> Context:
    """Returns a context with the ranges, guards and runtime asserts of `snapshot`."""
    context = Context()
    for symbol, traced in snapshot.symbols.items():
        if symbol.sort == INT:
            context.declare(
                symbol, traced.traced_range.lower, traced.traced_range.upper, traced.hint
            )
    for condition in [*snapshot.guards, *snapshot.asserts]:
        if condition.predicate is not None:
            with suppress(DimwiseError):
                context.assume(condition.predicate, check=False)
    return context


def _find_local_names() -> dict[str, str]:
    """Returns source text for each symbol that the model's locals reach, for pasteable advice."""
    found = find_model_frame()
    scalars: dict[str, str] = {}
    dims: dict[str, str] = {}
    for name, value in found.frame.f_locals.items() if found else ():
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            scalars.setdefault(str(value), name)
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            for axis, size in enumerate(value.shape):
                dims.setdefault(str(size), f"{name}.shape[{axis}]")
    return dims | scalars


def _find_creation_line(env: Any, symbol: Any) -> SourceLine | None:
    """Returns the line at which `env` created the unbacked sympy `symbol`, or None."""
    if find_model_frame():
        stack = tables.get_creation_stack(env, symbol)
        return None if stack is None else find_stack_line(stack.summary())
    # Under Dynamo that stack has only torch's frames. Both bounds are first set on creation.
    if not (locations := tables.get_range_locations(env, symbol)):
        return None
    line = get_source_line(locations.lower)
    return line if line == get_source_line(locations.upper) else None


def explain_data_dependence(env: Any, sympy_expression: Any) -> str:
    """Returns a paragraph on why `env` cannot evaluate `sympy_expression`, with checks to add."""
    snapshot = take_snapshot(env)
    expression: Expr = snapshot.reader.read(sympy_expression)
    context, line = _create_context(snapshot), find_current_line()
    names = find_symbol_names(env, snapshot) | _find_local_names()
    options = FormatOptions("torch._check", names, _FUNCTION_NAMES)
    is_predicate = expression.sort == BOOL
    # The local variable that holds the whole predicate, if there is one.
    flag_name = names.get(str(sympy_expression)) if is_predicate else None
    query = (
        f"{'whether' if is_predicate else 'the value of'} {flag_name or options.text(expression)}"
    )
    subject = f"{line}\n  This line" if line else "the trace"
    rows = [f"dimwise: {subject} needs to know {query}, which depends on data."]
    for symbol in expression.free_symbols:
        traced = snapshot.symbols.get(symbol)
        if traced and traced.hint is None and (origin := _find_creation_line(env, traced.original)):
            unnamed = f"{symbol.name} (assign it to a variable to check it)"
            rows.append(f"{flag_name or names.get(symbol.name) or unnamed} comes from {origin}")
    if is_predicate:
        if flag_name:
            rows.append(f"If it is always true, add: torch._check({flag_name})")
            rows.append(f"If it is always false, add: torch._check(torch.sym_not({flag_name}))")
        else:
            rows += advise(context, expression, options).splitlines()
        rows.append("If both outcomes occur, use torch.cond, torch.where or torch.sym_ite.")
    else:
        rows += [fix] if (fix := suggest_conversion_fix(line)) else []
        point = context.prover.find_point(expression >= 1) if expression.sort == INT else None
        if point is not None:
            value = point.value(expression)
            check = options.check_of(expression == value)
            rows.append(f"If it is a constant, such as {value}, add: {check}")
    return "\n  ".join(rows) + "\n\n"
