import csv
import io
import random
import sys
from xml.etree import ElementTree

import pytest

from dimwise.cli.main import main
from support.lifetimes import scattered

CLEAN = "id,lower,upper,size\n007,0,2,64\nb,1,3,32\nc,2,4,64\nempty,0,4,0\n"
PLANNED = "id,lower,upper,size,offset\n007,0,2,64,32\nb,1,3,32,0\nc,2,4,64,32\nempty,0,4,0,0\n"


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "buffers.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["plan", str(path), *map(str, options)])
        return status, *capsys.readouterr()

    return run


def as_csv(buffers):
    rows = [f"{b.id},{b.lower},{b.upper},{b.size}\n" for b in buffers]
    return "id,lower,upper,size\n" + "".join(rows)


def offsets(out):
    return {row["id"]: int(row["offset"]) for row in csv.DictReader(io.StringIO(out))}


SPELLINGS = {
    "clean": CLEAN,
    "its own output": PLANNED,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n,,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "quotes": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "capitals": CLEAN.replace("id,lower", "ID,Lower"),
    "floats": CLEAN.replace(",64", ",64.0"),
    "reordered": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_files_as_people_save_them(run, name):
    summary = "4 buffers in 96 bytes; lower bound 96; optimal\n"
    assert run(SPELLINGS[name]) == (0, PLANNED, summary)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "line 1: expected a header"),
        ("My buffers\n" + CLEAN, "line 1: expected a header"),
        (CLEAN.replace("size", "bytes"), "lacks size"),
        (CLEAN.replace("size", "size,Size"), "column size twice"),
        (CLEAN + "\nd,1,2\n", "line 7: the row has 3 fields"),
        (CLEAN + "d,1,2,1,024\n", "line 6: the row has 5 fields"),
        (CLEAN + "d,1,2,1.000\n", "line 6: size is '1.000'"),
        (CLEAN + "d,1,2,1.05E+06\n", "line 6: size is '1.05E+06'"),
        (CLEAN + "d,,2,8\n", "line 6: lower is ''"),
        (CLEAN + ",1,2,8\n", "line 6: the id is empty"),
        (CLEAN + "d,3,2,8\n", "line 6: buffer 'd' ends before it starts"),
        (CLEAN + "d,1,2,-8\n", "line 6: the size of buffer 'd' is negative"),
        (CLEAN + "d,1,2," + "9" * 30, "line 6: the size of buffer 'd' is past the limit"),
        (CLEAN + "d,1,2," + "9" * 5000, "line 6: size is '999"),
        (CLEAN + "b,1,2,8\n", "line 6: the id 'b' was already used on line 3"),
        (CLEAN + "Total,3,13,160\n", "line 6: the last row is the total"),
        (CLEAN + '"d,1,2,8\n', "line 6: unexpected end of data"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        ((CLEAN + "é,1,2,8").encode("cp1252"), "line 6: not UTF-8"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_malformed_file_gets_its_line(run, content, words):
    status, out, err = run(content)
    assert (status, out) == (2, "")
    assert words in err


def test_standard_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert main(["plan", "-"]) == 0
    assert capsys.readouterr().out == PLANNED


def test_other_columns_are_kept_and_alignment_is_obeyed(run):
    _, out, _ = run('note,id,lower,upper,size,Alignment\n"x, y",a,0,1,9,16\n,b,0,1,3,\n')
    assert out == 'id,lower,upper,size,note,Alignment,offset\na,0,1,9,"x, y",16,0\nb,0,1,3,,,9\n'
    assert sorted(offsets(run(CLEAN, "--alignment", 100)[1]).values()) == [0, 0, 0, 100]


def test_ids_stay_text(run):
    names = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-1", "1e5", "größe"]
    _, out, _ = run("id,lower,upper,size\n" + "".join(f"{name},0,1,1\n" for name in names))
    assert list(offsets(out)) == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd", "-1", "1e5", "größe"]
    assert run(out)[1] == out


def test_capacity(run):
    assert run(CLEAN, "--capacity", 96)[:2] == (0, PLANNED)
    status, out, err = run(CLEAN, "--capacity", 95)
    assert (status, out) == (1, "")
    assert "impossible: 96 bytes are needed" in err
    assert "64  007\n" in err


def test_a_capacity_that_was_merely_not_found(run):
    content = as_csv(scattered(random.Random(1), 100, 30))
    summary = run(content, "--budget", 0)[2]
    assert "not proved optimal" in summary
    bound = summary.split("lower bound ")[1].split(";")[0].replace(",", "")
    status, out, err = run(content, "--budget", 0, "--capacity", bound)
    assert (status, out) == (3, "")
    assert "not found" in err


def test_progress_shows_only_on_a_terminal(run, monkeypatch):
    tqdm = pytest.importorskip("tqdm")
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **kw: bar(**{**kw, "delay": 0, "mininterval": 0}))
    content = as_csv(scattered(random.Random(1), 300, 100))
    assert "searching" not in run(content, "--budget", 3_000_000)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "best " in run(content, "--budget", 3_000_000)[2]


def test_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run(CLEAN, "--plot", tmp_path / "plan.PNG")[:2] == (0, PLANNED)
    assert (tmp_path / "plan.PNG").read_bytes().startswith(b"\x89PNG")
    name = r"$\oops$ <b>&"
    assert run(CLEAN.replace("007", name), "--plot", tmp_path / "plan.svg")[0] == 0
    assert name in ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()
    assert run("id,lower,upper,size\n", "--plot", tmp_path / "none.svg")[0] == 0


@pytest.mark.parametrize(
    ("name", "words"), [("buffers.csv", ".png or .svg"), ("absent/plan.png", "no such folder")]
)
def test_a_bad_plot_target_is_refused_before_planning(run, tmp_path, name, words):
    status, out, err = run(CLEAN, "--plot", tmp_path / name)
    assert (status, out) == (2, "")
    assert words in err
