"""Runs programs on a back end, and compares each call with eager."""

from typing import NamedTuple

import torch
from torch.fx.experimental import _config as shape_config

from support.pipelines.backends import BACKENDS, Bundle, make_bundle_inputs
from support.tensor_programs import PYTHON_CONTROL_FLOW

CORRECT, REJECTED, WRONG, SKIPPED = "correct", "rejected", "wrong", "skipped"
EAGER_RAISES, CRASHED = "eager raises", "the process crashed or timed out"
LAYOUT_PRESERVING_STAGES = ("aot_eager", "program", "loaded")


class Call(NamedTuple):
    stage: str
    program_index: int
    trial_index: int


class Outcome(NamedTuple):
    verdict: str | None
    detail: str = ""


BUILD = Call("build", 0, 0)


def describe_error(error):
    return f"{type(error).__name__}: {error}"[:400]


def is_cross_check_error(error):
    """Whether `error` is, or wraps, a wrong answer that the plug-in's `check=True` detected."""
    return "CrossCheckError" in repr(error) + str(error)


def try_call(function, inputs):
    """Returns `(result, "")`, or `(None, message)` if `function` raises."""
    try:
        return function(*inputs), ""
    except Exception as error:
        if is_cross_check_error(error):
            raise
        return None, describe_error(error)


def append_gradients(function):
    """Wraps `function` to return the gradient of each floating-point input after its outputs."""

    def run_with_gradients(*inputs):
        inputs = [t.clone().requires_grad_() if t.is_floating_point() else t for t in inputs]
        outputs = function(*inputs)
        if (loss := sum(output.sum() for output in outputs)).requires_grad:
            loss.backward()
        leaves = [t for t in inputs if t.requires_grad]
        return (*outputs, *(torch.zeros_like(t) if t.grad is None else t.grad for t in leaves))

    return run_with_gradients


def get_layouts(outputs, inputs):
    """Returns each output's significant strides, and which inputs share its storage."""
    pointers = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    return [
        (
            [stride for stride, size in zip(output.stride(), output.shape) if size > 1],
            [output.untyped_storage().data_ptr() == pointer for pointer in pointers],
        )
        for output in outputs
        if output.numel()
    ]


def compare_values(actual_tensors, expected_tensors):
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        actual, expected = actual.detach().cpu(), expected.detach()
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return Outcome(WRONG, f"tensor {index} is {actual.dtype} {list(actual.shape)}")
        actual, expected = actual.double(), expected.double()
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        if not torch.allclose(actual, expected, 1e-3, 1e-3 * (1 + scale), equal_nan=True):
            return Outcome(WRONG, f"tensor {index} has different values")
    return Outcome(CORRECT)


def judge_call(call, function, eager, programs, backend, may_compile):
    """Yields the outcome of `call`, and then that of its layouts if the stage preserves them."""
    program = programs[call.program_index]
    inputs = make_bundle_inputs(programs, *call[1:], backend.device)
    eager_inputs = make_bundle_inputs(programs, *call[1:])
    expected, _ = try_call(eager, eager_inputs)
    if expected is None and call.stage == "onnx":
        return
    yield call, Outcome(WRONG, CRASHED)  # the next outcome replaces it
    with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
        actual, message = try_call(function, inputs)
    if actual is None and "Detected recompile" in message:
        yield call, Outcome(SKIPPED)
    elif actual is None:
        yield call, Outcome(CORRECT if expected is None else REJECTED, message)
    elif expected is None:
        yield call, Outcome(WRONG, EAGER_RAISES)
    else:
        outcome = compare_values([*actual, *inputs], [*expected, *eager_inputs])
        yield call, outcome
        if outcome.verdict == CORRECT and call.stage in LAYOUT_PRESERVING_STAGES:
            # autograd specifies no layout for gradients.
            gradient_count = program.has_gradients * sum(t.is_floating_point() for t in inputs)
            count = len(expected) - gradient_count
            layouts = get_layouts(actual[:count], inputs)
            is_equal = layouts == get_layouts(expected[:count], eager_inputs)
            outcome = Outcome(CORRECT) if is_equal else Outcome(WRONG, f"layouts are {layouts}")
            yield call._replace(stage=f"{call.stage} layout"), outcome


def judge_stages(backend, programs, trial_indices):
    wrap = append_gradients if programs[0].has_gradients else lambda function: function
    eager = wrap(Bundle(programs, PYTHON_CONTROL_FLOW))
    stages = backend.iterate_stages(programs)
    while True:
        item, message = try_call(next, (stages, None))
        if item is None:
            yield BUILD, Outcome(REJECTED if message else CORRECT, message)
            return
        stage, build = item
        function, message = try_call(build, ())
        for program_index, program in enumerate(programs):
            for trial_index in trial_indices or range(len(program.trials)):
                call = Call(stage, program_index, trial_index)
                if function is None:
                    yield call, Outcome(REJECTED, message)
                    continue
                is_traced = trial_index < program.traced_count
                may_compile = backend.is_exported or is_traced or bool(trial_indices)
                yield from judge_call(call, wrap(function), eager, programs, backend, may_compile)


def judge_programs(backend_name, programs, trial_indices=None):
    """Yields pairs of a Call and its Outcome. A later pair replaces an earlier one.

    With `trial_indices`, only those trials run and each of them may compile.
    """
    yield BUILD, Outcome(WRONG, CRASHED)
    try:
        with shape_config.patch(backed_size_oblivious=programs[0].is_size_oblivious):
            yield from judge_stages(BACKENDS[backend_name], programs, trial_indices)
    except Exception as error:  # a CrossCheckError, or an error in the fuzzer: always reported
        yield BUILD, Outcome(WRONG, describe_error(error))
