"""Emits a loop as a scan, or as a `while_loop` where a scan cannot serve.

A scan reaches every runtime. If its body has a number or a size that depends on data, it reaches
ExecuTorch only with the body inside a cond, and raises if an operand requires grad.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op

import dimwise as dw
from dimwise import Expr
from dimwise.expr.node import ONE
from dimwise.torch.exporter.codegen.conditionals import EmitNodes, add_cond, list_operands
from dimwise.torch.exporter.codegen.graphs import EmissionConflict, GraphBuilder, get_example
from dimwise.torch.exporter.codegen.loop_inputs import copy_viewed_inputs
from dimwise.torch.exporter.codegen.scalar_tensors import cast_tensor
from dimwise.torch.exporter.ir.nodes import Loop
from dimwise.torch.exporter.ir.rewriting import aten

_MAX_INTEGER_CARRY = 2**40
"""Far enough below 2**63 that a growing integer exceeds it before it wraps around."""


class _DataDependentBody(EmissionConflict):
    """The body of a scan has a number or a size that depends on data."""

    def __init__(self, is_differentiated: bool) -> None:
        """Records with `is_differentiated` whether an operand of the scan requires grad."""
        super().__init__("a scan's body depends on data")
        self.is_differentiated = is_differentiated


def emit_loop(builder: GraphBuilder, loop: Loop, emit_nodes: EmitNodes) -> None:
    """Emits `loop` into `builder`. `emit_nodes` emits the nodes of its body."""
    emitter = _LoopEmitter(builder, loop, emit_nodes)
    if loop.trip_count is not None:
        try:
            with builder.undo_on_conflict():
                return emitter.emit_scan(is_wrapped=False)
        except _DataDependentBody as conflict:
            if not conflict.is_differentiated:
                with suppress(_DataDependentBody), builder.undo_on_conflict():
                    return emitter.emit_scan(is_wrapped=True)
    return emitter.emit_while_loop()


def _iterate_nodes(builder: GraphBuilder) -> Iterator[fx.Node]:
    """Yields the nodes of `builder` and of its subgraphs."""
    yield from builder.graph.nodes
    for module in builder.root.modules():
        yield from module.graph.nodes if isinstance(module, fx.GraphModule) else ()


def _requires_grad(builder: GraphBuilder, nodes: Iterable[fx.Node]) -> bool:
    """Returns whether one of `nodes` in `builder` may require grad, in the export's mode."""
    outer_nodes = {inner: outer for outer, inner in builder.captured.items()}
    pending = [node for node in nodes if builder.build.is_grad_enabled]
    visited, captured = set(pending), []
    while pending:
        node = pending.pop()
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and not (
            example.is_floating_point() or example.is_complex()
        ):
            continue
        if node in outer_nodes:
            captured.append(outer_nodes[node])
        elif node.op == "placeholder" and getattr(example, "requires_grad", False):
            return True
        if isinstance(example, (torch.Tensor, tuple, list)):
            pending += [source for source in node.all_input_nodes if source not in visited]
            visited.update(node.all_input_nodes)
    return builder.parent is not None and _requires_grad(builder.parent, captured)


def _copy_contiguous(builder: GraphBuilder, node: fx.Node) -> Any:
    """Returns a contiguous copy of `node` in `builder`: a body's results may alias nothing."""
    return builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)


def _require_small_integer(builder: GraphBuilder, node: fx.Node) -> Any:
    """Returns a copy of the int64 `node` that fails in any runtime beyond `_MAX_INTEGER_CARRY`."""
    tests = (aten.gt.Scalar, _MAX_INTEGER_CARRY), (aten.lt.Scalar, -_MAX_INTEGER_CARRY)
    errors = [cast_tensor(builder.call, builder.call(f, node, n), torch.int64) for f, n in tests]
    return _copy_contiguous(builder, builder.require_zero(node, errors))


