"""A test of a size needs no guard where the rest of its condition settles the branch."""

import pytest
import torch
from torch.export import Dim

from support.size_ranges import Model, check_compile, compare, export, trials

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.mark.parametrize(("flag", "graphs"), [(False, 1), (True, 2)])
def test_a_test_whose_outcome_does_not_matter_is_not_guarded(flag, graphs):
    def scale(x, mask=None, flag=flag):
        both = x.shape[0] > 2 and mask is None and flag
        either = x.shape[0] < 4 or not flag
        if x.shape[0] > 2 and flag:
            x = x + 1
        return x * (2 if both else 3) * (5 if either or flag else 7)

    check_compile(Model(scale), torch.randn, [3, 2, 1], graphs=graphs)


def is_compiling():
    try:
        import torch

        return torch.compiler.is_compiling()
    except AttributeError:
        return False


def is_eager():
    return not is_compiling()


def never():
    return False


def always():
    return True


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x if x.shape[0] == 1 and not is_compiling() else x * 2,
        lambda x: x + x if x.shape[0] == 1 and is_eager() else x * 2,
        lambda x: x + x if x.shape[0] > 2 or torch.compiler.is_dynamo_compiling() else x * 2,
        lambda x: x * 5 if x.shape[0] > 2 and torch.jit.is_tracing() else x * 2,
    ],
)
@pytest.mark.parametrize("sizes", [[3, 1, 2], [2, 1, 3]])
def test_a_path_for_eager_alone_costs_no_graph(function, sizes):
    check_compile(Model(function), torch.randn, sizes, graphs=1)


def test_a_path_for_compiled_code_alone_is_guarded():
    compiled = torch.compile(lambda x: x * 5 if len(x) == 1 and is_compiling() else x, dynamic=True)
    assert [compiled(torch.ones(n)).sum() for n in (3, 1)] == [3, 5]


def is_eager_outside_the_trace():
    return not torch.compiler.is_compiling()


def is_eager_after_a_break():
    torch._dynamo.graph_break()
    return True


def reassigns(x):
    global never
    earlier, never = never, always
    y = x * 5 if x.shape[0] == 1 and never() else x
    never = earlier
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 5 if x.shape[0] == 1 and is_eager_outside_the_trace() else x,
        lambda x: x * 5 if x.shape[0] == 1 and is_eager_after_a_break() else x,
        reassigns,
    ],
)
def test_a_call_whose_answer_may_differ_is_guarded(function, monkeypatch):
    disabled = torch.compiler.disable(is_eager_outside_the_trace)
    monkeypatch.setitem(globals(), "is_eager_outside_the_trace", disabled)
    compiled = torch.compile(function, backend="aot_eager", dynamic=True)
    compare(compiled, trials(function, torch.randn, [3, 1, 2]))


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x * 5 if x.shape[0] == 1 and never() else x,
        lambda x: x * 5 if (x.shape[0] > 1 and always()) or not never() else x,
    ],
)
def test_replacing_the_function_compiles_again(scale, monkeypatch):
    compiled = torch.compile(scale, backend="aot_eager", dynamic=True)
    compare(compiled, trials(scale, torch.randn, [3, 1]))
    monkeypatch.setitem(globals(), "never", always)
    compare(compiled, trials(scale, torch.randn, [3, 1]))


def expand_row(x):
    row, row_count = torch.arange(3.0)[None], x.shape[0]
    if row_count != row.shape[0]:
        row = row.expand(row_count, -1)
    return torch.cat([x, row], 1)


def expand_row_twice(x):
    row, row_count = torch.arange(3.0)[None], 2 * x.shape[0]
    if x.shape[0] != 1:
        row = row.expand(row_count, -1)
    return x + row.sum()


def expand_into_other_variable(x):
    row, result, row_count = torch.arange(3.0)[None], x, x.shape[0]
    if row_count != 1:
        result = row.expand(row_count, -1)
    return result + 1


def assign_flag(x, mask=1):
    is_causal = x.shape[0] > 1 and mask is None
    is_decoding = x.shape[0] == 1 and mask is None
    return x * (2 if is_causal else 3) + is_decoding


def make_rows(row_count):
    return torch.randn(row_count, 3)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] > 1 else x + 1,
        lambda x: x + 1 if x.shape[0] == 1 and always() else x * 2,
        lambda x: x * 2 if x.numel() > 3 else x + 1,
        lambda x: x * 2 if x.shape[0] - 1 else x + 1,
        lambda x: x + 1 if x.shape == (1, 3) else x * 2,
        expand_row_twice,
        expand_into_other_variable,
    ],
)
def test_export_rejects_size_one_where_the_model_takes_another_branch(function, strict):
    model = Model(function)
    module = export(model, (make_rows(5),), [{0: Dim("n", min=1, max=9)}], strict=strict).module()
    compare(module, trials(model, make_rows, [2, 9]))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(make_rows(1))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "function",
    [expand_row, assign_flag, lambda x: x + x if x.shape[0] == 1 and is_eager() else x * 2],
)
def test_export_accepts_size_one_where_both_arms_are_equivalent(function, strict):
    model = Model(function)
    program = export(model, (make_rows(5),), [{0: Dim("n", min=1, max=9)}], strict=strict)
    compare(program.module(), trials(model, make_rows, [1, 2, 9]))


def test_export_reads_a_flag_of_a_layer():
    def center(layer, x):
        return x - x.mean(0) if x.shape[0] > 1 and layer.training else x + 1

    model, dims = Model(center, torch.nn.Identity()), [{0: Dim.AUTO}]
    compare(export(model, (make_rows(5),), dims).module(), trials(model, make_rows, [1]))
    with pytest.raises(AssertionError, match="Guard failed"):
        export(model.train(), (make_rows(5),), dims).module()(make_rows(1))


def test_export_rejects_size_one_for_a_branch_on_data_that_assumes_two():
    model = Model(lambda x: x * 2 if x.nonzero().shape[0] + x.shape[0] > 1 else x + 1)
    module = export(model, (make_rows(5),), [{0: Dim("n", min=1, max=9)}]).module()
    compare(module, trials(model, make_rows, [2]))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.zeros(1, 3))
