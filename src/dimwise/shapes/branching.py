"""Ways to branch that never fail for want of a hint. They take plain values too."""

from dimwise.shapes.env import ShapeEnv
from dimwise.shapes.values import SymValue


def statically_known_true(claim: object) -> bool:
    """Whether the facts prove the claim. It records no guard, and False says nothing."""
    return claim if isinstance(claim, bool) else env_of(claim).statically_known_true(claim)


def guard_or_false(claim: object) -> bool:
    """As `bool()`, but False where that would depend on data."""
    return claim if isinstance(claim, bool) else env_of(claim).guard_or_false(claim)


def guard_or_true(claim: object) -> bool:
    """As `bool()`, but True where that would depend on data."""
    return claim if isinstance(claim, bool) else env_of(claim).guard_or_true(claim)


def guard_size_oblivious(claim: object) -> bool:
    """As `bool()`, but taking size-like unbacked symbols to be from 2 to 2**48."""
    return claim if isinstance(claim, bool) else env_of(claim).guard_size_oblivious(claim)


def env_of(value: object) -> ShapeEnv:
    """The environment of a value. A plain number or expression gets an empty one."""
    env: ShapeEnv = value.env if isinstance(value, SymValue) else ShapeEnv()
    return env
