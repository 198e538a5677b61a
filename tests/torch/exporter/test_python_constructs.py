"""Each Python construct that converts equals eager at every size, and the others are refused."""

import io
import itertools
import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dimwise.torch

pytestmark = pytest.mark.usefixtures("plugin")
LONG = {0: Dim("n", min=1, max=200)}
"""Too many sizes for one path each, so a model exports only if its loop converts."""
SHAPES = [(n, 4) for n in (1, 2, 3, 4, 5, 8, 9, 70)]


def count_calls(program, name):
    nodes = [node for module in program.graph_module.modules() for node in module.graph.nodes]
    return sum(node.op == "call_function" and str(node.target) == name for node in nodes)


def carry_state_from_none(x):
    state, outputs = None, []
    for row in x:
        state = row if state is None else (state + row).tanh()
        outputs.append(state)
    return torch.stack(outputs), state


def read_last_item(x):
    outputs = [torch.ones(4)]
    for index in range(len(x)):
        outputs.append((outputs[-1] * x[index]).sin())
    return torch.stack(outputs[1:], 1), outputs[-1], len(outputs)


def read_last_item_if_any(x):
    outputs = []
    for index, row in enumerate(x.unbind(0), 1):
        outputs.append((row * index + (outputs[-1] if outputs else 0)).sin())
    return torch.cat(outputs)


def iterate_backward_in_steps(x):
    total = torch.zeros(4)
    for index in reversed(range(1, x.shape[0], 3)):
        total = total * 0.5 + x[index]
    return total


def iterate_over_pairs(x):
    return torch.stack([(a * b).sum() for a, b in zip(x, x.flip(0))])


def sum_generator(x):
    return sum(chunk.amax(0) for chunk in x.split(4))


def count_offsets(x):
    offset, scale, parts = 0, 1.0, ()
    for _ in range(x.shape[0]):
        parts += (x[offset] * scale,)
        offset += 1
        scale *= 0.5
    return torch.stack(parts), offset


def nest_loops(x):
    rows = []
    for left in x:
        for right in x:
            rows.append(left @ right)
    return torch.stack(rows)


def carry_list_of_states(x):
    states = [torch.zeros(4), torch.ones(4)]
    for row in x:
        for layer in range(2):
            states[layer] = row = (states[layer] + row).tanh()
    return states, row


def branch_on_index(x):
    total = torch.zeros(4)
    for index in range(x.shape[0]):
        if index % 2:
            continue
        total = total + (x[index] if x[index, 0] > 0 else -x[index])
    return total


def accumulate_in_place(x):
    total = torch.zeros(4)
    for index in range(x.shape[0]):
        total += x[: index + 1].mean(0)
    return total


def break_on_data(x):
    total = torch.zeros(4)
    for row in x:
        total = total + row.abs()
        if total.sum() > 10:
            break
    return total


def halve_while_large(x):
    step_count = 0
    while x.abs().max() > 0.3 and step_count < 3:
        x, step_count = x / 2, step_count + 1
    return x + step_count


def count_in_while(x):
    index, total = 0, torch.zeros(4)
    while index < x.shape[0]:
        total = total * 0.5 + x[index]
        index += 2
    return total, index


def repeat_until_break(x):
    while True:
        x = x / 2
        if x.abs().max() < 0.3:
            break
    return x


def return_from_layer(x):
    for scale in 0.5, 0.25, 0.5, 0.75, 0.5:
        x = x * scale
        if x.abs().max() < 0.2:
            return x + scale
    return -x


def select_by_data(x):
    kept = x[x[:, 0] > 0]
    if kept.shape[0] > 0:
        kept = kept - kept.amax(0)
    return kept.sum(0) + int(x.argmax()) + float(x.max())


def convert_numbers(x):
    n = len(x)
    sizes = int(n / 2), round(n / 4), math.ceil(n / 3), int(np.floor(n / 5)), np.prod(x.shape)
    return x.new_ones(sum(sizes)) * math.log(n + 1) / math.sqrt(n) * float(n)


def convert_range(x):
    return x[:, 0] * torch.tensor(list(range(len(x)))[::-1])


@pytest.mark.parametrize(
    "function",
    [
        carry_state_from_none,
        read_last_item,
        read_last_item_if_any,
        iterate_backward_in_steps,
        iterate_over_pairs,
        sum_generator,
        count_offsets,
        nest_loops,
        carry_list_of_states,
        branch_on_index,
        accumulate_in_place,
        break_on_data,
        halve_while_large,
        count_in_while,
        repeat_until_break,
        return_from_layer,
        select_by_data,
        convert_numbers,
        convert_range,
    ],
)
def test_construct_equals_eager(model, function):
    module = model(function)
    module.check(module.export(torch.randn(5, 4), LONG), SHAPES)


def test_loop_with_no_iteration(model):
    module = model(iterate_backward_in_steps)
    program = module.export(torch.randn(5, 4), {0: Dim("n", max=200)})
    module.check(program, [(0, 4), (1, 4), (7, 4)])


