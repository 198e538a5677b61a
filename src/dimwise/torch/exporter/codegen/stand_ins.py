"""Chooses the sizes in terms of which an arm is emitted.

torch traces both sides of a cond at the same sizes, and believes everywhere what it assumes on
either. So an arm that needs `n % 4 == 0 and n >= 12` works on the stand-in `max(n//4*4, 12)`. That
is `n` whenever the arm runs, and what the arm assumes of it is true at every size.
"""

from collections.abc import Iterator, Mapping

import dimwise as dw
from dimwise import Expr
from dimwise.expr.logic import all_of
from dimwise.expr.node import CONST, MOD
from dimwise.expr.operators import as_expr
from dimwise.expr.traversal import postorder
from dimwise.torch.domain.size_set import Point
from dimwise.torch.exporter.ir.arithmetic import select_size
from dimwise.torch.exporter.ir.integer_conditions import restate_in_integers
from dimwise.torch.exporter.ir.nodes import Block
from dimwise.torch.exporter.ir.scopes import Scope
from dimwise.torch.exporter.ir.typical_sizes import find_typical_point, list_computed_sizes


def _clamp_size(symbol: Expr, region: Scope, earlier: Mapping[Expr, Expr], space: Scope) -> Expr:
    """Returns `symbol` clamped to its bounds and residue in `region`, given `earlier` ones."""
    lower, upper = region.compute_bounds(symbol)
    if lower == upper:
        return as_expr(lower)
    for other, stand_in in earlier.items():
        if region.can_prove(symbol == other):
            return stand_in
    size, point = symbol, region.point or {}
    for part in postorder(list(region.facts)):
        if part.op == MOD and part.args[1].op == CONST and size is symbol and point:
            residue = point[symbol.name] % (modulus := part.args[1].const)
            if region.can_prove(symbol % modulus == residue):
                size = (symbol - residue) // modulus * modulus + residue
                lower = (lower or 0) + (residue - (lower or 0)) % modulus
                upper = None if upper is None else upper - (upper - residue) % modulus
    size = dw.max(size, lower or 0)
    return space.simplify_expression(size if upper is None else dw.min(size, upper))


def iterate_stand_ins(arm: Block, space: Scope, point: Point) -> Iterator[dict[Expr, Expr]]:
    """Yields stand-ins for the sizes of `space` in `arm`, cheapest first, for the hints `point`.

    They are: none; each size clamped to its bounds; and a typical point where `arm` does not run.
    """
    yield {}
    facts = [
        fact for fact in arm.scope.facts if space.has_symbols(fact) and not space.can_prove(fact)
    ]
    region, clamped = space.create_subset(*facts), dict[Expr, Expr]()
    for symbol in region.condition.free_symbols if facts else ():
        clamped[symbol] = _clamp_size(symbol, region, clamped, space)
    yield {symbol: size for symbol, size in clamped.items() if size is not symbol}
    if (typical := find_typical_point(region, list_computed_sizes(arm), point)) is None:
        return
    test, exact = restate_in_integers(all_of(facts), space), {}
    for symbol in all_of(facts).free_symbols:
        size = select_size(test, symbol, as_expr(typical[symbol.name]), space)
        lower, upper = region.compute_bounds(symbol)
        # The clamp changes nothing, but shows torch's interval arithmetic the range.
        exact[symbol] = (
            clamped[symbol]
            if lower == upper
            else dw.max(size if upper is None else dw.min(size, upper), lower or 0)
        )
    yield exact
