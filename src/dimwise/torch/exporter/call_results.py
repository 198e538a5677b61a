"""Records the observable effects of one call, and compares those of a program with eager's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise.torch.domain.shape_spec import Inputs

_ABSOLUTE_TOLERANCE = 1e-5


@dataclass
class CallResult:
    """Copies of the outputs of a call, and of the tensors that it may have written."""

    structure: pytree.TreeSpec
    values: dict[str, Any]
    """By label, such as `output 0`, `input 1` or `buffer norm.running_mean`."""
    rebound_labels: set[str]
    """The buffers that the call replaced by another tensor, and did not write in place."""


def _copy_value(value: Any) -> Any:
    """Returns a detached copy of `value` if it is a tensor, else `value`."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def copy_inputs(inputs: Inputs) -> Inputs:
    """Returns `inputs` with one copy of each tensor."""
    leaves, structure = pytree.tree_flatten(inputs)
    copies = {
        id(leaf): _copy_value(leaf).requires_grad_(leaf.requires_grad)
        for leaf in leaves
        if isinstance(leaf, torch.Tensor)
    }
    args, kwargs = pytree.tree_unflatten([copies.get(id(x), x) for x in leaves], structure)
    return args, kwargs


def call_module(module: torch.nn.Module, inputs: Inputs, seed: int) -> Any:
    """Returns the outputs of `module` for `inputs`, with torch's generators at `seed`."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(seed)
    return module(*inputs[0], **inputs[1])


def record_call(
    module: torch.nn.Module, inputs: Inputs, parameter_names: set[str], seed: int
) -> CallResult:
    """Calls `module` on copies of `inputs`, with torch's generators at `seed`.

    The result has the outputs, the inputs, the buffers, and the parameters in `parameter_names`.
    """
    leaves = pytree.tree_leaves(inputs := copy_inputs(inputs))
    initial_buffers = dict(module.named_buffers(remove_duplicate=False))
    outputs, structure = pytree.tree_flatten(call_module(module, inputs, seed))
    buffers = dict(module.named_buffers(remove_duplicate=False))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    values = {f"output {index}": output for index, output in enumerate(outputs)}
    values |= {f"input {index}": x for index, x in enumerate(leaves) if torch.is_tensor(x)}
    values |= {f"buffer {name}": buffer for name, buffer in buffers.items()}
    values |= {f"parameter {n}": p for n, p in parameters.items() if n in parameter_names}
    rebound = {f"buffer {n}" for n, b in buffers.items() if b is not initial_buffers.get(n)}
    return CallResult(structure, {k: _copy_value(v) for k, v in values.items()}, rebound)


def find_difference(actual: CallResult, expected: CallResult, tolerance: float) -> str | None:
    """Describes the first difference between `actual` and eager's `expected`, or returns None.

    `tolerance` is relative to the largest finite element of each tensor. A buffer that eager
    rebinds is not compared: it is Python state, which matters only if a later call reads it.
    """
    if str(actual.structure) != str(expected.structure):
        structures = [pytree.treespec_pprint(r.structure) for r in (actual, expected)]
        return f"the outputs have the structure {structures[0]}; expected {structures[1]}"
    for label, value in expected.values.items():
        if label in actual.values and label not in expected.rebound_labels:
            if difference := _compare_values(actual.values[label], value, tolerance):
                return f"{label} {difference}"
    return None


def _compare_values(actual: Any, expected: Any, tolerance: float) -> str | None:
    """Describes how `actual` differs from `expected` by more than `tolerance`, or returns None."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if isinstance(actual, float) and isinstance(expected, float):
            is_equal = math.isclose(actual, expected) or repr(actual) == repr(expected)
        else:
            is_equal = torch.is_tensor(actual) == torch.is_tensor(expected) and actual == expected
        return None if is_equal else f"is {actual!r}; expected {expected!r}"
    if expected.is_nested:
        pairs = zip(actual.unbind(), expected.unbind())
        return next(filter(None, (_compare_values(a, b, tolerance) for a, b in pairs)), None)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
        return f"is {types[0]}; expected {types[1]}"
    actual, expected = (x.dequantize() if x.is_quantized else x for x in (actual, expected))
    actual, expected = actual.to_dense(), expected.to_dense()
    if not (expected.is_floating_point() or expected.is_complex()):
        count = int((actual != expected).sum())
    else:
        if expected.element_size() < 4:
            actual, expected = actual.float(), expected.float()
        magnitudes = expected.abs().nan_to_num(0, 0)
        # An additive mask holds the dtype's minimum, which is no scale for the other elements.
        magnitudes = magnitudes.masked_fill(magnitudes > 1e30, 0)
        scale = float(magnitudes.max()) if expected.numel() else 0
        absolute = _ABSOLUTE_TOLERANCE + tolerance * scale
        count = int((~torch.isclose(actual, expected, tolerance, absolute, True)).sum())
    return f"differs in {count} of {expected.numel()} elements" if count else None
