"""Strided layouts: what can be said of a tensor view from its dims and strides alone."""

from collections.abc import Iterable
from typing import Any, Final, final

from dimwise.errors import InputError
from dimwise.expr.division import floordiv, mod
from dimwise.expr.logic import all_of, any_of, at_least, at_most, equal, equals, less, negation
from dimwise.expr.node import ONE, ZERO, Expr
from dimwise.expr.operators import absolute, as_expr, integer
from dimwise.expr.polynomial import add, multiply, product, scale, shift, subtract, total
from dimwise.index.blocks import match_blocks, slice_sizes
from dimwise.index.context import Context
from dimwise.index.fresh import fresh_symbols


def _integers(values: Iterable[Any]) -> list[Expr]:
    return [integer(as_expr(value)) for value in values]


@final
class Layout:
    """Maps coordinates below `dims`, outermost first, to `offset + sum(stride * coordinate)`.

    Dims are not negative. Strides are contiguous unless given; that of a size-1 dim never matters.
    The `is_` methods answer like `Context.decide`, and hold of every empty layout.
    """

    def __init__(
        self, dims: Iterable[Any], strides: Iterable[Any] | None = None, offset: object = 0
    ) -> None:
        sizes = _integers(dims)
        steps = slice_sizes(sizes) if strides is None else _integers(strides)
        if len(steps) != len(sizes):
            raise InputError(f"a layout has {len(sizes)} dims but {len(steps)} strides")
        self.dims: Final = tuple(sizes)
        self.strides: Final = tuple(steps)
        self.offset: Final = integer(as_expr(offset))

    def __repr__(self) -> str:
        return f"Layout({list(self.dims)}, {list(self.strides)}, {self.offset})"

    def __reduce__(self) -> Any:
        return Layout, (self.dims, self.strides, self.offset)

    @property
    def numel(self) -> Expr:
        return product(list(self.dims))

    def at(self, coordinates: Iterable[Any]) -> Expr:
        """The address of the element with these coordinates."""
        values = _integers(coordinates)
        if len(values) != len(self.dims):
            raise InputError(f"a layout with {len(self.dims)} dims got {len(values)} coordinates")
        return total([self.offset] + [multiply(a, b) for a, b in zip(values, self.strides)])

    def index(self, position: object) -> Expr:
        """The address of an element, given its position in row-major order."""
        flat = integer(as_expr(position))
        digits = [floordiv(flat, size) for size in slice_sizes(self.dims)]
        return self.at(digits[:1] + [mod(a, b) for a, b in zip(digits[1:], self.dims[1:])])

    def coalesce(self, ctx: Context) -> Layout:
        """The same addresses in the same order, with as few dims as can be proved."""
        dims: list[Expr] = []
        strides: list[Expr] = []
        for dim, stride in zip(self.dims, self.strides):
            if ctx.proves(equals(dim, 1)):
                continue
            if dims and ctx.proves(
                any_of([at_most(dims[-1], 1), equal(strides[-1], multiply(dim, stride))])
            ):
                dim = multiply(dims.pop(), dim)
                strides.pop()
            dims.append(dim)
            strides.append(stride)
        return Layout(dims, strides, self.offset)

    def compose(self, ctx: Context, view: Layout) -> Layout | None:
        """One layout for `view`, whose addresses are row-major positions within this layout.

        A dim of `view` may come out split. None if the result is not provably strided.
        """
        if self.numel is ZERO or view.numel is ZERO:
            return Layout(view.dims, view.strides, self.offset) if view.numel is ZERO else None
        base = self.coalesce(ctx)
        parts = [*base.dims, *base.strides, base.offset, *view.dims, *view.strides, view.offset]
        coordinates = fresh_symbols(ctx, len(view.dims), parts)
        address = base.index(view.at(coordinates))
        if not coordinates:
            return Layout([], [], ctx.simplify(address))
        with ctx.prover.scope(loops=dict(zip(coordinates, view.dims))) as is_live:
            if not is_live:
                return Layout(view.dims, view.strides, self.offset)
            blocks = match_blocks(ctx, ctx.simplify(address), coordinates)
        if blocks is None:
            return None
        dims = [dim for block in blocks for dim in block.dims]
        strides = [stride for block in blocks for stride in block.strides]
        # The match took the view to have elements; the count must be right without any, too.
        if not ctx.proves(equal(product(dims), view.numel)):
            return None
        return Layout(dims, strides, blocks[0].offset)

    def inverse(self, ctx: Context) -> Layout | None:
        """The layout from addresses back to positions, if this one permutes `range(numel)`."""
        order = self._dense_order(ctx)[0]
        if len(order) < len(self.dims):
            return None
        steps = slice_sizes(self.dims)
        lowest, first = self.offset, ZERO
        for axis in order:
            dim, stride = self.dims[axis], self.strides[axis]
            if not ctx.proves(any_of([at_most(dim, 1), at_least(stride, 0)])):
                if not ctx.proves(any_of([at_most(dim, 1), at_most(stride, 0)])):
                    return None
                lowest = add(lowest, multiply(shift(dim, -1), stride))
                first = add(first, multiply(shift(dim, -1), steps[axis]))
                steps[axis] = scale(steps[axis], -1)
        if not ctx.proves(any_of([self._is_empty(), equals(lowest, 0)])):
            return None
        return Layout([self.dims[a] for a in order[::-1]], [steps[a] for a in order[::-1]], first)

    def _is_empty(self) -> Expr:
        return any_of([at_most(dim, 0) for dim in self.dims])

    def is_contiguous(self, ctx: Context) -> bool | None:
        """Whether row-major order visits consecutive addresses."""
        steps = [
            any_of([equals(dim, 1), equal(stride, size)])
            for dim, stride, size in zip(self.dims, self.strides, slice_sizes(self.dims))
        ]
        return ctx.decide(any_of([self._is_empty(), all_of(steps)]))

    def _dense_order(self, ctx: Context) -> tuple[list[int], bool]:
        """Axes that tile memory, innermost first, and whether provably no other can follow."""
        order: list[int] = []
        left = list(range(len(self.dims)))
        covered, empty = ONE, self._is_empty()
        while left:
            # An axis that fits as it is written spares a proof about each of the others.
            left = [axis for axis in left if self.strides[axis] is covered] + [
                axis for axis in left if self.strides[axis] is not covered
            ]
            answers: list[bool | None] = []
            for axis in left:
                fits = equal(absolute(self.strides[axis]), covered)
                answers.append(ctx.decide(any_of([empty, equals(self.dims[axis], 1), fits])))
                if answers[-1]:
                    break
            else:
                return order, None not in answers
            order.append(left.pop(len(answers) - 1))
            covered = multiply(covered, self.dims[order[-1]])
        return order, False

    def is_dense(self, ctx: Context) -> bool | None:
        """Whether the elements fill a range of addresses exactly once, in any order."""
        order, is_stuck = self._dense_order(ctx)
        return True if len(order) == len(self.dims) else False if is_stuck else None

    def is_non_overlapping(self, ctx: Context) -> bool | None:
        """Whether distinct elements have distinct addresses."""
        empty = self._is_empty()
        # Enough: in some order, each stride steps over all that the earlier dims reach.
        left = list(range(len(self.dims)))
        while left:
            spans = {a: multiply(shift(self.dims[a], -1), absolute(self.strides[a])) for a in left}
            rest = total(list(spans.values()))
            for axis in left:
                reach = subtract(rest, spans[axis])
                clears = less(reach, absolute(self.strides[axis]))
                if ctx.proves(any_of([empty, equals(self.dims[axis], 1), clears])):
                    left.remove(axis)
                    break
            else:
                return self._is_collision_free(ctx, left)
        return True

    def _is_collision_free(self, ctx: Context, axes: list[int]) -> bool | None:
        """Looks for a non-zero difference of coordinates along `axes` that moves nowhere."""
        dims, strides = [self.dims[a] for a in axes], [self.strides[a] for a in axes]
        moves = fresh_symbols(ctx, len(axes), list(self.dims + self.strides))
        collides = all_of(
            [less(absolute(move), dim) for move, dim in zip(moves, dims)]
            + [any_of([negation(equals(move, 0)) for move in moves]), negation(self._is_empty())]
            + [equals(total([multiply(a, b) for a, b in zip(moves, strides)]), 0)]
        )
        if ctx.proves(negation(collides)):
            return True
        point = ctx.witness(collides)
        if point is None:
            return None
        same_moves = collides.substitute({move: point.get(move.name, 0) for move in moves})
        return False if ctx.proves(same_moves) else None
