"""Compares the outputs, mutated inputs and buffers of an artefact with those of eager."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

type Values = dict[str, Any]
"""The leaves of a result by path, such as `output['logits'][0]`."""


def summarize_error(error: BaseException) -> str:
    """Returns the start of the message of `error` on one line, or else its type."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:3])[:300] or type(error).__name__


def iterate_leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of `tree` that is not None, with its keys and indices appended to `path`.

    Container types do not count: a tuple is like a list, and a dataclass like a dict.
    """
    children: Any
    if isinstance(tree, Mapping):
        children = tree.items()
    elif dataclasses.is_dataclass(tree):
        children = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    elif isinstance(tree, (list, tuple)):
        children = enumerate(tree)
    elif not pytree.tree_is_leaf(tree):
        children = enumerate(pytree.tree_leaves(tree))
    else:
        yield from [] if tree is None else [(path, tree)]
        return
    for key, child in children:
        yield from iterate_leaves(child, f"{path}[{key!r}]")


def _is_trivially_close(actual: torch.Tensor, expected: Any, rtol: float, atol: float) -> bool:
    """Returns True only if `actual` is within `rtol` and `atol` of `expected`; a fast path."""
    layouts = [(x.shape, x.dtype, x.device, x.layout, x.is_meta) for x in (actual, expected)]
    if layouts[0] != layouts[1] or expected.layout != torch.strided or expected.is_meta:
        return False
    if torch.equal(actual, expected):
        return True
    if expected.dtype not in (torch.float32, torch.float64):
        return False
    return bool((actual - expected).abs_().sub_(expected.abs(), alpha=rtol).max() <= atol)


def find_mismatch(actual: Values, expected: Values, rtol: float, atol: float) -> str | None:
    """Returns a message for the first of `actual` not within `rtol` and `atol` of `expected`.

    Returns None if there is none.
    """
    if missing := [path for path in expected if path not in actual]:
        return f"{missing[0]} is missing; the artefact has {', '.join(list(actual)[:4]) or 'none'}"
    if unexpected := [path for path in actual if path not in expected]:
        return f"{unexpected[0]} is not a result of the model"
    for path, value in expected.items():
        if not isinstance(value, (torch.Tensor, float)):
            if actual[path] != value:
                return f"{path} is {actual[path]}; expected {value}"
            continue
        try:
            pair = torch.as_tensor(actual[path]), torch.as_tensor(value)
            if not _is_trivially_close(*pair, rtol, atol):
                torch.testing.assert_close(
                    *pair,
                    rtol=rtol,
                    atol=atol,
                    equal_nan=True,
                    check_device=False,
                    check_dtype=torch.is_tensor(value),
                )
        except (AssertionError, TypeError, RuntimeError) as error:
            return f"{path}: {summarize_error(error)}"
    return None
