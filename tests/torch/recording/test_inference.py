"""The declaration that `record_calls` infers, and the methods that adjust it."""

import random
import types

import pytest
import torch

import dimwise.torch
from dimwise import InputError
from dimwise.torch.recording.declaration import Axis
from dimwise.torch.recording.inference import Overrides, infer_declaration
from dimwise.torch.recording.size_table import SizeTable
from support.cached_decoder import Decoder, generate_scores


class Sink(torch.nn.Module):
    def forward(self, a, b=None, c=None):
        return a


def record_shapes(*rows):
    """Returns the recording of a call for each of `rows`, which has a shape for each tensor."""
    with dimwise.torch.record_calls(model := Sink()) as calls:
        for row in rows:
            model(*(torch.zeros(shape) for shape in row))
    return calls


def list_constraints(calls):
    return [line.strip() for line in str(calls).splitlines() if "==" in line]


def record_generations(*requests, **options):
    with dimwise.torch.record_calls(model := Decoder()) as calls:
        for request in requests:
            generate_scores(model, *request, **options)
    return calls


def test_printed_declaration():
    calls = record_generations((2, 2), (3, 6))
    calls.rename_sizes(keys_length="cached", mask_length="total")
    calls.set_max(batch=8)
    assert str(calls).splitlines() == [
        "model: 2 calls of Decoder",
        "  tokens: int64[batch, length]",
        "  cache.seen: 0",
        "  cache.options['window']: 4",
        "  mask: float32[batch, length]",
        "  1 <= batch <= 8, length >= 1",
        "model_1: 6 calls of Decoder",
        "  tokens: int64[batch, 1]",
        "  cache.keys: float32[batch, cached, 8]",
        "  cache.state: float32[batch, 8]",
        "  cache.seen: seen",
        "  cache.options['window']: 4",
        "  mask: float32[batch, total]",
        "  1 <= batch <= 8, cached >= 1, seen >= 1, total >= 1",
        "  cached == min(seen, 4)",
        "  total == seen + 1",
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 2, 2), (5, 3, 8)], ["c_length == b_length + length"]),
        ([(2, 5), (3, 6), (7, 10)], ["b_length == length + 3"]),
        ([(2, 4), (3, 4), (5, 5), (9, 9)], ["b_length == max(length, 4)"]),
        ([(2, 5), (3, 6)], []),
        ([(2, 4), (3, 6)], []),
        ([(2, 2), (5, 3), (9, 3)], []),
        ([([2, 5],), ([3, 6],), ([4, 7],), ([5, 8],)], []),
        ([(1, 2, 3), (5, 3, 8), (2, 2, 5)], []),
    ],
)
def test_relations_need_evidence(rows, expected):
    assert list_constraints(record_shapes(*rows)) == expected


def test_a_size_starts_at_zero_where_zero_was_seen():
    assert "length >= 0, b_length >= 1" in str(record_shapes((0, 5), (4, 3)))


def test_calls_that_omit_a_tensor_are_evidence_for_those_that_pass_it():
    text = str(record_shapes(([2, 5], [2, 5], [7]), ([1, 9],)))
    assert "a: float32[batch, length]\n  b: float32[batch, length]\n  c: float32[7]" in text


def test_dropped_rows_do_not_change_the_declaration():
    generator, axes = random.Random(0), [Axis(name, 0) for name in "abcde"]

    def infer_constraints(rows):
        declaration = infer_declaration(dict(zip(axes, zip(*rows))), Overrides())
        return declaration.size_names, str(declaration.constraints)

    for _ in range(40):
        pairs = [(generator.randint(1, 90), generator.randint(1, 9)) for _ in range(300)]
        rows = [[a, b, a + b, min(a + 1, 30), a] for a, b in pairs]
        rows[generator.randrange(300)][generator.randrange(5)] += generator.choice([-1, 0, 1])
        table = SizeTable()
        for row in rows:
            table.add_row(tuple(row))
        assert len(table.rows) < 128
        assert infer_constraints(table.rows) == infer_constraints(rows)


def test_memory_does_not_grow_with_a_generation():
    calls = record_generations((1, 2), step_count=1000)
    assert [len(group._sizes.rows) <= 64 for group in calls.groups] == [True, True]
    assert "keys_length == min(seen, 4)" in str(calls)


def test_recording_changes_no_result_and_leaves_no_hook():
    model = Decoder()
    expected = generate_scores(model, 2, 3)[0]
    with dimwise.torch.record_calls(model, model.embed) as calls:
        assert generate_scores(model, 2, 3)[0].equal(expected)
    assert not model._forward_pre_hooks
    assert list(calls) == ["model", "embed", "model_1"]


def test_set_dynamic_and_set_static():
    calls = record_generations((1, 5), (1, 6))
    calls.set_dynamic("*", 0, name="rows")
    calls["model_1"].set_dynamic("tokens", -1, name="new")
    calls["model"].set_static(length=3)
    assert "cache.state: float32[rows, 8]" in str(calls)
    assert "mask_length == new + seen" in str(calls)
    assert calls.groups[0].create_flat_call().example[0].shape == (1, 3)
    calls.remove_constraints("mask_length")
    assert "mask_length ==" not in str(calls)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda calls: calls.set_max(width=3), "the sizes are length, b_length"),
        (lambda calls: calls.set_max(length=0), "length cannot range from 1 to 0"),
        (lambda calls: calls.rename_sizes(length="b_length"), "two sizes named b_length"),
        (lambda calls: calls.rename_sizes(length="a b"), "must be an identifier"),
        (lambda calls: calls.set_dynamic("a", 1), "no tensor with an axis 1 matches 'a'"),
        (lambda calls: calls["decode"], "the groups are model"),
    ],
)
def test_invalid_edit(edit, message):
    with pytest.raises(InputError, match=message):
        edit(record_shapes((2, 9), (3, 4)))


def test_unbounded_structures_are_reported_at_export():
    with dimwise.torch.record_calls(model := Sink()) as calls:
        for step in range(100):
            model(types.SimpleNamespace(time=step / 2))
    assert len(calls) == 32
    with pytest.raises(InputError, match=r"a\.time is 16\.0; expected 15\.5"):
        dimwise.torch.export_calls(calls)
