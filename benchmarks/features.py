"""Times each public feature at three sizes, ten times apart, and prints a table.

Each size runs in a fresh fork, stopped after `--limit` seconds. Its time is the best of five, or of
as many as start within two seconds: CPU time, with that of any process that it starts, building the
input included. The ratios are those of each step. A run that gives a wrong result is an error.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dimwise as dw
import dimwise.loops
import dimwise.memory

CASES = []


def case(area, title, smallest):
    return lambda function: CASES.append((area, title, smallest, function))


def sizes(ctx, count, **ends):
    return [ctx.symbol(f"v{k}", **ends) for k in range(count)]


def offsets(count):
    """A context with `count` ordered offsets, as a ragged batch has."""
    ctx = dw.Context()
    ends = sizes(ctx, count + 1, min=0)
    for a, b in itertools.pairwise(ends):
        ctx.assume(a <= b)
    ctx.assume(ends[-1] <= 4096)
    return ctx, ends


def long_index(count):
    ctx = dw.Context()
    i, n = ctx.symbol("i", 0, 9999), ctx.symbol("n", 1, 99)
    return ctx, dw.sum((k + 1) * ((i - k) // (n + k) % 7) for k in range(count))


def downsampled(size, count):
    for _ in range(count):
        yield (size := dw.conv_length(size + 1, 3, stride=2, padding=1))


def stages(count):
    lines = ["def stages(n: size, m: size, t0: f32[n, m], out: f32[n, m]):"]
    for k in range(count):
        target = "out" if k == count - 1 else f"t{k + 1}"
        lines += [f"    {target} = empty((n, m), f32)"] * (target != "out")
        lines += ["    for i in range(n):", "        for j in range(m):"]
        lines.append(f"            {target}[i, j] = t{k}[i, j] * 2 + t0[i, m - 1 - j]")
    return "\n".join(lines) + "\n"


def lifetimes(count):
    rng = random.Random(count)
    return [
        (k, k, k + 1 + int(rng.expovariate(0.2)), 64 * rng.randint(1, 40)) for k in range(count)
    ]


def command(*arguments, text=""):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_text(text)
        line = [sys.executable, "-m", "dimwise", *arguments]
        return subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stdout


@case("Engine", "print and parse an index of N terms", 100)
def _(count):
    e = long_index(count)[1]
    assert dw.parse(str(e)) is e


@case("Engine", "substitute, evaluate and pickle it", 100)
def _(count):
    e = long_index(count)[1]
    assert pickle.loads(pickle.dumps(e)).substitute(n=8).evaluate(i=5) == e.evaluate(i=5, n=8)


@case("Engine", "bound it", 100)
def _(count):
    ctx, e = long_index(count)
    assert ctx.bounds(e).lower >= 0


@case("Engine", "N questions in scopes of one context", 100)
def _(count):
    ctx = dw.Context()
    n = ctx.symbol("n", min=1)
    for k in range(count):
        with ctx.loop("i", n + k) as i, ctx.assuming(n % 4 == 0):
            assert ctx.decide(i // 4 * 4 + 3 < n + k + 4)


@case("Engine", "bound each of N lengths between N ordered offsets", 10)
def _(count):
    ctx, ends = offsets(count)
    assert all(ctx.bounds(b - a).lower == 0 for a, b in itertools.pairwise(ends))


@case("Engine", "explain a proof through N facts", 10)
def _(count):
    ctx, ends = offsets(count)
    assert ctx.explain(ends[0] <= ends[-1]).answer is True


@case("Engine", "witnesses for a claim under N facts", 10)
def _(count):
    ctx, ends = offsets(count)
    assert ctx.explain(ends[count // 2] >= 100).false_at


@case("Engine", "name a contradiction among N facts", 10)
def _(count):
    ctx, ends = offsets(count)
    with contextlib.suppress(dw.ContradictionError):
        ctx.assume(ends[0] > ends[-1])
        raise AssertionError


@case("Engine", "pickle a context of N facts", 100)
def _(count):
    ctx = offsets(count)[0]
    assert len(pickle.loads(pickle.dumps(ctx)).facts) == len(ctx.facts)


@case("Indices", "simplify an index of N terms", 10)
def _(count):
    ctx, e = long_index(count)
    assert ctx.simplify(e).evaluate(i=77, n=5) == e.evaluate(i=77, n=5)


@case("Indices", "rejoin 2 + N/4 symbolic digits", 1)
def _(count):
    ctx = dw.Context()
    dims = sizes(ctx, 2 + count // 4, min=1)
    with ctx.loop("i", dw.prod(dims)) as i:
        assert ctx.simplify(dw.Layout(dims).index(i)) is i


@case("Indices", "merge N loops, whose index has N**2/2 factors", 1)
def _(count):
    ctx = dw.Context()
    dims, names = sizes(ctx, count, min=1), [f"i{k}" for k in range(count)]
    index = dw.Layout(dims).at([dw.parse(name) for name in names])
    assert len(dw.merge_loops(ctx, [index], dict(zip(names, dims))).loops) == 1


@case("Indices", "invert and test a permuted layout of rank N, with N**2/2 factors", 1)
def _(count):
    ctx = dw.Context()
    dims = sizes(ctx, count, min=2)
    order = random.Random(0).sample(list(zip(dims, dw.slice_sizes(dims))), count)
    layout = dw.Layout(*zip(*order))
    assert layout.is_dense(ctx) and layout.inverse(ctx) is not None


@case("Printers", "C, Triton and `fits_int32` for N terms", 10)
def _(count):
    ctx, e = long_index(count)
    assert dw.to_c(e, ctx).result and dw.to_triton(e, ctx).result and dw.fits_int32(e, ctx)


@case("Printers", "a Python function of N terms", 100)
def _(count):
    e = long_index(count)[1]
    assert dw.to_function(e)(77, 5) == e.evaluate(i=77, n=5)


@case("ShapeEnv", "branch on N sizes, and compile the guards", 100)
def _(count):
    env = dw.ShapeEnv()
    assert all(env.size(hint=8 + 8 * k) % 8 == 0 for k in range(count))
    assert env.compile_guards()(*[16] * count)


@case("ShapeEnv", "the same, with the sizes in order", 30)
def _(count):
    env = dw.ShapeEnv()
    values = [env.size(hint=k) for k in range(count)]
    assert all(a < b for a, b in itertools.pairwise(values))
    assert env.compile_guards()(*range(count))


@case("ShapeEnv", "the same, with all the sizes equal", 30)
def _(count):
    env = dw.ShapeEnv()
    first, *others = [env.size(hint=8) for _ in range(count)]
    assert all(first == other for other in others)
    assert env.compile_guards()(*[3] * count)


@case("ShapeEnv", "N branches on the same two sizes", 100)
def _(count):
    env = dw.ShapeEnv()
    a, b = env.size(hint=10**6), env.size(hint=10**6 + 1)
    assert all(a * b > k * a + k and a != 7 * k for k in range(count))
    assert env.compile_guards()(10**6, 10**6)


@case("ShapeEnv", "N strided convolutions", 3)
def _(count):
    env = dw.ShapeEnv()
    assert all(size > 1 for size in downsampled(env.size(hint=999), count))
    assert env.compile_guards()(999)


@case("ShapeEnv", "N data-dependent slices, with upper bounds", 10)
def _(count):
    env = dw.ShapeEnv()
    total = env.size(hint=500, max=4096)
    parts = [env.unbacked(min=0, max=total) for _ in range(count)]
    lengths = [dw.slice_length(total, 0, part, 1) for part in parts]
    assert dw.eval_shape_upper_bound(lengths) == [4096] * count
    assert len(pickle.loads(pickle.dumps(env)).runtime_asserts) == 2 * count


@case("Memory", "plan N buffers", 1000)
def _(count):
    result = dimwise.memory.plan([dimwise.memory.Buffer(*row) for row in lifetimes(count)])
    assert result.size <= 1.1 * result.lower_bound


@case("Memory", "plan N buffers of symbolic size", 100)
def _(count):
    ctx = dw.Context()
    b, n = ctx.symbol("b", 1, 32), ctx.symbol("n", 1, 512)
    ctx.assume(b * n <= 2048)
    rows = [(*row[:3], row[3] * b * ((n + row[0] % 9) // 2)) for row in lifetimes(count)]
    assert dimwise.memory.plan([dimwise.memory.Buffer(*row) for row in rows], context=ctx).size


@case("Loops", "read N stages, check their bounds and print C", 3)
def _(count):
    assert dimwise.loops.parse(stages(count)).to_c()


@case("Loops", "optimise N stages into one nest", 3)
def _(count):
    assert len(dimwise.loops.parse(stages(count)).optimize().loops) == 2


@case("Command line", "`prove` under N facts", 10)
def _(count):
    facts = [f"--assume=v{k} <= v{k + 1}" for k in range(count)]
    assert command("prove", f"v0 <= v{count}", *facts) == "true\n"


@case("Command line", "`run` on N new queries", 1000)
def _(count):
    queries = [{"expr": f"(n + {k}) // 8 * 8 <= n + {k}"} for k in range(count)]
    assert command("run", "input", text="\n".join(map(json.dumps, queries))).count("true") == count


@case("Command line", "`plan` on N rows", 1000)
def _(count):
    rows = [
        ",".join(map(str, row)) for row in [("id", "lower", "upper", "size"), *lifetimes(count)]
    ]
    assert command("plan", "input", text="\n".join(rows)).count("\n") == count + 1


@case("Command line", "`loops` on N stages", 3)
def _(count):
    assert command("loops", "input", text=stages(count)).count("for ") == 2


def milliseconds(function, count, limit):
    def cpu_seconds():
        return time.process_time() + sum(os.times()[2:4])

    def measure():
        os.setpgrp()
        times = []
        while len(times) < 5 and sum(times) < 2:
            gc.collect()
            start = cpu_seconds()
            function(count)
            times.append(cpu_seconds() - start)
        results.send(min(times) * 1e3)

    context = multiprocessing.get_context("fork")
    received, results = context.Pipe(False)
    process = context.Process(target=measure)
    process.start()
    process.join(limit)
    if process.is_alive():
        os.killpg(process.pid, 9)
        return f"over {limit} s"
    return received.recv() if received.poll() else "ERROR"


def cells(times):
    if any(isinstance(item, str) for item in times):
        return [item if isinstance(item, str) else f"{item:,.1f}" for item in times] + [""]
    ratios = ", ".join(f"{large / small:.0f}" for small, large in itertools.pairwise(times))
    return [f"{item:,.1f}" for item in times] + [ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the features that mention one")
    parser.add_argument("--limit", type=int, default=30)
    options = parser.parse_args()
    for name in dw.__all__:
        getattr(dw, name)  # imports are not timed
    print("| Area | Feature | N | ms | At 10 N | At 100 N | Ratios |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for area, title, smallest, function in CASES:
        if not options.words or any(word in f"{area} {title}" for word in options.words):
            times = [milliseconds(function, smallest * f, options.limit) for f in (1, 10, 100)]
            print(f"| {area} | {title} | {smallest:,} | {' | '.join(cells(times))} |", flush=True)


if __name__ == "__main__":
    main()
