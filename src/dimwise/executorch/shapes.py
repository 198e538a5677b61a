"""Replaces each symbolic dim with its upper bound."""

from typing import Any

from executorch.exir.tensor import TensorSpec
from torch._guards import detect_fake_mode
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.utils import _pytree as pytree

from dimwise.errors import InputError
from dimwise.executorch.dims import DimBounds
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.facts import get_declared_ranges


def _require_declared_inputs(module: GraphModule) -> None:
    """Raises `InputError` if lowering specialized a named `Dim` of an input of `module`.

    Export rejects the specialization of a named `Dim`, so only lowering can have caused it.
    """
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    env: Any = getattr(detect_fake_mode(values), "shape_env", None)
    for symbol, (lower, upper) in get_declared_ranges(env).items() if env else ():
        if lower != upper and (value := env.replace(symbol)).is_number and (upper or 3) > 2:
            source = tables.get_sources(env, symbol)[0].name
            location = tables.get_replacement_location(env, symbol)
            raise InputError(
                f"lowering has fixed {tables.get_dim_names(env).get(source, source)} at "
                f"{value}, although it was declared to vary, at {location}"
            )


class UpperBoundShapePass(PassBase):
    """A `sym_shape_eval_pass` for which a dim with no maximum is an error."""

    def call(self, graph_module: GraphModule) -> PassResult:
        """Replaces each size and stride in the specs of `graph_module` with its upper bound."""
        _require_declared_inputs(graph_module)
        bounds = DimBounds(graph_module.graph)
        for module in graph_module.modules():
            if not isinstance(module, GraphModule):
                continue
            for node in module.graph.nodes:
                for spec in pytree.tree_leaves(node.meta.get("spec")):
                    if isinstance(spec, TensorSpec):
                        spec.shape = [
                            bounds.compute_upper_bound([dim], node.name) for dim in spec.shape
                        ]
                        spec.stride = [
                            bounds.compute_upper_bound([stride], node.name)
                            for stride in spec.stride
                        ]
        return PassResult(graph_module, modified=True)
