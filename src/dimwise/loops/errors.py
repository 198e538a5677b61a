"""The errors of the loop optimiser."""

from dataclasses import dataclass

from dimwise.errors import DimwiseError, InputError


def listing(values: dict[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def circumstances(iteration: dict[str, int], sizes: dict[str, int]) -> str:
    """The end of a message, such as " at i = 2 when n = 3"."""
    parts = [(" at ", iteration), (" when ", sizes)]
    return "".join(word + listing(values) for word, values in parts if values)


@dataclass(frozen=True)
class AccessInstance:
    """One execution of a load or a store."""

    access: str
    writes: bool
    iteration: dict[str, int]

    def __str__(self) -> str:
        action = "write" if self.writes else "read"
        return f"the {action} of {self.access}{circumstances(self.iteration, {})}"


@dataclass(frozen=True)
class Collision:
    """Two accesses to one element, at least one of them a write, whose order matters."""

    first: AccessInstance
    second: AccessInstance
    element: tuple[int, ...]
    sizes: dict[str, int]


class TransformError(InputError):
    """A transformation is refused. `collision` is the witness, if one was found."""

    def __init__(self, message: str, collision: Collision | None = None) -> None:
        super().__init__(message)
        self.collision = collision


class BoundsError(DimwiseError, IndexError):
    """An index is out of range, or a divisor in one is zero."""


class IntegerOverflowError(DimwiseError, OverflowError):
    """A Python integer in a compiled kernel does not fit where it goes."""


class ArgumentError(InputError):
    """A compiled kernel was called with arguments that do not fit it. Nothing was written."""


class CompilerError(DimwiseError, RuntimeError):
    """The C compiler is missing, or failed."""
