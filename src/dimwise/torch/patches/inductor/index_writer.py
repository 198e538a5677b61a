"""Converts the engine's indices to the sympy form that Inductor expects."""

from typing import Any

import sympy

from dimwise import Context
from dimwise.emit.machine import follows
from dimwise.expr.factoring import atoms_of
from dimwise.expr.logic import at_least
from dimwise.expr.node import DIV, ONE, Expr
from dimwise.expr.traversal import symbols_of
from dimwise.sympy.reader import Reader
from dimwise.sympy.torch_writer import TorchWriter, functions
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter


class IndexWriter(TorchWriter):
    """Writes the indices of one loop nest as sympy expressions."""

    def __init__(self, adapter: ShapeEnvAdapter, context: Context) -> None:
        """Creates a writer for `adapter`, valid while `context` is inside the loop nest."""
        # The output is valid only in this loop nest, so it must not enter the adapter's reader.
        super().__init__(Reader(), context.rough_bounds)
        self.reader.symbols = adapter.reader.symbols
        self.adapter = adapter
        self.context = context
        self.signed_remainder_count = 0

    def is_size(self, e: Expr) -> bool:
        """Returns whether `e` has only size symbols, and no loop variable."""
        ranges, originals = tables.get_ranges(self.adapter.env), self.reader.symbols
        return all(originals.get(symbol) in ranges for symbol in symbols_of(e))

    def write(self, e: Expr) -> Any:
        """Returns `e` in sympy's form. The adapter writes the subexpressions that are sizes."""
        if e not in self.written and self.is_size(e):
            self.written[e] = self.adapter.write_sympy(e)
        return super().write(e)

    def nonnegative(self, e: Expr) -> bool:
        """Returns whether the context proves `e >= 0`."""
        return follows(self.context, at_least(e, 0))

    def remainder(self, x: Expr, d: Expr) -> Any:
        """Returns `x % d`: a `ModularIndexing` if no operand is negative, else a `PythonMod`."""
        base, divisor = x.args if x.op == DIV else (x, ONE)
        # Kernels take C's remainder. After a substitution, torch drops terms that the modulus
        # divides, unless another has a minus sign, so each term must be non-negative too.
        if all(self.nonnegative(part) for part in [base, divisor, d, *atoms_of(base)]):
            return self.write_modular_indexing(base, divisor, d)
        self.signed_remainder_count += 1
        return functions.PythonMod(self.write(x), self.write(d), evaluate=False)

    def write_modular_indexing(self, x: Expr, divisor: Expr, modulus: Expr) -> sympy.Expr:
        """Returns `x // divisor % modulus` as an unevaluated `ModularIndexing`."""
        operands = self.write(x), self.write(divisor), self.write(modulus)
        return functions.ModularIndexing(*operands, evaluate=False)
