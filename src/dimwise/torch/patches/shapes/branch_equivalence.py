"""Interprets the bytecode after a conditional jump, to show that its outcome does not matter.

In `n > 1 and causal` with `causal` False, both values of `n > 1` reach the end of the test with
False on the stack. In `if len(x) != n: x = x.expand(n, -1)`, the call changes nothing where the
condition is false. The interpreter has no side effects, and stops at any other kind of code.
"""

import dis
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import signature
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

_MAX_INSTRUCTIONS = 32
_MAX_CALL_DEPTH = 3
_NO_OPERATIONS = "NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "PUSH_NULL"  # NULL is not modelled


class UnsupportedCodeError(Exception):
    """The interpreter cannot evaluate an instruction without side effects or a guard."""


@dataclass(frozen=True, eq=False)
class OpaqueValue:
    """A value that is not None and whose truth is unknown. It equals only the same object."""

    value: Any

    def __eq__(self, other: object) -> bool:
        """Returns whether `other` wraps the same object."""
        return isinstance(other, OpaqueValue) and other.value is self.value


class _ExpandMethod(NamedTuple):
    """The bound method `expand` of `receiver`, which wraps a tensor."""

    receiver: OpaqueValue


@dataclass(frozen=True)
class Scope:
    """The names that interpreted code reads. Each callback may raise `UnsupportedCodeError`."""

    read_local: Callable[[str], Any]
    """Maps the name of a local variable to a constant or an `OpaqueValue`."""
    globals: Mapping[str, Any]
    tracing_state: Mapping[Any, bool]
    """The result of each function that tests for tracing, such as `is_compiling`."""
    is_stale: Callable[[str], bool] = lambda name: False
    """Whether the tracer holds a newer value of a global than its namespace does."""
    is_inlined: Callable[[FunctionType], bool] = lambda function: True
    is_equal_size: Callable[[Any, Any], bool] | None = None
    """Whether two sizes are equal for the inputs in question. None excludes `expand`."""
    call_depth: int = 0


@dataclass(frozen=True)
class Branch:
    """The conditional jump `instructions[index]`. `get_target` maps a jump to its target index."""

    instructions: Sequence[Any]
    index: int
    get_target: Callable[[Any], int]
    is_copied: bool
    """Whether the condition stays on the stack, as the value of an `and` or an `or`."""

    @property
    def fallthrough_value(self) -> bool:
        """Returns the value of the condition for which the jump is not taken."""
        return "IF_FALSE" in self.instructions[self.index].opname


