"""Restates a condition on floats in integers, which every runtime evaluates alike.

ONNX computes a float of sizes in single precision, and `torch.export.save` rejects `math.floor`.
"""

from itertools import groupby

from dimwise import Expr
from dimwise.expr.logic import all_of, any_of
from dimwise.expr.node import AND, FLOAT, OR
from dimwise.expr.traversal import postorder
from dimwise.torch.domain.size_set import SizeSet, evaluate_at_point

_MAX_VALUE_COUNT = 1 << 17
_MAX_TERM_COUNT = 8
_MAX_PERIOD = 64


def restate_in_integers(predicate: Expr, space: SizeSet) -> Expr:
    """Returns a predicate with no floats that equals `predicate` on `space`, or else `predicate`.

    It evaluates each comparison of one bounded size at every value. So `0.7 * n >= 63` becomes
    `n >= 91`, and `(n / 4).is_integer()` becomes `n % 4 == 0`.
    """
    if all(part.sort != FLOAT for part in postorder([predicate])):
        return predicate
    if predicate.op in (AND, OR):
        parts = [restate_in_integers(part, space) for part in predicate.args]
        return all_of(parts) if predicate.op == AND else any_of(parts)
    if len(predicate.free_symbols) != 1 or predicate.free_symbols[0] not in space.ranges:
        return predicate
    (size,) = predicate.free_symbols
    lower, upper = space.ranges[size]
    if lower is None or upper is None or upper - lower > _MAX_VALUE_COUNT:
        return predicate
    values = range(lower, upper + 1)
    truths = [bool(evaluate_at_point(predicate, {size.name: value})) for value in values]
    runs = [[*run] for holds, run in groupby(values, lambda v: truths[v - lower]) if holds]
    intervals = [
        all_of([size >= run[0]] * (run[0] > lower) + [size <= run[-1]] * (run[-1] < upper))
        for run in runs
    ]
    candidates = [intervals]
    for period in range(2, min(_MAX_PERIOD, len(values) // 2) + 1):
        if truths[period:] == truths[:-period]:
            residues = [value % period for value, holds in zip(values[:period], truths) if holds]
            candidates.append([size % period == residue for residue in residues])
            break
    terms = min(candidates, key=len)
    return any_of(terms) if 0 < len(terms) <= _MAX_TERM_COUNT else predicate
