"""Recurrent layers export for every length, and are right in each runtime."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import dimwise.torch
from support.function_model import Model

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 4),
    "GRU": lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    "Scan": lambda: nn.LSTM(3, 4, proj_size=2),
}
"""A layer for each ONNX operator."""
DIMS = {0: Dim("length", min=1, max=16), 1: Dim("batch", min=1, max=4)}
SHAPES = [(5, 2, 3), (1, 1, 3), (16, 4, 3), (3, 1, 3)]


def export_layer(layer, shape=SHAPES[0], dims=DIMS):
    model = Model(lambda layer, x: pytree.tree_leaves(layer(x)), layer)
    return model, model.export(torch.randn(shape), dims)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_exports_for_every_length(name):
    model, program = export_layer(LAYERS[name]())
    model.check(program, SHAPES)


def test_batch_first_layer_rejects_the_length_zero():
    model, program = export_layer(nn.RNN(3, 4, batch_first=True), (2, 5, 3), {1: Dim("n", max=9)})
    model.check(program, [(2, 1, 3), (2, 9, 3)])
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(torch.randn(2, 0, 3))


def test_static_length_keeps_the_operator():
    _, program = export_layer(nn.LSTM(3, 4), dims={1: DIMS[1]})
    assert torch.ops.aten.lstm.input in [node.target for node in program.graph.nodes]


@pytest.mark.slow
def test_gradients_match_eager():
    model, program = export_layer(nn.LSTM(3, 4))
    x = torch.randn(7, 3, 3, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(sum(y.square().sum() for y in run(x)), x)
        for run in (program.module(), model)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "is_installed"),
    [
        ("LSTM", True),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("GRU", "RNN", "Scan")),
        pytest.param("LSTM", False, marks=pytest.mark.slow),
    ],
)
def test_layer_runs_in_onnx(name, is_installed):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, program = export_layer(LAYERS[name]())
    if is_installed:
        with dimwise.torch.enabled():
            converted = torch.onnx.export(program).model_proto
    else:
        converted = torch.onnx.export(program).model_proto
    operators = {node.op_type for node in converted.graph.node} & set(LAYERS)
    assert operators == {name if is_installed else "Scan"}
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    input_name = session.get_inputs()[0].name
    model.check(lambda x: [*map(torch.tensor, session.run(None, {input_name: x.numpy()}))], SHAPES)


@pytest.mark.slow
def test_stock_executorch_is_right_or_raises_and_backend_config_serves_every_batch_size():
    exir = pytest.importorskip("executorch.exir")
    from executorch.runtime import Runtime

    from dimwise.executorch import backend_config

    model, program = export_layer(nn.LSTM(3, 4))
    stock, fixed = (
        Runtime.get().load_program(exir.to_edge(program).to_executorch(config).buffer)
        for config in (None, backend_config())
    )
    stock_method, fixed_method = stock.load_method("forward"), fixed.load_method("forward")
    model.check(lambda x: fixed_method.execute([x]), SHAPES)
    model.check(lambda x: stock_method.execute([x]), [(1, 4, 3), (9, 4, 3)])
    with pytest.raises(RuntimeError):
        stock_method.execute([torch.randn(5, 1, 3)])
