"""Checks of a small model against eager at several sizes, in each way that it can be shipped."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend


class Model(nn.Module):
    """Calls function(*layers, *inputs). A layer is a module, or a tensor to keep as a buffer."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.count = function, len(layers)
        for i, layer in enumerate(layers):
            add = self.add_module if isinstance(layer, nn.Module) else self.register_buffer
            add(f"layer{i}", layer)
        self.eval().requires_grad_(requires_grad=False)

    def forward(self, *inputs):
        return self.function(*(getattr(self, f"layer{i}") for i in range(self.count)), *inputs)


def trials(model, make, sizes):
    """The inputs and eager's result for each size."""
    made = [make(*size) if isinstance(size, tuple) else make(size) for size in sizes]
    made = [inputs if isinstance(inputs, tuple) else (inputs,) for inputs in made]
    return [(inputs, model(*inputs)) for inputs in made]


def compare(run, tried):
    for inputs, expected in tried:
        torch.testing.assert_close(run(*inputs), expected, rtol=1e-4, atol=1e-4)


def export(model, inputs, dims, **options):
    shapes = {"inputs": tuple(dims)} if dims else None
    return torch.export.export(model, inputs, dynamic_shapes=shapes, **options)


def check_export(model, make, sizes, *dims, **options):
    """Exports at the first size; the program and its core ATen form must be right at all."""
    tried = trials(model, make, sizes)
    program = export(model, tried[0][0], dims, **options)
    compare(program.module(), tried)
    compare(program.run_decompositions().module(), tried)
    return program


def check_compile(model, make, sizes, backend="aot_eager", graphs=None):
    """Compiles with dynamic=True; must be right at all sizes, in exactly `graphs` graphs."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, dynamic=True, fullgraph=True)
    made = 0  # counts calls that compiled, as one compilation may run the back end twice
    for trial in trials(model, make, sizes):
        before = counter.frame_count
        compare(compiled, [trial])
        made += counter.frame_count > before
    assert graphs in (None, made)


def check_aoti(model, make, sizes, *dims):
    tried = trials(model, make, sizes)
    package = torch._inductor.aoti_compile_and_package(export(model, tried[0][0], dims))
    compare(torch._inductor.aoti_load_package(package), tried)


def check_executorch(model, make, sizes, *dims):
    from executorch.exir import EdgeCompileConfig, to_edge
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    from dimwise.executorch import backend_config

    tried = trials(model, make, sizes)
    program = export(model, tried[0][0], dims)
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    data = edge.to_executorch(backend_config()).buffer
    runtime = _load_for_executorch_from_buffer(data)
    compare(lambda *inputs: runtime.forward(inputs)[0], tried)


def flags(true, total=8):
    """A shuffled mask with this many True values."""
    return (torch.arange(total) < true)[torch.randperm(total)]


def self_attention(project, x, mask=None):
    batch, length, width = x.shape
    q, k, v = (
        t.view(batch, length, 2, width // 2).transpose(1, 2) for t in project(x).chunk(3, -1)
    )
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return out.transpose(1, 2).reshape(batch, length, width)
