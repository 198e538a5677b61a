"""Times printing and compiling an index beside sympy and torch. Prints a Markdown table."""

import time
from collections.abc import Callable
from timeit import Timer

import sympy
from torch.utils._sympy.printers import CppPrinter, PythonPrinter

import dimwise as dw
from dimwise.sympy import to_sympy


def microseconds(action: Callable[[], object]) -> float:
    count, seconds = Timer(action, timer=time.process_time).autorange()
    return seconds / count * 1e6


def rows(rank: int) -> list[tuple[str, float, float]]:
    """For the index of a transposed view with `rank` symbolic dims."""
    ctx = dw.Context()
    dims = [ctx.symbol(f"s{k}", min=1) for k in range(rank)]
    i = ctx.symbol("i", min=0)
    index = dw.sum(i // dw.prod(dims[:k]) % dims[k] * dw.prod(dims[k + 1 :]) for k in range(rank))
    plain, for_torch = to_sympy(index), to_sympy(index, torch=True, context=ctx)
    symbols = [to_sympy(symbol) for symbol in index.free_symbols]
    ours, theirs = dw.to_function(index), sympy.lambdify(symbols, plain, "math")
    point = [12345] + [3] * rank
    assert ours(*point) == theirs(*point)
    pairs = {
        "print C (torch)": (lambda: dw.to_c(index, ctx), lambda: CppPrinter().doprint(for_torch)),
        "print Python (torch)": (
            lambda: dw.to_python(index),
            lambda: PythonPrinter().doprint(for_torch),
        ),
        "compile (lambdify)": (
            lambda: dw.to_function(index),
            lambda: sympy.lambdify(symbols, plain, "math"),
        ),
        "call (lambdify)": (lambda: ours(*point), lambda: theirs(*point)),
    }
    return [(name, microseconds(a), microseconds(b)) for name, (a, b) in pairs.items()]


def main() -> None:
    print("| Task (peer) | Rank | dimwise, µs | Peer, µs | Ratio |\n|---|---|---|---|---|")
    for rank in (4, 40):
        for name, ours, theirs in rows(rank):
            print(f"| {name} | {rank} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
