"""Small ways to build torch models and symbolic sizes in tests."""

import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import DimDynamic


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function, x, *dims, **options):
    """Exports a function of one tensor, with `dims` for its leading dimensions."""
    shapes = {"x": dict(enumerate(dims))} if dims else None
    return torch.export.export(Function(function), (x,), dynamic_shapes=shapes, **options)


def size(env, name, hint):
    source = LocalSource(name)
    symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=hint, source=source)
