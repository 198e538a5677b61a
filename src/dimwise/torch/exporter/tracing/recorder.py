"""Reads the nodes that torch's tracer appends to its FX graph as IR."""

import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, track_tensor_tree
from torch.utils import _pytree as pytree

from dimwise import DimwiseError, Expr
from dimwise.expr.node import CONST
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.ir.arithmetic import ON_EXPRESSIONS
from dimwise.torch.exporter.ir.nodes import Binding, Call, Check, Modes, Node, Value, create_symbol
from dimwise.torch.exporter.ir.rewriting import aten, is_metadata_mutation
from dimwise.torch.exporter.tracing.symbols import SYMBOLIC_TYPES, Symbols
from dimwise.torch.operator_schemas import get_mutated_arguments
from dimwise.torch.shape_env.proxies import pre_dispatch_modes

_KEPT_META = ("stack_trace", "nn_module_stack", "torch_fn", "custom", "source_fn_stack")
_SIZE_READERS = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)
_NORMS = (aten.batch_norm, aten.instance_norm, aten.native_batch_norm)
_CONTIGUOUS_RESULTS = (
    aten.contiguous,
    aten.linear,
    aten.matmul,
    aten.mm,
    aten.bmm,
    aten.layer_norm,
    aten.softmax,
)
"""Some operators whose result has the same strides for all strides of their operands."""
enter_autocast: Any = vars(torch.amp.autocast_mode)["_enter_autocast"]
exit_autocast: Any = vars(torch.amp.autocast_mode)["_exit_autocast"]


def get_storage_id(value: Any) -> int:
    """Returns a number that is equal for tensors that share the storage of `value`."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return int(value.untyped_storage()._cdata) if is_dense else id(value)


def is_in_operator() -> bool:
    """Returns whether an operator's fake kernel is running, during which its tracer is off."""
    return pre_dispatch_modes[0] is None


