"""`contiguous` and `reshape` copy where a view is not proved, unless the program could tell.

At some sizes eager makes no copy. That is observable if one of the two tensors is written to, if
its storage or identity is inspected, or if both leave a compiled graph. Then the layout is guarded
after all, and the trace that lowers the program makes eager's choice.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.variables import TensorVariable, builtin
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, maybe_get_fake_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.operator_schemas import get_mutated_arguments
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.memory_formats import guard_input_format, guard_permuted_views
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.facts import is_exporting

aten: Any = torch.ops.aten
_VIEW_OR_COPY = {
    aten.contiguous.default,
    aten.flatten.using_ints,
    aten.ravel.default,
    aten.reshape.default,
    aten.reshape_as.default,
}
"""These reach the fake tensors whole in inference mode. Otherwise only their `clone` does."""
_RESHAPING = _VIEW_OR_COPY - {aten.contiguous.default} | {aten._unsafe_view.default}
"""The last is what follows the `clone` of a `reshape`."""
_STORAGE_READERS = {
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.is_set_to.default,
    aten.view.dtype,
    aten.view_as_complex.default,
}
_STORAGE_METHODS = set("storage_offset stride data_ptr untyped_storage is_set_to _is_view".split())
"""The methods of a tensor that Dynamo may answer without dispatching an operator."""


class _ConditionalCopy:
    """A copy from `source` to `result` that eager makes only at some sizes."""

    def __init__(self, source: Any, result: Any, memory_format: Any) -> None:
        """Records the copy `result` of `source`, which has `memory_format`."""
        self.storages = _get_storage(source), _get_storage(result)
        self.sizes, self.strides = source.shape, source.stride()
        self.order = [*reversed(range(source.ndim))]
        """The dimensions of the copy, innermost first."""
        if memory_format in (torch.channels_last, torch.channels_last_3d):
            self.order.insert(0, self.order.pop(-2))
        self.target_shape: Any = None

    def guard_layout(self) -> None:
        """Guards on every predicate that decides whether eager returns a view of the source.

        For sizes `(m, n)` with strides `(1, m)`, a flat view needs `m == 1` or `n == 1`. Neither
        holds in a call with `(4, 3)`, so this guards on `m != 1`, `n != 1` and `1 != n * m`.
        """
        if any(_guard_predicate(size == 0) for size in self.sizes):
            return
        axes = [axis for axis in self.order if not _guard_predicate(self.sizes[axis] == 1)]
        runs: list[Any] = []  # the element count of each contiguous group of dimensions
        contiguous_stride = None
        for axis in axes:
            if contiguous_stride is None or not _guard_predicate(
                self.strides[axis] == contiguous_stride
            ):
                runs.append(1)
            runs[-1] *= self.sizes[axis]
            contiguous_stride = self.sizes[axis] * self.strides[axis]
        if len(runs) == 1:
            _guard_predicate(self.strides[axes[0]] == 1)
        elif self.target_shape is not None:
            self._guard_reshape(runs)

    def _guard_reshape(self, runs: list[Any]) -> None:
        """Guards on whether the target shape splits at the ends of the contiguous `runs`."""
        sizes = [size for size in self.target_shape if not _guard_predicate(size == 1)]
        for run in runs:
            count = sizes.pop() if sizes else 1
            while sizes and not _guard_predicate(count == run) and _guard_predicate(count < run):
                count *= sizes.pop()
            if not _guard_predicate(count == run):
                return


class _CopyTracker:
    """The conditional copies and the mutated storages of one trace."""

    def __init__(self) -> None:
        """Creates a tracker with no copies and no mutated storages."""
        self.expects_copy = False
        """Whether a view has been ruled out without proof since the last operator."""
        self.is_suspended = False
        """Set inside a fake kernel and once Dynamo is done: those calls are not the program's."""
        self.copies_by_storage: dict[StorageWeakRef, list[_ConditionalCopy]] = defaultdict(list)
        self.written: set[StorageWeakRef] = set()

    def add_copy(self, copy: _ConditionalCopy) -> None:
        """Records `copy` under the storages of its source and its result."""
        for storage in copy.storages:
            self.copies_by_storage[storage].append(copy)

    def find_linked_storages(self, storage: StorageWeakRef) -> list[StorageWeakRef]:
        """Returns `storage` and every storage that may be the same one in eager."""
        found = [storage]
        for member in found:
            for copy in self.copies_by_storage.get(member, ()):
                found += [other for other in copy.storages if other not in found]
        return found

    def guard_copies(self, storage: StorageWeakRef) -> None:
        """Guards on the layout of each copy that is linked to `storage`, and removes it."""
        for member in self.find_linked_storages(storage):
            for copy in self.copies_by_storage.pop(member, ()):
                copy.guard_layout()


