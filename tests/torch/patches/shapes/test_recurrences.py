"""`torch.export.export` of recurrent layers over a dynamic length."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import dimwise.torch
from support.size_ranges import Model, compare, export, trials


def make_sequence(length):
    return torch.randn(2, length, 4)


def make_model(layer_class):
    return Model(lambda layer, x: layer(x), layer_class(4, 3, batch_first=True))


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_named_length_is_right_when_decomposed_without_the_plugin(layer_class):
    model, archive = make_model(layer_class), io.BytesIO()
    with dimwise.torch.enabled(check=True):
        torch.export.save(export(model, (make_sequence(5),), [{1: Dim("n", max=32)}]), archive)
    program = torch.export.load(archive)
    compare(program.run_decompositions().module(), trials(model, make_sequence, [5, 1, 2, 32]))
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(make_sequence(0))


def test_automatic_length_keeps_the_operator_as_in_torch(plugin):
    program = export(make_model(nn.LSTM), (make_sequence(5),), [{1: Dim.AUTO}])
    assert program.graph.find_nodes(op="call_function", target=torch.ops.aten.lstm.input)
