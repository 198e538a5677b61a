"""A `torch._check` whose condition passes through a float is enforced."""

import io
import math

import pytest
import torch

import dimwise.torch
from support.torch_models import export

pytestmark = pytest.mark.usefixtures("plugin")

CONDITIONS = {
    "trunc": lambda u: torch.sym_int(u / 2) <= 5,
    "comparison": lambda u: u <= 7.5,
    "ceil": lambda u: abs(math.ceil(u * 0.3) - 1) <= 2,
    "floor": lambda u: abs(math.floor(u / 4)) <= 1,
    "round": lambda u: round(u / 2) % 4 != 2,
    "product": lambda u: u * 0.1 * 3 != 0.1 * 3 * 3,
    "sqrt": lambda u: torch.sym_sqrt(u * u + 1) < 6,
}
PORTABLE = [condition for name, condition in CONDITIONS.items() if name != "sqrt"]
"""torch's loader and the ONNX exporter have no square root of a scalar."""


def make_function(*conditions):
    def double_checked(x):
        value = x.item()
        for condition in conditions:
            torch._check(condition(value))
        return x * 2

    return double_checked


def assert_enforces(run, *conditions):
    """`run` must raise for exactly the values at which a condition is false."""
    expected = {u: all(condition(u) for condition in conditions) for u in range(-14, 15)}
    assert set(expected.values()) == {True, False}
    for value, is_valid in expected.items():
        if is_valid:
            assert run(torch.tensor(value)) == 2 * value
        else:
            with pytest.raises(RuntimeError):
                run(torch.tensor(value))


def save_and_load(program):
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return torch.export.load(io.BytesIO(archive.getvalue()))


@pytest.mark.parametrize("name", CONDITIONS)
def test_exported_and_loaded_programs_enforce_the_check(name):
    program = export(make_function(CONDITIONS[name]), torch.tensor(0))
    decomposed = program.run_decompositions()
    for variant in program, decomposed, save_and_load(decomposed):
        assert_enforces(variant.module(), CONDITIONS[name])


def test_upstream_torch_enforces_a_saved_check():
    archive = io.BytesIO()
    torch.export.save(export(make_function(*PORTABLE), torch.tensor(0)), archive)
    dimwise.torch.uninstall()
    loaded = torch.export.load(io.BytesIO(archive.getvalue())).run_decompositions()
    assert_enforces(loaded.module(), *PORTABLE)


@pytest.mark.parametrize("name", ["trunc", "ceil"])
def test_strict_export_enforces_the_check(name):
    program = export(make_function(CONDITIONS[name]), torch.tensor(0), strict=True)
    assert_enforces(save_and_load(program).module(), CONDITIONS[name])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CONDITIONS)
def test_compile_enforces_the_check(name, backend):
    compiled = torch.compile(make_function(CONDITIONS[name]), backend=backend, fullgraph=True)
    compiled(torch.tensor(0))
    assert_enforces(compiled, CONDITIONS[name])


@pytest.mark.slow
def test_aot_inductor_enforces_the_checks_of_a_loaded_program(tmp_path):
    program = save_and_load(export(make_function(*PORTABLE), torch.tensor(0)))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    assert_enforces(torch._inductor.aoti_load_package(path), *PORTABLE)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_check_on_an_input_size_is_enforced(deferred):
    def negate_checked(x):
        torch._check(math.ceil(x.shape[0] * 0.3) <= 2)
        return -x

    options = {"prefer_deferred_runtime_asserts_over_guards": deferred}
    program = export(negate_checked, torch.ones(4), torch.export.Dim.DYNAMIC, **options)
    for module in program.module(), save_and_load(program).module():
        assert module(torch.ones(6)).shape == (6,)
        with pytest.raises((RuntimeError, AssertionError)):
            module(torch.ones(7))


@pytest.mark.slow
def test_onnx_converts_a_program_with_checks():
    pytest.importorskip("onnxruntime")
    program = export(make_function(*PORTABLE), torch.tensor(0))
    assert torch.onnx.export(program)(torch.tensor(1))[0] == 2


@pytest.mark.slow
def test_executorch_lowers_a_program_with_checks():
    from executorch.exir import to_edge
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    program = export(make_function(*PORTABLE), torch.tensor(0))
    runtime = _load_for_executorch_from_buffer(to_edge(program).to_executorch().buffer)
    assert runtime.forward([torch.tensor(1)])[0] == 2
