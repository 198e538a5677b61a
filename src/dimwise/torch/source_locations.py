"""Finds the model's frames among those of the libraries that trace it."""

import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import sympy
import torch
import tqdm
from torch._dynamo.utils import run_node
from torch.fx.experimental import recording, sym_node, symbolic_shapes

import dimwise
from dimwise.program.graph import format_location

TORCH_DIRECTORY, SYMPY_DIRECTORY, DIMWISE_DIRECTORY = (
    os.path.dirname(inspect.getfile(module)) + os.sep for module in (torch, sympy, dimwise)
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PROGRESS_BAR_DIRECTORY = os.path.dirname(inspect.getfile(tqdm))
_GENERATED_FILES = ("<frozen", "<eval_with_key", "<string>")
_FORWARDING_FILES = (
    DIMWISE_DIRECTORY,
    *map(inspect.getfile, (torch, recording, sym_node, symbolic_shapes)),
)
_LAYER_DIRECTORY = os.path.join(TORCH_DIRECTORY, "nn", "modules")
_TRACER_FILES = {
    os.path.join(TORCH_DIRECTORY, "export", "_trace.py"),
    os.path.join(TORCH_DIRECTORY, "_dynamo", "convert_frame.py"),
}


def is_library_file(file: str) -> bool:
    """Returns whether `file` belongs to torch, sympy or dimwise."""
    return file.startswith((TORCH_DIRECTORY, SYMPY_DIRECTORY, DIMWISE_DIRECTORY))


@lru_cache(maxsize=4096)
def is_model_file(file: str) -> bool:
    """Returns whether `file` is source code of the model, which a message may point into."""
    is_standard = os.path.dirname(file) in (_STANDARD_LIBRARY, _PROGRESS_BAR_DIRECTORY)
    return not (is_library_file(file) or is_standard or file.startswith(_GENERATED_FILES))


def walk_frames() -> Iterator[FrameType]:
    """Yields the frames of the current stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def walk_model_frames(stop: FrameType | None = None) -> Iterator[FrameType]:
    """Yields the frames of the traced model within the frame `stop`, innermost first."""
    frames = takewhile(
        lambda frame: frame is not stop and frame.f_code.co_filename not in _TRACER_FILES,
        walk_frames(),
    )
    return (frame for frame in frames if is_model_file(frame.f_code.co_filename))


class ModelFrame(NamedTuple):
    """A frame of the traced model, and the code of its callees, outermost first.

    The callees' frames would form a reference cycle that keeps the model's tensors alive.
    """

    frame: FrameType
    callees: list[CodeType]


def find_model_frame() -> ModelFrame | None:
    """Returns the innermost frame of the traced model.

    For a model that consists of torch's layers alone, that is the innermost layer's. Returns None
    if no model runs below the tracer, as under Dynamo.
    """
    callees: list[CodeType] = []
    layer_frame = None
    for frame in walk_frames():
        if (file := frame.f_code.co_filename) in _TRACER_FILES:
            break
        if is_model_file(file):
            return ModelFrame(frame, callees[::-1])
        if layer_frame is None and file.startswith(_LAYER_DIRECTORY):
            layer_frame = ModelFrame(frame, callees[::-1])
        callees.append(frame.f_code)
    return layer_frame


def find_model_summary(stack: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """Returns the model's innermost entry of a captured `stack`, which lists callers first."""
    return next((entry for entry in reversed([*stack]) if is_model_file(entry.filename)), None)


def find_evaluating_frame() -> FrameType | None:
    """Returns the innermost frame that does more than forward the current size expression."""
    frames = walk_frames()
    return next((f for f in frames if not f.f_code.co_filename.startswith(_FORWARDING_FILES)), None)


def is_called_by_model() -> bool:
    """Returns whether the model, and not an operator, evaluates the current size expression.

    The model's generated graph counts as the model, and so does Dynamo when it runs a node.
    """
    frame = find_evaluating_frame()
    return frame is not None and (
        frame.f_code is run_node.__code__ or not is_library_file(frame.f_code.co_filename)
    )


def format_source_line(file: str, line_number: int | None) -> str:
    """Returns `file.py:12: text` for line `line_number` of `file`."""
    return format_location(file, line_number or 0, linecache.getline(file, line_number or 0))