def test_loop_over_selected_experts(model):
    def route_tokens(experts, x):
        choices, output = x[:, :3].argmax(1), torch.zeros_like(x)
        for index in choices.unique().tolist():
            rows = (choices == index).nonzero()[:, 0]
            output.index_add_(0, rows, experts[index](x[rows]))
        return output

    module = model(route_tokens, nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    module.check(module.export(torch.randn(5, 4), LONG), SHAPES)


def test_early_exits_do_not_nest(model):
    program = model(return_from_layer).export(torch.randn(5, 4), LONG)
    assert max(name.count("graph") for name, _ in program.graph_module.named_modules()) <= 2


def test_raising_arm_is_a_runtime_check(model):
    def validate_input(x):
        if x.isnan().any():
            raise ValueError("x has a NaN")
        return x + 1

    program = model(validate_input).export(torch.randn(5, 4), LONG)
    assert count_calls(program, "cond") == 0
    with pytest.raises(RuntimeError, match="ValueError: x has a NaN"):
        program.module()(torch.full((3, 4), math.nan))


def test_caught_error_on_data_is_a_branch(model):
    def validate_input(x):
        if x[0, 0] > 0:
            raise ValueError
        return x + 1

    def forward(x):
        try:
            return validate_input(x)
        except ValueError:
            return x * 2

    module = model(forward)
    module.check(module.export(torch.randn(5, 4), LONG), SHAPES)


def advance_iterator(x):
    scales, total = itertools.count(1), torch.zeros(4)
    for row in x:
        total = total + row * next(scales)
    return total


def advance_generator(x):
    def generate_scales():
        while True:
            yield from (1, 2, 3)

    scales = generate_scales()
    return torch.stack([row * next(scales) for row in x])


def fill_dict(x):
    rows = {}
    for row in x:
        rows[len(rows)] = row
    return sum(rows.values())


def grow_tensor(x):
    output = x[:0]
    for row in x:
        output = torch.cat([output, row[None] + output.sum()])
    return output


def read_second_last_item(x):
    outputs = [x[0], x[0]]
    for row in x:
        outputs.append(outputs[-2] + row)
    return torch.stack(outputs)


def append_alias(x):
    total, outputs = torch.zeros(4), []
    for row in x:
        outputs.append(total.add_(row))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "function",
    [
        advance_iterator,
        advance_generator,
        fill_dict,
        grow_tensor,
        read_second_last_item,
        append_alias,
    ],
)
def test_uncarried_effect_is_refused_or_unrolled(model, function):
    module = model(function)
    with pytest.raises(
        dimwise.torch.CoverageError, match=r"the loop at test_python_c.* is not conv"
    ):
        module.export(torch.randn(5, 4), LONG)
    module.check(module.export(torch.randn(2, 4), {0: Dim("n", min=1, max=3)}), SHAPES[:3])


def test_functions_are_restored(model):
    code = carry_state_from_none.__code__
    model(carry_state_from_none).export(torch.randn(5, 4), LONG)
    assert carry_state_from_none.__code__ is code


def test_independent_branches_give_one_cond_each(model):
    def forward(x):
        for divisor in range(1, 13):
            x = x.sin() if x.shape[0] // divisor % 2 else x + 1
        return x

    module = model(forward)
    program = module.export(torch.randn(5, 4), LONG)
    assert count_calls(program, "cond") == 12 and module.calls() <= 2
    module.check(program, [(n, 4) for n in range(1, 201, 7)])


def test_function_without_source_falls_back_to_whole_paths(model):
    namespace = {"F": F}
    exec("def forward(x):\n return F.pad(x, (0, 1)) if x.shape[0] > 8 else x.cos()", namespace)
    module = model(namespace["forward"])
    module.check(module.export(torch.randn(5, 4), LONG), SHAPES)


def test_report_lists_loops_and_branches_on_data(model):
    program = model(halve_while_large).export(torch.randn(5, 4), LONG)
    torch.export.save(program, file := io.BytesIO())
    report = dimwise.torch.report(torch.export.load(file))
    assert [line.split(": ")[1] for line in report.loops + report.data_branches] == [
        "while x.abs().max() > 0.3 and step_count < 3:"
    ] * 2
    assert "ExecuTorch lacks" in repr(report)


def test_verify_names_unreached_arms(model):
    def clip_outliers(x):
        if x.max() > 100:
            x = x.clamp(max=100)
        return x

    module, args = model(clip_outliers), (torch.randn(5, 4),)
    verify = partial(dimwise.torch.verify, dynamic_shapes={"inputs": (LONG,)})
    with pytest.warns(UserWarning, match=r"if x.max\(\) > 100: \(always False\)"):
        verify(lambda x: x, module, args)
    outlier = (torch.full((3, 4), 200.0),)
    with pytest.raises(dimwise.torch.VerificationError, match="Differs at n=3"):
        verify(lambda x: x, module, args, extra_inputs=[outlier])
    with warnings.catch_warnings(action="error", category=UserWarning):
        verify(clip_outliers, module, args, extra_inputs=[outlier])


@pytest.mark.parametrize("returns_early", [False, True])
def test_python_state_written_in_unreached_arm_is_refused(returns_early):
    class Counting(nn.Module):
        outlier_count = 0

        def forward(self, x):
            if returns_early and x.max() < 100:
                return x
            if x.max() > 100:
                self.outlier_count += 1
            return x + self.outlier_count

    with pytest.raises(dimwise.DimwiseError, match="writes to outlier_count"):
        dimwise.torch.export(Counting(), (torch.randn(5, 4),), dynamic_shapes=(LONG,))
