"""Makes Inductor order strides without guarding where they may be equal.

It also orders by hint the strides on which torch raises: a `TypeError` in `argsort` if sympy cannot
compare them, and a `KeyError` in `argsort_sym` if they are precomputed. Remove those two
workarounds when torch orders such strides itself.
"""

from typing import Any

import sympy
from torch._inductor import ir, utils
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, symbol_is_type

from dimwise.expr.infix import GREATER, GREATER_EQUAL, LESS
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.index_reader import get_current_env
from dimwise.torch.patches.inductor.static_queries import prove_comparison
from dimwise.torch.patches.shapes import rules
from dimwise.torch.patches.shapes.policies import (
    Query,
    assume_generic_sizes,
    is_proved_at_most,
    use_hint_in_package,
)
from dimwise.torch.patches.shapes.rule_dispatch import enable_rules
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.tracing_mode import can_elide_guards, is_dynamic


class _StrideOrderEnv:
    """A proxy of a ShapeEnv for sorting strides. Strides that tie at size 1 can take any order."""

    def __init__(self, env: Any) -> None:
        """Wraps the ShapeEnv `env`."""
        self.env = env

    def __getattr__(self, name: str) -> Any:
        """Returns the attribute `name` of the wrapped ShapeEnv."""
        return getattr(self.env, name)

    def evaluate_expr(self, predicate: Any) -> Any:
        """Returns the value of the stride comparison `predicate`, guarding as a last resort."""
        result = None
        if has_hint := tables.has_hint(self.env, predicate):
            result = assume_generic_sizes(Query(self.env, predicate, None), None)
        if result is None and isinstance(predicate, (sympy.Gt, sympy.Lt)):
            result = is_proved_at_most(self.env, predicate.lts, predicate.gts) or None
        if result is None and has_hint:
            hint = bool(tables.evaluate_at_hints(self.env, predicate))
            result = use_hint_in_package(Query(self.env, predicate, hint), None)
        return self.env.evaluate_expr(predicate) if result is None else result


def _is_precomputed(stride: Any) -> bool:
    """Returns whether `stride` is a symbol that Inductor defines for a compound size."""
    return isinstance(stride, sympy.Symbol) and symbol_is_type(stride, SymT.PRECOMPUTED_SIZE)


def register_patches(patches: PatchSet) -> None:
    """Adds the replacements of Inductor's stride comparisons to `patches`."""
    enable_rules(patches, rules.LOWERED_STRIDE_ORDER)
    original_argsort = patches.original(utils, "argsort")
    original_argsort_sym = patches.original(utils, "argsort_sym")
    original_at_least = patches.original(ir.Layout, "_stride_expr_ge_or_false")

    @patches.replace(ir.Layout)
    def _stride_expr_ge_or_false(left: Any, right: Any) -> Any:
        """Returns whether stride `left` is ordered at or above `right`, by proof where possible."""
        env = get_current_env()
        if prove_comparison(env, GREATER, left, 0) and prove_comparison(env, GREATER, right, 0):
            if prove_comparison(env, GREATER_EQUAL, left, right):
                return True
            if prove_comparison(env, LESS, left, right):
                return False
        # The caller assumes that the strides differ, so `left <= right` means `left < right`.
        if is_dynamic(left, right) and is_proved_at_most(env, left, right):
            return False
        return original_at_least(left, right)

    @patches.replace(utils)
    def argsort(seq: Any, *args: Any, **kwargs: Any) -> Any:
        """Orders `seq` by its hints if sympy cannot compare it, as Inductor does elsewhere."""
        try:
            return original_argsort(seq, *args, **kwargs)
        except TypeError:
            if get_current_env() is None:
                raise
            return original_argsort(V.graph.sizevars.optimization_hints(seq), *args, **kwargs)

    @patches.replace(utils)
    def argsort_sym(shape_env: Any, seq: Any, *args: Any, **kwargs: Any) -> Any:
        """Orders the strides `seq` with as few guards in `shape_env` as possible."""
        # `shape_env` does not know a block's precomputed strides. Their order affects only speed.
        if any(_is_precomputed(stride) for stride in seq):
            seq = V.graph.sizevars.optimization_hints(seq)
        env = _StrideOrderEnv(shape_env) if can_elide_guards(shape_env) else shape_env
        return original_argsort_sym(env, seq, *args, **kwargs)
