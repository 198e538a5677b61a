"""The errors that dimwise raises. Each also derives from the built-in class a caller expects."""


class DimwiseError(Exception):
    """The base of every error that dimwise raises."""


class InputError(DimwiseError, ValueError):
    """An argument or a file has a value that makes no sense."""


class ParseError(InputError):
    """Text is not an expression."""


class LimitError(InputError):
    """Input is past one of the limits in `dimwise.expr.limits`."""


class SortError(DimwiseError, TypeError):
    """An operand is of the wrong sort, such as a float where an integer belongs."""


class UndecidedError(DimwiseError, TypeError):
    """A symbolic value was used where Python needs a concrete one."""


class DivisionByZeroError(DimwiseError, ZeroDivisionError):
    """A divisor is zero."""


class UndefinedError(DimwiseError, ValueError, ArithmeticError):
    """An operation has no value, such as the square root of a negative number."""


class ContradictionError(DimwiseError, ValueError):
    """Facts cannot all hold. `facts` lists them."""

    def __init__(self, message: str, facts: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.facts = facts
