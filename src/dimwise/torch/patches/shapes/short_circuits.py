"""Decides whether a branch of the model's Python code on a size needs a guard.

Under Dynamo, `n > 1 and causal` needs no guard on `n` where `causal` is false anyway. Export takes
`n > 1` for true with no guard, although the program accepts a size of 1. The program then rejects
that size, unless both arms of the branch are equivalent there.
"""

import dis
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._dynamo import symbolic_convert, trace_rules
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dimwise.expr.logic import negation
from dimwise.expr.node import Expr
from dimwise.expr.operators import as_expr
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes.branch_equivalence import (
    Branch,
    OpaqueValue,
    Scope,
    UnsupportedCodeError,
    has_equivalent_arms,
    wrap_value,
)
from dimwise.torch.patches.shapes.rule_dispatch import add_forwarding_file
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.queries import decide_in_context, find_size_one_guards
from dimwise.torch.shape_env.sym_nodes import SymNode, get_cached_expr
from dimwise.torch.shape_env.tracing_mode import can_elide_guards, is_at_declared_minimums
from dimwise.torch.source_locations import find_evaluating_frame, is_model_file

_JUMPS = "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"
_DYNAMO_STATE: dict[Any, bool] = {
    torch.compiler.is_compiling: True,
    torch.compiler.is_dynamo_compiling: True,
    torch.jit.is_scripting: False,  # type: ignore[attr-defined]
    torch.jit.is_tracing: False,  # type: ignore[attr-defined]
}

type _Site = tuple[Branch, Scope]


def _read_dynamo_local(tx: Any, name: str) -> Any:
    """Returns the constant in the local `name` of `tx`, or an `OpaqueValue` tensor or size."""
    variable = tx.symbolic_locals.get(name)
    variable = None if variable is None else variable.realize()
    if isinstance(variable, ConstantVariable):
        return variable.value
    if isinstance(variable, SymNodeVariable):
        return OpaqueValue(variable.sym_num)
    if variable is None or not variable.is_tensor():
        raise UnsupportedCodeError
    return OpaqueValue(variable.as_proxy().node.meta["example_value"])


def _is_inlined_by_dynamo(function: FunctionType) -> bool:
    """Returns whether Dynamo traces `function`. Any other call may give another answer."""
    is_traced = trace_rules.lookup(function) is UserFunctionVariable
    return is_traced and not trace_rules.lookup_callable(function)


def _find_dynamo_site(tx: Any, condition: Any) -> _Site | None:
    """Returns the jump on `condition` that Dynamo's translator `tx` is at, or None."""
    if tx.current_instruction.opname not in _JUMPS:
        return None
    index = tx.indexof[tx.current_instruction]
    has_copy = any(earlier.opname == "COPY" for earlier in tx.instructions[:index][-2:])
    is_copied = has_copy and tx.stack[-1:] == [condition]
    changes = tx.output.side_effects.store_attr_mutations.values()
    scope = Scope(
        partial(_read_dynamo_local, tx),
        tx.f_globals,
        _DYNAMO_STATE,
        is_stale=lambda name: any(name in changed or "__code__" in changed for changed in changes),
        is_inlined=_is_inlined_by_dynamo,
    )
    return Branch(tx.instructions, index, lambda jump: tx.indexof[jump.target], is_copied), scope


