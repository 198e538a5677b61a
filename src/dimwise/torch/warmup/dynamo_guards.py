"""Finds the compiled frames that a call runs, and parses Dynamo's guards on their sizes."""

import ast
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch._dynamo import eval_frame
from torch._dynamo.utils import orig_code_map
from torch.utils import _pytree as pytree

import dimwise as dw
from dimwise import DimwiseError, Expr
from dimwise.expr.node import EQ
from dimwise.expr.operators import as_expr
from dimwise.program.guard_parser import GuardSource, find_sources, parse_guard
from dimwise.torch.domain.memory_layout import MemoryLayout
from dimwise.torch.domain.shape_spec import DynamicAxis, DynamicShapeSpec, Inputs
from dimwise.torch.domain.size_set import Point, evaluate_at_point
from dimwise.torch.domain.worklist import Guard
from dimwise.torch.install.patch_set import UnsupportedTorchError
from dimwise.torch.source_locations import is_model_file, walk_frames

_GUARD_LINE = re.compile(r"\+- (?!\w*Manager\b)(\w+): (.*?)(?:\s+# (.*))?$", re.M)
_TENSOR_CHECK = re.compile(
    r"check_tensor\((.*?), \w+, DispatchKeySet.*size=(\[.*\]), stride=(\[.*\])\)"
)
_SOURCE_LOCATION = re.compile(r"(.*?)\s+# \S*?([^/\s]+:\d+) in ")
_VALUE_GUARD_KINDS = ("LAMBDA_GUARD", "EQUALS_MATCH", "SYMBOLIC_SHAPE_GUARD")
_SIZE_INDEPENDENT_KINDS = """AUTOGRAD_SAVED_TENSORS_HOOKS COMPLEX_IS_NAN DEFAULT_DEVICE
DICT_CONTAINS DICT_LENGTH DICT_VERSION DIMENSION_DYNAMIC_MARKING_GUARD DISPATCH_KEY_SET_MATCH
DUAL_LEVEL_MATCH FAKE_SCRIPT_TYPE_MATCH FALSE_MATCH FLOAT_IS_NAN GLOBAL_STATE ID_MATCH
LENGTH_CHECK MAPPING_KEYS_MATCH
NONE_MATCH NOT_NONE NO_HASATTR NO_TENSOR_ALIASING OBJECT_ALIASING ORDERED_DICT_ORDER_MATCH
RANGE_ITERATOR_MATCH SET_CONTAINS STORAGE_OVERLAPPING TORCH_FUNCTION_MODE_STACK TRUE_MATCH
TUPLE_ITERATOR_LEN TYPE_MATCH""".split()


@dataclass
class CompiledFrame:
    """One compiled frame, with its variables at entry."""

    cache_entry: Any
    variables: dict[str, Any]
    argument_tensors: list[torch.Tensor]
    is_whole_call: bool
    """Whether no eager code of the caller runs around it or after it."""


def record_compiled_frames(call: Callable[[], object]) -> list[CompiledFrame]:
    """Runs `call`, and returns each compiled frame that it entered."""
    frames: list[CompiledFrame] = []
    outermost = sys._getframe()

    def record_frame(frame: FrameType, event: str, _: Any) -> None:
        """Records `frame` if the profiler's `event` is a call of compiled code."""
        if event != "call" or frame.f_code not in orig_code_map:
            return
        entries = eval_frame._debug_get_cache_entry_list(orig_code_map[frame.f_code])
        has_graph_break = any(name.startswith("__resume_at") for name in frame.f_code.co_names)
        stack = itertools.takewhile(lambda caller: caller is not outermost, walk_frames())
        callers = [caller.f_code.co_filename for caller in stack if caller is not frame]
        is_whole_call = not has_graph_break and not any(map(is_model_file, callers))
        local_variables = {
            n: x.copy() if type(x) in (dict, list) else x for n, x in frame.f_locals.items()
        }
        variables = {"L": local_variables, "G": frame.f_globals}
        arguments = [x for n, x in frame.f_locals.items() if n not in frame.f_code.co_freevars]
        tensors = [
            leaf
            for leaf in pytree.tree_leaves(arguments)
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, torch.nn.Parameter)
        ]
        frames.extend(
            CompiledFrame(entry, variables, tensors, is_whole_call)
            for entry in entries
            if entry.code is frame.f_code
        )

    eval_frame.skip_code(record_frame.__code__)
    previous_profiler = sys.getprofile()
    try:
        sys.setprofile(record_frame)
        call()
    finally:
        sys.setprofile(previous_profiler)
    return frames


class InputInteger(int):
    """An integer in an input object, which carries its `expression` in the declared sizes."""

    expression: Expr

    def __new__(cls, value: int, expression: Expr) -> Self:
        """Returns `value` with `expression`."""
        integer = super().__new__(cls, value)
        integer.expression = expression
        return integer


class TensorExpressions(NamedTuple):
    """The geometry of an input tensor in terms of the declared sizes."""

    shape: list[Expr]
    strides: list[Expr]
    storage_offset: Expr


class InputExpressions(NamedTuple):
    """The inputs of one call in terms of the declared sizes."""

    tensors: dict[int, TensorExpressions]
    """By the `id` of the tensor."""
    integers: list[Expr]
    """The dynamic integers that can be recognized only by their values."""


