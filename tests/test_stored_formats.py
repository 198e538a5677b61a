"""The pickles and .pt2 files that a released version stored load with all their content.

Release 0.2.0 saved the .pt2 files with torch 2.16, without stack traces: `paths_v1.pt2` from
`dimwise.torch.export`, and `sizes_v1.pt2` from `torch.export.export` under the plug-in. The
expected values are those that it reported. Never regenerate the files.
"""

import pickle
from pathlib import Path

import pytest

import dimwise as dw
import dimwise.torch
from dimwise.expr.functions import FUNCTIONS
from dimwise.expr.node import OP_NAMES
from dimwise.memory.program import program_buffers
from support.stored import everything

PICKLE_FILE = Path(__file__).parent / "data/pickles_v1.pickle"
PATHS_FILE = Path(__file__).parent / "data/paths_v1.pt2"
SIZES_FILE = Path(__file__).parent / "data/sizes_v1.pt2"
EXPECTED_PATHS = {
    "rows <= 8": ["model.py:14: if x.shape[0] > 8:"],
    "rows >= 9 and rows <= 48": [
        "model.py:12: if x.shape[0] > 48:",
        "model.py:14: if x.shape[0] > 8:",
    ],
}


@pytest.fixture(params=["version 1", "today's"])
def stored(request):
    is_old = request.param == "version 1"
    return pickle.loads(PICKLE_FILE.read_bytes() if is_old else pickle.dumps(everything()))


def test_expressions(stored):
    assert all(a is b for a, b in zip(stored["expressions"], everything()["expressions"]))
    used = {node.operation for e in stored["expressions"] for node in dw.postorder(e)}
    assert used >= {*OP_NAMES.values(), *FUNCTIONS} - {"call"}
    assert all(symbol is dw.make_symbol(kind, 0) for kind, symbol in stored["kinds"])


def test_records(stored):
    expected = everything()
    for name in "range", "block", "layout", "merged", "buffer", "plan":
        assert type(stored[name]) is type(expected[name]) and repr(stored[name]) == repr(
            expected[name]
        )
    assert stored["plan"] == expected["plan"]
    for old, new in zip(stored["errors"], expected["errors"], strict=True):
        assert type(old) is type(new) and repr(vars(old)) == repr(vars(new))


def test_context(stored):
    ctx = stored["context"]
    assert sorted(map(str, ctx.facts)) == sorted(map(str, everything()["context"].facts))
    assert ctx.decide("m >= 24 and n % 4 == 0 and z > 0")
    assert ctx.prover.hints == {ctx.parse("n"): 64}


def test_shape_env(stored):
    env, value = stored["env"], stored["value"]
    assert stored["conditions"] == env.guards + env.runtime_asserts
    assert [str(item) for item in stored["conditions"]] == [
        str(item) for item in everything()["conditions"]
    ]
    assert value.env is env and value.hint == 17 and value > 14
    admits = env.compile_guards()
    assert (admits(7, 0.0), admits(6, 0.0), admits(7, 1.0), admits(32, 0.0)) == (1, 0, 0, 0)
    assert env.guard_size_oblivious("u != 1") and env.size(hint=8) is env.symbols["b"]


@pytest.fixture(params=["file", "loaded"])
def open_program(request):
    """Returns a function from a .pt2 path to either that path or the loaded program."""
    return str if request.param == "file" else pytest.importorskip("torch").export.load


def test_report_reads_the_paths_record(open_program):
    report = dimwise.torch.report(open_program(PATHS_FILE))
    assert (report.inputs, report.ranges) == ({"x": "[rows, 3]"}, {"rows": (0, 48)})
    assert report.paths == EXPECTED_PATHS
    assert report.raising == {"rows >= 49": ['model.py:13: raise ValueError("too many rows")']}


def test_report_reads_the_sizes_record(open_program):
    report = dimwise.torch.report(open_program(SIZES_FILE))
    assert report.inputs == {"x": "[batch, rows, x.shape[2]]"}
    assert report.ranges == {"batch": (3, 8), "rows": (3, 20), "x.shape[2]": (3, 30)}
    assert report.conditions == ["rows*x.shape[2] <= 100"]
    assert report.lines == {
        "rows*x.shape[2] <= 100": "model.py:21: if x.shape[1] * x.shape[2] <= 100:"
    }


def test_program_buffers_reads_the_graph_and_the_dim_names(open_program):
    buffers = program_buffers(open_program(SIZES_FILE), {"batch": 4, "rows": 5})
    assert [(b.id, b.lower, b.upper, b.size) for b in buffers] == [
        ("x", 0, 1, 4 * 5 * 30 * 4),
        ("sin", 0, 2, 4 * 5 * 30 * 4),
        ("sum_1", 1, 3, 5 * 30 * 4),
    ]
    buffers = program_buffers(open_program(PATHS_FILE))
    assert [buffer.size for buffer in buffers] == [48 * 3 * 4] * 8


def test_paths_and_verify_read_the_paths_record():
    torch = pytest.importorskip("torch")

    class TwoPaths(torch.nn.Module):
        def forward(self, x):
            scale = torch.tensor([1.0, 2.0, 3.0])
            if x.shape[0] > 48:
                raise ValueError("too many rows")
            return x.sin() * scale if x.shape[0] > 8 else x.cos() + scale

    program = torch.export.load(PATHS_FILE)
    paths = dimwise.torch.paths(program)
    assert {str(path.condition): list(path.lines) for path in paths} == EXPECTED_PATHS
    shapes = ({0: torch.export.Dim("rows", min=1, max=64)},)
    points = dimwise.torch.verify(program, TwoPaths(), (torch.ones(4, 3),), dynamic_shapes=shapes)
    assert {point["rows"] for point in points} >= {1, 8, 9, 48}
    with pytest.raises(AssertionError, match="<= 48"):
        program.module()(torch.ones(49, 3))


def test_a_program_without_paths_runs_and_checks_its_guard():
    torch = pytest.importorskip("torch")

    class SumOfSines(torch.nn.Module):
        def forward(self, x):
            return x.sin().sum(0)

    program = torch.export.load(SIZES_FILE)
    assert dimwise.torch.paths(program) == []
    shapes = ({1: torch.export.Dim("rows", min=3, max=20)},)
    args = (torch.ones(8, 4, 5),)
    points = dimwise.torch.verify(program, SumOfSines(), args, dynamic_shapes=shapes)
    assert {point["rows"] for point in points} >= {3, 20}
    with pytest.raises(AssertionError, match="<= 100"):
        program.module()(torch.ones(8, 20, 6))
