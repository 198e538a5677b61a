"""Converts `dynamic_shapes` to the solver's variables, and a solution back to `dynamic_shapes`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch._dynamo.source import ConstantSource
from torch.export import Dim

from dimwise import parse
from dimwise.expr.node import EQ, Expr
from dimwise.program.limits import MAX_SIZE
from dimwise.torch.diagnostics.constraints import (
    Constraint,
    collect_constraints,
    substitute_constraints,
)
from dimwise.torch.diagnostics.dim_solver import DimSolver, Variable
from dimwise.torch.domain.declared_dims import (
    DeclaredDim,
    arrange_arguments,
    bind_arguments,
    build_dynamic_shapes,
    match_affine,
    read_dynamic_shapes,
)
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.snapshot import ShapeEnvSnapshot, take_snapshot


class Declaration:
    """The declared dimensions of one call, with a solver variable for each root."""

    def __init__(self, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        """Reads `dynamic_shapes` for the example call `model(*args, **kwargs)`.

        Raises `InputError` if the example contradicts it.
        """
        arguments = bind_arguments(model, args, kwargs)
        self._inputs = arrange_arguments(arguments, dynamic_shapes)
        self.dims = read_dynamic_shapes(arguments, dynamic_shapes)
        self.variables: dict[Expr, Variable] = {}
        self._symbols: dict[str, Expr] = {}
        for dim in self.dims:
            name, (lower, upper), example = dim.root
            symbol = self._symbols.setdefault(name, parse(f"v{len(self.variables)}"))
            upper = MAX_SIZE if upper is None else min(upper, MAX_SIZE)
            self.variables[symbol] = Variable(
                name if dim.is_named else dim.label, example, lower or 0, upper, dim.is_named
            )

    def get_symbol(self, dim: DeclaredDim) -> Expr:
        """Returns the symbol of the variable for the root of `dim`."""
        return self._symbols[dim.root.name]

    def rename_variables(self, names: dict[Expr, str]) -> None:
        """Turns the variable of each symbol in `names` into a named `Dim`."""
        for symbol, name in names.items():
            self.variables[symbol] = replace(self.variables[symbol], name=name, is_named=True)

    def raise_minimums(self, min_size: int) -> None:
        """Makes each variable start at `min_size` or more, or at its example if that is smaller."""
        for symbol, variable in self.variables.items():
            lower = max(variable.lower, min(min_size, variable.example))
            self.variables[symbol] = replace(variable, lower=lower)

    def _map_traced_symbols(self, env: Any, snapshot: ShapeEnvSnapshot) -> dict[Expr, Expr]:
        """Returns each input symbol of `snapshot`, taken from `env`, in terms of the variables."""
        sizes = [(dim, dim.from_root.apply(self.get_symbol(dim))) for dim in self.dims]
        by_source = {dim.source: size for dim, size in sizes}
        for dim, size in sizes:  # strict export identifies the inputs by index
            suffix = "" if dim.axis is None else f".size()[{dim.axis}]"
            by_source.setdefault(f"L['flat_args'][{dim.input_index}]{suffix}", size)
        by_name = {dim.spec.__name__: size for dim, size in sizes if dim.is_named}
        by_source |= {s: by_name[n] for s, n in tables.get_dim_names(env).items() if n in by_name}
        values = {}
        for symbol, traced in snapshot.symbols.items():
            for source in reversed(traced.sources):
                table = self._symbols if isinstance(source, ConstantSource) else by_source
                if source.name in table:
                    values[symbol] = table[source.name]
        return values

    def solve_guards(self, env: Any, extra_constraints: Sequence[Constraint] = ()) -> DimSolver:
        """Returns the solution of the guards in the ShapeEnv `env` and of `extra_constraints`."""
        snapshot = take_snapshot(env)
        values = self._map_traced_symbols(env, snapshot)

        def is_mapped(expression: Expr) -> bool:
            """Returns whether `expression` depends on declared sizes alone."""
            return all(symbol in values for symbol in expression.free_symbols)

        constraints, replacements = [*collect_constraints(snapshot), *extra_constraints], {}
        relation_lines = {
            symbol: line
            for predicate, line in sorted(constraints, key=lambda c: c.predicate.op != EQ)[::-1]
            for symbol in predicate.free_symbols
            if len(predicate.free_symbols) > 1
        }
        for symbol, value in values.items():
            lower, upper = snapshot.symbols[symbol].traced_range
            target = snapshot.symbols[symbol].replacement
            # What torch inferred besides the guards follows from one that relates this size to
            # others, so it gets that guard's line.
            line = relation_lines.get(symbol)
            if lower is not None and lower > 2:
                constraints.append(Constraint(symbol >= lower, line))
            if upper is not None and upper < MAX_SIZE:
                constraints.append(Constraint(symbol <= upper, line))
            if target is not None and is_mapped(target):
                constraints.append(Constraint(symbol == target, line))
                replacements[value] = target.substitute({s: values[s] for s in target.free_symbols})
        mapped_constraints = [c for c in constraints if is_mapped(c.predicate)]
        constraints = substitute_constraints(mapped_constraints, values)
        traced_variables = {symbol for value in values.values() for symbol in value.free_symbols}
        for symbol, variable in self.variables.items():
            if symbol not in traced_variables and variable.example < 2:  # torch specialized it
                constraints.append(Constraint(symbol == variable.example))
        return DimSolver(self.variables, constraints, replacements)

    def build_specs(self, solution: DimSolver) -> list[Any]:
        """Returns the spec that `solution` gives each of `dims`; None for a specialized size."""
        roots = {
            symbol: Dim(variable.name, min=variable.lower, max=variable.finite_upper)
            for symbol, variable in solution.roots.items()
            if variable.is_named
        }
        dims_by_size: dict[Expr, Any] = dict(roots)
        specs: list[Any] = []
        for dim in self.dims:
            symbol = self.get_symbol(dim)
            size = dim.from_root.apply(solution.values[symbol])
            if not size.free_symbols:
                specs.append(None)
            elif not self.variables[symbol].is_named:
                specs.append(dim.spec)
            elif (affine := match_affine(size)) is None or size.free_symbols[0] not in roots:
                specs.append(Dim.DYNAMIC)
            else:
                if size not in dims_by_size:
                    dims_by_size[size] = affine.apply(roots[size.free_symbols[0]])
                specs.append(dims_by_size[size])
        return specs

    def build_shapes(self, specs: list[Any]) -> Any:
        """Returns `dynamic_shapes`, nested as it was given, with one of `specs` for each dim."""
        entries = ((dim.input_index, dim.axis, spec) for dim, spec in zip(self.dims, specs))
        return build_dynamic_shapes(self._inputs, entries)
