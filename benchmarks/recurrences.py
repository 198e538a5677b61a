"""Times a model's loop over the length, exported once, against the graph unrolled for one length.

    python benchmarks/recurrences.py mamba onnx aoti

The models have one recurrent layer and random weights. Each result is first compared with eager.
Times are the least CPU time of several calls on one thread. Memory is the growth of the resident
set's peak during a first call, which needs Linux.
"""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

import dimwise.torch

type Run = Callable[[torch.Tensor], torch.Tensor]
MAX_LENGTH = 4096
VOCABULARY_SIZE = 128
CONFIGS: dict[str, dict[str, Any]] = {
    "mamba": {"hidden_size": 128, "state_size": 16},
    "qwen3_next": {
        "hidden_size": 64,
        "intermediate_size": 64,
        "layer_types": ["linear_attention"],
        "mlp_only_layers": [0],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}


class Encoder(torch.nn.Module):
    """The hidden states of one layer of an architecture."""

    def __init__(self, architecture: str) -> None:
        """Creates the `transformers` model `architecture`."""
        super().__init__()
        config = transformers.AutoConfig.for_model(
            architecture, vocab_size=VOCABULARY_SIZE, num_hidden_layers=1, **CONFIGS[architecture]
        )
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the last hidden states for `ids`."""
        return self.model(ids, use_cache=False)[0]


def lower_to_onnx(program: ExportedProgram) -> Run:
    """Returns `program` as an onnxruntime session."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])


def lower_to_aoti(program: ExportedProgram) -> Run:
    """Returns `program` as a loaded AOTInductor package."""
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))


def lower_to_executorch(program: ExportedProgram) -> Run:
    """Returns `program` as an ExecuTorch method."""
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
    return lambda ids: loaded.load_method("forward").execute([ids])[0]


RUNTIMES = {"onnx": lower_to_onnx, "aoti": lower_to_aoti, "executorch": lower_to_executorch}


def read_peak_megabytes() -> float:
    """Returns the peak resident set of this process, and resets it to the current one."""
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(peak) / 1024


def create_ids(length: int) -> torch.Tensor:
    """Returns one random sequence of `length` tokens."""
    return torch.randint(VOCABULARY_SIZE, (1, length))


def measure_call(run: Run, model: Encoder, length: int) -> tuple[float, float]:
    """Returns the milliseconds and megabytes of `run` at `length`, where it must equal `model`."""
    ids = create_ids(length)
    read_peak_megabytes()
    baseline = read_peak_megabytes()
    actual = run(ids)
    megabytes = read_peak_megabytes() - baseline
    torch.testing.assert_close(actual, model(ids), rtol=1e-3, atol=1e-3)
    seconds = []
    for _ in range(max(3, 5000 // (length + 250))):
        start = time.process_time()
        run(ids)
        seconds.append(time.process_time() - start)
    return 1000 * min(seconds), megabytes


def main() -> None:
    """Prints the measurements for the command line's architecture and runtimes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=CONFIGS)
    parser.add_argument("runtimes", nargs="+", choices=RUNTIMES)
    parser.add_argument("--unrolled-length", type=int, default=256, help="0 for no unrolled graph")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = Encoder(options.architecture).eval().requires_grad_(requires_grad=False)
    shapes = {"ids": {1: Dim("length", min=1, max=MAX_LENGTH)}}
    program = dimwise.torch.export(model, (create_ids(200),), dynamic_shapes=shapes)
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    print(f"{options.architecture}: {sum(len(graph.nodes) for graph in graphs)} nodes", flush=True)
    for name in options.runtimes:
        run = RUNTIMES[name](program)
        for length in 1, 63, 65, 256, 1024, MAX_LENGTH:
            milliseconds, megabytes = measure_call(run, model, length)
            print(f"{name} at {length}: {milliseconds:.2f} ms, {megabytes:.0f} MB", flush=True)
        if length := options.unrolled_length:
            unrolled = RUNTIMES[name](torch.export.export(model, (create_ids(length),)))
            loop_time, unrolled_time = (measure_call(f, model, length)[0] for f in (run, unrolled))
            print(f"{name} at {length}: {loop_time / unrolled_time:.2f} times the unrolled graph")


if __name__ == "__main__":
    main()
