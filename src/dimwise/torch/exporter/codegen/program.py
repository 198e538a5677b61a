"""Assembles the `ExportedProgram` for a block of IR."""

import copy
import dataclasses
import math
import operator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export import non_strict_utils
from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
from torch._export.passes.replace_set_grad_with_hop_pass import replace_set_grad_with_hop_pass
from torch._export.utils import _name_hoo_subgraph_placeholders
from torch.export import ExportedProgram, _trace
from torch.export import graph_signature as signatures
from torch.utils import _pytree as pytree

import dimwise as dw
from dimwise import Expr
from dimwise.expr.logic import all_of
from dimwise.expr.operators import as_expr
from dimwise.expr.symbols import symbol
from dimwise.torch.domain.model_state import preserve_model_state
from dimwise.torch.domain.shape_spec import solve_for_root
from dimwise.torch.exporter.analysis.aliasing import find_written_views
from dimwise.torch.exporter.analysis.slice_bounds import list_generic_sizes
from dimwise.torch.exporter.codegen.calls import emit_call, enter_modes
from dimwise.torch.exporter.codegen.conditionals import emit_conditional
from dimwise.torch.exporter.codegen.graphs import Build, GraphBuilder
from dimwise.torch.exporter.codegen.loops import emit_loop
from dimwise.torch.exporter.codegen.scalar_tensors import create_scalar_tensor
from dimwise.torch.exporter.ir.arithmetic import compute_expression, compute_violation
from dimwise.torch.exporter.ir.integer_conditions import restate_in_integers
from dimwise.torch.exporter.ir.nodes import Block, Call, Check, Conditional, Loop, Node
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.typical_sizes import (
    find_narrow_sizes,
    find_typical_point,
    list_computed_sizes,
    widen_upper_bound,
)
from dimwise.torch.exporter.tracing.interception import intercept_guards
from dimwise.torch.exporter.tracing.model_errors import silence_fake_errors
from dimwise.torch.exporter.tracing.results import ProgramTemplate
from dimwise.torch.exporter.tracing.symbols import Symbols, create_value_range, use_declared_ranges
from dimwise.torch.exporter.tracing.tracer import Tracer
from dimwise.torch.shape_env import tables

_SYMBOLIC_ARGUMENTS = {
    torch.SymInt: signatures.SymIntArgument,
    torch.SymFloat: signatures.SymFloatArgument,
    torch.SymBool: signatures.SymBoolArgument,
}


def emit_nodes(builder: GraphBuilder, nodes: list[Node]) -> None:
    """Emits `nodes` into `builder`."""
    for modes, group in groupby(nodes, lambda node: node.modes):
        with enter_modes(builder, modes):
            for node in group:
                builder.build.meta = builder.build.meta | node.meta
                if isinstance(node, Call):
                    emit_call(builder, node)
                elif isinstance(node, Check):
                    builder.emit_check(node.predicate, node.message)
                elif isinstance(node, Conditional):
                    emit_conditional(builder, node, emit_nodes)
                elif isinstance(node, Loop):
                    emit_loop(builder, node, emit_nodes)


def freeze_shape_env(symbols: Symbols) -> None:
    """Leaves the ShapeEnv of `symbols` as torch's export does, for the tools that trace it again.

    They guard on every size that may be 1, and then refuse it, unless its range starts at 2.
    """
    for size in symbols.sizes.values():
        node: Any = size.node if isinstance(size, torch.SymInt) else None
        if node is not None and node.expr.is_Symbol and (node.hint or 0) >= 2:
            if tables.get_ranges(symbols.env)[node.expr].lower < 2:
                symbols.env._update_var_to_range(node.expr, create_value_range(2, None))
    symbols.env.frozen = True


