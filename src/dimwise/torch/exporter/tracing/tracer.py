"""Drives `torch.export.export` so that one trace covers every declared size."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch._export import non_strict_utils
from torch.export import ExportedProgram, _trace
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.expr.node import SYMBOL
from dimwise.expr.symbols import symbol
from dimwise.torch.domain.model_state import StateSnapshot, preserve_model_state
from dimwise.torch.domain.shape_spec import DynamicShapeSpec, Inputs, solve_for_root
from dimwise.torch.domain.size_set import Point, format_point
from dimwise.torch.domain.worklist import Uncovered
from dimwise.torch.exporter.analysis.aliasing import Storages, list_written_values
from dimwise.torch.exporter.analysis.portability import is_portable_call
from dimwise.torch.exporter.analysis.slice_bounds import list_generic_sizes
from dimwise.torch.exporter.ir.arithmetic import compute_expression
from dimwise.torch.exporter.ir.nodes import walk_nodes
from dimwise.torch.exporter.ir.rewriting import aten
from dimwise.torch.exporter.ir.typical_sizes import (
    find_narrow_sizes,
    find_typical_point,
    list_computed_sizes,
)
from dimwise.torch.exporter.tracing.checkpoints import log_memos
from dimwise.torch.exporter.tracing.conversion import Converter
from dimwise.torch.exporter.tracing.interception import intercept_guards
from dimwise.torch.exporter.tracing.model_errors import (
    TRACING_ERRORS,
    get_failing_line,
    is_tensor_error,
    record_errors,
    silence_fake_errors,
    summarize_error,
)
from dimwise.torch.exporter.tracing.observers import Observer
from dimwise.torch.exporter.tracing.plan import JoinPlan
from dimwise.torch.exporter.tracing.python_values import emulate_python_numbers
from dimwise.torch.exporter.tracing.recorder import Recorder
from dimwise.torch.exporter.tracing.recurrent_layers import trace_recurrent_layers
from dimwise.torch.exporter.tracing.results import Exploration, ProgramTemplate, TracedPath
from dimwise.torch.exporter.tracing.runtime import active_state
from dimwise.torch.exporter.tracing.state import TraceState, UnsupportedControlFlowError
from dimwise.torch.exporter.tracing.symbols import Symbols, apply_function, use_declared_ranges
from dimwise.torch.exporter.tracing.whole_model import ModelSearch
from dimwise.torch.install.scopes import patch_in_scope
from dimwise.torch.shape_env.proxies import pre_dispatch_modes

type MakeInputs = Callable[..., Any]
MAX_TRACES = 64
_CONSTANT_INDEX = "dimwise_constant_index"
_fixup_key: Any = _trace._fixup_key
_strip_root: Any = _trace._strip_root


def create_inputs(
    spec: DynamicShapeSpec, point: Point, make_inputs: MakeInputs | None, *, is_traced: bool = False
) -> Inputs:
    """Returns the inputs at `point`, from `make_inputs` or else from `spec.generate_inputs`."""
    if make_inputs is None:
        return spec.generate_inputs(point, is_traced=is_traced)
    return spec.validate_inputs(make_inputs(**point), point)


class _NoTemplate(Exception):
    """Leaves `torch.export.export` when its program is not needed."""


class _Session:
    """One call of `torch.export.export`, whose one call of the model becomes a search."""

    def __init__(self, tracer: Tracer, point: Point, *, is_exhaustive: bool) -> None:
        """Prepares to trace the model of `tracer` at `point`, and if `is_exhaustive` elsewhere."""
        self._tracer, self._point, self._is_exhaustive = tracer, point, is_exhaustive
        self._base = point
        self._symbols: Any = None
        self._recorder: Any = None
        self._assigned_buffers: dict[str, str] = {}
        self.found = Exploration()
        self.search: Any = None
        self.paths: list[TracedPath] = []

    def run_export(self) -> None:
        """Sets `paths`, and the template of `found` if one of them is complete."""
        tracer, spec = self._tracer, self._tracer.spec
        # torch makes a constant of a size of 0, so the symbols are created elsewhere.
        base = self._point
        if min(base.values(), default=1) < 1:
            base = spec.region.find_extreme_point(preferred_minimum=2) or base
        self._base = base
        args, kwargs = tracer.create_inputs(base, is_traced=True)

        def make_fake_inputs(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """Returns the fake inputs from `original`, whose symbols it reads."""
            mode, fake_args, fake_kwargs, *_ = result = original(*args, **kwargs)
            self._symbols = Symbols(
                mode.shape_env, pytree.tree_leaves((fake_args, fake_kwargs)), spec, base
            )
            self._symbols.tie_sizes()
            return result

        def create_functional_call(
            original: Callable[..., Any], /, wrapper: Any, *args: Any, **kwargs: Any
        ) -> Any:
            """Returns what `original` does for torch's `wrapper`, whose `forward` is the search."""
            if hasattr(wrapper, "_export_root") and self.search is None:
                wrapper.forward = partial(self._search_model, wrapper.forward)
            return original(wrapper, *args, **kwargs)

        def register_hook(
            original: Callable[..., Any], /, model: Any, assigned: dict[str, str]
        ) -> Any:
            """Returns the hook from `original` that fills `assigned` for `model`."""
            self._assigned_buffers = assigned
            return original(model, assigned)

        with (
            preserve_model_state(tracer.model, shared=True),
            use_declared_ranges(),
            silence_fake_errors(),
            patch_in_scope(_trace, "make_fake_inputs", lambda f: partial(make_fake_inputs, f)),
            patch_in_scope(
                _trace, "create_functional_call", lambda f: partial(create_functional_call, f)
            ),
            patch_in_scope(
                _trace, "register_buffer_assignment_hook", lambda f: partial(register_hook, f)
            ),
            # A guard is the condition of a path here, and violates nothing.
            patch_in_scope(
                _trace, "produce_guards_and_solve_constraints", lambda _: lambda **_: None
            ),
        ):
            try:
                program = torch.export.export(
                    tracer.model,
                    args,
                    kwargs,
                    dynamic_shapes=spec.build_independent_dims(),
                    **tracer.options,
                )
            except _NoTemplate:
                return
            finally:  # torch removes its markers from the inputs only if it succeeds.
                for leaf in pytree.tree_leaves((args, kwargs)):
                    if isinstance(leaf, torch.Tensor):
                        non_strict_utils._clean_dynamic_markers(leaf)
        self.found.template = self._read_template(program)

    def _search_model(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Replaces torch's `forward`, and returns flat outputs for `args` and `kwargs`."""
        tracer, symbols, spec = self._tracer, self._symbols, self._tracer.spec
        self._recorder = recorder = Recorder(pre_dispatch_modes[0].tracer, symbols)
        state = TraceState(spec, symbols, recorder, tracer.plan, tracer.max_traces)
        if tracer.is_converting:
            state.convert_frame = tracer.converter.convert_frame
        observer = Observer(state)
        state.watch_stack = observer.watch_stack

        def call_model() -> tuple[Any, Any]:
            """Returns the flat outputs of one call, and the structure that torch stores."""
            return forward(*args, **kwargs), inspect.getclosurevars(forward).nonlocals["out_spec"]

        def record_error(error: Exception) -> None:
            """Records `error`, which has reached the model."""
            if state.runs and is_tensor_error(error):
                state.runs[-1].caught_errors.append((symbols.point, error))

        with ExitStack() as stack:
            stack.callback(tracer.converter.restore_functions)
            for manager in (
                symbols.exit_stack,
                active_state.set(state),
                intercept_guards(symbols, state),
                emulate_python_numbers(),
                trace_recurrent_layers(),
                log_memos(state),
                observer.observe_trace(),
                record_errors(record_error),
            ):
                stack.enter_context(manager)
            leaves, size = pytree.tree_leaves((args, kwargs)), symbol("size")
            for root in spec.ranges.keys() - symbols.sizes.keys():
                axis = spec.find_source_axis(root)
                symbols.sizes[root] = compute_expression(
                    solve_for_root(spec.axes[axis], size),
                    {size: axis.get_size(leaves)},
                    apply_function,
                )
            self.search = search = ModelSearch(state, tracer.model, (args, kwargs), call_model)
            self.paths = search.explore_model(self._point, is_exhaustive=self._is_exhaustive)
            self.found.tying_equations = state.tying_equations
            if self.paths[0].error is not None or state.tying_equations or not tracer.needs_program:
                raise _NoTemplate
            if search.run_count == 1 and self._is_plain(self.paths[0]):
                self.found.plain_symbols = symbols
                return search.outputs
            search.search.restore_start()
        self._empty_graph()
        return (None,) * len(search.outputs)

    def _is_plain(self, path: TracedPath) -> bool:
        """Returns whether torch's own program for the only run, `path`, serves every size."""
        spec, scope = self._tracer.spec, self.search.search.checkpoint.scope
        if (
            path.guards
            or path.block is None
            or spec.inferable_roots
            or scope.facts
            or self._base != self._point
        ):
            return False
        if any(size.op != SYMBOL for size in spec.axes.values()):
            return False
        sizes = list_computed_sizes(path.block)
        is_typical = (
            not find_narrow_sizes(scope, sizes)
            and all(is_portable_call(node, scope) for node in path.block.nodes)
            and find_typical_point(scope, list_generic_sizes(path.block, scope), path.point)
            == path.point
        )
        return is_typical or bool(self._tracer.options.get("preserve_module_call_signature"))

    def _empty_graph(self) -> None:
        """Leaves in torch's graph only the inputs, and a use of each constant to lift."""
        graph, constants = self._recorder.tracer.graph, self._recorder.constants
        self._assigned_buffers.clear()
        kept = set(constants.values())
        for node in reversed(graph.nodes):
            if node.op != "placeholder" and node not in kept:
                graph.erase_node(node)
        for index, node in enumerate(constants.values()):
            use = graph.call_function(aten.alias.default, (node,))
            use.meta.update({"val": None, "nn_module_stack": {}, _CONSTANT_INDEX: index})

    def _read_template(self, program: ExportedProgram) -> ProgramTemplate:
        """Returns the template for torch's `program`, and gives the IR torch's module names."""
        specs = program.graph_signature.input_specs
        names = [
            s.arg.name
            for s in specs
            if s.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.USER_INPUT)
        ]
        input_names = {
            value: name
            for value, name in zip(self._recorder.placeholders, names)
            if value is not None
        }
        constants = list(self._recorder.constants)
        for node in program.graph.nodes:
            if _CONSTANT_INDEX in node.meta:
                input_names[constants[node.meta[_CONSTANT_INDEX]]] = node.args[0].name
        kind = type(self._tracer.model)
        root_stack = {"L__self__": ("", f"{kind.__module__}.{kind.__qualname__}")}
        if self.found.plain_symbols is not None:
            return ProgramTemplate(program, input_names, {})
        metas = {
            id(n.meta): n.meta for p in self.paths if p.block for n in walk_nodes(p.block.nodes)
        }
        for meta in metas.values():
            if "nn_module_stack" in meta:
                entries = meta["nn_module_stack"].items()
                meta["nn_module_stack"] = {
                    _fixup_key(k): (_strip_root(v[0]), v[1]) for k, v in entries
                } or root_stack
        return ProgramTemplate(program, input_names, {"nn_module_stack": root_stack})


