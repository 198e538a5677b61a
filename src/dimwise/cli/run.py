"""`dimwise run FILE`: answers a file of queries, one line for each."""

import argparse
import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from dimwise.errors import DimwiseError
from dimwise.queries.answer import Answerer
from dimwise.queries.schema import Query


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="JSON Lines, or - for standard input")


def run(options: argparse.Namespace) -> int:
    # Nodes live long and seldom form cycles, and the process is ours.
    gc.freeze()
    gc.set_threshold(100_000)
    source = sys.stdin.fileno() if options.file == "-" else options.file
    start = time.perf_counter()
    with open(source, encoding="utf-8-sig", errors="replace") as file:
        interactive = sys.stderr.isatty()
        show_progress = interactive and not sys.stdout.isatty()
        lines = _with_progress(file, os.fstat(file.fileno()).st_size) if show_progress else file
        # Whoever writes to a pipe may be waiting for each answer.
        tally = _answer(lines, flush=sys.stdout.isatty() or not file.seekable())
    if interactive:
        seconds = time.perf_counter() - start
        print(
            f"{tally.total():,} queries in {seconds:.2f} s: {tally['answered']:,} answered, "
            f"{tally['open']:,} left open, {tally['errors']:,} unreadable",
            file=sys.stderr,
        )
    return 1 if tally["errors"] else 0


def _with_progress(lines: Iterable[str], size: int) -> Iterator[str]:
    from tqdm import tqdm

    with tqdm(total=size or None, unit="B", unit_scale=True, leave=False) as bar:
        for line in lines:
            yield line
            bar.update(len(line))


def _answer(lines: Iterable[str], flush: bool) -> Counter[str]:
    decode, encode = msgspec.json.Decoder(Query).decode, msgspec.json.Encoder().encode
    answer, out = Answerer().answer, sys.stdout.buffer
    answered = left_open = errors = 0
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        reply: dict[str, Any]
        try:
            result = answer(decode(line))
        except (DimwiseError, msgspec.DecodeError, RecursionError) as error:
            cause = "the file is not UTF-8 text" if "\ufffd" in line or "\0" in line else error
            reply = {"error": f"line {number}: {cause}"}
            errors += 1
        else:
            reply = {"answer": result}
            answered += result is not None
            left_open += result is None
        out.write(encode(reply) + b"\n")
        if flush:
            out.flush()
    out.flush()
    return Counter(answered=answered, open=left_open, errors=errors)
