"""Guards the sizes of 1 at which a tensor changes its memory format.

An image with one channel or one pixel is both contiguous and channels last, and eager picks a
format from the strides of its dimensions of size 1. The choice shows once an operator enlarges that
dimension. Other permuted layouts can become channels last at a size of 1 too.
"""

import math
import operator
import sys
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain, combinations
from typing import Any

import sympy
import torch
from torch import _prims_common
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false, statically_known_true

from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.patches.shapes.rule_dispatch import find_code_objects
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, get_hint

_MAX_UNIT_SIZES = 4
"""The most input sizes that the search for permuted views sets to 1 together."""
_ENLARGING_DECOMPOSITIONS = """_upsample_nearest _upsample_linear upsample_bicubic2d_default
_reflection_or_replication_pad"""
"""These run above the fake tensors, which therefore never see the operator whole."""


def _has_both_formats(image: Any) -> Any:
    """Returns the predicate that `image` has one channel or one pixel."""
    return (image.shape[1] == 1) | reduce(operator.and_, (side == 1 for side in image.shape[2:]))


def _guard_unit_sizes(predicate: Any, image: Any) -> None:
    """Guards on `predicate`. If it holds, also specializes the sizes of `image` that are 1."""
    if guard_or_false(predicate):
        for size in image.shape[1:]:
            if get_hint(size) == 1:
                guard_int(size)


def _is_dynamic_channels_last(value: Any) -> bool:
    """Returns whether `value` is a symbolic 4-D or 5-D fake tensor with its channels innermost."""
    if type(value) is not FakeTensor or value.ndim not in (4, 5) or value.layout != torch.strided:
        return False
    stride = value.stride(1)
    return type(stride) is int and stride == 1 and bool(get_guard_elision_env(*value.shape))


def _guard_enlargement(operands: Any, result: Any) -> None:
    """Guards that none of `operands` has both formats where `result` has only one."""
    for image in filter(_is_dynamic_channels_last, operands):
        if not statically_known_true(is_ambiguous := _has_both_formats(image)):
            _guard_unit_sizes(is_ambiguous & torch.sym_not(_has_both_formats(result)), image)


def _guard_permuted_image(image: Any) -> None:
    """Guards that no sizes of 1 put `image`, which is not channels last, into that order."""
    sizes, strides = image.shape, image.stride()
    hints = [get_hint(stride) for stride in strides]
    if None in hints or 0 in hints or hints == sorted(hints, reverse=True):  # type: ignore[type-var]
        return
    innermost_first = [1, *reversed(range(2, image.ndim)), 0]
    inversions = [
        (sizes[inner] == 1) | (sizes[outer] == 1)
        for inner, outer in combinations(innermost_first, 2)
        if hints[inner] > hints[outer]  # type: ignore[operator]
    ]
    if inversions:
        guard_or_false(reduce(operator.and_, inversions))


def guard_input_format(tensor: Any) -> None:
    """Guards that the graph input `tensor`, if it is channels last, is not also contiguous."""
    if _is_dynamic_channels_last(tensor):
        guard_or_false(_has_both_formats(tensor))


def _is_permuted_view(sizes: list[int], strides: list[int], target_shape: list[int]) -> bool:
    """Returns whether `sizes` and `strides` have a view of `target_shape` with permuted strides."""
    if min(sizes) < 1 or math.prod(sizes) != math.prod(target_shape):
        return False
    view_strides = fake_impls._compute_stride(sizes, strides, target_shape) or ()
    significant = [stride for stride, size in zip(view_strides, target_shape) if size > 1]
    return significant != sorted(significant, reverse=True)


@lru_cache(maxsize=256)
def _find_permuting_symbols(layouts: Any, hints: Any) -> list[tuple[Any, ...]]:
    """Returns each minimal set of symbols at whose value 1 a reshape is a permuted view.

    `layouts` has the sympy sizes, strides and target shape, and `hints` the (symbol, hint) pairs.
    """
    symbols = [symbol for symbol, hint in hints if hint > 1]
    found: list[tuple[Any, ...]] = []
    for count in range(1, _MAX_UNIT_SIZES + 1):
        for subset in combinations(symbols, count):
            point = dict(hints) | dict.fromkeys(subset, sympy.S.One)
            with suppress(ZeroDivisionError):
                values = [[int(e.xreplace(point)) for e in layout] for layout in layouts]
                if not any(set(earlier) <= set(subset) for earlier in found):
                    found += [subset] if _is_permuted_view(*values) else []
    return found


def guard_permuted_views(sizes: Any, strides: Any, target_shape: Any) -> None:
    """Guards against input sizes of 1 at which a reshape that copies would be a permuted view.

    The copy is contiguous, so later results would have other strides than eager's. For sizes
    `(h, c, w)` with strides `(c * w, 1, c)` and the target `(c, h, w)`, the guard is `h != 1`.

    It applies to a reshape from `sizes` and `strides` to `target_shape`.
    """
    if (env := get_guard_elision_env(*sizes)) is None:
        return
    layouts = tuple(tuple(map(sympy.sympify, part)) for part in (sizes, strides, target_shape))
    if tables.has_hint(env, expressions := sympy.Tuple(*chain(*layouts))):
        hints = tuple(
            (s, tables.get_hints(env)[s]) for s in sympy.ordered(expressions.free_symbols)
        )
        for subset in _find_permuting_symbols(layouts, hints):
            env.evaluate_expr(sympy.And(*(sympy.Eq(symbol, 1) for symbol in subset)))


def register_patches(patches: PatchSet) -> None:
    """Adds the guards on ambiguous memory formats to `patches`."""
    enlarging = {*find_code_objects(patches, decompositions, _ENLARGING_DECOMPOSITIONS)}
    original_suggest = patches.original(_prims_common, "suggest_memory_format")
    original_dispatch = patches.original(FakeTensorMode, "dispatch")

    @patches.replace(_prims_common)
    def suggest_memory_format(x: Any) -> Any:
        """Returns the memory format of `x`, guarded against the sizes of 1 that change it."""
        memory_format = original_suggest(x)
        if x.layout is torch.strided and x.ndim in (4, 5) and get_guard_elision_env(*x.shape):
            if memory_format is torch.contiguous_format:
                _guard_permuted_image(x)
            elif sys._getframe(1).f_code in enlarging:
                _guard_unit_sizes(_has_both_formats(x), x)
        return memory_format

    @patches.replace(FakeTensorMode)
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Returns `func(*args)`, with a guard if it enlarges a channels-last operand.

        `types` and `kwargs` are as in torch's original.
        """
        result = original_dispatch(self, func, types, args, kwargs)
        first = result[0] if type(result) is tuple and result else result
        if _is_dynamic_channels_last(first) and args and not getattr(func, "is_view", True):
            if func.namespace == "aten":
                _guard_enlargement(args[0] if isinstance(args[0], (list, tuple)) else args, first)
        return result
