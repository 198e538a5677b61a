"""Traces small copies of `transformers` architectures, and compares each with eager at many sizes.

Only sizes that the eager model takes are tried, and each `Dim` spans them. An architecture is whole
if no size is refused or wrong. Each run is a fresh fork, and those of one model share a core.
"""

import argparse
import inspect
import io
import logging
import signal
import sys
import warnings
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import measure_cpu_time, run_side_by_side, warm_up

import dimwise.torch

NAMES = Path(__file__).with_suffix(".txt").read_text().split()
SIZES = {
    "input_ids": [
        *[(3, 19), (1, 7), (2, 1), (1, 1), (2, 2)],
        *[(4, 64), (2, 65), (1, 130), (5, 33), (2, 256)],
    ],
    "pixel_values": [
        *[(3, 3, 224, 224), (1, 3, 224, 224), (2, 3, 96, 160), (2, 3, 131, 97)],
        *[(1, 3, 64, 64), (2, 3, 256, 192), (1, 3, 33, 47)],
    ],
    "input_values": [(3, 4000), (1, 4000), (2, 401), (2, 720), (1, 8001), (4, 1234)],
}
# Each value, with the names that configurations have for it.
SHALLOW = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers"
}
NARROW = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size hidden_dim "
    "word_embed_proj_dim",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "dff moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    2: "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv rotary_dim",
    1: "n_group topk_group first_k_dense_replace",
}
PER_STAGE = {"depths": 2, "conv_dim": 16}
MAX_PARAMETERS = 3e7
MAX_CPU_SECONDS = 90
Cases = list[tuple[torch.Tensor, torch.Tensor]]
Row = dict[str, Any]


def shrunk(name: str, tables: list[dict[int, str]]) -> Any:
    config = transformers.AutoConfig.for_model(name)
    for size, fields in (pair for table in tables for pair in table.items()):
        for field in fields.split():
            with suppress(AttributeError, NotImplementedError):  # it is derived from the others
                if type(getattr(config, field, None)) is int:
                    setattr(config, field, size)
    for field, value in vars(config).items():
        if field in PER_STAGE and isinstance(value, (list, tuple)):
            setattr(config, field, [min(n, PER_STAGE[field]) for n in value])
        elif field.endswith("layer_types") and value and tables:
            setattr(config, field, [value[0], value[-1]])
        elif field.endswith("token_id") and type(value) is int:
            setattr(config, field, value % 4)
    if hasattr(config, "vocab_size"):
        config.vocab_size = 128
    return config


