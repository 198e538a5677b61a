"""Which subexpressions are used more than once, and which of them are sure to be computed."""

from dimwise.expr.logic import is_comparison
from dimwise.expr.node import AND, OR, SUM, WHERE, Expr


def operands_of(e: Expr) -> list[Expr]:
    """The nodes whose text appears in that of `e`. A comparison spreads its sum over two sides."""
    return e.args[0].args if is_comparison(e) and e.args[0].op == SUM else e.args


def is_lazy(e: Expr) -> bool:
    """Whether only the first operand is always computed."""
    return e.op == WHERE or e.op == AND or e.op == OR


def count_uses(roots: list[Expr], order: list[Expr]) -> dict[Expr, int]:
    """How often each node is an operand or a root. `order` is the roots' postorder."""
    uses: dict[Expr, int] = {}
    for root in roots:
        uses[root] = uses.get(root, 0) + 1
    for node in reversed(order):
        if node in uses:
            for operand in operands_of(node):
                uses[operand] = uses.get(operand, 0) + 1
    return uses


def sure_sets(order: list[Expr], tracked: list[Expr]) -> dict[Expr, int]:
    """For each node, a bit for each of `tracked` that is computed whenever that node is."""
    sure = {node: 1 << position for position, node in enumerate(tracked)}
    for node in order:
        bits = sure.get(node, 0)
        for operand in node.args[:1] if is_lazy(node) else node.args:
            bits |= sure[operand]
        if node.op == WHERE:
            bits |= sure[node.args[1]] & sure[node.args[2]]
        sure[node] = bits
    return sure
