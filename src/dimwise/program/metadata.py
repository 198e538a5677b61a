"""The schema of the two records that dimwise stores in an exported program's custom metadata.

`metadata` is `program.graph_module.meta` throughout; torch saves its `custom` entry as JSON. Field
names are the stored keys. A record with no `version` key has version 1, which every later release
must read.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

import msgspec

from dimwise.errors import InputError

PATHS_METADATA_KEY = "dimwise"
SIZES_METADATA_KEY = "dimwise.sizes"
_VERSION = 1


class PathEntry(msgspec.Struct):
    """One path through a model."""

    condition: str
    """A predicate on the names of the `Dim`s, as text that `dimwise.parse` accepts."""
    lines: list[str]
    """The source locations of its branches, each as `file.py:12: if n > 8:`."""


class PathsRecord(msgspec.Struct):
    """The paths that `dimwise.torch.export` found."""

    ranges: dict[str, tuple[int, int | None]] = {}
    """The declared bounds of each `Dim`; None if it has no maximum."""
    paths: list[PathEntry] = []
    refused: list[PathEntry] = []
    """The paths on which the model raises."""
    loops: list[str] = []
    data_branches: list[str] = []
    """The source locations of the converted loops, and of the branches on data."""
    has_while_loop: bool = False


class SizesRecord(msgspec.Struct):
    """The `Dim` names and guard locations, which torch does not save. Only messages use them."""

    names: dict[str, str] = {}
    """The name of the `Dim` for each symbol."""
    lines: dict[str, str] = {}
    """The source location of each guard."""


class _Header(msgspec.Struct):
    """The part of a record that all versions share."""

    version: int = 1


def read_paths_record(metadata: Mapping[str, Any]) -> PathsRecord | None:
    """Returns the paths record in `metadata`, or None. Raises `InputError` if it is unreadable."""
    stored = metadata.get("custom", {}).get(PATHS_METADATA_KEY)
    try:
        return None if stored is None else _decode_record(stored, PathsRecord)
    except msgspec.ValidationError as error:
        raise InputError(f"the program's record of its paths is malformed: {error}") from None


def read_sizes_record(metadata: Mapping[str, Any]) -> SizesRecord:
    """Returns the sizes record in `metadata`, or an empty one if it is missing or unreadable."""
    try:
        return _decode_record(metadata.get("custom", {}).get(SIZES_METADATA_KEY, {}), SizesRecord)
    except msgspec.ValidationError, InputError:
        return SizesRecord()


def write_paths_record(metadata: MutableMapping[str, Any], record: PathsRecord) -> None:
    """Stores `record` in `metadata`, replacing any earlier paths record."""
    metadata["custom"] = {**metadata.get("custom", {}), PATHS_METADATA_KEY: _encode_record(record)}


def write_sizes_record(metadata: MutableMapping[str, Any], record: SizesRecord) -> None:
    """Stores `record` in `metadata`. An empty `record` only removes any earlier sizes record."""
    custom = {k: v for k, v in metadata.get("custom", {}).items() if k != SIZES_METADATA_KEY}
    if record.names or record.lines:
        custom[SIZES_METADATA_KEY] = _encode_record(record)
    if custom or "custom" in metadata:
        metadata["custom"] = custom


def _decode_record[Record](stored: Any, record_type: type[Record]) -> Record:
    """Returns the JSON value `stored` as a `record_type`, after checking its version."""
    if (version := msgspec.convert(stored, _Header).version) != _VERSION:
        raise InputError(
            f"the program's dimwise metadata has version {version}, and this release reads "
            f"version {_VERSION}; upgrade dimwise"
        )
    return msgspec.convert(stored, record_type)


def _encode_record(record: msgspec.Struct) -> Any:
    """Returns `record` as the dicts and lists that saving and loading a program preserve."""
    return msgspec.json.decode(msgspec.json.encode(record))
