"""Computes the guards that an exported program checks: complete, and with no implied guard.

Remove the replacement of `run_decompositions` when torch keeps a loaded program's guards there.
"""

from typing import Any

from torch._dynamo.source import ConstantSource
from torch.export import exported_program
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from dimwise.expr.node import PARTIAL, Expr
from dimwise.shapes.pruning import prune_guards
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.tracing.operator_preconditions import find_nonzero_size_guards
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.caches import Cache, CacheLifetime
from dimwise.torch.shape_env.facts import is_loaded
from dimwise.torch.shape_env.snapshot import find_shape_env

_REQUIRED_GUARDS: Cache[int, list[Any]] = Cache(
    "an exported program's guards", CacheLifetime.NEW_FACT
)


class _BranchFreePrinter(ShapeGuardPythonPrinter):
    """Prints guards without Python's `min` and `or`, whose tracing would select one operand."""

    def _print_nested_calls(self, function: str, operands: Any) -> str:
        """Returns the text of nested binary calls of `function` over `operands`."""
        first, *rest = operands
        text = str(self._print(first))
        return f"{function}({text}, {self._print_nested_calls(function, rest)})" if rest else text

    def _print_Min(self, expr: Any) -> str:
        """Returns the text of `expr` as calls of `torch.sym_min`."""
        return self._print_nested_calls("torch.sym_min", expr.args)

    def _print_Max(self, expr: Any) -> str:
        """Returns the text of `expr` as calls of `torch.sym_max`."""
        return self._print_nested_calls("torch.sym_max", expr.args)

    def _print_connective(self, expr: Any, eager: str, lazy: str) -> str:
        """Returns the operands of `expr` joined by `eager`, or by `lazy` if one may raise."""
        may_raise = any(not e.args[1].is_number for e in expr.atoms(FloorDiv, Mod, PythonMod))
        return (lazy if may_raise else eager).join(f"({self._print(arg)})" for arg in expr.args)

    def _print_Or(self, expr: Any) -> str:
        """Returns the text of the disjunction `expr`."""
        return self._print_connective(expr, " | ", " or ")

    def _print_And(self, expr: Any) -> str:
        """Returns the text of the conjunction `expr`."""
        return self._print_connective(expr, " & ", " and ")


def _is_checkable(env: Any, guard: Any) -> bool:
    """Returns whether each symbol of `guard` has an input source in `env`, as torch requires."""
    for symbol in guard.free_symbols:
        sources = env.var_to_sources.get(symbol)
        if not sources or "L['self']" in sources[0].name:
            return False
        if any(isinstance(source, ConstantSource) for source in sources):
            return False
    return True


def _compute_required_guards(adapter: ShapeEnvAdapter) -> list[Any]:
    """Returns the checkable guards of `adapter` in sympy form, without those that others imply."""
    guards = [guard.expr for guard in adapter.env.guards]
    guards += map(adapter.write_sympy, adapter.deferred_guards)
    prunable: dict[Expr, None] = {}
    unprunable = []
    # The program accepts a size of 0, whatever sympy assumes.
    lazy_context = adapter.create_context(
        lambda symbol: (None if adapter.get_sympy_minimum(symbol) is None else 0, None)
    )
    for guard in guards:
        if not _is_checkable(adapter.env, guard):
            continue
        cached = adapter.read_sympy(guard)
        if cached is None or cached.has_floats():
            unprunable.append(guard)
        elif cached.node.flags & PARTIAL:  # simplifying could lose the points where it is undefined
            prunable[cached.node] = None
        else:
            prunable[lazy_context.get_context(cached.node).simplify(cached.node)] = None
    kept = prune_guards(lazy_context.get_context(*prunable), list(prunable))
    pruned_count = len(guards) - len(kept) - len(unprunable)
    statistics.guards_avoided += max(0, pruned_count - adapter.pruned_guard_count)
    adapter.pruned_guard_count = max(pruned_count, adapter.pruned_guard_count)
    return [*map(adapter.write_sympy, kept), *unprunable]


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that produce an exported program's guards to `patches`."""
    original = patches.original(exported_program, "_convert_guards_to_code")
    original_decompose = patches.original(exported_program.ExportedProgram, "run_decompositions")

    @patches.replace(exported_program.ExportedProgram)
    def run_decompositions(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the decomposed program, with the guards of a loaded program copied.

        Those exist only as text, which torch drops. `args` and `kwargs` are as in torch's original.
        """
        decomposed = original_decompose(self, *args, **kwargs)
        env = find_shape_env(self.graph_module)
        if env is not None and is_loaded(env):
            decomposed._guards_code = [*dict.fromkeys(self._guards_code + decomposed._guards_code)]
        return decomposed

    @patches.replace(exported_program)
    def _convert_guards_to_code(graph_module: Any) -> Any:
        """Returns the source text of the required guards of `graph_module`.

        torch calls this for each new `ExportedProgram`, so it marks the end of tracing.
        """
        adapter = get_adapter(find_shape_env(graph_module))
        if adapter is None:
            return original(graph_module)
        if adapter.mark_exported():
            for precondition in find_nonzero_size_guards(graph_module.graph):
                adapter.defer_guard(precondition)
        cache = adapter.caches.get_table(_REQUIRED_GUARDS)
        guard_count = len(adapter.env.guards) + len(adapter.deferred_guards)
        if guard_count not in cache:
            cache[guard_count] = _compute_required_guards(adapter)
        sources = adapter.env.var_to_sources
        printer = _BranchFreePrinter(sources, lambda source: source.name, sources)
        return [printer.doprint(guard) for guard in cache[guard_count]]
