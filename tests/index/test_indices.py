import pytest

import dimwise as dw


@pytest.fixture
def ctx():
    ctx = dw.Context()
    for name in "mnp":
        ctx.symbol(name, min=1)
    return ctx


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("i // n * n + i % n", "i"),
        ("m*(t//m % n) + t % m + m*n*(t//(m*n))", "t"),
        ("t % m + m*(t//m % n)", "t % (m*n)"),
        ("(113*t + j) % 25 + 25*((113*t + j)//25 % 18)", "(113*t + j) % 450"),
        ("i // n % m", "i // n"),
        ("t // m // n", "t // (m*n)"),
        ("t % (m*n) // m", "t // m % n"),
        ("(t*p + j) // p", "t"),
        ("(t*p + j) // (p*n)", "t // n"),
        ("(t*p + j) % (p*n)", "p*(t % n) + j"),
        ("(t*p + j + 1) // p", "t + (j + 1) // p"),
        ("(m*n - 1 - i) % (m*n)", "m*n - 1 - i"),
        ("min(j, p - 1) + max(j, 0)", "2*j"),
        ("i if j < p else t", "i"),
        ("t % 4 if 0 <= t < 4 else 0", "t if 0 <= t < 4 else 0"),
        ("j < p and t > 2 and t > 0", "t > 2"),
        ("t % 2 + (t + 1) % 2", "1"),
        ("max(t // 10, j // 10)", "max(t, j) // 10"),
        ("32*(t // 31) + t % 31", "t + t // 31"),
        ("t // 2 // -3", "t // 2 // -3"),
        ("min(t, 1) >= 1", "t >= 1"),
        ("max(t, 1) == 5", "t == 5"),
        ("max(t, 1) == 1", "max(t, 1) == 1"),
        ("min(t, 1) != 1", "min(t, 1) != 1"),
        ("t // m // k", "t // m // k"),
        ("(t // 2 + j) // k", "(t // 2 + j) // k"),
        ("t % (m*k) // m", "t % (m*k) // m"),
        ("k != 0 and t % k == 0 and t // k * k == t", "k != 0 and t % k == 0"),
    ],
)
def test_simplify(ctx, text, expected):
    with ctx.loop("i", "m*n"), ctx.loop("j", "p"):
        assert ctx.simplify(text) is dw.parse(expected)


@pytest.mark.parametrize(
    ("text", "extent", "expected"),
    [
        ("i // n + 4*(i % n)", "4*n", "[4, n] [1, 4] 0"),
        ("3*i + p", "n", "[n] [3] p"),
        ("p", "n", "[n] [0] p"),
        ("i % 4", "256", "[64, 4] [0, 1] 0"),
        ("i % 4 + 9*(i // 12)", "24", "[2, 3, 4] [9, 0, 1] 0"),
        ("i % 64 - 64*(i // 64)", "256", "[4, 64] [-64, 1] 0"),
        ("(m*n - 1 - i) // n * p", "m*n", "[m, n] [-p, 0] m*p - p"),
        ("i % (m*n) // m * p + i % m", "2*m*n", "[2, n, m] [0, p, 1] 0"),
        ("i // (n + 1) * p", "m*n + m", "[m, n + 1] [p, 0] 0"),
        ("i % 8 + 32*(i // 8)", "20", None),
        ("i // n", "m", None),
        ("(i + 1) // 2", "8", None),
        ("i*i", "8", None),
    ],
)
def test_match_block(ctx, text, extent, expected):
    with ctx.loop("i", extent) as i:
        block = dw.match_block(ctx, text, i)
    assert (block and f"{list(block.dims)} {list(block.strides)} {block.offset}") == expected


def test_an_extent_may_divide_by_a_fact(ctx):
    ctx.assume("n % 8 == 0")
    with ctx.loop("i", "n") as i:
        assert dw.match_block(ctx, i % 4, i).dims == (dw.parse("n // 4"), 4)
    with pytest.raises(dw.InputError, match="not a loop variable"):
        dw.match_block(ctx, i % 4, i)


def test_several_variables(ctx):
    n, p = dw.parse("n"), dw.parse("p")
    with ctx.loop("y", 6) as y, ctx.loop("x", n) as x:
        index = y // 3 * p + y % 3 + 7 * x + 5
        assert dw.match_blocks(ctx, index, [y, x]) == [((2, 3), (p, 1), 5), ((n,), (7,), 0)]
        assert dw.match_blocks(ctx, x * y, [y, x]) is None
        assert dw.part_with(index, y) is y // 3 * p + y % 3
    assert dw.slice_sizes([2, n, p]) == [n * p, p, 1]


def test_strides(ctx):
    with ctx.loop("i", "64*n") as i:
        index = i // 16 * dw.parse("p") + i % 16 * 3
        assert dw.stride_of(ctx, "p*i + n // 2", i) is dw.parse("p")
        assert dw.stride_of(ctx, index, i) is None
        assert dw.vector_stride(ctx, index, i, 8) == 3
        assert dw.vector_stride(ctx, i // 16, i, 16) == 0
        assert dw.vector_stride(ctx, index, i, 32) is None


def test_merge_loops(ctx):
    loops = {"a": "m", "b": 1, "c": "n", "d": 4}
    merged = dw.merge_loops(ctx, ["4*n*a + 99*b + 4*c + d", "n*a + c"], loops)
    assert (
        str(merged)
        == "MergedLoops(loops={c: m*n, d: 4}, indices=[4*c + d, c], groups=[[a, c], [d]])"
    )
