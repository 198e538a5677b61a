import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from dimwise import InputError
from dimwise.torch import VerificationError, verify
from dimwise.torch.verification.comparison import find_mismatch
from support.function_model import Model

DIMS = {0: Dim("n", min=1, max=24), 1: Dim("m", min=0, max=9)}


def branch_on_sizes(x):
    return (x[::2] if x.shape[0] > 20 else x) * (2 if x.shape[1] % 8 == 0 else 3)


def test_verify_tests_the_bounds_and_both_sides_of_each_branch():
    m, args = Model(branch_on_sizes), (torch.randn(5, 6),)
    for run in m.export(args, DIMS), branch_on_sizes:
        sizes = verify(run, m, args, dynamic_shapes={"inputs": (DIMS,)})
        assert {1, 20, 21, 24} <= {size["n"] for size in sizes}
        assert {0, 1, 8, 9} <= {size["m"] for size in sizes}


def test_verify_reports_mismatched_and_rejected_sizes():
    def run_with_faults(x):
        assert x.shape[1] != 9, "too wide"
        return branch_on_sizes(x) + (x.shape[0] == 21)

    with pytest.raises(VerificationError, match=r"Differs at n=21(.|\n)*m=9: too wide") as caught:
        verify(
            run_with_faults,
            Model(branch_on_sizes),
            (torch.randn(5, 6),),
            dynamic_shapes={"inputs": (DIMS,)},
        )
    assert {size["n"] for size, _ in caught.value.wrong} == {21}
    assert {size["m"] for size, _ in caught.value.refused} == {9}


def test_verify_detects_a_wrong_upstream_export():
    m, args = Model(lambda x: x + 1 if x.shape[0] > 1 else x - 1), (torch.randn(5, 6),)
    program = torch.export.export(m, args, dynamic_shapes={"inputs": (DIMS,)})
    with pytest.raises(VerificationError, match="at n=1,"):
        verify(program, m, args, dynamic_shapes={"inputs": (DIMS,)})


def create_shapes(upper=20, *others):
    return {"inputs": ({0: Dim("n", min=1, max=upper)}, *others)}


def verify_rows(run, model, *args, upper=20, **options):
    args = args or (torch.randn(10, 4),)
    shapes = create_shapes(upper, *[None] * (len(args) - 1))
    return {point["n"] for point in verify(run, model, args, dynamic_shapes=shapes, **options)}


def scale_long_input(x):
    return x * 2 if x.shape[0] > 12 else x + 1


def test_a_branch_that_records_no_guard_is_tested_on_both_sides():
    def pad_rows(x):
        if x.shape[0] % 97:
            x = functional.pad(x, (0, 0, 0, 97 - x.shape[0] % 97))
        return x.mean(0)

    def pad_always(x):
        return functional.pad(x, (0, 0, 0, 97 - x.shape[0] % 97)).mean(0)

    assert 97 in verify_rows(pad_rows, Model(pad_rows), upper=5000)
    with pytest.raises(VerificationError, match="Differs at n=97"):
        verify_rows(pad_always, Model(pad_rows), upper=5000)


def test_conditions_come_from_the_model_and_not_from_the_program():
    program = Model(lambda x: x + 1).export(torch.randn(10, 4), {0: Dim("n", min=1, max=5000)})
    with pytest.raises(VerificationError, match="Differs at n=777"):
        verify_rows(program, Model(lambda x: x + 1 + (2 if x.shape[0] == 777 else 0)), upper=5000)
    with pytest.raises(InputError, match="dynamic_shapes"):
        verify(program, Model(scale_long_input), (torch.randn(10, 4),))


def test_an_untraced_region_is_enumerated_or_reported():
    def scale_by_length(x):
        return x * math.atan(x.shape[0])

    model = Model(lambda x: scale_by_length(x) * (2 if x.shape[0] == 77 else 1))
    assert verify_rows(model, model, upper=80) == set(range(1, 81))
    with pytest.raises(VerificationError, match="Differs at n=77"):
        verify_rows(scale_by_length, model, upper=80)
    with pytest.raises(VerificationError, match="branches are unknown") as caught:
        verify_rows(model, model, upper=10_000)
    assert caught.value.untested and not caught.value.wrong


