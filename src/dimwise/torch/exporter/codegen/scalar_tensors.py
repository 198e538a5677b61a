"""Computes with loop indices and numbers read from data as tensors, so that no `item` is needed."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from dimwise.torch.exporter.ir.arithmetic import Apply
from dimwise.torch.exporter.ir.rewriting import aten

_sym_sqrt: Any = vars(torch)["sym_sqrt"]
_MAX_FLOAT32_INTEGER = 2**24
_COMPARISONS = {
    function: getattr(aten, function.__name__)
    for function in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
}
_OPERATORS: dict[Any, Any] = {
    **{function: packet.Tensor for function, packet in _COMPARISONS.items()},
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.neg: aten.neg.default,
    abs: aten.abs.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_ite: aten.where.self,
    torch.sym_not: aten.logical_not.default,
}
_LOGICAL_OPERATORS = {operator.and_: aten.logical_and, operator.or_: aten.logical_or}
_ROUNDINGS = {
    math.floor: aten.floor,
    math.ceil: aten.ceil,
    math.trunc: aten.trunc,
    round: aten.round,
}
TENSOR_OVERLOADS: dict[Any, Any] = {
    **{
        overload: overload
        for name in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_")
        if (overload := getattr(aten, name).Tensor)
    },
    **{packet.Scalar: packet.Tensor for packet in _COMPARISONS.values()},
    aten.fill_.Scalar: aten.fill_.Tensor,
    aten.rsub.Scalar: aten.rsub.Tensor,
}
"""For each operator whose second argument may be a number, the overload that takes a tensor."""
EXACT_DTYPES = (torch.int64, torch.int32, torch.float32, torch.float64)
"""The dtypes to which eager casts a number before it computes. For others it uses a wider one."""


class UnsupportedOperationError(Exception):
    """An operation on numbers has no exact counterpart on tensors."""


def create_scalar_tensor(call: Apply, number: Any) -> fx.Node:
    """Returns a tensor with no dimensions, built by `call`, for the node or constant `number`."""
    example = number.meta["val"] if isinstance(number, fx.Node) else number
    if isinstance(example, torch.Tensor):
        return number  # type: ignore[no-any-return]
    if isinstance(example, float) and math.isfinite(example):
        numerator, denominator = example.as_integer_ratio()
        if abs(numerator) > _MAX_FLOAT32_INTEGER and max(abs(numerator), denominator) < 2**63:
            # The ONNX exporter would round the constant to single precision.
            return apply_to_tensors(call, operator.truediv, numerator, denominator)  # type: ignore[no-any-return]
    dtype = torch.float64 if isinstance(example, (float, torch.SymFloat)) else torch.int64
    dtype = torch.bool if isinstance(example, (bool, torch.SymBool)) else dtype
    return call(aten.full.default, [], number, dtype=dtype, device="cpu")  # type: ignore[no-any-return]


def cast_tensor(call: Apply, node: Any, dtype: torch.dtype) -> Any:
    """Returns the tensor `node` with `dtype`, converted by `call` if it has another."""
    return (
        node if node.meta["val"].dtype == dtype else call(aten._to_copy.default, node, dtype=dtype)
    )


def apply_to_tensors(call: Apply, function: Callable[..., Any], *numbers: Any) -> Any:
    """Returns `function(*numbers)` as a tensor, built by `call`. A number may be a tensor."""
    args: list[Any] = [create_scalar_tensor(call, number) for number in numbers]
    dtypes = {arg.meta["val"].dtype for arg in args}
    if function in (torch.sym_float, operator.truediv, _sym_sqrt) or torch.float64 in dtypes:
        start = 1 if function is torch.sym_ite else 0
        args[start:] = [cast_tensor(call, arg, torch.float64) for arg in args[start:]]
    if function in _OPERATORS:
        return call(_OPERATORS[function], *args)
    if function in (torch.sym_float, operator.pos):
        return args[0]
    if function in _LOGICAL_OPERATORS and dtypes == {torch.bool}:
        return call(_LOGICAL_OPERATORS[function].default, *args)
    if function in _ROUNDINGS and len(args) == 1 and dtypes == {torch.float64}:
        return cast_tensor(call, call(_ROUNDINGS[function].default, *args), torch.int64)
    if function is _sym_sqrt:
        return call(aten.sqrt.default, *args)
    if function is operator.truediv:
        return call(aten.div.Tensor, *args)
    if function is operator.mod and dtypes == {torch.int64}:
        return call(aten.remainder.Tensor, *args)
    if function is operator.floordiv and dtypes == {torch.int64}:
        return call(aten.div.Tensor_mode, *args, rounding_mode="floor")
    raise UnsupportedOperationError
