"""Finds the rule for an unproved predicate from the code that evaluates it, and applies it.

A Python function is identified by its code object, and C++ by the file name that it passes or by
the running operator. Nothing is learnt from a rule's answer. `rules.py` has the table.
"""

import inspect
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import PureWindowsPath
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch._inductor import decomposition, sizevars
from torch.fx.experimental import sym_node, symbolic_shapes

from dimwise.torch.install.code_objects import walk_code
from dimwise.torch.install.operator_tables import COMPOSITE, set_kernel
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches import tracing
from dimwise.torch.patches.shapes.policies import Query
from dimwise.torch.patches.shapes.predicates import Predicate, classify_expression, classify_node
from dimwise.torch.patches.shapes.rules import DYNAMO_GUARDS, Rule
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import read_expression
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.queries import decide_in_context, decide_predicate
from dimwise.torch.shape_env.sym_nodes import SymNode, get_cached_expr
from dimwise.torch.shape_env.tracing_mode import can_elide_guards

SymBool: Any = torch.SymBool
_function_rules: dict[CodeType, Rule] = {}
_caller_rules: dict[CodeType, Rule] = {}
_static_rules: dict[CodeType, Rule] = {}
_file_rules: dict[str, Rule] = {}
_answer_callbacks: dict[Rule, Callable[[Any], None]] = {}
_forwarding_paths = {
    __file__,
    os.path.dirname(tracing.__file__),
    symbolic_shapes.__file__,
    sym_node.__file__,
    sizevars.__file__,
    torch.__file__,
}
"""The files and directories whose functions only pass a caller's predicate on."""


def find_code_objects(patches: PatchSet, owner: Any, names: str) -> Iterator[CodeType]:
    """Yields the code of `owner`'s functions with the space-separated `names`, nested ones too.

    Each function becomes a dependency of `patches`.
    """
    patches.require(owner, names)
    for name in names.split():
        yield from walk_code(inspect.unwrap(getattr(owner, name)).__code__)


def enable_rules(
    patches: PatchSet, *rules: Rule, on_answer: Callable[[Any], None] | None = None
) -> None:
    """Enables `rules` in the code that they name. Each answer calls `on_answer(shape_env)`.

    `patches` gains their functions as dependencies, and the kernels of their operators.
    """
    for rule in rules:
        for table, owners in (
            (_function_rules, rule.functions),
            (_caller_rules, rule.callers),
            (_static_rules, rule.static_functions),
        ):
            for owner, names in owners.items():
                codes = find_code_objects(patches, pkgutil.resolve_name(owner), names)
                table.update(dict.fromkeys(codes, rule))
        _file_rules.update(dict.fromkeys(rule.files.split(), rule))
        for name in rule.operators.split():
            overload = pkgutil.resolve_name(f"torch:ops.aten.{name}")
            kernel = partial(call_with_rule, rule, overload._op_dk, COMPOSITE)
            set_kernel(patches, overload, COMPOSITE, kernel)
        if on_answer is not None:
            _answer_callbacks[rule] = on_answer


