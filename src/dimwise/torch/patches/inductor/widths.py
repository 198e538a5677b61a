"""Checks that a simplified index fits the integer type that Inductor selects for the original.

Triton kernels index with 32 bits if their buffers and their number of iterations allow it. A
rewrite such as `(i // 64 + j) // 3` to `(i + 64*j) // 192` keeps the value, and can overflow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from dimwise import Context
from dimwise.emit.machine import follows
from dimwise.expr.logic import less_equal
from dimwise.expr.node import INT, ZERO, Expr, constant
from dimwise.expr.polynomial import product, scale, subtract, total
from dimwise.torch.patches.inductor.index_reader import get_index_reader
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter

_INT32_MAX = constant(2**31 - 1)


def _find_partial_sums(adapter: ShapeEnvAdapter, e: Any) -> Iterator[Expr]:
    """Yields the sum of the added terms and of the subtracted terms of each sum or product in `e`.

    Only subexpressions with a loop variable count. For example, `64*j + i - 3` yields `64*j + i`
    and 3.
    """
    if not e.args or e.free_symbols <= tables.get_ranges(adapter.env).keys():
        return
    operands = e.args
    if (e.is_Add or e.is_Mul or e.is_Pow) and e.is_integer:
        read, terms = get_index_reader(adapter).read_integer, sympy.Add.make_args(e)
        added = total([read(term) for term in terms if not term.as_coeff_Mul()[0].is_negative])
        yield from (added, subtract(added, read(e)))
        factors = (factor for term in terms for factor in sympy.Mul.make_args(term))
        operands = [factor.base if factor.is_Pow else factor for factor in factors]
    for operand in operands:
        yield from _find_partial_sums(adapter, operand)


@dataclass
class IndexWidth:
    """The integer range of a kernel that loops over `extents` and computes `index` correctly."""

    adapter: ShapeEnvAdapter
    context: Context
    index: Any
    extents: list[Expr]

    @cached_property
    def _limits(self) -> dict[Expr, None]:
        """The values known to be representable, as an ordered set."""
        computed = [
            get_index_reader(self.adapter).read(self.index),
            *_find_partial_sums(self.adapter, self.index),
        ]
        limits = [ZERO, _INT32_MAX, product(self.extents), *computed]
        return dict.fromkeys(limit for limit in limits if limit.sort == INT)

    def can_represent(self, e: Any) -> bool:
        """Returns whether the partial sums of `e`, a rewritten part of the index, are proved to
        fit.
        """
        result = get_index_reader(self.adapter).read(e)
        return all(
            any(follows(self.context, less_equal(signed_value, limit)) for limit in self._limits)
            for value in _find_partial_sums(self.adapter, e)
            if value is not result and value not in self._limits
            for signed_value in (value, scale(value, -1))
        )
