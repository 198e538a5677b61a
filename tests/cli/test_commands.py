import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from dimwise import COMPILED, __version__
from dimwise.cli.main import COMMANDS, main
from support import check

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "dimwise", "run"]


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        (["prove", "n//2 + (n+1)//2 == n", "--assume", "n >= 0"], 0, "true\n"),
        (["prove", "n < 0", "-a", "n >= 0"], 1, "false\n"),
        (["prove", "x > 0", "--real", "x", "-a", "x >= 0.0"], 1, "unknown\n"),
        (["bounds", "a - a % 8", "-a", "a >= 2"], 0, "[0, oo]\n"),
        (["simplify", "i % n + i // n", "--loop", "i=n"], 0, "i\n"),
        (
            ["block", "i//n + 4*(i % n)", "-l", "i=4*n"],
            0,
            "dims: [4, n]\nstrides: [1, 4]\noffset: 0\n",
        ),
        (["block", "i*i", "-l", "i=9"], 1, "not a block\n"),
    ],
)
def test_single_questions(capsys, arguments, status, output):
    assert main(arguments) == status
    assert capsys.readouterr().out == output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prove", "n +"], "ends too early"),
        (["prove", "n + 1"], "expected a predicate"),
        (["prove", "n > 0", "-a", "n > 1", "-a", "n < 0"], "cannot hold"),
        (["block", "i"], "--loop"),
        (["simplify", "i", "-l", "i"], "VAR=EXTENT"),
        (["run", "no-such-file"], "No such file"),
    ],
)
def test_bad_input(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [*COMMANDS, "--version"])
def test_help_and_version(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    version = f"dimwise {__version__} ({'compiled' if COMPILED else 'interpreted'})\n"
    expected = f"usage: dimwise {command}" if command in COMMANDS else version
    assert capsys.readouterr().out.startswith(expected)


def run(capsys, path):
    status = main(["run", str(path)])
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("name", ["tests/data/reports", "tests/data/traps", "examples/queries"])
def test_known_queries(capsys, name):
    path = ROOT / f"{name}.jsonl"
    status, answers = run(capsys, path)
    tally = check.check(check.read(path), answers)
    assert (status, tally["wrong"], tally["behind_torch"], tally["behind_truth"]) == (0, 0, 0, 0)
    assert tally["decided"] == tally["decidable"]
    assert tally["exact"] >= 0.95 * tally["exact_known"]


LINES = [
    ('{"expr": "Eq(u0, 0)", "env": {"u0": {"vr": [1, "int_oo"]}}, "unbacked_only": true}', False),
    ('{"expr": "2*u0", "env": {"u0": {"vr": ["-int_oo", "4"]}}, "res": null}', ["-int_oo", 8]),
    ('{"expr": "z", "env": {"z": {"vr": [0.5, "oo"], "real": true}}}', [0.5, "oo"]),
    ('{"expr": "z", "env": {"z": {"vr": [0, 36893488147419103233]}}}', [0, 2**65 + 1]),
    (
        '{"expr": "u", "env": {"u": {"vr": [0, 9], "size_like": true}}, "size_oblivious": true}',
        [2, 9],
    ),
    (
        '{"expr": "u", "env": {"u": {"vr": [0, 1], "size_like": true}}, "size_oblivious": true}',
        [0, 1],
    ),
    ('{"expr": "Max(z, 0.0) >= 0", "env": {"z": {"vr": ["-oo", "oo"], "real": true}}}', True),
    ("not json", "JSON is malformed"),
    ("[]", "Expected `object`"),
    ('{"kind": "decide"}', "missing required field `expr`"),
    ('{"kind": "guess", "expr": "1"}', "$.kind"),
    ('{"expr": "f(1)"}', "unknown function"),
    ('{"expr": "n // 0"}', "division by zero"),
    ('{"expr": "n", "env": {"n": {"vr": [0]}}}', "length 2"),
    ('{"expr": "n", "env": {"n": {"vr": [0, "many"]}}}', "must be a number"),
    ('{"expr": "n", "axioms": ["n > 1", "n < 1"]}', "cannot hold"),
    ('{"kind": "block", "expr": "i"}', "`var` and `numel`"),
    ('{"kind": "simplify", "expr": "i % 4", "loops": {"i": 4}}', "i"),
]


def test_a_bad_line_is_named_and_the_others_are_answered(capsys, tmp_path):
    path = tmp_path / "queries.jsonl"
    path.write_text("\n".join(line for line, _ in LINES))
    status, replies = run(capsys, path)
    assert (status, len(replies)) == (1, len(LINES))
    for number, (reply, (line, expected)) in enumerate(zip(replies, LINES), 1):
        if isinstance(expected, str) and "simplify" not in line:
            assert reply["error"].startswith(f"line {number}: ")
            assert expected in reply["error"]
        else:
            assert reply == {"answer": expected}


def test_files_as_people_save_them(capsys, tmp_path):
    path, text = tmp_path / "queries.jsonl", '  {"expr": "1 < 2"} \r\n\r\n{"expr": "3"}'
    path.write_bytes(text.encode("utf-8-sig"))
    assert run(capsys, path) == (0, [{"answer": True}, {"answer": [3, 3]}])
    path.write_bytes(text.encode("utf-16"))
    assert "not UTF-8" in run(capsys, path)[1][0]["error"]


def test_answers_stream_through_a_pipe():
    with subprocess.Popen([*RUN, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for value in range(3):
            process.stdin.write(b'{"expr": "%d"}\n' % value)
            process.stdin.flush()
            assert json.loads(process.stdout.readline()) == {"answer": [value, value]}
    assert process.returncode == 0


def test_only_a_terminal_gets_a_summary():
    command = [*RUN, ROOT / "tests/data/traps.jsonl"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    assert b"24 queries in" in os.read(screen, 65536)
    os.close(screen), os.close(terminal)