def call_with_rule(rule: Rule, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `function(*args, **kwargs)`, with `rule` enabled during that C++ call.

    `rule` applies to the predicates that no file's rule answers.
    """
    return function(*args, **kwargs)


def add_forwarding_file(path: str) -> None:
    """Declares that the functions in the file `path` only pass their caller's predicates on."""
    _forwarding_paths.add(path)
    _is_forwarding_file.cache_clear()


@cache
def _is_forwarding_file(path: str) -> bool:
    """Returns whether the functions in the file `path` only pass predicates on."""
    return path.startswith(tuple(_forwarding_paths))


@cache
def _get_base_name(path: str) -> str:
    """Returns the last component of the C++ source `path`."""
    return PureWindowsPath(path).name  # splits at either kind of slash


def _find_caller_frame() -> FrameType | None:
    """Returns the frame that evaluates the current predicate, or None for an argument check."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_forwarding_file(frame.f_code.co_filename):
        if frame.f_code is call_with_rule.__code__:
            break
        if frame.f_code.co_name == "expect_true":  # where it fails, eager raises
            return None
        frame = frame.f_back
    return frame


def _find_rules(file: str) -> list[Rule]:
    """Returns the rules for the current predicate. `file` is its C++ source; empty for Python."""
    if (frame := _find_caller_frame()) is None:
        return []
    code = frame.f_code
    if (code.co_filename, code.co_name) == ("<string>", "guard"):
        file = DYNAMO_GUARDS
    if not file:
        return [_function_rules[code]] if code in _function_rules else []
    is_explicit = code is call_with_rule.__code__
    caller_rule = frame.f_locals["rule"] if is_explicit else _caller_rules.get(code)
    return [rule for rule in (_file_rules.get(_get_base_name(file)), caller_rule) if rule]


def _find_committed_answer(cached: CachedExpr) -> bool | None:
    """Returns the value of `cached` that earlier choices, such as guards in lowering, commit to."""
    adapter = cached.adapter
    if (
        proved := decide_predicate(cached, QueryPurpose.CODE)
    ) is not None:  # equal sizes, left for torch to guard on
        return proved
    if cached.choice is None and (
        adapter.fact_store.has_post_export_guards or adapter.deferred_guards
    ):
        return decide_in_context(
            adapter, adapter.fact_store.all_guards, cached.node, [*adapter.deferred_guards]
        )
    return cached.choice


def _apply_rules(
    rules: list[Rule], kinds: Predicate, cached: CachedExpr, query: Any, default: bool | None
) -> bool | None:
    """Returns the answer to `query` of the first of `rules` that lists all its `kinds`, or None.

    `cached` is the cached expression of `query`, and `default` the caller's value for unknown.
    """
    for rule in rules:
        if kinds in rule.predicates and (answer := rule.policy(query, default)) is not None:
            if rule in _answer_callbacks:
                _answer_callbacks[rule](query.shape_env)
            committed = None if answer == query.hint else _find_committed_answer(cached.current)
            return answer if committed is None else committed
    return None


def _answer_node(node: Any, file: str, default: bool | None) -> bool | None:
    """Returns the value of the SymNode `node`, by proof or by a rule; None defers to torch.

    `file` is the C++ source of the predicate, and `default` the caller's value for unknown.
    """
    cached = node.term or get_cached_expr(node)
    if cached is None or node.pytype is not bool:
        return None
    if (proved := decide_predicate(cached, QueryPurpose.PROOF)) is not None or not can_elide_guards(
        node.shape_env
    ):
        return proved
    if (value := cached.adapter.decide_in_scope(cached)) is not None:
        return bool(value)
    rules = _find_rules(file)
    return _apply_rules(rules, classify_node(node), cached, node, default) if rules else None


def _answer_expression(
    rules: list[Rule], env: Any, predicate: Any, default: bool | None
) -> bool | None:
    """Returns the value of the sympy `predicate`, by proof or by one of `rules`, or None.

    `env` is its ShapeEnv, and `default` the caller's value for unknown.
    """
    symbols = predicate.free_symbols
    if not rules or not symbols or not can_elide_guards(env):
        return None
    if (
        not symbols <= tables.get_hints(env).keys()
        or (cached := read_expression(env, predicate)) is None
    ):
        return None
    if (proved := env._maybe_evaluate_static(predicate)) is not None:
        return bool(proved)
    query = Query(env, predicate, bool(tables.evaluate_at_hints(env, predicate)))
    return _apply_rules(
        rules, classify_expression(cached.adapter, predicate), cached, query, default
    )


def is_assumed_by_rule(env: Any, relation: Any, left: Any, right: Any) -> bool:
    """Returns whether a rule assumes `relation(left, right)` of `env` in `statically_known_*`."""
    frame = _find_caller_frame()
    if frame is None or (rule := _static_rules.get(frame.f_code)) is None:
        return False
    return _answer_expression([rule], env, relation(left, right, evaluate=False), None) is True


def register_patches(patches: PatchSet) -> None:
    """Adds the rule lookup to `patches`, at each entry point for a predicate."""
    for table in _function_rules, _caller_rules, _static_rules, _file_rules, _answer_callbacks:
        table.clear()
    patches.require(symbolic_shapes.ShapeEnv, "_maybe_evaluate_static")
    original_bool = patches.original(SymNode, "bool_")
    original_guard_or = patches.original(symbolic_shapes, "_guard_or")
    original_inductor = patches.original(sizevars.SizeVarAllocator, "guard_or_false")
    original_static = patches.original(decomposition, "statically_known_true")

    def patch_native_guard(name: str, default: bool | None) -> None:
        """Patches the SymNode method `name`, by which C++ evaluates with `default`."""
        original = patches.original(SymNode, name)

        @patches.replace(SymNode, name)
        def guard(self: Any, file: str, line: int) -> Any:
            """Returns the value of this predicate for `line` of the C++ source `file`."""
            if (cached := self.term) is not None and cached.answer is not None:
                return cached.answer
            answer = _answer_node(self, file, default)
            return original(self, file, line) if answer is None else answer

    patch_native_guard("guard_bool", default=None)
    patch_native_guard("guard_or_false", default=False)
    patch_native_guard("guard_or_true", default=True)

    @patches.replace(SymNode)
    def bool_(self: Any) -> Any:
        """Returns the value of this predicate for Python: proved, by a rule or guarded."""
        if (cached := self.term) is not None and cached.answer is not None:
            return cached.answer
        answer = _answer_node(self, "", None)
        return original_bool(self) if answer is None else answer

    @patches.replace(symbolic_shapes)
    def _guard_or(a: Any, default: bool) -> Any:
        """Returns the value of `a`: proved, by a rule, guarded, or else `default`."""
        if a is True or a is False:
            return a
        if type(a) is not SymBool or not isinstance(node := a.node, SymNode):
            return original_guard_or(a, default)
        if (cached := node.term) is not None and cached.answer is not None:
            return cached.answer
        answer = _answer_node(node, "", default)
        return original_guard_or(a, default) if answer is None else answer

    @patches.replace(sizevars.SizeVarAllocator)
    def guard_or_false(self: Any, left: Any) -> Any:
        """Returns the value of Inductor's predicate `left`: proved, by a rule or guarded."""
        if isinstance(left, sympy.Basic) and left.free_symbols:
            answer = _answer_expression(_find_rules(""), self.shape_env, left, default=False)
            if answer is not None:
                return answer
        return original_inductor(self, left)

    def statically_known_true(x: Any) -> Any:
        """Returns whether `x` is proved, or is an inequation that a rule assumes."""
        if (is_proved := original_static(x)) or type(x) is not SymBool or not x.node.operation:
            return is_proved
        function, *operands = x.node.operation
        sides = (operand.expr for operand in operands)
        return function is operator.ne and is_assumed_by_rule(x.node.shape_env, sympy.Ne, *sides)

    patches.set(decomposition, "statically_known_true", statically_known_true, everywhere=False)
