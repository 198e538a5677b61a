"""Finds the inputs of a call that share memory, which a program treats as independent."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch


def _have_common_element(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Returns whether `left` and `right`, which are nonempty views of one storage, overlap."""
    if left.element_size() != right.element_size():
        return True
    starts = [int(x.storage_offset()) for x in (left, right)]
    ends = [
        start + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        for start, x in zip(starts, (left, right))
    ]
    if max(starts) > min(ends):
        return False
    mask = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    mask.as_strided(left.shape, left.stride(), starts[0]).fill_(True)
    return bool(mask.as_strided(right.shape, right.stride(), starts[1]).any())


def find_overlaps(leaves: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Returns, by path, the path of another tensor in `leaves` that shares an element with it."""
    views = defaultdict(list)
    for path, x in leaves:
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested
        if is_plain and x.layout == torch.strided and x.numel():
            views[x.untyped_storage()].append((path, x))
    overlaps: dict[str, str] = {}
    for entries in views.values():
        for (left_path, left), (right_path, right) in itertools.combinations(entries, 2):
            if _have_common_element(left, right):
                overlaps |= {left_path: right_path, right_path: left_path}
    return overlaps


def describe_aliased_write(written_paths: list[str], overlaps: Mapping[str, str]) -> str | None:
    """Returns an error message for the first of `written_paths` in `overlaps`, or None."""
    for path in filter(overlaps.__contains__, written_paths):
        return (
            f"the model writes {path} in place, and {overlaps[path]} shares memory with it; "
            "pass one of them, and take the view inside the model"
        )
    return None
