"""The arguments that the commands for a single question share."""

import argparse

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.index.context import Context


def configure(parser: argparse.ArgumentParser, example: str) -> None:
    hint = f"such as '{example}'; put -- before one that starts -"
    parser.add_argument("expression", help=hint.replace("%", "%%"))
    parser.add_argument(
        "-a", "--assume", action="append", default=[], metavar="FACT", help="such as 'n >= 0'"
    )
    parser.add_argument(
        "-l",
        "--loop",
        action="append",
        default=[],
        metavar="VAR=EXTENT",
        help="a loop with 0 <= VAR < EXTENT; outermost first",
    )
    parser.add_argument(
        "--real", action="append", default=[], metavar="NAME", help="a symbol that is a float"
    )


def read(options: argparse.Namespace) -> tuple[Context, Expr]:
    """The context that the options describe, and the expression."""
    ctx = Context()
    for name in options.real:
        ctx.symbol(name, real=True)
    for loop in options.loop:
        name, equals, extent = loop.partition("=")
        if not equals:
            raise InputError(f"--loop takes VAR=EXTENT, such as i=4*n, not {loop!r}")
        ctx.loop(name.strip(), extent).__enter__()
    for fact in options.assume:
        ctx.assume(fact)
    return ctx, ctx.parse(options.expression)
