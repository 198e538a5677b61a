"""Finds, in bytecode, the uses of `is` and `id` whose operands may be tensors."""

import dis
import inspect
from collections import ChainMap
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, MemberDescriptorType

type DottedName = list[str]
_IDENTITY_FUNCTIONS = {("LOAD_GLOBAL", "id")} | {
    (opname, name) for opname in ("LOAD_GLOBAL", "LOAD_ATTR") for name in ("is_", "is_not")
}
_UNKNOWN_TYPES = (property, MemberDescriptorType)
_UNKNOWN = property()


@lru_cache(maxsize=4096)
def find_identity_tests(code: CodeType) -> dict[int, DottedName | None]:
    """Returns, by offset in `code`, the operand of each `id` and the right operand of each `is`.

    An operand is a dotted name, such as `["torch", "float32"]`, or None for anything else.
    `type(x)` is `["x", "__class__"]`. Constants are omitted.
    """
    operands: dict[int, DottedName | None] = {}
    name: DottedName | None = None
    callee: dis.Instruction | None = None  # the global that was loaded just before `name`
    for previous, instruction in pairwise(dis.get_instructions(code)):
        name = None if instruction.is_jump_target else name
        opname, argument = instruction.opname, instruction.argval
        if opname == "IS_OP" and name != []:
            operands[instruction.offset] = name
        elif opname.startswith("LOAD_") and opname != "LOAD_CONST":
            if (opname, argument) in _IDENTITY_FUNCTIONS:
                operands[instruction.offset] = None
        if opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT"):
            name = []
        elif opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in opname:
            is_pair = isinstance(argument, tuple)
            callee = previous if previous.opname == "LOAD_GLOBAL" and not is_pair else None
            name = [argument[-1] if is_pair else argument]
        elif opname == "LOAD_ATTR" and name:
            name = [*name, argument]
        elif opname == "CALL" and argument == 1 and name and callee is not None:
            if callee.argval == "id":
                del operands[callee.offset]
                operands[instruction.offset] = name
            name, callee = [*name, "__class__"] if callee.argval == "type" else None, None
        elif opname != "EXTENDED_ARG":
            name = None
    return operands


def resolve_operand(name: DottedName | None, frame: FrameType) -> object:
    """Returns the operand `name` in `frame` without running any code, or `...` if it is unknown."""
    if name is None:
        return ...
    value = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins).get(name[0], _UNKNOWN)
    for attribute in name[1:]:
        if isinstance(value, _UNKNOWN_TYPES):
            break
        is_class = attribute == "__class__"
        value = type(value) if is_class else inspect.getattr_static(value, attribute, _UNKNOWN)
    return ... if isinstance(value, _UNKNOWN_TYPES) else value
