"""Builds one FX graph, and checks that what torch assumes of it holds at every accepted size."""

import copy
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.cond import cond_op
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings, free_unbacked_symbols

from dimwise import Expr
from dimwise.expr import node as ops
from dimwise.expr.logic import is_comparison
from dimwise.expr.traversal import postorder
from dimwise.torch.exporter.codegen.scalar_tensors import (
    UnsupportedOperationError,
    apply_to_tensors,
    cast_tensor,
    create_scalar_tensor,
)
from dimwise.torch.exporter.ir.arithmetic import (
    ON_EXPRESSIONS,
    avoid_zero_divisors,
    compute_expression,
    compute_violation,
    is_decided_above_one,
    is_rounded_float,
)
from dimwise.torch.exporter.ir.nodes import Value
from dimwise.torch.exporter.ir.rewriting import aten, is_metadata_mutation
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.tracing.symbols import Symbols
from dimwise.torch.shape_env.checkpoints import ShapeEnvCheckpoint
from dimwise.torch.shape_env.sym_nodes import get_cached_expr

_REMOVABLE = (operator.getitem, aten.sym_size.int, aten.item.default)
_TENSOR_TESTS = {ops.GE: aten.ge, ops.LE: aten.le, ops.EQ: aten.eq, ops.NE: aten.ne}


class EmissionConflict(Exception):
    """torch would assume something of a call that does not hold wherever the program runs."""


@dataclass
class Build:
    """What the graphs of one program share. It takes the guards of their ShapeEnv."""

    symbols: Symbols
    scope: Scope
    """The sizes that the program accepts."""
    is_grad_enabled: bool
    meta: dict[str, Any]
    """The source of the current node, which the FX nodes for it take over."""
    written_views: set[Value]
    """The views that must stay views, since their storage is written."""
    false_guards: list[Expr] = field(default_factory=list)
    asserts: list[Any] = field(default_factory=list)
    """The guards that fail at an accepted size, and the runtime asserts, of the current call."""

    def add_guard(self, predicate: Expr, specialized_size: Expr | None) -> None:
        """Records `predicate` unless it holds at every accepted size."""
        if not self.scope.can_prove(predicate):
            self.false_guards.append(predicate)

    def decide_on_data(self, expression: Any) -> None:
        """Leaves the data-dependent `expression` to torch, which raises."""

    def add_assert(self, predicate: Any, message: str) -> None:
        """Records the runtime assert of the sympy `predicate`."""
        self.asserts.append(predicate)


def get_example(argument: Any) -> Any:
    """Returns `argument` with the fake value of each FX node in it."""
    return fx.map_arg(argument, lambda node: node.meta["val"])


def set_example(node: fx.Node, example: Any, env: Any) -> None:
    """Stores the fake result `example` in `node`, with the new unbacked symbols of `env` in it."""
    node.meta["val"] = example
    node.meta.pop("unbacked_bindings", None)
    if bindings := compute_unbacked_bindings(env, example):
        node.meta["unbacked_bindings"] = bindings


def is_same_size(left: Any, right: Any) -> bool:
    """Returns whether the sizes `left` and `right` are the same formula."""
    forms = [
        get_cached_expr(n.node) if isinstance(n, torch.SymInt) else None for n in (left, right)
    ]
    if forms[0] is None or forms[1] is None:
        return type(left) is type(right) is int and left == right
    return forms[0].current is forms[1].current


class _Retracer(fx.Interpreter):
    """Runs a subgraph of the model's own cond or loop, and renews the examples of its nodes."""

    def __init__(self, module: fx.GraphModule, env: Any) -> None:
        """Prepares `module` for the ShapeEnv `env`."""
        super().__init__(module)
        self._shape_env, self.extra_traceback = env, False

    def run_node(self, n: fx.Node) -> Any:
        """Returns the fake result of the node `n`."""
        result = super().run_node(n)
        if isinstance(result, fx.GraphModule):
            return _Retracer(result, self._shape_env).run
        if n.op != "output":
            set_example(n, result, self._shape_env)
        return result


