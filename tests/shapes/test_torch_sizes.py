import io

import pytest

import dimwise as dw

torch = pytest.importorskip("torch")


class Masked(torch.nn.Module):
    def forward(self, x):
        kept = x.nonzero()
        return kept, x.new_zeros(16 - x.shape[0]), x.repeat(2)


class Item(torch.nn.Module):
    def forward(self, x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 3 * x.shape[0])
        return x.new_zeros(n), x.new_zeros(3 * x.shape[0] - n)


def output_shapes(program):
    return [node.meta["val"].shape for node in program.graph.output_node().args[0]]


def reloaded(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def export(module, *args, **ends):
    dims = [{0: torch.export.Dim("n", **ends)}] + [None] * (len(args) - 1)
    return torch.export.export(module, args, dynamic_shapes=dims)


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
def test_an_exported_program(load):
    program = load(export(Masked(), torch.ones(4), max=9))
    kept, padding, doubled = output_shapes(program)
    assert dw.eval_shape([*kept, *padding, *doubled]) == [None, 1, 12, 8]
    assert len(program.module()(torch.ones(0))[1]) == 16
    assert dw.eval_shape_upper_bound([*padding, *doubled]) == [16, 18]
    assert dw.collect_free_symbols(doubled) == doubled[0].node.expr.free_symbols
    assert dw.eval_upper_bound(doubled[0] / 4) == 4.5
    assert dw.eval_expr(doubled[0] > 9) is False


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
def test_upper_bounds_use_runtime_asserts(load):
    program = load(export(Item(), torch.ones(4), torch.tensor(2), max=9))
    assert [dw.eval_shape_upper_bound(shape) for shape in output_shapes(program)] == [[27], [27]]


def test_the_plug_in_changes_no_bound():
    import dimwise.torch

    with dimwise.torch.enabled():
        program = export(Item(), torch.ones(4), torch.tensor(2), max=9)
        assert dw.eval_shape_upper_bound(output_shapes(program)[0]) == [27]


def test_a_strict_export_also_lets_in_sizes_below_two():
    dims = [{0: torch.export.Dim("n", max=9)}]
    program = torch.export.export(Masked(), (torch.ones(4),), dynamic_shapes=dims, strict=True)
    assert dw.eval_upper_bound(output_shapes(program)[1][0]) == 16


def test_a_declared_minimum_of_two_is_believed():
    padding = output_shapes(export(Masked(), torch.ones(4), min=2, max=9))[1]
    assert dw.eval_upper_bound(padding[0]) == 14


def test_the_hint_is_no_bound_and_nor_is_torchs_largest_size():
    class Plain(torch.nn.Module):
        def forward(self, x):
            return x.nonzero(), x + 1

    for shape in output_shapes(export(Plain(), torch.ones(4))):
        with pytest.raises(dw.UnboundedError, match="a maximum") as caught:
            dw.eval_shape_upper_bound(shape)
        assert str(shape[0]) in caught.value.symbols


def test_later_facts_are_seen_and_torch_is_left_alone():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv()
    u, v = env.create_unbacked_symint(), env.create_unbacked_symint()
    torch._check(u <= 100)
    assert dw.eval_upper_bound(u) == 100
    torch._check(v >= 0)
    torch._check(u + 2 * v <= 40)
    assert dw.eval_shape_upper_bound([u, u + v]) == [40, 40]
    assert env.guards == [] and type(env.var_to_range) is dict
