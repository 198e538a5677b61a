"""Times `dimwise run` beside other engines on a query file, as CPU time, and prints a table.

For dimwise, the whole process is timed, less a run on an empty file. For a peer, only building
and solving count: not its start-up, nor reading and parsing the queries.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

import dimwise as dw
from dimwise.queries.answer import Answerer
from dimwise.queries.schema import Query

GROUPS = {
    "decide, bounds": ("decide", "bounds"),
    "all four kinds": ("decide", "bounds", "simplify", "block"),
}


def process_seconds(path):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run([sys.executable, "-m", "dimwise", "run", path], stdout=subprocess.DEVNULL)
    return used() - before


def whole_seconds(lines):
    with tempfile.TemporaryDirectory() as folder:
        full, empty = Path(folder, "full.jsonl"), Path(folder, "empty.jsonl")
        full.write_text("".join(lines))
        empty.touch()
        return statistics.median(process_seconds(full) - process_seconds(empty) for _ in range(5))


def solve_seconds(lines):
    """The questions alone, each in a context whose facts are already digested."""
    answerer, total = Answerer(), 0.0
    for line in lines:
        query = msgspec.json.decode(line, type=Query)
        ctx = answerer.context(query)
        ctx.prover.absorb_lazy_facts()
        e = answerer.parse(query.expr)
        start = time.process_time()
        answerer.ask(ctx, e, query)
        total += time.process_time() - start
    return total


def peer_replies(peer, path):
    script = Path(__file__).with_name("peers.py")
    output = subprocess.run(
        [sys.executable, script, peer, path], stdout=subprocess.PIPE, check=True
    )
    replies = [json.loads(line) for line in output.stdout.splitlines()]
    if errors := [reply["error"] for reply in replies if "error" in reply]:
        print(f"{peer} fails on {len(errors)} queries, whose time is left out: {errors[0]}")
    return replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--peers", nargs="+", default=["torch", "tvm-default"])
    options = parser.parse_args()
    lines = [line for line in options.file.read_text().splitlines(keepends=True) if line.strip()]
    kinds = [json.loads(line)["kind"] for line in lines]
    replies = {peer: peer_replies(peer, options.file) for peer in options.peers}
    print(f"{options.file.name}, {'compiled' if dw.COMPILED else 'interpreted'} build\n")
    print("| Queries | Engine | Total, s | Times dimwise | Solve only, s | Times dimwise |")
    print("|---|---|--:|--:|--:|--:|")
    for group, wanted in GROUPS.items():
        chosen = [line for line, kind in zip(lines, kinds) if kind in wanted]
        whole, solve = whole_seconds(chosen), solve_seconds(chosen)
        print(f"| {group} ({len(chosen):,}) | dimwise | {whole:.2f} | | {solve:.2f} | |")
        for peer, answers in replies.items():
            answers = [answer for answer, kind in zip(answers, kinds) if kind in wanted]
            solving = sum(answer.get("solve_us", 0) for answer in answers) / 1e6
            total = solving + sum(answer.get("build_us", 0) for answer in answers) / 1e6
            ratios = f"{total:.2f} | {total / whole:.1f} | {solving:.2f} | {solving / solve:.1f}"
            print(f"| | {peer} | {ratios} |")


if __name__ == "__main__":
    main()
