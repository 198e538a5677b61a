"""Names the setting of torch that makes a static size or integer dynamic.

Dynamo keeps some values static whatever `dynamic=` is, depending on how the code reaches them.
"""

import ast
from typing import Any

import torch

_CONFIG = "torch._dynamo.config"


def evaluate_source_chain(source: str, frame: Any) -> list[Any]:
    """Returns the value of the guard `source` in `frame`, preceded by the objects that hold it.

    `source` is text such as `self.layers[0].count`. The list is empty if it has no value.
    """
    variables = {"G": frame.f_globals, "L": frame.f_locals, **frame.f_locals}
    try:
        nodes = [ast.parse(source, mode="eval").body]
        while isinstance(nodes[0], (ast.Attribute, ast.Subscript)):
            nodes.insert(0, nodes[0].value)
        return [eval(ast.unparse(node), variables) for node in nodes]  # as torch does
    except Exception:
        return []


def _is_in_module(chain: list[Any]) -> bool:
    """Returns whether a module holds the last value of `chain`."""
    return any(isinstance(owner, torch.nn.Module) for owner in chain[:-1])


def get_size_advice(source: str, chain: list[Any], traced_size: int) -> str:
    """Returns why a size of the tensor `source` was the constant `traced_size`, and the fix.

    `chain` is the result of `evaluate_source_chain`.
    """
    tensor = chain[-1] if chain else None
    if any(hasattr(tensor, f"_dynamo_static_{mark}") for mark in ("input_type", "indices")):
        return "the tensor is marked static; remove mark_static or mark_static_address"
    is_registered = "._parameters[" in source or "._buffers[" in source
    settings = ["force_parameter_static_shapes"] * (
        is_registered or type(tensor) is torch.nn.Parameter
    )
    settings += ["force_nn_module_property_static_shapes"] * _is_in_module(chain)
    if settings := [name for name in settings if getattr(torch._dynamo.config, name)]:
        assignments = " and ".join(f"{_CONFIG}.{name} = False" for name in settings)
        return (
            "torch keeps the shapes of parameters and of a module's tensors static; "
            f"dynamic=True with {assignments} avoids that"
        )
    if traced_size < 2:
        return (
            f"torch specializes a size of {traced_size}; dynamic=True and a first call with a "
            "size of 2 or more avoids that"
        )
    return "the size was static in that graph; dynamic=True or mark_dynamic avoids that"


def get_integer_advice(source: str, chain: list[Any]) -> str:
    """Returns why the integer `source` was a constant, and the fix.

    `chain` is the result of `evaluate_source_chain`.
    """
    if source.startswith("G["):
        setting = f'torch.compiler.config.dynamic_sources = "{source}"'
        return f"torch keeps a global integer static; {setting} avoids that"
    if _is_in_module(chain) and not torch._dynamo.config.allow_unspec_int_on_nn_module:
        setting = f"{_CONFIG}.allow_unspec_int_on_nn_module = True"
        return f"torch keeps a module's integers static; dynamic=True with {setting} avoids that"
    return "the integer was static in that graph; dynamic=True avoids that"
