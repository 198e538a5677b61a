"""The metadata records keep the stored form of version 1."""

import json
import zipfile
from pathlib import Path

import pytest

from dimwise import InputError
from dimwise.program.metadata import (
    SizesRecord,
    read_paths_record,
    read_sizes_record,
    write_paths_record,
    write_sizes_record,
)


@pytest.mark.parametrize("name", ["paths_v1", "sizes_v1"])
def test_writing_reproduces_the_stored_form(name):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"data/{name}.pt2") as archive:
        program = json.loads(archive.read(f"{name}/models/model.json"))
    expected = {"custom": json.loads(program["graph_module"]["metadata"]["custom"])}
    actual = {}
    write_sizes_record(actual, read_sizes_record(expected))
    if record := read_paths_record(expected):
        write_paths_record(actual, record)
        # Optional keys, which these files do not have.
        expected["custom"]["dimwise"] |= {"loops": [], "data_branches": [], "has_while_loop": False}
    assert actual == expected


def test_an_empty_sizes_record_removes_only_the_earlier_one():
    metadata = {"custom": {"user": 1, "dimwise.sizes": {"names": {"s0": "n"}}}}
    write_sizes_record(metadata, SizesRecord())
    assert metadata == {"custom": {"user": 1}}


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"version": 2, "names": {"s0": "n"}}, "version 2"), ({"paths": 1, "names": 1}, "malformed")],
)
def test_an_unreadable_record_raises_for_paths_and_is_empty_for_sizes(stored, message):
    metadata = {"custom": {"dimwise": stored, "dimwise.sizes": stored}}
    assert read_sizes_record(metadata) == SizesRecord()
    with pytest.raises(InputError, match=message):
        read_paths_record(metadata)
