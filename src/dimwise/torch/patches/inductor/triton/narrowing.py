"""Rewrites the size arithmetic of a Triton kernel from 64 to 32 bits.

A size expression consists of integer arguments, loop indices and literals, joined by `+`, `-`, `*`,
`//`, `%` and comparisons. Any other code that reads a narrowed one gets it as `int64` again, so it
sees the original types. It also sees the original values, provided that

- each argument in `Narrowing.arguments` is between 0 and `INT32_MAX`, and
- each of `Narrowing.bounds` is at most `INT32_MAX`.

The bounds cover each operand of a division or a comparison, and each value that other code reads.
Partial sums and products need none, as they are right modulo 2**32. Lanes beyond a loop's extent
are not covered, as the kernel masks them.
"""

import ast
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

INT32_MAX = 2**31 - 1

_FLOOR_HELPERS = {"div_floor_integer": ast.FloorDiv, "remainder_integer": ast.Mod}
_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod


class KernelArguments(NamedTuple):
    """The roles of a kernel's parameters, by name."""

    pointers: frozenset[str]
    integers: frozenset[str]
    """The sizes, and the extents of the loops."""
    wide_integers: frozenset[str]
    """The members of `integers` that are symbolic and have 64 bits."""
    loop_prefixes: tuple[str, ...]
    """For each loop, the `x` of `xindex`, `xnumel` and `xmask`."""
    has_wide_indices: bool


class Narrowing(NamedTuple):
    """A kernel with 32-bit size arithmetic, and the conditions under which it is valid."""

    body: str
    arguments: tuple[str, ...]
    bounds: tuple[str, ...]
    """Python expressions in the arguments. Each is monotonic in its quotients."""
    divisors: tuple[str, ...]
    """Polynomials in the arguments. For divisor `i`, `body` reads `multiplier{i}`, `shift{i}`."""
    has_divisions: bool
    """Whether each lane had a 64-bit division."""


class _Size(NamedTuple):
    """A rewritten size expression, whose value is between `-negative` and `positive`."""

    node: ast.expr
    positive: str
    negative: str = "0"
    is_narrowed: bool = False
    is_per_lane: bool = False


def _add_bounds(left: str, right: str) -> str:
    """Returns the text of the sum of `left` and `right`."""
    return right if left == "0" else left if right == "0" else f"({left} + {right})"


def _multiply_bounds(left: str, right: str) -> str:
    """Returns the text of the product of `left` and `right`."""
    if "0" in (left, right):
        return "0"
    return right if left == "1" else left if right == "1" else f"({left} * {right})"


def _compute_bounds(operator: type, a: _Size, b: _Size, is_exact: bool) -> tuple[str, str]:
    """Returns `positive` and `negative` for `operator` on `a` and `b`.

    With `is_exact`, `b.positive` is the value of `b`. Division may truncate or floor.
    """
    add, multiply = _add_bounds, _multiply_bounds
    if operator is ast.Add:
        return add(a.positive, b.positive), add(a.negative, b.negative)
    if operator is ast.Sub:
        return add(a.positive, b.negative), add(a.negative, b.positive)
    if operator is ast.Mult:
        return (
            add(multiply(a.positive, b.positive), multiply(a.negative, b.negative)),
            add(multiply(a.positive, b.negative), multiply(a.negative, b.positive)),
        )
    is_signed = a.negative != "0" or b.negative != "0"
    if operator is ast.Mod:
        magnitude = f"({add(b.positive, b.negative)} - 1)"
        return magnitude, magnitude if is_signed else "0"
    if is_exact:
        return f"({a.positive} // max(1, {b.positive}))", a.negative
    magnitude = add(a.positive, a.negative)
    return magnitude, magnitude if is_signed else "0"


def _parse_expression(template: str, *nodes: ast.expr) -> ast.expr:
    """Returns the syntax tree of `template`, with `nodes` in its format fields."""
    return ast.parse(template.format(*map(ast.unparse, nodes)), mode="eval").body


def _split_operation(node: Any) -> tuple[type, ast.expr, ast.expr] | None:
    """Returns the operator and operands of `node`, if a size expression may have that operator."""
    match node:
        case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
            return type(operator), left, right
        case ast.Compare(left, _, [right]):
            return ast.Compare, left, right
        case ast.Call(ast.Attribute(_, name), [left, right], []) if name in _FLOOR_HELPERS:
            return _FLOOR_HELPERS[name], left, right
    return None


