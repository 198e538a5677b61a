"""Implements SymInt, SymBool and SymFloat arithmetic on engine expressions.

A model repeats a few hundred distinct operations a hundred thousand times, so an operation is one
lookup in `ShapeEnvAdapter.operations` and one new node. Nodes are never shared, because tracers
compare them by identity.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._logging import _internal as logging_internals
from torch.fx.experimental import proxy_tensor, sym_node
from torch.utils._sympy.reference import TensorReferenceAnalysis

from dimwise.errors import DimwiseError
from dimwise.expr.node import INT, Expr, constant
from dimwise.expr.operators import where
from dimwise.expr.polynomial import total
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.operations import BINARY_OPERATIONS, UNARY_OPERATIONS, BinaryBuilder
from dimwise.torch.shape_env.proxies import (
    get_dispatch_tracer,
    pre_dispatch_modes,
    record_operation,
)
from dimwise.torch.shape_env.sym_nodes import (
    NODE_CLASSES,
    BoolNode,
    SymNode,
    get_cached_expr,
    make_node,
)

type Method = Callable[..., Any]
_new = object.__new__
_INTEGER_OPERATORS = "add sub mul mod floordiv sym_min sym_max eq ne lt le gt ge"


def _build_expression(build: Callable[..., Expr], nodes: Any) -> CachedExpr | None:
    """Returns `build` applied to the expressions of `nodes`, or None if torch must compute it."""
    first = get_cached_expr(nodes[0])
    # torch logs each operation for `draft_export`, which shows where an expression came from.
    if first is None or logging_internals.GET_DTRACE_STRUCTURED:
        return None
    operands = []
    for node in nodes:
        cached = get_cached_expr(node)
        if cached is None or cached.adapter is not first.adapter:
            return None
        operands.append(cached.current.node)
    try:
        adapter: ShapeEnvAdapter = first.adapter
        return adapter.intern_node(build(*operands))
    except DimwiseError as error:
        statistics.record_fallback(error)
        return None


def _compute_operation(
    build: BinaryBuilder, left: Any, right: Any
) -> tuple[CachedExpr, Any] | None:
    """Returns and caches the expression and node class of `build` on `left` and `right`.

    The result is None if torch must compute the operation.
    """
    a, b = get_cached_expr(left), get_cached_expr(right)
    if a is None or b is None:
        return None
    adapter = a.adapter
    entry: tuple[CachedExpr, Any] | None = adapter.operations.get((build, a, b))
    if entry is None:
        cached = _build_expression(lambda x, y: build(adapter, x, y), (left, right))
        if cached is not None:
            entry = adapter.operations[build, a, b] = cached, NODE_CLASSES[cached.node.sort]
    return entry


def _make_binary_method(
    original: Method, function: Any, compute_hint: Any, build: BinaryBuilder
) -> Method:
    """Returns the replacement for `original`, a binary method of SymNode.

    `function` is the operator that a tracer records, `compute_hint` computes the result's hint, and
    `build` its expression.
    """

    def apply_operation(self: Any, other: Any) -> Any:
        """Returns a new node for the operation on `self` and `other`."""
        try:
            left = self.term
            cached, node_class = left.adapter.operations[build, left, other.term]
        except KeyError, AttributeError:
            entry = _compute_operation(build, self, other)
            if entry is None:
                return original(self, other)
            cached, node_class = entry
        result = _new(node_class)
        result.term = cached
        result.shape_env = self.shape_env
        a, b = self._hint, other._hint
        result._hint = None if a is None or b is None else node_class.pytype(compute_hint(a, b))
        if node_class is BoolNode:
            result.operation = function, self, other
        mode = get_dispatch_tracer() or pre_dispatch_modes[0]
        if mode is None:
            return result
        return record_operation(mode, function, self, other, result) or original(self, other)

    return apply_operation


def _make_general_method(original: Method, compute_hint: Any, build: Callable[..., Expr]) -> Method:
    """Returns an uncached replacement for `original`, a less frequent method of SymNode.

    `compute_hint` computes the result's hint, and `build` its expression. Under a tracer, torch
    records the operation and then calls the replacement again without the tracer.
    """

    def apply_operation(*nodes: Any) -> Any:
        """Returns a new node for the operation on `nodes`."""
        mode = get_dispatch_tracer() or pre_dispatch_modes[0]
        cached = None if mode else _build_expression(build, nodes)
        if cached is None:
            return original(*nodes)
        hints = [node._hint for node in nodes]
        result = make_node(cached, None if None in hints else compute_hint(*hints))
        if type(result) is BoolNode:
            result.operation = compute_hint, *nodes
        return result

    return apply_operation


def _make_magic_method(
    original: Method, method: Method, wrap_int: Method, is_reflected: bool
) -> Method:
    """Returns a replacement for the SymInt operator `original` that skips type promotion.

    For two integers it calls the SymNode `method` directly, with the operands swapped if
    `is_reflected`. `wrap_int` converts a Python int to a node.
    """
    integer, boolean = torch.SymInt, torch.SymBool

    def apply_operator(self: Any, other: Any) -> Any:
        """Returns the result of the operator on `self` and `other`."""
        node = self.node
        if not isinstance(node, SymNode):
            return original(self, other)
        if type(other) is int:
            operand = wrap_int(node, other)
        elif type(other) is not integer or not isinstance(operand := other.node, SymNode):
            return original(self, other)
        result = method(operand, node) if is_reflected else method(node, operand)
        if result.constant is not None:
            return result.constant
        wrapper: Any = _new(integer if result.pytype is int else boolean)
        wrapper.node = result
        return wrapper

    return apply_operator


def _reject_operation(*operands: Any) -> Any:
    """Raises NotImplementedError for any `operands`, so that torch keeps the operation scalar."""
    raise NotImplementedError


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of the SymNode and SymInt operators to `patches`."""
    patches.require(sym_node, "_NO_HINT")
    patches.require(proxy_tensor, "_compute_proxy disable_proxy_modes_tracing")
    patches.set(SymNode, "term", None)
    patches.set(SymNode, "deferred_depth", 0)
    patches.set(SymNode, "operation", None)  # of a predicate: its operator, then its operands
    original_wrap_int = patches.original(SymNode, "wrap_int")
    original_maybe_as_int = patches.original(SymNode, "maybe_as_int")
    original_sum = patches.original(SymNode, "sym_sum")

    @patches.replace(SymNode)
    def wrap_int(self: Any, num: int) -> Any:
        """Returns the cached constant node for the Python int `num`."""
        try:
            return self.term.adapter.operations[num]
        except KeyError, AttributeError:
            cached = get_cached_expr(self)
        if cached is None or type(num) is not int:
            return original_wrap_int(self, num)
        node = cached.adapter.operations[num] = make_node(
            cached.adapter.intern_node(constant(num)), num
        )
        node.constant = num
        return node

    @patches.replace(SymNode)
    def maybe_as_int(self: Any) -> Any:
        """Returns the value if the expression is an integer constant, without using sympy."""
        cached = self.term or get_cached_expr(self)
        if cached is None or cached.node.sort != INT:
            return original_maybe_as_int(self)
        return cached.current.value

    @patches.replace(SymNode)
    def sym_sum(self: Any, args: Any) -> Any:
        """Returns the node for the sum of the nodes `args`, built in one pass."""
        add = _make_general_method(
            lambda *_: original_sum(self, args), lambda *a: sum(a), lambda *a: total([*a])
        )
        return add(*args) if args else original_sum(self, args)

    # torch lacks these handlers when it converts float arithmetic to tensor operations, and dimwise
    # emits them where torch has another form. Rejecting them keeps the arithmetic scalar.
    for name in ("python_mod", "expr_cond_pair"):
        patches.set(TensorReferenceAnalysis, name, staticmethod(_reject_operation))

    methods = {}
    for names, function, compute_hint, build in BINARY_OPERATIONS:
        for name in names.split():
            original = patches.original(SymNode, name)
            methods[name] = _make_binary_method(original, function, compute_hint, build)
            patches.replace(SymNode, name)(methods[name])

    def le(self: Any, other: Any) -> Any:
        """Returns `self <= other`, which is True if `other` is the largest 64-bit integer.

        C++ sizes have 64 bits, and C++ makes this comparison to skip `x[:]`, as eager does.
        """
        is_limit = other.constant == sys.maxsize and self.pytype is int
        return self.wrap_bool(True) if is_limit else methods["le"](self, other)

    patches.set(SymNode, "le", le)
    for name, compute_hint, unary in UNARY_OPERATIONS:
        original = patches.original(SymNode, name)
        patches.set(SymNode, name, _make_general_method(original, compute_hint, unary))
    original = patches.original(SymNode, "sym_ite")
    sym_ite = _make_general_method(original, lambda p, a, b: a if p else b, where)
    patches.set(SymNode, "sym_ite", sym_ite)

    for name in _INTEGER_OPERATORS.split():
        for magic_name, is_reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if magic_name in vars(torch.SymInt):
                original = getattr(torch.SymInt, magic_name)
                replacement = _make_magic_method(original, methods[name], wrap_int, is_reflected)
                patches.replace(torch.SymInt, magic_name)(replacement)
