"""Prints the IR as indented text, for logs and tests."""

import re
from collections.abc import Iterator
from typing import Any

from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.torch.exporter.ir.nodes import Block, Call, Check, Conditional, Loop, Node, Value


class _Text(str):
    """A string that prints without quotes inside a list."""

    __slots__ = ()
    __repr__ = str.__str__


class _Printer:
    """Numbers the values in the order of their appearance."""

    def __init__(self, inputs: dict[Value, str]) -> None:
        """Starts with the names of `inputs`."""
        self._names, self._input_count = dict(inputs), len(inputs)

    def format_argument(self, argument: Any) -> Any:
        """Returns the text of a value or expression `argument`, and a constant as it is."""
        if isinstance(argument, Value):
            return _Text(
                self._names.setdefault(argument, f"%{len(self._names) - self._input_count}")
            )
        return _Text(argument) if isinstance(argument, Expr) else argument

    def format_list(self, arguments: Any) -> str:
        """Returns `arguments`, separated by commas."""
        return ", ".join(repr(self.format_argument(argument)) for argument in arguments)

    def format_results(self, node: Node) -> str:
        """Returns the left side of the assignment that `node` makes."""
        scalars = {b.result_index: str(s) for s, b in node.bindings.items() if b.dim is None}
        texts = [
            scalars.get(index)
            or self.format_argument(v)
            + ("" if v.shape is None else f"[{self.format_list(v.shape)}]")
            for index, v in enumerate(node.results)
        ]
        return ", ".join(texts) + " = " * bool(texts)

    def iterate_lines(self, block: Block, indent: str, keyword: str = "yield") -> Iterator[str]:
        """Yields the lines of `block` with `indent`, and its results after `keyword`."""
        for node in block.nodes:
            start = indent + self.format_results(node)
            if isinstance(node, Call):
                args, kwargs = pytree.tree_unflatten(
                    map(self.format_argument, node.leaves), node.structure
                )
                texts = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
                name = getattr(node.target, "__name__", "").removesuffix(".default")
                yield f"{start}{name}({', '.join(texts)})"
            elif isinstance(node, Check):
                yield f"{start}check {node.predicate}"
            elif isinstance(node, Conditional):
                yield f"{start}conditional:"
                arms = [(f"if {arm.condition}", arm) for arm in node.arms]
                for title, arm in arms + ([("merged", node.merged)] if node.merged else []):
                    yield f"{indent}  {title}:"
                    yield from self.iterate_lines(arm, indent + "    ")
            elif isinstance(node, Loop):
                carries = (
                    f"({self.format_list(node.carries)}) from ({self.format_list(node.initial)})"
                )
                kind = (
                    f"repeat while {node.body.condition}"
                    if node.trip_count is None
                    else f"loop {node.index} < {node.trip_count}"
                )
                yield f"{start}{kind}, carrying {carries}:"
                yield from self.iterate_lines(node.body, indent + "  ")
        yield f"{indent}{keyword} {self.format_list(block.results)}".rstrip()


def format_block(block: Block, inputs: dict[Value, str]) -> str:
    """Returns the text of `block`, with the names in `inputs`. Symbols are numbered from 0."""
    text = "\n".join(_Printer(inputs).iterate_lines(block, "", "return"))
    numbers: dict[str, int] = {}
    return re.sub(
        r"\b_([a-z])\d{6,}", lambda m: f"{m[1]}{numbers.setdefault(m[0], len(numbers))}", text
    )
