"""Times a workload in forked processes that share one core, for the plug-in's benchmarks."""

import gc
import importlib
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from threading import BrokenBarrierError
from typing import Any

import torch
from torch import nn
from workloads import WORKLOADS, Workload, noise

import dimwise.torch

_barrier: Any = None


def compute_outputs(work: Workload, model: Callable[..., Any], args: Any) -> Any:
    """Returns the result of `model` on `args`, with the gradients if `work` is for training."""
    result = model(*args)
    if not work.training:
        return result
    parameters = list(work.model.parameters())
    return result, torch.autograd.grad(result.square().mean(), parameters, allow_unused=True)


def trace_workload(
    work: Workload, args: Any, mode: str, dynamic: bool
) -> Callable[[], Callable[..., Any]]:
    """Exports or compiles `work` in `mode`, and returns a function that returns the callable."""
    if mode.startswith("export"):
        shapes = work.dynamic_shapes if dynamic else None
        program = torch.export.export(work.model, args, dynamic_shapes=shapes)
        return (program.run_decompositions() if mode == "export_decomp" else program).module
    compiled = torch.compile(work.model, backend=mode, dynamic=dynamic, fullgraph=True)
    compute_outputs(work, compiled, args)
    return lambda: compiled


def warm_up(modes: list[str], names: list[str]) -> None:
    """Configures torch, builds the workloads in `names`, and triggers the imports of `modes`."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.compiler.config.force_disable_caches = True
    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    importlib.import_module("torch._inductor.config").compile_threads = 1
    with dimwise.torch.enabled():
        pass
    for name in names:
        WORKLOADS[name]()
    tiny = Workload(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), None, noise, [])
    for mode in modes:
        trace_workload(tiny, noise(2, 4), mode, dynamic=False)
        torch._dynamo.reset()


def count_admitted_sizes(work: Workload, run: Callable[..., Any]) -> int:
    """Compares `run` with eager on the other sizes of `work`; returns how many the guards admit."""
    admitted = 0
    for size in work.sizes[1:]:
        args = work.inputs(*size)
        try:
            expected = compute_outputs(work, work.model, args)
        except RuntimeError:  # too small for the model itself
            continue
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                actual = compute_outputs(work, run, args)
        except (AssertionError, RuntimeError) as error:
            if "Guard failed" in str(error) or "Detected recompile" in str(error):
                continue
            raise
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        admitted += 1
    return admitted


def measure_cpu_time(action: Callable[[], Any]) -> tuple[float, Any]:
    """Calls `action`, and returns its CPU seconds and its result."""
    start = time.process_time()
    result = action()
    return time.process_time() - start, result


def measure_workload(name: str, mode: str, variant: str, check: bool) -> dict[str, Any]:
    """Returns the times and peak memory of workload `name` in `mode`, for one `variant`.

    With `check`, it also compares the plug-in's results with eager. Call it through
    `run_side_by_side`, which sets up the barrier that it waits on.
    """
    if "dimwise" in variant:
        dimwise.torch.install()
    dynamic = "static" not in variant
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    torch.set_grad_enabled(work.training)
    args = work.inputs(*work.sizes[0])
    gc.collect()
    seconds, result = measure_cpu_time(lambda: trace_workload(work, args, mode, dynamic))
    wait_for_other_variants()  # a concurrent compilation would evict the CPU's caches
    row = {"cpu_s": seconds, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if not mode.startswith("export"):  # the first call also ran the model once
        runs = [
            measure_cpu_time(lambda: compute_outputs(work, result(), args))[0] for _ in range(20)
        ]
        row["run_s"] = min(runs)
        row["cpu_s"] -= row["run_s"]
    if check and variant == "dimwise":
        row["admitted"] = count_admitted_sizes(work, result())
    return row


def initialize_worker(core: set[int], barrier: Any) -> None:
    """Pins this process to `core`, and stores the `barrier` that the variants share."""
    global _barrier
    _barrier = barrier
    os.sched_setaffinity(0, core)
    torch.set_num_threads(1)  # or autograd's threads race to rebuild the pool after fork


def wait_for_other_variants() -> None:
    """Blocks until every variant reaches the barrier, or one fails."""
    with suppress(BrokenBarrierError):  # another variant has failed
        _barrier.wait()


def run_side_by_side(run: Callable[[str], dict[str, Any]], variants: list[str]) -> dict[str, Any]:
    """Returns `run(variant)`, or its error, for each of `variants`.

    Each runs in its own fork, all on one core, so that a drift in its speed affects them equally.
    """
    forks = multiprocessing.get_context("fork")
    shared = {max(os.sched_getaffinity(0))}, forks.Barrier(len(variants))
    with ExitStack() as stack:
        futures = {
            variant: stack.enter_context(
                ProcessPoolExecutor(1, forks, initialize_worker, shared)
            ).submit(run, variant)
            for variant in variants
        }
        wait(futures.values(), return_when=FIRST_EXCEPTION)
        if any(future.done() and future.exception() for future in futures.values()):
            shared[1].abort()
    return {
        variant: {"error": repr(future.exception())[:300]}
        if future.exception()
        else future.result()
        for variant, future in futures.items()
    }
