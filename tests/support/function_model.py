"""A module around a function, for tests of the exporter, `verify` and `warm_up`."""

import itertools

import torch

import dimwise.torch


class Model(torch.nn.Module):
    """Calls `function(*layers, *inputs)`, and counts the traces. A tensor becomes a buffer."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.count = function, len(layers)
        self.calls = itertools.count().__next__
        for index, layer in enumerate(layers):
            add = self.add_module if isinstance(layer, torch.nn.Module) else self.register_buffer
            add(f"layer{index}", layer)
        self.eval().requires_grad_(requires_grad=False)

    def forward(self, *inputs):
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            self.calls()
        return self.function(*(getattr(self, f"layer{n}") for n in range(self.count)), *inputs)

    def export(self, example, *dims, **options):
        example = example if isinstance(example, tuple) else (example,)
        return dimwise.torch.export(self, example, dynamic_shapes={"inputs": dims}, **options)

    def check(self, run, shapes):
        """Compares with eager at each shape, which is one input's, or a list for several."""
        run = run.module() if isinstance(run, torch.export.ExportedProgram) else run
        for shape in shapes:
            inputs = [torch.randn(s) for s in (shape if isinstance(shape, list) else [shape])]
            actual, expected = run(*map(torch.clone, inputs)), self(*inputs)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
