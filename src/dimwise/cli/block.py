"""`dimwise block`: prints dims, strides and offset. The status is 1 if there are none."""

import argparse

from dimwise.cli import question
from dimwise.errors import InputError
from dimwise.index.blocks import match_block


def configure(parser: argparse.ArgumentParser) -> None:
    question.configure(parser, "i // n + 4 * (i % n)")
    parser.add_argument("--var", help="the loop variable to match; by default the innermost")


def run(options: argparse.Namespace) -> int:
    ctx, e = question.read(options)
    if not ctx.prover.extents:
        raise InputError("name the loop to match, such as --loop i=4*n")
    block = match_block(ctx, e, options.var or list(ctx.prover.extents)[-1])
    if block is None:
        print("not a block")
        return 1
    print(f"dims: {list(block.dims)}\nstrides: {list(block.strides)}\noffset: {block.offset}")
    return 0
