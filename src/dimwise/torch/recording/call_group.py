"""The recorded calls of one module that have one input structure, and so need one program."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from dimwise.expr.symbols import symbol
from dimwise.torch.domain.call_template import ArgumentBinder, CallTemplate, Convention
from dimwise.torch.domain.flat_module import FlatCall
from dimwise.torch.domain.input_generation import resize_input
from dimwise.torch.domain.memory_layout import MemoryLayout, read_memory_layout
from dimwise.torch.domain.object_tree import FlatTree, Node
from dimwise.torch.recording.aliasing import find_overlaps
from dimwise.torch.recording.declaration import Axis, Declaration
from dimwise.torch.recording.inference import Overrides, infer_declaration
from dimwise.torch.recording.size_table import Row, SizeTable

MAX_VARIANT_COUNT = 32


class TorchModes(NamedTuple):
    """The global modes of torch during a call."""

    is_grad_enabled: bool
    is_inference: bool
    autocast_dtypes: tuple[tuple[str, torch.dtype], ...]

    @contextmanager
    def enter_modes(self) -> Iterator[None]:
        """Sets these modes within the block."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device_type, dtype in self.autocast_dtypes:
                stack.enter_context(torch.autocast(device_type, dtype))
            yield


class CallVariant(NamedTuple):
    """What `torch.compile` guards on in a call, and an exported program does not."""

    convention: Convention
    modes: TorchModes
    layouts: tuple[MemoryLayout | None, ...]
    """For each tensor; None if it has no strides that `MemoryLayout` can describe."""


def read_autocast_dtypes(tensors: Iterable[torch.Tensor]) -> tuple[tuple[str, torch.dtype], ...]:
    """Returns the dtype of each enabled autocast mode of the CPU and the devices of `tensors`."""
    device_types = sorted({"cpu", *(tensor.device.type for tensor in tensors)})
    return tuple(
        (name, torch.get_autocast_dtype(name))
        for name in device_types
        if torch.amp.is_autocast_available(name) and torch.is_autocast_enabled(name)
    )


def _read_variant(convention: Convention, tensors: list[torch.Tensor]) -> CallVariant:
    """Returns the variant of the current call, which passes `tensors` with `convention`."""
    autocast_dtypes = read_autocast_dtypes(tensors)
    modes = TorchModes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtypes)
    return CallVariant(convention, modes, tuple(map(read_memory_layout, tensors)))


def read_sizes(leaves: Sequence[Any]) -> Row:
    """Returns the shapes of the tensors in `leaves`, and its integers, in order."""
    return tuple(n for leaf in leaves for n in ((leaf,) if type(leaf) is int else leaf.shape))


def _is_optional_tensor(node: Node) -> bool:
    """Returns whether `node` is a whole argument that is a tensor or is None."""
    is_argument = node.path.isidentifier()
    return is_argument and (node.role == "tensor" or node.kind is type(None))


