"""Integer minimum and maximum. Operands are flattened and ordered, and never compared in pairs."""

from dimwise.errors import InputError
from dimwise.expr.node import CONST, MIN, Expr, atom, hash_of


def extremum(op: int, operands: list[Expr]) -> Expr:
    """The `MIN` or `MAX` of integer operands."""
    args: list[Expr] = []
    best: Expr | None = None
    # In order, operands are appended and none has to move.
    for operand in sorted(operands, key=hash_of) if len(operands) > 64 else operands:
        if operand.op == op and not args:
            # Sorted already, which keeps adding one operand to a long list cheap.
            args = operand.args.copy()
            if args[0].op != CONST:
                continue
            operand = args.pop(0)
        for arg in operand.args if operand.op == op else [operand]:
            if arg.op != CONST:
                _insert(args, arg)
            elif best is None or (arg.const < best.const) == (op == MIN):
                best = arg
    if best is not None:
        args.insert(0, best)
    if not args:
        raise InputError("min and max need at least one operand")
    return args[0] if len(args) == 1 else atom(op, args)


def _insert(args: list[Expr], arg: Expr) -> None:
    low, high = 0, len(args)
    while low < high:
        middle = (low + high) >> 1
        if args[middle].hash < arg.hash:
            low = middle + 1
        else:
            high = middle
    if low == len(args) or args[low] is not arg:
        args.insert(low, arg)
