"""A size that stock torch would make an `int` behaves as one in the Python code of a model.

The length of `x[:10]`, and a `Dim.AUTO` size whose example is 0 or 1, stay symbolic with the
plug-in. Non-strict export hands them to the model as instances of a subclass, which `isinstance`
accepts as an `int` and which guards on its value in `str`, `format` and `hash`. Dynamo needs none
of this: it models every symbolic size as an `int`.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._export import non_strict_utils
from torch.fx.experimental.sym_node import SymNode

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.proxies import get_dispatch_tracer, pre_dispatch_modes
from dimwise.torch.shape_env.sym_nodes import get_cached_expr
from dimwise.torch.shape_env.tracing_mode import is_constant_in_torch
from dimwise.torch.source_locations import is_called_by_model, is_library_file, is_model_file

_SIZE_READERS = {
    torch.Tensor.size,
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.numel,
    torch.numel,
    torch.Tensor.stride,
    torch.Tensor.storage_offset,
}
_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_OTHER_OPERATORS = "neg pos abs ceil floor trunc round sym_min sym_max sym_float eq ne lt le gt ge"
_UNSERIALIZABLE_METHODS = """abs ceil floor round sym_log2 sym_sin sym_cos sym_tan sym_sinh sym_cosh
sym_tanh sym_asin sym_acos sym_atan bitwise_xor"""
"""The methods of SymNode whose operators `torch.export.save` rejects."""
_MONITORING_TOOL = 4
"""An identifier of `sys.monitoring` that Python reserves for no kind of tool."""


class _TraceState(threading.local):
    """The state of the non-strict trace in this thread."""

    is_tracing = False
    has_called_type = False


_state = _TraceState()


def _is_observed_by_model() -> bool:
    """Returns whether the model called the current method, directly or through the stdlib."""
    frame = sys._getframe(2)
    while frame.f_back is not None and not is_library_file(frame.f_code.co_filename):
        if is_model_file(frame.f_code.co_filename):
            return _state.is_tracing
        frame = frame.f_back
    return False


def _create_subclass(base: type, python_type: type) -> type:
    """Returns a subclass of the symbolic class `base` that the model sees as `python_type`."""

    def wrap_conversion(name: str) -> Callable[..., Any]:
        """Returns the method `name`, which specializes the value if the model calls it."""

        def convert(self: Any, *args: Any) -> Any:
            """Returns the conversion of `self`, with the format `args` if any."""
            if _is_observed_by_model():
                return getattr(python_type(self), name)(*args)
            return getattr(base, name)(self, *args)

        return convert

    def wrap_operator(name: str) -> Callable[..., Any]:
        """Returns the method `name`, whose result is marked, or is a bool for the model."""

        def apply_operator(self: Any, *args: Any) -> Any:
            """Returns the result of the operator on `self` and `args`."""
            result = getattr(base, name)(self, *args)
            # Models pass `n > 1 and causal` to parameters such as `is_causal`, which take a bool.
            if type(result) is torch.SymBool and _is_observed_by_model():
                return bool(result) if is_constant_in_torch(result) else result
            return _mark_constant(result)

        return apply_operator

    def get_class(self: Any) -> type:
        """Returns the class that `isinstance` falls back on for `self`."""
        return python_type if _is_observed_by_model() else base

    def convert_to_array(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns `self` as a NumPy scalar array, with NumPy's options `args` and `kwargs`.

        Only NumPy calls this, so it is imported.
        """
        return sys.modules["numpy"].array(python_type(self), *args)

    binary = _BINARY_OPERATORS.split()
    names = [*binary, *(f"r{name}" for name in binary), *_OTHER_OPERATORS.split()]
    members: dict[str, Any] = {"__class__": property(get_class), "__array__": convert_to_array}
    members |= {f"__{n}__": wrap_operator(f"__{n}__") for n in names if hasattr(base, f"__{n}__")}
    members |= {name: wrap_conversion(name) for name in ("__repr__", "__format__", "__hash__")}
    return type(base.__name__, (base,), members)


