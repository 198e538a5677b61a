"""Turns a saved program into callables, with the default settings of stock torch."""

import io
import tempfile

import torch


def load_program(data):
    return torch.export.load(io.BytesIO(data))


def build_loaded_module(data):
    return load_program(data).module()


def build_decomposed_module(data):
    return load_program(data).run_decompositions().module()


def build_onnx_session(data):
    import onnxruntime

    model = torch.onnx.export(load_program(data), verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run_session(given):
        outputs = session.run(None, {info.name: given.numpy() for info in session.get_inputs()})
        return [torch.tensor(output) for output in outputs[-2:]]

    return run_session


def build_executorch_method(data):
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    buffer = to_edge(load_program(data)).to_executorch().buffer
    state = {}

    def run_method(given):
        """Returns the last two outputs, which follow any mutated input."""
        # A method cannot run again after an error, so it is stored only after a success.
        program = state.pop("program", None) or Runtime.get().load_program(buffer)
        outputs = [y.clone() for y in program.load_method("forward").execute([given])[-2:]]
        state["program"] = program
        return outputs

    return run_method


def build_aoti_package(data):
    with tempfile.TemporaryDirectory() as directory:
        path = torch._inductor.aoti_compile_and_package(
            load_program(data),
            package_path=f"{directory}/model.pt2",
            inductor_configs={"compile_threads": 1},  # A fork does not inherit the pool's threads.
        )
        return torch._inductor.aoti_load_package(path)


ROUTES = {
    "module": {},
    "loaded": {"loaded": build_loaded_module, "decomposed": build_decomposed_module},
    "onnx": {"onnx": build_onnx_session},
    "executorch": {"executorch": build_executorch_method},
    "aoti": {"aoti": build_aoti_package},
}
"""The stages of each route that follow `program.module()`, and the builder of each."""
MODULE_ROUTES = ("module", "loaded")
"""The routes whose callables expose the buffer."""
EXACT_STAGES = ("module", "loaded")
"""The stages that may raise only where eager does."""
