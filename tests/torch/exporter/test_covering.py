"""`dimwise.torch.export`: the search for paths, and what it says about the sizes that are left."""

import bisect
import functools
import io
import itertools
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import dimwise
import dimwise.torch
from dimwise.torch import CoverageError, paths


def n_from(least, most=12):
    return {0: Dim("n", min=least, max=most)}


@pytest.mark.parametrize(("least", "example"), [(0, 5), (1, 5), (2, 5), (1, 1), (0, 0)])
def test_a_model_with_no_branch_costs_one_trace(model, least, example):
    m = model(lambda linear, x: linear(x).relu() + x, torch.nn.Linear(3, 3))
    program = m.export(torch.randn(example, 3), n_from(least))
    assert m.calls() == 1 and not dimwise.torch.is_installed()
    for form in program, program.run_decompositions():
        m.check(form, [(n, 3) for n in range(least, 13)])


def test_branches_on_zero_and_one_survive_stock_torch(model):
    def f(x):
        return x + 5 if x.shape[0] == 1 else x.sum(0, keepdim=True) if len(x[:1]) == 0 else -x

    m = model(f)
    torch.export.save(m.export(torch.randn(5, 3), n_from(0)), file := io.BytesIO())
    loaded = torch.export.load(file)
    for form in loaded, loaded.run_decompositions():
        m.check(form, [(n, 3) for n in range(13)])


def test_paths_are_disjoint_and_each_has_its_line_and_program(model):
    def f(x):
        if x.shape[0] > 8:
            return x.sin()
        return x.cos() if x.shape[0] % 2 else x

    m = model(f)
    program = m.export(torch.randn(5), n_from(1))
    for n in range(1, 13):
        (path,) = [path for path in paths(program) if path.condition.evaluate(n=n)]
        m.check(path.program, [n])
        assert path.lines[0].startswith("test_covering.py:")
        assert path.lines[0].endswith("if x.shape[0] > 8:")
    assert len(paths(program)) == 3
    torch.export.save(program, file := io.BytesIO())
    loaded = paths(torch.export.load(file))
    assert [(str(p.condition), p.lines, p.program) for p in loaded] == [
        (str(p.condition), p.lines, None) for p in paths(program)
    ]
    assert paths(torch.export.export(m, (torch.randn(3),))) == []


def test_sizes_at_which_the_model_raises_are_refused(model, plugin):
    def f(x):
        if x.shape[0] == 7:
            raise ValueError("not seven")
        return x.view(-1, 4).sum(1) if x.shape[0] > 8 else x + 1

    m = model(f)
    program = m.export(torch.randn(12), n_from(1, 20))
    for form in program, program.run_decompositions():
        m.check(form, [1, 6, 8, 12, 16, 20])
        for n in 7, 9, 19:
            with pytest.raises((RuntimeError, AssertionError)):
                form.module()(torch.randn(n))


def test_an_untraceable_path_is_not_taken_for_a_refusal(model):
    def f(x):
        return x * 2 if x.shape[0] < 9 else x * float(x.numpy().sum())

    m = model(f)
    with pytest.raises(CoverageError, match=r"cannot trace it at n=9.*\n.*\n  n >= 9") as caught:
        m.export(torch.randn(5), n_from(1))
    (left,) = caught.value.uncovered
    assert left.size == {"n": 9} and "x.numpy()" in left.line
    m.check(caught.value.program, range(1, 9))
    with pytest.raises((RuntimeError, AssertionError)):
        caught.value.program.module()(torch.randn(9))


def test_a_line_that_freezes_a_size_is_named_early(model):
    def f(x):
        return x + len([0] * x.shape[0])

    m = model(f)
    with pytest.raises(CoverageError, match=r"turns n into a Python int(.|\n)*return x \+ len"):
        m.export(torch.randn(5), n_from(1, 500))
    assert m.calls() <= 4
    m.check(m.export(torch.randn(3), n_from(1, 4)), range(1, 5))


def test_the_budget_of_traces(model):
    m = model(lambda x: x + bisect.bisect_left([2, 4, 6, 8], x.shape[0]))
    with pytest.raises(CoverageError, match="2 traces were not enough") as caught:
        m.export(torch.randn(5), n_from(1), max_traces=2)
    served = [n for n in range(1, 13) if any(p.condition.evaluate(n=n) for p in caught.value.paths)]
    for n in range(1, 13):
        assert any(u.condition.evaluate(n=n) for u in caught.value.uncovered) == (n not in served)
    m.check(caught.value.program, served)


def test_a_range_with_no_end_and_a_branch_on_floats(model):
    m = model(lambda x: x * 2 if x.shape[0] > 1000 else x)
    m.check(m.export(torch.randn(5), {0: Dim("n")}), [0, 1, 1000, 1001, 50_000])
    m = model(lambda x: x * 2 if x.shape[0] * 0.3 > 2 else x / x.shape[0] ** 0.5)
    m.check(m.export(torch.randn(5), n_from(1)), range(1, 13))


def test_derived_and_shared_dims(model):
    m = model(lambda x, y: x.view(-1, 4).sum(1) + y[1:] if x.shape[0] > 8 else y[:-1])
    k = Dim("k", min=1, max=6)
    program = m.export((torch.randn(12), torch.randn(4)), {0: 4 * k}, {0: k + 1})
    for form in program, program.run_decompositions():
        m.check(form, [[4 * k, k + 1] for k in range(1, 7)])
    with pytest.raises((RuntimeError, AssertionError)):
        program.module()(torch.randn(12), torch.randn(5))


