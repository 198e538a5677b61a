"""Detects when a model can tell the result of a join from the tensor that eager would have there.

The two have the same values. They may differ in identity, in Python attributes and in strides. A
join whose result is observed in one of these ways moves outward, past the observation.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from operator import mul
from types import CodeType, FrameType
from typing import Any

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from dimwise.torch.exporter.tracing import identity_tests
from dimwise.torch.exporter.tracing.builtins import get_eager_type
from dimwise.torch.exporter.tracing.heap import is_model_attribute
from dimwise.torch.exporter.tracing.model_errors import (
    TRACING_ERRORS,
    mark_untraced_error,
    repeat_failing_call,
)
from dimwise.torch.exporter.tracing.monitoring import monitor_events
from dimwise.torch.exporter.tracing.recorder import is_in_operator
from dimwise.torch.exporter.tracing.runtime import join_items
from dimwise.torch.exporter.tracing.sequences import SymbolicList, is_symbolic_list
from dimwise.torch.exporter.tracing.state import Restart, TraceState, UnsupportedControlFlowError
from dimwise.torch.install.scopes import get_caller_frame, patch_in_scope
from dimwise.torch.source_locations import (
    format_source_line,
    is_model_file,
    walk_frames,
    walk_model_frames,
)

_LAYOUT_READERS = frozenset("is_contiguous stride dim_order requires_grad".split())
_STORAGE_READERS = frozenset(
    """storage_offset data_ptr untyped_storage storage is_set_to _base _is_view _version is_leaf
    grad grad_fn as_strided as_strided_scatter""".split()
)
_METADATA_WRITERS = frozenset(
    """as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_ __set__""".split()
)
_MODE_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
_INSTRUCTION, _CALL = sys.monitoring.events.INSTRUCTION, sys.monitoring.events.CALL
_FORWARDING_FILES = (__file__, get_caller_frame.__code__.co_filename)
_FORWARDING_FUNCTIONS = ("__torch_function__", "handle_torch_function")


def _is_called_by_model(name: str) -> bool:
    """Returns whether the model, and not torch, made the current call of the function `name`."""
    codes = (frame.f_code for frame in walk_frames())
    forwarding_names = (name, *_FORWARDING_FUNCTIONS)
    caller = next(
        c
        for c in codes
        if c.co_name not in forwarding_names and c.co_filename not in _FORWARDING_FILES
    )
    return is_model_file(caller.co_filename)


def _get_function_name(function: Any) -> str:
    """Returns the name of the torch `function`, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return (
        getattr(function.__self__, "__name__", "") if name == "__get__" else name.partition(".")[0]
    )


