"""The ways in which a rule answers an unproved predicate without a guard."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sympy
from torch.fx.experimental import _config
from torch.utils._sympy.functions import Max, Min

from dimwise.torch.patches.shapes.predicates import Predicate, classify_node
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.facts import is_exporting
from dimwise.torch.shape_env.queries import decide_in_context
from dimwise.torch.shape_env.tracing_mode import is_building_package, is_size_source

type Policy = Callable[[Any, bool | None], bool | None]
"""Maps a query and the default of `guard_or_*` (None for `bool()`) to an answer, or None to guard.

A query is a boolean SymNode or a `Query`.
"""

_generic_answers: WeakKeyDictionary[Any, dict[Any, bool | None]] = WeakKeyDictionary()
"""By ShapeEnv. It never expires: a predicate that is proved later does not reach a rule."""


class Query(NamedTuple):
    """A sympy predicate of Inductor's, with the attributes of a SymNode that policies read."""

    shape_env: Any
    expr: Any
    hint: bool | None


class UnprovedError(Exception):
    """Raised by `abort_query`, to leave the code that asked."""


def abort_query(query: Any, default: bool | None) -> bool | None:
    """Raises `UnprovedError` for every `query` and `default`."""
    raise UnprovedError


def use_default(query: Any, default: bool | None) -> bool | None:
    """Returns `default` for every `query`: the path that torch has for data-dependent sizes."""
    return default


def use_default_if_hint_agrees(query: Any, default: bool | None) -> bool | None:
    """Returns `default` if `query` has that value in the traced call, and None otherwise."""
    return default if default == query.hint else None


def _can_recompile(query: Any) -> bool:
    """Returns whether torch would guard on `query` in `guard_or_*`, and Dynamo check that guard."""
    is_unguarded = is_exporting(query.shape_env) or _config.backed_size_oblivious
    return query.hint is not None and not is_unguarded


def use_default_unless_slower(query: Any, default: bool | None) -> bool | None:
    """Returns `default`, or None if `query` selects the faster path and Dynamo can recompile."""
    return use_default_if_hint_agrees(query, default) if _can_recompile(query) else default


def _find_deciding_clamps(query: Any) -> list[Any]:
    """Returns each slice clamp on whose selected operand the value of `query` depends.

    `Max(1, size)` belongs to a stride, and is no such clamp.
    """
    env, predicate = query.shape_env, query.expr

    def is_deciding_clamp(clamp: Any) -> bool:
        """Returns whether the predicate's value at the hints depends on the operand of `clamp`."""
        variants = (predicate.xreplace({clamp: operand}) for operand in clamp.args)
        return len({tables.evaluate_at_hints(env, variant) for variant in variants}) > 1

    clamps = sympy.ordered(predicate.atoms(Min, Max))
    return [clamp for clamp in clamps if 1 not in clamp.args and is_deciding_clamp(clamp)]


def use_default_unless_unordered(query: Any, default: bool | None) -> bool | None:
    """Returns `use_default_unless_slower(query, default)`, or None for unrelated sizes.

    Those can be equal by chance, as the sides of a square are, without being 0 or 1.
    """
    is_comparison = classify_node(query) in (Predicate.EQUALITY, Predicate.ORDER)
    if is_comparison and query.operation and _can_recompile(query):
        env, (_, *operands) = query.shape_env, query.operation
        if all(operand.pytype is int for operand in operands):
            left, right = (operand.expr for operand in operands)
            if not (is_proved_at_most(env, left, right) or is_proved_at_most(env, right, left)):
                # A guard on their order alone would make them look related afterwards.
                env.evaluate_expr(sympy.Eq(left, right))
                return None
    answer = use_default_unless_slower(query, default)
    if answer is None and default is not None:
        clamps = _find_deciding_clamps(query)
        if clamps and any(1 in stride.args for stride in query.expr.atoms(Max)):
            return default  # The slice may be empty, and a guard would cost a graph for that case.
        for clamp in clamps:  # Inductor finds a view only in sizes without a clamp.
            query.shape_env.evaluate_expr(sympy.Le(*clamp.args[:2]))
    return answer


def use_default_in_package(query: Any, default: bool | None) -> bool | None:
    """Returns `default` for every `query` in an AOTInductor package, and None elsewhere.

    A package cannot recompile.
    """
    return default if is_building_package() else None


def use_hint_in_package(query: Any, default: bool | None) -> bool | None:
    """Returns the hint of `query` in an AOTInductor package, else None; ignores `default`."""
    return query.hint if is_building_package() else None


def assume_true(query: Any, default: bool | None) -> bool | None:
    """Returns True for a `guard_or_*` on input sizes, and `default` for any other `query`."""
    return default if query.hint is None or default is None else True


def assume_generic_sizes(query: Any, default: bool | None) -> bool | None:
    """Returns the value of `query` for sizes that are not 0, 1 or equal by chance, or None.

    It ignores `default`.
    """
    env, predicate = query.shape_env, query.expr
    answers = _generic_answers.setdefault(env, {})
    if predicate not in answers:
        answers[predicate] = _evaluate_generically(env, predicate)
    return answers[predicate]


