"""The paths of a covered program, and the error that says what is not covered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram

from dimwise import DimwiseError, Expr, InputError, parse
from dimwise.program.metadata import PathEntry, PathsRecord, read_paths_record, write_paths_record
from dimwise.torch.domain.worklist import Uncovered

_MAX_LISTED = 8


@dataclass(frozen=True, eq=False)
class Path:
    """One way through a model."""

    condition: Expr
    """On the names of the `Dim`s. No two paths hold at the same size."""
    lines: tuple[str, ...]
    """The model's lines that asked, each as `file.py:12: if n > 8:`."""
    build_program: Callable[[], ExportedProgram | None] = field(default=lambda: None, repr=False)

    @cached_property
    def program(self) -> ExportedProgram | None:
        """A program that is right wherever the condition holds. None after loading."""
        return self.build_program()


class CoverageError(DimwiseError, RuntimeError):
    """Some declared sizes are not covered. `uncovered` lists them, and `paths` what is."""

    def __init__(
        self,
        headline: str,
        reasons: list[str],
        uncovered: list[Uncovered],
        paths: list[Path] | None = None,
        partial: Callable[[], ExportedProgram | None] = lambda: None,
    ) -> None:
        lines = [f"{headline}: " + "; and ".join(reasons)]
        if uncovered:
            lines += ["Not covered:", *(f"  {part}" for part in uncovered[:_MAX_LISTED])]
        if len(uncovered) > _MAX_LISTED:
            lines.append(f"  and {len(uncovered) - _MAX_LISTED} more; see `.uncovered`")
        if paths and uncovered:
            lines.append("This error's `.program` serves the other sizes, and refuses these.")
        super().__init__("\n".join(lines))
        self.uncovered, self.paths, self._partial = uncovered, paths or [], partial

    @cached_property
    def program(self) -> ExportedProgram | None:
        """The program for the sizes that are covered; None if they cannot be one program."""
        return self._partial()

    def __reduce__(self) -> Any:
        return RuntimeError, self.args


_traced: WeakKeyDictionary[ExportedProgram, list[Path]] = WeakKeyDictionary()


def attach_paths(
    program: ExportedProgram, record: PathsRecord, found: list[Path], refused: list[Path]
) -> None:
    """Stores `record`, with the paths `found` and `refused`, in the metadata of `program`."""

    def create_entries(listed: list[Path]) -> list[PathEntry]:
        """Returns the stored form of the paths `listed`."""
        return [PathEntry(str(path.condition), list(path.lines)) for path in listed]

    record.paths, record.refused = create_entries(found), create_entries(refused)
    write_paths_record(program.graph_module.meta, record)
    _traced[program] = found


def read_record(program: ExportedProgram) -> PathsRecord | None:
    """Returns the paths in the metadata of `program`, or None if it has none."""
    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram, not {type(program).__name__}")
    return read_paths_record(program.graph_module.meta)


def parse_paths(entries: list[PathEntry]) -> list[Path]:
    """Returns the stored `entries` as paths."""
    return [Path(parse(entry.condition), tuple(entry.lines)) for entry in entries]


def paths(program: ExportedProgram) -> list[Path]:
    """The paths that `dimwise.torch.export` found; none for a program from anywhere else."""
    record = read_record(program)
    return [] if record is None else list(_traced.get(program) or parse_paths(record.paths))
