"""`dimwise prove`: prints true, false or unknown, and why. The status is 0 only for true."""

import argparse
import sys

from dimwise.cli import question


def configure(parser: argparse.ArgumentParser) -> None:
    question.configure(parser, "n//2 <= n")


def run(options: argparse.Namespace) -> int:
    ctx, e = question.read(options)
    explanation = ctx.explain(e)
    print({True: "true", False: "false", None: "unknown"}[explanation.answer])
    print(explanation, file=sys.stderr)
    return 0 if explanation.answer else 1
