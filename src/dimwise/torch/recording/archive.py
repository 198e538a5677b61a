"""Writes several programs to one `.pt2` archive, in which they share their weights.

torch's `package_pt2` writes the weights of each program again. The format lets the tables of
several programs name one payload, so this writes the union of the weights once.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch._export.serde.serialize import serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveWriter, constants
from torch.export.pt2_archive._package import (
    _package_constants,
    _package_payload_config,
    _package_state_dict,
)

from dimwise.torch.install.api import require_private_apis

_TABLES = (
    ("state_dict", _package_state_dict, constants.WEIGHTS_CONFIG_FILENAME_FORMAT),
    ("constants", _package_constants, constants.CONSTANTS_CONFIG_FILENAME_FORMAT),
)


def save_programs(programs: Mapping[str, ExportedProgram], file: Any) -> None:
    """Writes `programs` to `file`, which is a path or a binary stream."""
    require_private_apis("recording")
    # Serializing comes first, so that an error leaves an existing file as it was.
    artifacts = {
        name: serialize(program, serialize_state_dict=False, serialize_constants=False)
        for name, program in programs.items()
    }
    with PT2ArchiveWriter(os.fspath(file) if isinstance(file, os.PathLike) else file) as writer:
        for attribute, write_payloads, table_path in _TABLES:
            union = {
                f"{name}/{key}": value
                for name, program in programs.items()
                for key, value in getattr(program, attribute).items()
            }
            owner: Any = SimpleNamespace(**{attribute: union})
            table = write_payloads("model", owner, writer)
            for name, program in programs.items():
                entries = {
                    key: table.config[f"{name}/{key}"] for key in getattr(program, attribute)
                }
                path = table_path.format(name)
                _package_payload_config(writer, replace(table, config=entries), path)
        for name, artifact in artifacts.items():
            graph_path = constants.MODELS_FILENAME_FORMAT.format(name)
            writer.write_bytes(graph_path, artifact.exported_program)
            inputs_path = constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(name)
            writer.write_bytes(inputs_path, artifact.example_inputs)
