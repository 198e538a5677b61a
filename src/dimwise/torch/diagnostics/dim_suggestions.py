"""`suggest_dims`: derives the Dims that a model can be exported with."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.program import read_program
from dimwise.program.constraints import format_expression
from dimwise.program.operator_preconditions import find_unchecked_preconditions
from dimwise.torch.diagnostics.constraints import Constraint, Location
from dimwise.torch.diagnostics.dim_declaration import Declaration
from dimwise.torch.diagnostics.dim_printer import format_dynamic_shapes
from dimwise.torch.diagnostics.dim_solver import DimSolver
from dimwise.torch.domain.declared_dims import bind_arguments
from dimwise.torch.domain.object_inputs import flatten_declared_call, has_object_inputs
from dimwise.torch.install.api import enabled
from dimwise.torch.shape_env.snapshot import find_shape_env
from dimwise.torch.shape_env.tracing_mode import use_declared_minimums

_MAX_LISTED = 2


class SuggestedDims(dict[str, Any], ShapesCollection):
    """`dynamic_shapes` by argument name, which prints as Python.

    Attributes:
        fixed: For each specialized dim, such as `x.shape[1]`, the line that specializes it.
        notes: Those lines, and the ones that constrain the other dims, as sentences.
    """

    def __init__(self, shapes: dict[str, Any], fixed: dict[str, str], notes: list[str]) -> None:
        """Copies the entries of `shapes`, and stores `fixed` and `notes`."""
        dict.__init__(self, shapes)
        self.fixed, self.notes = fixed, notes

    def dynamic_shapes(self, m: Any, args: Any, kwargs: Any = None) -> dict[str, Any]:
        """Returns the entries as a plain dict, ignoring `m`, `args` and `kwargs`.

        torch rejects a subclass of dict, but calls this method of a `ShapesCollection`.
        """
        return dict(self)

    def __repr__(self) -> str:
        """Returns Python source that defines `dynamic_shapes`, with the notes as comments."""
        return "\n".join([format_dynamic_shapes(dict(self)), *(f"# {note}" for note in self.notes)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Writes the `repr` to IPython's `printer`, whatever `cycle` is."""
        printer.text(repr(self))


def suggest_dims(model: Any, args: tuple[Any, ...], kwargs: Any = None) -> SuggestedDims:
    """Returns the widest `dynamic_shapes` with which torch exports `model` on `args` and `kwargs`.

    It traces with every dim dynamic, solves the guards for named Dims, and exports with those to
    confirm them. The Dims cover the path that the example takes; `dimwise.torch.export` covers all.
    They start at 1 or more, unless the example is empty, as a trace proves nothing of size 0.
    If the inputs include objects, the keys are the names of the flat inputs, such as `cache_keys`.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(args, tuple):
        raise InputError(
            "model must be a torch.nn.Module and args a tuple of example inputs, "
            f"not {type(model).__name__} and {type(args).__name__}"
        )
    if has_object_inputs(args, kwargs):
        call = flatten_declared_call(model, args, kwargs)
        return suggest_dims(call.module, call.example)
    auto_shapes = _tree_map_with_path(
        lambda _, x: dict.fromkeys(range(x.dim()), Dim.AUTO) if torch.is_tensor(x) else None,
        bind_arguments(model, args, kwargs),
    )
    with enabled():
        program, min_size = _export_from_smallest_size(model, args, kwargs, auto_shapes)
        declaration = Declaration(model, args, kwargs, auto_shapes)
        declaration.raise_minimums(min_size)
        declaration.rename_variables(_generate_names(declaration))
        env = find_shape_env(program.graph_module)
        preconditions = [
            Constraint(predicate, node.line)
            for predicate, node in find_unchecked_preconditions(read_program(program).graph)
        ]
        solution = declaration.solve_guards(env or ShapeEnv(), preconditions)
        solution.exclude_small_sizes()
        specs = declaration.build_specs(solution)
        notes: list[str] = []
        try:
            torch.export.export(model, args, kwargs, dynamic_shapes=declaration.build_shapes(specs))
        except torch._dynamo.exc.UserError:
            specs = [spec and Dim.AUTO for spec in specs]
            notes.append("torch rejects named Dims for this model, and infers the ranges itself.")
    fixed, reasons = _format_reasons(declaration, solution)
    return SuggestedDims(declaration.build_shapes(specs), fixed, notes + reasons)


def _export_from_smallest_size(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, int]:
    """Exports `model` on `args` and `kwargs` with `dynamic_shapes`; also returns a minimum size.

    The program's guards describe the model from that size on. It is 1, unless the model can only
    be traced with torch's assumption that each size is at least 2.
    """
    with suppress(Exception), use_declared_minimums():
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes), 1
    return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes), 2


def _generate_names(declaration: Declaration) -> dict[Expr, str]:
    """Returns a unique `Dim` name for each variable of `declaration`.

    The first is `batch`, or `length` for a vector. The others join the last identifier of the
    input's path and the axis, as in `mask_1`.
    """
    dims = declaration.dims
    names: dict[Expr, str] = {}
    used_names: set[str] = set()
    for dim in dims:
        identifier = re.findall(r"[^\W\d]\w*", dim.label.rpartition(".shape")[0])[-1]
        name = stem = f"{identifier}_{dim.axis}" if names else "batch"
        while name in used_names:
            name = f"{stem}_{dim.input_index}" if name == stem else f"{name}_"
        names[declaration.get_symbol(dim)] = name
        used_names.add(name)
    if dims and sum(dim.input_index == dims[0].input_index for dim in dims) == 1:
        names[declaration.get_symbol(dims[0])] = "length"
    return names


def _format_reasons(
    declaration: Declaration, solution: DimSolver
) -> tuple[dict[str, str], list[str]]:
    """Returns `fixed` and `notes` of a `SuggestedDims`, for the `solution` of `declaration`."""
    names = {s.name: v.name for s, v in (declaration.variables | solution.roots).items()}
    fixed: dict[str, str] = {}
    labels_by_value: dict[Expr, dict[Location, list[str]]] = {}
    constraint_lines: dict[Expr, Location] = {}
    for dim in declaration.dims:
        symbol = declaration.get_symbol(dim)
        value, reasons = solution.values[symbol], solution.reasons.get(symbol, [])
        if not value.free_symbols:
            line = next((reason.line for reason in reversed(reasons) if reason.line), None)
            fixed[dim.label] = str(line or "the example")
            labels_by_value.setdefault(value, {}).setdefault(line, []).append(dim.label)
        else:
            # A relation between two sizes is omitted, as the Dims themselves show it.
            constraint_lines |= {p: at for p, at in reasons if at and len(p.free_symbols) != 2}
    notes = []
    for value, labels_by_line in labels_by_value.items():
        for line, labels in labels_by_line.items():
            more = f" and {len(labels) - _MAX_LISTED} more" if len(labels) > _MAX_LISTED else ""
            cause = line or "torch, as it is 0 or 1 in the example"
            notes.append(f"{', '.join(labels[:_MAX_LISTED])}{more}: fixed at {value} by {cause}")
    constraint_lines |= {predicate: line for predicate, line in solution.remaining if line}
    return fixed, notes + [
        f"{format_expression(predicate, names)}: needed by {line}"
        for predicate, line in constraint_lines.items()
    ]
