"""ShapeEnv beside torch.SymInt on the same traces, in CPU time: `python benchmarks/shapes.py`."""

import gc
import random
import time

import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

import dimwise as dw

TRACES = 12
REPEATS = 40
STEPS = ("first time", "repeated", "building the guard function", "calling it")


def attention(b, s, d, c):
    """The size arithmetic and branches of a windowed attention block."""
    heads, window, stride = c[0] % 6 + 2, c[1] % 9 + 4, c[2] % 3 + 2
    padded = (s + window - 1) // window * window
    tokens = b * padded
    pooled = (s + 2 - c[3] % 4 - 1) // stride + 1
    return [
        bool(padded == s),
        bool(padded % window == 0),
        bool(d % heads == 0),
        bool(d // heads == 1),
        bool(tokens * d < 2**31 - c[4]),
        bool(b * s * d == 0),
        bool(pooled > 1),
        bool(pooled * stride > s + c[5]),
        bool(b * d + s > c[6]),
        bool(s * d * heads != d * heads),
    ]


def convolutions(b, s, d, c):
    """Three strided convolutions, with the tests that picking a layout makes."""
    path = []
    for layer in range(3):
        kernel, channels = c[layer] % 4 + 2, 8 + c[layer + 3]
        path.append(bool(s + 2 >= kernel))
        s, d = (s + 2 - kernel) // 2 + 1, (d + 2 - kernel) // 2 + 1
        path += [bool(s != 1), bool(s * d == 1), bool(b * channels * s * d < 2**31)]
    return path


def ours(hints):
    env = dw.ShapeEnv(specialize_zero_one=True)
    return env, [env.size(name, hint) for name, hint in zip("bsd", hints)]


def theirs(hints):
    env = ShapeEnv()
    sizes = []
    for name, hint in zip("bsd", hints):
        source = LocalSource(name)
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        sizes.append(env.create_symintnode(symbol, hint=hint, source=source))
    return env, sizes


def cpu(function, *args, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        function(*args)
    return (time.process_time() - start) / repeats


def cpu_from_clean_heap(function, *args):
    gc.collect()
    return cpu(function, *args)


def torch_guards(env, sizes):
    """torch's guard expression, compiled once into a function of the sizes."""
    return eval(f"lambda t0, t1, t2: {guard_text(env, sizes)}", dict(SYMPY_INTERP))


def guard_text(env, sizes):
    text = env.produce_guards_expression(sizes)
    for index in range(3):
        text = text.replace(f"L['t{index}']", f"t{index}")
    return text


def time_traces(make, compile_guards, program, seeds):
    """Seconds per trace, for each of the steps."""
    first = again = compiling = guarding = 0.0
    for seed in seeds:
        rng = random.Random(seed)
        hints = [rng.randint(2, 64), rng.randint(100, 900), rng.randint(100, 900)]
        constants = [rng.randrange(1000) for _ in range(7)]
        env, sizes = make(hints)
        first += cpu(program, *sizes, constants)
        program(*sizes, constants)
        again += cpu(program, *sizes, constants, repeats=REPEATS)
        start = time.process_time()
        check = compile_guards(env, sizes)
        compiling += time.process_time() - start
        assert check(*hints) and program(*sizes, constants) == program(*hints, constants)
        guarding += min(cpu(check, *hints, repeats=2000) for _ in range(3))
    return [total / len(seeds) for total in (first, again, compiling, guarding)]


def many_unbacked(count):
    env = dw.ShapeEnv()
    total = env.size("total", hint=count)
    pieces = [env.unbacked() for _ in range(count)]
    for piece in pieces:
        env.check(piece >= 0)
    env.check(dw.sum(pieces) == total)


def main():
    gc.collect()
    gc.freeze()  # or each collection would walk all that torch imported
    print(f"dimwise {'compiled' if dw.COMPILED else 'interpreted'}, torch {torch.__version__}\n")
    print("| Trace | Step | torch, µs | dimwise, µs | Ratio |\n|---|---|---:|---:|---:|")
    sides = [(theirs, torch_guards), (ours, lambda env, _: env.compile_guards())]
    for program in (attention, convolutions):
        for side in sides:
            time_traces(*side, program, [-1000])  # imports and other one-off work
        times = [time_traces(*side, program, range(TRACES)) for side in sides]
        for step, slow, fast in zip(STEPS, *times):
            figures = f"{slow * 1e6:,.2f} | {fast * 1e6:,.2f} | {slow / fast:.1f}x"
            print(f"| {program.__name__} | {step} | {figures} |")
    print("\n| Unbacked symbols, checked and summed | ms | µs each |\n|---:|---:|---:|")
    for count in (1000, 10_000, 100_000):
        seconds = min(cpu_from_clean_heap(many_unbacked, count) for _ in range(3))
        print(f"| {count:,} | {seconds * 1e3:,.1f} | {seconds / count * 1e6:.1f} |")


if __name__ == "__main__":
    main()
