"""Random expressions with shared parts and guarded divisions, for the printers' tests."""

import math

import dimwise as dw

NAMES = "abc"
EDGES = [0, 1, -1, 2, -2, 3, -3, 7, -8, 100, 2**31 - 1, -(2**31), 2**31, 2**53 + 1, -(2**53) - 1]
EDGES += [2**62, 2**63 - 1, -(2**63)]


def random_pool(rng, steps, floats=False):
    """Integer expressions, each built from earlier ones."""
    pool = [dw.parse(name) for name in NAMES]

    def pick():
        return rng.choice(pool[-3:] if rng.random() < 0.5 else pool)

    def operand():
        return pick() if rng.random() < 0.6 else rng.choice([-7, -2, 2, 3, 4, 5, 8, 2**31 + 3])

    def test():
        x, d = pick(), pick()
        tests = [x < operand(), x == operand(), x >= d, (d != 0) & (x // d > 1)]
        return rng.choice([*tests, (d == 0) | (x % d == 1) | (x // d < x % d)])

    def guarded():
        x, d = pick(), pick()
        q = (x * 3 + pick() + 11) // d + (x + 5 * pick()) % d
        return dw.where(d != 0, dw.max(q, 3) + q // 5, operand())

    def real():
        x, d = pick(), pick()
        value = rng.choice([x / d, x * 0.3, -(x / 4), abs(x / 3) // 0.7, x / 2 % -1.5])
        value = rng.choice([value, dw.min(value, d / 2), dw.sqrt(abs(value))])
        rounded = rng.choice([math.floor, math.ceil, math.trunc, round])(value)
        return rng.choice([rounded, dw.where(d < value, 1, 2), dw.where(~(value <= d), x, 2)])

    makers = [
        lambda: pick() + operand(),
        lambda: operand() - pick(),
        lambda: pick() * operand(),
        lambda: pick() // operand(),
        lambda: pick() % operand(),
        lambda: dw.min(pick(), operand(), operand()),
        lambda: dw.max(pick(), operand()),
        lambda: dw.where(test(), operand(), operand()),
        lambda: dw.where(test() & test() | test(), pick(), operand()),
        lambda: rng.choice([pick() & operand(), pick() | pick(), pick() ^ operand()]),
        lambda: pick() >> (pick() % 5),
        guarded,
    ] + [real, real] * floats
    for _ in range(steps):
        try:
            e = rng.choice(makers)()
        except ZeroDivisionError:
            continue
        if e.free_symbols:
            pool.append(e)
    return pool


def random_point(rng):
    return [rng.choice(EDGES) if rng.random() < 0.2 else rng.randint(-9, 9) for _ in NAMES]


def value_at(e, point):
    """The value of `e`, or None where it has none."""
    try:
        return e.evaluate(
            {s: point[NAMES.index(s.name)] for s in e.free_symbols},
        )
    except dw.DimwiseError:
        return None


def context_around(rng, point):
    """A context whose ranges hold the point, often with a known sign."""
    ctx = dw.Context()
    for name, value in zip(NAMES, point):
        low = rng.choice([value, min(value, 0), value - 3])
        high = rng.choice([value, max(value, 0), value + 3])
        ctx.symbol(name, min=max(low, -(2**63)), max=min(high, 2**63 - 1))
    return ctx


def fitting_int64(rng, count):
    """Expressions, each with a point where it has a value and a context in which it fits."""
    while count:
        e, point = random_pool(rng, 6)[-1], random_point(rng)
        ctx = context_around(rng, point)
        if value_at(e, point) is not None and dw.fits_int64(e, ctx):
            count -= 1
            yield e, point, ctx


def ladder(levels):
    """Deep, with each level used twice, once in a branch that guards its division."""
    a, b = dw.parse("a"), dw.parse("b")
    e = a
    for level in range(levels):
        e = dw.where(b != level % 3, (e + level) // (b - level % 3), e + 1) % 1009
    return e


def staircase(levels):
    """Deep inside its branches, where nothing may be computed ahead of the conditions."""
    a, b = dw.parse("a"), dw.parse("b")
    e = a
    for level in range(levels):
        e = dw.where(b != level, (e * 7 + 1) % 1009 + a // (b - level), level)
    return e
