"""Finds straight-line code that is proved to equal each arm of a conditional where that runs.

    if n % 4 != 0:  y = pad(x, [0, 4 - n % 4])
    else:           y = x                           becomes    y = pad(x, [0, (4 - n % 4) % 4])

The longest arm is the template. Each other arm must make the same calls, apart from their sizes,
or omit those that would change nothing there. Agreement on samples counts for nothing.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.expr.node import CONST, INT, ZERO
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.analysis.aliasing import list_written_values
from dimwise.torch.exporter.ir.nodes import Block, Call, Conditional, Value
from dimwise.torch.exporter.ir.rewriting import Substitution, aten
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.sizes import find_common_size, unify_sizes

_COPIES = (aten.contiguous, aten.clone, aten.alias)
_RESHAPES = (aten.view.default, aten.reshape.default, aten.expand.default)
_PADS = (aten.pad.default, aten.constant_pad_nd.default)
_ANY_FLAG: Any = object()
"""A flag that makes no difference in its arm."""


def merge_equal_arms(block: Block) -> None:
    """Sets `merged` for each conditional in `block` whose arms are one computation."""
    for node in block.nodes:
        for inner in node.blocks:
            merge_equal_arms(inner)
        if isinstance(node, Conditional) and not node.is_on_data and not node.bindings:
            nodes = [inner for arm in node.arms for inner in arm.nodes]
            if all(
                isinstance(n, Call) and not n.bindings for n in nodes
            ) and not list_written_values(nodes):
                node.merged = _merge_arms(node.arms, block.scope)


@cache
def _get_parameter_types(target: Any) -> dict[str, str]:
    """Returns the type of each parameter of `target`, without `Optional` and `List`."""
    types = {}
    for parameter in target._schema.arguments:
        kind = parameter.real_type
        while kind.kind() in ("OptionalType", "ListType"):
            kind = kind.getElementType()
        types[parameter.name] = kind.kind()
    return types


def _bind_arguments(call: Call, scope: Scope) -> dict[str, Any] | None:
    """Returns each argument of `call` in `scope` by name, with defaults; None without a schema."""
    if (schema := getattr(call.target, "_schema", None)) is None:
        return None
    args, kwargs = pytree.tree_unflatten(call.leaves, call.structure)
    given = {parameter.name: arg for parameter, arg in zip(schema.arguments, args)} | dict(kwargs)
    bound = {p.name: given.get(p.name, p.default_value) for p in schema.arguments}
    if schema.name == "aten::scaled_dot_product_attention" and bound["attn_mask"] is None:
        if scope.can_prove(bound["key"].shape[-2] == 1):
            bound["is_causal"] = _ANY_FLAG  # a causal mask hides nothing of a single key
    return {
        name: list(arg) if isinstance(arg, (list, tuple)) else arg for name, arg in bound.items()
    }


def _find_identity(
    call: Call, arguments: dict[str, Any], operand: Any, scope: Scope
) -> dict[str, Any] | None:
    """Returns arguments like `arguments` with which `call` returns the values of `operand`."""
    target, (_, *rest) = call.target, arguments.values()
    if (
        not isinstance(operand, Value)
        or [r.kind for r in call.results] != [operand.kind]
        or (False,) in call.modes
    ):
        return None
    shape = operand.shape or ()
    if getattr(target, "overloadpacket", None) in _COPIES:
        claims = []
    elif target in _PADS and arguments.get("mode", "constant") == "constant":
        return arguments | {"pad": [ZERO] * len(arguments["pad"])}
    elif target is aten.slice.Tensor:
        dim, start, end, step = rest
        claims = [step == 1, start is None or start == 0, end is None or end >= shape[dim]]
    elif target is aten.narrow.default:
        claims = [rest[1] == 0, rest[2] == shape[rest[0]]]
    elif target is aten.repeat.default:
        claims = [count == 1 for count in rest[0]]
    elif target in _RESHAPES:  # an empty tensor has no size to infer
        claims = [(size == other) | (as_expr(other) == -1) for other, size in zip(rest[0], shape)]
        claims += [size > 0 for size in shape if target is not aten.expand.default]
    else:
        return None
    return arguments if all(scope.can_prove(as_expr(claim)) for claim in claims) else None


def _match_arm(template: Block, arm: Block) -> list[dict[str, Any]] | None:
    """Returns, for each call of `template`, the arguments with which it does what `arm` does."""
    values: dict[Any, Any] = {}
    remaining: list[Any] = arm.nodes[::-1]
    rows = []

    def translate(argument: Any) -> Any:
        """Returns the value of `arm` for the template's `argument`."""
        return values.get(argument, argument) if isinstance(argument, Value) else argument

    calls: list[Any] = template.nodes
    for call in calls:
        if (arguments := _bind_arguments(call, template.scope)) is None:
            return None
        other = remaining[-1] if remaining else None
        if other is not None and (other.target, other.modes) == (call.target, call.modes):
            row = _bind_arguments(other, arm.scope)
            tensors = [
                [x for x in pytree.tree_leaves(a) if isinstance(x, Value)] for a in (arguments, row)
            ]
            if row is not None and [*map(translate, tensors[0])] == tensors[1]:
                if [value.kind for value in call.results] == [
                    value.kind for value in other.results
                ]:
                    values.update(zip(call.results, remaining.pop().results))
                    rows.append(row)
                    continue
        operand = translate(next(iter(arguments.values()), None))
        if (row := _find_identity(call, arguments, operand, arm.scope)) is None:
            return None
        values[call.results[0]] = operand
        rows.append(row)
    return rows if not remaining and [*map(translate, template.results)] == arm.results else None


