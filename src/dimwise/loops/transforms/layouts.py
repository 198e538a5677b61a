"""Other strides for a kernel's arrays: `optimize(strides={"x": (1, "n")})`.

Before::

    def f(n: size, m: size, x: f32[n, m]):

After::

    def f(n: size, m: size, x: f32[n, m].strides(1, n)):
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dimwise.errors import InputError
from dimwise.expr.node import Expr
from dimwise.expr.operators import integer
from dimwise.loops.analysis.sites import expression
from dimwise.loops.ir.nodes import Buffer, Program
from dimwise.loops.ir.walk import Names, Substitution

type Strides = Mapping[str, str | Sequence[int | str | Expr]]


def _strides(program: Program, buffer: Buffer, wanted: str | Sequence[object]) -> tuple[Expr, ...]:
    rank = len(buffer.shape)
    if wanted == "channels_last" and rank >= 3:
        order = [0, *range(2, rank), 1]
        dense = replace(buffer, shape=tuple(buffer.shape[dim] for dim in order), strides=None)
        return tuple(dense.layout()[order.index(dim)] for dim in range(rank))
    if isinstance(wanted, str) or len(wanted) != rank:
        raise InputError(
            f"{buffer.name} takes {rank} stride(s), or 'channels_last' with 3 or more dimensions"
        )
    return tuple(integer(expression(program, stride)) for stride in wanted)


def with_strides(program: Program, strides: Strides) -> Program:
    """Indices stay as they are, so no stride is ever divided by, not even a 0."""
    arrays = {buffer.name: buffer for buffer in program.buffers if not buffer.scalar}
    change = Substitution({}, Names.of(program))
    for name, wanted in strides.items():
        if name not in arrays:
            raise InputError(f"{program.name} has no array parameter {name!r}")
        old = arrays[name]
        change.buffers[old] = replace(old, strides=_strides(program, old, wanted))
    params = [change.buffers.get(p, p) if isinstance(p, Buffer) else p for p in program.params]
    return replace(program, params=tuple(params), body=change.block(program.body))
