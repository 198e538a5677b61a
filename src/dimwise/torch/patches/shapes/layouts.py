"""Enables the rules for predicates on layouts, which only select strides or fast paths.

The stride of a dimension of size 1 never matters, nor does any stride of an empty tensor. So the
layout that torch computes for larger sizes holds for those too.
"""

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules


def register_patches(patches: PatchSet) -> None:
    """Adds the rules for contiguity and stride order to `patches`."""
    enable_rules(
        patches, rules.CONTIGUITY, rules.OUTPUT_STRIDES, rules.STRIDE_SORTING, rules.MATMUL_FOLDING
    )
