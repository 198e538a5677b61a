"""Times the routes that people ship by, at full depth, with and without the plug-in.

Models have their published depth and random, narrow weights: tracing time does not depend on width.
Each run is a fresh fork, and those of one job share a core, so that they meet the same load. Times
are its CPU seconds, without the C++ compiler. For `torch.compile` they are those of all the calls
that a model needs to be ready for every size, less a second round.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import architectures
import torch
from harness import measure_cpu_time, measure_workload, run_side_by_side, warm_up
from torch.export import Dim
from workloads import TEXT, WORKLOADS, Call, hf

import dimwise.torch

VARIANTS = ("stock", "dimwise", "static")
SIZES = architectures.SIZES["input_ids"]
PROMPT_SIZES = [(1, 7), (1, 19), (2, 2), (1, 1), (3, 33)]
Job = Callable[[bool], float]
"""From whether shapes are dynamic to CPU seconds."""


def ids(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, 128, (batch, length))


def decoder(layers: int) -> Any:
    net = hf("llama", num_hidden_layers=layers, num_key_value_heads=2, use_cache=False, **TEXT)
    batch, length = Dim("batch", min=1, max=64), Dim("length", min=1, max=2048)
    return Call(net, lambda m, x: m(x)[0]), (ids(3, 19),), {0: batch, 1: length}


def vision_transformer() -> Any:
    net = hf("dinov2", hidden_size=64, num_attention_heads=4, num_hidden_layers=12, image_size=224)
    dims = dict.fromkeys((0, 2, 3), Dim.AUTO)
    return Call(net, lambda m, x: m(x)[0]), (torch.randn(2, 3, 140, 196),), dims


def speech() -> Any:
    sides = {"layers": 4, "attention_heads": 4, "ffn_dim": 128}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    net = hf("whisper", d_model=64, vocab_size=128, **sizes, **tokens)

    def run(m: Any, x: torch.Tensor) -> torch.Tensor:
        return m(torch.ones(x.shape[0], 80, 3000), decoder_input_ids=x, use_cache=False)[0]

    return Call(net, run), (ids(2, 9),), {0: Dim.AUTO, 1: Dim.AUTO}


def exported(build: Any, then: Callable[..., Any], dynamic: bool) -> float:
    model, args, dims = build()
    return measure_cpu_time(
        lambda: then(model, args, dynamic_shapes=((dims,),) if dynamic else None)
    )[0]


def to_onnx(model: Any, args: Any, dynamic_shapes: Any) -> Any:
    return torch.onnx.export(model, args, dynamic_shapes=dynamic_shapes, verbose=False)


def to_executorch(model: Any, args: Any, dynamic_shapes: Any) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def compiling(calls: list[Callable[[], Any]]) -> float:
    """The time of all the calls, less what they take once compiled."""
    first, again = (measure_cpu_time(lambda: [call() for call in calls])[0] for _ in range(2))
    return first - again


def one_size(backend: str, dynamic: bool) -> float:
    model, args, _ = decoder(24)
    return compiling([partial(torch.compile(model, backend=backend, dynamic=dynamic), *args)])


def marked(dynamic: bool) -> float:
    model, (x,), _ = decoder(12)
    if dynamic:
        torch._dynamo.mark_dynamic(x, [0, 1])
    return compiling([partial(torch.compile(model, backend="aot_eager"), x)])


def create_generator(kind: str) -> Any:
    """Returns a model of `kind`, "t5" or "llama", that has a `generate` method."""
    import transformers

    if kind == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "vocab_size": 128}
        config = transformers.T5Config(num_layers=6, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config).eval()
    else:
        config = transformers.LlamaConfig(num_hidden_layers=12, num_key_value_heads=2, **TEXT)
        model = transformers.LlamaForCausalLM(config).eval()
    return model


def generating(kind: str, backend: str, dynamic: bool, **options: Any) -> float:
    model = create_generator(kind)
    model.forward = torch.compile(model.forward, backend=backend, dynamic=True)
    generate = partial(model.generate, max_new_tokens=4, min_new_tokens=4, **options)
    return compiling([partial(generate, ids(*size)) for size in PROMPT_SIZES])


def time_default_compile(kind: str, dynamic: bool, *, is_large_batch_first: bool) -> float:
    """Returns the seconds of `torch.compile` with no options, over the input sizes of `kind`.

    The first call has the largest batch if `is_large_batch_first`, and else a batch of 1.
    """
    if kind == "bert":
        model = hf(kind, num_hidden_layers=12, use_cache=False, **TEXT)
        run, sizes = torch.compile(Call(model, lambda m, x: m(x)[0])), SIZES
    else:
        model = create_generator(kind)
        model.forward = torch.compile(model.forward)
        run, sizes = partial(model.generate, max_new_tokens=4, min_new_tokens=4), PROMPT_SIZES
    sizes = sorted(sizes, key=lambda size: size[0], reverse=is_large_batch_first)
    return compiling([partial(run, ids(*size)) for size in sizes])


def from_warm_caches(job: Job, dynamic: bool) -> float:
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        torch.compiler.config.force_disable_caches = False
        if not (child := os.fork()):
            job(dynamic)
            os._exit(0)
        os.waitpid(child, 0)
        return job(dynamic)


def training(dynamic: bool) -> float:
    torch.set_grad_enabled(True)
    model = hf("bert", num_hidden_layers=12, **TEXT).train()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    sizes = [(8, 17), (8, 8), (8, 64), (8, 33), (1, 12), (3, 40)]
    return compiling([lambda s=s: compiled(ids(*s))[0].square().mean().backward() for s in sizes])


def every_size(kind: str, dynamic: bool) -> float:
    extra = {"num_key_value_heads": 2} if kind == "llama" else {}
    model = hf(kind, num_hidden_layers=12, use_cache=False, **extra, **TEXT)
    compiled = torch.compile(Call(model, lambda m, x: m(x)[0]), backend="aot_eager", dynamic=True)
    return compiling([partial(compiled, ids(*size)) for size in SIZES])


# Each has its label, and whether static shapes are a fair comparison. Other scripts run a None.
JOBS: dict[str, tuple[str, Job | None, bool]] = {
    "export": (
        "24-layer Llama, export",
        partial(exported, partial(decoder, 24), torch.export.export),
        True,
    ),
    "aot_eager": ("24-layer Llama, aot_eager", partial(one_size, "aot_eager"), True),
    "inductor": ("24-layer Llama, Inductor", partial(one_size, "inductor"), True),
    "architectures": ("The architectures that stock exports, together", None, True),
    "onnx_whisper": ("Whisper to ONNX", partial(exported, speech, to_onnx), True),
    "onnx_dinov2": ("DINOv2 to ONNX", partial(exported, vision_transformer, to_onnx), True),
    "onnx_smollm": ("SmolLM2 to ONNX", partial(exported, partial(decoder, 30), to_onnx), True),
    "executorch": (
        "12-layer Llama to ExecuTorch with XNNPACK",
        partial(exported, partial(decoder, 12), to_executorch),
        True,
    ),
    "mark_dynamic": ("12-layer Llama, mark_dynamic", marked, True),
    "bert_sizes": ("BERT, ten input sizes", partial(every_size, "bert"), False),
    "llama_sizes": ("Llama, ten input sizes", partial(every_size, "llama"), False),
    "generate": ("generate(), five prompts", partial(generating, "llama", "aot_eager"), False),
    "generate_warm": (
        "generate(), warm Inductor caches",
        partial(from_warm_caches, partial(generating, "llama", "inductor")),
        False,
    ),
    **{
        f"default_{name}_{order}": (
            f"{label}, defaults, {first} first",
            partial(time_default_compile, kind, is_large_batch_first=order == "large"),
            False,
        )
        for name, kind, label in [
            ("bert", "bert", "BERT, ten input sizes"),
            ("generate", "llama", "generate(), five prompts"),
        ]
        for order, first in [("one", "batch 1"), ("large", "largest batch")]
    },
    "training": ("Training BERT, six batch shapes", training, False),
    "beam_search": ("T5 beam search", partial(generating, "t5", "aot_eager", num_beams=3), False),
    "jagged50": ("50 jagged features, Inductor", None, False),
    "jagged400": ("400 jagged features, Inductor", None, False),
}
FIRST_CALL_ONLY = ("aot_eager", "inductor", "mark_dynamic", "jagged50", "jagged400")
STOCK_IS_TOO_SLOW = ("jagged400",)


def measure(name: str, variant: str) -> dict[str, Any]:
    if variant == "dimwise":
        dimwise.torch.install()
    torch.manual_seed(0)
    torch._dynamo.utils.counters.clear()
    gc.collect()
    seconds = JOBS[name][1](variant != "static")
    return {"cpu_s": seconds, "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def run_job(name: str, variants: list[str]) -> dict[str, dict[str, Any]]:
    excluded = ["static"] * (not JOBS[name][2]) + ["stock"] * (name in STOCK_IS_TOO_SLOW)
    variants = [variant for variant in variants if variant not in excluded]
    if name == "architectures":
        return architectures.compare(architectures.NAMES, "export", variants)
    if name in WORKLOADS:
        return run_side_by_side(partial(measure_workload, name, "inductor", check=False), variants)
    return run_side_by_side(partial(measure, name), variants)


def prepare(names: list[str]) -> None:
    """Pays for imports in the parent."""
    architectures.prepare("export")
    warm_up(["inductor"], ["bert", "llama_kv"])
    for word, then in ("onnx", to_onnx), ("executorch", to_executorch):
        if any(word in name for name in names):
            then(torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),), dynamic_shapes=None)


def medians(path: Path) -> dict[str, dict[str, Any]]:
    runs = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, path.read_text().splitlines()):
        if "cpu_s" in row:
            runs[row["name"]][row["variant"]].append((row["cpu_s"], row.get("graphs", 0)))
    return {
        name: {variant: statistics.median_low(rows) for variant, rows in runs[name].items()}
        for name in JOBS
        if "dimwise" in runs[name]
    }


def print_table(results: dict[str, dict[str, Any]]) -> None:
    print("| Job | stock, s | dimwise, s | Speed-up | Static, s | dimwise / static | Graphs |")
    print("|---|" + "--:|" * 6)
    for name, row in results.items():
        (before, many), (after, few) = row.get("stock", (0, 0)), row["dimwise"]
        static = row.get("static")
        cells = [JOBS[name][0], f"{before:.1f}" if before else "", f"{after:.1f}"]
        cells.append(f"{before / after:.2f}x" if before else "")
        cells += [f"{static[0]:.1f}", f"{after / static[0]:.2f}"] if static else ["", ""]
        print(f"| {' | '.join(cells)} | {f'{many} → {few}' if many else ''} |")


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    results = {name: row for name, row in results.items() if name not in FIRST_CALL_ONLY}
    results = {name: row for name, row in results.items() if "stock" in row}
    figure = Figure(figsize=(8.5, 1.3 + 0.32 * len(results)), layout="constrained")
    panel = figure.subplots()
    rows = sorted(results.items(), key=lambda item: -item[1]["stock"][0])
    for index, (_, row) in enumerate(rows):
        before, after = row["stock"][0], row["dimwise"][0]
        bars = panel.barh(index, [before, after], color=["#d9dce1", "#1f6feb"])
        text = f"  {before:.0f} → {after:.0f} s"
        panel.text(max(before, after), index, text, va="center", size=8)
    panel.set(yticks=range(len(rows)), yticklabels=[JOBS[name][0] for name, _ in rows])
    panel.set(xlabel="CPU seconds", ylim=(len(rows) - 0.4, -0.6))
    panel.margins(x=0.14)
    panel.spines[["top", "right"]].set_visible(False)
    labels = [f"torch {torch.__version__.split('+')[0]}", "after dimwise.torch.install()"]
    panel.legend(bars, labels, loc="lower right", frameon=False)
    figure.suptitle("Time until a model is ready for every size in its range")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--repeats", type=int, default=1, help="0 only prints the results file")
    parser.add_argument("--results", type=Path, help="a JSON lines file to add the runs to")
    parser.add_argument("--plot", type=Path, help="an image file to draw the times in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        results = options.results or Path(scratch, "results.jsonl")
        if options.repeats:
            prepare(options.jobs)
        for name in options.jobs * options.repeats:
            for variant, row in run_job(name, options.variants).items():
                line = json.dumps({"name": name, "variant": variant} | row)
                print(line, file=sys.stderr, flush=True)
                with results.open("a") as file:
                    print(line, file=file)
        found = medians(results)
    print_table(found)
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
