"""Matches an index as a strided block of a loop variable."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from dimwise.errors import InputError
from dimwise.expr.node import ONE, ZERO, Expr
from dimwise.expr.operators import as_expr, integer
from dimwise.expr.polynomial import Terms, multiply
from dimwise.expr.printer import brief
from dimwise.expr.traversal import mentions
from dimwise.index.context import Context
from dimwise.index.digits import DigitReader


class Block(NamedTuple):
    """The index `offset + sum(strides[k] * digit[k])`, where the digits count through `dims`."""

    dims: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr


def extent_of(ctx: Context, variable: Expr) -> Expr:
    extent = ctx.prover.extents.get(variable)
    if extent is None:
        raise InputError(f"{brief(variable)} is not a loop variable here: open ctx.loop(...) first")
    return extent


def match_block(ctx: Context, index: object, variable: object) -> Block | None:
    """The block, outermost dim first, whose dims provably multiply to the loop's extent; or None.

    Whatever does not depend on `variable` goes into the offset.
    """
    e, x = integer(ctx.prover.expr(index)), ctx.prover.expr(variable)
    extent = extent_of(ctx, x)
    block = _match(DigitReader(ctx.prover, x, extent), e)
    if block is None:
        simpler, extent_simpler = ctx.simplify(e), ctx.simplify(extent)
        if simpler is not e or extent_simpler is not extent:
            block = _match(DigitReader(ctx.prover, x, extent_simpler), simpler)
    return block


def _match(reader: DigitReader, e: Expr) -> Block | None:
    form = reader.read(e)
    found = None if form is None else reader.digits(form)
    if form is None or found is None:
        return None
    return Block(tuple(found[0]), tuple(found[1]), form.offset)


def match_blocks(ctx: Context, index: object, variables: Iterable[Any]) -> list[Block] | None:
    """One block for each loop variable, which add up to the index; the first has the offset.

    None if the variables do not move the index independently.
    """
    loops = [ctx.prover.expr(variable) for variable in variables]
    rest = integer(ctx.prover.expr(index))
    blocks: list[Block] = []
    for x in loops[::-1]:
        block = match_block(ctx, rest, x)
        if block is None:
            return None
        if any(mentions(e, y) for e in block.dims + block.strides for y in loops):
            return None
        rest = block.offset
        blocks.append(block if x is loops[0] else Block(block.dims, block.strides, ZERO))
    return blocks[::-1]


def part_with(index: object, variable: object) -> Expr:
    """The sum of the terms of an index that involve the variable."""
    e, x = integer(as_expr(index)), as_expr(variable)
    part = Terms()
    for position, coef in enumerate(e.coefs):
        if mentions(e.term(position), x):
            part.add_term(e.term(position), coef)
    return part.build()


def slice_sizes(dims: Iterable[Any]) -> list[Expr]:
    """For each dim, the number of elements in one step along it: the contiguous strides."""
    sizes: list[Expr] = []
    size = ONE
    for dim in list(dims)[::-1]:
        sizes.append(size)
        size = multiply(size, integer(as_expr(dim)))
    return sizes[::-1]
