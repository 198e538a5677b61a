"""Speeds up the fake-tensor cache, which torch consults for every operator, on symbolic sizes.

Keys hold `CachedExpr` objects, so they hash as fast as a tuple and do not depend on which sizes
share a SymNode. Outputs are rebuilt from their stored metadata without recomputing it.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch._subclasses import _fake_tensor_utils, fake_impls, fake_tensor

from dimwise.expr.node import Expr
from dimwise.expr.traversal import symbols_of
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.proxies import get_dispatch_tracer, pre_dispatch_modes
from dimwise.torch.shape_env.sym_nodes import Node, get_cached_expr, make_node

fake: Any = fake_tensor
SymInt: Any = torch.SymInt
FakeTensor: Any = fake_tensor.FakeTensor
_OriginalState: Any = _fake_tensor_utils._CacheKeyState
_OriginalNode: Any = _fake_tensor_utils._DeconstructedSymNode
_OutputStub: Any = _fake_tensor_utils._SymIntOutputStub
_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
_META = torch.device("meta")
aten: Any = torch.ops.aten
_VIEW, _UNSAFE_VIEW = aten.view.default, aten._unsafe_view.default
_CONVERT = torch.ops.prims.convert_element_type.default
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_CONSTANTS = {int, bool, float, str, type(None), torch.dtype, torch.memory_format}
_make_subclass: Any = torch.Tensor._make_subclass
_initial_attributes: dict[Any, dict[str, Any]] = {}


class _StoredNode(_OriginalNode):  # type: ignore[misc]
    """A computed size of a cached output, stored without converting it to sympy."""

    __slots__ = ("term",)
    constant, fx_node = None, False

    def __init__(self, node: Any) -> None:
        """Stores the expression, type and hint of the SymNode `node`."""
        for name in ("term", "pytype", "_hint"):
            object.__setattr__(self, name, getattr(node, name))

    @property
    def _expr(self) -> Any:
        """The size as a sympy expression."""
        return self.term.to_sympy()

    def __reduce__(self) -> Any:
        """Returns the state to pickle, as an instance of torch's own class."""
        return _OriginalNode, (self._expr, self.pytype, self._hint, None, False)


class _KeyState(_OriginalState):  # type: ignore[misc]
    """The symbolic inputs of one call, by their position in its key."""

    def __init__(self, shape_env: Any = None) -> None:
        """Creates the empty state for one call in `shape_env`."""
        self.sym_node_lookup: dict[int, int] = {}
        self.inputs: dict[int, Any] = {}
        self.shape_env = shape_env
        self._known: set[Any] | None = None
        self._symbols: set[Expr] | None = None

    @property
    def known_symbols(self) -> set[Any]:
        """The sympy symbols of the inputs, computed on first use."""
        if self._known is None and self.inputs:
            self._known = {s for size in self.inputs.values() for s in size.node.expr.free_symbols}
        return self._known or set()

    def convert_sym_int(self, result: list[object], arg: Any) -> None:
        """Appends the SymInt `arg` to the key `result`, and records its position."""
        node, position = arg.node, len(result)
        self.sym_node_lookup.setdefault(id(node), position)
        self.inputs[position] = arg
        if self.shape_env is None:
            self.shape_env = node.shape_env
        cached = getattr(node, "term", None) or get_cached_expr(node)
        result.append(cached.current if cached else _fake_tensor_utils._PySymInputStub(arg))

    def convert_output(self, arg: Any) -> Any:
        """Returns the form in which the cache stores the output size `arg`."""
        if not isinstance(arg, SymInt):
            return arg
        position = self.sym_node_lookup.get(id(arg.node))
        if position is not None or not isinstance(arg.node, Node):
            return _OutputStub(arg, position)
        stub = _OutputStub(arg, 0)
        stub.value = _StoredNode(arg.node)
        return stub

    def restore_size(self, value: Any) -> Any:
        """Returns the size for the stored `value`. A computed size gets a new node, for tracers."""
        if type(value) is not _OutputStub:
            return value
        stored = value.value
        if type(stored) is int:
            return self.inputs[stored]
        if type(stored) is _StoredNode:
            return SymInt(make_node(stored.term, stored._hint))
        return SymInt(stored.extract(self.shape_env))

    def has_symbols_of(self, sizes: list[Any]) -> bool | None:
        """Returns whether the inputs have every symbol of `sizes`; None to defer to torch."""
        if self._symbols is None:
            self._symbols = _collect_symbols(self.inputs.values())
        required = _collect_symbols(sizes)
        return None if required is None or self._symbols is None else required <= self._symbols


