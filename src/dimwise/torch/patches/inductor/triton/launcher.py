"""Launches the version of a Triton kernel that suits the sizes.

This file is copied into each module that Inductor generates, which thus runs without dimwise.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile


def compute_multiplier(divisor: int) -> tuple[int, int]:
    """Returns `m - 2**32` and `s`, where `n // divisor == n * m >> s` for `0 <= n < 2**31`.

    With `s = 31 + ceil(log2(divisor))` and `m = ceil(2**s / divisor)`, the error of `n * m / 2**s`
    is below `2**(31 - s) <= 1 / divisor`, and `2**31 <= m < 2**32`. A `divisor` of 0 counts as 1.
    """
    divisor = max(divisor, 1)
    shift = 31 + (divisor - 1).bit_length()
    return ((1 << shift) - 1) // divisor + 1 - (1 << 32), shift


class KernelDispatcher:
    """Stands for a kernel, and launches its first version whose condition holds."""

    def __init__(
        self, first_size_index: int, select_version: Callable[..., Any], kernels: list[Any]
    ) -> None:
        """Creates a dispatcher on the arguments from `first_size_index` on.

        `select_version` maps them to an index into `kernels`, and to that version's divisors. A
        kernel is a function that returns it, or the arguments of `AsyncCompile.triton`.
        """
        self._first_size_index, self._select_version = first_size_index, select_version
        self._kernels, self._compiled = kernels, dict[int, Any]()
        self.get_launch = functools.lru_cache(1024)(self._prepare_launch)

    def start_compilation(self) -> None:
        """Starts to compile every version."""
        for index in range(len(self._kernels)):
            self._start_version(index)

    def finish_compilation(self) -> None:
        """Waits until every version is compiled."""
        for index in range(len(self._kernels)):
            self._compile_version(index)

    def _start_version(self, index: int) -> Any:
        """Returns the kernel at `index`, or a future of it."""
        if index not in self._compiled:
            kernel = self._kernels[index]
            self._compiled[index] = kernel() if callable(kernel) else AsyncCompile().triton(*kernel)
        return self._compiled[index]

    def _compile_version(self, index: int) -> Any:
        """Returns the kernel at `index`."""
        kernel = self._start_version(index)
        if hasattr(kernel, "result"):
            kernel = self._compiled[index] = kernel.result()
        return kernel

    def _prepare_launch(self, *sizes: int) -> tuple[Any, tuple[int, ...]]:
        """Returns the kernel for `sizes`, and its multipliers and shifts."""
        index, divisors = self._select_version(*sizes)
        kernel = self._compile_version(index)
        if kernel.device_props.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # Benchmarks synchronize the device, which would abort the capture of a CUDA graph.
            kernel.inductor_meta["coordinate_descent_tuning"] = False
            kernel.use_first_config(None)
        return kernel, tuple(value for divisor in divisors for value in compute_multiplier(divisor))

    def run(self, *args: Any, stream: Any) -> None:
        """Launches the version for `args` on `stream`."""
        kernel, multipliers = self.get_launch(*args[self._first_size_index :])
        launch = kernel.run
        launch(*args, *multipliers, stream=stream)