class Recorder:
    """Appends the IR of each new FX node to `nodes`, which its user replaces for each block."""

    def __init__(self, tracer: Any, symbols: Symbols) -> None:
        """Starts after the placeholders of torch's `tracer`, whose sizes `symbols` reads."""
        self.tracer, self._symbols, self._graph = tracer, symbols, tracer.graph
        self.nodes: list[Node] = []
        self.placeholders: list[Any] = []
        """The value, expression or None for each input of the graph."""
        self.constants: dict[Value, fx.Node] = {}
        """The `get_attr` node of each tensor or object that the graph holds."""
        self.uncertain_layouts: dict[Value, Any] = {}
        """For each value whose strides depend on the arm that a join has taken, that join."""
        self._constant_values: dict[Hashable, Value] = {}
        self._results: dict[fx.Node, Any] = {}
        self._asserts: dict[fx.Node, list[tuple[Any, str, bool]]] = {}
        self._cursor: Any = self._graph._root
        self._default_grad_mode = self._grad_mode = torch.is_grad_enabled()
        self._autocasts: list[tuple[Any, ...]] = []

    def _get_last_node(self) -> Any:
        """Returns the newest FX node."""
        return self._graph._root.prev

    def add_assert(self, predicate: Any, message: str) -> None:
        """Records the runtime assert of the sympy `predicate` after the newest node."""
        last = self._get_last_node()
        self._asserts.setdefault(last, []).append((predicate, message, is_in_operator()))
        if last is self._cursor:
            self._read_asserts(last)

    def drop_failed_call(self) -> None:
        """Removes the newest node if its operator raised."""
        last = self._get_last_node()
        if last is not self._cursor and last.op == "call_function" and "val" not in last.meta:
            self._graph.erase_node(last)

    def adopt_result(self, result: Any) -> None:
        """Gives the tensor `result` the newest node if torch has lost track of it.

        A factory function returns an untracked shallow copy if anything else refers to its result,
        such as a frame in a reference cycle that the garbage collector has not freed yet.
        """
        last = self._get_last_node()
        if type(result) is FakeTensor and result not in self.tracer.tensor_tracker:
            if get_storage_id(last.meta.get("val")) == get_storage_id(result):
                track_tensor_tree(
                    result, fx.Proxy(last, self.tracer), constant=None, tracer=self.tracer
                )

    def read_new_nodes(self) -> None:
        """Appends the IR of the FX nodes that are complete and were not read yet."""
        if self._cursor is (last := self._get_last_node()):
            return
        stop = last.prev if is_in_operator() and "val" not in last.meta else last
        with torch._C.DisableTorchFunction():
            while self._cursor is not stop:
                self._cursor = self._cursor.next
                self._read_node(self._cursor)
                self._read_asserts(self._cursor)

    @contextmanager
    def discard_nodes(self) -> Iterator[None]:
        """Keeps what is traced within the block out of the IR."""
        self.read_new_nodes()
        nodes, self.nodes = self.nodes, []
        try:
            yield
            self.read_new_nodes()
        finally:
            self.nodes = nodes

    def find_value(
        self, tensor: torch.Tensor, proxies: dict[Any, Any] | None = None
    ) -> Value | None:
        """Returns the value of `tensor` in `proxies`, by default now; None if it has leaked."""
        tracker = self.tracer.tensor_tracker
        slot = (tracker.data if proxies is None else proxies).get(tracker.ref_type(tensor))
        if slot is None and torch._subclasses.fake_tensor.is_fake(tensor):
            return None
        node = self.tracer.create_arg(tensor) if slot is None else slot.proxy.node
        self.read_new_nodes()
        value: Value = self._results[node]
        return value

    def track_object(self, item: Any, value: Value | None = None) -> Any:
        """Returns `item`, a new number or else a tensor for `value`, registered with torch."""
        proxy = self.tracer.create_proxy("call_function", operator.pos, (0,), {})
        with torch._C.DisableTorchFunction():
            track_tensor_tree(item, proxy, constant=None, tracer=self.tracer)
        self._results[proxy.node] = self._symbols.read(item) if value is None else value
        return item

    def _read_asserts(self, node: fx.Node) -> None:
        """Appends the checks that follow `node`. One on an operator's inner symbols is its own."""
        for original, message, is_inner in self._asserts.pop(node, ()):
            predicate = self._symbols.read(original)
            if predicate is not None or not is_inner:
                predicate = create_symbol("u") == 0 if predicate is None else predicate
                self.nodes.append(
                    Check(predicate=predicate, message=message, meta=self.read_meta())
                )

    def read_meta(self) -> dict[str, Any]:
        """Returns the source location and module stack of the last call that was read."""
        node = self._cursor
        while node.op != "root" and "nn_module_stack" not in node.meta:
            node = node.prev
        return {key: node.meta[key] for key in _KEPT_META if key in node.meta}

    def _get_modes(self) -> Modes:
        """Returns the grad mode, unless it is the caller's, and the autocasts of the next call."""
        is_default = self._grad_mode == self._default_grad_mode
        return (*([] if is_default else [(self._grad_mode,)]), *self._autocasts)

    def _read_node(self, node: Any) -> None:
        """Reads one FX `node`. One that computes with sizes is read only if a call uses it."""
        target, example = node.target, node.meta.get("val")
        if node.op == "placeholder":
            is_number = example is None or isinstance(example, (*SYMBOLIC_TYPES, int, float, str))
            if not is_number:
                self._results[node] = self._create_value(example, {}, 0)
            self.placeholders.append(self._results.get(node))
        elif node.op == "get_attr":
            self._results[node] = self._read_attribute(node)
        elif target is torch._C._set_grad_enabled:
            self._grad_mode = bool(node.args[0])
        elif target is enter_autocast:
            self._autocasts.append(tuple(node.args))
        elif target is exit_autocast:
            self._autocasts.pop()
        elif target is operator.getitem and isinstance(self._results.get(node.args[0]), list):
            self._results[node] = self._results[node.args[0]][node.args[1]]
        elif getattr(target, "namespace", None) == "profiler":
            self._results[node] = None
        elif not (target in ON_EXPRESSIONS or target in _SIZE_READERS):
            if hasattr(target, "namespace") or not isinstance(example, SYMBOLIC_TYPES):
                self._results[node] = self._read_call(node)

    def _read_attribute(self, node: Any) -> Any:
        """Returns the subgraph that `node` names, or the value of its constant."""
        constant = operator.attrgetter(node.target)(self.tracer.root)
        if isinstance(constant, fx.GraphModule):
            return constant
        key: Hashable = id(constant)
        if [user.target for user in node.users] == [aten.lift_fresh_copy.default]:
            with (
                disable_proxy_modes_tracing(),
                torch.utils._mode_utils.no_dispatch(),
                suppress(RuntimeError),
            ):
                data = constant.detach().contiguous().view(-1).view(torch.uint8)
                key = constant.dtype, constant.device, constant.shape, bytes(data.tolist())
        if key not in self._constant_values:
            self._constant_values[key] = value = self._create_value(constant, {}, 0)
            self.constants[value] = node
        return self._constant_values[key]

    def _read_argument(self, node: Any) -> Any:
        """Returns the value, expression or constant that the FX `node` computes."""
        if node not in self._results:
            example = node.meta["val"]
            expression = self._symbols.read(example)
            if node.target in ON_EXPRESSIONS and (
                expression is None or isinstance(example, torch.SymFloat)
            ):
                operands = pytree.tree_map(as_expr, fx.map_arg(node.args, self._read_argument))
                with suppress(DimwiseError):  # sympy would reassociate floats
                    expression = as_expr(ON_EXPRESSIONS[node.target](*operands))
            if expression is None:
                return self._read_call(node)
            self._results[node] = expression.constant() if expression.op == CONST else expression
        return self._results[node]

    def _read_size(self, size: Any, bindings: dict[Expr, Binding], binding: Binding) -> Expr:
        """Returns the result `size` as IR. For a new symbol, `bindings` gains `binding`."""
        if (expression := self._symbols.read(size)) is not None:
            return expression
        symbol: Any = create_symbol("u", is_real=isinstance(size, torch.SymFloat))
        bindings[symbol] = binding
        original = size.node._expr
        if isinstance(size, torch.SymBool):
            if getattr(original, "rhs", None) == 1 and original.lhs.is_Symbol:
                self._symbols.define_symbol(original.lhs, symbol)
            return as_expr(symbol == 1)
        if original.is_Symbol:
            self._symbols.define_symbol(original, symbol)
            self._symbols.sizes[symbol] = size
        return as_expr(symbol)

    def _create_value(self, example: Any, bindings: dict[Expr, Binding], index: int) -> Value:
        """Returns result `index` of a node for `example`, and adds its new sizes to `bindings`."""
        if not isinstance(example, torch.Tensor):
            return Value(example, None)
        sizes = enumerate(example.shape)
        return Value(
            example, tuple(self._read_size(n, bindings, Binding(index, d)) for d, n in sizes)
        )

    def _read_call(self, node: Any) -> Any:
        """Appends the call that `node` makes, and returns what its users receive."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._read_argument)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        call = Call(
            target=node.target,
            leaves=leaves,
            structure=structure,
            meta=meta,
            modes=self._get_modes(),
        )
        self.nodes.append(call)
        example = node.meta.get("val")
        call.returns_list = isinstance(example, (list, tuple))
        outputs: list[Any] = []
        for index, part in enumerate(
            example if call.returns_list else [example] * (example is not None)
        ):
            call.results.append(self._create_value(part, call.bindings, index))
            is_number = isinstance(part, (*SYMBOLIC_TYPES, int, float))
            outputs.append(
                self._read_size(part, call.bindings, Binding(index, None))
                if is_number
                else call.results[-1]
            )
        self._find_aliases(call, args, kwargs)
        if (
            self.uncertain_layouts
            and getattr(call.target, "overloadpacket", None) not in _CONTIGUOUS_RESULTS
        ):
            for leaf in leaves:
                if isinstance(leaf, Value) and leaf in self.uncertain_layouts:
                    self.uncertain_layouts.update(
                        dict.fromkeys(call.results, self.uncertain_layouts[leaf])
                    )
        if (
            call.written
            and len(call.results) == 1
            and call.aliases
            and call.aliases[0][1] in call.written
        ):
            operand = leaves[call.aliases[0][1]]
            if [*map(id, operand.shape)] == [*map(id, call.results[0].shape or ())]:
                call.results, call.aliases = [], []
                return operand
        return outputs if call.returns_list else next(iter(outputs), None)

    def _find_aliases(self, call: Call, args: Any, kwargs: Any) -> None:
        """Sets the aliases and writes of `call`, whose arguments are `args` and `kwargs`."""
        schema = getattr(call.target, "_schema", None)
        aliased, written = [], []
        if schema is not None:
            given = {parameter.name: arg for parameter, arg in zip(schema.arguments, args)} | kwargs
            if any(result.alias_info is not None for result in schema.returns):
                aliased = [given.get(p.name) for p in schema.arguments if p.alias_info is not None]
            if schema.is_mutable and not is_metadata_mutation(call.target):
                written = get_mutated_arguments(call.target, args, kwargs)
            if call.target.overloadpacket in _NORMS and (
                given.get("training") or given.get("use_input_stats")
            ):
                written = [arg for name, arg in given.items() if name.startswith("running_")]
        aliased_ids, written_ids = (
            {*map(id, pytree.tree_leaves(x))} if x else () for x in (aliased, written)
        )
        is_fresh = call.target is aten.lift_fresh_copy.default
        storages = [get_storage_id(result.example) for result in call.results]
        for leaf_index, leaf in enumerate(call.leaves):
            if isinstance(leaf, Value) and leaf.shape is not None and not is_fresh:
                call.written += [leaf_index] * (id(leaf) in written_ids)
                storage = get_storage_id(leaf.example)
                call.aliases += [
                    (index, leaf_index)
                    for index, other in enumerate(storages)
                    if id(leaf) in aliased_ids or other == storage
                ]
