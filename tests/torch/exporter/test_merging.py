"""Paths share what is proved to be the same, and meet in a cond around what is not."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dimwise.torch

N = {0: Dim("n", min=1, max=12)}
ROWS = [(n, 4) for n in range(1, 13)]
pytestmark = pytest.mark.usefixtures("plugin")


def count(program, name):
    nodes = [node for module in program.graph_module.modules() for node in module.graph.nodes]
    return sum(node.op == "call_function" and name in str(node.target) for node in nodes)


def padded_by_a_helper(x):
    return F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4)) if x.shape[0] % 4 else x


def attention(x):
    x = x[None, None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[2] > 1))


def attention_with_a_symbolic_flag(x):
    x = x[None, None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[2] > 8 and x is None)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.cumsum(0) if x.shape[0] > 8 else torch.cumsum(x, dim=0),
        lambda x: padded_by_a_helper(x).view(-1, 16).sum(1),
        lambda x: (x[:8] if x.shape[0] > 8 else x).sin(),
        lambda x: (x.clone() if x.shape[0] % 2 else x).sin(),
        lambda x: x / (x.shape[0] if x.shape[0] > 1 else 1),
        lambda x: (
            x + torch.tensor([1.0] * 4) if x.shape[0] > 3 else x + torch.tensor([1, 1, 1, 1.0])
        ),
        attention,
        attention_with_a_symbolic_flag,
    ],
)
def test_the_same_computation_needs_no_cond(model, f):
    m = model(f)
    program = m.export(torch.randn(5, 4), N)
    assert len(dimwise.torch.paths(program)) == 2 and count(program, "cond") == 0
    m.check(program, ROWS)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b, x: x * (2 if x.shape[0] > 8 else 3),
        lambda a, b, x: x * (1.0 if x.shape[0] > 8 else 1.001),
        lambda a, b, x: 1 / (x.abs() * (0.0 if x.shape[0] > 8 else -0.0)),
        lambda a, b, x: x + torch.tensor([1.0, 2.0, 3.0, 4.0 if x.shape[0] > 8 else 5.0]),
        lambda a, b, x: (a if x.shape[0] > 8 else b)(x),
        lambda a, b, x: x.softmax(0 if x.shape[0] > 8 else 1),
        lambda a, b, x: torch.sub(*((x, x.sin()) if x.shape[0] > 8 else (x.sin(), x))),
        lambda a, b, x: F.pad(x, (0, 0, 0, 1), value=1.0 if x.shape[0] > 8 else 0.0),
        lambda a, b, x: (x[:7] if x.shape[0] > 8 else x).sin(),
        lambda a, b, x: x[:, 0 if x.shape[0] > 8 else 1] + 1,
    ],
)
def test_a_different_constant_weight_or_operand_is_kept(model, f):
    m = model(f, nn.Linear(4, 4), nn.Linear(4, 4))
    m.check(m.export(torch.randn(5, 4), N), ROWS)


def test_conds_hold_only_what_differs_and_weights_are_stored_once(model):
    def f(a, b, c, x):
        x = a(x)
        x = b(x[::2].sin() if x.shape[0] > 8 else x.cos())
        return c(x.tanh() if x.shape[0] % 2 else x)

    m = model(f, *(nn.Linear(4, 4) for _ in range(3)))
    program = m.export(torch.randn(5, 4), N)
    assert (count(program, "cond"), count(program, "linear")) == (2, 3)
    assert program.state_dict.keys() == m.state_dict().keys() and not program.constants
    assert program.state_dict["layer0.weight"] is m.layer0.weight
    for form in program, program.run_decompositions():
        m.check(form, ROWS)


def test_a_real_broadcast_is_not_shared(model):
    """Both paths are one `add`, but a compiler would build it for one of them only."""
    m = model(lambda x, y: x + y)
    program = m.export((torch.randn(3), torch.randn(3)), N, {0: Dim("m", min=1, max=12)})
    assert count(program, "cond") > 0
    m.check(program.run_decompositions(), [[3, 3], [1, 5], [5, 1], [1, 1]])


def test_a_loop_over_chunks(model):
    def f(x):
        state, pieces = torch.zeros(4), []
        x = F.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 4, 4)
        for i in range(x.shape[0]):
            pieces.append(x[i].cumsum(0) + state)
            state = pieces[-1][-1]
        return torch.cat(pieces)

    m = model(f)
    m.check(m.export(torch.randn(5, 4), N).run_decompositions(), ROWS)


def test_writes_inside_a_branch_reach_buffers_and_views(model):
    def f(total, x):
        y = x + 1
        first = y[0]
        if x.shape[0] > 8:
            y.mul_(2)
            total.add_(1)
        return y + first + total

    m, twin = model(f, torch.zeros(4)), model(f, torch.zeros(4))
    twin.check(m.export(torch.randn(5, 4), N).run_decompositions(), ROWS)


def test_write_to_contiguous_copy_does_not_reach_the_operand(model):
    def forward(x):
        y = (x * 2).t()
        if x.shape[0] % 4 == 0:
            return F.relu(y.contiguous(), inplace=True) + y
        return y.sin()

    module = model(forward)
    module.check(module.export(torch.randn(5, 4), N), ROWS)


def test_inplace_transpose_of_alias_does_not_reach_the_buffer(model):
    def forward(buffer, x):
        weight = buffer.detach()
        if x.shape[0] > 8:
            weight.t_()
        return x @ weight

    buffer = torch.randn(4, 4)
    program = model(forward, buffer.clone()).export(torch.randn(5, 4), N)
    model(forward, buffer).check(program, ROWS)


def test_no_grad_of_one_path_does_not_detach_another(model):
    def forward(x):
        y = x.sin()
        if x.shape[0] > 8:
            with torch.no_grad():
                y = y[:8].clone()
        return y.sum() + x.sum()

    run = model(forward).export(torch.randn(10, 4, requires_grad=True), N).module()
    x = torch.randn(3, 4, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(run(x), x), torch.autograd.grad(forward(x), x))


@pytest.mark.parametrize("test", [lambda n: 0.7 * n >= 63, lambda n: (n / 4).is_integer()])
def test_float_condition_is_stated_in_integers(model, test):
    module = model(lambda x: x * 2 if test(x.shape[0]) else x + 1)
    program = module.export(torch.randn(10), {0: Dim("n", min=1, max=128)})
    assert not any(isinstance(n.meta.get("val"), torch.SymFloat) for n in program.graph.nodes)
    torch.export.save(program, file := io.BytesIO())
    module.check(torch.export.load(file), [1, 88, 89, 90, 91, 92, 128])


def test_a_model_that_reads_strides_shares_nothing_across_a_cond(model):
    def f(x):
        y = x.t() * 2 if x.shape[0] > 8 else x.t() + 1
        return y.as_strided([4], [1]) + 1

    m = model(f)
    m.check(m.export(torch.randn(5, 4), N), ROWS)


def test_no_grad_autocast_and_the_models_own_cond(model):
    def f(linear, x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            y = linear(x) if x.shape[0] > 8 else linear(-x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y.float(),))

    m = model(f, nn.Linear(4, 4))
    m.check(m.export(torch.randn(5, 4), N), ROWS)


def test_sizes_that_depend_on_data(model):
    def f(x):
        kept = x[x[:, 0] > 0]
        return kept.sin() if x.shape[0] > 8 else torch.cat([kept, kept])

    m = model(f)
    program = m.export(torch.randn(5, 4), N)
    for form in program, program.run_decompositions():
        m.check(form, ROWS)


def pad_at_every_stage(x):
    for _ in range(4):
        if x.shape[2] % 2:
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2))
        if x.shape[3] % 2 != 0:
            amounts = (0, 2 - x.shape[3] % 2)
            x = F.pad(x, amounts)
        x = F.avg_pool2d(x, 2)
    return x


def test_pads_of_nothing_do_not_multiply_the_paths(model):
    m = model(pad_at_every_stage)
    dims = {2: Dim("h", min=17, max=64), 3: Dim("w", min=17, max=64)}
    program = m.export(torch.randn(1, 2, 32, 32), dims)
    assert m.calls() == 2 and count(program, "cond") == 0
    m.check(program, [(1, 2, h, w) for h in range(17, 65, 5) for w in range(18, 65, 7)])


def remembers(x):
    was_padded = False
    if x.shape[0] % 2:
        was_padded = True
        x = F.pad(x, (0, 0, 0, x.shape[0] % 2))
    return x * 2 if was_padded else x * 3


def writes_through(x):
    y = kept = x + 1
    if y.shape[0] % 2:
        y = F.pad(y, (0, 0, 0, y.shape[0] % 2))
    y += 1
    return y.sum() + kept


def compares_identity(x):
    y = x
    if y.shape[0] % 2:
        y = F.pad(y, (0, 0, 0, y.shape[0] % 2))
    return y * 2 if y is x else y * 3


def always_adds_a_row(x):
    if x.shape[0] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return x + 1


def crops_more_than_it_tests(x):
    if x.shape[0] > 8:
        x = x[:6]
    return x + 1


@pytest.mark.parametrize(
    "f", [remembers, writes_through, compares_identity, always_adds_a_row, crops_more_than_it_tests]
)
def test_a_skipped_step_that_could_show_is_a_branch(model, f):
    m = model(f)
    program = m.export(torch.randn(6, 4), N)
    assert len(dimwise.torch.paths(program)) == 2
    m.check(program, ROWS)


@pytest.fixture
def covered(model):
    def f(linear, x):
        if x.shape[1] == 1:
            return linear(x)
        x = x.view(x.shape[0], -1, 3, 4).sum(2) if x.shape[1] % 3 == 0 else x.cos()
        return linear(x) + 1

    m = model(f, nn.Linear(4, 4))
    program = m.export(torch.randn(2, 6, 4), {0: Dim("b", min=1, max=3), 1: N[0]})
    return m, program, [(b, n, 4) for b, n in itertools.product([1, 2, 3], range(1, 13))]


def verify(run, m):
    shapes = {"inputs": ({0: Dim("b", min=1, max=3), 1: N[0]},)}
    return dimwise.torch.verify(run, m, (torch.randn(2, 6, 4),), dynamic_shapes=shapes)


@pytest.mark.slow
def test_aot_inductor(covered):
    m, program, shapes = covered
    run = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    m.check(run, shapes)
    assert verify(run, m)


def test_executorch(covered):
    exir = pytest.importorskip("executorch.exir")
    from executorch.runtime import Runtime

    from dimwise.executorch import backend_config

    m, program, shapes = covered
    edge = exir.to_edge(program)
    loaded = Runtime.get().load_program(edge.to_executorch(backend_config()).buffer)
    method = loaded.load_method("forward")
    m.check(lambda x: method.execute([x])[0], shapes)
    assert verify(method, m)


def test_onnx(covered):
    onnxruntime = pytest.importorskip("onnxruntime")
    m, program, shapes = covered
    proto = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    name = session.get_inputs()[0].name
    m.check(lambda x: torch.as_tensor(session.run(None, {name: x.numpy()})[0]), shapes)
    assert verify(session, m)
