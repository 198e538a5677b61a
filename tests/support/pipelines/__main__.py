"""The fuzzer's command line. It starts one process for each hash seed, and sums their tallies."""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support import pipelines
from support.cuda.environment import build_cuda_environment

BACKEND_NAMES = ["aot_eager", "triton", "cpp", "export", "onnx", "aoti", "executorch"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=pipelines.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", choices=BACKEND_NAMES)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--hash-seeds",
        nargs="+",
        default=["1", "2", "3", "4"],
        help="values of PYTHONHASHSEED; each gets an equal share of the seeds (default: 1 2 3 4)",
    )
    parser.add_argument(
        "--code-interval",
        type=int,
        default=5,
        help="compare generated code for seeds that are multiples of this; 0 for none (default: 5)",
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"count must be at least 1, got {options.count}")
    return options


def run_batch(options, seeds, hash_seed):
    """Fuzzes `seeds` in a subprocess with empty disk caches, and returns its tally."""
    with tempfile.TemporaryDirectory() as directory:
        is_cuda = options.backend == "triton"
        environment = build_cuda_environment(directory) if is_cuda else dict(os.environ)
        environment |= {"PYTHONHASHSEED": hash_seed, "TORCHINDUCTOR_CACHE_DIR": directory}
        tally_path = Path(directory, "tally.json")
        arguments = [options.backend, seeds[0], len(seeds), options.code_interval, tally_path]
        command = [sys.executable, "-m", "support.pipelines.campaign", *map(str, arguments)]
        subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, check=True)
        return json.loads(tally_path.read_text())


def main():
    options, tally = parse_arguments(), Counter()
    seeds = range(options.first_seed, options.first_seed + options.count)
    batch_size = math.ceil(len(seeds) / len(options.hash_seeds))
    batches = itertools.batched(seeds, batch_size, strict=False)
    for batch, hash_seed in zip(batches, options.hash_seeds):
        tally.update(run_batch(options, batch, hash_seed))
        print(f"finished seeds {batch[0]} to {batch[-1]}, hash seed {hash_seed}", flush=True)
    for name, count in sorted(tally.items()):
        print(f"{count:7} {name}")
    times = os.times()
    seconds = (times.children_user + times.children_system) / options.count
    print(f"{options.backend}: {tally['faults']} faults, {seconds:.2f} CPU seconds per seed")
    return bool(tally["faults"])


if __name__ == "__main__":
    sys.exit(main())
