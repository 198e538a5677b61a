"""Simplifies an index under its loop ranges."""

from typing import Any

import sympy
from torch._inductor.sizevars import SizeVarAllocator

from dimwise import Context
from dimwise.expr.division import floordiv, mod
from dimwise.expr.infix import EQUAL
from dimwise.expr.logic import at_least, at_most
from dimwise.expr.node import Expr
from dimwise.expr.operators import binary
from dimwise.expr.symbols import symbol
from dimwise.sympy.reader import ConversionError, Reader
from dimwise.sympy.torch_writer import functions
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.inductor.index_reader import (
    cache_per_shape_env,
    enter_loops,
    find_loop_extents,
    get_index_reader,
)
from dimwise.torch.patches.inductor.index_writer import IndexWriter
from dimwise.torch.patches.inductor.widths import IndexWidth
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.cross_check import check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose

_DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod)
_ARITHMETIC = (sympy.Add, sympy.Mul, sympy.Pow, sympy.Integer, functions.Min, functions.Max)


class _Simplifier(Reader):
    """Simplifies arithmetic, and preserves each other operation around its simplified operands.

    Those include `Identity`, which prevents a sum from being expanded and overflowing, and the C
    remainder of an operand that may be negative. For example, `Identity(i % n + n*(i // n))`
    becomes `Identity(i)`.
    """

    def __init__(self, adapter: ShapeEnvAdapter, context: Context, width: IndexWidth) -> None:
        """Creates a simplifier that uses the facts in `context` and stays within `width`."""
        super().__init__()
        self.width = width
        self.index_reader = get_index_reader(adapter)
        self.context = context
        self.writer = IndexWriter(adapter, context)

    def simplify(self, expression: Any) -> Any:
        """Returns `expression` simplified, except for rewrites that need wider integers.

        A rewrite that adds a `PythonMod` is accepted only if it has fewer divisions.
        """
        if expression.is_Atom or expression.is_Relational or not _is_integer(expression):
            return self._simplify_operands(expression)
        previous_count = self.writer.signed_remainder_count
        result = self.writer.write(self.context.simplify(self.read(expression)))
        if self.writer.signed_remainder_count > previous_count and _count_divisions(
            result
        ) >= _count_divisions(expression):
            return expression
        if result == expression or self.width.can_represent(result):
            return result
        result = self._simplify_operands(expression)
        return result if self.width.can_represent(result) else expression

    def _simplify_operands(self, e: Any) -> Any:
        """Returns `e` with simplified operands, or `e` itself if that could change its value."""
        operands = tuple(self.simplify(arg) for arg in e.args)
        if operands == e.args:
            return e
        result = e.func(*operands)
        if type(e) is functions.ModularIndexing:
            # torch drops multiples of the modulus, which can change the sign of C's remainder.
            if self.index_reader.read(result) is not self.index_reader.read(
                e.func(*operands, evaluate=False)
            ):
                return e
        return result

    def read_symbol(self, original: Any) -> Expr:
        """Returns the engine's symbol for the sympy symbol `original`."""
        return self.index_reader.read(original)

    def read(self, expression: Any) -> Expr:
        """Returns the node for `expression`, with placeholder symbols for preserved operations."""
        if expression.is_Symbol or isinstance(expression, _ARITHMETIC + _DIVISIONS):
            return super().read(expression)
        if expression not in self.nodes:
            self.nodes[expression] = self._read_opaque(expression)
        return self.nodes[expression]

    def _read_opaque(self, e: Any) -> Expr:
        """Returns a placeholder symbol with the bounds of the non-arithmetic operation `e`.

        A `ModularIndexing` with non-negative operands is returned as a floor remainder instead.
        """
        if type(e) is functions.ModularIndexing:
            x, divisor, modulus = (self.read(arg) for arg in e.args)
            if all(self.writer.nonnegative(part) for part in (x, divisor, modulus)):
                return mod(floordiv(x, divisor), modulus)
        elif not e.is_integer:
            raise ConversionError("an index is not an integer")
        simplified = self._simplify_operands(e)
        if type(simplified) is not type(e):
            return self.read(simplified)
        if simplified in self.nodes:
            return self.nodes[simplified]
        placeholder = self.nodes[simplified] = symbol(f"_kept{len(self.writer.written)}")
        self.writer.written[placeholder] = simplified
        lower, upper = self.context.rough_bounds(self.index_reader.read_integer(e))
        if lower is not None:
            self.context.prover.try_assume(at_least(placeholder, lower))
        if upper is not None:
            self.context.prover.try_assume(at_most(placeholder, upper))
        return placeholder