def _copy_subgraph(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy of `module` whose nodes can be given new examples."""
    root = torch.nn.Module()
    for name, child in module.named_children():
        root.add_module(name, _copy_subgraph(child) if isinstance(child, fx.GraphModule) else child)
    return fx.GraphModule(root, copy.deepcopy(module.graph))


class GraphBuilder:
    """The graph of the program, of one side of a cond, or of a loop's body."""

    def __init__(self, build: Build, parent: GraphBuilder | None = None) -> None:
        """Starts an empty graph of `build`, which captures what it needs from `parent`."""
        self.build, self.parent = build, parent
        self.root, self.graph = torch.nn.Module(), fx.Graph()
        self.values: dict[Value, fx.Node] = {}
        self.sizes: dict[Expr, Any] = {}
        """The node or number for each symbol and expression."""
        self.scalar_tensors: dict[Expr, fx.Node] = {}
        """For a data symbol, a 64-bit tensor with no dimensions that holds it."""
        self.rounded_sizes: list[Expr] = []
        """The sizes that this graph computes by rounding a float."""
        self.captured: dict[fx.Node, fx.Node] = {}
        """The placeholder for each node of the parent."""
        self.stand_ins: dict[Expr, Expr] = {} if parent is None else dict(parent.stand_ins)
        self.checks: list[Expr] = [] if parent is None else list(parent.checks)
        """The predicates on data that hold here."""
        self._first_unbacked = 0 if parent is None else build.symbols.env.unbacked_symint_counter

    # Nodes

    def add_node(self, target: Any, args: Any, kwargs: Any, example: Any) -> fx.Node:
        """Returns a call of `target` with `args` and `kwargs`, whose fake result is `example`."""
        build = self.build
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(build.meta)
        set_example(node, example, build.symbols.env)
        guards, asserts = build.false_guards[:], build.asserts[:]
        del build.false_guards[:], build.asserts[:]
        if guards:
            raise EmissionConflict(f"{target} needs {guards[0]}")
        for predicate in asserts:  # torch would believe one on outer symbols in the outer graph
            if all(
                int(s.name.lstrip("zuf")) < self._first_unbacked
                for s in free_unbacked_symbols(predicate)
            ):
                raise EmissionConflict(f"{target} asserts {predicate}")
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns a call of `target` with `args` and `kwargs`, which it runs on fake tensors."""

        def get_operand(node: fx.Node) -> Any:
            """Returns the fake value of `node`."""
            if node.op == "get_attr":
                subgraph: Any = self.root.get_submodule(str(node.target))
                return _Retracer(subgraph, self.build.symbols.env).run
            return node.meta["val"].detach() if is_metadata_mutation(target) else node.meta["val"]

        fake_args, fake_kwargs = fx.map_arg((args, kwargs), get_operand)
        try:
            example = target(*fake_args, **fake_kwargs)
        except Exception as error:
            raise EmissionConflict(f"{target} raises {str(error).partition(chr(10))[0]}") from error
        return self.add_node(target, args, kwargs, example)

    def get_item(self, node: fx.Node, index: int) -> fx.Node:
        """Returns result `index` of `node`."""
        item = self.add_node(operator.getitem, (node, index), {}, node.meta["val"][index])
        if node.target is cond_op and isinstance(item.meta["val"], torch.Tensor):
            # ExecuTorch leaves the result in memory that the next cond or loop overwrites.
            item = self.call(aten.clone.default, item)
        return item

    def add_subgraph(self, stem: str, module: fx.GraphModule) -> fx.Node:
        """Returns a node for the subgraph `module`, whose name starts with `stem`."""
        name = f"{stem}_{len(self.root._modules)}"
        self.root.add_module(name, module)
        return self.graph.get_attr(name)

    def capture(self, outer: Any) -> Any:
        """Returns the placeholder for the parent's node `outer`; a constant as it is."""
        if isinstance(outer, fx.Node) and outer not in self.captured:
            with self.graph.inserting_before():
                self.captured[outer] = node = self.graph.placeholder(outer.name)
            node.target, node.meta["val"] = node.name, outer.meta["val"]
        return self.captured[outer] if isinstance(outer, fx.Node) else outer

    def add_parameter(self, name: str, example: Any) -> fx.Node:
        """Returns a new placeholder called `name` for a contiguous tensor like `example`."""
        with self.graph.inserting_before():
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, example.new_empty(example.shape)
        return node

    def set_results(self, results: Sequence[fx.Node]) -> list[fx.Node]:
        """Ends this subgraph with `results`, of which torch needs at least one. Returns them."""
        results = list(results) or [self.call(aten.zeros.default, [1])]
        results[-1] = self.require_zero(results[-1], self.compute_rounding_errors())
        self.graph.output(tuple(results))
        self.remove_dead_nodes()
        return results

    @contextmanager
    def undo_on_conflict(self) -> Iterator[None]:
        """Removes what the block has added to this graph and its ShapeEnv if it has a conflict."""
        checkpoint, last = ShapeEnvCheckpoint(self.build.symbols.env), self.graph._root.prev
        saved = dict(self.values), dict(self.sizes), dict(self.scalar_tensors), list(self.checks)
        try:
            yield
        except EmissionConflict:
            while (node := self.graph._root.prev) is not last and node.op != "placeholder":
                self.graph.erase_node(node)
                if node.op == "get_attr":
                    self.root.add_module(str(node.target), None)
            self.values, self.sizes, self.scalar_tensors, self.checks = saved
            del self.build.false_guards[:], self.build.asserts[:]
            checkpoint.restore_facts()
            raise

    def remove_dead_nodes(self) -> None:
        """Removes the unused nodes that compute with sizes."""
        snapshots = set(self.scalar_tensors.values())
        for node in reversed(self.graph.nodes):
            if not node.users and node.op == "call_function":
                if node.target in ON_EXPRESSIONS or node.target in _REMOVABLE or node in snapshots:
                    self.graph.erase_node(node)

    def finish_subgraph(self, parameters: Sequence[fx.Node]) -> fx.GraphModule:
        """Returns this graph, which has its output, with just the placeholders `parameters`."""
        for node in parameters[::-1]:
            if (first := next(iter(self.graph.nodes))) is not node:
                first.prepend(node)
        for node in self.graph.find_nodes(op="placeholder"):
            if node not in parameters:
                self.graph.erase_node(node)
        return fx.GraphModule(self.root, self.graph)

    # Sizes

    def localize(self, expression: Expr) -> Expr:
        """Returns `expression` in terms of the stand-ins."""
        if self.stand_ins.keys().isdisjoint(expression.free_symbols):
            return expression
        return self.build.scope.simplify_expression(expression.substitute(self.stand_ins))

    def compute_size(self, expression: Expr) -> Any:
        """Returns a node or a number for `expression`, to which no stand-ins are applied."""
        for symbol in expression.free_symbols:
            if symbol not in self.sizes:
                self._read_symbol(symbol)
        parts = postorder([expression], lambda part: part not in self.sizes)
        result = compute_expression(expression, self.sizes, self._apply_arithmetic)
        self.rounded_sizes += [
            part for part in parts if is_rounded_float(part) and self.build.scope.has_symbols(part)
        ]
        return result

    def compute_rounding_errors(self) -> list[fx.Node]:
        """Returns a tensor for each of `rounded_sizes` that is 0 unless the size is wrong.

        ONNX computes a float of sizes in single precision, and a tensor in the precision it has.
        """
        errors = []
        for size in dict.fromkeys(size for size in self.rounded_sizes if size in self.sizes):
            known = {s: create_scalar_tensor(self.call, self.sizes[s]) for s in size.free_symbols}
            with suppress(UnsupportedOperationError):
                exact = compute_expression(size, known, partial(apply_to_tensors, self.call))
                differs = apply_to_tensors(self.call, operator.ne, exact, self.sizes[size])
                errors.append(cast_tensor(self.call, differs, torch.int64))
        return errors

    def require_zero(self, node: fx.Node, errors: Sequence[fx.Node]) -> fx.Node:
        """Returns the tensor `node`, computed so that any runtime fails unless `errors` are 0."""
        if not errors:
            return node
        total = reduce(partial(self.call, aten.add.Tensor), errors)
        index = self.call(aten.unsqueeze.default, total, 0)
        if (device := get_example(node).device) != get_example(index).device:
            index = self.call(aten._to_copy.default, index, device=device)
        row = self.call(
            aten.index_select.default, self.call(aten.unsqueeze.default, node, 0), 0, index
        )
        return self.call(aten.select.int, row, 0, 0)  # type: ignore[no-any-return]

    def _apply_arithmetic(self, function: Any, *args: Any) -> Any:
        """Returns a node or a number for `function(*args)` on sizes."""
        if not any(isinstance(arg, fx.Node) for arg in args):
            return function(*args)
        is_integer = all(isinstance(x, (int, torch.SymInt)) for x in get_example(args))
        if function in (operator.floordiv, operator.mod) and is_integer:
            return self._divide_sizes(function, *args)
        if function in (math.floor, math.ceil, round) and len(args) == 1 and not is_integer:
            return self._round_size(function, *args)
        return self.call(function, *args)

    def _round_size(self, function: Any, number: fx.Node) -> Any:
        """Returns `function(number)`, a floor, ceiling or rounding, in terms that torch can save.

        Precondition: `number` is 0 or at least 2**-62 in magnitude.
        """
        call = self.call

        def compute_step(difference: fx.Node, tie: Any = 0) -> Any:
            """Returns 1 if the float `difference` is positive, 0 if negative, and else `tie`."""
            scaled = call(math.trunc, call(operator.mul, difference, 2.0**62))
            return call(torch.sym_max, call(torch.sym_min, call(operator.add, scaled, tie), 1), 0)

        whole = call(math.trunc, number)
        if function is math.ceil:
            fraction = call(operator.sub, number, call(torch.sym_float, whole))
            return call(operator.add, whole, compute_step(fraction))
        expression = self.build.symbols.read(get_example(number))
        if expression is None or not self.build.scope.can_prove(expression >= 0):
            excess = call(operator.sub, call(torch.sym_float, whole), number)
            whole = call(operator.sub, whole, compute_step(excess))
        if function is math.floor:
            return whole
        fraction = call(operator.sub, number, call(torch.sym_float, whole))
        parity = self._apply_arithmetic(operator.mod, whole, 2)
        return call(operator.add, whole, compute_step(call(operator.sub, fraction, 0.5), parity))

    def _find_bounds(self, size: Any) -> tuple[Any, Any]:
        """Returns the least and greatest value of the node or number `size`; None if unbounded."""
        example, scope = get_example(size), self.build.scope
        expression = self.build.symbols.read(example)
        if expression is not None and scope.has_symbols(expression):
            return scope.compute_bounds(expression)
        bounds = self.build.symbols.env.bound_sympy(example.node.expr)
        lower, upper = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
        return lower, upper

    def _divide_sizes(self, function: Any, dividend: Any, divisor: Any) -> Any:
        """Returns `function(dividend, divisor)`, a `//` or `%`, with no negative operand.

        ONNX rounds the quotient of sizes toward zero, and ExecuTorch's remainder is C's.
        """
        apply = self._apply_arithmetic
        if (least := self._find_bounds(divisor)[0]) is None or least < 0:
            sign = apply(torch.sym_max, apply(torch.sym_min, divisor, 1), -1)
            magnitude = apply(torch.sym_max, apply(operator.mul, divisor, sign), 1)
            flipped = apply(operator.mul, dividend, sign)
            result = self._divide_by_positive(function, flipped, magnitude, 1)
            return apply(operator.mul, result, sign) if function is operator.mod else result
        return self._divide_by_positive(function, dividend, divisor, least)

    def _divide_by_positive(self, function: Any, dividend: Any, divisor: Any, least: int) -> Any:
        """As `_divide_sizes`, for a `divisor` that is at least `least`, which is not negative."""
        apply = self._apply_arithmetic
        lower, upper = self._find_bounds(dividend)
        if lower is not None and lower >= 0:
            return self.call(function, dividend, divisor)
        if lower is not None:
            shift = -(lower // max(least, 1))
        else:
            shift = apply(operator.mul, dividend, -1)
            shift = shift if upper is not None and upper <= 0 else apply(torch.sym_max, shift, 0)
        shifted = apply(operator.add, dividend, apply(operator.mul, shift, divisor))
        result = self.call(function, shifted, divisor)
        return result if function is operator.mod else apply(operator.sub, result, shift)

    def has_scalar_tensors(self, expression: Any) -> bool:
        """Returns whether `expression` is an `Expr` with a symbol that a tensor holds."""
        if not isinstance(expression, Expr):
            return False
        if any(symbol in self.scalar_tensors for symbol in expression.free_symbols):
            return True
        return self.parent is not None and self.parent.has_scalar_tensors(expression)

    def _read_symbol(self, symbol: Expr) -> None:
        """Adds `symbol` to the sizes: the parent's node if it has one, or else an `item`."""
        ancestor = self.parent
        while ancestor is not None and symbol not in ancestor.sizes:
            ancestor = ancestor.parent
        is_operand = ancestor is not None and symbol.sort == ops.INT  # A float cannot be one.
        if self.parent is not None and (is_operand or not self.has_scalar_tensors(symbol)):
            self.sizes[symbol] = self.capture(self.parent.compute_size(symbol))
            return
        self.sizes[symbol] = self.call(aten.item.default, self.find_scalar_tensor(symbol))
        for check in list(self.checks):
            if symbol in set(check.free_symbols) and is_comparison(check):
                self.call(aten._assert_scalar.default, self.get_argument(check), str(check))

    def find_scalar_tensor(self, symbol: Expr) -> fx.Node | None:
        """Returns the tensor that holds the data symbol `symbol`, or None."""
        if symbol not in self.scalar_tensors and self.parent is not None:
            return self.capture(self.parent.find_scalar_tensor(symbol))  # type: ignore[no-any-return]
        return self.scalar_tensors.get(symbol)

    def compute_truth(self, predicate: Expr) -> Any:
        """Returns a SymBool node for `predicate`, without ExecuTorch's missing `!=`, `&`, `|`."""
        scope = self.build.scope
        if is_comparison(predicate) and predicate.op != ops.NE:
            return self.compute_size(avoid_zero_divisors(predicate, scope))
        return self._apply_arithmetic(
            operator.le, self.compute_size(compute_violation(predicate, scope)), 0
        )

    def compute_test(self, predicate: Expr) -> Any:
        """Returns the predicate of a cond. A test for 0 or 1 is a tensor, which nothing folds."""
        scope = self.build.scope
        is_plain = predicate.op not in (ops.AND, ops.OR) and scope.has_symbols(predicate)
        if is_plain and not is_decided_above_one(predicate, scope):
            return self.compute_truth(predicate)
        return self.compute_tensor_test(predicate)

    def compute_tensor_test(self, predicate: Expr) -> Any:
        """Returns a boolean tensor with no dimensions for `predicate`."""
        if predicate.op in (ops.AND, ops.OR):
            join = (aten.logical_and if predicate.op == ops.AND else aten.logical_or).default
            return reduce(partial(self.call, join), map(self.compute_tensor_test, predicate.args))
        if not is_comparison(predicate):
            return self.compute_tensor(predicate)
        tensor = self.compute_tensor(avoid_zero_divisors(predicate.args[0], self.build.scope))
        return self.call(_TENSOR_TESTS[predicate.op].Scalar, tensor, predicate.const)

    def compute_tensor(self, expression: Expr) -> Any:
        """Returns `expression` as a read-only 64-bit or boolean tensor with no dimensions."""
        known: dict[Expr, Any] = {}
        parts = postorder([expression], self.has_scalar_tensors)
        for part in (expression, *(arg for parent in parts for arg in parent.args)):
            if not self.has_scalar_tensors(part):
                known[part] = self.compute_size(part)
            elif part.op == ops.SYMBOL:
                known[part] = self.find_scalar_tensor(part)
        try:
            result = compute_expression(expression, known, partial(apply_to_tensors, self.call))
        except UnsupportedOperationError:
            result = self.compute_size(expression)
        return create_scalar_tensor(self.call, result)

    def fill_tensor(self, shape: list[Any], value: Expr, dtype: torch.dtype, device: Any) -> Any:
        """Returns a new tensor of `shape` and `dtype` on `device`, filled with `value`."""
        scalar = self.compute_tensor(value)
        if (get_example(scalar).dtype, get_example(scalar).device) != (dtype, device):
            scalar = self.call(aten._to_copy.default, scalar, dtype=dtype, device=device)
        if shape == [1]:
            scalar = self.call(aten.unsqueeze.default, scalar, 0)
        elif shape:
            scalar = self.call(aten.expand.default, scalar, shape)
        return self.call(aten.clone.default, scalar, memory_format=torch.contiguous_format)

    # Tensors

    def get_value(self, value: Value) -> fx.Node:
        """Returns the node for `value`, whose shape is in terms of this graph's stand-ins."""
        if value not in self.values:
            assert self.parent is not None
            node, shape = self.capture(self.parent.get_value(value)), value.shape or ()
            sizes = [
                None if self.localize(s) is self.parent.localize(s) else self.localize(s)
                for s in shape
            ]
            self.values[value] = self.resize_tensor(node, sizes)
        return self.values[value]

    def resize_tensor(self, node: fx.Node, shape: Sequence[Expr | None]) -> fx.Node:
        """Returns `node` with the symbolic `shape`, which it has whenever this graph runs."""
        example = node.meta["val"]
        sizes = [None if size is None else self.compute_size(size) for size in shape]
        dims = [
            d
            for d, n in enumerate(sizes)
            if n is not None and not is_same_size(get_example(n), example.shape[d])
        ]
        if not dims:
            return node
        hints = [
            getattr(getattr(stride, "node", None), "hint", stride) for stride in example.stride()
        ]
        is_ordered = None in hints or torch._prims_common.is_contiguous_or_false(example)
        order = (
            [*range(len(sizes))]
            if is_ordered
            else sorted(range(len(sizes)), key=lambda d: -hints[d])
        )
        node = self.permute_tensor(node, order)
        for dim in dims:
            if not any(
                (self._find_bounds(n)[0] or 0) > 0 for n in (sizes[dim], example.shape[dim])
            ):
                # ExecuTorch and Inductor reject an `index_select` on an empty dimension.
                padding = [0, 0] * (len(order) - 1 - order.index(dim)) + [0, 1]
                node = self.call(aten.constant_pad_nd.default, node, padding)
            index = self.call(aten.arange.default, sizes[dim], device=example.device)
            node = self.call(aten.index_select.default, node, order.index(dim), index)
        return self.permute_tensor(node, order, is_inverse=True)

    def permute_tensor(
        self, node: fx.Node, order: Sequence[int] | None, *, is_inverse: bool = False
    ) -> fx.Node:
        """Returns `node` with its dimensions in `order`, or with `is_inverse` back from it."""
        if order is None or list(order) == sorted(order):
            return node
        dims = [order.index(dim) for dim in range(len(order))] if is_inverse else list(order)
        return self.call(aten.permute.default, node, dims)  # type: ignore[no-any-return]

    def get_argument(self, argument: Any) -> Any:
        """Returns the node or constant for the IR's `argument`."""
        if isinstance(argument, Value):
            return self.get_value(argument)
        if isinstance(argument, Expr):
            return self.compute_size(self.localize(argument))
        return (
            self.add_subgraph("subgraph", _copy_subgraph(argument))
            if isinstance(argument, fx.GraphModule)
            else argument
        )

    def bind_results(self, node: Any, results: Sequence[fx.Node]) -> None:
        """Makes `results` the values of the IR's `node`, and reads its data symbols from them."""
        self.values.update(zip(node.results, results))
        for symbol, (index, dim) in node.bindings.items():
            self.sizes[symbol] = (
                results[index] if dim is None else self.call(aten.sym_size.int, results[index], dim)
            )

    def bind_scalar(self, symbol: Expr, tensor: fx.Node) -> None:
        """Makes the data symbol `symbol` the one element that `tensor` has now."""
        if tensor.meta["val"].dim():
            tensor = self.call(aten.reshape.default, tensor, [])
        dtype = torch.float64 if symbol.sort == ops.FLOAT else torch.int64
        self.scalar_tensors[symbol] = self.call(
            aten._to_copy.default, tensor, dtype=dtype, device=torch.device("cpu")
        )

    def emit_check(self, predicate: Expr, message: str) -> None:
        """Emits the runtime assert of `predicate`, with `message`."""
        self.call(aten._assert_scalar.default, self.get_argument(predicate), message)
        self.checks.append(predicate)
