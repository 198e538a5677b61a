"""The pickled form: a flat list of nodes, so that depth and sharing cost nothing extra.

Pickles name `load`, and must open in every later release. Loading goes through the constructors,
so the normal form is free to change; the operation names and the row layout are not.
"""

from typing import Any, Final

from dimwise.errors import InputError
from dimwise.expr.node import (
    BOOL,
    CONST,
    FLOAT,
    OP_NAMES,
    SUM,
    SYMBOL,
    Expr,
    boolean,
    constant,
    float_constant,
)
from dimwise.expr.substitution import construct
from dimwise.expr.symbols import symbol
from dimwise.expr.traversal import postorder

VERSION: Final = 1
_OPS: Final = {name: op for op, name in OP_NAMES.items()}


def dump(e: Expr) -> tuple[int, list[Any]]:
    rows: list[Any] = []
    position: dict[Expr, int] = {}
    for node in postorder([e]):
        position[node] = len(rows)
        args = tuple([position[arg] for arg in node.args])
        const = node.kind if node.op == SYMBOL else node.const
        # Which sums share a list depends on how they were built, and must not show.
        coefs = node.coefs.copy() if node.op == SUM else node.coefs
        rows.append((OP_NAMES[node.op], node.sort, args, coefs, const, node.name))
    return VERSION, rows


def load(version: int, rows: list[Any]) -> Expr:
    if version != VERSION:
        raise InputError(f"this expression has format {version}; upgrade dimwise to open it")
    nodes: list[Expr] = []
    for operation, sort, args, coefs, const, name in rows:
        op = _OPS[operation]
        if op == SYMBOL:
            node = symbol(name, real=sort == FLOAT, kind=const)
        elif op != CONST:
            node = construct(op, [nodes[arg] for arg in args], coefs, const, name)
        elif sort == FLOAT:
            node = float_constant(float(name))
        else:
            node = boolean(const != 0) if sort == BOOL else constant(const)
        nodes.append(node)
    return nodes[-1]
