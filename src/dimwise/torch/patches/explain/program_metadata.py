"""Stores the names of Dims and the source lines of guards in an exported program, for `report`.

torch saves custom metadata, and preserves it through decompositions and further exports.
"""

import functools
from contextlib import suppress
from typing import Any

from torch.export import _trace

from dimwise.errors import DimwiseError
from dimwise.program.metadata import SizesRecord, write_sizes_record
from dimwise.torch.diagnostics.constraints import collect_constraints, substitute_constraints
from dimwise.torch.diagnostics.symbol_names import find_dim_names
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.snapshot import find_shape_env, take_snapshot

_MAX_LINE_COUNT = 500


def _build_sizes_record(env: Any) -> SizesRecord:
    """Returns the `Dim` names and the guards' source lines of the ShapeEnv `env`."""
    snapshot = take_snapshot(env)
    replacements = {
        s: t.replacement for s, t in snapshot.symbols.items() if t.replacement is not None
    }
    constraints = collect_constraints(snapshot)
    for _ in range(3):  # a replacement may itself have been replaced
        constraints = substitute_constraints(constraints, replacements)
    lines: dict[str, str] = {}
    for predicate, line in constraints[:_MAX_LINE_COUNT]:
        with suppress(DimwiseError):  # the predicate is too long to print
            lines |= {str(predicate): str(line)} if line else {}
    names = {s: name for s, name in find_dim_names(env, snapshot).items() if name.isidentifier()}
    return SizesRecord(names, lines)


def register_patches(patches: PatchSet) -> None:
    """Adds a wrapper of `_export` to `patches`."""
    original = patches.original(_trace, "_export")

    @functools.wraps(original)
    def _export(*args: Any, **kwargs: Any) -> Any:
        """Returns torch's program, with the sizes record in its metadata.

        `args` and `kwargs` are as in torch's original.
        """
        program = original(*args, **kwargs)
        env = find_shape_env(program.graph_module)
        record = SizesRecord() if env is None else _build_sizes_record(env)
        write_sizes_record(program.graph_module.meta, record)
        return program

    patches.set(_trace, "_export", _export)
