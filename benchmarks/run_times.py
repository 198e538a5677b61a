"""Times the code that Inductor generates with and without the plug-in, at each size of a model.

Both variants compile with `dynamic=True` on the same calls, in one process. Their timed calls then
alternate on one thread, and each keeps its median CPU time.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from architectures import Cases, smallest_copy

import dimwise.torch

NAMES = ["bert", "llama", "t5", "gpt2", "resnet", "convnext", "segformer", "wav2vec2"]
MIN_CALL_COUNT, MIN_SECONDS = 15, 0.5


def compile_variant(model: Any, cases: Cases, *, has_plugin: bool) -> Callable[..., Any]:
    """Returns `model` compiled for all `cases`, with the plug-in if `has_plugin` is set."""
    # Dynamo caches by code object, so each variant has a function of its own.
    function = (lambda x: model(x)) if has_plugin else (lambda tensor: model(tensor))
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    with dimwise.torch.enabled() if has_plugin else nullcontext():
        for x, expected in cases:
            tolerance = 1e-3 * float(expected.abs().max())
            torch.testing.assert_close(compiled(x), expected, rtol=1e-3, atol=tolerance)
    return compiled


def measure_medians(functions: list[Callable[..., Any]], x: torch.Tensor) -> list[float]:
    """Returns the median CPU seconds of each of `functions` on `x`, from alternating calls."""
    samples: list[list[float]] = [[] for _ in functions]
    deadline = time.thread_time() + MIN_SECONDS
    while len(samples[0]) < MIN_CALL_COUNT or time.thread_time() < deadline:
        for function, seconds in zip(functions, samples):
            start = time.thread_time()
            function(x)
            seconds.append(time.thread_time() - start)
    return [*map(statistics.median, samples)]


def main() -> None:
    """Prints the run time with the plug-in, relative to stock torch, for each model and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 64
    for name in parser.parse_args().names:
        torch._dynamo.reset()
        model, cases = smallest_copy(name)
        variants = [compile_variant(model, cases, has_plugin=flag) for flag in (False, True)]
        for x, _ in cases:
            with torch.compiler.set_stance("fail_on_recompile"):
                stock, plugin = measure_medians(variants, x)
            row = f"{name:10} {list(x.shape)!s:18} stock {stock * 1e3:8.3f} ms"
            print(f"{row}, plug-in {plugin / stock:.2f}x", flush=True)


if __name__ == "__main__":
    main()
