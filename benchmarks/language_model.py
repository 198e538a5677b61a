"""Exports SmolLM2 with its cache by `export_calls` and by transformers' `export_for_generation`.

It reports the CPU time of each export, and of each ONNX graph on one thread of onnxruntime. The
graphs run in turn on the same inputs, and each time is the least of its repetitions.
"""

import argparse
import logging
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
import transformers
from harness import measure_cpu_time, run_side_by_side, wait_for_other_variants
from transformers.exporters import exporter_dynamo, exporter_onnx

import dimwise.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = ["transformers", "dimwise"]
STAGES = ["prefill", "decode"]
RUNS = [("prefill", 1, 32, 0), ("prefill", 4, 64, 0), ("decode", 1, 1, 64), ("decode", 4, 1, 512)]
"""The stage, the batch size, the number of new tokens and the number of cached ones."""


def create_request(batch_size: int, length: int) -> dict[str, torch.Tensor]:
    """Returns arguments of `generate` for `batch_size` prompts of `length`; the first is padded."""
    mask = torch.ones(batch_size, length, dtype=torch.long)
    mask[0, 0] = 0
    return {"input_ids": torch.randint(4, 100, mask.shape), "attention_mask": mask}


def export_recorded_calls(model: Any) -> dimwise.torch.ExportedCalls:
    """Returns the programs of `model` for two recorded requests."""
    with dimwise.torch.record_calls(model) as calls:
        for sizes in (2, 5), (3, 11):
            model.generate(**create_request(*sizes), max_new_tokens=3)
    return dimwise.torch.export_calls(calls)


def export_variant(directory: Path, variant: str) -> dict[str, float]:
    """Writes the ONNX graphs of `variant` to `directory`, and returns its export's CPU seconds."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    paths, request = [directory / f"{variant}_{s}.onnx" for s in STAGES], create_request(2, 5)
    wait_for_other_variants()
    if variant == "dimwise":
        seconds, exported = measure_cpu_time(partial(export_recorded_calls, model))
        for path, program in zip(paths, exported.programs.values(), strict=True):
            torch.onnx.export(program, f=path, verbose=False)
        return {"seconds": seconds}
    export = exporter_dynamo.DynamoExporter().export_for_generation
    config = exporter_dynamo.DynamoConfig(dynamic=True)
    seconds, _ = measure_cpu_time(partial(export, model, request, config))
    exporter = exporter_onnx.OnnxExporter()
    graphs = exporter.export_for_generation(model, request, exporter_onnx.OnnxConfig(dynamic=True))
    for path, stage in zip(paths, STAGES, strict=True):
        exporter.save_program(graphs.components[stage].program, path)
    return {"seconds": seconds}


def create_feed(session: Any, batch_size: int, length: int, cached: int) -> dict[str, Any]:
    """Returns inputs of `session` for `batch_size` rows of `length` tokens after `cached` ones."""
    feed, config = {}, transformers.AutoConfig.from_pretrained(NAME)
    for entry in session.get_inputs():
        if re.search("keys|values", entry.name):
            shape = batch_size, config.num_key_value_heads, cached, config.head_dim
            feed[entry.name] = numpy.full(shape, 0.1, numpy.float32)
        else:
            width = cached + length if "mask" in entry.name else length
            feed[entry.name] = numpy.ones((batch_size, width), numpy.int64)
    return feed


def compare_graphs(directory: Path, repetition_count: int) -> None:
    """Prints the least of `repetition_count` times of the graphs in `directory`, for each run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for stage in STAGES:
        paths = [directory / f"{variant}_{stage}.onnx" for variant in VARIANTS]
        sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
        for sizes in (run[1:] for run in RUNS if run[0] == stage):
            calls = [partial(s.run, None, create_feed(s, *sizes)) for s in sessions]
            rounds = [[measure_cpu_time(c)[0] for c in calls] for _ in range(repetition_count)]
            baseline, ours = map(min, zip(*rounds))
            print(f"{stage} {sizes}: {baseline:.4f} s, {ours:.4f} s, ratio {ours / baseline:.3f}")


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=45)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as directory:
        print(run_side_by_side(partial(export_variant, Path(directory)), VARIANTS), flush=True)
        compare_graphs(Path(directory), arguments.repetitions)


if __name__ == "__main__":
    main()