def find_rebound_names(body: list[ast.stmt], parameters: Collection[str]) -> set[str]:
    """Returns the variables that `body` may bind to different expressions, `parameters` too."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    values = {node.targets[0]: node.value for node in nodes if isinstance(node, ast.Assign)}
    bindings: dict[str, list[ast.expr]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bindings[node.id].append(node)
    return {
        name
        for name, targets in bindings.items()
        if name in parameters
        or any(target not in values for target in targets)
        or (len(targets) > 1 and len({ast.dump(values[target]) for target in targets}) > 1)
    }


class _Narrower(ast.NodeTransformer):
    """Rewrites the statements of one kernel, in order."""

    def __init__(
        self, arguments: KernelArguments, rebound: set[str], aligned: Collection[str], step: int
    ) -> None:
        """Prepares to rewrite a kernel; see `narrow_kernel`. Names in `rebound` are not sizes."""
        self.arguments, self.rebound, self.aligned, self.step = arguments, rebound, aligned, step
        self.sizes = {
            name: _Size(ast.Name(name), name, is_narrowed=name in arguments.wide_integers)
            for name in arguments.integers - rebound
        }
        self.bounds: dict[str, None] = {}
        self.divisors: dict[str, int] = {}
        self.lane_operators: set[type] = set()
        """The operators that each lane computed in 64 bits."""

    def _is_size(self, node: Any) -> bool:
        """Returns whether `node` is a size expression."""
        match node:
            case ast.Name(name, ast.Load()):
                return name in self.sizes
            case ast.Constant(value):
                return type(value) is int and value <= INT32_MAX
            case ast.UnaryOp(ast.USub(), operand):
                return self._is_size(operand)
        operation = _split_operation(node)
        return operation is not None and all(map(self._is_size, operation[1:]))

    def _is_polynomial(self, node: ast.expr) -> bool:
        """Returns whether the size expression `node` only adds and multiplies arguments."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
            return self._is_polynomial(node.left) and self._is_polynomial(node.right)
        if isinstance(node, ast.Name):
            return node.id in self.arguments.integers
        return isinstance(node, ast.Constant)

    def _is_aligned(self, node: Any) -> bool:
        """Returns whether the polynomial `node` is a multiple of `step`."""
        if isinstance(node, ast.BinOp):
            combine = all if isinstance(node.op, ast.Add) else any
            return combine(map(self._is_aligned, (node.left, node.right)))
        if isinstance(node, ast.Name):
            return node.id in self.aligned
        return bool(node.value % self.step == 0)

    def _require_int32(self, size: _Size) -> None:
        """Adds the bounds under which `size` fits in 32 bits."""
        for bound in size.positive, size.negative:
            if not bound.isdigit():
                self.bounds[bound] = None

    def _divide(self, operator: type, dividend: _Size, divisor: _Size) -> ast.expr:
        """Returns the quotient or remainder `operator` of `dividend` by `divisor`, a polynomial.

        It multiplies and shifts: see `launcher.compute_multiplier`. `dividend` is not negative.
        """
        index = self.divisors.setdefault(divisor.positive, len(self.divisors))
        operand = "({0}).to(tl.uint32)"
        if self._is_aligned(divisor.node):
            # This keeps the quotient, and shows Triton that neighbouring lanes share it.
            operand = f"({operand} // {self.step} * {self.step})"
        template = f"({operand}.to(tl.uint64) * multiplier{index} >> shift{index}).to(tl.int32)"
        if operator is ast.Mod:
            template = f"({{0}}) - ({{1}}) * {template}"
        return _parse_expression(template, dividend.node, divisor.node)

    def _rewrite_size(self, node: Any) -> _Size:
        """Returns the 32-bit form of the size expression `node`, which it may modify."""
        if isinstance(node, ast.Name):
            return self.sizes[node.id]._replace(node=node)
        if isinstance(node, ast.Constant):
            return _Size(node, ast.unparse(node))
        if isinstance(node, ast.UnaryOp):
            size = self._rewrite_size(node.operand)
            node.operand = size.node
            return size._replace(node=node, positive=size.negative, negative=size.positive)
        operation = _split_operation(node)
        assert operation is not None
        operator, left, right = operation
        is_exact = self._is_polynomial(right)
        a, b = self._rewrite_size(left), self._rewrite_size(right)
        is_narrowed, is_per_lane = a.is_narrowed or b.is_narrowed, a.is_per_lane or b.is_per_lane
        if is_narrowed and is_per_lane:
            self.lane_operators.add(operator)
        if is_narrowed and operator in (ast.Compare, ast.FloorDiv, ast.Mod):
            self._require_int32(a)
            self._require_int32(b)
        if isinstance(node, ast.Compare):
            node.left, node.comparators = a.node, [b.node]
            return _Size(node, "1", is_per_lane=is_per_lane)
        if isinstance(node, ast.Call):
            node.args = [a.node, b.node]
        else:
            node.left, node.right = a.node, b.node
        is_division = operator in (ast.FloorDiv, ast.Mod)
        if is_division and is_exact and b.is_narrowed and a.is_per_lane and a.negative == "0":
            node = self._divide(operator, a, b)
        return _Size(node, *_compute_bounds(operator, a, b, is_exact), is_narrowed, is_per_lane)

    def _export_size(self, node: ast.expr, *, needs_cast: bool) -> ast.expr:
        """Returns the size expression `node` for other code, as `int64` if that `needs_cast`."""
        size = self._rewrite_size(node)
        if not size.is_narrowed:
            return size.node
        self._require_int32(size)
        return _parse_expression("({}).to(tl.int64)", size.node) if needs_cast else size.node

    def _rewrite_assignment(self, name: str, value: ast.expr) -> Any:
        """Returns the new `value` of the variable `name`, and records it if it is a size."""
        prefix = name.removesuffix("index")
        if prefix in self.arguments.loop_prefixes:
            is_wide, value = self.arguments.has_wide_indices, self.visit(value)
            self.sizes[name] = _Size(value, f"({prefix}numel - 1)", "0", is_wide, True)
            if not is_wide:
                return value
            self.bounds[f"(2 * {prefix}numel)"] = None  # the mask needs every lane's index
            return _parse_expression("({}).to(tl.int32)", value)
        if not self._is_size(value):
            return self.visit(value)
        self.sizes[name] = self._rewrite_size(value)
        return self.sizes[name].node

    def visit(self, node: ast.AST) -> Any:
        """Returns the rewritten `node`."""
        match node:
            case ast.Assign([ast.Name(name)], value) if name not in self.rebound:
                node.value = self._rewrite_assignment(name, value)
            case ast.expr() if self._is_size(node):
                return self._export_size(node, needs_cast=True)
            case ast.Call(ast.Attribute(value, "to") as method, [_], []) if self._is_size(value):
                method.value = self._export_size(value, needs_cast=False)
            case ast.BinOp(ast.Name(name), ast.Add(), offset) if (
                name in self.arguments.pointers and self._is_size(offset)
            ):
                node.right = self._export_size(offset, needs_cast=False)
            case _:
                self.generic_visit(node)
        return node


def narrow_kernel(
    body: str, arguments: KernelArguments, aligned: Collection[str], step: int
) -> Narrowing | None:
    """Returns the 32-bit form of the kernel `body`; None if no lane computes a size in 64 bits.

    The result is valid only where the `arguments` named in `aligned` are multiples of `step`.
    """
    tree = ast.parse(body)
    rebound = find_rebound_names(tree.body, arguments.integers | arguments.pointers)
    if rebound & arguments.wide_integers:
        return None
    narrower = _Narrower(arguments, rebound, aligned, step)
    tree = narrower.visit(tree)
    if not narrower.lane_operators:
        return None
    casts = [
        f"{name}{index} = {name}{index}.to(tl.uint32).to(tl.uint64)\n"
        for index in range(len(narrower.divisors))
        for name in ("multiplier", "shift")
    ]
    return Narrowing(
        "".join(casts) + ast.unparse(tree),
        tuple(sorted(arguments.integers)),
        tuple(bound for bound in narrower.bounds if bound not in arguments.integers),
        tuple(narrower.divisors),
        not narrower.lane_operators.isdisjoint([ast.FloorDiv, ast.Mod]),
    )
