"""Loop kernels beside NumPy, torch.compile and NNC. Prints Markdown tables; takes about 3 minutes.

python benchmarks/loops.py [--threads N] [--no-torch] [--growth] [KERNEL ...]
"""

import argparse
import gc
import os
import statistics
import time

import numpy as np

import dimwise.loops
from dimwise.loops.transforms.optimize import Optimizer

SOURCE = """
def chain(n: size, m: size, x: f32[n, m], y: f32[n, m], out: f32[n, m]):
    a = empty((n, m), f32)
    b = empty((n, m), f32)
    for i in range(n):
        for j in range(m):
            a[i, j] = x[i, j] * 2 + y[i, j]
    for i in range(n):
        for j in range(m):
            b[i, j] = maximum(a[i, j], 0) * y[i, j]
    for i in range(n):
        for j in range(m):
            out[i, j] = b[i, j] - x[i, j] * 0.5

def transpose(n: size, m: size, x: f32[n, m], out: f32[m, n]):
    t = empty((n * m,), f32)
    for p in range(n * m):
        t[p] = x[p // m, p % m] * 2
    for j in range(m):
        for i in range(n):
            out[j, i] = t[i * m + j] + 1

def concat(n: size, a: size, b: size, c: size,
           x: f32[n, a], y: f32[n, b], z: f32[n, c], out: f32[n, a + b + c]):
    t = empty((n, a + b + c), f32)
    for i in range(n):
        for j in range(a + b + c):
            t[i, j] = x[i, j] if j < a else y[i, j - a] if j < a + b else z[i, j - a - b]
    for i in range(n):
        for j in range(a + b + c):
            out[i, j] = t[i, j] * 2

def softmax(n: size, m: size, x: f32[n, m], out: f32[n, m]):
    for i in range(n):
        top = f32(-inf)
        for j in range(m):
            top = max(top, x[i, j])
        for j in range(m):
            out[i, j] = exp(x[i, j] - top)
        total = f32(0)
        for j in range(m):
            total += out[i, j]
        for j in range(m):
            out[i, j] /= total

def layer_norm(n: size, m: size, x: f32[n, m], w: f32[m], b: f32[m], out: f32[n, m]):
    for i in range(n):
        total = f32(0)
        for j in range(m):
            total += x[i, j]
        mean = total / m
        squares = f32(0)
        for j in range(m):
            squares += (x[i, j] - mean) ** 2
        scale = 1 / sqrt(squares / m + 1e-5)
        for j in range(m):
            out[i, j] = (x[i, j] - mean) * scale * w[j] + b[j]

def stencil(n: size, m: size, x: f32[n + 2, m + 2], out: f32[n, m]):
    for i in range(n):
        for j in range(m):
            out[i, j] = 0.2 * (
                x[i + 1, j + 1] + x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
            )
"""
SIZES = {"small": (64, 96), "medium": (300, 500), "large": (2000, 3000)}


