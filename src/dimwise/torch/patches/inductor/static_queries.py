"""Answers Inductor's static queries on sizes and indices, which add no guard."""

from typing import Any

import sympy
from torch._inductor import index_propagation
from torch._inductor.sizevars import SizeVarAllocator

from dimwise.expr import infix, operators
from dimwise.expr.division import mod
from dimwise.expr.logic import all_of, equals, negation
from dimwise.expr.node import BOOL, TRUE, ZERO, Expr
from dimwise.sympy.reader import ConversionError
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.statistics import statistics
from dimwise.torch.patches.inductor.index_reader import (
    cache_per_shape_env,
    enter_loops,
    find_loop_extents,
    get_index_reader,
)
from dimwise.torch.patches.shapes.rule_dispatch import add_forwarding_file, is_assumed_by_rule
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime
from dimwise.torch.shape_env.cross_check import check_at_samples
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.queries import decide_predicate

_COMPARISONS = {
    "statically_known_equals": infix.EQUAL,
    "statically_known_leq": infix.LESS_EQUAL,
    "statically_known_geq": infix.GREATER_EQUAL,
    "statically_known_lt": infix.LESS,
    "statically_known_gt": infix.GREATER,
}
_ASSUMABLE = {infix.GREATER: sympy.Gt, infix.GREATER_EQUAL: sympy.Ge}
"""The comparisons that a rule for `static_functions` can answer."""


def is_proved(adapter: ShapeEnvAdapter, predicate: Expr) -> bool:
    """Returns whether `predicate` follows from the facts of `adapter` that code may rely on."""
    return (
        predicate is TRUE
        or decide_predicate(adapter.intern_node(predicate), QueryPurpose.CODE) is True
    )


def _read_predicate(adapter: ShapeEnvAdapter, expression: Any) -> Expr:
    """Returns the node for `expression`; raises `ConversionError` unless it is a predicate."""
    predicate = get_index_reader(adapter).read(expression)
    if predicate.sort != BOOL:
        raise ConversionError("a queried expression is not a predicate")
    return predicate


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _prove_predicate(adapter: ShapeEnvAdapter, expression: Any) -> bool:
    """Returns whether the sympy predicate `expression` is proved."""
    return is_proved(adapter, _read_predicate(adapter, expression))


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def prove_comparison(adapter: ShapeEnvAdapter, operator: int, left: Any, right: Any) -> bool:
    """Returns whether the comparison of `left` with `right` by the infix `operator` is proved."""
    reader = get_index_reader(adapter)
    return is_proved(adapter, operators.binary(operator, reader.read(left), reader.read(right)))


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _is_multiple(adapter: ShapeEnvAdapter, numerator: Any, denominator: Any) -> bool:
    """Returns whether `numerator` is proved to be a multiple of `denominator`."""
    reader = get_index_reader(adapter)
    x, d = (
        adapter.apply_replacements(reader.read_integer(numerator)),
        adapter.apply_replacements(reader.read_integer(denominator)),
    )
    remainder = mod(x, d)
    # A remainder is undefined where its divisor is 0, so that case must be excluded.
    return remainder is ZERO or is_proved(
        adapter, all_of([negation(equals(d, 0)), equals(remainder, 0)])
    )


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def prove_in_loops(
    adapter: ShapeEnvAdapter, expression: Any, ranges: tuple[tuple[Any, Any], ...]
) -> bool:
    """Returns whether `expression` is proved under `ranges`, pairs of a variable and its extent."""
    predicate = adapter.apply_replacements(_read_predicate(adapter, expression))
    predicate, loops = (
        adapter.fact_store.substitute_facts(predicate),
        find_loop_extents(adapter, dict(ranges), predicate),
    )
    with enter_loops(adapter, loops, predicate) as context:
        result = context.decide(predicate)
        statistics.record_query(context, "decide", predicate, decided=result is not None)
    if result and statistics.is_checking:
        check_at_samples(adapter, predicate, QueryPurpose.CODE, loops=loops)
    return result is True


def _patch_comparison(patches: PatchSet, name: str, operator: int) -> None:
    """Adds a replacement of `SizeVarAllocator.<name>`, which tests `operator`, to `patches`."""
    original = patches.original(SizeVarAllocator, name)

    @patches.replace(SizeVarAllocator, name)
    def is_statically_known(self: Any, left: Any, right: Any) -> Any:
        """Returns whether the comparison of `left` with `right` is proved, or assumed by a rule."""
        result = prove_comparison(self.shape_env, operator, left, right)
        result = original(self, left, right) if result is None else result
        if not result and operator in _ASSUMABLE:
            return is_assumed_by_rule(self.shape_env, _ASSUMABLE[operator], left, right)
        return result


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of Inductor's static queries to `patches`."""
    add_forwarding_file(__file__)
    original_true = patches.original(SizeVarAllocator, "statically_known_true")
    original_multiple = patches.original(SizeVarAllocator, "statically_known_multiple_of")
    original_is_one = patches.original(SizeVarAllocator, "is_size_one_or_false")
    for name, operator in _COMPARISONS.items():
        _patch_comparison(patches, name, operator)

    @patches.replace(SizeVarAllocator)
    def statically_known_true(self: Any, expr: Any) -> Any:
        """Returns whether the engine proves `expr`."""
        result = expr if type(expr) is bool else _prove_predicate(self.shape_env, expr)
        return original_true(self, expr) if result is None else result

    @patches.replace(SizeVarAllocator)
    def statically_known_multiple_of(self: Any, numerator: Any, denominator: Any) -> Any:
        """Returns whether the engine proves that `denominator` divides `numerator`."""
        result = _is_multiple(self.shape_env, numerator, denominator)
        return original_multiple(self, numerator, denominator) if result is None else result

    @patches.replace(SizeVarAllocator)
    def is_size_one_or_false(self: Any, size: Any) -> Any:
        """Returns whether `size` is 1, by proof where possible and else by the original."""
        if prove_comparison(self.shape_env, infix.NOT_EQUAL, size, 1):
            return False
        return prove_comparison(self.shape_env, infix.EQUAL, size, 1) or original_is_one(self, size)

    _patch_propagation(patches)


def _patch_propagation(patches: PatchSet) -> None:
    """Adds the replacements of the bounds checks of `IndexPropagation` to `patches`."""
    propagation = index_propagation.IndexPropagation
    original_init = patches.original(propagation, "__init__")
    original_true = patches.original(propagation, "statically_true")

    @patches.replace(propagation)
    def __init__(self: Any, inner: Any, iter_ranges: Any, *args: Any, **kwargs: Any) -> None:
        """Stores `iter_ranges` without converting it to axioms, which are seldom needed."""
        original_init(self, inner, {}, *args, **kwargs)
        self.iter_ranges = dict(iter_ranges)

    @patches.replace(propagation)
    def statically_true(self: Any, e: Any) -> Any:
        """Returns whether `e` is proved within the ranges of the loops and indirect indices."""
        ranges = (*self.iter_ranges.items(), *self.indirect_var_ranges.items())
        result = prove_in_loops(self.shape_env, e, ranges)
        if result is None:
            with_axioms = object.__new__(propagation)
            original_init(with_axioms, None, self.iter_ranges, self.indirect_var_ranges)
            return original_true(with_axioms, e)
        return result
