"""Selects the arguments of a Triton kernel whose divisibility lets Triton vectorize.

Declaring every aligned argument would tie the fast version to sizes that do not matter, such as
the batch size. So this estimates Triton's axis analysis on a group of neighbouring lanes. A wrong
estimate costs speed only, because each declaration is proved or checked.
"""

import ast
from collections.abc import Iterable
from enum import Enum, auto

from dimwise.torch.patches.inductor.triton.narrowing import KernelArguments


class _Pattern(Enum):
    """The values of an expression in an aligned group of lanes."""

    ALIGNED = auto()
    """Equal, and a multiple of the group's length."""
    UNIFORM = auto()
    CONTIGUOUS = auto()
    """Consecutive, from a multiple of the group's length."""
    UNKNOWN = auto()


_EQUAL = {_Pattern.ALIGNED, _Pattern.UNIFORM}
_CONTIGUOUS_BY_ALIGNED: dict[type, _Pattern] = {
    **dict.fromkeys([ast.Add, ast.Sub, ast.Mod], _Pattern.CONTIGUOUS),
    **dict.fromkeys([ast.FloorDiv, ast.Lt, ast.GtE], _Pattern.UNIFORM),
}


def _combine_patterns(operator: type, left: _Pattern, right: _Pattern) -> _Pattern:
    """Returns the pattern of `operator` on operands with the patterns `left` and `right`."""
    patterns = {left, right}
    if patterns <= _EQUAL:
        is_sum = operator in (ast.Add, ast.Sub) and patterns == {_Pattern.ALIGNED}
        is_product = operator is ast.Mult and _Pattern.ALIGNED in patterns
        return _Pattern.ALIGNED if is_sum or is_product else _Pattern.UNIFORM
    if patterns == {_Pattern.CONTIGUOUS, _Pattern.ALIGNED}:
        if left is _Pattern.CONTIGUOUS or operator is ast.Add:
            return _CONTIGUOUS_BY_ALIGNED.get(operator, _Pattern.UNKNOWN)
    return _Pattern.UNKNOWN


class _AxisAnalysis:
    """The patterns of a kernel's memory accesses and divisions along one loop."""

    def __init__(self, tree: ast.AST, prefix: str, aligned: Iterable[str], step: int) -> None:
        """Analyses `tree` along the loop `prefix`, with the names `aligned` divisible by `step`."""
        self._index, self._step = f"{prefix}index", step
        self._variables = dict.fromkeys(aligned, _Pattern.ALIGNED)
        self.addresses: dict[ast.AST, _Pattern] = {}
        """The pattern of each load or store. It is unknown if the mask differs between lanes."""
        self.varying_accesses: set[ast.AST] = set()
        self.shared_division_count = 0
        self._evaluate(tree)

    def _evaluate(self, node: ast.AST) -> _Pattern:
        """Returns the pattern of `node`, and records its variables, accesses and divisions."""
        match node:
            case ast.Name(name):
                return self._variables.get(name, _Pattern.UNIFORM)
            case ast.Constant(int(value)):
                return _Pattern.UNIFORM if value % self._step else _Pattern.ALIGNED
            case ast.UnaryOp(ast.USub(), operand):
                return _combine_patterns(ast.Mult, self._evaluate(operand), _Pattern.UNIFORM)
            case ast.Assign([ast.Name(name)], value):
                pattern = _Pattern.CONTIGUOUS if name == self._index else self._evaluate(value)
                self._variables[name] = pattern
                return pattern
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                first, second = self._evaluate(left), self._evaluate(right)
                pattern = _combine_patterns(type(operator), first, second)
                if isinstance(operator, ast.FloorDiv | ast.Mod) and first not in _EQUAL:
                    self.shared_division_count += pattern is not _Pattern.UNKNOWN
                return pattern
            case (
                ast.Call(ast.Attribute(value, "to"))
                | ast.Call(ast.Attribute(_, "broadcast_to"), [value, _])
                | ast.Call(ast.Attribute(_, "full"), [_, value, _])
            ):
                return self._evaluate(value)
            case ast.Call(ast.Attribute(_, "load" | "store"), [address, *_, mask]):
                pattern = self._evaluate(address)
                if pattern not in _EQUAL:
                    self.varying_accesses.add(node)
                if self._evaluate(mask) not in _EQUAL:
                    pattern = _Pattern.UNKNOWN
                self.addresses[node] = _Pattern.UNIFORM if pattern in _EQUAL else pattern
                return _Pattern.UNIFORM if pattern in _EQUAL else _Pattern.UNKNOWN
        patterns = {*map(self._evaluate, ast.iter_child_nodes(node))}
        return _Pattern.UNIFORM if patterns <= _EQUAL else _Pattern.UNKNOWN


def select_aligned_arguments(
    body: str, arguments: KernelArguments, proved: frozenset[str], traced: frozenset[str], step: int
) -> frozenset[str]:
    """Returns a minimal subset of `traced` that vectorizes the kernel `body` as well as all do.

    `proved` names the `arguments` that are always multiples of `step`, and `traced` those that are
    at the traced sizes.
    """
    tree = ast.parse(body)

    def analyse_axis(prefix: str, names: frozenset[str]) -> _AxisAnalysis:
        """Returns the analysis along the loop `prefix`, if `names` are aligned too."""
        return _AxisAnalysis(tree, prefix, arguments.pointers | proved | names, step)

    best = {prefix: analyse_axis(prefix, traced) for prefix in arguments.loop_prefixes}
    # An access that is broadcast along a loop moves too little data to decide which loops count.
    varying = [axis.varying_accesses for axis in best.values() if axis.varying_accesses]
    largest = set.intersection(*varying) if varying else set()
    prefixes = [
        prefix
        for prefix, axis in best.items()
        if any(axis.addresses[access] is _Pattern.CONTIGUOUS for access in largest)
    ]

    def count_vectorized(names: frozenset[str]) -> int:
        """Returns the number of accesses and divisions that lanes share if `names` are aligned."""
        axes = [analyse_axis(prefix, names) for prefix in prefixes]
        patterns = [pattern for axis in axes for pattern in axis.addresses.values()]
        access_count = len(patterns) - patterns.count(_Pattern.UNKNOWN)
        return access_count + sum(axis.shared_division_count for axis in axes)

    selected, best_count = traced - proved, count_vectorized(traced)
    for name in sorted(selected, reverse=True):
        if count_vectorized(selected - {name}) == best_count:
            selected -= {name}
    return selected