class _ProgramBuilder:
    """Builds the outermost graph and its signature."""

    def __init__(
        self, tracer: Tracer, template: ProgramTemplate, block: Block, scope: Scope
    ) -> None:
        """Creates fake inputs for `block`, which `tracer` traced, and which accepts `scope`."""
        self._spec, self._template, self._scope = tracer.spec, template, scope
        example = tracer.spec.example
        point = find_typical_point(scope, list_generic_sizes(block, scope), example) or example
        self._inputs = args, kwargs = tracer.create_inputs(point, is_traced=True)
        self._narrow = find_narrow_sizes(scope, list_computed_sizes(block))
        dims = tracer.spec.build_independent_dims(partial(widen_upper_bound, self._narrow))
        self._mode, *fakes = non_strict_utils.make_fake_inputs(tracer.model, args, kwargs, dims)[:3]
        self._leaves = pytree.tree_leaves(fakes)
        for leaf in filter(torch.is_tensor, pytree.tree_leaves(self._inputs)):
            non_strict_utils._clean_dynamic_markers(leaf)
        self._symbols = symbols = Symbols(self._mode.shape_env, self._leaves, tracer.spec, point)
        for root, bounds in tracer.spec.ranges.items():
            if root not in symbols.sizes:  # the inputs have only, say, `4 * root`
                symbols.create_backed_size(root, bounds)
        symbols.tie_sizes()
        self._builder = GraphBuilder(
            Build(
                symbols,
                scope,
                torch.is_grad_enabled(),
                dict(template.root_meta),
                find_written_views(block.nodes),
            )
        )

    def _add_inputs(self) -> list[Any]:
        """Adds the placeholders, and returns their specs."""
        template, builder, specs, fakes = self._template, self._builder, [], iter(self._leaves)
        program, nodes = template.program, {}
        for original, spec in zip(
            program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
        ):
            node = builder.graph.placeholder(original.name)
            node.target, node.meta = node.name, dict(original.meta)
            node.meta.pop("tensor_meta", None)
            if spec.kind == signatures.InputKind.USER_INPUT:
                node.meta["val"] = next(fakes)
            elif isinstance(example := node.meta["val"], torch.Tensor):
                real = program.state_dict.get(spec.target, program.constants.get(spec.target))
                node.meta["val"] = self._mode.from_tensor(real, static_shapes=True)
                node.meta["val"].requires_grad_(example.requires_grad)
            argument = dataclasses.replace(spec.arg, name=node.name)
            if isinstance(node.meta["val"], torch.SymInt):
                argument = signatures.SymIntArgument(node.name)
            specs.append(dataclasses.replace(spec, arg=argument))
            nodes[original.name] = node
        builder.values.update({value: nodes[name] for value, name in template.input_names.items()})
        return specs

    def _add_sizes(self, checks: list[Expr]) -> Expr:
        """Reads each declared size, and asserts `checks`. Returns all that it has asserted."""
        builder, spec, read = self._builder, self._spec, symbol("size")
        nodes = (
            builder.graph.find_nodes(op="placeholder")[-len(self._leaves) :] if self._leaves else []
        )

        def read_size(axis: Any) -> Any:
            """Returns the node for the dynamic `axis` of an input."""
            node = nodes[axis.leaf_index]
            return node if axis.dim is None else builder.call(aten.sym_size.int, node, axis.dim)

        for root in spec.ranges:
            axis = spec.find_source_axis(root)
            builder.sizes[root] = compute_expression(
                solve_for_root(spec.axes[axis], read), {read: read_size(axis)}, builder.call
            )
        for axis, size in spec.axes.items():
            if len(size.free_symbols) > 1:  # torch checks the others itself
                is_equal = builder.call(operator.eq, read_size(axis), builder.compute_size(size))
                builder.call(
                    aten._assert_scalar.default, is_equal, f"An input's size is not {size}"
                )
        declared = Scope(spec.ranges)
        integer_checks = [restate_in_integers(check, declared) for check in checks]
        build, builder.build = builder.build, dataclasses.replace(builder.build, scope=declared)
        for check, integer_check in zip(checks, integer_checks):
            message = f"This program accepts only sizes with {check}"
            builder.add_node(
                aten._assert_scalar.default,
                (builder.compute_truth(integer_check), message),
                {},
                None,
            )
        builder.build = build
        return all_of(integer_checks)

    def _enforce_checks(self, accepted: Expr, outputs: list[Any]) -> None:
        """Makes the smallest of `outputs` fail unless `accepted`, in runtimes that drop asserts."""
        builder, symbols = self._builder, self._symbols
        tensors = [
            x for x in outputs if isinstance(x, fx.Node) and isinstance(x.meta["val"], torch.Tensor)
        ]
        tensors = [x for x in tensors if x.meta["val"].layout == torch.strided]
        if not tensors:
            return
        errors = []
        if accepted.free_symbols:
            violation = compute_violation(accepted, Scope(self._spec.ranges))
            errors.append(builder.compute_tensor(violation))
        errors += builder.compute_rounding_errors()
        for size in self._narrow:  # An assert would narrow the range again.
            excess = builder.call(operator.sub, builder.sizes[size], self._spec.ranges[size].upper)
            excess = builder.call(torch.sym_max, excess, 0)
            errors.append(create_scalar_tensor(builder.call, excess))

        def rank_output(node: fx.Node) -> tuple[bool, float]:
            """Returns whether the output `node` may be empty, and its element count."""
            sizes: list[Any] = [symbols.read(size) for size in node.meta["val"].shape]
            if any(size is None for size in sizes):
                return True, math.inf
            may_be_empty = not all(self._scope.can_prove(size > 0) for size in sizes)
            return may_be_empty, symbols.evaluate_hint(as_expr(dw.prod(sizes))) or 0

        chosen = min(tensors, key=rank_output)
        outputs[outputs.index(chosen)] = builder.require_zero(chosen, errors)

    def _compute_ranges(self, module: fx.GraphModule) -> dict[Any, Any]:
        """Returns the range of each symbolic input size, and of each data symbol of `module`."""
        symbols = self._symbols
        graphs = [m.graph for m in module.modules() if isinstance(m, fx.GraphModule)]
        bound = [s for g in graphs for n in g.nodes for s in n.meta.get("unbacked_bindings", ())]
        ranges = {original: tables.get_ranges(symbols.env)[original] for original in bound}
        for size in (
            *symbols.sizes.values(),
            *(axis.get_size(self._leaves) for axis in self._spec.axes),
        ):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                expression = symbols.read(size)
                assert expression is not None
                lower, upper = self._scope.compute_bounds(expression)
                if upper is not None and upper != lower:
                    upper = widen_upper_bound(self._narrow, expression, upper)
                ranges[size.node.expr] = create_value_range(lower or 0, upper)
        return ranges

    def build_program(self, block: Block, out_spec: Any, checks: list[Expr]) -> ExportedProgram:
        """Returns the program for `block`, with outputs nested as `out_spec` and entry `checks`."""
        builder, template = self._builder, self._template.program
        input_specs = self._add_inputs()
        with (
            self._mode,
            enable_python_dispatcher(),
            torch.no_grad(),
            _trace._ignore_backend_decomps(),
            torch._guards.tracing(torch._guards.TracingContext(self._mode)),
            intercept_guards(self._symbols, builder.build),
        ):
            accepted = self._add_sizes(checks)
            emit_nodes(builder, block.nodes)
            outputs = [builder.get_argument(result) for result in block.results]
            self._enforce_checks(accepted, outputs)
        builder.graph.output(tuple(outputs))
        builder.remove_dead_nodes()
        output_specs = [
            signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _describe_output(x), None)
            for x in outputs
        ]
        signature = signatures.ExportGraphSignature(input_specs, output_specs)
        wrapped: Any = replace_set_grad_with_hop_pass(
            fx.GraphModule(builder.root, builder.graph), signature
        )
        module, signature = replace_autocast_with_hop_pass(*wrapped)  # type: ignore[assignment]
        _name_hoo_subgraph_placeholders(module)
        ranges = self._compute_ranges(module)
        freeze_shape_env(self._symbols)
        hints = tables.get_hints(self._symbols.env)
        inline_ranges = {
            s: bounds for s, bounds in ranges.items() if s.is_Symbol and s not in hints
        }
        module.meta.update(template.graph_module.meta, inline_constraints=inline_ranges)
        call_graph = copy.deepcopy(template.module_call_graph)
        assert call_graph[0].signature is not None
        call_graph[0].signature.out_spec = out_spec
        program = ExportedProgram(
            module,
            module.graph,
            signature,
            dict(template.state_dict),
            ranges,
            call_graph,
            self._inputs,
            dict(template.constants),
            verifiers=template.verifiers,
        )
        program._guards_code = self._list_maximum_guards()
        return program

    def _list_maximum_guards(self) -> list[str]:
        """Returns torch's guard code for each maximum that the program does not declare."""
        guards = []
        for axis, size in self._spec.axes.items():
            upper = self._scope.compute_bounds(size).upper
            if upper is not None and widen_upper_bound(self._narrow, size, upper) != upper:
                suffix = "" if axis.dim is None else f".size()[{axis.dim}]"
                guards.append(f"L['flat_args'][{axis.leaf_index}]{suffix} <= {upper}")
        return guards


def _describe_output(output: Any) -> Any:
    """Returns the entry of a graph signature for the node or constant `output`."""
    if not isinstance(output, fx.Node):
        return signatures.ConstantArgument("", output)
    return _SYMBOLIC_ARGUMENTS.get(type(output.meta["val"]), signatures.TensorArgument)(output.name)


def generate_program(
    tracer: Tracer, template: ProgramTemplate, block: Block, out_spec: Any, checks: list[Expr]
) -> ExportedProgram:
    """Returns the program for `block`, whose outputs are nested as `out_spec`.

    It has the inputs of `template`, which `tracer` made, and rejects sizes that fail `checks`.
    """
    checks = [*tracer.spec.region.facts, *checks]
    with preserve_model_state(None), use_declared_ranges(), silence_fake_errors():
        builder = _ProgramBuilder(tracer, template, block, Scope(tracer.spec.ranges, checks))
        return builder.build_program(block, out_spec, checks)
