"""Traversal of Python code objects."""

from collections.abc import Iterator
from types import CodeType


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of each function, lambda and class that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)