def _is_integer(e: Any) -> bool:
    """Returns whether `e` is a sympy expression of integer type."""
    return isinstance(e, sympy.Expr) and bool(e.is_integer)


def _count_divisions(e: Any) -> int:
    """Returns the number of distinct divisions and remainders in `e`."""
    return len(e.atoms(functions.ModularIndexing, *_DIVISIONS))


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _has_index_division(adapter: ShapeEnvAdapter, e: Any) -> bool:
    """Returns whether `e` has a `ModularIndexing`, or a division that involves a loop variable."""
    if type(e) is functions.ModularIndexing:
        return True
    if isinstance(e, _DIVISIONS):
        return not e.free_symbols <= tables.get_ranges(adapter.env).keys()
    return any(arg.args and _has_index_division(adapter.env, arg) for arg in e.args)


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _simplify_in_loops(
    adapter: ShapeEnvAdapter, e: Any, ranges: tuple[tuple[Any, Any], ...]
) -> Any:
    """Returns `e` simplified under `ranges`, the pairs of a loop variable and its extent."""
    reader = get_index_reader(adapter)
    node = reader.read(e)
    loops = find_loop_extents(adapter, dict(ranges), node)
    with enter_loops(adapter, loops, node) as context:
        width = IndexWidth(adapter, context, e, [*loops.values()])
        result = _Simplifier(adapter, context, width).simplify(e)
    if statistics.is_checking:
        check_at_samples(
            adapter, binary(EQUAL, node, reader.read(result)), QueryPurpose.CODE, loops=loops
        )
    return result


@cache_per_shape_env(CacheLifetime.REPLACEMENT)
def _is_expanded(adapter: ShapeEnvAdapter, e: Any) -> bool:
    """Returns whether `sympy.expand` and torch's replacements both leave `e` unchanged."""
    if e.is_Atom:
        return not tables.is_replaced(adapter.env, e)
    if e.is_Mul:
        if any(arg.is_Add for arg in e.args):
            return False
    elif e.is_Pow:
        if e.base.is_Add or e.base.is_Mul or not e.exp.is_Integer or e.exp.p < 0:
            return False
    elif not e.is_Add and type(e).__module__ != functions.__name__:
        return False
    return all(_is_expanded(adapter.env, arg) for arg in e.args)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the simplification methods of `SizeVarAllocator` to `patches`."""
    original_simplify = patches.original(SizeVarAllocator, "simplify")
    original_with_ranges = patches.original(SizeVarAllocator, "_simplify_with_ranges")

    @cache_per_shape_env(CacheLifetime.REPLACEMENT)
    def expand_expression(adapter: ShapeEnvAdapter, sizevars: Any, e: Any) -> Any:
        """Returns `sizevars.simplify(e)`, without calling it if `e` is already expanded."""
        return e if _is_expanded(adapter.env, e) else original_simplify(sizevars, e)

    @patches.replace(SizeVarAllocator)
    def simplify(self: Any, expr: Any) -> Any:
        """Returns the original's result for `expr`, cached."""
        result = (
            expand_expression(self.shape_env, self, expr) if isinstance(expr, sympy.Expr) else None
        )
        return original_simplify(self, expr) if result is None else result

    @patches.replace(SizeVarAllocator)
    def _simplify_with_ranges(self: Any, expr: Any, var_ranges: Any) -> Any:
        """Returns `expr` simplified by the engine, with the loop extents in `var_ranges`."""
        expr = self.simplify(expr)
        if _has_index_division(self.shape_env, expr) is False:
            return expr  # Inductor compares indices structurally, so keep the form
        symbols = expr.free_symbols
        ranges = tuple(pair for pair in var_ranges.items() if pair[0] in symbols)
        result = _simplify_in_loops(self.shape_env, expr, ranges)
        return (
            original_with_ranges(self, expr, var_ranges)
            if result is None
            else self.simplify(result)
        )
