"""Records each graph that `torch.compile` creates, and why the previous one rejected the call."""

import re
import threading
import time
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame, guards
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.program.graph import format_location
from dimwise.torch.diagnostics.error_handling import suppress_diagnostic_errors
from dimwise.torch.diagnostics.recompile_causes import (
    CompiledFunction,
    CompiledGraph,
    Recompile,
    SizeGuards,
    explain_recompile,
)
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics


class _CompilationState(threading.local):
    """The state of the frame that the current thread compiles."""

    is_running = False
    cause: Recompile | None = None
    env: Any = None


def _record_graph(code: CodeType, graph: CompiledGraph) -> None:
    """Appends `graph` to the statistics of the function with this `code`."""
    file, line_number, name = key = code.co_filename, code.co_firstlineno, code.co_name
    function = CompiledFunction(name, format_location(file, line_number, ""))
    statistics.functions.setdefault(key, function).graphs.append(graph)


def register_patches(patches: PatchSet) -> None:
    """Adds the wrappers that observe Dynamo's compilations to `patches`."""
    original_compile = patches.original(convert_frame, "_compile")
    original_get_reasons = patches.original(guards, "get_and_maybe_log_recompilation_reasons")
    original_produce_guards = patches.original(ShapeEnv, "produce_guards_verbose")
    state = _CompilationState()
    guards_by_compile_id: dict[str, SizeGuards | None] = {}

    @patches.replace(guards)
    def get_and_maybe_log_recompilation_reasons(
        cache_entries: Any, frame: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns torch's reasons, and records why the latest of `cache_entries` rejected `frame`.

        `args` and `kwargs` are as in torch's original.
        """
        reasons = original_get_reasons(cache_entries, frame, *args, **kwargs)
        with suppress_diagnostic_errors():
            latest = max(
                reasons, key=lambda text: [*map(int, re.findall(r"\d+", text.split(":")[0]))]
            )
            size_guards = guards_by_compile_id.get(latest.partition(":")[0])
            state.cause = explain_recompile(latest, size_guards, frame)
        return reasons

    @patches.replace(ShapeEnv)
    def produce_guards_verbose(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's guards, and records this ShapeEnv as that of the current frame.

        `args` and `kwargs` are as in torch's original.
        """
        state.env = self if state.is_running else None
        return original_produce_guards(self, *args, **kwargs)

    @patches.replace(convert_frame)
    def _compile(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's result for `code`, and records its duration, cause and size guards.

        `args` and `kwargs` are as in torch's original.
        """
        outer_state = vars(state).copy()  # the branches of `cond` compile recursively
        start_time = time.perf_counter()
        state.is_running, state.cause, state.env = True, None, None
        try:
            result = original_compile(code, *args, **kwargs)
            with suppress_diagnostic_errors():
                if result.guarded_code is not None:
                    _record_graph(
                        code, CompiledGraph(time.perf_counter() - start_time, state.cause)
                    )
                    size_guards = None if state.env is None else SizeGuards(state.env)
                    guards_by_compile_id[str(kwargs["compile_id"])] = size_guards
            return result
        finally:
            vars(state).clear()
            vars(state).update(outer_state)
