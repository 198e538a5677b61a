"""Calls each kind of artefact with arguments in the form that the model takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dimwise import InputError
from dimwise.program import read_program
from dimwise.program.constraints import ProgramConstraints


@dataclass(frozen=True)
class Runner:
    """A function that runs an artefact, and what can be observed of it."""

    function: Callable[..., Any]
    is_flat: bool = False
    """Whether a runtime copies the inputs, and returns the outputs as a flat list."""
    has_hidden_state: bool = False
    """Whether the artefact has its own copy of the buffers, which cannot be restored."""


def _flatten_values(tree: Any) -> list[Any]:
    """Returns the leaves of the pytree `tree` that are not None."""
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf is not None]


def _is_onnx_session(artefact: Any) -> bool:
    """Returns whether `artefact` has the interface of an onnxruntime session."""
    return hasattr(artefact, "get_inputs") and hasattr(artefact, "run")


def is_exported_artefact(artefact: Any) -> bool:
    """Returns whether `artefact` is a program or was built from one, and so takes no objects."""
    is_runtime = any(hasattr(artefact, name) for name in ("execute", "get_constant_fqns"))
    is_graph = isinstance(artefact, (ExportedProgram, torch.fx.GraphModule))
    return is_runtime or is_graph or _is_onnx_session(artefact)


def has_dynamic_inputs(artefact: Any) -> bool:
    """Returns whether `artefact` is a program or an ONNX session with a symbolic input size."""
    if isinstance(artefact, ExportedProgram):
        return bool(ProgramConstraints(read_program(artefact)).symbols)
    inputs = artefact.get_inputs() if _is_onnx_session(artefact) else ()
    return any(not isinstance(size, int) for entry in inputs for size in entry.shape)


def create_runner(artefact: Any) -> Runner:
    """Returns the runner of `artefact`; raises `InputError` if it is of no known kind."""
    if isinstance(artefact, (str, os.PathLike)):
        raise InputError(f"load {os.fspath(artefact)} first: run must be an artefact, not a path")
    if isinstance(artefact, ExportedProgram):
        return Runner(artefact.module())

    def run_onnx_session(*args: Any, **kwargs: Any) -> Any:
        """Returns the outputs of the onnxruntime session for `args` and `kwargs`, as tensors."""
        inputs, leaves = artefact.get_inputs(), _flatten_values((args, kwargs))
        if len(leaves) != len(inputs):  # ONNX has no input for an argument that is a constant
            leaves = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        arrays = [torch.as_tensor(leaf).detach().cpu().numpy() for leaf in leaves]
        feed = {entry.name: array for entry, array in zip(inputs, arrays, strict=True)}
        return [torch.as_tensor(output) for output in artefact.run(None, feed)]

    def run_executorch_method(*args: Any, **kwargs: Any) -> Any:
        """Returns the outputs of the ExecuTorch method for `args` and `kwargs`."""
        return list(artefact.execute(_flatten_values((args, kwargs))))

    if _is_onnx_session(artefact):
        return Runner(run_onnx_session, is_flat=True)
    if hasattr(artefact, "execute"):
        return Runner(run_executorch_method, is_flat=True, has_hidden_state=True)
    if not callable(artefact):
        raise InputError(f"cannot run a {type(artefact).__name__}; pass a function that runs it")
    return Runner(artefact, has_hidden_state=hasattr(artefact, "get_constant_fqns"))  # AOTInductor
