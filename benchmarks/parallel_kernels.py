"""Times Inductor's C++ kernels with a symbolic row count against static ones, on several threads.

Each kernel is traced at one row count and run at others. Batches of calls alternate between the
variants, and each keeps its shortest wall time, so the machine should be idle.
"""

import argparse
import time
import timeit
import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import dimwise.torch

KERNELS = {
    "bias_gelu": lambda x, bias: F.gelu(x + bias),
    "amax": lambda x, bias: (x * bias).amax(),
    "softmax": lambda x, bias: (x + bias).softmax(-1),
    "layer_norm": lambda x, bias: F.layer_norm(x, bias.shape, bias, bias),
}
MODES = ("compile", "cpp_wrapper", "aoti")
BATCH_SECONDS, SECONDS_PER_ROW = 0.001, 0.5


def compile_kernel(name: str, args: Any, mode: str, *, is_dynamic: bool) -> Callable[..., Any]:
    """Returns the kernel `name` compiled in `mode` for `args`, with `is_dynamic` rows."""
    # Dynamo caches by code object, so each variant has a copy.
    function = types.FunctionType(KERNELS[name].__code__.replace(), globals())
    if mode == "aoti":
        module = type("Kernel", (torch.nn.Module,), {"forward": staticmethod(function)})()
        shapes = ({0: torch.export.Dim("rows", min=1)}, None) if is_dynamic else None
        program = torch.export.export(module, args, dynamic_shapes=shapes)
        return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    torch._dynamo.mark_static(args[0], 1)
    options = {"cpp_wrapper": mode == "cpp_wrapper"}
    compiled = torch.compile(function, dynamic=is_dynamic, options=options)
    compiled(*args)
    return compiled


def measure_minima(calls: list[Callable[[], Any]]) -> list[float]:
    """Returns the shortest seconds of each of `calls`, from alternating batches."""
    count = max(int(BATCH_SECONDS / min(timeit.repeat(calls[0], number=1))), 1)
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + SECONDS_PER_ROW
    while len(samples[0]) < 5 or time.perf_counter() < deadline:
        for call, seconds in zip(calls, samples):
            seconds.append(timeit.timeit(call, number=count) / count)
    return [*map(min, samples)]


def print_kernel_rows(name: str, options: argparse.Namespace) -> None:
    """Prints a row of the table for each row count in `options` that the kernel `name` runs at."""
    bias = torch.nn.Parameter(torch.randn(options.columns))

    def create_args(row_count: int) -> Any:
        """Returns arguments with `row_count` rows."""
        return torch.randn(row_count, options.columns), bias

    with nullcontext() if options.stock else dimwise.torch.enabled():
        dynamic = [
            compile_kernel(name, create_args(row_count), options.mode, is_dynamic=True)
            for row_count in options.traced_rows
        ]
    for row_count in options.rows:
        static = compile_kernel(name, create_args(row_count), options.mode, is_dynamic=False)
        args = create_args(row_count)
        # Stock torch compiles a static graph for one row.
        with torch.compiler.set_stance("default" if options.stock else "fail_on_recompile"):
            for function in dynamic:
                torch.testing.assert_close(function(*args), static(*args), atol=1e-2, rtol=1e-3)
            baseline, *times = measure_minima([partial(f, *args) for f in (static, *dynamic)])
        ratios = " | ".join(f"{seconds / baseline:.2f}" for seconds in times)
        print(f"| {name} | {row_count:,} | {baseline * 1e6:,.1f} | {ratios} |", flush=True)


def main() -> None:
    """Prints the time of each dynamic kernel relative to the static one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--mode", choices=MODES, default=MODES[0])
    parser.add_argument("--traced-rows", nargs="+", type=int, default=[2, 256])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4096])
    parser.add_argument("--columns", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="leave the plug-in out")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    columns = [f"Traced at {row_count} / static" for row_count in options.traced_rows]
    print(f"| Kernel | Rows | Static, µs | {' | '.join(columns)} |")
    print("|---|" + "--:|" * (len(columns) + 2))
    for name in options.kernels:
        print_kernel_rows(name, options)


if __name__ == "__main__":
    main()
