"""The contiguity that C++ stores with a tensor stays a formula, to be guarded only if it is read.

C++ builds that formula for every tensor. Then it asks whether all sizes have hints, and if they
do, drops it and guards on each size and stride instead.
"""

import sys
import threading
from typing import Any

from torch import _prims_common
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import sym_node

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env.tracing_mode import can_elide_guards


class _ContiguityState(threading.local):
    """The progress of C++ through its contiguity test in this thread."""

    is_unproved = False
    """Whether C++ has just failed to prove a tensor contiguous, and so asks for hints next."""


_state = _ContiguityState()


def _record_unproved_contiguity(env: Any) -> None:
    """Records that a rule has left a tensor of `env` without a proof of contiguity."""
    _state.is_unproved = True


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements that keep stored contiguity a formula to `patches`."""
    enable_rules(patches, rules.STORED_CONTIGUITY, on_answer=_record_unproved_contiguity)
    original_has_hint = patches.original(sym_node.SymNode, "has_hint")
    original_is_dense = patches.original(sym_node.SymNode, "is_non_overlapping_and_dense")
    original_dispatch = patches.original(FakeTensorMode, "dispatch")
    is_dense_or_false = patches.original(_prims_common, "_is_non_overlapping_and_dense_or_false")

    @patches.replace(sym_node.SymNode)
    def has_hint(self: Any) -> Any:
        """Returns False when C++ asks right after a failed proof, so that it keeps the formula."""
        if _state.is_unproved and "has_hint" not in sys._getframe(1).f_code.co_names:
            _state.is_unproved = False
            return False
        return original_has_hint(self)

    @patches.replace(FakeTensorMode)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the operator's result for `args` and `kwargs`, after resetting the state."""
        _state.is_unproved = False
        return original_dispatch(self, *args, **kwargs)

    @patches.replace(sym_node.SymNode)
    def is_non_overlapping_and_dense(self: Any, sizes: Any, strides: Any) -> Any:
        """Returns whether `sizes` and `strides` are proved dense, with no guard.

        Callers keep the strides of a dense tensor, and otherwise compute the same ones.
        """
        if not can_elide_guards(self.shape_env) or not all(
            map(original_has_hint, [*sizes, *strides])
        ):
            return original_is_dense(self, sizes, strides)
        layout = ([*map(sym_node.wrap_node, nodes)] for nodes in (sizes, strides))
        return self.wrap_bool(is_dense_or_false(*layout))
