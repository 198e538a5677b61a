"""Loop coalescing, `flatten("i", "j")`, and its inverse, which `optimize` uses.

Before::

    for i in range(n):
        for j in range(m):
            x[i, j] = 0

After::

    for i_j in range(m*n):
        x[i_j//m, i_j % m] = 0

Legal if no range depends on a loop of the nest: the iterations keep their order.
"""

from dimwise.expr.division import floordiv, mod
from dimwise.expr.factoring import exact_quotient
from dimwise.expr.logic import all_of, at_least
from dimwise.expr.node import DIV, MOD, ONE, ZERO
from dimwise.expr.polynomial import add, multiply
from dimwise.expr.traversal import postorder
from dimwise.index.context import Context
from dimwise.loops.analysis.scopes import holds
from dimwise.loops.ir.nodes import Loop
from dimwise.loops.ir.walk import (
    Names,
    Substitution,
    binders,
    mentions_any,
    own_expressions,
    statements,
)
from dimwise.loops.transforms.nests import (
    check_hoisting,
    trip_count,
)
from dimwise.shapes.domain import defined


def flatten(ctx: Context, nest: list[Loop], names: Names) -> Loop:
    """One loop that runs through the iterations of a nest in the same order."""
    action = f"flatten the loops over {', '.join(loop.var.name for loop in nest)}"
    var = names.symbol("_".join(loop.var.name for loop in nest))
    mapping, count = {}, ONE
    for position, loop in reversed(list(enumerate(nest))):
        check_hoisting(ctx, loop, nest[:position], action)
        extent = trip_count(ctx, loop)
        if extent is ZERO:
            return Loop(var, ZERO, ZERO, ())
        digit = floordiv(var, count)
        mapping[loop.var] = add(loop.start, mod(digit, extent) if position else digit)
        count = multiply(count, extent)
    body = Substitution(mapping, names).block(nest[-1].body)
    return Loop(var, ZERO, count, body, nest[0].parallel, nest[-1].vector)


def unflatten(ctx: Context, loop: Loop, names: Names) -> Loop | None:
    """Two loops for `range(q*d)`, if the body divides the variable by `d`. None otherwise."""
    if loop.start is not ZERO:
        return None
    varying = binders((loop,))
    for node in postorder([e for s in statements(loop.body) for e in own_expressions(s) if e.args]):
        if node.op in (DIV, MOD) and node.args[0] is loop.var:
            inner_count = node.args[1]
            outer_count = exact_quotient(loop.stop, inner_count)
            if outer_count is None or outer_count is ONE or mentions_any(inner_count, varying):
                continue
            if holds(ctx, all_of([defined(inner_count), at_least(inner_count, 0)])):
                outer, inner = (names.symbol(f"{loop.var}_{end}") for end in ("outer", "inner"))
                index = add(multiply(outer, inner_count), inner)
                body = Substitution({loop.var: index}, names).block(loop.body)
                return Loop(outer, ZERO, outer_count, (Loop(inner, ZERO, inner_count, body),))
    return None