def _collect_symbols(sizes: Iterable[Any]) -> set[Expr] | None:
    """Returns the symbols in `sizes`, or None if the engine does not represent one of the sizes."""
    symbols: set[Expr] = set()
    for size in sizes:
        if isinstance(size, SymInt):
            cached = get_cached_expr(size.node)
            if cached is None:
                return None
            symbols.update(symbols_of(cached.current.node))
    return symbols


def _is_nonconstant_fake(tensor: Any) -> bool:
    """Returns whether `tensor` is fake with no constant value, which torch would propagate."""
    return type(tensor) is FakeTensor and tensor.constant is None


def _is_dense_fake(tensor: Any, mode: Any) -> bool:
    """Returns whether the fake `tensor` is strided, non-constant and owned by `mode`."""
    is_dense = tensor.layout is torch.strided and not tensor.is_mkldnn
    return is_dense and tensor.fake_mode is mode and tensor.constant is None


def _append_metadata(tensor: Any, key: list[object], state: _KeyState) -> None:
    """Appends the non-redundant metadata of `tensor` to `key`, converting sizes with `state`."""
    shape = tensor.shape
    key += FakeTensor, len(shape), tensor.dtype, tensor.device, tensor.requires_grad
    key += tensor.is_conj(), tensor.is_neg(), tensor.is_inference()
    extent = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    for size in (*shape, *tensor.stride(), *extent):
        if type(size) is int:
            key.append(size)
        else:
            state.convert_sym_int(key, size)


def _can_rebuild(metadata: Any, base: Any) -> bool:
    """Returns whether `_rebuild_output` supports `metadata`, as a view of `base` if it is given."""
    if metadata.is_conj or metadata.is_neg or metadata.requires_grad:
        return False
    if base is not None and (base.dtype is not metadata.dtype or base.is_conj() or base.is_neg()):
        return False
    return metadata.layout is torch.strided


