"""Runs a model or an exported program on inputs, and compares the outcomes."""

import torch

TOLERANCE = 1e-3
PERTURBATIONS = (1e-5, -1e-5)


def run_inputs(run, inputs):
    """Returns the outcome of `run` on each of `inputs`: an exception, or tensors by name.

    If `run` is a module, they include its input and its buffer, which is reset after each call.
    """
    outcomes = []
    for original in inputs:
        given = original.clone()
        buffer = getattr(run, "total", None)
        initial = None if buffer is None else buffer.clone()
        with torch.no_grad():
            try:
                tensors = dict(zip(["x", "y"], run(given), strict=True))
                if isinstance(run, torch.nn.Module):
                    tensors |= {"given": given, "total": getattr(run, "total", None)}
                outcomes.append({k: v.clone() for k, v in tensors.items() if v is not None})
            except Exception as error:
                outcomes.append(error)
            if buffer is not None:
                run.total.copy_(initial)
    return outcomes


def describe_difference(actual, expected):
    """Returns how the outcome `actual` differs from `expected`, or None. Any two errors match."""
    if isinstance(expected, Exception):
        return None if isinstance(actual, Exception) else f"only eager raises {expected!r}"
    if isinstance(actual, Exception):
        return f"eager does not raise {actual!r}"
    for name, tensor in actual.items():
        reference = expected[name]
        if (tensor.shape, tensor.dtype) != (reference.shape, reference.dtype):
            shapes = f"{tuple(tensor.shape)} instead of {tuple(reference.shape)}"
            return f"{name} is {tensor.dtype} of shape {shapes}"
        if not torch.allclose(tensor, reference, TOLERANCE, TOLERANCE, equal_nan=True):
            return f"{name} differs by up to {(tensor - reference).abs().max():.3g}"
    return None


def is_ill_conditioned(build_model, inputs, index):
    """Returns whether rounding errors in `inputs[index]` change the outcome of `build_model()`."""
    *earlier, given = inputs[: index + 1]
    expected, *perturbed = (
        run_inputs(build_model(), [*earlier, given + offset])[-1] for offset in (0, *PERTURBATIONS)
    )
    return any(describe_difference(outcome, expected) for outcome in perturbed)