def shapes(name, n, m):
    return {
        "chain": [(n, m), (n, m)],
        "concat": [(n, m // 2), (n, m // 3), (n, m - m // 2 - m // 3)],
        "layer_norm": [(n, m), (m,), (m,)],
        "stencil": [(n + 2, m + 2)],
    }.get(name, [(n, m)])


def stencil(x):
    return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def numpy_softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def numpy_layer_norm(x, w, b):
    d = x - x.mean(1, keepdims=True)
    return d * (1 / np.sqrt((d * d).mean(1, keepdims=True) + 1e-5)) * w + b


NUMPY = {
    "chain": lambda x, y: np.maximum(x * 2 + y, 0) * y - x * 0.5,
    "transpose": lambda x: np.add((x * 2).T, 1, order="C"),
    "concat": lambda x, y, z: np.concatenate([x, y, z], 1) * 2,
    "softmax": numpy_softmax,
    "layer_norm": numpy_layer_norm,
    "stencil": stencil,
}


def torch_functions(torch):
    return {
        "chain": lambda x, y: torch.relu(x * 2 + y) * y - x * 0.5,
        "transpose": lambda x: ((x * 2).T + 1).contiguous(),
        "concat": lambda x, y, z: torch.cat([x, y, z], 1) * 2,
        "softmax": lambda x: torch.softmax(x, 1),
        "layer_norm": lambda x, w, b: torch.nn.functional.layer_norm(x, w.shape, w, b),
        "stencil": stencil,
    }


def race(calls, clock, rounds=7, seconds=0.02):
    """The least time of one call of each, over rounds in which they take turns."""
    counts, best = [], [float("inf")] * len(calls)
    for call in calls:
        call()
        start = time.perf_counter()
        call()
        counts.append(max(1, int(seconds / (time.perf_counter() - start))))
    for _ in range(rounds):
        for k, call in enumerate(calls):
            start = clock()
            for _ in range(counts[k]):
                call()
            best[k] = min(best[k], (clock() - start) / counts[k])
    return best


def inductor_codegen_time(torch, function, tensors):
    """CPU time from the FX graph to C++ text: lowering, scheduling and printing, warm."""
    from torch._inductor.graph import GraphLowering

    spent = []

    def timed(original):
        def method(*args, **kwargs):
            start = time.process_time()
            result = original(*args, **kwargs)
            spent[-1] += time.process_time() - start
            return result

        return method

    run, codegen = GraphLowering.run, GraphLowering.codegen
    GraphLowering.run, GraphLowering.codegen = timed(run), timed(codegen)
    try:
        for _ in range(3):
            torch._dynamo.reset()
            spent.append(0.0)
            compiled = torch.compile(function, dynamic=True)
            compiled(*tensors)
    finally:
        GraphLowering.run, GraphLowering.codegen = run, codegen
    return min(spent), compiled


def nnc_chain(torch, stages):
    """NNC's loop nest for the chain that `chain_source` writes, and its temporaries."""
    te = torch._C._te
    dims = [te.VarHandle("n", te.Dtype.Long), te.VarHandle("m", te.Dtype.Long)]
    buffer, tensors = te.BufHandle("x", dims, torch.float32), []
    for stage in range(stages):
        two, one = te.ExprHandle.float(2), te.ExprHandle.float(stage)
        tensors.append(
            te.Compute(
                f"t{stage}", dims, lambda i, j, b=buffer, p=two, q=one: b.load([i, j]) * p + q
            )
        )
        buffer = tensors[-1].buf()
    statement = te.Block([tensor.stmt() for tensor in tensors])
    return te.LoopNest(statement, [buffer]), [tensor.buf() for tensor in tensors]


def chain_kernel(stages):
    builder = dimwise.loops.Builder("stages")
    shape = builder.size("n"), builder.size("m")
    tensor = builder.array("x", "f32", shape)
    for stage in range(stages):
        tensor = builder.compute(
            f"t{stage}", shape, lambda i, j, t=tensor, k=stage: t[i, j] * 2 + k, stage == stages - 1
        )
    return builder.build()


def least_time(prepare, step, rounds=7):
    times = []
    for _ in range(rounds):
        state = prepare()
        start = time.process_time()
        step(*state)
        times.append(time.process_time() - start)
    return min(times)


def nnc_table(torch):
    print("\n| Stages | Step | dimwise, ms | NNC, ms |\n|---|---|---|---|")
    for stages in (3, 30):
        program = chain_kernel(stages).program

        def nnc_fuse(nest, buffers):
            for level in range(2):
                loops = [nest.get_all_loopnests_for(buffer)[0][level] for buffer in buffers]
                assert nest.fuse_loops(loops) is not None

        steps = {
            "simplify": lambda nest, _: nest.simplify(),
            "inline": lambda nest, _: nest.inline_intermediate_bufs(True),
            "fuse": nnc_fuse,
        }
        for name, step in steps.items():
            ours = least_time(
                lambda p=program: (Optimizer(p), p.body), getattr(Optimizer, name), rounds=5
            )
            theirs = least_time(lambda k=stages: nnc_chain(torch, k), step, rounds=5)
            print(f"| {stages} | {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} |")


LOOP = " for i in range(n):\n"
LONG_BODIES = {
    "updates of one element": lambda ks: LOOP + "".join(f"  out[i] += x[i] * {k}\n" for k in ks),
    "stores to columns": lambda ks: LOOP + "".join(f"  wide[i, {k}] = x[i] * {k}\n" for k in ks),
    "branches": lambda ks: LOOP + "".join(f"  if x[i] > {k}: out[i] += 1\n" for k in ks),
    "loops": lambda ks: "".join(f"{LOOP}  out[i] += x[i] * {k}\n" for k in ks),
    "variables in a chain": lambda ks: (
        f"{LOOP}  t0 = x[i]\n"
        + "".join(f"  t{k + 1} = t{k} * 2 + x[i]\n" for k in ks)
        + f"  out[i] = t{len(ks)}\n"
    ),
    "indices in a chain": lambda ks: (
        f"{LOOP}  j0 = i\n"
        + "".join(f"  j{k + 1} = j{k} + 1 if j{k} + 1 < n else 0\n" for k in ks)
        + f"  out[i] = x[j{len(ks)}]\n"
    ),
}


def growth_table():
    print("\n| Source to optimised C | 333 statements, s | 3,333, s | Ratio |\n|---|---|---|---|")
    header = "def long(n: size, x: f32[n], out: f32[n], wide: f32[n, 4000]):\n"
    for name, body in LONG_BODIES.items():
        texts = [header + body(range(count)) for count in (333, 3333)]
        short, long = (least_time(lambda t=text: (t,), optimised_c, rounds=2) for text in texts)
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)


def optimised_c(text):
    return dimwise.loops.parse(text).optimize().to_c()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(NUMPY))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--growth", action="store_true", help="time long kernels instead")
    options = parser.parse_args()
    if options.growth:
        growth_table()
        return
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    # Threads that wait burn CPU time, so with several the wall clock is the fair one.
    clock = time.process_time if options.threads == 1 else time.perf_counter
    torch = None
    if not options.no_torch:
        import torch
        import torch._functorch.config
        import torch._inductor.config

        torch.set_num_threads(options.threads)
        torch._inductor.config.fx_graph_cache = False
        torch._inductor.config.compile_threads = 1
        torch._functorch.config.enable_autograd_cache = False
    gc.disable()

    print(f"{options.threads} thread(s); compiled engine: {dimwise.COMPILED}\n")
    print("| Kernel | Size | dimwise, µs | NumPy / dimwise | torch.compile / dimwise |")
    print("|---|---|---|---|---|")
    random = np.random.default_rng(0)
    ratios, generation = {size: [] for size in SIZES}, {}
    for name in options.kernels:
        text = next(f"def {part}" for part in SOURCE.split("def ") if part.startswith(name))
        kernel = dimwise.loops.parse(text).optimize().compile()
        ours = least_time(lambda text=text: (text,), optimised_c)
        compiled = None
        # Inductor plans its threads for the first sizes that it sees, so the largest go first.
        for size, (n, m) in reversed(SIZES.items()):
            arrays = [random.standard_normal(shape, np.float32) for shape in shapes(name, n, m)]
            expected = NUMPY[name](*arrays)

            # The peers allocate their results, so this does too.
            def run(kernel=kernel, arrays=arrays, shape=expected.shape):
                out = np.empty(shape, np.float32)
                kernel(*arrays, out)
                return out

            np.testing.assert_allclose(run(), expected, rtol=1e-3, atol=1e-4)
            calls = [run, lambda name=name, arrays=arrays: NUMPY[name](*arrays)]
            if torch:
                tensors = [torch.from_numpy(array) for array in arrays]
                if compiled is None:
                    function = torch_functions(torch)[name]
                    theirs, compiled = inductor_codegen_time(torch, function, tensors)
                    generation[name] = ours, theirs
                np.testing.assert_allclose(compiled(*tensors), expected, rtol=1e-3, atol=1e-4)
                calls.append(lambda compiled=compiled, tensors=tensors: compiled(*tensors))
            own, *others = race(calls, clock)
            ratios[size].append([other / own for other in others])
            cells = " | ".join(f"{other / own:.2f}" for other in others)
            print(f"| {name} | {n} x {m} | {own * 1e6:,.1f} | {cells} |", flush=True)
        generation.setdefault(name, (ours, float("nan")))
        gc.collect()
    ratios["all"] = [row for rows in ratios.values() for row in rows]
    for size, rows in ratios.items():
        cells = " | ".join(f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows))
        print(f"| geometric mean | {size} | | {cells} |")

    print("\n| Kernel | Source to optimised C, ms | Inductor, ms | Ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in generation.items():
        print(f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.0f} | {theirs / ours:.1f} |")
    mean = statistics.geometric_mean(theirs / ours for ours, theirs in generation.values())
    print(f"| geometric mean | | | {mean:.1f} |")
    if torch:
        nnc_table(torch)


if __name__ == "__main__":
    main()
