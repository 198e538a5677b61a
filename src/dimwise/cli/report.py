"""`dimwise report model.pt2`: prints the sizes that a saved program accepts."""

import argparse

from dimwise.torch.diagnostics.report import report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a program saved by torch.export.save; no code in it is run")


def run(options: argparse.Namespace) -> int:
    for line in str(report(options.file)).split("\n"):
        print(line if line.isprintable() else repr(line))
    return 0
