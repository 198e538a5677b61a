"""Builds AOTInductor packages for the emulated device, and interprets the kernels they launch."""

import ctypes
import os
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.codecache import CudaKernelParamCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, config_to_dict
from torch.utils import cpp_extension
from triton.runtime.interpreter import TensorHandle

from support.cuda.environment import find_include_directories
from support.triton_interpreter import check_signature, convert_arguments

LaunchCallback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)


def _get_runtime_signature(autotuner):
    constants = autotuner.configs[0].kwargs
    return {k: v for k, v in autotuner.triton_meta["signature"].items() if k not in constants}


def _save_kernel(autotuner):
    """Records `autotuner` for the C++ wrapper, as autotuning does, with its name as the binary."""
    name, parameters = autotuner.inductor_meta["kernel_name"], [*_get_runtime_signature(autotuner)]
    params = {"mangled_name": name, "num_warps": 1, "shared_mem": 0}
    params |= {"def_args": parameters, "call_args": parameters}
    params |= {"triton_meta": autotuner.triton_meta, "inductor_meta": autotuner.inductor_meta}
    params["config"] = config_to_dict(autotuner.configs[0])
    CudaKernelParamCache.set(name, params, name.encode(), "cubin")


def _interpret_launch(autotuner, grid, addresses):
    """Runs `autotuner` on `grid`, with the arguments that `addresses` point to."""
    types = [*_get_runtime_signature(autotuner).values()]
    values = [
        (ctypes.c_int32 if name == "i32" else ctypes.c_int64).from_address(addresses[index]).value
        for index, name in enumerate(types)
    ]
    check_signature(autotuner, values)
    args = convert_arguments(autotuner, values)
    for index, name in enumerate(types):
        if name.startswith("*"):
            dtype = tl.str_to_ty(name, None)
            args[index] = tl.tensor(TensorHandle(np.array([args[index]], np.uint64), dtype), dtype)
    autotuner.fn[grid](*args, **autotuner.configs[0].kwargs)


@contextmanager
def emulate_packages():
    """Makes AOTInductor work in the block, and yields a list of each launched kernel's autotuner.

    The block must be inside `emulate_cuda`.
    """
    autotuners, launches = {}, []

    def autotune_kernel(autotuner, *args, stream=None):
        check_signature(autotuner, args)
        autotuners[autotuner.inductor_meta["kernel_name"]] = autotuner
        _save_kernel(autotuner)

    @LaunchCallback
    def launch_kernel(name, x, y, z, addresses):
        try:
            launches.append(autotuners[name.decode()])
            _interpret_launch(launches[-1], (x, y, z), addresses)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    stub_path = Path(os.environ["LD_PRELOAD"])
    callback = ctypes.c_void_p.in_dll(ctypes.CDLL(stub_path), "launch_callback")
    callback.value = ctypes.cast(launch_kernel, ctypes.c_void_p).value
    if not (link := stub_path.with_name("libcuda.so")).exists():
        link.symlink_to(stub_path)
    runtime_headers, triton_headers = find_include_directories()[-2:]
    paths = {"CPATH": str(triton_headers), "LIBRARY_PATH": str(stub_path.parent)}
    with (
        mock.patch.dict(os.environ, paths),
        mock.patch.object(cpp_extension, "CUDA_HOME", str(runtime_headers.parent)),
        mock.patch.object(CachingAutotuner, "run", autotune_kernel),
        torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}),
    ):
        yield launches
