"""Records the model's source line for each guard.

This patch can go once torch's `SLoc` holds that line; today it holds torch's innermost frame.
"""

from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dimwise.torch.diagnostics.source_lines import GuardLocation, find_current_line
from dimwise.torch.install.patch_set import PatchSet


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of `ShapeEnv._get_stack_summary` to `patches`."""
    original = patches.original(ShapeEnv, "_get_stack_summary")

    @patches.replace(ShapeEnv)
    def _get_stack_summary(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's result, with the model's current line added to the location.

        `args` and `kwargs` are as in torch's original.
        """
        location, details = original(self, *args, **kwargs)
        line = find_current_line()
        return GuardLocation(location.framework_loc, location.maybe_user_loc, line), details
