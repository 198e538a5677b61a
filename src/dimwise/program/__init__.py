"""Reads an exported program, in memory or saved. Reading a saved one needs no torch."""

from typing import Any

from dimwise.program.graph import ProgramGraph
from dimwise.program.pt2_reader import read_pt2_file


def read_program(program: Any) -> ProgramGraph:
    """Returns the graph of `program`, an `ExportedProgram` or the path of a .pt2 file."""
    if isinstance(program, str) or hasattr(program, "__fspath__"):
        return read_pt2_file(program)
    from dimwise.program.fx_reader import read_exported_program

    return read_exported_program(program)