@dataclass
class Tracer:
    """Traces `model` over `spec`, with `options` for `torch.export.export`."""

    model: torch.nn.Module
    spec: DynamicShapeSpec
    make_inputs: MakeInputs | None = None
    options: dict[str, Any] = field(default_factory=dict)
    max_traces: int = MAX_TRACES
    is_converting: bool = True
    """Whether branches are joined where they end. Otherwise each is a path through the model."""
    needs_program: bool = True
    plan: JoinPlan = field(default_factory=JoinPlan)
    converter: Converter = field(default_factory=Converter)
    mutated_parameters: set[str] = field(default_factory=set)
    """The names of the parameters that a trace has written in place."""

    def create_inputs(self, point: Point, *, is_traced: bool = False) -> Inputs:
        """Returns the inputs at `point`. With `is_traced`, large ones stay uninitialized."""
        return create_inputs(self.spec, point, self.make_inputs, is_traced=is_traced)

    def preserve_state(self) -> AbstractContextManager[StateSnapshot]:
        """Returns a block that undoes real calls of the model, and of programs with its weights."""
        parameters = map(self.model.get_parameter, self.mutated_parameters)
        return preserve_model_state(self.model, values=True, shared=True, parameters=parameters)

    def _run_eager(self, point: Point) -> list[Exception | None]:
        """Returns the errors that reach the real model at `point`, and then its own or None."""
        errors: list[Exception | None] = []
        args, kwargs = self.create_inputs(
            {root.name: point[root.name] for root in self.spec.ranges}
        )
        with self.preserve_state(), torch.no_grad(), record_errors(errors.append):
            try:
                self.model(*args, **kwargs)
            except Exception as error:
                return [*errors, error]
        return [*errors, None]

    def _is_refusal(self, path: TracedPath) -> bool:
        """Returns whether eager confirms that the model raises in `path`, whose trace does."""
        error = path.error
        if not isinstance(error, Exception) or isinstance(error, TRACING_ERRORS):
            return False
        scope = self.spec.region.create_subset(path.condition)
        for point in dict.fromkeys(
            tuple(p.items()) for p in (path.point, scope.find_extreme_point()) if p
        ):
            if (eager_error := self._run_eager(dict(point))[-1]) is None:
                return False  # torch's shape rule is stricter than its kernel
            is_same = get_failing_line(eager_error) == get_failing_line(error) and type(
                eager_error
            ) is type(error)
            if not (is_same or is_tensor_error(error)):
                return False
        return True

    def _confirm_caught_errors(self, path: TracedPath) -> None:
        """Fails `path` if the model caught an error in it that eager does not raise."""
        for point, error in path.caught_errors:
            if get_failing_line(error) not in {
                get_failing_line(e) for e in self._run_eager(point) if e
            }:
                path.error = UnsupportedControlFlowError(
                    f"the model catches an error at {get_failing_line(error)} that eager does not "
                    f"raise for the generated inputs: {summarize_error(error)}"
                )
                path.error.__cause__ = error
                return

    def _is_static(self, root: Expr) -> bool:
        """Returns whether eager raises when `root` is next to its example value.

        If it does not, only tracing specializes `root`. Sizes that equal `root` in the example may
        be tied to it, so they are also changed together.
        """
        example = self.spec.example
        value = example[root.name]
        groups = [{root.name}, {name for name in example if example[name] == value}]
        points = [example | dict.fromkeys(g, value + step) for g in groups for step in (1, -1)]
        for index, point in enumerate(points):
            region = self.spec.region.create_subset(*(s == point[s.name] for s in self.spec.ranges))
            if (
                point not in points[:index]
                and not region.is_empty
                and self._run_eager(point)[-1] is None
            ):
                return False
        return True

    def _tie_sizes(self, equations: list[Expr]) -> None:
        """Eliminates the `Dim.AUTO` sizes that the operators' `equations` determine."""
        changes: list[dict[Expr, Expr]] = []
        for equation in equations:
            for change in changes:
                equation = equation.substitute(change)
            changes.append(self.spec.infer_root(equation, self._is_static))
            self.plan.untied_equations.add(equation)

    def find_refusal(self, point: Point) -> TracedPath | None:
        """Returns the path at `point` if the model raises there, and else None."""
        session = _Session(self, point, is_exhaustive=False)
        session.run_export()
        return session.paths[0] if self._is_refusal(session.paths[0]) else None

    def explore_sizes(self) -> Exploration:
        """Returns the paths that cover the declared sizes. Raises if the example fails."""
        while True:
            session = _Session(self, dict(self.spec.example), is_exhaustive=True)
            session.run_export()
            if not session.found.tying_equations:
                break
            self._tie_sizes(session.found.tying_equations)
        found, search = session.found, session.search.search
        self._find_mutated_parameters(found, session.paths)
        for path in session.paths:
            self._confirm_caught_errors(path)
            if path.error is not None and path is session.paths[0]:
                self._raise_example_error(path, path.error)
            self._classify_path(path, found)
        found.reasons += [search.reason] * bool(search.reason)
        if search.uncovered and not found.reasons:
            found.reasons.append("the engine could not prove that no size is left")
        found.uncovered += search.uncovered
        found.reasons += [
            f"the loop at {line} is not converted, as {why}"
            for (_, line), why in self.plan.unrolled_loops.items()
            if found.uncovered
        ]
        session.search.join_paths(found)
        return found

    def _raise_example_error(self, path: TracedPath, error: BaseException) -> NoReturn:
        """Raises `error` of the example's `path`, with the branch on data that it follows."""
        if not path.data_branch or isinstance(error, TRACING_ERRORS) or self._is_refusal(path):
            raise error
        raise UnsupportedControlFlowError(
            f"one arm of the branch on data at {path.data_branch} cannot be traced: "
            f"{summarize_error(error)}, at {get_failing_line(error)}"
        ) from error

    def _find_mutated_parameters(self, found: Exploration, paths: list[TracedPath]) -> None:
        """Records the parameters that `paths`, whose template `found` has, write in place."""
        if found.template is not None:
            names, parameters = (
                found.template.input_names,
                found.template.program.graph_signature.inputs_to_parameters,
            )
            nodes = [node for path in paths if path.block for node in path.block.nodes]
            storages = Storages(nodes)
            written = {
                names.get(storages.find_base(value), "") for _, value in list_written_values(nodes)
            }
            self.mutated_parameters |= {parameters[name] for name in written if name in parameters}

    def _classify_path(self, path: TracedPath, found: Exploration) -> None:
        """Adds `path` to the paths, the refusals or the uncovered sizes of `found`."""
        if path.error is None:
            found.paths.append(path)
        elif self._is_refusal(path):
            found.refusals.append(path)
        else:
            found.uncovered.append(
                Uncovered(path.condition, path.point, get_failing_line(path.error))
            )
            if found.cause is None:
                found.cause = path.error
                summary = summarize_error(path.error)
                found.reasons.append(
                    f"torch cannot trace it at {format_point(path.point)} ({summary})"
                )
