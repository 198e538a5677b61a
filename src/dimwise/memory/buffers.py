"""What goes into the planner and what comes out."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from dimwise.errors import DimwiseError, InputError, LimitError, SortError

# No address space is larger, and the planner's sentinels rely on it.
MAX_BYTES = 2**64


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes that are live for `lower <= t < upper`, at a multiple of `alignment`.

    The size is an int, an expression, a `ShapeEnv` value or a `torch.SymInt`.
    """

    id: Hashable
    lower: int
    upper: int
    size: Any
    alignment: int = 1

    def __post_init__(self) -> None:
        for name in ("lower", "upper", "alignment"):
            if type(value := getattr(self, name)) is not int:
                object.__setattr__(self, name, whole(value, f"the {name} of buffer {self.id!r}"))
        if self.upper < self.lower:
            raise InputError(
                f"buffer {self.id!r} ends before it starts: lower {self.lower}, upper {self.upper}"
            )
        if not 1 <= self.alignment <= MAX_BYTES:
            raise InputError(f"the alignment of buffer {self.id!r} must be from 1 to 2**64")
        if isinstance(self.size, int):
            if self.size < 0:
                raise InputError(f"the size of buffer {self.id!r} is negative")
            if self.size > MAX_BYTES:
                raise LimitError(f"the size of buffer {self.id!r} is past the limit of 2**64")


def whole(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise SortError(f"{what} must be an integer, not {value!r}") from None


@dataclass(frozen=True)
class Plan:
    """Where each buffer lies in one arena of `size` bytes.

    `buffers` are the ones planned, with each size and alignment as the planner used it. No plan
    is smaller than `lower_bound`, the peak of live bytes; `optimal` says that none is smaller
    than this one.
    """

    buffers: tuple[Buffer, ...]
    offsets: dict[Hashable, int]
    size: int
    lower_bound: int
    optimal: bool

    def peak(self) -> list[Buffer]:
        """The buffers that are live when most bytes are, largest first."""
        events = [(b.lower, b.size) for b in self.buffers]
        events += [(b.upper, -b.size) for b in self.buffers]
        live = most = when = 0
        for time, change in sorted(events):
            live += change
            if live > most:
                most, when = live, time
        found = [b for b in self.buffers if b.size and b.lower <= when < b.upper]
        return sorted(found, key=lambda buffer: -buffer.size)

    def __repr__(self) -> str:
        return (
            f"<Plan of {len(self.buffers)} buffers: size={self.size}, "
            f"lower_bound={self.lower_bound}, optimal={self.optimal}>"
        )


class CapacityError(DimwiseError, ValueError):
    """The buffers were not fitted into the capacity.

    `impossible` says that no plan fits; otherwise the budget ran out first. `best` is the smallest
    plan found, which is valid but too large.
    """

    def __init__(self, message: str, impossible: bool, best: Plan) -> None:
        super().__init__(message)
        self.impossible = impossible
        self.best = best

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.impossible, self.best)


class InvalidPlanError(InputError):
    """Offsets overlap, are misaligned or leave the arena."""
