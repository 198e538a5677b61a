"""Creates calls, and replaces values and symbols in nodes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.torch.exporter.ir.nodes import Block, Call, Check, Loop, Node, Shape, Value

aten: Any = torch.ops.aten
_FLAG_SETTERS = ("aten::detach_", "aten::requires_grad_")


@dataclass(frozen=True)
class TensorType:
    """The `example` of a value that no trace has computed."""

    dtype: torch.dtype
    device: torch.device


def create_call(target: Any, args: Any, result: Value | None, **kwargs: Any) -> Call:
    """Returns `result = target(*args, **kwargs)`, which is a view if the schema says so.

    With no `result`, it is a write to `args[0]`.
    """
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    call = Call(target=target, leaves=leaves, structure=structure)
    if result is None:
        call.written = [0]
    else:
        call.results, call.aliases = [result], [(0, 0)] if target.is_view else []
    return call


def create_filled(shape: Shape, fill: Any, like: Any) -> Call:
    """Returns a call that fills a tensor of `shape`, with the dtype and device of `like`."""
    options = {"dtype": like.dtype, "device": like.device}
    return create_call(aten.full.default, (list(shape), fill), Value(like, shape), **options)


def create_scalar(value: Expr) -> Call:
    """Returns a call that stores the integer `value` in a tensor with no dimensions."""
    return create_filled((), value, TensorType(torch.int64, torch.device("cpu")))


@dataclass
class Substitution:
    """Replacements for values and symbols."""

    values: dict[Value, Any] = field(default_factory=dict)
    symbols: dict[Expr, Expr] = field(default_factory=dict)

    def replace_argument(self, argument: Any) -> Any:
        """Returns the replacement of `argument`, which is a value, an expression or a constant."""
        if isinstance(argument, Expr) and self.symbols:
            return argument.substitute(self.symbols)
        return self.values.get(argument, argument) if isinstance(argument, Value) else argument

    def replace_in_shapes(self, values: Iterable[Value]) -> None:
        """Replaces the symbols in the shape of each of `values`."""
        for value in values if self.symbols else ():
            if value.shape is not None:
                value.shape = tuple(map(self.replace_argument, value.shape))

    def replace_in_nodes(self, nodes: Iterable[Node]) -> None:
        """Replaces the uses in `nodes` and in their blocks."""
        replace = self.replace_argument
        for node in nodes:
            self.replace_in_shapes(node.results)
            if isinstance(node, Call):
                node.leaves = list(map(replace, node.leaves))
            elif isinstance(node, Check):
                node.predicate = replace(node.predicate)
            elif isinstance(node, Loop):
                self.replace_in_shapes(node.carries)
                node.trip_count, node.initial = (
                    replace(node.trip_count),
                    [*map(replace, node.initial)],
                )
            merged = getattr(node, "merged", None)
            for block in node.blocks + ([merged] if merged else []):
                self.replace_in_block(block)

    def replace_in_block(self, block: Block) -> None:
        """Replaces the uses in `block`."""
        self.replace_in_nodes(block.nodes)
        block.results = list(map(self.replace_argument, block.results))
        block.condition = self.replace_argument(block.condition)

    def map_results(self, old: Node, new: Node) -> bool:
        """Maps what `old` defines to what `new` does. Returns False if their forms differ."""
        forms = [
            (
                type(n),
                getattr(n, "target", None),
                [v.kind for v in n.results],
                [*n.bindings.values()],
            )
            for n in (old, new)
        ]
        if forms[0] != forms[1]:
            return False
        self.values.update(zip(old.results, new.results))
        self.symbols.update(zip(old.bindings, new.bindings))
        return True


def is_metadata_mutation(target: Any) -> bool:
    """Returns whether the operator `target` changes its operand's shape or flags, and no data."""
    schema = getattr(target, "_schema", None)
    return schema is not None and (
        torch.Tag.inplace_view in target.tags or schema.name in _FLAG_SETTERS
    )
