"""The back ends. Each yields pairs of a stage name and a function that builds a callable."""

import functools
import io
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import torch._inductor.config
from torch.export import Dim

import dimwise.torch
from support.tensor_programs import DIMENSIONS, TORCH_CONTROL_FLOW


class Bundle(torch.nn.Module):
    """Several programs, each with its own inputs, that share one build."""

    def __init__(self, programs, control_flow=TORCH_CONTROL_FLOW):
        super().__init__()
        self.functions = [program.build_function(control_flow) for program in programs]
        self.input_counts = [len(program.parameters) for program in programs]

    def forward(self, *inputs):
        outputs = ()
        for function, count in zip(self.functions, self.input_counts):
            outputs, inputs = outputs + function(*inputs[:count]), inputs[count:]
        return outputs


def make_bundle_inputs(programs, program_index=0, trial_index=0, device="cpu"):
    """Returns the inputs of one program at `trial_index`, and of the others at their first."""
    return tuple(
        tensor
        for index, program in enumerate(programs)
        for tensor in program.make_inputs(trial_index if index == program_index else 0, device)
    )


def compile_program(program, backend, device="cpu"):
    torch._dynamo.reset()
    function = program.build_function(device=device)
    return torch.compile(function, dynamic=program.dynamic, fullgraph=True, backend=backend)


def make_dynamic_shapes(programs):
    shapes = []
    for index, program in enumerate(programs):
        dims = {
            name: Dim(f"{name}{index}", min=minimum, max=maximum)
            if program.seed % 3 == 0
            else Dim.AUTO(min=minimum, max=maximum)
            for name, (minimum, maximum) in program.ranges.items()
        }
        for parameter in program.parameters:
            shapes.append(dict(enumerate(map(dims.get, DIMENSIONS[parameter]))) or None)
    return {"inputs": tuple(shapes)}


def export_programs(programs):
    return torch.export.export(
        Bundle(programs),
        make_bundle_inputs(programs),
        dynamic_shapes=make_dynamic_shapes(programs),
        strict=programs[0].seed % 5 == 0 and len(programs) == 1,
        prefer_deferred_runtime_asserts_over_guards=programs[0].seed % 7 == 0,
    )


def save_and_load(exported):
    torch.export.save(exported, archive := io.BytesIO())
    return torch.export.load(archive)


def iterate_aot_eager_stages(programs):
    yield "aot_eager", lambda: compile_program(programs[0], "aot_eager")


def iterate_triton_stages(programs):
    # The fused attention kernels have no implementation on the host.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield "triton", lambda: compile_program(programs[0], "inductor", "cuda")


def iterate_cpp_stages(programs):
    is_cached = programs[0].seed % 4 == 1
    with torch._inductor.config.patch(fx_graph_cache=is_cached):
        for stage in ["cpp", "cpp from cache"][: 1 + is_cached]:
            yield stage, lambda: compile_program(programs[0], "inductor")


def iterate_export_stages(programs):
    exported = export_programs(programs)
    yield "program", exported.module
    yield "loaded", lambda: save_and_load(exported).module()
    load = save_and_load if programs[0].seed % 2 else lambda exported: exported
    yield "decomposed", lambda: load(exported).run_decompositions().module()


def iterate_onnx_stages(programs):
    import onnxruntime
    from torch.onnx._internal.exporter import _capture_strategies as strategies

    inputs, shapes = make_bundle_inputs(programs), make_dynamic_shapes(programs)
    bundle = Bundle(programs).eval()
    capture = strategies.TorchExportNonStrictStrategy()(bundle, inputs, None, shapes)
    if capture.success:
        yield "program", capture.exported_program.module

    def get_capture(*args, **kwargs):
        return capture

    def build_session():
        names = [f"input{index}" for index in range(len(inputs))]
        # The exporter would repeat the same capture.
        with mock.patch.object(strategies.TorchExportNonStrictStrategy, "__call__", get_capture):
            model = torch.onnx.export(
                bundle, inputs, dynamic_shapes=shapes, input_names=names, verbose=False
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.model_proto.SerializeToString(), options)

        def run_session(*inputs):
            arrays = zip(session.get_inputs(), inputs, strict=True)
            outputs = session.run(None, {info.name: tensor.numpy() for info, tensor in arrays})
            return [torch.tensor(output) for output in outputs]

        return run_session

    yield "onnx", build_session


def iterate_aoti_stages(programs):
    exported = export_programs(programs)
    yield "program", exported.module
    exported = save_and_load(exported) if programs[0].seed % 4 == 1 else exported
    inductor = torch._inductor
    yield "aoti", lambda: inductor.aoti_load_package(inductor.aoti_compile_and_package(exported))


def iterate_executorch_stages(programs):
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    from dimwise.executorch import backend_config

    def build_module():
        edge_config = EdgeCompileConfig(_check_ir_validity=programs[0].seed % 4 < 2)
        edge = to_edge(exported, compile_config=edge_config)
        make_config = backend_config if dimwise.torch.is_installed() else ExecutorchBackendConfig
        data = edge.to_executorch(make_config(run_reinplace_pass=programs[0].seed % 2 == 0)).buffer
        return lambda *inputs: _load_for_executorch_from_buffer(data).forward(inputs)

    exported = export_programs(programs)
    yield "program", exported.module
    yield "executorch", build_module


@dataclass(frozen=True)
class Backend:
    iterate_stages: Callable
    is_exported: bool = False
    generates_kernels: bool = False
    device: str = "cpu"
    bundle_size: int = 1


BACKENDS = {
    "aot_eager": Backend(iterate_aot_eager_stages),
    "triton": Backend(iterate_triton_stages, generates_kernels=True, device="cuda"),
    "cpp": Backend(iterate_cpp_stages, generates_kernels=True),
    "export": Backend(iterate_export_stages, is_exported=True),
    "onnx": Backend(iterate_onnx_stages, is_exported=True),
    "aoti": Backend(iterate_aoti_stages, is_exported=True, bundle_size=5),
    "executorch": Backend(iterate_executorch_stages, is_exported=True),
}


@contextmanager
def configure_backend(backend_name):
    """Applies torch's settings for the fuzzer, and removes work that no verdict depends on."""
    dynamo_options = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    inductor_options = {"compile_threads": 1}  # a fork does not inherit the pool's threads
    with ExitStack() as stack:
        if backend_name == "triton":
            from support.cuda.emulation import emulate_cuda

            stack.enter_context(emulate_cuda())
        elif backend_name == "cpp":
            inductor_options |= {"cpp.extra_cflags": ["-O0", "-g0", "-w"], "cpp.vec_isa_ok": True}
        elif backend_name == "onnx":
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            get_registry = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
            stack.enter_context(mock.patch.object(ONNXRegistry, "from_torchlib", get_registry))
        # Dynamo flushes the CPU's caches after each compile, to time the guards.
        stack.enter_context(mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0))
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=64, **dynamo_options))
        stack.enter_context(torch._inductor.config.patch(inductor_options))
        yield
