"""One of everything that users can pickle. `data/pickles_v1.pickle` was made by commit 48906b1:

python -c "import pickle, sys, stored; sys.stdout.buffer.write(pickle.dumps(stored.everything()))"
"""

import dimwise as dw
from dimwise.memory import Buffer, CapacityError, plan

TEXTS = [
    "max(a, b//3, 4) - min(a*b, c % 5) + (a if b > c else -c) + 2**70",
    "a <= b and (c != 3 or a == 1) or not a/3 < 0.1*b",
    "(a & b) + (a | c) + (a ^ b) + 2**a + IsNonOverlappingAndDenseIndicator(a, b, b, 1)",
    "floor(sqrt(a) + exp(b)) + ceil(log(a) - log2(b)) + int(-(a/b)) + round(abs(0.5*a)**0.3)",
    "round(max(0.5, a)/(b/3) % 2.5//0.5, 2) == min(a/2, 1.5)",
    "a <= 9 or a/3 <= b/2",
    "*".join(f"(v{k} + 1)" for k in range(9)),
]


def error_of(call):
    try:
        call()
    except (dw.DimwiseError, CapacityError) as error:
        return error


def everything():
    ctx = dw.Context()
    n = ctx.symbol("n", min=16, max=512, hint=64)
    ctx.symbol("z", min=0.5, real=True)
    ctx.assume(n % 8 == 0)
    ctx.assume_lazily(["m >= n + n//2"])
    with ctx.loop("i", 4 * n) as i:
        block = dw.match_block(ctx, i // n + 4 * (i % n) + 7, i)
    env = dw.ShapeEnv(duck_sizing=True)
    b, u = env.size("b", hint=8, max=64), env.unbacked("u", size_like=True)
    env.check(u <= b, "fits")
    assert b > 4 and env.backed_float("f", hint=0.5) < 1 and env.precompute(b * b) < 1000
    buffers = [Buffer("a", 0, 2, 64), Buffer(("b", 1), 1, 3, 32, 16)]
    return {
        "expressions": [dw.parse(text) for text in TEXTS],
        "kinds": [(kind, dw.make_symbol(kind, 0)) for kind in dw.SymbolKind],
        "context": ctx,
        "range": ctx.bounds(n),
        "block": block,
        "layout": dw.Layout([n, 4], [1, n], 3),
        "merged": dw.merge_loops(ctx, ["4*p + q"], {"p": n, "q": 4}),
        "env": env,
        "value": 2 * b + 1,
        "conditions": env.guards + env.runtime_asserts,
        "buffer": Buffer("symbolic", 0, 1, 4 * n),
        "plan": plan(buffers),
        "errors": [
            error_of(lambda: plan(buffers, capacity=80)),
            error_of(lambda: ctx.assume(n < 3)),
            error_of(lambda: bool(u > 2)),
            error_of(lambda: dw.eval_upper_bound(dw.parse("k"))),
        ],
    }
