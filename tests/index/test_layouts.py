"""Layouts and blocks against NumPy's real strides."""

import math

import numpy as np

import dimwise as dw
from support.random_cases import fuzz

DIMS = (2, 3, 1, 4, 6)


def reshaped(choices, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(choices.pick(*(d for d in range(1, size + 1) if size % d == 0)))
        size //= shape[-1]
    return (*shape, size)


def random_view(choices, array):
    for _ in range(choices.below(4)):
        axis, kind = choices.below(array.ndim), choices.below(5)
        if kind == 0:
            array = np.moveaxis(array, axis, choices.below(array.ndim))
        elif kind == 1:
            start = choices.below(array.shape[axis])
            array = array[(slice(None),) * axis + (slice(start, None, choices.between(1, 3)),)]
        elif kind == 2:
            array = np.flip(array, axis)
        elif kind == 3:
            array = np.broadcast_to(array, (choices.between(1, 2), *array.shape))
        elif np.shares_memory(view := array.reshape(reshaped(choices, array.size)), array):
            array = view
    return array


def numbered(shape):
    """An array whose elements are their own addresses."""
    return np.arange(math.prod(shape)).reshape(shape)


def layout_of(choices, view):
    strides = [stride // view.itemsize for stride in view.strides]
    strides = [choices.pick(s, 0, -7, 99) if d == 1 else s for d, s in zip(view.shape, strides)]
    return dw.Layout(view.shape, strides, view.flat[0])


def addresses(layout):
    return [int(layout.index(position)) for position in range(int(layout.numel))]


def some_view(choices):
    return random_view(
        choices, numbered([choices.pick(*DIMS) for _ in range(choices.between(1, 3))])
    )


@fuzz(300)
def test_properties(choices):
    ctx, view = dw.Context(), some_view(choices)
    layout, flat = layout_of(choices, view), view.ravel().tolist()
    assert addresses(layout) == flat
    assert layout.is_contiguous(ctx) is view.flags.c_contiguous
    assert layout.is_non_overlapping(ctx) is (len(set(flat)) == len(flat))
    assert layout.is_dense(ctx) is (sorted(flat) == list(range(min(flat), min(flat) + len(flat))))
    inverse = layout.inverse(ctx)
    if sorted(flat) == list(range(len(flat))):
        assert addresses(inverse) == np.argsort(flat).tolist()
    else:
        assert inverse is None
    coalesced = layout.coalesce(ctx)
    assert addresses(coalesced) == flat
    with ctx.loop("i", view.size) as i:
        block = dw.match_block(ctx, layout.index(i), i)
    assert addresses(dw.Layout(*block)) == flat
    assert len(block.dims) == max(1, len(coalesced.dims))


@fuzz(300)
def test_compose(choices):
    ctx, base = dw.Context(), some_view(choices)
    shape = reshaped(choices, base.size)
    view = random_view(choices, numbered(shape))
    outer = layout_of(choices, base)
    if (composed := outer.compose(ctx, layout_of(choices, view))) is not None:
        assert addresses(composed) == base.ravel()[view.ravel()].tolist()
    if np.shares_memory(base.reshape(shape), base):
        assert addresses(outer.compose(ctx, dw.Layout(shape))) == base.ravel().tolist()


@fuzz(200)
def test_arbitrary_strides(choices):
    dims = [choices.pick(*DIMS, 0) for _ in range(choices.between(1, 3))]
    layout = dw.Layout(dims, [choices.between(-4, 7) for _ in dims])
    flat = addresses(layout)
    assert layout.is_non_overlapping(dw.Context()) is (len(set(flat)) == len(flat))
    is_range = not flat or sorted(flat) == list(range(min(flat), min(flat) + len(flat)))
    assert layout.is_dense(dw.Context()) is is_range


def test_symbolic_layouts():
    ctx = dw.Context()
    m, n, anything = ctx.symbol("m", min=2), ctx.symbol("n", min=2), ctx.symbol("s")
    transposed = dw.Layout([n, 1, m], [1, anything, n])
    assert (transposed.is_contiguous(ctx), transposed.is_dense(ctx)) == (False, True)
    assert repr(transposed.inverse(ctx).coalesce(ctx)) == "Layout([m, n], [1, m], 0)"
    assert repr(dw.Layout([m, 1, n], [n, anything, 1]).coalesce(ctx)) == "Layout([m*n], [1], 0)"
    assert repr(transposed.compose(ctx, dw.Layout([m, n], [1, m]))) == "Layout([m, n], [n, 1], 0)"
    padded = dw.Layout([m, n], [n + 3, 1])
    assert (padded.is_dense(ctx), padded.is_non_overlapping(ctx)) == (False, True)
    assert dw.Layout([m, n], [1, 1]).is_non_overlapping(ctx) is False
    assert dw.Layout([m, n], [anything, 1]).is_non_overlapping(ctx) is None