_SUBCLASSES = {
    base: _create_subclass(base, python_type)
    for base, python_type in {torch.SymInt: int, torch.SymFloat: float}.items()
}


def _mark_constant(value: Any) -> Any:
    """Returns `value` as the model must see it if stock torch would have a constant for it."""
    if type(value) not in _SUBCLASSES or not _state.is_tracing or not is_constant_in_torch(value):
        return value
    if sys.monitoring.get_tool(_MONITORING_TOOL) is None:
        sys.monitoring.use_tool_id(_MONITORING_TOOL, __name__)
        sys.monitoring.register_callback(_MONITORING_TOOL, sys.monitoring.events.CALL, _check_call)
        sys.monitoring.set_events(_MONITORING_TOOL, sys.monitoring.events.CALL)
    return _SUBCLASSES[type(value)](value.node)


def _check_call(code: Any, offset: int, function: Any, first_argument: Any) -> Any:
    """Returns the result of a monitoring callback for the call at `offset` of `code`.

    It records whether `function` is `type` and `first_argument` is marked, which no class can
    intercept.
    """
    if not is_model_file(code.co_filename):
        return sys.monitoring.DISABLE
    if function is type and type(first_argument) in _SUBCLASSES.values():
        _state.has_called_type = True
    return None


def _is_recording(node: Any) -> bool:
    """Returns whether an operation on the SymNode `node` enters the graph of the model's trace."""
    if (term := get_cached_expr(node)) is None or term.adapter.is_lowering:
        return False
    return bool(get_dispatch_tracer() or pre_dispatch_modes[0]) or is_called_by_model()


def _patch_unserializable_method(patches: PatchSet, name: str) -> None:
    """Makes the SymNode method `name` specialize an operand that is a constant in torch.

    The replacement is added to `patches`.
    """
    original = patches.original(SymNode, name)

    def apply_method(self: Any, *args: Any) -> Any:
        """Returns the result of the method on `self` and `args`."""
        if torch.compiler.is_exporting() and self.hint is not None:
            value = torch.SymFloat(self) if self.is_float() else torch.SymInt(self)
            if is_constant_in_torch(value) and _is_recording(self):
                number = self.pytype(value)
                self = self.wrap_float(number) if self.is_float() else self.wrap_int(number)
        return original(self, *args)

    patches.set(SymNode, name, apply_method)


def register_patches(patches: PatchSet) -> None:
    """Adds the marking of sizes in non-strict export to `patches`."""
    handler = patches.original(non_strict_utils, "_NonStrictTorchFunctionHandler")
    original_override = patches.original(handler, "_override")
    original_exit = patches.original(handler, "__exit__")
    for name in _UNSERIALIZABLE_METHODS.split():
        _patch_unserializable_method(patches, name)

    @patches.replace(handler)
    def _override(self: Any, func: Any, args: Any, kwargs: Any) -> Any:
        """Returns the call to make for `func`, which marks the sizes that it reads.

        `args` and `kwargs` are as in torch's original.
        """
        if func not in _SIZE_READERS:
            return original_override(self, func, args, kwargs)

        _state.is_tracing = True

        def read_sizes() -> Any:
            """Returns the sizes that `func` reads, each marked if it is a constant in torch."""
            result = func(*args, **kwargs)
            if isinstance(result, tuple):
                return type(result)([_mark_constant(size) for size in result])
            return _mark_constant(result)

        return read_sizes, (), {}

    @patches.replace(handler)
    def __exit__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's result, and stops monitoring calls of `type` as the trace ends.

        `args` and `kwargs` are as in torch's original.
        """
        if sys.monitoring.get_tool(_MONITORING_TOOL) == __name__:
            sys.monitoring.free_tool_id(_MONITORING_TOOL)
        has_called_type = _state.has_called_type
        _state.is_tracing = _state.has_called_type = False
        original_exit(self, *args, **kwargs)
        if has_called_type:  # raised here, where the model cannot catch it
            raise TypeError(
                "type() of a size that is symbolic in this export would differ from eager; "
                "use isinstance(), or convert the size with int()"
            )