class Observer:
    """Watches the calls and identity tests of one trace."""

    def __init__(self, state: TraceState) -> None:
        """Watches the trace of `state`."""
        self._state, self._tool_id = state, 0

    def _subscribe_code(self, code: CodeType, event: int) -> None:
        """Adds `event` to the monitored events of `code`."""
        events = sys.monitoring.get_local_events(self._tool_id, code)
        sys.monitoring.set_local_events(self._tool_id, code, events | event)

    def _check_type_call(self, code: CodeType, _offset: int, callee: Any, operand: Any) -> Any:
        """Converts `code` if its call of `callee` on `operand` asks for a symbolic value's type."""
        if callee is not type:
            return sys.monitoring.DISABLE
        state, frame = self._state, sys._getframe(2)
        if get_eager_type(operand) is NotImplemented or state.restart_depth is not None:
            return None
        if state.runs and not is_in_operator():
            if not state.convert_frame(frame):
                line = format_source_line(code.co_filename, frame.f_lineno)
                raise UnsupportedControlFlowError(f"{line} calls type() on a symbolic value")
            state.request_restart(0)
        return None

    # Identity

    def _watch_frame(self, frame: FrameType) -> None:
        """Subscribes to the identity tests in the code of `frame`."""
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in sys.stdlib_module_names and identity_tests.find_identity_tests(code):
            self._subscribe_code(code, _INSTRUCTION)

    def watch_stack(self) -> None:
        """Subscribes to the identity tests of the model's running functions."""
        for frame in walk_model_frames():
            self._watch_frame(frame)

    def _check_instruction(self, code: CodeType, offset: int) -> Any:
        """Handles the instruction at `offset` of `code`, which is about to run."""
        if offset not in (operands := identity_tests.find_identity_tests(code)):
            return sys.monitoring.DISABLE
        if self._state.copies and self._state.runs:
            operand = identity_tests.resolve_operand(operands[offset], sys._getframe(2))
            self._state.reject_joins(self._state.find_copy_sites(operand))
        return None

    def _check_start(self, code: CodeType, _offset: int) -> Any:
        """Handles the start of a call of `code`."""
        is_hash = code is torch.Tensor.__hash__.__code__
        if not (is_hash or is_model_file(code.co_filename)):
            return sys.monitoring.DISABLE
        frame: Any = sys._getframe(2)
        if is_hash:
            if is_model_file(frame.f_back.f_code.co_filename):
                self._state.reject_joins(self._state.find_copy_sites(frame.f_locals["self"]))
            return None
        if frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
            return sys.monitoring.DISABLE
        for run in self._state.runs:
            run.heap.add_function(code, frame.f_globals)
        if "type" in code.co_names:
            self._subscribe_code(code, _CALL)
        if self._state.copies:
            self._watch_frame(frame)
        return None

    def _check_attribute(self, tensor: Any, name: str) -> None:
        """Handles the assignment of the attribute `name`, which a copy of `tensor` lacks."""
        if self._state.copies and is_model_attribute(name):
            self._state.reject_joins(self._state.find_copy_sites(tensor))

    # Calls

    def _find_layout_site(self, tensor: Any) -> Any:
        """Returns the join on whose arm the strides of `tensor` depend, or None."""
        state = self._state
        if not state.recorder.uncertain_layouts or not isinstance(tensor, torch.Tensor):
            return None
        return state.recorder.uncertain_layouts.get(state.recorder.find_value(tensor))  # type: ignore[arg-type]

    def _check_operand(self, name: str, operand: Any) -> None:
        """Handles a call of the torch function `name` on the tensor `operand`, before it runs."""
        state = self._state
        if name in _LAYOUT_READERS or name in _STORAGE_READERS or name in _METADATA_WRITERS:
            sites = {self._find_layout_site(operand)} - {None}
            if name not in _LAYOUT_READERS:
                sites.update(state.find_copy_sites(operand))
            if sites and _is_called_by_model(name):
                state.reject_joins(sites)
        if name in _METADATA_WRITERS:
            with disable_proxy_modes_tracing():
                alias, requires_grad = operand.detach(), operand.requires_grad

            def restore_metadata() -> None:
                """Gives the operand its earlier shape, strides and flag."""
                with (
                    disable_proxy_modes_tracing(),
                    torch._C.DisableTorchFunction(),
                    torch.no_grad(),
                    state.suspend_guards(),
                ):
                    operand.as_strided_(alias.shape, alias.stride(), alias.storage_offset())
                    if operand.is_leaf:
                        operand.requires_grad_(requires_grad)

            state.reshaped_tensors.append(operand)
            state.undo_log.append(restore_metadata)

    def _check_result(self, name: str, operand: Any, result: Any) -> Any:
        """Returns what the model gets for `result`, which `name` gave for `operand`."""
        if (
            name not in ("contiguous", "view", "view_as")
            or (site := self._find_layout_site(operand)) is None
        ):
            return result
        if name == "contiguous":  # torch would record nothing
            return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(operand))
        # A view that only splits dimensions is valid for all strides.
        read = self._state.symbols.read
        counts = [set(accumulate(map(read, x.shape), mul)) for x in (operand, result)]
        if not all(
            any(self._state.scope.can_prove_equal(a, b) for b in counts[1]) or a == 1
            for a in counts[0]
        ):
            self._state.reject_joins([site])
        return result

    def _call_function(
        self, call: Callable[..., Any], function: Any, args: Any, kwargs: Any
    ) -> Any:
        """Returns `call(args, kwargs)`, which is the model's call of the torch `function`."""
        state, name = self._state, _get_function_name(function)
        if (
            state.restart_depth is not None
            and not state.is_unwinding
            and name not in _MODE_SWITCHES
        ):
            state.is_unwinding = True
            raise Restart
        if any(type(arg) is SymbolicList for arg in (*args, *kwargs.values())):
            if function is torch.stack or function in _CONCATENATIONS:
                options = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
                items = options.pop("tensors") if "tensors" in options else args[0]
                return join_items(state, function, items, *args[1:], **options)
            args, kwargs = pytree.tree_map_only(
                SymbolicList, lambda items: items.kind(items), (args, kwargs), is_symbolic_list
            )
        operand = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if operand is not None:
            self._check_operand(name, operand)
        state.write_count += name.endswith("_") and (
            name[-2] != "_" or name.startswith(("__i", "__set"))
        )
        try:
            result = call(args, kwargs)
        except Exception as error:
            state.recorder.drop_failed_call()
            if not isinstance(error, TRACING_ERRORS):
                repeat_failing_call(function, args, kwargs)
                mark_untraced_error(error, args, kwargs)
            raise
        if not is_in_operator():
            state.recorder.adopt_result(result)
        return result if operand is None else self._check_result(name, operand, result)

    @contextmanager
    def observe_trace(self) -> Iterator[None]:
        """Watches the model within the block."""

        def wrap_handler(original: Callable[..., Any]) -> Callable[..., Any]:
            """Returns torch's handler `original`, called through `_call_function`."""

            def handle_call(
                mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                """Returns the result of `func` for `args` and `kwargs`."""
                if not self._state.runs or torch.compiler.is_dynamo_compiling():
                    return original(mode, func, types, args, kwargs)
                return self._call_function(
                    lambda a, k: original(mode, func, types, a, k), func, args, kwargs or {}
                )

            return handle_call

        def wrap_setattr(original: Callable[..., Any]) -> Callable[..., Any]:
            """Returns the fake tensors' `original` method, with `_check_attribute`."""

            def set_attribute(tensor: Any, name: str, value: Any) -> None:
                """Sets the attribute `name` of `tensor` to `value`."""
                if is_model_file(get_caller_frame().f_code.co_filename):
                    self._check_attribute(tensor, name)
                original(tensor, name, value)

            return set_attribute

        local_callbacks: Any = {_INSTRUCTION: self._check_instruction, _CALL: self._check_type_call}
        with (
            patch_in_scope(FakeTensor, "__setattr__", wrap_setattr),
            patch_in_scope(_NonStrictTorchFunctionHandler, "__torch_function__", wrap_handler),
            monitor_events({sys.monitoring.events.PY_START: self._check_start}),
            monitor_events(local_callbacks, is_global=False) as self._tool_id,
        ):
            yield
