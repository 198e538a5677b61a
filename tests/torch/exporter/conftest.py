import pytest
import torch

from support.function_model import Model


@pytest.fixture
def model():
    torch.manual_seed(0)
    torch._dynamo.reset()
    return Model
