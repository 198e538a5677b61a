"""Compiles models of their published width to Triton kernels, with and without the plug-in.

Each variant has a process of its own, with torch's caches off. All compile at once, and then take
turns on the GPU. Compile times are CPU seconds for three sizes, with Triton's but without `ptxas`.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from harness import compute_outputs, measure_cpu_time, warm_up
from torch.utils._pytree import tree_leaves, tree_map
from workloads import Workload, text, training, vision

import dimwise.torch

TEXT_SIZES = [(32, 384), (5, 77), (1, 130)]
IMAGE_SIZES = [(32, 224, 256), (3, 160, 288), (1, 192, 192)]
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
bert = partial(text, "bert", num_hidden_layers=4)
MODELS: dict[str, tuple[Callable[[], Workload], list[Any]]] = {
    "bert": (bert, TEXT_SIZES),
    "bert_train": (partial(training, bert), TEXT_SIZES),
    "gpt2": (partial(text, "gpt2", n_layer=4), TEXT_SIZES),
    "llama": (partial(text, "llama", num_hidden_layers=4, **LLAMA), TEXT_SIZES),
    "resnet": (partial(vision, "resnet", 0, 0, 0, depths=[1] * 4), IMAGE_SIZES),
    "convnext": (partial(vision, "convnext", 0, 0, 0, depths=[1] * 4), IMAGE_SIZES),
}


def largest_error(actual: Any, expected: Any) -> float:
    """Relative to the largest value that eager gives."""
    pairs = [(a, b) for a, b in zip(tree_leaves(actual), tree_leaves(expected)) if b is not None]
    return float(max((a - b).abs().max() for a, b in pairs) / max(b.abs().max() for _, b in pairs))


def measure(name: str, variant: str, all_compiled: Any, turn: Any) -> dict[str, float]:
    try:
        warm_up([], [])
        torch.compile(torch.sin)(torch.ones(4, device="cuda"))  # pays for Triton's imports
        if variant == "dimwise":
            dimwise.torch.install()
        torch.manual_seed(0)
        build, sizes = MODELS[name]
        work = build()
        torch.set_grad_enabled(work.training)
        compiled = torch.compile(work.model.cuda(), dynamic=True, fullgraph=True)
        trials = [tree_map(torch.Tensor.cuda, work.inputs(*size)) for size in sizes]
        expected = [compute_outputs(work, work.model, args) for args in trials]
        torch._dynamo.utils.counters.clear()
        seconds, actual = measure_cpu_time(
            lambda: [compute_outputs(work, compiled, args) for args in trials]
        )
    finally:
        all_compiled.wait()
    from triton.testing import do_bench

    with turn:
        run = partial(compute_outputs, work, compiled, trials[0])
        milliseconds = do_bench(run, warmup=200, rep=1000, return_mode="median")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    error = max(map(largest_error, actual, expected, strict=False))
    return {"cpu_s": seconds, "graphs": graphs, "run_ms": milliseconds, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args().models
    jobs = [(name, variant) for name in names for variant in ("stock", "dimwise")]
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, processes.Manager() as manager:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        shared = manager.Barrier(len(jobs)), manager.Lock()
        with ProcessPoolExecutor(len(jobs), processes) as pool:
            runs = {job: pool.submit(measure, *job, *shared) for job in jobs}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; stock → dimwise\n")
    print("| Model | Compile time, s | Graphs | Run time, ms | Largest error |\n|---|" + "--:|" * 4)
    formats = {"cpu_s": ".1f", "graphs": "d", "run_ms": ".2f", "error": ".0e"}
    for name in names:
        pair = runs[name, "stock"], runs[name, "dimwise"]
        cells = [
            " → ".join(
                "fails" if run.exception() else f"{run.result()[key]:{form}}" for run in pair
            )
            for key, form in formats.items()
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    for job, run in runs.items():
        if run.exception():
            print(*job, repr(run.exception())[:300])


if __name__ == "__main__":
    main()
