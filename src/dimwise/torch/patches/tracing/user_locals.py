"""Finds the variables on the user's line, for the report of `draft_export`.

torch's own search finds none on the Python versions that dimwise supports, because it reads the
flag `Instruction.starts_line` as a line number. Remove this patch when torch reads `line_number`.
"""

import dis
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import tree_leaves

from dimwise.torch.install.patch_set import PatchSet

shapes: Any = symbolic_shapes


def _find_line_variables(frame: FrameType) -> Iterator[str]:
    """Yields the names of the local and free variables on the current line of `frame`."""
    for instruction in dis.get_instructions(frame.f_code):
        is_variable = instruction.opcode in (*dis.haslocal, *dis.hasfree)
        if is_variable and instruction.line_number == frame.f_lineno:
            names = instruction.argval  # one instruction may load two
            yield from names if isinstance(names, tuple) else [names]


def _format_value(value: Any) -> str:
    """Returns the text for `value` in the report: the shape and strides, for a tensor."""
    if isinstance(value, torch.Tensor):
        return f"Tensor(shape: {value.shape}, stride: {value.stride()})"
    return str(value)


def _has_sizes(value: Any) -> bool:
    """Returns whether `value` is a symbolic scalar or a strided tensor that is not nested."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return isinstance(value, torch.types.py_sym_types)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of torch's search for local variables to `patches`."""
    result_class = patches.original(shapes, "_FrameLocalResult")

    @patches.replace(shapes.ShapeEnv)
    def _find_frame_locals(self: Any) -> Any:
        """Returns the user's source line, its variables and the sources of their symbols."""
        frame = shapes._find_user_code_frame()
        if frame is None:
            return result_class()
        values = {
            name: list(filter(_has_sizes, tree_leaves(frame.f_locals[name])))
            for name in _find_line_variables(frame)
            if name in frame.f_locals
        }
        symbols = shapes.free_symbols(list(values.values()))
        return result_class(
            linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip(),
            {name: list(map(_format_value, leaves)) for name, leaves in values.items() if leaves},
            {str(s): self.var_to_sources[s][0].name for s in symbols if self.var_to_sources.get(s)},
        )