class CallGroup:
    """The sizes of the calls, one of them as an example, and what the caller has set."""

    def __init__(
        self, name: str, module: torch.nn.Module, binder: ArgumentBinder, tree: FlatTree
    ) -> None:
        """Creates the group `name`, for calls of `module` that `binder` binds like `tree`."""
        self.name, self.module, self.binder, self.structure = name, module, binder, tree.structure
        self._leaf_nodes = [node for node in tree.structure if node.is_leaf]
        self._leaf_axes = [
            [Axis(node.path, dim) for dim in (range(node.detail[1]) if node.detail else [None])]
            for node in self._leaf_nodes
        ]
        self.axes = [axis for axes in self._leaf_axes for axis in axes]
        self._required_nodes = [n for n in tree.structure if not _is_optional_tensor(n)]
        self.peers = [self]
        """The groups that differ from this one only in the optional tensors that they pass."""
        self.call_count = 0
        self.variants: dict[CallVariant, None] = {}
        self.overlaps: dict[str, str] = {}
        """By path, another input that shared memory with that one in some call."""
        self.overrides = Overrides()
        self._sizes = SizeTable()

    def is_peer(self, other: CallGroup) -> bool:
        """Returns whether `other` differs from this group only by passing or omitting tensors."""
        tensors = {node.path: node for node in self._leaf_nodes}
        is_consistent = all(tensors.get(node.path, node) == node for node in other._leaf_nodes)
        return is_consistent and self._required_nodes == other._required_nodes

    def add_call(self, leaves: list[Any], convention: Convention) -> None:
        """Records a call with `leaves` and `convention`, before it runs.

        The example is a copy of the smallest call among those with the fewest sizes below 2.
        """
        row, tensors = read_sizes(leaves), list(filter(torch.is_tensor, leaves))
        variant = _read_variant(convention, tensors)
        score = sum(size < 2 for size in row), sum(tensor.numel() for tensor in tensors)
        if not self.call_count or score < self._example_score:
            with torch.inference_mode(False):
                self._example: list[Any] = [
                    x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
                    for x in leaves
                ]
            self._example_score: tuple[int, int] = score
            self.example_variant = variant
        self.call_count += 1
        self.overlaps |= find_overlaps(zip((node.path for node in self._leaf_nodes), leaves))
        self._sizes.add_row(row)
        if len(self.variants) <= MAX_VARIANT_COUNT:
            self.variants[variant] = None

    def infer_declaration(self) -> Declaration:
        """Returns the sizes and constraints that the calls of this group and its peers support."""
        groups = [self, *(group for group in self.peers if group is not self)]
        rows = [dict(zip(group.axes, row)) for group in groups for row in group._sizes.rows]
        columns = {axis: tuple(row.get(axis) for row in rows) for axis in self.axes}
        return infer_declaration(columns, self.overrides)

    def get_example_size(self, axis: Axis) -> int:
        """Returns the size of `axis` in the example."""
        return read_sizes(self._example)[self.axes.index(axis)]

    def enter_example_modes(self) -> AbstractContextManager[None]:
        """Returns a context manager with the grad mode and the autocast state of the example."""
        return self.example_variant.modes._replace(is_inference=False).enter_modes()

    def create_flat_call(
        self, make_inputs: Callable[..., Any] | None = None, *, is_resized: bool = False
    ) -> FlatCall:
        """Returns the example and the declaration in flat form, with `make_inputs` if given.

        With `is_resized`, the example has the sizes of another recorded call, if there is one.
        """
        declaration, row = self.infer_declaration(), read_sizes(self._example)
        if is_resized:
            row = next((other for other in reversed(self._sizes.rows) if other != row), row)
        point = declaration.find_nearest_point(dict(zip(self.axes, row)))
        names, ranges = declaration.size_names, declaration.ranges
        dims = {n: Dim(n, min=low, max=high) for n, (low, high) in ranges.items() if low != high}
        leaves, specs = [], {}
        for node, axes, leaf in zip(self._leaf_nodes, self._leaf_axes, self._example):
            sizes = [point[names[a]] if a in names else declaration.static_sizes[a] for a in axes]
            spec = {axis.dim: dims[names[axis]] for axis in axes if names.get(axis) in dims}
            is_tensor = node.role == "tensor"
            leaves.append(resize_input(leaf, sizes) if is_tensor else sizes[0])
            if spec:
                specs[node.path] = spec if is_tensor else spec[None]
        template = CallTemplate(
            self.binder, self.example_variant.convention, self.structure, leaves, specs
        )
        constants = {symbol(name): value for name, value in point.items() if name not in dims}
        constraints = [p.substitute(constants) for p in declaration.list_predicates()]
        return FlatCall(self.module, template, leaves, specs, constraints, make_inputs)

    def __str__(self) -> str:
        """Returns the name, each input with its sizes, the ranges and the constraints."""
        declaration = self.infer_declaration()
        sizes: dict[Axis, Any] = {**declaration.static_sizes, **declaration.size_names}
        entries: dict[str, dict[str, list[str]]] = {}
        for node, axes in zip(self._leaf_nodes, self._leaf_axes):
            text = ", ".join(str(sizes[axis]) for axis in axes)
            if node.role == "tensor":
                text = f"{str(node.detail[0]).removeprefix('torch.')}[{text}]"
            pattern = re.sub(r"\[\d+\]", "[*]", node.path)
            entries.setdefault(pattern, {}).setdefault(text, []).append(node.path)
        count = f"{self.call_count} call{'s' * (self.call_count > 1)}"
        lines = [f"{self.name}: {count} of {type(self.module).__name__}"]
        for pattern, paths_by_text in entries.items():
            for text, (path, *others) in paths_by_text.items():
                if others:
                    path = pattern if len(paths_by_text) == 1 else f"{path} and {len(others)} more"
                lines.append(f"{path}: {text}")
        lines.append(", ".join(map(declaration.format_range, declaration.ranges)) or "all static")
        lines += [f"{name} == {value}" for name, value in declaration.constraints]
        return "\n  ".join(lines)
