"""Emulates a CUDA device on top of `stub.c`, in a process from `build_cuda_environment`.

Dynamo and Inductor take their CUDA code paths for an H100. Device memory is host memory: ATen
operators run on the CPU, and Triton kernels on Triton's interpreter. Nothing here measures time.
"""

import functools
import math
import os
import re
import sys
import types
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only
from triton.backends.nvidia import driver

from support.triton_interpreter import check_signature, enable_triton_interpreter, interpret_kernel

# These launch no kernel, so their CUDA implementations work on the stub.
KERNEL_FREE_OPERATORS = re.compile(
    r"empty|resize|set_|view|as_strided|_reshape_alias|unfold$|record_stream|is_set_to|is_pinned"
    r"|_fused_sdp_choice|_local_scalar|_pin|_efficientzero"
)

_block_counts = None


@contextmanager
def record_launches():
    """Yields a list that receives the block count of each Triton launch, and skips the kernels.

    ATen operators then only allocate their results, so all values are undefined. A kernel with
    several autotuning configurations is recorded with the largest of their grids.
    """
    global _block_counts
    _block_counts = []
    try:
        yield _block_counts
    finally:
        _block_counts = None


def alias_on_host(value):
    """Returns a CPU tensor on the memory of the CUDA tensor `value`."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():  # possibly an `out` argument, which the operator resizes
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    host_storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(host_storage, value.storage_offset(), value.shape, value.stride())


def _allocate_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def _allocate_results(operator, args, kwargs):
    """Returns uninitialized results of `operator`, with the strides that they have on CUDA."""
    with FakeTensorMode() as mode:
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        results = operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, _allocate_like, results)


def _copy_to_device(tensor):
    return _copy_on_host(_allocate_like(tensor), tensor)


def _copy_on_host(destination, source, non_blocking=False):
    if _block_counts is None:
        alias_on_host(destination).copy_(alias_on_host(source))
    return destination


def _run_on_host(operator, *args, **kwargs):
    schema = operator._schema
    # The dispatcher unwraps a Python number that was passed as a tensor.
    args = [
        torch.tensor(value, device="cpu")
        if isinstance(value, int | float) and str(parameter.type) == "Tensor"
        else value
        for value, parameter in zip(args, schema.arguments)
    ]

    def select_outputs(args, kwargs):
        return [
            args[index] if index < len(args) else kwargs[parameter.name]
            for index, parameter in enumerate(schema.arguments)
            if parameter.alias_info and parameter.alias_info.is_write
        ]

    outputs = select_outputs(args, kwargs)
    if _block_counts is not None and not outputs:
        return _allocate_results(operator, args, kwargs)
    if _block_counts is None:
        host_args, host_kwargs = tree_map(alias_on_host, (args, kwargs))
        results = operator(*host_args, **host_kwargs)
        if "convolution" in schema.name:  # the CPU selects other memory formats
            return tree_map(
                lambda output, result: output if output is None else _copy_on_host(output, result),
                _allocate_results(operator, args, kwargs),
                results,
            )
        if not any(result.alias_info for result in schema.returns):
            return tree_map_only(torch.Tensor, _copy_to_device, results)
        for output, result in zip(outputs, select_outputs(host_args, host_kwargs)):
            if isinstance(result, torch.Tensor) and result.shape != output.shape:
                _copy_on_host(output.resize_(result.shape), result)
    return None if not schema.returns else outputs[0] if len(outputs) == 1 else tuple(outputs)


def _register_host_kernels(library):
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or KERNEL_FREE_OPERATORS.search(packet):
            continue
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, "CUDA")
        if has_kernel or packet in ("convolution", "convolution_backward"):
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(_run_on_host, operator), "CUDA")
    library.impl("copy_", _copy_on_host, "CUDA")


def _launch_kernel(autotuner, *args, stream=None):
    if _block_counts is None:
        interpret_kernel(autotuner, *map(alias_on_host, args))
    else:
        check_signature(autotuner, args)
        grids = [autotuner._interpret_args_grid(args, config)[1] for config in autotuner.configs]
        _block_counts.append(max(map(math.prod, grids)))


@functools.cache
def install_device():
    """Enables the device "cuda" for the rest of the process. The cache keeps its kernels alive."""
    if "libcuda" not in os.environ.get("LD_PRELOAD", ""):
        raise RuntimeError("start this process with the variables of build_cuda_environment()")
    sys.modules["torchao"] = None  # importing it loads CUDA kernels
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda._is_in_bad_fork = lambda: False  # the stub has no state that a fork invalidates
    properties = {"max_shared_mem": 232448, "multiprocessor_count": 132, "warpSize": 32}
    driver.CudaUtils = lambda: types.SimpleNamespace(get_device_properties=lambda _: properties)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # each registration overrides a kernel
        _register_host_kernels(library)
    return library


@contextmanager
def emulate_cuda():
    """Makes eager operators and torch.compile work on the device "cuda" in the block."""
    install_device()
    with (
        enable_triton_interpreter(on_cpu=False),
        mock.patch.object(CachingAutotuner, "run", _launch_kernel),
        torch._inductor.config.patch(shape_padding=False),  # decided by benchmarks
    ):
        yield
