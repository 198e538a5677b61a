"""Adding to a long sum, minimum or maximum without copying its operands.

The new node only notes what was added, and lists its operands when they are first read. So one that
is built an operand at a time takes linear time.
"""

from bisect import bisect_left
from typing import Final, final

from mypy_extensions import i64

from dimwise.expr.node import CONST, SUM, Expr, hash_of, hash_of_operands, intern_grown
from dimwise.expr.polynomial import terms_of


@final
class PendingOperands:
    """Operands on top of those of `earlier`, or else of `root`, whose own are listed."""

    def __init__(self, base: Expr, operands: list[Expr], coefs: list[int]) -> None:
        pending = base.growth
        earlier = pending if isinstance(pending, PendingOperands) else None
        self.earlier: Final[PendingOperands | None] = earlier
        self.root: Final[Expr] = base if earlier is None else earlier.root
        self.operands: Final = operands
        self.coefs: Final = coefs
        self.added: Final[set[int]] = set() if earlier is None else earlier.added
        """The hashes of what this growth, or any other from the same start, has added."""
        below: i64 = hash_of_operands(base.args, base.coefs) if earlier is None else earlier.hash
        self.hash: Final[i64] = hash_of_operands(operands, coefs, below)

    def is_new(self, operand: Expr) -> bool:
        args = self.root.args
        position = bisect_left(args, hash_of(operand), self._first(), key=hash_of)
        return hash_of(operand) not in self.added and (
            position == len(args) or args[position] is not operand
        )

    def _first(self) -> int:
        """Where the ordered operands start: the constant of an extremum comes before them."""
        return 1 if self.root.args[0].op == CONST else 0

    def listed(self) -> tuple[list[Expr], list[int]]:
        """All the operands in order, and the node's coefficients."""
        added: list[tuple[int, Expr, int]] = []
        growth: PendingOperands | None = self
        while growth is not None:
            for index, operand in enumerate(growth.operands):
                added.append((hash_of(operand), operand, growth.coefs[index]))
            growth = growth.earlier
        added.sort()
        root, is_sum = self.root, self.root.op == SUM
        args: list[Expr] = []
        coefs: list[int] = []
        start = 0
        for hash, operand, coef in added:
            end = bisect_left(root.args, hash, self._first(), key=hash_of)
            args += root.args[start:end]
            args.append(operand)
            if is_sum:
                coefs += root.coefs[start:end]
                coefs.append(coef)
            start = end
        return args + root.args[start:], coefs + root.coefs[start:] if is_sum else root.coefs


def _grown(base: Expr, operands: list[Expr], coefs: list[int], const: int) -> Expr | None:
    growth = PendingOperands(base, operands, coefs)
    for operand in operands:
        if not growth.is_new(operand):
            return None
    growth.added.update([hash_of(operand) for operand in operands])
    return intern_grown(base, operands, const, growth.hash, growth)


def grown_sum(a: Expr, b: Expr, factor: int) -> Expr | None:
    """`a + factor*b`, if `a` is a long sum and `b` a short one with none of its terms."""
    if a.op != SUM or not a.is_long() or b.is_long():
        return None
    return _grown(a, terms_of(b), [factor * coef for coef in b.coefs], a.const + factor * b.const)


def grown_extremum(op: int, a: Expr, b: Expr) -> Expr | None:
    """The `MIN` or `MAX` of two integers, if `a` is a long one and `b` is a new operand."""
    if a.op != op or not a.is_long() or b.op == op or b.op == CONST:
        return None
    return _grown(a, [b], [1], 0)