def get_shape_expressions(spec: DynamicShapeSpec, index: int, tensor: Any) -> list[Expr]:
    """Returns the shape of `tensor`, which is the leaf `index` of `spec`, as expressions."""
    sizes = enumerate(tensor.shape)
    return [spec.axes.get(DynamicAxis(index, dim), as_expr(size)) for dim, size in sizes]


def describe_dense_inputs(spec: DynamicShapeSpec, inputs: Inputs) -> InputExpressions:
    """Returns `inputs`, whose tensors are dense, in terms of the sizes of `spec`."""
    tensors = {}
    for index, leaf in enumerate(pytree.tree_leaves(inputs)):
        if isinstance(leaf, torch.Tensor):
            shape = get_shape_expressions(spec, index, leaf)
            is_ordered = leaf.layout != torch.strided or leaf.is_contiguous()
            layout = MemoryLayout(tuple(range(leaf.dim()) if is_ordered else leaf.dim_order()))
            strides = list(map(as_expr, layout.compute_strides(shape, 0, dw.max)))
            offset = as_expr(leaf.storage_offset() if leaf.layout == torch.strided else 0)
            tensors[id(leaf)] = TensorExpressions(shape, strides, offset)
    return InputExpressions(tensors, [e for axis, e in spec.axes.items() if axis.dim is None])


class GuardReader:
    """Reads the guards of a frame that was called with the declared inputs themselves."""

    def __init__(self, frame: CompiledFrame, inputs: InputExpressions, point: Point) -> None:
        """Prepares to read `frame`, which received `inputs` at the sizes `point`."""
        self._frame, self._inputs, self._point = frame, inputs, point

    def read_guards(self) -> list[Guard] | None:
        """Returns the guards on the declared sizes, or None if they are unknown.

        They are unknown if one cannot be parsed, is of an unknown kind, or is on a tensor that
        eager code, such as a hook, computed from the inputs.

        Raises `UnsupportedTorchError` if the text has no guard line at all. Dynamo guards the
        global state of every frame, so that means a new format, not an unguarded graph.
        """
        lines = _GUARD_LINE.findall(str(self._frame.cache_entry.guard_manager))
        if not lines:
            raise UnsupportedTorchError(
                f"warm_up cannot parse the text of Dynamo's guards in torch {torch.__version__}"
            )
        if any(id(tensor) not in self._inputs.tensors for tensor in self._frame.argument_tensors):
            return None
        guards: list[Guard] = []
        for kind, code, comment in lines:
            match = _SOURCE_LOCATION.match(comment)
            location = f"{match[2]}: {match[1]}" if match else ""
            if match := _TENSOR_CHECK.match(code):
                conditions = [
                    f"{match[1]}.{name}()[{dim}] == {value}"
                    for name, values in (("size", match[2]), ("stride", match[3]))
                    for dim, value in enumerate(ast.literal_eval(values))
                    if value is not None
                ]
            elif kind in _VALUE_GUARD_KINDS or any(s.tensor_property for s in find_sources(code)):
                conditions = [code]
            elif kind in _SIZE_INDEPENDENT_KINDS:
                continue
            else:
                return None
            try:
                parsed = [(p, text) for text in conditions for p in self._parse_predicates(text)]
            except DimwiseError:
                return None
            guards += [_create_guard(predicate, text, location) for predicate, text in parsed]
        return guards

    def _parse_predicates(self, code: str) -> Iterator[Expr]:
        """Yields each predicate on the declared sizes that the guard text `code` may stand for."""
        candidates = {source: self._resolve_source(source) for source in find_sources(code)}
        if not any(e.free_symbols for values in candidates.values() for e in values):
            return
        resolved = {source: values for source, values in candidates.items() if values}
        for choice in itertools.product(*resolved.values()):
            yield parse_guard(code, dict(zip(resolved, choice)))  # raises if a source is unresolved

    def _evaluate_source(self, text: str) -> Any:
        """Returns the value of the source `text` in the frame, or None if it has none."""
        try:
            return eval(text, dict(self._frame.variables))
        except Exception:  # a variable that the frame does not have, and so no input
            return None

    def _resolve_source(self, source: GuardSource) -> list[Expr]:
        """Returns the expressions that `source` may be. Integers of equal value are ambiguous."""
        base = source.base.removesuffix(".storage_offset()")
        if base != source.text and (
            tensor := self._inputs.tensors.get(id(self._evaluate_source(base)))
        ):
            values = {"size": tensor.shape, "stride": tensor.strides, None: [tensor.storage_offset]}
            return [values[source.tensor_property][source.dim]]
        if isinstance(value := self._evaluate_source(source.text), InputInteger):
            return [value.expression]
        if type(value) is not int:
            return []
        integers = dict.fromkeys([] if source.tensor_property else self._inputs.integers)
        matches = [e for e in integers if evaluate_at_point(e, self._point) == value]
        return matches if len(matches) == 1 else [as_expr(value), *matches]


def _create_guard(predicate: Expr, code: str, location: str) -> Guard:
    """Returns the guard `predicate`, parsed from `code` at `location`, with any size it fixes."""
    is_zero_or_one = code.endswith(("== 0", "== 1"))  # torch always specializes these
    is_specialization = predicate.op == EQ and predicate.const >= 2 and not is_zero_or_one
    return Guard(predicate, location, predicate.args[0] if is_specialization else None)
