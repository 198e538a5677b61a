"""Versions of `len`, `int`, `range`, `math.sqrt` and the like that keep a size symbolic.

Each returns `NotImplemented` where the original will do. Only converted functions call them.
"""

import builtins
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dimwise.expr.node import FLOAT
from dimwise.expr.traversal import postorder
from dimwise.torch.exporter.tracing.placeholders import create_number
from dimwise.torch.exporter.tracing.sequences import (
    Segment,
    SymbolicList,
    is_symbolic_sequence,
    list_parts,
    reverse_parts,
)
from dimwise.torch.exporter.tracing.state import TraceState
from dimwise.torch.shape_env.tracing_mode import sym_max, sym_min

type Replacement = Callable[..., Any]
PYTHON_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NUMBERS = (torch.SymInt, torch.SymFloat)
_sym_sqrt: Any = vars(torch)["sym_sqrt"]
_sym_float: Any = torch.sym_float


def _get_length(state: TraceState, items: Any) -> Any:
    """Returns `len(items)`."""
    if not is_symbolic_sequence(items):
        return NotImplemented
    return items.shape[0] if isinstance(items, torch.Tensor) else items.length


def get_eager_type(value: Any) -> Any:
    """Returns the class that the symbolic `value` has in eager; `NotImplemented` for any other."""
    if type(value) is SymbolicList:
        return value.kind
    return PYTHON_TYPES.get(type(value), NotImplemented)


def _read_scalar(value: Any) -> Any:
    """Returns the number in `value` if it is a tensor with one element, else `value`."""
    is_scalar = (
        isinstance(value, torch.Tensor) and value.dtype is not torch.bool and not value.is_complex()
    )
    return value.item() if is_scalar else value


def _round_number(rounding: Callable[[Any], Any], state: TraceState, value: Any) -> Any:
    """Returns the integer `rounding(value)`, as integer arithmetic where that is proved equal."""
    if type(value := _read_scalar(value)) is not torch.SymFloat:
        return value if type(value) is torch.SymInt else NotImplemented
    result, scope = rounding(value), state.scope
    if (expression := state.symbols.read(result)) is not None and scope.has_symbols(expression):
        for candidate in scope.simplify_expression(expression), *expression.free_symbols:
            if all(part.sort != FLOAT for part in postorder([candidate])):
                if scope.can_prove_equal(candidate, expression):
                    return create_number(state, candidate)
    return result


def _convert_to_float(state: TraceState, value: Any) -> Any:
    """Returns `float(value)`."""
    return (
        _sym_float(value) if isinstance(value := _read_scalar(value), _NUMBERS) else NotImplemented
    )


def _round_to_float(rounding: Callable[[Any], Any], state: TraceState, value: Any) -> Any:
    """Returns `rounding(value)` as NumPy does, which keeps the type."""
    if type(value) is not torch.SymFloat:
        return value if type(value) is torch.SymInt else NotImplemented
    return _sym_float(_round_number(rounding, state, value))


def _compute_root(state: TraceState, value: Any) -> Any:
    """Returns the square root of `value`."""
    return (
        _sym_sqrt(_sym_float(value))
        if isinstance(value, _NUMBERS) and value >= 0
        else NotImplemented
    )


def _apply_kernel(name: str, state: TraceState, value: Any, base: Any = None) -> Any:
    """Returns the function `name` of `value`, computed by torch. A logarithm may have a `base`."""
    if not isinstance(value, _NUMBERS) or (name.startswith("log") and not value > 0):
        return NotImplemented
    result = getattr(torch, name)(torch.full((), value, dtype=torch.float64))
    return (result if base is None else result / math.log(base)).item()


def _apply_to_sizes(function: Callable[..., Any], state: TraceState, *values: Any) -> Any:
    """Returns `function(*values)` if those are integers, and one is symbolic."""
    kinds = {type(value) for value in values}
    return (
        function(*values)
        if torch.SymInt in kinds and kinds <= {int, torch.SymInt}
        else NotImplemented
    )


def _multiply_sizes(state: TraceState, values: Any) -> Any:
    """Returns `numpy.prod(values)`."""
    if not isinstance(values, (tuple, list)):
        return NotImplemented
    return _apply_to_sizes(lambda *sizes: math.prod(sizes), state, *values)