def assume_generic_sizes_or_default(query: Any, default: bool | None) -> bool | None:
    """Returns `assume_generic_sizes(query)`, or `default` if that is None."""
    answer = assume_generic_sizes(query, default)
    return default if answer is None else answer


def assume_generic_sizes_or_package_default(query: Any, default: bool | None) -> bool | None:
    """Returns `assume_generic_sizes(query)`, or else `default` in an AOTInductor package."""
    answer = assume_generic_sizes(query, default)
    return use_default_in_package(query, default) if answer is None else answer


def assume_generic_sizes_unless_equal(query: Any, default: bool | None) -> bool | None:
    """Returns `assume_generic_sizes(query)`, or None if an equation in `query` holds by its hint.

    Such an equation may be an argument check. A comparison with 0 is not one. It ignores `default`.
    """
    answer = assume_generic_sizes(query, default)
    equations = query.expr.atoms(sympy.Eq, sympy.Ne)
    if answer != query.hint and any(0 not in equation.args for equation in equations):
        return None
    return answer


def use_hint_unless_equal(query: Any, default: bool | None) -> bool | None:
    """Returns the generic value or the hint of `query`; None if it may be an argument check.

    An equation may be one if `default` is None, as it is for a plain branch.
    """
    answer = assume_generic_sizes_unless_equal(query, default)
    is_check = default is None and query.expr.has(sympy.Eq, sympy.Ne)
    return answer if answer is not None or is_check else query.hint


def assume_positive_sizes(query: Any, default: bool | None) -> bool | None:
    """Returns the value of `query` for positive sizes in an export, and None elsewhere.

    It ignores `default`.
    """
    term = query.term.current
    return (
        decide_in_context(term.adapter, term.adapter.sympy_assumptions, term.node)
        if term.adapter.exported
        else None
    )


def ignore_boundary(query: Any, default: bool | None) -> bool | None:
    """Returns True if `query` is `x != y`, or is `x > y` where `x >= y` is proved; else None.

    It ignores `default`.
    """
    predicate = query.expr
    if isinstance(predicate, sympy.Ne):
        return True
    is_inequality = isinstance(predicate, sympy.Rel) and not isinstance(predicate, sympy.Eq)
    return (is_inequality and _fails_only_at_boundary(query.shape_env, predicate)) or None


def _get_slack(inequality: Any) -> Any:
    """Returns the integer expression that is at least 0 exactly where `inequality` holds."""
    return inequality.gts - inequality.lts - int(isinstance(inequality, (sympy.Gt, sympy.Lt)))


def is_proved_at_most(env: Any, left: Any, right: Any) -> bool:
    """Returns whether the ShapeEnv `env` proves `left <= right`."""
    return env._maybe_evaluate_static(sympy.Le(left, right, evaluate=False)) is sympy.true


def _fails_only_at_boundary(env: Any, inequality: Any) -> bool:
    """Returns whether `env` proves that `inequality` fails by at most 1."""
    return is_proved_at_most(env, -1, _get_slack(inequality))


def _evaluate_at_large_sizes(env: Any, predicate: Any) -> bool | None:
    """Returns the value of `predicate` if it is the same at the hints and at much larger sizes.

    Returns None if a symbol of `predicate` is not a tensor size in `env`: a stride is arbitrary.
    """
    sources = [tables.get_sources(env, symbol) for symbol in predicate.free_symbols]
    if not all(found and is_size_source(found[0]) for found in sources):
        return None
    hints: dict[Any, Any] = {
        symbol: tables.get_hints(env).get(symbol) for symbol in predicate.free_symbols
    }
    if not all(isinstance(hint, sympy.Integer) for hint in hints.values()):
        return None
    try:
        value = predicate.xreplace({symbol: (hint + 1) * 2**20 for symbol, hint in hints.items()})
        return bool(value) if value == predicate.xreplace(hints) else None
    except ZeroDivisionError:
        return None


def _evaluate_generically(env: Any, predicate: Any) -> bool | None:
    """Returns the value of the sympy `predicate` for generic sizes of `env`, or None."""
    if (known := env._maybe_evaluate_static(predicate)) is not None:
        return bool(known)
    if isinstance(predicate, (sympy.Eq, sympy.Ne)):
        return isinstance(predicate, sympy.Ne)
    if isinstance(predicate, (sympy.And, sympy.Or)):
        absorbing_value = isinstance(predicate, sympy.Or)
        answers = {_evaluate_generically(env, operand) for operand in predicate.args}
        return (
            absorbing_value
            if absorbing_value in answers
            else None
            if None in answers
            else not absorbing_value
        )
    if not isinstance(predicate, sympy.Rel):
        return None
    fails_only_at_boundary = _fails_only_at_boundary(env, predicate)
    if fails_only_at_boundary == is_proved_at_most(env, _get_slack(predicate), 0):
        return _evaluate_at_large_sizes(env, predicate)
    return fails_only_at_boundary
