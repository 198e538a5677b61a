"""Traces `nn.LSTM`, `nn.GRU` and `nn.RNN` over any symbolic length as scans."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from dimwise.torch.install.scopes import patch_in_scope
from dimwise.torch.patches.shapes.recurrences import CELLS, find_symbolic_length, run_layers


@contextmanager
def trace_recurrent_layers() -> Iterator[None]:
    """Runs a block in which a recurrent operator over a symbolic length is traced as scans."""
    with ExitStack() as stack:
        for name, cell in CELLS.items():
            wrap = partial(_wrap_operator, cell)
            stack.enter_context(patch_in_scope(vars(torch)["_VF"], name, wrap))
        yield


def _wrap_operator(cell: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a replacement for `original`, which applies the operator `cell` to each step."""

    def run_operator(*args: Any, **kwargs: Any) -> Any:
        """Returns the result for `args` and `kwargs`, from scans if the length is symbolic."""
        if (length := find_symbolic_length(args)) is not None:
            if length == 0:
                raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
            return run_layers(cell, *args)
        return original(*args, **kwargs)

    return run_operator
