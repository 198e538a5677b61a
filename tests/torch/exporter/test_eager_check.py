"""Python that branches without a guard: `export` guards it, or finds the difference from eager."""

import copy
import functools
import numbers

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dimwise
from dimwise.torch import CoverageError, paths

DIMS = {0: Dim("n", min=1, max=6)}
UNBOUNDED_DIMS = {0: Dim("n", min=1)}
SHAPES = [(n, 4) for n in range(1, 7)]


def branch_on_copy(x):
    return x * 2 if copy.deepcopy({"length": x.shape[0]})["length"] > 4 else x


def catch_missing_key(x):
    try:
        return x * {4: 2.0}[x.shape[0]]
    except Exception:
        return x


def catch_division_by_zero(x):
    chunk_count = x.shape[0] // 4
    try:
        return x * (3 * chunk_count // chunk_count)
    except ZeroDivisionError:
        return x


def catch_broadcast_error(x):
    try:
        return x + torch.ones(4, 4)
    except RuntimeError:
        return x - 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[0] if isinstance(x.shape[0], int) else x,
        lambda x: x * 2 if isinstance(x.shape[0] / 2, numbers.Real) else x,
        lambda x: x * 2 if f"head_{x.shape[0]:02d}" == "head_04" else x,
        branch_on_copy,
        catch_missing_key,
        catch_division_by_zero,
        catch_broadcast_error,
    ],
)
def test_size_behaves_as_python_int(model, function):
    module = model(function)
    module.check(module.export(torch.randn(5, 4), DIMS), SHAPES)


@functools.lru_cache
def compute_scale(size):
    return size + 1


def format_messages(x):
    print("shape", x.shape, f"{x.shape[0]:3d}")
    message = f"{x.shape[0]} rows are too many"
    if x.shape[0] > 100:
        raise ValueError(message)
    try:
        return x * compute_scale(x.shape[0])
    except TypeError:
        return x * compute_scale.__wrapped__(x.shape[0])


def test_messages_and_memoized_calls_do_not_specialize(model):
    module = model(format_messages)
    program = module.export(torch.randn(5, 4), UNBOUNDED_DIMS)
    assert len(paths(program)) == 1
    module.check(program, [(1, 4), (100, 4)])


def test_caught_tracing_error_is_raised(model):
    def forward(x):
        try:
            return x * float(x.numpy().sum())
        except Exception:
            return x

    with pytest.raises(dimwise.DimwiseError, match="the model catches an error"):
        model(forward).export(torch.randn(5, 4), DIMS)


def test_unrelated_eager_error_does_not_reject_region(model):
    module = model(lambda x: x if x.shape[0] <= 3 else x * {5: 2.0}[x.shape[0]])
    module.check(module.export(torch.randn(3, 4), DIMS), [(3, 4), (5, 4)])


def is_eager():
    return not torch.compiler.is_exporting()


def catch_index_error(table, x):
    try:
        return x + table[torch.arange(x.shape[0])]
    except IndexError:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x + (x.shape[0] > 3 and is_eager()), "n=4: output 0 differs"),
        (lambda _, x: {"a" if is_eager() else "b": x + 1}, "n=2: the outputs have the structure"),
        (lambda _, x: x.add_(is_eager()) * 0, "n=2: input 0 differs"),
        (lambda table, x: x + table.add_(is_eager())[0] * 0, "n=2: buffer layer0 differs"),
        (catch_index_error, "n=6: only the program raises"),
    ],
)
def test_mismatch_names_the_size(model, function, message):
    module = model(function, torch.zeros(5, 4))
    with pytest.raises(CoverageError, match=message):
        module.export(torch.randn(3, 4), DIMS)
    assert not module.layer0.any()


def test_random_and_uninitialized_outputs_are_accepted(model):
    module = model(lambda x: (F.dropout(x), torch.empty_like(x), x.log()))
    assert len(paths(module.export(torch.randn(5, 4), DIMS))) == 1


def test_meta_model_is_not_run(model):
    module = model(lambda linear, x: linear(x), nn.Linear(4, 4, device="meta"))
    assert len(paths(module.export(torch.randn(5, 4, device="meta"), DIMS))) == 1


def test_parameter_written_by_forward_is_restored(model):
    embedding = nn.Embedding(6, 4, max_norm=0.1)
    expected = embedding.weight.clone()
    module = model(lambda table, x: x + table(torch.arange(x.shape[0])), embedding)
    module.export(torch.randn(5, 4), DIMS)
    assert torch.equal(embedding.weight, expected)