class _LoopEmitter:
    """Emits one loop. Each carry and row is contiguous, with its dimensions in its `dim_order`."""

    def __init__(self, builder: GraphBuilder, loop: Loop, emit_nodes: EmitNodes) -> None:
        """Prepares `loop` in `builder`. `emit_nodes` emits the nodes of its body."""
        self._builder, self._loop, self._emit_nodes = builder, loop, emit_nodes
        self._meta, self._carry_count = builder.build.meta, len(loop.carries)
        self._orders = [carry.dim_order for carry in loop.carries]
        shapes = [carry.shape or () for carry in loop.carries]
        for stacked in loop.results[self._carry_count :]:
            self._orders.append(None)
            shapes.append((stacked.shape or ())[1:])
        self._shapes = [
            [builder.localize(shape[dim]) for dim in order or range(len(shape))]
            for shape, order in zip(shapes, self._orders)
        ]
        """The shape of each carry and row."""
        self._trip_count = None if loop.trip_count is None else builder.localize(loop.trip_count)
        self._initial = [
            self._pack_tensor(builder, value, index) for index, value in enumerate(loop.initial)
        ]

    def _pack_tensor(self, builder: GraphBuilder, value: Any, index: int) -> Any:
        """Returns a copy of `value` in `builder`, laid out as the carry or row at `index`."""
        node = builder.permute_tensor(builder.get_value(value), self._orders[index])
        return _copy_contiguous(builder, builder.resize_tensor(node, self._shapes[index]))

    def _unpack_carry(self, builder: GraphBuilder, node: fx.Node, index: int) -> fx.Node:
        """Returns the value in `builder` of `node`, which is the carry at `index`."""
        if any(size.free_symbols for size in self._shapes[index]):
            # ExecuTorch keeps a carry at its maximum size, and broadcasts a size of 1 to that.
            # The view makes it raise instead; `backend_config` removes the fault.
            node = builder.call(aten.view.default, node, self._compute_shape(builder, index))
        return builder.permute_tensor(node, self._orders[index], is_inverse=True)

    def _compute_shape(self, builder: GraphBuilder, index: int) -> list[Any]:
        """Returns the shape of the carry or row at `index`, as nodes of `builder` and numbers."""
        return [builder.compute_size(size) for size in self._shapes[index]]

    def _compute_length(self) -> Any:
        """Returns the trip count. torch must be able to prove that it is not 0."""
        assert self._trip_count is not None
        scope, length = self._builder.build.scope, self._trip_count
        if not scope.has_symbols(length):
            length = dw.max(length, 1)
        elif not scope.can_prove(length >= 1):
            raise EmissionConflict(f"a scan needs {length >= 1}")
        return self._builder.compute_size(length)

    def _emit_iteration(
        self, body: GraphBuilder, index: fx.Node, carries: Sequence[fx.Node]
    ) -> list[fx.Node]:
        """Returns the next carries and the rows that `body` computes from `index` and `carries`."""
        loop = self._loop
        body.scalar_tensors[loop.index] = index
        body.checks.append(loop.index >= 0)
        if loop.trip_count is not None:
            body.checks.append(loop.index < loop.trip_count)
            if loop.index in loop.body.scope.ranges:
                upper = loop.body.scope.ranges[loop.index].upper
                body.checks += [] if upper is None else [loop.index <= upper]
        for position, (carry, node) in enumerate(zip(loop.carries, carries)):
            body.values[carry] = self._unpack_carry(body, node, position)
        self._emit_nodes(body, loop.body.nodes)
        body.build.meta = self._meta
        results = [self._pack_tensor(body, value, i) for i, value in enumerate(loop.body.results)]
        for position, carry in enumerate(loop.carries):
            if carry in loop.integer_carries:
                results[position] = _require_small_integer(body, results[position])
        return results

    def _emit_wrapped_iteration(
        self, body: GraphBuilder, index: fx.Node, carries: Sequence[fx.Node]
    ) -> list[fx.Node]:
        """As `_emit_iteration`, but inside a cond whose other side never runs."""
        taken, other = GraphBuilder(body.build, body), GraphBuilder(body.build, body)
        results = self._emit_iteration(taken, taken.capture(index), [*map(taken.capture, carries)])
        counts = [dw.prod([ONE, *shape]) for shape in self._shapes]
        sized = zip(results, counts)
        taken.set_results(
            [taken.call(aten.view.default, x, [taken.compute_size(n)]) for x, n in sized]
        )
        other.set_results(
            [
                other.call(
                    aten.zeros.default, [other.compute_size(n)], dtype=x.dtype, device=x.device
                )
                for x, n in zip(get_example(results), counts)
            ]
        )
        cond = add_cond(body, body.call(aten.ge.Scalar, index, 0), [taken, other])
        shaped = (
            body.call(aten.view.default, body.get_item(cond, i), self._compute_shape(body, i))
            for i in range(len(results))
        )
        return [_copy_contiguous(body, node) for node in shaped]

    def _bind_results(self, carries: Sequence[fx.Node], stacks: Sequence[fx.Node]) -> None:
        """Makes the final `carries` and the `stacks` of rows the results of the loop."""
        builder = self._builder
        results = [self._unpack_carry(builder, node, index) for index, node in enumerate(carries)]
        results += [builder.resize_tensor(node, [self._trip_count]) for node in stacks]
        builder.bind_results(self._loop, results)

    def emit_scan(self, *, is_wrapped: bool) -> None:
        """Emits a scan over the indices. With `is_wrapped`, the body runs inside a cond."""
        builder, initial, count = self._builder, self._initial, self._carry_count
        indices = builder.call(aten.arange.default, self._compute_length(), device="cpu")
        body = GraphBuilder(builder.build, builder)
        carries = [body.add_parameter("carry", example) for example in get_example(initial)]
        index = body.add_parameter("index", get_example(indices).new_empty(()))
        emit = self._emit_wrapped_iteration if is_wrapped else self._emit_iteration
        results = body.set_results(emit(body, index, carries))
        operands = list_operands(builder, [body])
        if any(node.meta.get("unbacked_bindings") for node in _iterate_nodes(body)):
            is_differentiated = _requires_grad(builder, [*initial, *operands])
            is_own = any(node.meta.get("unbacked_bindings") for node in body.graph.nodes)
            if is_differentiated or is_own:
                raise _DataDependentBody(is_differentiated)
        elif any(node.target is while_loop_op for node in _iterate_nodes(body)):
            if _requires_grad(builder, [*initial, *operands]):
                raise _DataDependentBody(is_differentiated=True)
        inputs = [*map(body.capture, operands)]
        copy_viewed_inputs(body.graph, [*carries, *inputs])
        module = body.finish_subgraph([*carries, index, *inputs])
        length = get_example(indices).shape[0]
        examples = [x.new_empty(x.shape) for x in get_example(initial)]
        examples += [x.new_empty((length, *x.shape)) for x in get_example(results[count:])]
        subgraph = builder.add_subgraph("scan_combine_graph", module)
        args = subgraph, initial, [indices], tuple(operands.values())
        scan = builder.add_node(scan_op, args, {}, tuple(examples))
        outputs = [builder.get_item(scan, i) for i in range(len(self._shapes))]
        self._bind_results(outputs[:count], outputs[count:])

    def emit_while_loop(self) -> None:
        """Emits a `while_loop` that carries a flag, the index, the carries and the stacks."""
        builder, loop, count = self._builder, self._loop, self._carry_count
        initial = [
            builder.call(aten.ones.default, [], dtype=torch.bool, device="cpu"),
            builder.call(aten.zeros.default, [], dtype=torch.int64, device="cpu"),
            *self._initial,
        ]
        for position, value in enumerate(loop.results[count:], count):
            shape = [self._compute_length(), *self._compute_shape(builder, position)]
            options = {"dtype": value.example.dtype, "device": value.example.device}
            initial.append(builder.call(aten.zeros.default, shape, **options))
        body, test = GraphBuilder(builder.build, builder), GraphBuilder(builder.build, builder)
        parameters = [body.add_parameter("carry", example) for example in get_example(initial)]
        _, index, *carries = parameters
        results = self._emit_iteration(body, index, carries[:count])
        for position, stack in enumerate(carries[count:], count):
            row = body.call(aten.unsqueeze.default, results[position], 0)
            offset = body.fill_tensor([1], loop.index, torch.int64, get_example(row).device)
            updated = body.call(aten.index_copy.default, stack, 0, offset, row)
            results[position] = _copy_contiguous(body, updated)
        condition: Expr = (
            loop.body.condition if loop.trip_count is None else loop.index + 1 < loop.trip_count
        )
        flag = _copy_contiguous(body, body.compute_tensor_test(body.localize(condition)))
        body.set_results([flag, body.call(aten.add.Tensor, index, 1), *results])
        operands = list_operands(builder, [body])
        test_parameters = [test.add_parameter("carry", x) for x in get_example(initial)]
        test.graph.output(_copy_contiguous(test, test_parameters[0]))
        subgraphs = [
            builder.add_subgraph(stem, graph.finish_subgraph([*own, *map(graph.capture, operands)]))
            for stem, graph, own in (
                ("while_loop_cond_graph", test, test_parameters),
                ("while_loop_body_graph", body, parameters),
            )
        ]
        initial = self._connect_gradients(initial, list(operands))
        examples = tuple(x.new_empty(x.shape) for x in get_example(initial))
        args = *subgraphs, tuple(initial), tuple(operands.values())
        node = builder.add_node(while_loop_op, args, {}, examples)
        outputs = [builder.get_item(node, i) for i in range(2, len(initial))]
        self._bind_results(outputs[:count], outputs[count:])

    def _connect_gradients(self, initial: list[fx.Node], operands: list[fx.Node]) -> list[fx.Node]:
        """Returns `initial` plus an empty sum of each float tensor in it and in `operands`.

        `while_loop` drops the gradient through a carry whose initial value does not require grad.
        """
        builder = self._builder

        def is_float(node: fx.Node) -> bool:
            """Returns whether `node` is a floating-point tensor."""
            return torch.is_tensor(node.meta["val"]) and node.meta["val"].is_floating_point()

        zeros: dict[Any, fx.Node] = {}
        for node in filter(is_float, [*initial, *operands]):
            empty = builder.call(
                aten.slice.Tensor, builder.call(aten.unsqueeze.default, node, 0), 0, 0, 0
            )
            zero, device = builder.call(aten.sum.default, empty), node.meta["val"].device
            zeros[device] = (
                builder.call(aten.add.Tensor, zeros[device], zero) if device in zeros else zero
            )
        connected = list(initial)
        for index, node in enumerate(initial):
            if is_float(node):
                example = node.meta["val"]
                zero = builder.call(
                    aten._to_copy.default, zeros[example.device], dtype=example.dtype
                )
                connected[index] = builder.call(aten.add.Tensor, node, zero)
        return connected
