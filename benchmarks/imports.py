"""Times new processes that import torch and trace nothing, with and without the plug-in."""

import argparse
import os
import resource
import subprocess
import sys

INSTALL = "import dimwise.torch; dimwise.torch.install()"
OPTIMIZE = "import torch; torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()"
CASES = {
    "`import torch`, `DIMWISE=1`": ("import torch", "import torch", "1"),
    "`import torch`, `install()`": ("import torch", INSTALL, ""),
    "An optimizer step, which imports Dynamo, `DIMWISE=1`": (OPTIMIZE, OPTIMIZE, "1"),
}
"""The code without the plug-in, the code with it, and the value of `DIMWISE` for the latter."""


def measure_process(code: str, variable: str) -> float:
    """Returns the CPU seconds of a process that runs `code` with `DIMWISE` set to `variable`."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"DIMWISE": variable}, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def main() -> None:
    """Prints the least CPU time of each case, from alternating runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeat_count = parser.parse_args().repeats
    print("| Process | stock, s | dimwise, s | Ratio |\n|---|--:|--:|--:|")
    for label, (stock_code, code, variable) in CASES.items():
        runs = [
            (measure_process(stock_code, ""), measure_process(code, variable))
            for _ in range(repeat_count)
        ]
        stock, plugin = map(min, zip(*runs))
        print(f"| {label} | {stock:.2f} | {plugin:.2f} | {plugin / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