class FirstOutput(torch.nn.Module):
    """The first output of a model, from its main input alone."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.inputs = model, [model.main_input_name]
        if self.inputs == ["input_ids"] and model.config.is_encoder_decoder:
            self.inputs.append("decoder_input_ids")
        has_windows = hasattr(model.config, "window_size")
        wanted = {"use_cache": False, "interpolate_pos_encoding": not has_windows}
        accepted = inspect.signature(model.forward).parameters
        self.options = {key: value for key, value in wanted.items() if key in accepted}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(**dict.fromkeys(self.inputs, x), **self.options)[0]


def instance(config: Any) -> tuple[FirstOutput, Cases]:
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("the model is too large")
    torch.manual_seed(0)
    model = FirstOutput(transformers.AutoModel.from_config(config)).eval()
    for layer in model.modules():  # the library's own small weights make deep outputs vanish
        if type(layer) is torch.nn.Conv2d:
            torch.nn.init.kaiming_normal_(layer.weight)
    kind, cases = model.inputs[0], []
    for shape in SIZES[kind]:
        x = torch.randint(4, 100, shape) if kind == "input_ids" else torch.randn(shape)
        with suppress(*[Exception] * bool(cases)):  # the first size is the example, and must run
            y = model(x)
            if 1e-12 < y.abs().max() < 1e12 and torch.equal(y, model(x)):
                cases.append((x, y))
    if len(cases) < 3:
        raise ValueError("eager takes too few sizes")
    return model, cases


def smallest_copy(name: str) -> tuple[FirstOutput, Cases]:
    for tables in [NARROW, SHALLOW], [SHALLOW]:
        with suppress(Exception):
            return instance(shrunk(name, tables))
    return instance(shrunk(name, []))


def exported(model: FirstOutput, cases: Cases, variant: str) -> Any:
    spans = enumerate(zip(*(x.shape for x, _ in cases), strict=True))
    dims = {
        axis: torch.export.Dim(f"d{axis}", min=min(sizes), max=max(sizes))
        for axis, sizes in spans
        if min(sizes) < max(sizes)
    }
    export = dimwise.torch.export if variant == "cover" else torch.export.export
    shapes = None if variant == "static" else (dims,)
    return export(model, (cases[0][0],), dynamic_shapes=shapes).module()


def measure(name: str, mode: str, variant: str) -> Row:
    """`cpu_s` is the time to export, or that of all the calls that compiled."""
    if variant in ("dimwise", "cover"):
        dimwise.torch.install()
    model, cases = smallest_copy(name)
    if mode == "export":
        with redirect_stderr(io.StringIO()):  # a failed export prints its graph
            seconds, run = measure_cpu_time(partial(exported, model, cases, variant))
    else:
        seconds, run = 0.0, torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    row = {"cpu_s": seconds, "graphs": 0, "refused": 0, "wrong": 0}
    counts = torch._dynamo.utils.counters["stats"]
    for x, y in cases[:1] if variant == "static" else cases:
        before = counts["unique_graphs"]
        try:
            seconds, actual = measure_cpu_time(partial(run, x))
        except Exception:
            row["refused"] += 1
            continue
        if counts["unique_graphs"] > before:
            row["graphs"] += 1
            row["cpu_s"] += seconds
        tolerance = 1e-3 * float(y.abs().max())
        row["wrong"] += actual.shape != y.shape or not torch.allclose(actual, y, 1e-3, tolerance)
    return row


def measure_in_time(name: str, mode: str, variant: str) -> Row:
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # it ends the fork
    return measure(name, mode, variant)


def is_whole(row: Row) -> bool:
    return "error" not in row and not row["refused"] and not row["wrong"]


def prepare(mode: str) -> None:
    """Pays for imports in the parent."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    warm_up(["export", "aot_eager"], [])
    torch._dynamo.config.recompile_limit = 64
    measure("distilbert", mode, "stock")
    torch._dynamo.reset()


def compare(names: list[str], mode: str, variants: list[str]) -> dict[str, Row]:
    """Totals for each variant. Times and graphs are of the models that are whole in all of them."""
    results = []
    for name in names:
        results.append(run_side_by_side(partial(measure_in_time, name, mode), variants))
        print(name, results[-1], file=sys.stderr, flush=True)
    shared = [rows for rows in results if all(map(is_whole, rows.values()))]
    return {
        variant: {
            "whole": sum(is_whole(rows[variant]) for rows in results),
            "wrong": sum(bool(rows[variant].get("wrong")) for rows in results),
            "shared": len(shared),
            **{key: sum(rows[variant][key] for rows in shared) for key in ("cpu_s", "graphs")},
        }
        for variant in variants
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--mode", choices=["export", "compile"], default="export")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth name")
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=["stock", "dimwise", "static", "cover"],
        default=["stock", "dimwise"],
        help="for export, cover is dimwise.torch.export, and static is stock at one size",
    )
    options = parser.parse_args()
    prepare(options.mode)
    names = options.names[:: options.every]
    totals = compare(names, options.mode, options.variants)
    print(f"| Of {len(names)} | Whole | Wrong | Whole in all | Their CPU seconds | Their graphs |")
    print("|---|" + "--:|" * 5)
    for variant, row in totals.items():
        print(f"| {variant} | " + " | ".join(f"{value:.0f}" for value in row.values()) + " |")


if __name__ == "__main__":
    main()
