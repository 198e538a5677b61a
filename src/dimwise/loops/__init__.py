"""Loop nests over symbolic sizes: proved transformations, and compilation to C.

A kernel passes through `frontend`, `analysis`, `transforms` and `backend`, as the nodes of `ir`.
Each imports only from `ir` and those before it, and `api` ties them together.
"""

try:
    from numpy import empty, zeros
    from numpy import float32 as f32
    from numpy import float64 as f64
    from numpy import int32 as i32
    from numpy import int64 as i64
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("dimwise.loops needs NumPy: install dimwise[loops]") from error

from dimwise.loops.analysis.bounds import Finding
from dimwise.loops.api import Builder, Kernel, kernel, parse
from dimwise.loops.backend.runtime import CompiledKernel
from dimwise.loops.errors import (
    ArgumentError,
    BoundsError,
    Collision,
    CompilerError,
    IntegerOverflowError,
    TransformError,
)

size = int
"""The annotation of an integer parameter that is not negative."""

__all__ = [
    "ArgumentError",
    "BoundsError",
    "Builder",
    "Collision",
    "CompiledKernel",
    "CompilerError",
    "Finding",
    "IntegerOverflowError",
    "Kernel",
    "TransformError",
    "empty",
    "f32",
    "f64",
    "i32",
    "i64",
    "kernel",
    "parse",
    "size",
    "zeros",
]