def _merge_argument(
    call: Call, name: str, column: list[Any], arms: list[Block], scope: Scope
) -> Any:
    """Returns the one argument `name` of `call` for `column`, that of each of `arms`, or raises."""
    first = next((item for item in column if item is not _ANY_FLAG), False)
    if isinstance(first, list):
        if any(not isinstance(item, list) or len(item) != len(first) for item in column):
            raise LookupError(name)
        return [_merge_argument(call, name, list(items), arms, scope) for items in zip(*column)]
    if all(isinstance(item, Value) for item in column):
        return first
    if not any(isinstance(item, (Expr, Value)) for item in column):
        if all(item is _ANY_FLAG or repr(item) == repr(first) for item in column):
            return first
    kind = _get_parameter_types(call.target)[name]
    if kind in ("SymIntType", "NumberType", "TensorType") and all(
        type(x) in (int, float) or isinstance(x, Expr) for x in column
    ):
        sizes = [(arm, as_expr(item)) for arm, item in zip(arms, column)]
        # Two constants, such as two indices, are better left to a cond than made symbolic.
        is_computed = call.target in _PADS or any(size.op != CONST for _, size in sizes)
        can_select = (
            kind == "SymIntType" and is_computed and all(size.sort == INT for _, size in sizes)
        )
        if (
            size := unify_sizes(sizes, scope) if can_select else find_common_size(sizes)
        ) is not None:
            return size
    raise LookupError(name)


def _merge_arms(arms: list[Block], scope: Scope) -> Block | None:
    """Returns the block in `scope` that equals each of `arms`, or None."""
    arms = sorted(arms, key=lambda arm: -len(arm.nodes))
    matches: list[Any] = [_match_arm(arms[0], arm) for arm in arms]
    if None in matches:
        return None
    merged, substitution = Block([], list(arms[0].results), scope), Substitution()
    calls: list[Any] = arms[0].nodes
    for call, rows in zip(calls, zip(*matches)):
        try:
            arguments = {
                name: _merge_argument(call, name, [row[name] for row in rows], arms, scope)
                for name in rows[0]
            }
        except LookupError:
            return None
        parameters = call.target._schema.arguments
        args = tuple(arguments[p.name] for p in parameters if not p.kwarg_only)
        kwargs = {
            p.name: arguments[p.name]
            for p in parameters
            if p.kwarg_only and arguments[p.name] is not None
        }
        leaves, structure = pytree.tree_flatten((args, kwargs))
        results = [replace(value) for value in call.results]
        merged.nodes.append(
            replace(call, leaves=leaves, structure=structure, results=results, aliases=[])
        )
        substitution.values.update(zip(call.results, results))
    substitution.replace_in_block(merged)
    return merged
