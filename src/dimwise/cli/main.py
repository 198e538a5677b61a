"""Dispatches to the subcommand and reports its errors.

Each subcommand is a module of this package with `configure(parser)` and `run(options) -> int`.
Only the chosen one is imported, which keeps start-up short.
"""

import argparse
import importlib
import os
import sys

from dimwise import COMPILED, __version__
from dimwise.errors import DimwiseError

COMMANDS = {
    "prove": "decide whether a claim always holds",
    "bounds": "find the least and greatest value of an expression",
    "simplify": "simplify an index under loop ranges and facts",
    "block": "match an index as a strided block",
    "run": "answer a file of queries",
    "plan": "place buffers in one memory arena",
    "loops": "optimise the loop kernels in a Python file",
    "torch": "run a script with the PyTorch plug-in switched on",
    "report": "show the sizes that a saved program accepts",
}


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line `arguments` (default: `sys.argv[1:]`) and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="dimwise", description="Symbolic shape and index arithmetic for tensor compilers."
    )
    build = "compiled" if COMPILED else "interpreted"
    parser.add_argument("--version", action="version", version=f"dimwise {__version__} ({build})")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"dimwise.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does; the flush at exit must not raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DimwiseError, OSError) as error:
        print(f"dimwise: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
