"""The .pt2 reader runs no code from the file, and reports malformed files."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

from dimwise.cli.main import main

torch = pytest.importorskip("torch")


@pytest.fixture
def file(tmp_path):
    return str(shutil.copy(Path(__file__).parents[1] / "data/sizes_v1.pt2", tmp_path))


def test_a_file_that_is_not_a_program_is_rejected(tmp_path, capsys):
    (tmp_path / "text.pt2").write_text("id,lower,upper,size\n")
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt2")
    for name, expected_message in [("text", "not a whole archive"), ("weights", "cannot read")]:
        assert main(["plan", str(tmp_path / f"{name}.pt2")]) == 2
        assert expected_message in capsys.readouterr().err


def rewrite_archive(file, transform):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, transform(name, data))


def test_no_code_in_the_file_is_run(file, tmp_path, capsys):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"

    class PicklePayload:
        def __reduce__(self):
            return open, (str(marker), "w")

    def insert_pickle(name, data):
        return pickle.dumps(PicklePayload()) if "sample_inputs" in name else data

    def insert_code(name, data):
        if not name.endswith("models/model.json"):
            return data
        program = json.loads(data)
        program["guards_code"] = [code]
        program["graph_module"]["graph"]["tensor_values"]["sin"]["sizes"][0] = {
            "as_expr": {"expr_str": code}
        }
        return json.dumps(program)

    rewrite_archive(file, insert_pickle)
    assert main(["plan", file]) == main(["report", file]) == 0
    rewrite_archive(file, insert_code)
    assert (main(["plan", file]), main(["report", file])) == (2, 0)
    assert "cannot read" in capsys.readouterr().err and not marker.exists()


@pytest.mark.parametrize(
    "graph", [b"", b"[]", b'{"schema_version": {"major": 9}}', b"[" * 99999], ids=len
)
def test_a_malformed_graph_error_names_the_file(graph, file, capsys):
    rewrite_archive(file, lambda name, data: graph if name.endswith("models/model.json") else data)
    assert main(["plan", file]) == main(["report", file]) == 2
    assert capsys.readouterr().err.count(f"cannot read {file}") == 2
