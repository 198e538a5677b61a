"""Conversion to and from sympy. torch's function classes are understood, and written on request."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dimwise.expr.node import Expr
from dimwise.expr.operators import as_expr
from dimwise.sympy.reader import ConversionError, Reader
from dimwise.sympy.writer import Writer

if TYPE_CHECKING:
    from dimwise import Context

__all__ = ["ConversionError", "from_sympy", "to_sympy"]


def from_sympy(expression: Any) -> Expr:
    """The dimwise form of a sympy expression.

    A symbol is a float if sympy knows it to be real and not to be an integer, and otherwise an
    integer. Signs are not carried over: declare ranges in a context.
    """
    return Reader().read(expression)


def to_sympy(
    expression: object,
    symbols: Iterable[Any] = (),
    *,
    torch: bool = False,
    context: Context | None = None,
) -> Any:
    """The sympy form of an expression, using `symbols` for the names that they have.

    With `torch`, it is written in torch's function classes. These depend on signs: `Mod` is used
    only where the ranges in `context` show that neither operand is negative.
    """
    reader = Reader()
    for symbol in symbols:
        reader.read(symbol)
    if not torch:
        return Writer(reader).write(as_expr(expression))
    from dimwise import Context
    from dimwise.sympy.torch_writer import TorchWriter

    return TorchWriter(reader, (context or Context()).rough_bounds).write(as_expr(expression))
