"""Chooses the sizes that a program keeps as its example, for which later tools specialize."""

from collections.abc import Iterable

from dimwise import Expr
from dimwise.expr.node import CONST
from dimwise.torch.domain.size_set import Point, evaluate_at_point
from dimwise.torch.exporter.ir.nodes import Block, Loop, walk_nodes
from dimwise.torch.exporter.ir.scopes import Scope


def find_narrow_sizes(scope: Scope, sizes: Iterable[Expr]) -> list[Expr]:
    """Returns the symbols that vary in `scope`, but not where they and `sizes` exceed 1.

    Stock torch assumes that while it lowers a program, and would specialize them. So the program
    declares a wider range for them, and checks their upper bounds in a way that torch cannot read.
    """
    large = scope
    for size in (*scope.ranges, *sizes):
        if scope.has_symbols(size) and not large.can_prove(size >= 2):
            subset = large.create_subset(size >= 2)
            large = large if subset.point is None else subset
    return [
        symbol
        for symbol, (lower, upper) in scope.ranges.items()
        if upper is not None and lower != upper and (upper < 2 or large.can_prove(symbol >= upper))
    ]


def widen_upper_bound(narrow: list[Expr], size: Expr, upper: int) -> int:
    """Returns the bound to declare for `size`: `upper`, unless it has a symbol in `narrow`."""
    return upper if set(narrow).isdisjoint(size.free_symbols) else 2 * upper + 1


def list_computed_sizes(block: Block) -> list[Expr]:
    """Returns the symbolic sizes of the values in `block`, and the trip counts of its loops."""
    nodes = list(walk_nodes(block.nodes))
    sizes = [size for node in nodes for value in node.results for size in value.shape or ()]
    sizes += [
        node.trip_count for node in nodes if isinstance(node, Loop) and node.trip_count is not None
    ]
    return [size for size in dict.fromkeys(sizes) if size.op != CONST]


def find_typical_point(scope: Scope, sizes: Iterable[Expr], preferred: Point) -> Point | None:
    """Returns a point of `scope` near `preferred` at which as many of `sizes` as possible exceed 1.

    Stock torch specializes a size whose hint is 0 or 1 when it lowers a program.
    """
    wishes = [size >= 2 for size in (*scope.ranges, *sizes) if scope.has_symbols(size)]
    if scope.has_point(preferred) and all(evaluate_at_point(wish, preferred) for wish in wishes):
        return preferred
    for fact in wishes + [symbol == preferred[symbol.name] for symbol in scope.ranges]:
        if not scope.can_prove(fact) and scope.create_subset(fact).point is not None:
            scope = scope.create_subset(fact)
    return scope.find_extreme_point(preferred_minimum=2)
