"""Simplified indices and matched blocks equal the original at every point."""

import itertools
import math

import dimwise as dw
from dimwise.index.joining import count_divisions
from support.random_cases import (
    UNDEFINED,
    World,
    function_of,
    fuzz,
    integer,
    parsed,
    predicate,
)

LOOP_NAMES = ("m", "n", "i", "j")


def check_simplified(ctx, e, names, values):
    simple = ctx.simplify(e)
    value = function_of(str(simple), names)
    for point, expected in values:
        assert value(point) == expected, (simple, point)
    assert count_divisions(simple) <= count_divisions(e)
    ctx.prover.simplified.clear()
    assert ctx.simplify(simple) is simple


@fuzz(1200)
def test_simplify(choices):
    world = World(choices)
    text = choices.pick(integer, integer, predicate)(choices, choices.between(1, 4))
    if (e := parsed(text)) is not None:
        check_simplified(world.ctx, e, "abc", world.values(text))


def size(choices):
    return choices.pick("2", "n", "3", "m", "4", "(2*n)", "(n + 1)", "(m*n)", "6", "1", "(-2)")


def digit_sum(choices, number, depth):
    """Digits of a number, reassembled with their own strides or with others."""
    terms, place = [], "1"
    count = choices.between(1, 3)
    for position in range(count):
        base = size(choices)
        digit = f"{number} // ({place})"
        if position < count - 1 or choices.one_in(2):
            digit += f" % {base}"
        stride = choices.pick(place, place, size(choices), f"2*{place}", "0", f"-{place}")
        terms.append(f"({stride}) * ({digit})")
        place += f"*{base}"
    text = f"({' + '.join(terms)})"
    return digit_sum(choices, text, depth - 1) if depth and choices.one_in(2) else text


class Nest:
    """Loops over `i` and `j` whose extents depend on the sizes `m` and `n`."""

    def __init__(self, choices):
        self.ctx = dw.Context()
        lows = [choices.pick(1, 0, 2, -2) for _ in "mn"]
        for name, low in zip("mn", lows):
            self.ctx.symbol(name, low)
        self.extent = "*".join(size(choices) for _ in range(choices.between(1, 3)))
        self.inner = size(choices)
        extents = function_of(f"({self.extent}, {self.inner})", "mn")
        self.points = []
        for sizes in itertools.product(*(range(low, 4) for low in lows)):
            outer, inner = extents(sizes)
            self.points += [(*sizes, i, j) for i in range(min(outer, 40)) for j in range(inner)]

    def enter(self):
        try:
            self.ctx.loop("i", self.extent).__enter__()
            self.ctx.loop("j", self.inner).__enter__()
        except dw.ContradictionError:
            assert not self.points
        return bool(self.points)

    def values(self, text):
        value = function_of(text, LOOP_NAMES)
        return [(p, v) for p, v in zip(self.points, map(value, self.points)) if v is not UNDEFINED]


@fuzz(500)
def test_simplify_digits(choices):
    nest = Nest(choices)
    number = choices.pick("i", f"({nest.inner}*i + j)", f"({size(choices)}*i + j)", "(i - 1)")
    text = digit_sum(choices, number, 1)
    if nest.enter() and (e := parsed(text)) is not None:
        check_simplified(nest.ctx, e, LOOP_NAMES, nest.values(text))


@fuzz(500)
def test_blocks(choices):
    nest = Nest(choices)
    number = choices.pick("i", "i", "i", f"({nest.extent} - 1 - i)", "(i + 2)", "(2*i + j)")
    text = digit_sum(choices, number, 1) + choices.pick("", " + j", " - n")
    if not nest.enter() or (e := parsed(text)) is None:
        return
    if (block := dw.match_block(nest.ctx, e, "i")) is None:
        return
    parts = function_of(
        f"{list(block.dims)}, {list(block.strides)}, {block.offset}".join("()"), "mnj"
    )
    extent = function_of(nest.extent, "mn")
    for (m, n, i, j), expected in nest.values(text):
        dims, strides, total = parts((m, n, j))
        assert min(dims) >= 1
        assert math.prod(dims) == extent((m, n))
        for dim, stride in zip(dims[::-1], strides[::-1]):
            i, digit = divmod(i, dim)
            total += digit * stride
        assert total == expected, block


@fuzz(300)
def test_strides(choices):
    nest, width = Nest(choices), choices.pick(0, 2, 4)
    text = digit_sum(choices, choices.pick("i", "(i + 1)", "(2*i + j)"), 0)
    if not nest.enter() or (e := parsed(text)) is None:
        return
    stride = dw.vector_stride(nest.ctx, e, "i", width) if width else dw.stride_of(nest.ctx, e, "i")
    if stride is not None:
        values, step = dict(nest.values(text)), function_of(str(stride), "mnj")
        for (m, n, i, j), value in values.items():
            if (m, n, i + 1, j) in values and (width == 0 or (i + 1) % width):
                assert values[m, n, i + 1, j] - value == step((m, n, j))


@fuzz(300)
def test_merged_loops_visit_the_same_addresses(choices):
    ctx = dw.Context()
    ctx.symbol("m", 0), ctx.symbol("n", 0)
    loops = {name: choices.pick("n", "2", "1", "m", "3") for name in "ijk"}
    _, j, k = loops.values()
    strides = [choices.pick(f"{j}*{k}", k, "1", "0", "7"), choices.pick(k, "1", "0", j), "1"]
    text = " + ".join(f"{stride}*{name}" for stride, name in zip(strides, loops))
    text = choices.pick("{}", "({}) // 2", "({}) % 3", "{} + k // 2").format(text)
    merged = dw.merge_loops(ctx, [text], loops)

    def addresses(index, nest, sizes):
        extents = [range(dw.parse(str(extent)).evaluate(sizes)) for extent in nest.values()]
        value = function_of(str(index), ["m", "n", *map(str, nest)])
        return [value((*sizes.values(), *point)) for point in itertools.product(*extents)]

    for sizes in ({"m": 2, "n": 3}, {"m": 1, "n": 4}, {"m": 0, "n": 1}):
        assert addresses(merged.indices[0], merged.loops, sizes) == addresses(text, loops, sizes)
