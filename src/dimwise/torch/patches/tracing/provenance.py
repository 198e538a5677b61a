"""Makes guards, errors and `draft_export` report the user's line, never the plug-in's."""

import traceback
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch._guards import TracingContext
from torch._logging import structured
from torch.fx.experimental import symbolic_shapes

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.source_locations import DIMWISE_DIRECTORY, is_library_file, walk_frames


def _find_user_frame() -> FrameType | None:
    """Returns the innermost frame outside torch, sympy and dimwise, or None."""
    return next((f for f in walk_frames() if not is_library_file(f.f_code.co_filename)), None)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of torch's searches for the user's frame to `patches`."""
    original_files = patches.original(symbolic_shapes, "uninteresting_files")
    original_stack = patches.original(structured, "get_user_stack")
    patches.replace(symbolic_shapes, "_find_user_code_frame")(_find_user_frame)

    @patches.replace(symbolic_shapes)
    @cache
    def uninteresting_files() -> Any:
        """Returns the files that torch skips in a stack trace, including the plug-in's."""
        return original_files() | {
            str(path) for path in Path(DIMWISE_DIRECTORY, "torch").rglob("*.py")
        }

    @patches.replace(structured)
    def get_user_stack(num_frames: int) -> Any:
        """Returns up to `num_frames` stack entries that end at the user's frame."""
        frame = None if TracingContext.extract_stack() else _find_user_frame()
        if frame is None:
            return original_stack(num_frames)
        return structured.from_traceback(traceback.extract_stack(frame, num_frames))
