"""Restates a declared call as a flat one, if its inputs include objects that are no pytrees.

The entry of `dynamic_shapes` for an object is a dict by attribute name, in which a missing
attribute is static. A flat input may also be declared by its own name, such as `cache_keys`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._library.opaque_object import is_custom_class_obj
from torch.export import AdditionalInputs, ShapesCollection
from torch.fx.experimental.dynamic_spec import ParamsSpec, ShapesSpec
from torch.utils import _pytree as pytree

from dimwise import InputError
from dimwise.torch.domain.call_template import ArgumentBinder, CallTemplate, Convention
from dimwise.torch.domain.flat_module import FlatCall
from dimwise.torch.domain.object_tree import FlatTree, Node, Structure, get_builtin_base
from dimwise.torch.domain.size_constraints import Constraints, list_constraints
from dimwise.torch.domain.structured_specs import translate_shapes_spec


def has_object_inputs(args: Any, kwargs: Any) -> bool:
    """Returns whether the tuple `args` or `kwargs` holds an object that torch cannot flatten."""
    leaves = pytree.tree_leaves((args, dict(kwargs or {}))) if isinstance(args, tuple) else ()
    kinds: set[type] = {type(leaf) for leaf in leaves if not is_custom_class_obj(leaf)}
    return any(get_builtin_base(k) and k.__module__.partition(".")[0] != "torch" for k in kinds)


def _nest_nodes(node: Node, nodes: Iterator[Node], convert: Callable[[Node], Any]) -> Any:
    """Returns `convert(node)`, or for a container a dict of its children, taken from `nodes`."""
    if node.role != "container":
        return convert(node)
    keys = [*node.detail.keys, *node.detail.attributes]
    children = [_nest_nodes(next(nodes), nodes, convert) for _ in keys]
    nested: dict[Any, Any] = {}
    for key, child in zip(keys, children):
        nested.setdefault(key, child)  # an attribute may repeat an item
    return nested


def _nest_structure(structure: Structure, convert: Callable[[Node], Any]) -> dict[Any, Any]:
    """Returns `structure` as nested dicts, with each other node replaced by `convert(node)`."""
    nodes = iter(structure)
    return {node.path: _nest_nodes(node, nodes, convert) for node in nodes}


def _match_specs(nested: Any, spec: Any, label: str) -> Iterator[tuple[Node, Any]]:
    """Yields the nodes of `nested`, which is called `label`, with their entries of `spec`."""
    if spec is None:
        return
    if isinstance(nested, Node):
        yield nested, spec
        return
    if isinstance(spec, (list, tuple)) and len(spec) <= len(nested):
        spec = dict(zip(nested, spec))
    if not isinstance(spec, Mapping) or not spec.keys() <= nested.keys():
        raise InputError(
            f"the entry of dynamic_shapes for {label} must be a dict with keys among "
            f"{list(nested)}, not {spec}"
        )
    for key, child_spec in spec.items():
        yield from _match_specs(nested[key], child_spec, f"{label}[{key!r}]")


def _read_specs(tree: FlatTree, dynamic_shapes: Any, all_inputs: CallTemplate) -> dict[str, Any]:
    """Returns the entry of `dynamic_shapes` for each leaf of `tree` that has one, by path.

    `all_inputs` has every leaf as an input, and so gives their flat names.
    """
    nested = dict(zip(all_inputs.input_names, all_inputs.leaf_nodes))
    arguments = _nest_structure(tree.structure, lambda node: node)
    if isinstance(dynamic_shapes, dict):
        nested, dynamic_shapes = nested | arguments, dict(dynamic_shapes)
    else:
        nested = arguments
    specs = {}
    for node, spec in _match_specs(nested, dynamic_shapes, "the inputs"):
        if node.role == "constant":
            raise InputError(f"{node.path} is a constant, but dynamic_shapes has {spec} for it")
        specs[node.detail if node.role == "reference" else node.path] = spec
    return specs


def flatten_declared_call(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any = None,
    constraints: Constraints = (),
    make_inputs: Callable[..., Any] | None = None,
) -> FlatCall:
    """Returns the flat form of the call of `model` with `args` and `kwargs`.

    `dynamic_shapes`, `constraints` and `make_inputs` are as in `export`.
    """
    binder, convention = ArgumentBinder(model), Convention(len(args), tuple(kwargs or ()))
    tree = binder.flatten_example(binder.bind_arguments(args, kwargs or {}))
    leaves = dict(zip((node.path for node in tree.structure if node.is_leaf), tree.leaves))
    if isinstance(dynamic_shapes, AdditionalInputs):
        raise InputError("AdditionalInputs needs pytree inputs; record_calls takes any object")
    if isinstance(dynamic_shapes, (ShapesSpec, ParamsSpec)):
        nested = _nest_structure(tree.structure, lambda node: leaves.get(node.path))
        dynamic_shapes, implied = translate_shapes_spec(dynamic_shapes, model, nested)
        constraints = [*implied, *list_constraints(constraints)]
    if type(dynamic_shapes) is ShapesCollection:
        specs = {
            path: dynamic_shapes[x] or None for path, x in leaves.items() if torch.is_tensor(x)
        }
    else:
        all_inputs = CallTemplate(binder, convention, tree.structure, tree.leaves, leaves)
        specs = _read_specs(tree, dynamic_shapes, all_inputs)
    template = CallTemplate(binder, convention, tree.structure, tree.leaves, specs)
    return FlatCall(model, template, tree.leaves, specs, constraints, make_inputs)
