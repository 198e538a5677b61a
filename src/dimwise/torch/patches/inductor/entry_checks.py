"""Makes an AOTInductor package check, on entry, the conditions that it was compiled under.

torch checks none: where a guard fails, the package returns whatever the traced path computes.
Remove this patch when torch's packages check their guards by default.
"""

import json
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._inductor import compile_fx, debug
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V
from torch.export import exported_program

from dimwise.expr.node import NE
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.facts import is_loaded


def _find_input_sizes(graph: Any) -> Iterator[tuple[Any, str, str]]:
    """Yields each symbolic input size of `graph`, with its C++ accessor and its display name."""
    for index, node in enumerate(graph.module.graph.find_nodes(op="placeholder")):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and node.target in graph.graph_inputs:
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    yield (
                        size.node._expr,
                        f"{node.target}.sizes()[{dim}]",
                        f"input{index}.size({dim})",
                    )
        elif isinstance(value, torch.SymInt) and node.target in graph.graph_inputs:
            yield value.node._expr, node.target, f"input{index}"


def _find_conditions(adapter: ShapeEnvAdapter, symbols: Any) -> Iterator[Any]:
    """Yields, as sympy predicates, the bounds of `symbols` and the guards of `adapter`."""
    for symbol in symbols:
        if (cached := adapter.read_sympy(symbol)) is not None:
            lower, upper = adapter.get_enforced_bounds(cached.node)
            if lower is not None and lower > 0:
                yield sympy.Ge(symbol, lower, evaluate=False)
            if upper is not None and upper < 2**63:
                yield sympy.Le(symbol, upper, evaluate=False)
    for index, guard in enumerate(tables.get_guards(adapter.env)):
        cached = adapter.read_sympy(guard.expr)
        # Lowering guards on `a != b` to skip a fast path. The general code is correct either way.
        if index not in adapter.post_export_guard_indices or cached is None or cached.node.op != NE:
            yield guard.expr
    yield from map(adapter.write_sympy, adapter.deferred_guards)


def _generate_checks(adapter: ShapeEnvAdapter, graph: Any) -> Iterator[str]:
    """Yields a C++ statement for each condition of `adapter` on the input sizes of `graph`."""
    accessors: dict[Any, Any] = {}
    names: dict[Any, Any] = {}
    conditions = []
    for size, accessor, name in _find_input_sizes(graph):
        if size.is_Symbol and size not in accessors:
            accessors[size], names[size] = sympy.Symbol(accessor, integer=True), sympy.Symbol(name)
        else:  # a size that is an expression in other sizes
            actual_size = sympy.Dummy(integer=True)
            accessors[actual_size], names[actual_size] = (
                sympy.Symbol(accessor, integer=True),
                sympy.Symbol(name),
            )
            conditions.append(sympy.Eq(actual_size, size, evaluate=False))
    for value in graph.graph_inputs.values():  # torch solves for the root of a derived Dim
        for size in value.get_size() if hasattr(value, "get_size") else ():
            accessors = {symbol: symbol for symbol in size.free_symbols} | accessors
    for condition in dict.fromkeys([*_find_conditions(adapter, accessors), *conditions]):
        if not condition.free_symbols <= accessors.keys():
            condition = adapter.env.replace(condition)
        if condition.free_symbols and condition.free_symbols <= accessors.keys():
            with sympy.evaluate(False):
                cpp_condition, text = (
                    cexpr(condition.xreplace(accessors)),
                    str(condition.xreplace(names)),
                )
            message = json.dumps(f"this AOTInductor package was compiled for sizes with {text}")
            yield f"if (!({cpp_condition})) {{ throw std::runtime_error({message}); }}"


def _restore_guards(module: Any, adapter: ShapeEnvAdapter) -> None:
    """Adds the guards of the loaded `module` to `adapter`.

    A loaded program has its guards only as Python code, which this runs on symbolic inputs.
    """
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    with adapter.restore_guards():
        module._guards_fn(*inputs)


def register_patches(patches: PatchSet) -> None:
    """Adds the patches that collect the guards and generate the entry checks to `patches`."""
    original_inputs = patches.original(CppWrapperCpu, "codegen_inputs")
    original_compile = patches.original(compile_fx, "compile_fx_aot")
    original_aot = patches.original(torch._inductor, "aot_compile")
    original_package = patches.original(debug, "aot_inductor_minifier_wrapper")
    get_shape_env = patches.original(exported_program, "_get_shape_env")

    @patches.replace(debug)
    def aot_inductor_minifier_wrapper(
        func: Any, exported_program: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Restores the guards of a loaded `exported_program` before `func` compiles it."""
        adapter = get_adapter(get_shape_env(exported_program.graph_module))
        if adapter is not None and is_loaded(adapter.env) and exported_program._guards_code:
            if hasattr(module := exported_program.module(), "_guards_fn"):
                _restore_guards(module, adapter)
        return original_package(func, exported_program, *args, **kwargs)

    @patches.replace(torch._inductor)
    def aot_compile(gm: Any, *args: Any, **kwargs: Any) -> Any:
        """Restores the guards of a loaded module `gm` before compiling it."""
        adapter = get_adapter(get_shape_env(gm)) if hasattr(gm, "_guards_fn") else None
        if adapter is not None and is_loaded(adapter.env):
            _restore_guards(gm, adapter)
        return original_aot(gm, *args, **kwargs)

    @patches.replace(compile_fx)
    def compile_fx_aot(model_: Any, *args: Any, **kwargs: Any) -> Any:
        """Marks the end of export in the adapter of `model_` before lowering it."""
        if (adapter := get_adapter(get_shape_env(model_))) is not None:
            adapter.mark_exported()
        return original_compile(model_, *args, **kwargs)

    @patches.replace(CppWrapperCpu)
    def codegen_inputs(self: Any) -> None:
        """Also writes the entry checks, in the top-level graph of an AOTInductor package."""
        original_inputs(self)
        graph = V.graph
        is_entry = graph.aot_mode and not graph.is_const_graph and not hasattr(graph, "parent")
        adapter = get_adapter(graph.sizevars.shape_env) if is_entry else None
        if adapter is not None:
            self.prefix.writelines([*_generate_checks(adapter, graph)])
