"""Runs Inductor's Triton kernels on Triton's interpreter, which needs no GPU.

The process must have TRITON_INTERPRET=1 before it imports Triton.
"""

import copy
import dataclasses
import functools
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._dynamo.device_interface import CpuInterface
from torch._inductor import scheduler
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language.extra import libdevice
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle, interpreter_builder

# The interpreter's time is proportional to the number of blocks, so it gets large ones.
MIN_BLOCK_SIZES = {"XBLOCK": 256, "YBLOCK": 32}
MIN_FLAT_BLOCK_SIZES = {"XBLOCK": 1024}
INTEGER_TYPES = {"i32": tl.int32, "i64": tl.int64}
# The interpreter has no libdevice.
UNARY_FUNCTIONS = "ceil cos exp exp2 floor isinf isnan log log2 signbit sin sqrt tanh trunc"
LIBDEVICE_FUNCTIONS = {name: getattr(np, name) for name in UNARY_FUNCTIONS.split()} | {
    "fmod": np.fmod,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _call_libdevice(function, *operands):
    tensors = [operand for operand in operands if isinstance(operand, tl.tensor)]
    if not tensors:
        return function(*operands).item()
    result = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
    is_boolean = result.dtype == bool
    result = result if is_boolean else result.astype(tensors[0].handle.data.dtype)
    dtype = tl.int1 if is_boolean else tensors[0].dtype
    is_block = any(tensor.type.is_block() for tensor in tensors)
    result_type = tl.block_type(dtype, list(result.shape)) if is_block else dtype
    return tl.tensor(TensorHandle(result, dtype), result_type)


def _combine_arrays(operation, inputs, left, right):
    """Applies the combine function of a reduction or scan to two lists of arrays."""
    operands = map(operation.to_tensor, left + right, [tensor.dtype for tensor in inputs] * 2)
    results = operation.combine_fn.fn(*operands)
    return [result.handle.data for result in (results if len(inputs) > 1 else [results])]


def _reduce_pairwise(operation, inputs):
    """Replaces `ReduceOps.generic_reduce`, which makes one Python call for each element."""
    is_total = operation.axis is None
    axes = tuple(range(len(inputs[0].shape))) if is_total else operation.axis
    inputs, axis = operation.unravel(inputs, operation.axis)
    arrays = [np.moveaxis(tensor.handle.data, axis, 0) for tensor in inputs]
    while len(arrays[0]) > 1:  # a block's length is a power of 2
        left, right = [array[::2] for array in arrays], [array[1::2] for array in arrays]
        arrays = _combine_arrays(operation, inputs, left, right)
    arrays = [np.expand_dims(a[0], axes) if operation.keep_dims else a[0] for a in arrays]
    return [operation.to_tensor(array, tensor.dtype) for array, tensor in zip(arrays, inputs)]


def _scan_by_doubling(operation, inputs):
    """Replaces `ScanOps.generic_scan`, which makes one Python call for each element."""
    arrays = [np.moveaxis(tensor.handle.data, operation.axis, 0) for tensor in inputs]
    shift = 1
    while shift < len(arrays[0]):
        shifted = [np.roll(array, shift, 0) for array in arrays]
        combined = _combine_arrays(operation, inputs, shifted, arrays)
        arrays = [np.concat([old[:shift], new[shift:]]) for old, new in zip(arrays, combined)]
        shift *= 2
    return [
        operation.to_tensor(np.moveaxis(array, 0, operation.axis).copy(), tensor.dtype)
        for array, tensor in zip(arrays, inputs)
    ]


def check_signature(autotuner, args):
    """Asserts that `args` have the widths and divisibilities that the kernel declares."""
    attributes = autotuner.triton_meta["configs"][0]
    parameters = autotuner.triton_meta["signature"].items()
    for index, ((name, type_name), value) in enumerate(zip(parameters, args)):
        location = f"{autotuner.fn.__name__}: {name}"
        if type_name in INTEGER_TYPES:
            limit = 2 ** (int(type_name[1:]) - 1)
            assert -limit <= value < limit, f"{location} is {value}, but declared as {type_name}"
        value = value.data_ptr() if isinstance(value, torch.Tensor) else value
        divisor = dict(attributes.get((index,), [])).get("tt.divisibility")
        assert not divisor or value % divisor == 0, (
            f"{location} is {value}, but declared as a multiple of {divisor}"
        )


def convert_arguments(autotuner, args):
    """Returns `args` with integers in their declared types, which the interpreter would ignore."""

    def convert_argument(value, type_name):
        if (dtype := INTEGER_TYPES.get(type_name)) is None:
            return value
        return tl.tensor(TensorHandle(np.array([value], dtype.name), dtype), dtype)

    return [*map(convert_argument, args, autotuner.triton_meta["signature"].values())]


def interpret_kernel(autotuner, *args, stream=None):
    """Replaces `CachingAutotuner.run`. Autotuning may select any block size, so all are valid.

    The exception is a dimension with a size hint of 1. Inductor always gives it a block of 1, and
    its code relies on that.
    """
    config = copy.copy(autotuner.configs[0])
    config.kwargs = dict(config.kwargs)
    is_flat = len(autotuner.size_hints) == 1
    for name, minimum in (MIN_FLAT_BLOCK_SIZES if is_flat else MIN_BLOCK_SIZES).items():
        if name in config.kwargs and autotuner.size_hints[name[0].lower()] > 1:
            config.kwargs[name] = max(config.kwargs[name], minimum)
    args, grid = autotuner._interpret_args_grid(args, config)
    check_signature(autotuner, args)
    autotuner.fn[grid](*convert_arguments(autotuner, args), **config.kwargs)


@contextmanager
def enable_triton_interpreter(*, on_cpu=True):
    """Interprets Triton kernels in the block. With `on_cpu`, Inductor uses Triton for the CPU."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("start this process with TRITON_INTERPRET=1")
    # As in Inductor's compiled kernels. The checks would take most of the interpreter's time.
    builder_options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    replacements = [
        (interpreter_builder, "options", builder_options),
        (CachingAutotuner, "precompile", lambda *_, **__: None),
        (CachingAutotuner, "run", interpret_kernel),
        (torch.utils._triton, "triton_hash_with_backend", lambda: "interpreter"),
        (ReduceOps, "generic_reduce", _reduce_pairwise),
        (ScanOps, "generic_scan", _scan_by_doubling),
    ]
    for name, function in LIBDEVICE_FUNCTIONS.items():
        replacements.append((libdevice, name, functools.partial(_call_libdevice, function)))
    options = {"compile_threads": 1, "force_disable_caches": True}
    if on_cpu:
        options["cpu_backend"] = "triton"
        replacements += [
            (torch.utils._triton, "has_triton", lambda *_, **__: True),
            (scheduler, "has_triton", lambda *_, **__: True),
            (CpuInterface, "raise_if_triton_unavailable", lambda *_, **__: None),
            (triton_helpers, "set_driver_to_cpu", lambda *_, **__: None),
        ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(torch._inductor.config.patch(options))
        yield
