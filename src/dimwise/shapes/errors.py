"""The errors that tracing adds to those of the engine."""

from dimwise.errors import InputError, UndecidedError


class DataDependentError(UndecidedError):
    """Python needs the value of something that has no hint, and the facts do not give it."""


class ShapeError(InputError):
    """Shapes do not fit an operation."""


class UnboundedError(InputError):
    """A size has no upper bound. `symbols` holds the names of those to give a range."""

    def __init__(self, message: str, symbols: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.symbols = symbols
