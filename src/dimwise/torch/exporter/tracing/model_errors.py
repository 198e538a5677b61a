"""The errors that reach a model's code, whether it catches them or not."""

import dis
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from types import CodeType, TracebackType
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from dimwise import DimwiseError
from dimwise.torch.exporter.tracing.monitoring import monitor_events
from dimwise.torch.shape_env.tracing_mode import use_torch_rules
from dimwise.torch.source_locations import find_model_summary, format_source_line, is_model_file

_UNTRACED_MARK = "_dimwise_is_untraced"
_FAKE_TENSOR_ERRORS = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
TRACING_ERRORS = (
    *_FAKE_TENSOR_ERRORS,
    DimwiseError,
    NotImplementedError,
    torch._dynamo.exc.TorchDynamoException,
)
"""The errors that show a limit of tracing, and say nothing of eager."""


@contextmanager
def record_errors(record: Callable[[Exception], None]) -> Iterator[None]:
    """Passes to `record` each error that reaches a frame of the model within the block."""
    errors: dict[int, Exception] = {}

    def record_error(code: CodeType, _offset: int, error: BaseException) -> None:
        """Records `error` if it is new, and `code` is the model's."""
        if (
            isinstance(error, Exception)
            and id(error) not in errors
            and is_model_file(code.co_filename)
        ):
            record(errors.setdefault(id(error), error))

    with monitor_events({sys.monitoring.events.RAISE: record_error}):
        yield


@contextmanager
def silence_fake_errors() -> Iterator[None]:
    """Stops torch from logging each operator that fails in this thread, which here is no fault."""
    log, thread_id = logging.getLogger(fake_tensor.__name__), threading.get_ident()

    def is_other_thread(_: logging.LogRecord) -> bool:
        """Returns whether another thread logs the record."""
        return threading.get_ident() != thread_id

    try:
        log.addFilter(is_other_thread)
        yield
    finally:
        log.removeFilter(is_other_thread)


def get_failing_line(error: BaseException) -> str:
    """Returns the model's innermost line in the traceback of `error`; empty if there is none."""
    entry = find_model_summary(traceback.extract_tb(error.__traceback__))
    return format_source_line(entry.filename, entry.lineno) if entry else ""


def summarize_error(error: BaseException) -> str:
    """Returns the class of `error` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_tensor_error(error: Exception) -> bool:
    """Returns whether `error` comes from a traced operator, or from reading a tensor's data."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    callees = takewhile(lambda code: not is_model_file(code.co_filename), reversed(codes))
    return isinstance(error, (*_FAKE_TENSOR_ERRORS, DimwiseError)) or any(
        c.co_name == "__torch_function__" for c in callees
    )


def repeat_failing_call(function: Any, args: Any, kwargs: Any) -> None:
    """Runs `function`, which raised for `args` and `kwargs`, with a guard on each predicate.

    The plug-in answers some unguarded, in a way that is right wherever the operator succeeds. That
    does not show where it fails: sizes that do not broadcast here may do so where one is 1.
    """
    with suppress(Exception), use_torch_rules(), disable_proxy_modes_tracing():
        function(*args, **kwargs)


def mark_untraced_error(error: Exception, args: Any, kwargs: Any) -> None:
    """Marks `error` as eager's if the failing call's `args` and `kwargs` have nothing traced.

    `torch.stack([])` is such a call.
    """
    if all(type(leaf) in (int, str, type(None)) for leaf in pytree.tree_leaves((args, kwargs))):
        setattr(error, _UNTRACED_MARK, True)


def is_raised_by_model(error: BaseException) -> bool:
    """Returns whether eager raises `error` too: the model does, or a call with nothing traced."""
    if hasattr(error, _UNTRACED_MARK):
        return True
    *_, last = _walk_entries(error)
    code = last.tb_frame.f_code
    is_raise = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    is_layer = is_model_file(code.co_filename) or code.co_filename.startswith(
        os.path.dirname(torch.nn.__file__)
    )
    return is_raise and is_layer and not isinstance(error.__context__, TRACING_ERRORS)


def _walk_entries(error: BaseException) -> Iterator[TracebackType]:
    """Yields the entries of the traceback of `error`, outermost first."""
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next
