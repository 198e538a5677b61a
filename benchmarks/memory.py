"""Times the memory planner: `python benchmarks/memory.py [--minimalloc FOLDER] [--pte]`.

FOLDER holds MiniMalloc's "challenging" files, named NAME.CAPACITY.csv. Times are CPU seconds.
"""

import argparse
import random
import resource
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dimwise.memory import plan
from support.lifetimes import GRAPHS, load, scattered


def timed(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def table(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def over_bound(size, result):
    return f"{size / result.lower_bound:.3f}"


def largest_inputs():
    table("100,000 buffers, living for up to", "Arena / bound", "Seconds", "Peak RSS so far, MB")
    for longest in (10, 50, 100_000):
        result, seconds = timed(plan, scattered(random.Random(0), 100_000, longest))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        row(f"{longest:,}", over_bound(result.size, result), f"{seconds:.1f}", megabytes)


def challenges(folder):
    table("MiniMalloc's file", "Buffers", "Greedy / capacity", "Seconds to fit")
    total = 0
    for path in sorted(folder.glob("*.csv")):
        buffers, capacity = load(path), int(path.suffixes[0][1:])
        _, seconds = timed(plan, buffers, capacity=capacity)
        total += seconds
        greedy = plan(buffers, budget=0).size / capacity
        row(path.stem, len(buffers), f"{greedy:.2f}", f"{seconds:.2f}")
    row("all", "", "", f"{total:.2f}")


def real_graphs():
    import torch
    from executorch.exir.memory_planning import greedy
    from executorch.exir.tensor import TensorSpec

    table("Graph", "Buffers", "Arena / bound", "Seconds", "ExecuTorch / bound", "Its seconds")
    for path in GRAPHS:
        buffers = load(path)
        result, seconds = timed(plan, buffers)
        specs = [TensorSpec(torch.uint8, torch.Size([buffer.size])) for buffer in buffers]
        for spec, buffer in zip(specs, buffers):
            spec.lifetime = [buffer.lower, buffer.upper - 1]
        stock, stock_seconds = timed(greedy, 16, specs, None, None)
        ours = over_bound(result.size, result), f"{seconds:.3f}"
        theirs = over_bound(stock.bufsizes[1], result), f"{stock_seconds:.3f}"
        row(path.stem, len(buffers), *ours, *theirs)


def lowered_models():
    import torch
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from executorch.runtime import Runtime
    from transformers import AutoConfig, AutoModel

    from dimwise.executorch import backend_config

    class FirstOutput(torch.nn.Module):
        def __init__(self, kind, **config):
            super().__init__()
            self.model = AutoModel.from_config(AutoConfig.for_model(kind, **config)).eval()

        def forward(self, x):
            return self.model(x)[0]

    torch.set_grad_enabled(False)
    text = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "use_cache": False}
    text |= {"intermediate_size": 128, "num_hidden_layers": 2}
    stages = {"hidden_sizes": [8, 16, 32, 64], "depths": [2] * 4, "layer_type": "basic"}
    models = [
        (FirstOutput("bert", **text), 1, lambda n: torch.randint(128, (1, n))),
        (FirstOutput("llama", **text), 1, lambda n: torch.randint(128, (1, n))),
        (FirstOutput("resnet", embedding_size=8, **stages), 0, lambda n: torch.rand(n, 3, 64, 64)),
    ]
    lower = partial(to_edge, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    table(".pte, one dim up to 64", "Arena", "to_executorch, s", "Stock's arena", "Stock's s")
    for model, dim, example in models:
        shapes = ({dim: torch.export.Dim("n", min=2, max=64)},)
        cells = []
        for config in (backend_config(), ExecutorchBackendConfig()):
            program = lower(torch.export.export(model, (example(7),), dynamic_shapes=shapes))
            lowered, seconds = timed(program.to_executorch, config)
            loaded = Runtime.get().load_program(lowered.buffer)
            method = loaded.load_method("forward")
            for x in map(example, (2, 23, 64)):
                torch.testing.assert_close(method.execute([x])[0], model(x), atol=1e-3, rtol=1e-3)
            arena = lowered.executorch_program.execution_plan[0].non_const_buffer_sizes[1]
            cells += [f"{arena:,}", f"{seconds:.2f}"]
        row(model.model.config.model_type, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minimalloc", type=Path, metavar="FOLDER")
    parser.add_argument("--pte", action="store_true", help="also lower and run three models")
    options = parser.parse_args()
    largest_inputs()  # first, so that torch is not yet in the peak of memory
    if options.minimalloc:
        challenges(options.minimalloc)
    real_graphs()
    if options.pte:
        lowered_models()


if __name__ == "__main__":
    main()
