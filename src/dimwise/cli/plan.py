"""`dimwise plan`: gives each buffer of a CSV file or an exported program an offset."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from dimwise.errors import InputError
from dimwise.memory import DEFAULT_BUDGET, Buffer, CapacityError, Plan, plan
from dimwise.memory.csv_io import Table, read_table, write_table
from dimwise.memory.plotting import check_target, plot

_EXIT_IMPOSSIBLE, _EXIT_NOT_FOUND = 1, 3
_MAX_LISTED_BUFFERS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `dimwise plan` to `parser`."""
    parser.add_argument(
        "file", help="CSV with the columns id,lower,upper,size (- for stdin), or a .pt2 program"
    )
    parser.add_argument(
        "--capacity", type=int, metavar="N", help="fit N bytes, instead of as few as possible"
    )
    parser.add_argument(
        "--size",
        type=_parse_size_option,
        action="append",
        default=[],
        metavar="DIM=N",
        help="plan a program at this size, instead of at the dim's maximum",
    )
    parser.add_argument(
        "--largest", metavar="DIM", help="find the largest value of a dim that fits the capacity"
    )
    parser.add_argument(
        "--alignment", type=int, default=1, metavar="N", help="make each offset a multiple of N"
    )
    parser.add_argument(
        "--budget",
        type=int,
        default=DEFAULT_BUDGET,
        metavar="STEPS",
        help="when the search gives up (default: %(default)s, a few seconds)",
    )
    parser.add_argument("--plot", metavar="IMAGE", help="draw the plan to a .png or .svg file")
    parser.epilog = (
        f"Exit status: 0 planned, {_EXIT_IMPOSSIBLE} the capacity is impossible, 2 bad input, "
        f"{_EXIT_NOT_FOUND} no plan within the capacity was found."
    )


def _parse_size_option(text: str) -> tuple[str, int]:
    """Returns the dim name and the value in `text`, which has the form `DIM=N`."""
    name, _, value = text.rpartition("=")
    if not name.strip() or not value.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected DIM=N, such as batch=8, not {text!r}")
    return name.strip(), int(value)


def run(options: argparse.Namespace) -> int:
    """Plans the file in `options`, writes the plan as CSV, and returns the exit status."""
    if options.plot is not None:
        check_target(options.plot)
    is_program = Path(options.file).suffix.lower() == ".pt2"
    if not is_program and (options.size or options.largest):
        raise InputError("--size and --largest need a .pt2 program; a CSV file has no dims")
    if options.largest and options.capacity is None:
        raise InputError("--largest needs the --capacity to fit")

    def plan_buffers(buffers: list[Buffer]) -> Plan:
        """Returns a plan for `buffers` under the command-line options."""
        with _open_progress_bar(options.budget) as progress:
            return plan(
                buffers,
                capacity=options.capacity,
                alignment=options.alignment,
                budget=options.budget,
                progress=progress,
            )

    try:
        if is_program:
            result, notes = _plan_program(options, plan_buffers)
            table = Table(list(result.buffers), [], [[] for _ in result.buffers])
        else:
            table = _read_csv(options.file)
            result, notes = plan_buffers(table.buffers), []
    except CapacityError as error:
        print(f"dimwise: {error}", file=sys.stderr)
        _print_peak_buffers(error.best)
        return _EXIT_IMPOSSIBLE if error.impossible else _EXIT_NOT_FOUND

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        write_table(table, result, sys.stdout)
        sys.stdout.flush()
    finally:
        # Write the summary and the plot even if the reader closes the pipe, as `head` does.
        print(_format_summary(result), *notes, sep="\n", file=sys.stderr)
        if is_program:
            _print_peak_buffers(result)
        if options.plot is not None:
            plot(result, options.plot)
    return 0


def _read_csv(file: str) -> Table:
    """Returns the table in the CSV `file`; `-` is standard input."""
    if file == "-":
        return read_table(sys.stdin.buffer.read(), "stdin")
    return read_table(Path(file).read_bytes(), file)


def _plan_program(
    options: argparse.Namespace, plan_buffers: Callable[[list[Buffer]], Plan]
) -> tuple[Plan, list[str]]:
    """Returns the plan from `plan_buffers` for the program in `options`, and summary lines."""
    from dimwise.program import read_program

    program = read_program(options.file)
    if find_spec("torch") is None:  # its schemas identify the view operators
        raise InputError(f"planning {options.file} needs torch: install dimwise[torch]")
    from dimwise.memory.program.capacity_search import find_largest_size
    from dimwise.memory.program.lifetimes import Lifetimes

    lifetimes, notes = Lifetimes(program), []
    facts = lifetimes.constraints.specialize_dims(dict(options.size))
    if options.largest:
        value, result = find_largest_size(lifetimes, options.largest, facts, plan_buffers)
        notes.append(f"largest {options.largest} that fits {options.capacity:,} bytes: {value}")
    else:
        result = plan_buffers(lifetimes.compute_buffers(facts))
    total = program.weight_bytes + result.size
    return result, [f"weights {program.weight_bytes:,} bytes; with the arena {total:,}", *notes]


@contextlib.contextmanager
def _open_progress_bar(budget: int) -> Iterator[Callable[[int, int], None] | None]:
    """Yields a callback for a bar of `budget` steps, shown after 0.5 s; None off a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        total=budget, desc="searching", unit=" steps", unit_scale=True, delay=0.5, leave=False
    ) as bar:

        def update_bar(step_count: int, size: int) -> None:
            """Advances the bar to `step_count`, and shows `size` as the best arena size."""
            bar.set_postfix_str(f"best {size:,} bytes", refresh=False)
            bar.update(step_count - bar.n)

        yield update_bar


def _format_summary(result: Plan) -> str:
    """Returns the buffer count, size, lower bound and optimality of `result` as one line."""
    text = f"{len(result.buffers):,} buffers in {result.size:,} bytes; "
    text += f"lower bound {result.lower_bound:,}; "
    if result.optimal:
        return text + "optimal"
    return text + f"not proved optimal ({result.size / result.lower_bound - 1:.2%} above the bound)"


def _print_peak_buffers(result: Plan) -> None:
    """Prints to standard error the buffers that are live at the peak of `result`."""
    peak = result.peak()
    if peak:
        print("live at the peak:", file=sys.stderr)
    for buffer in peak[:_MAX_LISTED_BUFFERS]:
        name = str(buffer.id)
        print(f"{buffer.size:>15,}  {name if name.isprintable() else repr(name)}", file=sys.stderr)
    if rest := peak[_MAX_LISTED_BUFFERS:]:
        print(f"{sum(b.size for b in rest):>15,}  {len(rest):,} more", file=sys.stderr)
