"""Checks the invariants of the IR."""

from collections.abc import Iterable
from typing import Any

from dimwise import DimwiseError, Expr
from dimwise.torch.exporter.ir.nodes import Block, Conditional, Loop, Value


class InvalidProgramError(DimwiseError):
    """The IR breaks an invariant, so no program can be built from it."""


def _verify_uses(arguments: Iterable[Any], defined: set[Any], user: str) -> None:
    """Raises unless each value and symbol in `arguments`, which `user` reads, is in `defined`."""
    for argument in arguments:
        if isinstance(argument, Value) and argument not in defined:
            raise InvalidProgramError(f"{user} reads a tensor from a branch or loop that has ended")
        for symbol in argument.free_symbols if isinstance(argument, Expr) else ():
            if symbol not in defined:
                raise InvalidProgramError(
                    f"{user} reads a size from a branch or loop that has ended"
                )


def _verify_kinds(actual: list[Any], expected: list[Value], user: str) -> None:
    """Raises unless the values `actual` of `user` have the dtypes and ranks of `expected`."""
    if [value.kind for value in actual] != [value.kind for value in expected]:
        raise InvalidProgramError(f"{user} passes tensors of another dtype, device or rank")


def verify_block(block: Block, inputs: Iterable[Any]) -> None:
    """Raises `InvalidProgramError` unless `block` is well formed, given `inputs`.

    Each value and symbol is defined once, before its uses and in an enclosing block. Arms and loop
    bodies return what their node declares.
    """
    defined = {*inputs}
    for node in block.nodes:
        name = str(getattr(node, "target", f"a {type(node).__name__.lower()}"))
        _verify_uses(node.arguments, defined, name)
        if isinstance(node, Conditional):
            for arm in node.arms + ([node.merged] if node.merged else []):
                verify_block(arm, defined)
                _verify_kinds(arm.results, node.results, "an arm")
        elif isinstance(node, Loop):
            verify_block(node.body, [*defined, *node.carries, node.index])
            for values in node.initial, node.body.results, node.results:
                _verify_kinds(values[: len(node.carries)], node.carries, "a loop")
        if not defined.isdisjoint([*node.results, *node.bindings]):
            raise InvalidProgramError(f"{name} defines a value twice")
        defined.update(node.results, node.bindings)
        _verify_uses((size for value in node.results for size in value.shape or ()), defined, name)
    _verify_uses([*block.results, block.condition], defined, "a block's result")
