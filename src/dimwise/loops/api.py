"""The object that users hold. Its methods find a place by name, and hand it to a transformation."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dimwise.errors import DivisionByZeroError, InputError, ParseError
from dimwise.expr.node import BOOL, Expr
from dimwise.expr.operators import integer
from dimwise.index.context import Context
from dimwise.loops.analysis.bounds import BoundsChecker, Finding
from dimwise.loops.analysis.scopes import context_of, inside
from dimwise.loops.analysis.sites import (
    Site,
    expression,
    find_loop,
    find_temporary,
    loop_sites,
    sites,
)
from dimwise.loops.backend.c_program import Bounds, generate
from dimwise.loops.backend.runtime import CompiledKernel
from dimwise.loops.errors import TransformError
from dimwise.loops.frontend.builder import SourceBuilder
from dimwise.loops.frontend.source import read_callable, read_source
from dimwise.loops.ir.nodes import Alloc, Block, Loop, Program
from dimwise.loops.ir.printer import function_text, module_text
from dimwise.loops.ir.walk import Names, perfect_nest, statements
from dimwise.loops.transforms.array_contraction import shrink
from dimwise.loops.transforms.distribute import distribute
from dimwise.loops.transforms.flatten import flatten
from dimwise.loops.transforms.fuse import fuse
from dimwise.loops.transforms.inline import Inliner
from dimwise.loops.transforms.layouts import Strides, with_strides
from dimwise.loops.transforms.optimize import OnRefusal, optimize
from dimwise.loops.transforms.parallelize import check_independent, recheck_marks
from dimwise.loops.transforms.partition import cuts_of, own_cuts, partition
from dimwise.loops.transforms.reorder import reorder
from dimwise.loops.transforms.simplify import Simplifier, simplify
from dimwise.loops.transforms.split import split
from dimwise.loops.transforms.tile import tile
from dimwise.loops.transforms.unroll import unroll


def _listed(items: tuple[Any, ...]) -> list[Any]:
    return list(items[0] if len(items) == 1 and isinstance(items[0], (list, tuple)) else items)


class Kernel:
    """An immutable loop program. Each transformation returns a new one, or raises `TransformError`.

    A loop is named by its variable, or as in `loops` where several have the same.
    """

    def __init__(self, program: Program) -> None:
        self.program = program

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def loops(self) -> list[str]:
        return list(loop_sites(self.program))

    @property
    def temporaries(self) -> list[str]:
        return [s.buffer.name for s in statements(self.program.body) if isinstance(s, Alloc)]

    def __str__(self) -> str:
        return function_text(self.program)

    __repr__ = __str__

    def __reduce__(self) -> Any:
        return parse, (self.to_python(),)

    def to_python(self) -> str:
        """A module that runs as it stands with NumPy: the imports, then the function."""
        return module_text([self.program])

    def to_c(self, bounds: Bounds = "report") -> str:
        return generate(self.program, bounds).text

    def compile(self, bounds: Bounds = "report") -> CompiledKernel:
        """An access that is not proved in range is checked at run time.

        One that is known to overrun at some sizes raises `BoundsError`, unless `bounds` is
        "check". "trust" checks nothing.
        """
        return CompiledKernel(self.program, bounds)

    def check_bounds(self) -> list[Finding]:
        """A finding for each access and each divisor, in the order of the text."""
        return BoundsChecker(self.program, context_of(self.program)).findings

    def simplify(self) -> Kernel:
        program = self.program
        body = simplify(context_of(program), program.body, program.buffers, Names.of(program))
        return Kernel(program.with_body(body))

    def optimize(
        self, strides: Strides | None = None, *, on_refusal: OnRefusal | None = None
    ) -> Kernel:
        """`strides` maps array parameters to strides in elements, or to "channels_last".

        `on_refusal`, such as `print`, gets a `TransformError` for each step that is left out.
        """
        program = with_strides(self.program, strides) if strides else self.program
        return Kernel(optimize(program, on_refusal))

    def _rewritten(self, site: Site, change: Callable[[Context, Names], Block]) -> Kernel:
        """`change` gives the new version of the block that holds the site."""
        ctx = context_of(self.program)
        try:
            with inside(ctx, *site.frames):
                body = site.put(change(ctx, Names.of(self.program)))
        except DivisionByZeroError:
            raise TransformError("the transformed kernel would divide by zero") from None
        return Kernel(self.program.with_body(recheck_marks(ctx, body)))

    def _replaced(self, site: Site, change: Callable[[Context, Names], Block]) -> Kernel:
        """`change` gives what stands in place of the site's statement."""
        before, after = site.block[: site.position], site.block[site.position + 1 :]
        return self._rewritten(site, lambda ctx, names: before + change(ctx, names) + after)

    def _nest(self, handles: list[str]) -> tuple[Site, list[Loop], list[Loop]]:
        """The site of a perfect nest, its loops from the outside in, and in the order given."""
        if not handles:
            raise TransformError("name at least one loop")
        exact = [site for handle, site in loop_sites(self.program).items() if handle in handles]
        near = exact[0] if exact else None
        found = [find_loop(self.program, handle, near) for handle in handles]
        top = min(found, key=lambda site: len(site.frames))
        nest, chosen = perfect_nest(top.loop)[: len(found)], [s.loop for s in found]
        if len(nest) < len(found) or set(nest) != set(chosen):
            raise TransformError(
                f"the loops {', '.join(handles)} are not a perfect nest, in which each loop is all "
                "of the body of the one around it"
            )
        return top, nest, chosen

    def _ordered_nest(self, handles: list[str]) -> tuple[Site, list[Loop]]:
        site, nest, chosen = self._nest(handles)
        if nest != chosen:
            raise TransformError("name the loops from the outside in")
        return site, nest

    def _factor(self, site: Site, factor: int | str | Expr) -> Expr:
        return integer(expression(self.program, factor, site.frames))

    def inline(self, temporary: str) -> Kernel:
        """Computes a temporary's elements where they are read, and removes it."""
        site = find_temporary(self.program, temporary)

        def change(ctx: Context, names: Names) -> Block:
            block = Inliner(ctx, site.frames, site.block, site.buffer).result()
            simplifier, old = Simplifier(ctx, names, keep_loops=True), set(site.block)
            return tuple(n for s in block for n in ((s,) if s in old else simplifier.statement(s)))

        return self._rewritten(site, change)

    def shrink(self, temporary: str) -> Kernel:
        """Moves a temporary into the loops that do not share it, and cuts it to what they use."""
        site = find_temporary(self.program, temporary)
        return self._rewritten(
            site, lambda ctx, _: shrink(ctx, site.frames, site.block, site.buffer)
        )

    def fuse(self, *loops: str | Sequence[str]) -> Kernel:
        """Makes one loop of several in one block. With fewer than two there is nothing to do."""
        found = [find_loop(self.program, handle) for handle in _listed(loops)]
        if len(found) < 2:
            return self
        site = found[0]
        if any(other.block is not site.block for other in found):
            raise TransformError("cannot fuse loops that are not in the same block")
        if len({other.position for other in found}) < len(found):
            raise TransformError("cannot fuse a loop with itself")

        def change(ctx: Context, names: Names) -> Block:
            block = site.block
            merged, *others = [s.loop for s in sorted(found, key=lambda s: s.position)]
            for other in others:
                block, merged = fuse(ctx, site.frames, block, merged, other, names)
            return block

        return self._rewritten(site, change)

    def distribute(self, loop: str, after: int | None = None) -> Kernel:
        """Makes a loop of each statement in a loop, or two that part after that many."""
        site = find_loop(self.program, loop)
        return self._replaced(site, lambda ctx, _: distribute(ctx, site.frames, site.loop, after))

    def reorder(self, *loops: str | Sequence[str]) -> Kernel:
        """Puts the loops of a perfect nest in this order, outermost first."""
        site, nest, order = self._nest(_listed(loops))
        return self._replaced(site, lambda ctx, _: (reorder(ctx, site.frames, nest, order),))

    def split(self, loop: str, factor: int | str | Expr, mask: bool = False) -> Kernel:
        """`i` becomes `i_outer` and `i_inner`, and `i_tail` for what is left unless `mask`."""
        site = find_loop(self.program, loop)
        size = self._factor(site, factor)
        return self._replaced(
            site, lambda ctx, names: split(ctx, site.loop, size, names, mask=mask)
        )

    def tile(self, loops: Sequence[str], factors: Sequence[int | str | Expr]) -> Kernel:
        """Puts loops `i_tile`, `j_tile`, ... around a perfect nest, which then covers one tile."""
        site, nest = self._ordered_nest(_listed((loops,)))
        sizes = [self._factor(site, factor) for factor in _listed((factors,))]
        if len(sizes) != len(nest):
            raise TransformError("give one factor for each loop")
        return self._replaced(
            site, lambda ctx, names: (tile(ctx, site.frames, nest, sizes, names),)
        )

    def flatten(self, *loops: str | Sequence[str]) -> Kernel:
        """Makes one loop, `i_j`, of a perfect nest."""
        site, nest = self._ordered_nest(_listed(loops))
        return self._replaced(site, lambda ctx, names: (flatten(ctx, nest, names),))

    def unroll(self, loop: str) -> Kernel:
        """Writes out a loop of constant extent."""
        site = find_loop(self.program, loop)
        return self._replaced(site, lambda ctx, names: unroll(ctx, site.loop, names))

    def split_at(self, loop: str, at: int | str | Expr | None = None) -> Kernel:
        """Cuts a loop's range where a condition changes, or at an index, and simplifies the parts.

        By default it takes the first comparison in the body that changes within the range.
        """
        site = find_loop(self.program, loop)
        target = site.loop
        place = None if at is None else expression(self.program, at, (*site.frames, target))

        def change(ctx: Context, names: Names) -> Block:
            if place is None:
                cuts = own_cuts(ctx, target)
            else:
                test = place if place.sort == BOOL else target.var < place
                cuts = next(cuts_of(ctx, target, [test]), None)
            if cuts is None:
                raise TransformError(
                    f"cannot split the loop over {target.var} at a condition: that takes one that "
                    f"compares a multiple of {target.var} with something known before the loop"
                )
            return partition(ctx, target, cuts, names, keep_loops=True)

        return self._replaced(site, change)

    def parallel(self, loop: str) -> Kernel:
        """Lets threads share the iterations."""
        return self._marked(loop, parallel=True)

    def vector(self, loop: str) -> Kernel:
        """Lets the iterations run in the lanes of a vector."""
        return self._marked(loop, vector=True)

    def _marked(self, handle: str, **marks: Any) -> Kernel:
        site = find_loop(self.program, handle)
        check_independent(context_of(self.program), site, next(iter(marks)))
        return Kernel(self.program.with_body(site.replaced((replace(site.loop, **marks),))))


def checked(program: Program) -> Kernel:
    """A kernel from the reader, once its asserts can hold and its marks are proved."""
    ctx = context_of(program)
    marked = any(isinstance(s, Loop) and s.marked for s in statements(program.body))
    for site in sites(program.body) if marked else ():
        if isinstance(site.statement, Loop) and site.statement.marked:
            check_independent(ctx, site, "parallel" if site.statement.parallel else "vector")
    return Kernel(program)


def parse(source: str, name: str | None = None) -> Kernel:
    """Reads a kernel without running it. `name` chooses one of several functions."""
    programs = read_source(source, name)
    if len(programs) > 1:
        found = ", ".join(program.name for program in programs)
        raise ParseError(f"the source has several kernels, so name one of: {found}")
    return checked(programs[0])


def kernel(function: Callable[..., object]) -> Kernel:
    """A decorator that reads a function as a kernel, without running it."""
    if not inspect.isfunction(function):
        raise InputError(f"expected a function, not {type(function).__name__}")
    return checked(read_callable(function))


class Builder(SourceBuilder):
    """Makes a kernel from shapes and lambdas. Its parameters come in the order of their making."""

    def build(self) -> Kernel:
        return parse(self.source())
