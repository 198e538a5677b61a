"""Memoizes index substitution and printing, which Inductor repeats for every pass and layer."""

from typing import Any

import sympy
from torch._inductor import utils
from torch._inductor.codegen import common, cpp_utils

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.inductor.index_reader import cache_per_shape_env, get_current_env
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime


def _patch_printing(patches: PatchSet, printer: Any) -> None:
    """Adds memoized printing methods for the class `printer` to `patches`."""
    original = patches.original(printer, "doprint")

    @cache_per_shape_env(CacheLifetime.REPLACEMENT)
    def format_expression(adapter: ShapeEnvAdapter, instance: Any, expr: Any) -> Any:
        """Returns the text that the printer `instance` gives for `expr`."""
        return original(instance, expr)

    @patches.replace(printer)
    def doprint(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the original's text for `expr`, cached."""
        # A subclass may print by the state of its kernel.
        is_cacheable = (
            type(self) is printer and isinstance(expr, sympy.Expr) and not args and not kwargs
        )
        text = format_expression(get_current_env(), self, expr) if is_cacheable else None
        return original(self, expr, *args, **kwargs) if text is None else text

    original_term = patches.original(printer, "parenthesize")

    @cache_per_shape_env(CacheLifetime.REPLACEMENT)
    def format_term(adapter: ShapeEnvAdapter, instance: Any, item: Any, level: int) -> Any:
        """Returns the text that the printer `instance` gives for `item` at precedence `level`."""
        return original_term(instance, item, level)

    @patches.replace(printer)
    def parenthesize(self: Any, item: Any, level: int, strict: bool = False) -> Any:
        """Caches the text of a product `item`: the offsets of a concatenation share such terms."""
        is_cacheable = type(self) is printer and type(item) is sympy.Mul and not strict
        text = format_term(get_current_env(), self, item, level) if is_cacheable else None
        return original_term(self, item, level, strict) if text is None else text


def register_patches(patches: PatchSet) -> None:
    """Adds the memoized substitution and printing functions to `patches`."""
    original_subs = patches.original(utils, "sympy_subs")
    _patch_printing(patches, cpp_utils.CppPrinter)
    _patch_printing(patches, common.PythonPrinter)

    @cache_per_shape_env(CacheLifetime.REPLACEMENT)
    def substitute_symbols(adapter: ShapeEnvAdapter, expr: Any, pairs: Any, types: Any) -> Any:
        """Returns `expr` with the replacements in `pairs`. `types` only extends the cache key."""
        return original_subs(expr, dict(pairs))

    @patches.replace(utils)
    def sympy_subs(expr: Any, replacements: Any) -> Any:
        """Returns the original's result for `expr` and `replacements`, cached."""
        result = None
        if isinstance(expr, sympy.Expr) and expr.args:
            types = tuple(map(type, replacements.values()))  # 1 and 1.0 are equal keys
            result = substitute_symbols(get_current_env(), expr, tuple(replacements.items()), types)
        return original_subs(expr, replacements) if result is None else result
