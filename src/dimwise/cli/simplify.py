"""`dimwise simplify`: prints an equal, simpler expression."""

import argparse

from dimwise.cli import question


def configure(parser: argparse.ArgumentParser) -> None:
    question.configure(parser, "i // n * n + i % n")


def run(options: argparse.Namespace) -> int:
    ctx, e = question.read(options)
    print(ctx.simplify(e))
    return 0