def test_random_sizes_depend_only_on_the_seed():
    model = Model(torch.sin)
    first, second, third = (verify_rows(torch.sin, model, upper=999, seed=s) for s in (0, 0, 1))
    assert first == second != third and len(first) >= 10


def test_an_expired_timeout_is_a_failure():
    with pytest.raises(VerificationError, match="timeout expired"):
        verify_rows(torch.sin, Model(torch.sin), timeout=1e-9)


def test_a_lost_write_is_detected_and_the_model_is_restored():
    def add_and_store(cache, x):
        result = x + cache
        cache.copy_(x[-1])
        return result

    model, example = Model(add_and_store, torch.zeros(4)), torch.randn(10, 4)
    dims = create_shapes()["inputs"][0]
    assert verify_rows(model.export(example, dims), model)
    stateless = Model(lambda cache, x: x + cache, torch.zeros(4))
    with pytest.raises(VerificationError, match="buffer layer0"):
        verify_rows(stateless, model)
    with pytest.raises(VerificationError, match="in call 2, output"):
        verify_rows(torch.clone, model)
    with pytest.raises(VerificationError, match=r"input args\[0\]"):
        verify_rows(torch.relu_, Model(torch.relu))
    assert not model.layer0.any()


@pytest.mark.parametrize("example", [torch.randn(1, 4), torch.ones(3, 4)])
def test_generated_rows_are_distinct(example):
    def attend(x, is_causal=False):
        return functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=is_causal)

    with pytest.raises(VerificationError, match="Differs"):
        verify_rows(attend, Model(lambda x: attend(x, is_causal=True)), example)


def test_a_tensor_subclass_is_resized():
    class Image(torch.Tensor):
        pass

    example = torch.randn(10, 4).as_subclass(Image)
    assert {12, 13} <= verify_rows(scale_long_input, Model(scale_long_input), example)
    with pytest.raises(VerificationError, match="Differs at n=13"):
        verify_rows(lambda x: x + 1, Model(scale_long_input), example)


def test_invalid_generated_inputs_are_reported():
    def scale_by_segment(x, lengths):
        return lengths.repeat_interleave(lengths, output_size=x.shape[0])[:, None] * x

    def make_inputs(n):
        return torch.randn(n, 4), torch.tensor([n // 2, n - n // 2])

    model = Model(scale_by_segment)
    with pytest.raises(VerificationError, match=r"Untested at n=1: .*make_inputs"):
        verify_rows(model, model, *make_inputs(10))
    assert len(verify_rows(model, model, *make_inputs(10), make_inputs=make_inputs)) == 20


def test_tokens_and_masks_stay_valid_and_sizes_past_a_table_are_skipped():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = torch.nn.Embedding(9, 4), torch.nn.Embedding(12, 4)

        def forward(self, ids, *, mask):
            x = self.tokens(ids) + self.positions(torch.arange(ids.shape[0]))
            return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask[None])

    model, dims = Encoder(), {0: Dim("n", min=1, max=20)}
    inputs = (torch.tensor([8, 0, 3]),), {"mask": torch.tensor([True, True, False])}
    points = verify(model, model, *inputs, dynamic_shapes={"ids": dims, "mask": dims})
    assert {point["n"] for point in points} == set(range(1, 13))


def test_outputs_are_compared_by_key_and_position():
    model = Model(lambda x: {"mean": x.mean(0), "sum": (x.sum(0), None)})
    assert verify_rows(lambda x: {"sum": [x.sum(0), None], "mean": x.mean(0)}, model)
    assert verify_rows(lambda x: [x.mean(0), x.sum(0)], model)
    for run in (
        lambda x: {"sum": (x.mean(0), None), "mean": x.sum(0)},
        lambda x: {"mean": x.mean(0), "sum": (None, x.sum(0))},
        lambda x: (x.mean(0), x.sum(0)),
    ):
        with pytest.raises(VerificationError, match="Differs"):
            verify_rows(run, model)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_matches_only_itself(value):
    expected = {"output": torch.tensor([value, 1.0])}
    assert not find_mismatch({"output": torch.tensor([value, 1.0001])}, expected, 1e-3, 1e-4)
    assert find_mismatch({"output": torch.tensor([5.0, 1.0])}, expected, 1e-3, 1e-4)
    assert find_mismatch(expected, {"output": torch.tensor([5.0, 1.0])}, 1e-3, 1e-4)
