"""A join returns a copy, so it moves outward if the model could tell that from the original."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from dimwise.torch import paths

DIMS = {0: Dim("n", min=2, max=10)}
SHAPES = [(n, 4) for n in range(2, 11)]


def read_amount_after_branch(x, window=4):
    if window > 1:
        amount = 0
        if x.shape[0] % window:
            amount = window - x.shape[0] % window
            x = F.pad(x, (0, 0, 0, amount))
        x = x.cumsum(0)[: x.shape[0] - amount]
    return x


def compare_shapes_in_test(x):
    if x.shape[0] > 8 and x.shape != (10, 4):
        x = x[:8]
    return x.sum(0)


def attend(query, memory):
    return query * 2 if query is memory else query + memory.sum(0)


def compare_identity_in_callee(x):
    memory = x
    if memory.shape[0] > 8:
        memory = memory[:8]
    return attend(x, memory)


def compare_ids(x):
    original = x
    if x.shape[0] > 8:
        x = x[:8]
    return x * 2 if id(x) == id(original) else x + 1


def use_tensor_as_key(x):
    scales = {x: 3.0}
    if x.shape[0] > 8:
        x = x[:8]
    return x * scales.get(x, 1.0)


def read_attribute_after_crop(x):
    x = x * 2
    x.scale = 3.0
    if x.shape[0] > 8:
        x = x[:8]
    return x * getattr(x, "scale", 1.0)


def read_layout_after_pad(x):
    x = x.t()
    if x.shape[1] % 4:
        x = F.pad(x, (0, 4 - x.shape[1] % 4))
    return x * 2 if x.is_contiguous() else x + 1


def transpose_in_place_after_crop(x):
    x = original = x * 2
    if x.shape[0] > 8:
        x = x[:8]
    x.t_()
    return original.sum(0)


@pytest.mark.parametrize(
    "function",
    [
        read_amount_after_branch,
        compare_shapes_in_test,
        compare_identity_in_callee,
        compare_ids,
        use_tensor_as_key,
        read_attribute_after_crop,
        read_layout_after_pad,
        transpose_in_place_after_crop,
    ],
)
def test_observed_join_equals_eager(model, function):
    module = model(function)
    program = module.export(torch.randn(10, 4), DIMS)
    assert len(paths(program)) >= 2
    assert all(
        line.startswith("test_observed_joins.py:") for p in paths(program) for line in p.lines
    )
    module.check(program, SHAPES)


def test_identity_test_of_a_dtype_keeps_the_join(model):
    def forward(x):
        if x.shape[0] > 8:
            x = x[:8]
        return x + 1 if id(forward) and x.dtype is torch.float32 else x

    module = model(forward)
    program = module.export(torch.randn(10, 4), DIMS)
    assert not any("cond" in str(node.target) for node in program.graph.nodes)
    module.check(program, SHAPES)
