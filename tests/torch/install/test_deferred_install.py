"""`install()` in a new process applies the patches at the first trace, and imports no tracer."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import sys
import pytest, torch, dimwise.torch
from dimwise.torch.install import api, registry

def is_patched():
    return torch.SymInt.__floordiv__.__code__.co_filename != torch.__file__

class Half(torch.nn.Module):
    def forward(self, x):
        return x[: x.shape[0] // 2] * 2

def export_model(**options):
    shapes = ({0: torch.export.Dim("n", min=16)},)
    return torch.export.export(Half(), (torch.ones(20),), dynamic_shapes=shapes, **options)
"""


def run_script(source):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_only_a_trace_imports_inductor_and_applies_the_patches():
    run_script("""
        with pytest.raises(ValueError, match="no patch is named sped"):
            dimwise.torch.install(skip=["sped"])
        finders = list(sys.meta_path)
        dimwise.torch.install()
        dimwise.torch.uninstall()
        assert sys.meta_path == finders

        dimwise.torch.install(skip=["speed.offsets"])
        assert dimwise.torch.is_installed()
        assert list(dimwise.torch.summary().skipped) == ["speed.offsets"]
        assert not {"sympy", "torch._dynamo", "torch._inductor"} & sys.modules.keys()
        torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()
        assert "torch._dynamo" in sys.modules and "torch._inductor.lowering" not in sys.modules
        assert not is_patched()

        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ShapeEnv, "get_pruned_guards", lambda self, symints: [])
            with pytest.raises(dimwise.torch.UnsupportedTorchError, match="get_pruned_guards"):
                ShapeEnv()
        assert not is_patched()

        torch.compile(Half(), backend="eager", dynamic=True)(torch.ones(20))
        summary = dimwise.torch.summary()
        assert summary.questions and len(summary.functions) == 1  # A wrapper of `_compile` ran.
        assert list(summary.skipped) == ["speed.offsets"]

        dimwise.torch.uninstall()
        assert not is_patched() and not hasattr(ShapeEnv.__init__, "__wrapped__")
        assert not [finder for finder in sys.meta_path if "dimwise" in repr(finder)]
    """)


@pytest.mark.slow
def test_an_untested_release_is_checked_at_once():
    run_script("""
        torch.__version__ = type(torch.__version__)("2.16.99")
        dimwise.torch.install()
        assert is_patched()
    """)


@pytest.mark.slow
def test_a_block_applies_the_deferred_patches():
    run_script("""
        dimwise.torch.install()
        with dimwise.torch.enabled():
            assert is_patched()
        assert is_patched()
    """)


@pytest.mark.slow
def test_threads_wait_for_all_patches():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        dimwise.torch.install()
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        def create_shape_env(_):
            ShapeEnv()
            return is_patched() and "dimwise" in torch._dynamo.convert_frame._compile.__module__

        assert all(ThreadPoolExecutor(4).map(create_shape_env, range(4)))
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "export_model()",
        "export_model(strict=True)",
        "torch.export.draft_export(Half(), (torch.ones(20),))",
        "torch.compile(Half(), backend='eager')(torch.ones(20))",
        "torch.compile(lambda x: x * 2, fullgraph=True, backend='eager')"
        ".aot_compile(((torch.ones(20),), {}))",
        "make_fx(Half(), tracing_mode='symbolic')(torch.ones(20))",
        "torch._inductor.compile(make_fx(lambda x: (x * 2,))(torch.ones(20)), [torch.ones(20)])",
        "torch.onnx.export(Half(), (torch.ones(20),))",
    ],
)
def test_no_patched_function_is_running_when_the_patches_are_applied(statement):
    if "onnx" in statement:
        pytest.importorskip("onnxscript")
    run_script(f"""
        import inspect
        from torch.fx.experimental.proxy_tensor import make_fx
        calls = []

        def prepare_installation(skip):
            installation = registry.prepare_installation(skip)
            running = {{info.frame.f_code for info in inspect.stack(0)}}
            members = [vars(change.owner).get(change.name)
                       for patch_set in installation.patch_sets for change in patch_set.changes]
            codes = {{inspect.unwrap(m).__code__ for m in members if inspect.isfunction(m)}}
            calls.append(running & codes)
            return installation

        api.prepare_installation = prepare_installation
        dimwise.torch.install()
        {statement}
        assert calls == [set()] and is_patched(), calls
    """)
