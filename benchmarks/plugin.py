"""Times `torch.export` and `torch.compile` with and without the plug-in, and checks the results.

Each run is a fresh fork of one process that has paid for the imports. Times are the CPU seconds
of that fork, without its C++ compiler, with torch's compile caches off.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from harness import measure_workload, run_side_by_side, warm_up
from workloads import ALWAYS_FAILS, MODES, STOCK_FAILS, WORKLOADS

VARIANTS = ("stock", "dimwise", "static", "static+dimwise")
CHECKED_SIZES = 5
Results = dict[tuple[str, str], dict[str, list[dict[str, Any]]]]


def run_all(options: argparse.Namespace) -> None:
    """Appends a line to the results file for each run, so that an interrupted job loses none."""
    warm_up(options.modes, options.workloads)
    for mode in options.modes:
        for name in options.workloads:
            if (name, mode) in ALWAYS_FAILS or (name.endswith("_train") and "export" in mode):
                continue
            for repeat in range(options.repeats):
                fails = (name, mode) in STOCK_FAILS
                variants = [v for v in options.variants if v != "stock" or not fails]
                run = partial(measure_workload, name, mode, check=options.check and not repeat)
                for variant, row in run_side_by_side(run, variants).items():
                    line = json.dumps({"name": name, "mode": mode, "variant": variant} | row)
                    print(line, file=sys.stderr, flush=True)
                    with options.results.open("a") as file:
                        print(line, file=file)


def load(path: Path) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, path.read_text().splitlines()):
        results[row["mode"], row["name"]][row["variant"]].append(row)
    return results


def typical(rows: list[dict[str, Any]], field: str = "cpu_s") -> float | None:
    values = [row[field] for row in rows if field in row]
    # A model runs for about a millisecond, which noise can double but never shorten.
    return (min if field == "run_s" else statistics.median)(values) if values else None


def ratio(runs: dict[str, Any], above: str, below: str, field: str = "cpu_s") -> float | None:
    a, b = typical(runs[above], field), typical(runs[below], field)
    return a / b if a and b else None


def print_tables(results: Results) -> None:
    def cell(value: float | None, unit: str = "") -> str:
        return "" if value is None else f"{value:.2f}{unit}"

    print(
        "| Mode | Workload | stock, s | dimwise, s | Speed-up | Static, s | Static speed-up |",
        end="",
    )
    print(" Peak memory | Run time | Sizes equal to eager |\n|---|---|" + "--:|" * 8)
    speedups = defaultdict(list)
    for (mode, name), runs in results.items():
        speedup = ratio(runs, "stock", "dimwise")
        if speedup and (mode, name) != ("export", "swin"):
            speedups[mode].append(speedup)
        failed = any("error" in row for row in runs["dimwise"])
        admitted = typical(runs["dimwise"], "admitted")
        short = admitted is not None and admitted < CHECKED_SIZES
        cells = [
            *(cell(typical(runs[variant])) for variant in VARIANTS[:2]),
            cell(speedup, "x"),
            cell(typical(runs["static"])),
            cell(ratio(runs, "static", "static+dimwise"), "x"),
            *(cell(ratio(runs, "dimwise", "stock", field), "x") for field in ("peak_mb", "run_s")),
            "FAILED" if failed else "" if admitted is None else f"{admitted:.0f}{' only' * short}",
        ]
        print(f"| {mode} | {name} | {' | '.join(cells)} |")
    print("\n| Mode | Workloads | Geometric mean of speed-ups |\n|---|--:|--:|")
    for mode, values in speedups.items():
        label = "export, without swin" if mode == "export" else mode
        print(f"| {label} | {len(values)} | {statistics.geometric_mean(values):.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS[:2]))
    parser.add_argument("--repeats", type=int, default=3, help="0 only prints the results file")
    parser.add_argument("--check", action="store_true", help="compare with eager on other sizes")
    parser.add_argument("--results", type=Path, help="a JSON lines file to add the runs to")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        options.results = options.results or Path(scratch, "results.jsonl")
        if options.repeats:
            run_all(options)
        results = load(options.results)
    print_tables(results)


if __name__ == "__main__":
    main()
