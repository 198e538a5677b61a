"""Times large questions, built one operation at a time, at two sizes, and prints a table.

Each time is the best of five, with the sizes taking turns and the cycle collector on. The work
grows tenfold unless the row says otherwise.
"""

import functools
import gc
import itertools
import operator
import pickle
import random
import time

import dimwise as dw


def symbols(ctx, count, low=0):
    return [ctx.symbol(f"v{k}", min=low) for k in range(count)]


def long_sum(ctx, count):
    return ctx.decide(functools.reduce(operator.add, symbols(ctx, count)) >= 0)


def chain(ctx, count, shuffle=False):
    names = symbols(ctx, count + 1, None)
    pairs = list(itertools.pairwise(names))
    if shuffle:
        random.Random(0).shuffle(pairs)
    for a, b in pairs:
        ctx.assume(a <= b)
    return ctx.decide(names[0] <= names[-1])


def max_is_nonnegative(ctx, count):
    return ctx.decide(functools.reduce(dw.max, symbols(ctx, count)) >= 0)


def max_beats_first(ctx, count):
    names = symbols(ctx, count)
    return ctx.decide(functools.reduce(dw.max, names) >= names[0])


def nested_halves(ctx, count):
    x = ctx.symbol("x", min=1)
    for _ in range(count):
        x = (x + 1) // 2
    return ctx.decide(x >= 1)


def shared_graph(ctx, count):
    x, y = ctx.symbol("x", min=1), ctx.symbol("y", min=1)
    for _ in range(count // 4):
        x = dw.max(x // y + 1, x % 7 + y)
    return pickle.loads(pickle.dumps(x)) is x and ctx.decide(x.substitute(y=y + 1) >= 1)


def product_of_sums(ctx, count):
    factors = [symbol + 1 for symbol in symbols(ctx, count * 3 // 100)]
    return ctx.decide(functools.reduce(operator.mul, factors) >= 1)


def block(ctx, count):
    dims = symbols(ctx, count * 12 // 1000, 2)
    strides = [ctx.symbol(f"t{k}") for k in range(len(dims))]
    with ctx.loop("i", dw.prod(dims)) as i:
        found = dw.match_block(ctx, dw.Layout(dims, strides).index(i), i)
    return found.dims == tuple(dims) and found.strides == tuple(strides)


def questions_about_a_max(ctx, count):
    names = [ctx.symbol(f"v{k}", 0, 100 + k) for k in range(count)]
    most = dw.max(names)
    answers = ctx.decide(most <= dw.sum(names)), ctx.decide(most >= dw.min(names))
    return False not in answers and ctx.bounds(most - names[0]).upper == 99 + count


def nested_scopes(ctx, count):
    n = ctx.symbol("n", min=1)
    for k in range(count):
        ctx.push()
        ctx.assume(ctx.symbol(f"v{k}", min=0) <= n)
    for _ in range(count):
        ctx.pop()
        assert ctx.decide(n >= 0)
    return ctx.decide("v0 <= n") is None


def running_sum(ctx, count):
    env = dw.ShapeEnv()
    total, used = env.size(hint=500, max=4096), 0
    for _ in range(count // 3):
        used += env.unbacked(min=0)
        env.check(used <= total)
    return dw.eval_upper_bound(used) == 4096


def sort(ctx, count):
    env, numbers = dw.ShapeEnv(), random.Random(0)
    sizes = sorted(env.size(hint=numbers.randint(1, 10**4)) for _ in range(count // 50))
    return sizes[0].hint <= sizes[-1].hint


def symbolic_power(ctx, count):
    a, b = ctx.symbol("a", min=0), ctx.symbol("b", min=16, max=count // 20)
    ctx.assume(b < a)
    return ctx.decide(a**b < 2 * a) is not True


def huge_end(ctx, count):
    end = 2 ** (count * 7 // 10)
    ctx.assume(ctx.symbol("n", min=end) != end)
    return ctx.decide("n >= 1")


CASES = {
    "a sum of N symbols is `>= 0`": long_sum,
    "a chain of N `<=` facts": chain,
    "the same, assumed in random order": functools.partial(chain, shuffle=True),
    "a max of N symbols is `>= 0`": max_is_nonnegative,
    "a max of N symbols is `>=` its first": max_beats_first,
    "a max of N symbols against their sum and their min, and its bounds": questions_about_a_max,
    "N nested `(x + 1) // 2` is `>= 1`": nested_halves,
    "a shared graph N/4 levels deep: pickle, substitute, decide": shared_graph,
    "a product of 3N/100 sums is `>= 1`": product_of_sums,
    "build and match a block of rank 12N/1000 (100 times the factors)": block,
    "N nested scopes, each with a new symbol": nested_scopes,
    "`sorted()` of N/50 sizes (20 times the comparisons)": sort,
    "N/3 checks of a running sum (100 times the terms)": running_sum,
    "`a**b < 2*a`, for `b` up to N/20": symbolic_power,
    "exclude the end of a range, of 7N/10 bits": huge_end,
}


def milliseconds(case, count):
    gc.collect()
    start = time.process_time()
    assert case(dw.Context(), count) is True
    return (time.process_time() - start) * 1e3


if __name__ == "__main__":
    print("| Question | N = 1,000, ms | N = 10,000, ms | Ratio |\n|---|--:|--:|--:|")
    for title, case in CASES.items():
        rounds = [[milliseconds(case, n) for n in (1000, 10_000)] for _ in range(5)]
        small, large = map(min, zip(*rounds))
        print(f"| {title} | {small:.1f} | {large:.1f} | {large / small:.0f} |", flush=True)
