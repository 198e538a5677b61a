"""Guards the operands on which Python arithmetic raises, such as a divisor of 0.

A compiled graph would return infinity or NaN there, and would lose the model's `except` clause.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.fact_store import QueryPurpose
from dimwise.torch.shape_env.facts import is_exporting, is_in_subgraph
from dimwise.torch.shape_env.queries import decide_predicate, requires_min_size_two
from dimwise.torch.shape_env.sym_nodes import get_cached_expr
from dimwise.torch.shape_env.tracing_mode import can_elide_guards, is_at_declared_minimums
from dimwise.torch.source_locations import is_called_by_model, walk_frames

type Domain = Callable[..., Any]
"""Maps the operands of an operator to the predicate under which it does not raise."""


def _has_nonzero_divisor(dividend: Any, divisor: Any) -> Any:
    """Returns the predicate that `dividend` can be divided by `divisor`."""
    return divisor != 0


def _has_nonnegative_shift(value: Any, shift: Any) -> Any:
    """Returns the predicate that `value` can be shifted by `shift`."""
    return shift >= 0


def _has_finite_power(base: Any, exponent: Any) -> Any:
    """Returns the predicate that `base ** exponent` does not divide by 0."""
    return (base != 0) | (exponent >= 0)


_BINARY_DOMAINS: dict[str, Domain] = {
    "truediv": _has_nonzero_divisor,
    "floordiv": _has_nonzero_divisor,
    "mod": _has_nonzero_divisor,
    "lshift": _has_nonnegative_shift,
    "rshift": _has_nonnegative_shift,
    "pow": _has_finite_power,
}
_UNARY_DOMAINS: dict[str, Domain] = {
    "sym_sqrt": lambda x: x >= 0,
    "sym_log2": lambda x: x > 0,
    "sym_asin": lambda x: (x >= -1) & (x <= 1),
    "sym_acos": lambda x: (x >= -1) & (x <= 1),
}
_NUMBERS = int, float, torch.SymInt, torch.SymFloat


def _guard_domain(predicate: Any) -> None:
    """Guards on `predicate` if it depends on input sizes alone, and may be false."""
    cached = get_cached_expr(predicate.node) if isinstance(predicate, torch.SymBool) else None
    # A float input is no size, and a guard on it would specialize it.
    if cached is None or cached.has_floats() or not cached.adapter.is_hinted(cached):
        return
    env = cached.adapter.env
    if not can_elide_guards(env):
        return
    if not is_exporting(env):
        if decide_predicate(cached, QueryPurpose.PROOF) is None:
            # torch would report the guard as a violation of a range given to `mark_dynamic`.
            tables.drop_declared_ranges(env, predicate.node.expr.free_symbols)
            bool(predicate)
    elif not cached.adapter.is_lowering and is_called_by_model():
        # A branch may run only where its own divisor is valid.
        if is_in_subgraph(frame.f_code.co_filename for frame in walk_frames()):
            return
        if is_at_declared_minimums.get() or not predicate.node.hint:
            bool(predicate)
        elif requires_min_size_two(cached.current):  # torch would reject a guard on a named Dim
            cached.adapter.defer_guard(cached.current.node)


def _patch_binary_method(
    patches: PatchSet, owner: Any, name: str, domain: Domain, is_reflected: bool
) -> None:
    """Adds a guard on `domain` to the binary method `name` of `owner`, in `patches`.

    With `is_reflected`, the operands are swapped.
    """
    original = patches.original(owner, name)

    def apply_operator(self: Any, other: Any) -> Any:
        """Returns the result for `self` and `other`, after guarding on their domain."""
        if isinstance(other, _NUMBERS):
            predicate = domain(other, self) if is_reflected else domain(self, other)
            if predicate is not True:
                _guard_domain(predicate)
        return original(self, other)

    patches.set(owner, name, apply_operator)


def _patch_unary_method(patches: PatchSet, owner: Any, name: str, domain: Domain) -> None:
    """Adds a guard on `domain` to the unary method `name` of `owner`, in `patches`."""
    original = patches.original(owner, name)

    def apply_function(self: Any) -> Any:
        """Returns the result for `self`, after guarding on its domain."""
        _guard_domain(domain(self))
        return original(self)

    patches.set(owner, name, apply_function)


def register_patches(patches: PatchSet) -> None:
    """Adds the domain guards of SymInt and SymFloat arithmetic to `patches`."""
    for owner in torch.SymInt, torch.SymFloat:
        for name, domain in _BINARY_DOMAINS.items():
            for method, is_reflected in (f"__{name}__", False), (f"__r{name}__", True):
                if method in vars(owner):
                    _patch_binary_method(patches, owner, method, domain, is_reflected)
    for name, domain in _UNARY_DOMAINS.items():
        _patch_unary_method(patches, torch.SymFloat, f"__{name}__", domain)
    original_divide = patches.original(SymNode, "truediv")

    @patches.replace(SymNode)
    def truediv(self: Any, other: Any) -> Any:
        """Returns `self / other` for C++, which gives infinity at 0 where a graph would raise."""
        if other.hint and can_elide_guards(self.shape_env) and not is_exporting(self.shape_env):
            other.ne(other.wrap_float(0.0)).bool_()
        return original_divide(self, other)