_trackers: WeakKeyDictionary[Any, _CopyTracker] = WeakKeyDictionary()


def _guard_predicate(predicate: Any) -> bool:
    """Returns the value of `predicate` under a guard; False if it depends on data.

    `guard_or_false` alone would add no guard under `backed_size_oblivious`.
    """
    is_hinted = isinstance(predicate, torch.SymBool) and predicate.node.hint is not None
    return bool(predicate) if is_hinted else guard_or_false(predicate)


def _get_storage(tensor: Any) -> StorageWeakRef:
    """Returns a weak reference to the storage of `tensor`."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _find_storages(values: Any) -> list[StorageWeakRef]:
    """Returns the storages of the strided fake tensors in the pytree `values`."""
    found = []
    for value in tree_leaves(values):
        if isinstance(value, FakeTensor):
            found += [_get_storage(value)] if value.layout is torch.strided else []
        elif hasattr(value, "__tensor_flatten__"):
            found += _find_storages(
                [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            )
    return found


def _get_tracker(env: Any) -> _CopyTracker:
    """Returns the copy tracker of the ShapeEnv `env`, which it creates on first use."""
    if (tracker := _trackers.get(env)) is None:
        tracker = _trackers[env] = _CopyTracker()
    return tracker


def save_conditional_copies(env: Any) -> Callable[[], None]:
    """Returns a function that restores the conditional copies that `env` has now."""
    copies = _get_tracker(env).copies_by_storage
    saved = {storage: list(entries) for storage, entries in copies.items()}

    def restore_copies() -> None:
        """Discards the later copies, and the guards on the saved ones."""
        copies.clear()
        copies.update({storage: list(entries) for storage, entries in saved.items()})

    return restore_copies


def _guard_copies(env: Any, storages: list[StorageWeakRef]) -> None:
    """Guards on the layout behind each copy in `env` that may share one of `storages` in eager."""
    if (tracker := _trackers.get(env)) is not None and tracker.copies_by_storage:
        adapter = get_adapter(env)
        # torch suppresses guards while it builds a fake input, by calls that look like writes.
        if (adapter is None or not adapter.is_lowering) and not env._suppress_guards_tls():
            for storage in storages:
                tracker.guard_copies(storage)


def _guard_inspected_tensor(example: Any) -> None:
    """Guards on the copies behind the fake tensor `example`, whose identity is inspected."""
    if (mode := maybe_get_fake_mode(example)) is not None and mode.shape_env is not None:
        _guard_copies(mode.shape_env, _find_storages(example))


def _find_triton_storages(module: Any) -> list[StorageWeakRef]:
    """Returns the storages that `module` passes to user Triton kernels, which may write to them."""
    operands = [
        operand.meta.get("example_value")
        for submodule in module.modules()
        if isinstance(submodule, torch.fx.GraphModule)
        for node in submodule.graph.find_nodes(
            op="call_function", target=triton_kernel_wrapper_mutation
        )
        for operand in node.all_input_nodes
    ]
    return _find_storages(operands)


def _guard_aliased_offsets(graph: Any, written: set[StorageWeakRef]) -> None:
    """Guards on the constant offset of each input of `graph` that shares a `written` storage.

    AOTAutograd rebuilds such inputs as views of one base at the traced offsets, and Dynamo guards
    only a symbolic offset.
    """
    inputs_by_storage = defaultdict(list)
    for node in graph.find_nodes(op="placeholder") if written else ():
        tensor, source = node.meta.get("example_value"), node.meta["grapharg"].source
        if isinstance(tensor, FakeTensor) and source is not None:
            for storage in written.intersection(_find_storages(tensor)):
                inputs_by_storage[storage].append((tensor, source))
    for aliases in inputs_by_storage.values():
        for tensor, source in aliases if len(aliases) > 1 else ():
            if type(tensor.storage_offset()) is int:
                offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def _expect_copy(env: Any) -> None:
    """Marks the next `clone` in `env` as conditional, because a rule has excluded a view."""
    _get_tracker(env).expects_copy = True


def register_patches(patches: PatchSet) -> None:
    """Adds the tracking of conditional copies, and its guards, to `patches`."""
    enable_rules(patches, rules.VIEW_OR_COPY, on_answer=_expect_copy)
    original_dispatch = patches.original(FakeTensorMode, "dispatch")
    patches.require(ShapeEnv, "_suppress_guards_tls")
    original_compile = patches.original(OutputGraph, "call_user_compiler")

    @patches.replace(FakeTensorMode)
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Returns the result of `func`; records its conditional copy, or guards on observed ones.

        `types`, `args` and `kwargs` are as in torch's original.
        """
        if self.shape_env is None or not isinstance(func, torch._ops.OpOverload):
            return original_dispatch(self, func, types, args, kwargs)
        tracker = _get_tracker(self.shape_env)
        if tracker.is_suspended:
            return original_dispatch(self, func, types, args, kwargs)
        if func._schema.is_mutable and func.namespace != "prims":
            written = _find_storages(get_mutated_arguments(func, args, kwargs or {}))
            tracker.written.update(written)
            _guard_copies(self.shape_env, written)
        elif tracker.copies_by_storage and func in _STORAGE_READERS:
            _guard_copies(self.shape_env, _find_storages(args))
        is_conditional = (
            tracker.expects_copy and func is aten.clone.default
        ) or func in _VIEW_OR_COPY
        tracker.is_suspended = True
        try:
            result = original_dispatch(self, func, types, args, kwargs)
        finally:
            tracker.is_suspended = False
        if isinstance(result, FakeTensor):
            tracker.expects_copy = False
            if (
                is_conditional
                and result.layout is torch.strided
                and _get_storage(result) != _get_storage(args[0])
            ):
                tracker.add_copy(
                    _ConditionalCopy(args[0], result, (kwargs or {}).get("memory_format"))
                )
            if func in _RESHAPING and result.layout is torch.strided:
                for copy in tracker.copies_by_storage.get(_get_storage(result), ()):
                    if copy.storages[1] == _get_storage(result):
                        copy.target_shape = result.shape
                        if not is_exporting(self.shape_env):
                            guard_permuted_views(copy.sizes, copy.strides, result.shape)
        return result

    @patches.replace(OutputGraph)
    def call_user_compiler(self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the compiled `gm`, after guarding on the aliasing of its inputs and outputs.

        `args` and `kwargs` are as in torch's original.
        """
        if (tracker := _trackers.get(self.shape_env)) is not None:
            tracker.written.update(storages := _find_triton_storages(gm))
            _guard_copies(self.shape_env, storages)
            boundary_nodes = [
                *gm.graph.find_nodes(op="placeholder"),
                *gm.graph.output_node().all_input_nodes,
            ]
            visible = dict.fromkeys(
                _find_storages([node.meta.get("example_value") for node in boundary_nodes])
            )
            # An exported graph keeps `reshape` and `contiguous` whole, so they choose at run time.
            if not torch.compiler.is_exporting():
                for storage in visible:
                    if (
                        sum(member in visible for member in tracker.find_linked_storages(storage))
                        > 1
                    ):
                        tracker.guard_copies(storage)
                for node in gm.graph.find_nodes(op="placeholder"):
                    guard_input_format(node.meta.get("example_value"))
                _guard_aliased_offsets(gm.graph, tracker.written)
            tracker.is_suspended = True
        return original_compile(self, gm, *args, **kwargs)

    original_call = patches.original(TensorVariable, "call_method")
    original_getattr = patches.original(TensorVariable, "tp_getattro_impl")
    original_extract = patches.original(builtin, "extract_fake_example_value")

    @patches.replace(TensorVariable)
    def call_method(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of the method `name`; guards on copies if it inspects the storage.

        `tx`, `args` and `kwargs` are as in torch's original.
        """
        if name in _STORAGE_METHODS:
            _guard_inspected_tensor(self.as_proxy().node.meta.get("example_value"))
        elif name == "dim_order":  # ties between strides decide it
            for size in self.as_proxy().node.meta["example_value"].shape:
                _guard_predicate(size == 1)
        return original_call(self, tx, name, *args, **kwargs)

    @patches.replace(TensorVariable)
    def tp_getattro_impl(self: Any, tx: Any, name: str) -> Any:
        """Returns the attribute `name`; guards on the tensor's copies if that is its base.

        `tx` is as in torch's original.
        """
        if name == "_base":
            _guard_inspected_tensor(self.as_proxy().node.meta.get("example_value"))
        return original_getattr(self, tx, name)

    def extract_compared_value(node: Any, required: bool = True) -> Any:
        """Returns the fake tensor of `node`, an operand of `is`, and guards on its copies.

        `required` is as in torch's original.
        """
        _guard_inspected_tensor(example := original_extract(node, required))
        return example

    # Its only caller there is the handler of `is`, which Dynamo caches as a bound method.
    patches.set(builtin, "extract_fake_example_value", extract_compared_value, everywhere=False)
