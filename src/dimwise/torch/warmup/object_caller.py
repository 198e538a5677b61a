"""Calls a compiled function with objects and strides like those of real calls."""

from collections.abc import Sequence
from typing import Any

import torch

import dimwise as dw
from dimwise.expr.operators import as_expr
from dimwise.torch.domain.call_template import CallTemplate, Convention
from dimwise.torch.domain.memory_layout import MemoryLayout
from dimwise.torch.domain.object_tree import FlatTree, build_tree
from dimwise.torch.domain.shape_spec import DynamicAxis, DynamicShapeSpec
from dimwise.torch.warmup.dynamo_guards import (
    InputExpressions,
    InputInteger,
    TensorExpressions,
    get_shape_expressions,
)


class ObjectCaller:
    """A function of the flat inputs of a template, and of a last integer, the gap.

    The gap is the number of elements by which each sliced dimension is longer in its storage.
    """

    def __init__(
        self,
        compiled: Any,
        template: CallTemplate,
        convention: Convention,
        layouts: Sequence[MemoryLayout],
    ) -> None:
        """Prepares to call `compiled` with `template`, `convention` and the tensors' `layouts`."""
        self._compiled, self._template, self._convention = compiled, template, convention
        nodes = [template.leaf_nodes[index] for index in template.input_indices]
        tensor_indices = [index for index, node in enumerate(nodes) if node.role == "tensor"]
        self._layouts = dict(zip(tensor_indices, layouts, strict=True))

    def __call__(self, *inputs: Any) -> None:
        """Calls the compiled function with new objects that hold `inputs`."""
        *values, gap = inputs
        if not torch.compiler.is_exporting():
            for index, layout in self._layouts.items():
                values[index] = layout.copy_tensor(values[index], gap)
        with self._template.enter_arguments(values) as arguments:
            self._values, self._tree = values, FlatTree(arguments)
            self._snapshot = FlatTree(arguments, self._tree)
            args, kwargs = self._template.binder.build_call(arguments, self._convention)
            self._compiled(*args, **kwargs)

    def describe_inputs(self, spec: DynamicShapeSpec) -> InputExpressions:
        """Returns the inputs of the last call in terms of the sizes of `spec`.

        It also restores the objects of that call, as guards refer to their contents on entry. Each
        integer in them becomes an `InputInteger`, so that equal ones can be told apart.
        """
        paths = self._template.input_paths
        integers = {
            path: spec.axes[DynamicAxis(index, None)]
            for index, path in enumerate(paths)
            if DynamicAxis(index, None) in spec.axes
        }
        nodes = (node for node in self._snapshot.structure if node.is_leaf)
        leaves = [
            InputInteger(x, integers.get(node.path, as_expr(x))) if node.kind is int else x
            for node, x in zip(nodes, self._snapshot.leaves)
        ]
        build_tree(self._snapshot.structure, leaves, self._tree.objects)
        gap, tensors = spec.axes.get(DynamicAxis(len(paths), None), 0), {}
        for index, layout in self._layouts.items():
            shape = get_shape_expressions(spec, index, self._values[index])
            strides = layout.compute_strides(shape, gap, dw.max)
            offset = as_expr(layout.compute_offset(strides, gap))
            expressions = TensorExpressions(shape, list(map(as_expr, strides)), offset)
            tensors[id(self._values[index])] = expressions
        prefixes = tuple(f"{path}{suffix}" for path in self._tree.objects for suffix in ".[")
        untagged = [e for path, e in integers.items() if not path.startswith(prefixes)]
        return InputExpressions(tensors, untagged)
