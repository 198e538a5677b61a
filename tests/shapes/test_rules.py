"""The rules against torch on concrete sizes, and traced rules against the concrete ones."""

import itertools
import random
import sys

import pytest

import dimwise as dw
from support.scale import SEED, cases


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def attempt(function, *args, error=dw.ShapeError, **named):
    try:
        return function(*args, **named)
    except error:
        return None


def shape_from(function, *args, **named):
    result = attempt(function, *args, error=(RuntimeError, IndexError, ValueError), **named)
    return None if result is None else tuple(result.shape)


def shapes(sizes, ranks=(0, 1, 2)):
    return [shape for rank in ranks for shape in itertools.product(sizes, repeat=rank)]


def test_broadcast_like_torch(torch):
    for a, b in itertools.product(shapes(range(4)), repeat=2):
        expected = shape_from(torch.add, torch.empty(a), torch.empty(b))
        assert attempt(dw.broadcast_shapes, a, b) == expected
    assert dw.broadcast_shapes() == ()
    assert dw.broadcast_shapes([1], [2, 1], [3, 1, 4]) == (3, 2, 4)


def test_reshape_like_torch(torch):
    for a, b in itertools.product(shapes([0, 1, 2, 3]), shapes([-2, -1, 0, 1, 2, 3, 6])):
        assert attempt(dw.reshape_shape, a, b) == shape_from(torch.empty(a).reshape, b), (a, b)


def test_concatenate_like_torch(torch):
    # torch skips an input of shape (0,) whatever its rank should be.
    options = [shape for shape in shapes(range(3)) if shape != (0,)]
    for a, b, axis in itertools.product(options, options, range(-3, 3)):
        expected = shape_from(torch.cat, [torch.empty(a), torch.empty(b)], axis)
        assert attempt(dw.concatenate_shapes, [a, b], axis) == expected, (a, b, axis)


def test_strides_like_torch(torch):
    for shape in shapes(range(4), range(4)):
        assert dw.contiguous_strides(shape) == torch.empty(shape).stride()


def test_slices_like_python_and_torch(torch):
    ends = [None, sys.maxsize, *range(-6, 7)]
    for n, start, stop, step in itertools.product(range(5), ends, ends, [None, 1, 2, 3, -1, -2]):
        picked = range(n)[start:stop:step]
        assert dw.slice_extent(n, start, stop, step) == (picked.start, len(picked))
        if step == 2:
            assert dw.slice_length(n, start, stop, step) == len(torch.empty(n)[start:stop:step])
    assert attempt(dw.slice_length, 4, step=0) is None


def test_windows_like_torch(torch):
    functional = torch.nn.functional
    for n, k, s, p, d in itertools.product(
        [1, 2, 3, 4, 5, 8], [1, 2, 3, 4], [1, 2, 3], *[range(3)] * 2
    ):
        x, weight = torch.ones(1, 1, n), torch.ones(1, 1, k)
        if d == 0:
            assert attempt(dw.conv_length, n, k, s, p, d) is None
            continue
        expected = shape_from(functional.conv1d, x, weight, None, s, p, d)
        assert attempt(dw.conv_length, n, k, s, p, d) == (expected and expected[-1])
        for ceil_mode in (False, True):
            expected = shape_from(functional.max_pool1d, x, k, s, p, d, ceil_mode)
            length = attempt(dw.pool_length, n, k, s, p, d, ceil_mode)
            assert length == (expected and expected[-1]), (n, k, s, p, d, ceil_mode)
        expected = shape_from(functional.conv_transpose1d, x, weight, None, s, p, s - 1, 1, d)
        length = attempt(dw.conv_transpose_length, n, k, s, p, d, s - 1)
        assert length == ((expected and expected[-1]) or None)
    assert dw.conv_length(5, 3, padding=(2, 0)) == 5 and dw.pool_length(7, 2) == 3


RULES = [
    lambda a, b, c: dw.broadcast_shapes((a, b), (c,), (2, 1, 1)),
    lambda a, b, c: dw.broadcast_shapes((a, 3), (b, c)),
    lambda a, b, c: dw.reshape_shape((a, b, 2), (-1, c)),
    lambda a, b, c: dw.reshape_shape((a, b), (c - 2, 2)),
    lambda a, b, c: dw.slice_extent(a, b - 3, c - 2, 2),
    lambda a, b, c: dw.slice_extent(a, b - 3, None, c - 2),
    lambda a, b, c: dw.concatenate_shapes([(a, b), (c, 2), (1, b)]),
    lambda a, b, c: dw.contiguous_strides((a, b, c)),
    lambda a, b, c: (dw.conv_length(a, b, c, 1), dw.conv_transpose_length(a, b, c, 1)),
    lambda a, b, c: (dw.pool_length(a, b, c, 1, ceil_mode=True), dw.pool_length(a, 2)),
]
BOX = list(itertools.product(range(5), repeat=3))


def evaluated(sizes, point):
    values = dict(zip("abc", point))
    return tuple(size if isinstance(size, int) else size.expr.evaluate(values) for size in sizes)


@pytest.mark.fuzz
@pytest.mark.parametrize("rule", RULES)
def test_a_traced_rule_is_right_wherever_its_guards_hold(rule):
    expected = {point: attempt(rule, *point) for point in BOX}
    for hints in random.Random(SEED).sample(BOX, min(cases(25), len(BOX))):
        env = dw.ShapeEnv()
        sizes = attempt(rule, *[env.size(name, hint) for name, hint in zip("abc", hints)])
        admits = env.compile_guards()
        assert admits(*hints)
        for point in BOX:
            if admits(*point):
                assert (sizes and evaluated(sizes, point)) == expected[point], (hints, point)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_on_unbacked_sizes_is_right_wherever_its_asserts_hold(rule):
    env = dw.ShapeEnv()
    sizes = rule(*[env.unbacked(name, min=0) for name in "abc"])
    asserts = [item.expr for item in env.runtime_asserts]
    admitted = [p for p in BOX if all(e.evaluate(dict(zip("abc", p))) for e in asserts)]
    assert admitted and env.guards == []
    for point in admitted:
        assert evaluated(sizes, point) == rule(*point)


def test_rules_guard_no_more_than_they_need():
    env = dw.ShapeEnv()
    b, n = env.size("b", 1, min=1), env.size("n", 12)
    assert str(dw.reshape_shape((b, n, 8), (b, -1))) == "(b, 8*n)"
    assert str(dw.slice_length(n, 1)) == "n - min(n, 1)"
    assert str(dw.contiguous_strides((n, b, 4))) == "(4*b, 4, 1)"
    assert str(dw.broadcast_shapes((n, 1), (1, n), (n, n))) == "(n, n)"
    assert env.guards == []
    assert str(dw.broadcast_shapes((b,), (n,))) == "(n,)"
    assert [str(guard) for guard in env.guards] == ["b == 1"]