class _UncheckedTensor(torch.Tensor):
    """Only a subclass can be made from sizes, strides and a storage size without a shape query."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        """Returns NotImplemented: the class implements no operator."""
        return NotImplemented


_make_unchecked_tensor: Any = partial(torch.Tensor._make_wrapper_subclass, _UncheckedTensor)


def _rebuild_output(mode: Any, state: _KeyState, metadata: Any, base: Any) -> Any:
    """Returns a fake tensor in `mode` with the cached `metadata`, as a view of `base` if given.

    `state` supplies the sizes. The call that created the entry has validated the layout.
    """
    restore_size = state.restore_size
    shape, strides = [*map(restore_size, metadata.shape)], [*map(restore_size, metadata.stride)]
    with (
        fake.in_kernel_invocation_manager(mode),
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING),
    ):
        if base is None:
            storage_size = restore_size(metadata.storage_bytes)
            output = _make_unchecked_tensor(
                shape, strides, 0, dtype=metadata.dtype, device=_META, storage_size=storage_size
            )
        else:
            output = torch.as_strided(base, shape, strides, restore_size(metadata.storage_offset))
        return _wrap_meta_tensor(mode, output, metadata.device)


def _wrap_meta_tensor(mode: Any, meta: Any, device: Any) -> Any:
    """Returns the meta tensor `meta` as a fake tensor of `mode` on `device`.

    The initial attributes are slow to set and equal for each device, so they are cached.
    """
    attributes = _initial_attributes.get(device)
    if attributes is None or device == _META or fake.FakeTensorConfig.debug:
        tensor = FakeTensor(mode, meta, device)
        _initial_attributes[device] = vars(tensor) | {"fake_mode": None}
        return tensor
    tensor = _make_subclass(
        FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
    )
    if mode._allow_unsafe_data_ptr_access:
        torch._C._set_warn_deprecated_on_mutable_data_ptr(tensor)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    vars(tensor).update(attributes, fake_mode=mode)
    tensor.__init__()
    return tensor


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the cache methods of `FakeTensorMode` to `patches`."""
    patches.require(_OriginalState, "convert_sym_int convert_output sym_node_lookup known_symbols")
    patches.require(fake, "_BypassDispatchCache _CacheKeyState in_kernel_invocation_manager")
    patches.require(fake, "extract_tensor_metadata")
    patches.require(fake_impls, "_view_meta")
    patches.require(FakeTensor, "__new__")
    patches.require(fake.FakeTensorMode, "_dispatch_impl")
    patches.set(fake, "_CacheKeyState", _KeyState)
    original_output = patches.original(fake.FakeTensorMode, "_get_output_tensor_from_cache_entry")
    original_entry = patches.original(fake.FakeTensorMode, "_make_cache_entry")
    original_format = patches.original(fake, "suggest_memory_format")
    original_validate = patches.original(fake, "_validate_symbolic_output_for_caching")
    original_flatten = patches.original(fake.FakeTensorMode, "_prep_args_for_hash")
    original_dispatch = patches.original(fake.FakeTensorMode, "_cached_dispatch_impl")

    @patches.replace(fake.FakeTensorMode)
    def _prep_args_for_hash(
        self: Any, result: list[object], args: Any, state: Any, id_hashed_objects: Any
    ) -> None:
        """Appends the flattened `args` to the key `result`, with fast paths for common types."""
        if isinstance(args, dict):
            original_flatten(self, result, args, state, id_hashed_objects)
            return
        if isinstance(args, (list, tuple)):
            result += type(args), len(args)
        for arg in args:
            kind = type(arg)
            if kind in _CONSTANTS:
                result += kind, arg
            elif kind is SymInt:
                state.convert_sym_int(result, arg)
            elif kind is FakeTensor and _is_dense_fake(arg, self):
                _append_metadata(arg, result, state)
            elif isinstance(arg, (list, tuple)):
                _prep_args_for_hash(self, result, arg, state, id_hashed_objects)
            else:
                original_flatten(self, result, iter([arg]), state, id_hashed_objects)

    @patches.replace(fake.FakeTensorMode)
    def _cached_dispatch_impl(self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Dispatches `func`, through an equivalent cacheable call where there is one."""
        if func.namespace == "prims" and func is not _CONVERT:
            # These are steps of an operator that is itself cached, so few would be looked up again.
            return self._dispatch_impl(func, types, args, kwargs)
        if func is _UNSAFE_VIEW:  # it shares a fake kernel with `view`, which torch does cache
            func = _VIEW
        elif (
            func in _ARITHMETIC
            and type(args[1]) is torch.SymFloat
            and _is_nonconstant_fake(args[0])
        ):
            args = args[0], 1.0, *args[2:]  # torch caches this, and the layout is the same
        return original_dispatch(self, func, types, args, kwargs)

    @patches.replace(fake)
    def _validate_symbolic_output_for_caching(state: Any, output: Any) -> None:
        """Bypasses the cache if `output` has a symbol that the inputs in `state` lack."""
        if type(output) is FakeTensor and output.layout is torch.strided and state.inputs:
            is_representable = state.has_symbols_of(
                [*output.shape, *output.stride(), output.storage_offset()]
            )
            if is_representable is False:
                raise fake._BypassDispatchCache("unrepresented symbol in output")
            if is_representable and not (get_dispatch_tracer() or pre_dispatch_modes[0]):
                return
        original_validate(state, output)

    @patches.replace(fake.FakeTensorMode)
    def _make_cache_entry(self: Any, state: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        """Stores a result that is an input's size by its position, to read it from each call."""
        entry = original_entry(self, state, key, *args, **kwargs)
        if not entry.is_output_tuple and type(entry.output_infos[0].constant_value) is SymInt:
            (info,) = entry.output_infos
            info = dataclasses.replace(
                info, constant_value=state.convert_output(info.constant_value)
            )
            return dataclasses.replace(entry, output_infos=(info,))
        return entry

    def suggest_memory_format(tensor: Any) -> Any:
        """Skips the analysis if `tensor` has symbolic sizes, as the cache ignores the result."""
        symbolic = tensor._has_symbolic_sizes_strides
        return torch.contiguous_format if symbolic else original_format(tensor)

    patches.set(fake, "suggest_memory_format", suggest_memory_format, everywhere=False)

    @patches.replace(fake.FakeTensorMode)
    def _get_output_tensor_from_cache_entry(
        self: Any, state: Any, entry: Any, key: Any, args: Any
    ) -> Any:
        """Returns the output that `entry` describes, for the inputs `args` and sizes in `state`."""
        metadata = entry.metadata
        if type(entry.constant_value) is _OutputStub:
            return state.restore_size(entry.constant_value)
        if metadata is None:
            return original_output(self, state, entry, key, args)
        base = None if entry.view_idx is None else args[entry.view_idx]
        if _can_rebuild(metadata, base):
            return _rebuild_output(self, state, metadata, base)
        stubs = {i: _fake_tensor_utils._PySymInputStub(size) for i, size in state.inputs.items()}
        original_key = fake._DispatchCacheKey(())
        original_key.key = stubs
        return original_output(self, state, entry, original_key, args)
