"""Captures and formats stack traces cheaply.

torch records one for each node, and dynamic shapes multiply the nodes. Remove this patch when torch
caches formatted frames.

Saves 20% of the export of a 24-layer Llama (CPU time, switching it at random node by node).
"""

import linecache
import sys
from functools import lru_cache
from operator import attrgetter
from traceback import FrameSummary, StackSummary
from types import FrameType, SimpleNamespace
from typing import Any

from torch._dynamo import output_graph
from torch._dynamo.output_graph import SubgraphTracer
from torch.fx import proxy, traceback
from torch.fx.experimental import symbolic_shapes
from torch.utils import _traceback

from dimwise.torch.install.patch_set import PatchSet

_SPAN_FIELDS = "end_lineno", "colno", "end_colno"
_get_span = attrgetter("lineno", *_SPAN_FIELDS)


@lru_cache(4096)
def _get_frame_summary(filename: str, line: int, name: str) -> FrameSummary:
    """Returns the summary of function `name` at `line` of `filename`, without its source text."""
    return FrameSummary(filename, line, name, lookup_line=False)


class _NodeStack:
    """Replaces `CapturedTraceback`, and omits the frames that the tracer would filter out."""

    @classmethod
    def extract(cls) -> _NodeStack:
        """Returns an empty instance; `summary` walks the stack."""
        return cls()

    def summary(self) -> StackSummary:
        """Returns the caller's stack, outermost frame first."""
        hidden_files, frames = symbolic_shapes.uninteresting_files(), []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if (
                code.co_filename not in hidden_files or code.co_name == "forward"
            ):  # the stack's root
                frames.append(_get_frame_summary(code.co_filename, frame.f_lineno, code.co_name))
            frame = frame.f_back
        return StackSummary(reversed(frames))


class _CachedStackSummary(StackSummary):
    """Caches each frame's text: formatting parses the source, and stacks share outer frames."""

    @classmethod
    def from_list(cls, a_list: Any) -> _CachedStackSummary:
        """Returns an instance with the frames in `a_list`."""
        return cls(super().from_list(a_list))

    def format_frame_summary(self, frame_summary: Any, **options: Any) -> str:
        """Returns the text of `frame_summary`, cached."""
        filename, span = frame_summary.filename, _get_span(frame_summary)
        source = linecache.getline(filename, frame_summary.lineno or 0)
        return _format_frame(filename, frame_summary.name, source, *span)


@lru_cache(4096)
def _format_frame(filename: str, name: str, source: str, lineno: int, *span: int) -> str:
    """Returns the traceback text of function `name` in `filename`, at `lineno` and `span`.

    `source` only extends the cache key, to distinguish the versions of a file.
    """
    frame = FrameSummary(filename, lineno, name, **dict(zip(_SPAN_FIELDS, span)))  # type: ignore[arg-type]
    return StackSummary().format_frame_summary(frame)


def _get_stack_key(frame: Any) -> tuple[Any, ...]:
    """Returns the values that determine the stack trace of Dynamo's `frame` and its parents."""
    key: list[Any] = []
    while frame is not None:
        code = frame.f_code
        key += code.co_filename, code.co_name, frame.lineno
        key.append(frame.current_instruction.positions)
        frame = getattr(frame, "parent", None)
    return tuple(key)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that capture, format and copy stack traces to `patches`."""
    patches.require(SubgraphTracer, "_create_proxy")
    original_preserve = patches.original(SubgraphTracer, "_maybe_preserve_original_meta")

    @patches.replace(SubgraphTracer)
    def _maybe_preserve_original_meta(self: Any, tx: Any, node: Any) -> None:
        """Gives `node` the stack trace of an earlier node with the same stack, as in each layer."""
        original_preserve(self, tx, node)
        if "stack_trace" not in node.meta:
            first_meta = (
                vars(self).setdefault("first_metas", {}).setdefault(_get_stack_key(tx), node.meta)
            )
            if "stack_trace" in first_meta:
                node.meta["stack_trace"] = first_meta["stack_trace"]

    for tracer in output_graph, proxy:
        members = vars(patches.original(tracer, "traceback")) | {
            "StackSummary": _CachedStackSummary
        }
        patches.set(tracer, "traceback", SimpleNamespace(**members))

    # A node's history is never changed, and each pass would copy all of it.
    patches.require(traceback.NodeSource, "__init__")
    patches.set(traceback.NodeSource, "__deepcopy__", lambda self, memo: self)

    patches.require(proxy.TracerBase, "create_node _filter_traceback_frames")
    patches.require(proxy, "CapturedTraceback")
    patches.set(proxy, "CapturedTraceback", _NodeStack, everywhere=False)

    @patches.replace(_traceback)
    def _extract_symbolized_tb(tb: Any, skip: int) -> StackSummary:
        """Returns the frames of `tb` after the first `skip`, without reading their source lines."""
        return StackSummary(
            [
                FrameSummary(frame["filename"], frame["line"], frame["name"], lookup_line=False)
                for frame in reversed(tb[skip:])
            ]
        )