@lru_cache(maxsize=256)
def _disassemble_code(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """Returns the instructions of `code`, and the index of each by its offset."""
    instructions = list(dis.get_instructions(code))
    return instructions, {instruction.offset: i for i, instruction in enumerate(instructions)}


def _find_python_site(frame: FrameType) -> _Site | None:
    """Returns the jump whose condition the running `frame` evaluates, or None."""
    instructions, indices = _disassemble_code(frame.f_code)
    current = indices.get(frame.f_lasti)
    if current is None or instructions[current].opname not in ("COMPARE_OP", "TO_BOOL"):
        return None
    index = current + 1
    while instructions[index].opname == "EXTENDED_ARG":
        index += 1
    previous = [instruction.opname for instruction in instructions[:current][-2:]]
    is_copied = instructions[current].opname == "TO_BOOL" and previous[-1] == "COPY"
    # The copy is modelled as a bool, which only a comparison gives.
    if instructions[index].opname not in _JUMPS or (is_copied and previous[0] != "COMPARE_OP"):
        return None
    state = {function: function() for function in _DYNAMO_STATE}
    scope = Scope(lambda name: wrap_value(frame.f_locals[name]), frame.f_globals, state)
    return Branch(instructions, index, lambda jump: indices[jump.jump_target], is_copied), scope


def _is_equal_size(cached: CachedExpr, premise: Expr, *sizes: Any) -> bool:
    """Returns whether `premise` implies that the two `sizes` are equal, for `cached`'s adapter."""
    nodes = []
    for size in sizes:
        if type(size) is int:
            nodes.append(as_expr(size))
        elif isinstance(size, torch.SymInt) and (size := get_cached_expr(size.node)):
            nodes.append(size.current.node)
        else:
            return False
    context = cached.adapter.fact_store.guarded
    return decide_in_context(cached.adapter, context, nodes[0] == nodes[1], [premise]) is True


def _guard_size_one(node: Any, answer: bool, find_site: Callable[[], _Site | None]) -> bool:
    """Makes an export reject a size of 1 at which `answer` for the SymNode `node` may be wrong.

    `find_site` returns the model's branch on `node`. The result is the answer to proceed with.
    """
    cached = get_cached_expr(node)
    if cached is None or not (guards := find_size_one_guards(cached.current, answer=answer)):
        return answer
    if (site := find_site()) is not None:
        branch, scope = site
        premise = negation(cached.current.node) if answer else cached.current.node
        scope = replace(scope, is_equal_size=partial(_is_equal_size, cached, premise))
        if has_equivalent_arms(branch, scope):
            # A short circuit would leave the symbolic condition as the expression's value.
            return branch.fallthrough_value if branch.is_copied else answer
    for guard in guards:
        cached.adapter.defer_guard(guard)
    return answer


def _assumes_min_size_two(node: Any) -> bool:
    """Returns whether the SymNode `node` is a predicate of an export that assumes `size >= 2`."""
    cached = get_cached_expr(node)
    if cached is None or not cached.adapter.exported or cached.adapter.is_lowering:
        return False
    return node.pytype is bool and not is_at_declared_minimums.get()


def _guard_dynamo_branch(tx: Any, predicate: Any, answer: bool, site: _Site | None) -> bool:
    """Returns `answer`, via `_guard_size_one` at `site` if the model in `tx` tests `predicate`."""
    is_assumed = isinstance(predicate, torch.SymBool) and _assumes_min_size_two(predicate.node)
    if is_assumed and is_model_file(tx.f_code.co_filename):
        return _guard_size_one(predicate.node, answer, lambda: site)
    return answer


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of Python's and Dynamo's branch on a predicate to `patches`."""
    add_forwarding_file(__file__)
    patches.require(trace_rules, "lookup lookup_callable")
    original_evaluate = patches.original(SymNodeVariable, "evaluate_expr")
    original_guard = patches.original(symbolic_convert, "guard_bool")
    original_bool = patches.original(SymNode, "bool_")

    @patches.replace(SymNodeVariable)
    def evaluate_expr(self: Any, output_graph: Any = None) -> Any:
        """Returns the value of this predicate, with no guard if both values are equivalent.

        `output_graph` is as in torch's original.
        """
        if not isinstance(self.sym_num, torch.SymBool) or output_graph is None:
            return original_evaluate(self, output_graph)
        tx = output_graph.current_tx
        site = _find_dynamo_site(tx, self) if can_elide_guards(output_graph.shape_env) else None
        if site is not None and has_equivalent_arms(*site):
            return site[0].fallthrough_value
        return _guard_dynamo_branch(tx, self.sym_num, original_evaluate(self, output_graph), site)

    def guard_bool(predicate: Any) -> bool:
        """Returns the value of `predicate`, which is `size != 0` for the model's `if size:`."""
        tx = symbolic_convert.InstructionTranslator.current_tx().output.current_tx
        return _guard_dynamo_branch(tx, predicate, original_guard(predicate), None)

    patches.set(symbolic_convert, "guard_bool", guard_bool, everywhere=False)

    @patches.replace(SymNode)
    def bool_(self: Any) -> Any:
        """Returns the value of this predicate, and guards the model's branch at a size of 1."""
        answer = original_bool(self)
        if _assumes_min_size_two(self) and (frame := find_evaluating_frame()) is not None:
            if is_model_file(frame.f_code.co_filename):
                return _guard_size_one(self, answer, partial(_find_python_site, frame))
        return answer
