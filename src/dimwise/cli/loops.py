"""`dimwise loops`: prints the optimised form of the kernels in a Python file."""

import argparse
import sys
from importlib.util import decode_source, find_spec
from pathlib import Path

from dimwise.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a Python file with kernels, which is not run (- for stdin)")
    parser.add_argument("--emit", choices=["python", "c"], default="python", help="default: python")
    parser.add_argument("--kernel", metavar="NAME", help="one function, in place of all kernels")
    parser.add_argument(
        "--explain", action="store_true", help="say which transformations were refused, and why"
    )
    parser.epilog = "Exit status: 0 printed, 1 printed but an access overruns, 2 bad input."


def run(options: argparse.Namespace) -> int:
    if find_spec("numpy") is None:
        raise InputError("this command needs NumPy: install dimwise[loops]")
    from dimwise.loops.api import checked
    from dimwise.loops.frontend.source import read_source
    from dimwise.loops.ir.printer import module_text

    data = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    try:
        source = decode_source(data)
    except (SyntaxError, UnicodeError) as error:
        raise InputError(f"{options.file} is not UTF-8 text: {error}") from None
    try:
        kernels = [checked(program) for program in read_source(source, options.kernel)]
    except InputError as error:
        raise InputError(f"{options.file}: {error}") from None

    def on_refusal(error: Exception) -> None:
        print(f"dimwise: {error}", file=sys.stderr)

    optimized = [
        kernel.optimize(on_refusal=on_refusal if options.explain else None) for kernel in kernels
    ]
    if options.emit == "c":
        text = "\n".join(kernel.to_c("check") for kernel in optimized)
    else:
        text = module_text([kernel.program for kernel in optimized])
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
    overruns = [(k.name, f) for k in kernels for f in k.check_bounds() if f.status == "overrun"]
    for name, finding in overruns:
        print(f"dimwise: in {name}, {finding}", file=sys.stderr)
    return 1 if overruns else 0
