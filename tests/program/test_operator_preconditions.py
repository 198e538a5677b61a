"""The table of operators that reject empty inputs agrees with eager."""

import itertools
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from dimwise.program import read_program
from dimwise.program.operator_preconditions import find_empty_input_rule, find_preconditions
from support.function_model import Model

OPERATORS = {
    "view": lambda x: x.view(-1, x.shape[2]),
    "reshape": lambda x: x.reshape(-1, x.shape[2]),
    "unflatten": lambda x: x.unflatten(2, (x.shape[2], -1)),
    "avg_pool2d": lambda x: functional.avg_pool2d(x, 2, padding=1),
    "max_pool2d": lambda x: functional.max_pool2d(x, 2, padding=1),
    "upsample_nearest2d": lambda x: functional.interpolate(x, size=2),
    "_upsample_nearest_exact2d": lambda x: functional.interpolate(x, 2, mode="nearest-exact"),
    "conv2d": lambda x: functional.conv2d(x, torch.ones(2, 2, 1, 1), padding=1),
    "adaptive_avg_pool2d": lambda x: functional.adaptive_avg_pool2d(x, 1),
}


def is_rejected_by_eager(name, batch_size):
    try:
        OPERATORS[name](torch.ones(batch_size, 2, 0, 3))
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("name", OPERATORS)
def test_a_guard_is_needed_only_if_eager_always_rejects_the_empty_dim(name):
    rule, _ = find_empty_input_rule(name)
    assert rule.needs_guard == all(is_rejected_by_eager(name, size) for size in (0, 1))


@pytest.mark.parametrize("name", ["unflatten", "_upsample_nearest_exact2d"])
def test_preconditions_exclude_the_empty_dim_and_admit_an_empty_batch(name):
    class Operator(torch.nn.Module):
        def forward(self, x):
            return OPERATORS[name](x)

    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    exported = torch.export.export(Operator(), (torch.ones(5, 2, 4, 3),), dynamic_shapes=shapes)
    program = read_program(exported)
    batch, _, height, _ = program.inputs["x"].sizes
    predicates = [predicate for predicate, _ in find_preconditions(program.graph)]
    assert all(predicate.evaluate({batch: 0, height: 1}) for predicate in predicates)
    assert not all(predicate.evaluate({batch: 1, height: 0}) for predicate in predicates)


@pytest.mark.parametrize(
    "operator",
    [
        OPERATORS["conv2d"],
        OPERATORS["max_pool2d"],
        lambda x: functional.conv_transpose2d(x, torch.ones(2, 2, 3, 1)),
        lambda x: functional.adaptive_avg_pool1d(x.transpose(2, 3).flatten(1, 2), 1),
        *(partial(functional.adaptive_avg_pool2d, output_size=n) for n in (0, 1, 2, (1, 2))),
        *(partial(functional.adaptive_max_pool2d, output_size=n) for n in (0, 1)),
    ],
)
def test_preconditions_of_a_window_operator_agree_with_eager(operator):
    shapes = {"inputs": ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)}
    exported = torch.export.export(
        Model(operator), (torch.ones(5, 2, 4, 3),), dynamic_shapes=shapes
    )
    program = read_program(exported)
    batch, _, height, _ = program.inputs["inputs_0"].sizes
    predicates = [predicate for predicate, _ in find_preconditions(program.graph)]
    for point in itertools.product((0, 1), (0, 1)):
        is_accepted = False
        with suppress(RuntimeError, ValueError):
            operator(torch.ones(point[0], 2, point[1], 3))
            is_accepted = True
        values = dict(zip((batch, height), point))
        assert all(predicate.evaluate(values) for predicate in predicates) == is_accepted, point
