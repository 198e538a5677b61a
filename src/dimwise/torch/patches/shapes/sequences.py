"""`pad_sequence` finds the longest sequence by `max`, not by comparing them."""

from functools import reduce
from typing import Any

import torch
from torch._decomp import decompositions

from dimwise.torch.install.operator_tables import set_decomposition
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env

aten: Any = torch.ops.aten


def register_patches(patches: PatchSet) -> None:
    """Adds the decomposition of `pad_sequence` to `patches`."""
    original = patches.original(decompositions, "pad_sequence")

    def pad_sequence(
        sequences: Any,
        batch_first: bool = False,
        padding_value: float = 0.0,
        padding_side: str = "right",
    ) -> Any:
        """Returns `sequences` padded with `padding_value` to their maximum length, and stacked.

        `batch_first` and `padding_side` are as in torch's function.
        """
        lengths = [sequence.size(0) for sequence in sequences]
        if not get_guard_elision_env(*lengths) or padding_side not in ("left", "right"):
            return original(sequences, batch_first, padding_value, padding_side)
        max_length, rows = reduce(torch.sym_max, lengths), []
        for sequence, length in zip(sequences, lengths):
            filler = sequences[0].new_full(
                (max_length - length, *sequence.shape[1:]), padding_value
            )
            parts = [sequence.to(filler.dtype), filler]
            rows.append(torch.cat(parts if padding_side == "right" else parts[::-1]))
        return torch.stack(rows, 0 if batch_first else 1).contiguous()

    set_decomposition(patches, aten.pad_sequence.default, original, pad_sequence)
