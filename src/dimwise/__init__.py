"""Symbolic shape and index arithmetic for tensor compilers."""

import importlib
from typing import TYPE_CHECKING

from dimwise.adapters import SIZE_READERS
from dimwise.errors import (
    ContradictionError,
    DimwiseError,
    DivisionByZeroError,
    InputError,
    LimitError,
    ParseError,
    SortError,
    UndecidedError,
    UndefinedError,
)
from dimwise.expr import node as _node
from dimwise.expr.api import ceil_div, exp, log, log2, postorder, prod, sqrt, to_float, where
from dimwise.expr.api import maximum as max
from dimwise.expr.api import minimum as min
from dimwise.expr.api import summation as sum
from dimwise.expr.node import Expr
from dimwise.index.blocks import Block, match_block, match_blocks, part_with, slice_sizes
from dimwise.index.context import Context
from dimwise.index.layout import Layout
from dimwise.index.strides import merge_loops, stride_of, vector_stride
from dimwise.prove.explanation import Explanation
from dimwise.prove.prover import Range
from dimwise.text.parser import parse

if TYPE_CHECKING:
    from dimwise.emit.api import fits_int32, fits_int64, to_c, to_function, to_python, to_triton
    from dimwise.emit.c_helpers import C_HELPERS
    from dimwise.emit.code import Code
    from dimwise.shapes.branching import (
        guard_or_false,
        guard_or_true,
        guard_size_oblivious,
        statically_known_true,
    )
    from dimwise.shapes.conditions import Condition
    from dimwise.shapes.env import ShapeEnv
    from dimwise.shapes.errors import DataDependentError, ShapeError, UnboundedError
    from dimwise.shapes.kinds import SymbolKind, free_symbol_is_type, make_symbol, symbol_is_type
    from dimwise.shapes.rules import (
        broadcast_shapes,
        concatenate_shapes,
        contiguous_strides,
        conv_length,
        conv_transpose_length,
        pool_length,
        reshape_shape,
        slice_extent,
        slice_length,
    )
    from dimwise.shapes.sizes import (
        collect_free_symbols,
        eval_expr,
        eval_shape,
        eval_shape_upper_bound,
        eval_upper_bound,
    )
    from dimwise.shapes.values import SymValue

# The names above are loaded from these modules on first use, which keeps the import short.
_DEFERRED = [
    "emit.api",
    "emit.c_helpers",
    "emit.code",
    "shapes.branching",
    "shapes.conditions",
    "shapes.env",
    "shapes.errors",
    "shapes.kinds",
    "shapes.rules",
    "shapes.sizes",
    "shapes.values",
]

__version__ = "0.2.0"

COMPILED = not _node.__file__.endswith(".py")
"""Whether the engine runs as mypyc's compiled code."""

__all__ = [
    "COMPILED",
    "C_HELPERS",
    "Block",
    "Code",
    "Condition",
    "Context",
    "ContradictionError",
    "DataDependentError",
    "DimwiseError",
    "DivisionByZeroError",
    "Explanation",
    "Expr",
    "InputError",
    "Layout",
    "LimitError",
    "ParseError",
    "Range",
    "ShapeEnv",
    "ShapeError",
    "SortError",
    "SymValue",
    "SymbolKind",
    "UnboundedError",
    "UndecidedError",
    "UndefinedError",
    "broadcast_shapes",
    "ceil_div",
    "collect_free_symbols",
    "concatenate_shapes",
    "contiguous_strides",
    "conv_length",
    "conv_transpose_length",
    "eval_expr",
    "eval_shape",
    "eval_shape_upper_bound",
    "eval_upper_bound",
    "exp",
    "fits_int32",
    "fits_int64",
    "free_symbol_is_type",
    "guard_or_false",
    "guard_or_true",
    "guard_size_oblivious",
    "log",
    "log2",
    "make_symbol",
    "match_block",
    "match_blocks",
    "max",
    "merge_loops",
    "min",
    "parse",
    "part_with",
    "pool_length",
    "postorder",
    "prod",
    "reshape_shape",
    "slice_extent",
    "slice_length",
    "slice_sizes",
    "sqrt",
    "statically_known_true",
    "stride_of",
    "sum",
    "symbol_is_type",
    "to_c",
    "to_float",
    "to_function",
    "to_python",
    "to_triton",
    "vector_stride",
    "where",
]


if not TYPE_CHECKING:  # or else every mypyc build would read all of torch

    def _read_torch_size(size):
        from dimwise.torch.shape_env.size_bounds import read_size

        return read_size(size)

    SIZE_READERS["torch"] = _read_torch_size

    def __getattr__(name):
        for path in _DEFERRED if name in __all__ else []:
            module = importlib.import_module(f"dimwise.{path}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'dimwise' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