def test_automatic_dims_are_tied_as_the_operators_need(model):
    m = model(lambda x, y, mask: torch.cat([x, y]) * mask * (2 if x.shape[0] > 1 else 3))
    example = torch.randn(3), torch.randn(4), torch.randn(7)
    program = m.export(example, *[{0: Dim.AUTO}] * 3)
    assert len(paths(program)) == 2
    m.check(program, [[a, b, a + b] for a, b in itertools.product([1, 2, 9], repeat=2)])
    with pytest.raises((RuntimeError, AssertionError)):
        program.module()(torch.randn(3), torch.randn(4), torch.randn(1))


def test_keywords_nested_inputs_and_integers():
    class Nested(torch.nn.Module):
        def forward(self, pair, *, scale, steps, extra=None):
            total = pair["a"] + pair["b"][0]
            return {"out": total * scale if total.shape[0] > steps else -total, "n": steps + 1}

    def call(n, steps):
        pair = {"a": torch.randn(n), "b": [torch.randn(n)]}
        return (pair,), {"steps": steps, "extra": None, "scale": 2.5}

    n = n_from(1)
    shapes = {"pair": {"a": n, "b": [n]}, "scale": None, "steps": Dim.DYNAMIC, "extra": None}
    run = dimwise.torch.export(Nested(), *call(5, 3), dynamic_shapes=shapes).module()
    for args, kwargs in itertools.starmap(call, itertools.product([1, 2, 7], [1, 2, 9])):
        torch.testing.assert_close(run(*args, **kwargs), Nested()(*args, **kwargs))


def test_outputs_of_different_ranks_leave_a_program_for_each_path(model):
    m = model(lambda x: x.squeeze())
    with pytest.raises(CoverageError, match="number of dimensions") as caught:
        m.export(torch.randn(5, 3), n_from(1))
    for n in 1, 2:
        (path,) = [path for path in caught.value.paths if path.condition.evaluate(n=n)]
        m.check(path.program, [(n, 3)])


def test_the_model_is_left_as_it_was():
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen, self.tables = torch.nn.BatchNorm1d(3), [], {}

        @functools.lru_cache  # noqa: B019
        def ones(self, width):
            return torch.ones(width)

        def forward(self, x):
            self.seen.append(random.random())
            self.last = self.tables.setdefault("table", torch.arange(3.0))
            x = F.dropout(self.norm(x + self.last + self.ones(3)))
            assert x.shape[0] != 4
            return x if x.shape[0] > 6 else -x

    m, example = Stateful(), torch.randn(5, 3)
    seen, weights = m.seen, {name: value.clone() for name, value in m.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    dimwise.torch.export(m, (example,), dynamic_shapes=(n_from(1),))
    assert m.seen is seen and (m.seen, m.tables, hasattr(m, "last")) == ([], {}, False)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    torch.testing.assert_close(dict(m.state_dict()), weights)
    assert type(m(example)) is torch.Tensor and not vars(example)


def test_bad_arguments_are_named(model):
    m = model(torch.sin)
    with pytest.raises(dimwise.InputError, match="the example has n=20, but n is declared 1 to 12"):
        m.export(torch.randn(20), n_from(1))
    with pytest.raises(dimwise.InputError, match="is 6 at n=5"):
        m.export(torch.randn(5, 6), dict.fromkeys([0, 1], Dim("n")))
    with pytest.raises(dimwise.InputError, match="must be a tuple"):
        dimwise.torch.export(m, torch.randn(3))
    with pytest.raises(RuntimeError, match="invalid for input"):
        model(lambda x: x.view(2, 2)).export(torch.randn(5), n_from(1))


def test_strict_export_is_checked_too(model):
    m = model(lambda x: x.sin() if x.shape[0] > 4 else x)
    m.check(m.export(torch.randn(5), n_from(1), strict=True), range(1, 13))


def test_a_saved_program_runs_without_dimwise(model, tmp_path):
    m = model(lambda x: x[::2] * 2 if x.shape[0] % 3 == 0 else x + 1)
    torch.export.save(m.export(torch.randn(5), n_from(1)), tmp_path / "m.pt2")
    code = """import sys, torch
run = torch.export.load("m.pt2").run_decompositions().module()
for n in range(1, 13):
    assert run(torch.ones(n)).tolist() == [2] * (n if n % 3 else (n + 1) // 2)
assert "dimwise.torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_the_plot_shows_each_path_where_it_holds(model, tmp_path):
    m = model(lambda x: x.view(2, -1).sum() if x.shape[0] > x.shape[1] else x.sum())
    dims = {0: Dim("h", min=1, max=5), 1: Dim("w", min=1, max=4)}
    program = m.export(torch.randn(4, 2), dims)
    figure = dimwise.torch.plot_paths(program, "h", "w")
    cells = figure.axes[0].images[0].get_array()
    for h, w in itertools.product(range(1, 6), range(1, 5)):
        expected = 2 if h > w and h * w % 2 else int(h <= w)
        assert cells[w - 1, h - 1] == expected
    figure.savefig(tmp_path / "paths.png")
    with pytest.raises(dimwise.InputError, match="no Dim depth"):
        dimwise.torch.plot_paths(program, "depth")
