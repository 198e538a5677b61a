"""`dimwise bounds`: prints the least and the greatest value."""

import argparse

from dimwise.cli import question


def configure(parser: argparse.ArgumentParser) -> None:
    question.configure(parser, "n - n % 8")


def run(options: argparse.Namespace) -> int:
    ctx, e = question.read(options)
    lower, upper = ctx.bounds(e)
    print(f"[{'-oo' if lower is None else lower}, {'oo' if upper is None else upper}]")
    return 0