@dataclass
class _Interpreter:
    """The state of one path through the code of `scope`."""

    scope: Scope
    stack: list[Any]
    assigned: dict[str, Any] = field(default_factory=dict)

    def execute_instruction(self, instruction: Any) -> bool:
        """Runs `instruction`, and returns whether it jumps."""
        name, argument, stack = instruction.opname, instruction.argval, self.stack
        if name.startswith("POP_JUMP_IF_"):
            return self._evaluate_jump(name)
        if name in ("LOAD_FAST", "LOAD_FAST_BORROW"):
            stack.append(self._read_local(argument))
        elif name in ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"):
            stack += map(self._read_local, argument)
        elif name == "STORE_FAST":
            self.assigned[argument] = stack.pop()
        elif name in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT"):
            stack.append(argument)
        elif name == "LOAD_GLOBAL":
            stack.append(self._read_global(self.scope.globals, argument))
        elif name == "LOAD_ATTR":
            stack[-1] = self._read_attribute(stack[-1], argument)
        elif name == "IMPORT_NAME" and (argument, *stack[-2:]) == ("torch", 0, None):
            stack[-2:] = [torch]
        elif name == "CALL":
            arguments = [stack.pop() for _ in range(instruction.arg)][::-1]
            stack[-1] = self._evaluate_call(stack[-1], arguments)
        elif name == "COPY" and instruction.arg == 1:
            stack.append(stack[-1])
        elif name == "POP_TOP":
            stack.pop()
        elif name == "IS_OP" and stack[-1] is None:
            stack[-2:] = [(stack[-2] is None) != bool(instruction.arg)]
        elif name in ("UNARY_NOT", "TO_BOOL") and not isinstance(stack[-1], OpaqueValue):
            stack[-1] = bool(stack[-1]) == (name == "TO_BOOL")
        elif name not in _NO_OPERATIONS:
            raise UnsupportedCodeError
        return False

    def describe_state(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the stack and the changed locals, with types so that 1 differs from True."""
        assigned = {
            name: (type(value), value)
            for name, value in self.assigned.items()
            if not (isinstance(value, OpaqueValue) and value == self.scope.read_local(name))
        }
        return [(type(value), value) for value in self.stack], assigned

    def _evaluate_jump(self, opname: str) -> bool:
        """Pops the condition, and returns whether the jump `opname` is taken."""
        value = self.stack.pop()
        if opname.endswith("NONE"):
            return (value is None) != ("NOT_NONE" in opname)
        if isinstance(value, OpaqueValue):
            raise UnsupportedCodeError
        return bool(value) == ("TRUE" in opname)

    def _read_local(self, name: str) -> Any:
        """Returns the value of the local variable `name` on this path."""
        return self.assigned[name] if name in self.assigned else self.scope.read_local(name)

    def _read_global(self, namespace: Mapping[str, Any], name: str) -> Any:
        """Returns the module or function `name` in `namespace`."""
        found = namespace.get(name)
        if self.scope.is_stale(name) or not isinstance(found, (ModuleType, FunctionType)):
            raise UnsupportedCodeError
        return found

    def _read_attribute(self, owner: Any, name: str) -> Any:
        """Returns the attribute `name` of `owner`: a Python module, a layer or a tensor."""
        if isinstance(owner, ModuleType):
            return self._read_global(vars(owner), name)
        value = owner.value if isinstance(owner, OpaqueValue) else None
        if isinstance(value, torch.nn.Module) and not hasattr(type(value), name):
            return wrap_value(vars(value)[name])
        if isinstance(value, torch.Tensor) and name == "expand":
            return _ExpandMethod(owner)
        raise UnsupportedCodeError

    def _evaluate_call(self, function: Any, arguments: list[Any]) -> Any:
        """Returns `function(*arguments)`, if it tests for tracing or expands nothing."""
        if isinstance(function, _ExpandMethod):
            return self._evaluate_expand(function.receiver, arguments)
        scope = self.scope
        if arguments or type(function) is not FunctionType or scope.call_depth == _MAX_CALL_DEPTH:
            raise UnsupportedCodeError
        if function in scope.tracing_state:
            return scope.tracing_state[function]
        if not scope.is_inlined(function) or vars(function) or signature(function).parameters:
            raise UnsupportedCodeError
        no_locals: dict[str, Any] = {}
        scope = replace(
            scope,
            read_local=no_locals.__getitem__,
            globals=function.__globals__,
            call_depth=scope.call_depth + 1,
        )
        callee = _Interpreter(scope, [])
        for instruction in dis.get_instructions(function):
            if instruction.opname == "RETURN_VALUE":
                return callee.stack.pop()
            if callee.execute_instruction(instruction):
                break
        raise UnsupportedCodeError

    def _evaluate_expand(self, tensor: OpaqueValue, arguments: list[Any]) -> OpaqueValue:
        """Returns `tensor`, if each size in `arguments` is -1 or equals the size that it has."""
        sizes = [size.value if isinstance(size, OpaqueValue) else size for size in arguments]
        is_equal, shape = self.scope.is_equal_size, tensor.value.shape
        if is_equal is None or len(sizes) != len(shape):
            raise UnsupportedCodeError
        for new, old in zip(sizes, shape):
            if not ((type(new) is int and new == -1) or is_equal(new, old)):
                raise UnsupportedCodeError
        return tensor


def wrap_value(value: Any) -> Any:
    """Returns `value` if it is an immutable constant, and otherwise an `OpaqueValue` of it."""
    return value if value is None or type(value) in (bool, int, float, str) else OpaqueValue(value)


def _find_reachable_states(branch: Branch, scope: Scope, answer: bool) -> list[Any]:
    """Returns each state that `branch` reaches in `scope` if its condition is `answer`."""
    interpreter = _Interpreter(scope, [answer] * (1 + branch.is_copied))
    index, states = branch.index, []
    try:
        for _ in range(_MAX_INSTRUCTIONS):
            instruction = branch.instructions[index]
            index = (
                branch.get_target(instruction)
                if interpreter.execute_instruction(instruction)
                else index + 1
            )
            states.append((index, interpreter.describe_state()))
    except UnsupportedCodeError, LookupError:
        pass
    return states


def has_equivalent_arms(branch: Branch, scope: Scope) -> bool:
    """Returns whether both outcomes of `branch` reach one instruction in one state in `scope`."""
    answer = branch.fallthrough_value
    # Dynamo guards the globals that it reads, and it will read only those of the arm that is taken.
    jump_states = _find_reachable_states(branch, replace(scope, globals={}), not answer)
    return any(state in jump_states for state in _find_reachable_states(branch, scope, answer))