def _create_range(state: TraceState, *args: Any) -> Any:
    """Returns `range(*args)`."""
    values = [_read_scalar(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]

    def create_list(*sizes: Any) -> Any:
        """Returns the range for the arguments `sizes`."""
        start, stop, step = (0, *sizes, 1) if len(sizes) == 1 else (*sizes, 1)[:3]
        if step == 0:
            return NotImplemented
        distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        length = sym_max((distance + stride - 1) // stride, 0)
        return SymbolicList([Segment(length, lambda index: start + index * step, step=step)], tuple)

    return _apply_to_sizes(create_list, state, *values)


def _number_item(segment: Segment, start: Any, index: Any) -> tuple[Any, Any]:
    """Returns item `index` of `segment` with its number, counted from `start`."""
    return start + index, segment.get_item(index)


def _enumerate_items(state: TraceState, items: Any, start: Any = 0) -> Any:
    """Returns `enumerate(items, start)`."""
    if not is_symbolic_sequence(items):
        return NotImplemented
    parts: list[Any] = []
    for part in list_parts(items):
        if type(part) is Segment:
            parts.append(Segment(part.length, partial(_number_item, part, start)))
        else:
            parts.append((start, part))
        start = start + (part.length if type(part) is Segment else 1)
    return SymbolicList(parts, enumerate)


def _zip_items(state: TraceState, *columns: Any, strict: bool = False) -> Any:
    """Returns `zip(*columns, strict=strict)`."""
    if not columns or not all(map(is_symbolic_sequence, columns)):
        return NotImplemented
    lists = [SymbolicList(list_parts(column)) for column in columns]
    length = lists[0].length
    for other in lists[1:]:
        if strict and other.length != length:
            raise ValueError("zip() arguments have different lengths")
        length = sym_min(length, other.length)
    return SymbolicList(
        [Segment(length, lambda index: tuple(items[index] for items in lists))], zip
    )


def _copy_items(kind: type, state: TraceState, items: Any) -> Any:
    """Returns `kind(items)`, where `kind` is `list`, `tuple` or `reversed`."""
    if not is_symbolic_sequence(items):
        return NotImplemented
    if kind is reversed and isinstance(items, torch.Tensor):
        return items.flip(0)
    return SymbolicList(
        reverse_parts(list_parts(items)) if kind is reversed else list_parts(items), kind
    )


def _unbind_tensor(state: TraceState, input: Any, dim: int = 0) -> Any:
    """Returns `torch.unbind(input, dim)`."""
    if not isinstance(length := input.shape[dim], torch.SymInt):
        return NotImplemented
    return SymbolicList([Segment(length, lambda index: input.select(dim, index))], tuple)


def _split_tensor(state: TraceState, tensor: Any, split_size: Any, dim: int = 0) -> Any:
    """Returns `torch.split(tensor, split_size, dim)`, which has one part for an empty tensor."""
    if type(split_size) not in (int, torch.SymInt) or not split_size > 0:
        return NotImplemented
    state.recorder.read_new_nodes()
    length = sym_max((tensor.shape[dim] + split_size - 1) // split_size, 1)
    if (count := state.symbols.read(length)) is None or not state.scope.simplify_expression(
        count
    ).free_symbols:
        return NotImplemented

    def get_part(index: Any) -> Any:
        """Returns part `index`."""
        return torch.ops.aten.slice.Tensor(
            tensor, dim, index * split_size, (index + 1) * split_size
        )

    return SymbolicList([Segment(length, get_part)], tuple)


def _list_elements(state: TraceState, tensor: Any) -> Any:
    """Returns `tensor.tolist()`."""
    if not is_symbolic_sequence(tensor):
        return NotImplemented
    copy = tensor.clone()
    return SymbolicList([Segment(copy.shape[0], lambda index: copy.select(0, index).tolist())])


def _create_tensor(state: TraceState, data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """Returns `torch.tensor(data, dtype=dtype, device=device)`, where `data` is a range."""
    parts = data.parts if type(data) is SymbolicList else []
    if len(parts) != 1 or getattr(parts[0], "step", None) is None or not parts[0].length > 0:
        return NotImplemented
    values = torch.arange(parts[0].length, device=device) * parts[0].step + parts[0].get_item(0)
    return values if dtype is None else values.to(dtype)


_ROUNDINGS: dict[str, Any] = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_KERNELS = "exp log log2 log10 sin cos tanh".split()
_BUILTINS: dict[str, Replacement] = {
    "len": _get_length,
    "type": lambda _, value, /: get_eager_type(value),
    "int": partial(_round_number, math.trunc),
    "round": partial(_round_number, round),
    "float": _convert_to_float,
    "range": _create_range,
    "enumerate": _enumerate_items,
    "zip": _zip_items,
    **{kind.__name__: partial(_copy_items, kind) for kind in (list, tuple, reversed)},
}
_MATH: dict[str, Replacement] = {
    "sqrt": _compute_root,
    **{name: partial(_round_number, rounding) for name, rounding in _ROUNDINGS.items()},
    **{name: partial(_apply_kernel, name) for name in _KERNELS},
}
_NUMPY: dict[str, Replacement] = {
    **_MATH,
    "prod": _multiply_sizes,
    "abs": partial(_apply_to_sizes, abs),
    "minimum": partial(_apply_to_sizes, sym_min),
    "maximum": partial(_apply_to_sizes, sym_max),
    **{
        name: partial(_round_to_float, f)
        for name, f in dict(_ROUNDINGS, round=round, rint=round).items()
    },
}
_TENSOR_METHODS: dict[str, Replacement] = {
    "unbind": _unbind_tensor,
    "split": _split_tensor,
    "tolist": _list_elements,
}
_FUNCTIONS = _TENSOR_METHODS | {"tensor": _create_tensor, "as_tensor": _create_tensor}
REPLACED_NAMES = frozenset({*_BUILTINS, *_NUMPY, *_FUNCTIONS, "sum"})


def find_replacement(callee: Any) -> tuple[Replacement, tuple[Any, ...]] | None:
    """Returns the replacement of `callee` and the arguments that `callee` binds, or None."""
    name = str(getattr(callee, "__name__", "")).replace("absolute", "abs")
    if isinstance(owner := getattr(callee, "__self__", None), torch.Tensor):
        return (_TENSOR_METHODS[name], (owner,)) if name in _TENSOR_METHODS else None
    tables = (
        (builtins, _BUILTINS),
        (math, _MATH),
        (torch, _FUNCTIONS),
        (sys.modules.get("numpy"), _NUMPY),
    )
    return next(
        (
            (t[name], ())
            for module, t in tables
            if name in t and getattr(module, name, None) is callee
        ),
        None,
    )
