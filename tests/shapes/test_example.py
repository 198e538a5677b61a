import runpy
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "numpy_jit.py")


def test_two_traces_serve_every_size(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.count("def run(") == 2


def test_other_shapes_are_traced_again():
    example = runpy.run_path(EXAMPLE)
    plain = example["sum_pairs"]
    fast = example["jit"](plain)
    for rows, columns, width in [(4, 3, 3), (6, 3, 1), (0, 2, 2), (1, 5, 5), (9, 1, 1), (8, 7, 1)]:
        x, weights = np.arange(rows * columns).reshape(rows, columns), np.arange(width) + 2
        assert np.array_equal(fast(x, weights), plain(x, weights))
    assert len(fast.traces[2, 1]) == 3
    with pytest.raises(ValueError, match="broadcast"):
        fast(np.ones((4, 3)), np.ones(2))
