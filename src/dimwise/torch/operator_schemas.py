"""Queries on the schema of an ATen operator."""

from collections.abc import Mapping, Sequence
from typing import Any


def get_mutated_arguments(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Returns those of `args` and `kwargs` that a call of the operator `overload` writes to."""
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(overload._schema.arguments)
        if parameter.is_write
    ]
