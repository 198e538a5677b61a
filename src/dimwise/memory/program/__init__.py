"""The buffers that an exported program needs."""

from collections.abc import Mapping
from typing import Any

from dimwise.memory.buffers import Buffer
from dimwise.program import read_program

__all__ = ["outline_of", "program_buffers"]

outline_of = read_program
"""Returns the graph that `program_buffers` plans. Its `weight_bytes` is what a plan excludes."""


def program_buffers(program: Any, sizes: Mapping[str, int] | None = None) -> list[Buffer]:
    """Returns a buffer for each input, intermediate and output of `program`; time counts nodes.

    A view or an in-place result has no buffer of its own, and keeps its base alive. Parameters,
    module buffers and constants outlive a call, and are excluded.

    Args:
        program: An `ExportedProgram`, or the path of a .pt2 file. No code in the file is run.
        sizes: Values for some dims, by name or as `"x.shape[0]"`. Each buffer is as large as the
            ranges of the other dims can make it.
    """
    from dimwise.memory.program.lifetimes import Lifetimes

    lifetimes = Lifetimes(read_program(program))
    return lifetimes.compute_buffers(lifetimes.constraints.specialize_dims(sizes or {}))
