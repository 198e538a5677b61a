"""Derives the versions of a Triton kernel, each with its condition on the kernel's arguments.

In order of preference: aligned sizes in 32 bits, any sizes in 32 bits, and Inductor's own types.
The first two exist only if their conditions hold at the traced sizes, and the list ends at the
first version whose conditions enforced facts prove.
"""

import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
from torch._inductor.virtualized import V

import dimwise
from dimwise.expr.logic import less_equal
from dimwise.expr.node import Expr, constant
from dimwise.torch.patches.inductor.index_reader import cache_per_shape_env, get_index_reader
from dimwise.torch.patches.inductor.static_queries import is_proved
from dimwise.torch.patches.inductor.triton.alignment import select_aligned_arguments
from dimwise.torch.patches.inductor.triton.masks import fold_comparisons
from dimwise.torch.patches.inductor.triton.narrowing import (
    INT32_MAX,
    KernelArguments,
    Narrowing,
    narrow_kernel,
)
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter
from dimwise.torch.shape_env.caches import CacheLifetime

_KERNEL = re.compile(
    r"(?P<imports>.*?)^(?P<decorators>@triton_heuristics\..*?)"
    r"^(?P<header>def [^\n]*:\n)(?P<body>.*)",
    re.DOTALL | re.MULTILINE,
)
_VECTOR_BYTE_COUNT = 16
_MIN_STEP = 4

# The layers of a model repeat their kernels.
_narrow_kernel = lru_cache(256)(narrow_kernel)
_select_aligned_arguments = lru_cache(256)(select_aligned_arguments)


class KernelVersion(NamedTuple):
    """The source of a kernel, and the conditions that a launch must check."""

    source: str
    triton_meta: dict[str, Any]
    multiples: tuple[tuple[str, int], ...] = ()
    """Pairs of an argument and a number that must divide it."""
    int32_arguments: tuple[str, ...] = ()
    """The arguments that must be between 0 and `INT32_MAX`."""
    bounds: tuple[str, ...] = ()
    """The expressions that must be at most `INT32_MAX`."""
    divisors: tuple[str, ...] = ()
    """The expressions whose multipliers and shifts follow the kernel's original arguments."""


def evaluate_bound(bound: str, values: dict[str, Any], maximum: Any = max) -> Any:
    """Returns the value of the expression `bound` at `values`, with `maximum` for its `max`."""
    return eval(bound, {"max": maximum}, values)


@cache_per_shape_env(CacheLifetime.NEW_FACT)
def _prove_int32(
    adapter: ShapeEnvAdapter, bounds: tuple[str, ...], sizes: tuple[tuple[str, Any], ...]
) -> bool:
    """Returns whether `bounds` and `sizes`, pairs of a name and a value, provably fit 32 bits."""
    reader = get_index_reader(adapter)
    values = {name: adapter.apply_replacements(reader.read_integer(size)) for name, size in sizes}

    def iterate_conditions() -> Iterator[Expr]:
        """Yields the predicates to prove."""
        for value in values.values():
            yield from (less_equal(constant(0), value), less_equal(value, constant(INT32_MAX)))
        for bound in bounds:
            value = evaluate_bound(bound, values, dimwise.max)
            yield less_equal(constant(value) if type(value) is int else value, constant(INT32_MAX))

    return all(is_proved(adapter, condition) for condition in iterate_conditions())


def _find_size_arguments(kernel: Any) -> dict[str, Any]:
    """Returns the sympy value of each size and loop extent that `kernel` takes, by parameter."""
    sizevars, signature = V.graph.sizevars, kernel.triton_meta["signature"]
    sizes = {name: size for size, name in kernel.args.sizevars.items() if name.startswith("ks")}
    sizes |= {f"{tree.prefix}numel": tree.numel for tree in kernel.active_range_trees()}
    return {
        name: sympy.sympify(sizevars.remove_precomputed_replacements(size))
        for name, size in sizes.items()
        if signature[name] in ("i32", "i64", "constexpr")
    }


def _compute_step(signature: dict[str, str]) -> int:
    """Returns the number of elements in a vector of the smallest number type in `signature`."""
    matches = (re.match(r"\*[a-z]+(8|16)", type_name) for type_name in signature.values())
    return max([_MIN_STEP, *(8 * _VECTOR_BYTE_COUNT // int(m[1]) for m in matches if m)])


class _VersionBuilder:
    """Builds the versions of one kernel at one call site."""

    def __init__(self, kernel: Any, parts: re.Match[str], sizes: dict[str, Any]) -> None:
        """Reads `kernel`, whose source has the `parts` of `_KERNEL` and which takes `sizes`."""
        self.parts, self.sizes, self.triton_meta = parts, sizes, kernel.triton_meta
        self.body = fold_comparisons(kernel, textwrap.dedent(parts["body"]), sizes)
        signature = self.triton_meta["signature"]
        self.is_tiled = len(kernel.active_range_trees()) > 1 and not kernel.features.is_reduction()
        self.step = _compute_step(signature)
        self.hints = {name: V.graph.sizevars.optimization_hint(sizes[name]) for name in sizes}
        self.arguments = KernelArguments(
            frozenset(name for name in signature if signature[name].startswith("*")),
            frozenset(sizes),
            frozenset(n for n in sizes if signature[n] == "i64" and sizes[n].free_symbols),
            tuple(tree.prefix for tree in kernel.active_range_trees()),
            kernel.index_dtype == "tl.int64",
        )

    def find_aligned_arguments(self) -> tuple[frozenset[str], frozenset[str]]:
        """Returns the arguments that are proved to be aligned, and those worth a check."""
        sizevars, step = V.graph.sizevars, self.step
        traced = frozenset(
            name
            for name, size in self.sizes.items()
            # A data-dependent size has no hint, and is unlikely to be aligned.
            if self.hints[name] % step == 0 and sizevars.optimization_hint(size, 1) % step == 0
        )
        proved = frozenset(
            name for name in traced if sizevars.statically_known_multiple_of(self.sizes[name], step)
        )
        return proved, _select_aligned_arguments(self.body, self.arguments, proved, traced, step)

    def find_narrowing(self, aligned: frozenset[str]) -> Narrowing | None:
        """Returns the 32-bit kernel for `aligned` arguments, if it pays at the traced sizes."""
        narrowing = _narrow_kernel(self.body, self.arguments, aligned, self.step)
        if narrowing is None or min(self.hints.values()) < 0:
            return None
        # Scalar loads at consecutive 64-bit offsets share one address, and at 32-bit ones do not.
        is_vectorized = any(self.sizes[name].free_symbols for name in aligned)
        if not (is_vectorized or narrowing.has_divisions or self.is_tiled):
            return None
        bounds = (evaluate_bound(b, self.hints) for b in (*narrowing.arguments, *narrowing.bounds))
        return narrowing if max(bounds) <= INT32_MAX else None

    def _build_meta(self, aligned: frozenset[str], narrowing: Narrowing | None) -> dict[str, Any]:
        """Returns the `triton_meta` that declares `aligned`, and the types of `narrowing`."""
        parameters = [*self.triton_meta["signature"].items()]
        attributes = dict(self.triton_meta["configs"][0])
        for index, (name, _) in enumerate(parameters):
            declared = attributes.get((index,), [])
            if name in aligned and self.sizes[name].free_symbols and not declared:
                attributes[index,] = [["tt.divisibility", self.step]]
            if narrowing and name in self.arguments.wide_integers:
                parameters[index] = name, "i32"
        end = max(index for index, (name, _) in enumerate(parameters) if name in self.sizes) + 1
        parameters[end:end] = [(name, "i32") for name in _list_multiplier_names(narrowing)]
        return {**self.triton_meta, "signature": dict(parameters), "configs": [attributes]}

    def build_version(
        self, proved: frozenset[str], checked: frozenset[str], *, is_narrow: bool
    ) -> KernelVersion:
        """Returns the version for the aligned arguments `proved` and `checked`.

        With `is_narrow` it has 32-bit sizes, if the traced sizes allow that.
        """
        narrowing = self.find_narrowing(proved | checked) if is_narrow else None
        triton_meta = self._build_meta(proved | checked, narrowing)
        imports, decorators, header, _ = self.parts.groups()
        decorators = decorators.replace(repr(self.triton_meta), repr(triton_meta))
        multiples = tuple((name, self.step) for name in sorted(checked))
        if narrowing and narrowing.divisors:
            names = ", ".join(_list_multiplier_names(narrowing))
            header = re.sub(r"(.*numel)", rf"\1, {names}", header)
        body = textwrap.indent(narrowing.body if narrowing else self.body, "    ")
        source = f"{imports}{decorators}{header}{body}\n"
        if narrowing is None:
            return KernelVersion(source, triton_meta, multiples)
        version = KernelVersion(source, triton_meta, multiples, divisors=narrowing.divisors)
        if _prove_int32(V.graph.sizevars.shape_env, narrowing.bounds, tuple(self.sizes.items())):
            return version
        return version._replace(int32_arguments=narrowing.arguments, bounds=narrowing.bounds)


def _list_multiplier_names(narrowing: Narrowing | None) -> list[str]:
    """Returns the parameters that `narrowing` adds."""
    count = len(narrowing.divisors) if narrowing else 0
    return [f"{name}{index}" for index in range(count) for name in ("multiplier", "shift")]


def build_versions(kernel: Any, source: str) -> list[KernelVersion]:
    """Returns the versions of the `TritonKernel` `kernel`, whose code is `source`.

    The last has no conditions. The list is empty for a static kernel, and for an unknown layout of
    `source`. Backslashes are escaped there for one particular embedding, so they count as unknown.
    """
    sizes = _find_size_arguments(kernel)
    if not any(size.free_symbols for size in sizes.values()):
        return []
    parts = _KERNEL.fullmatch(source)
    if parts is None or "\\" in source or repr(kernel.triton_meta) not in parts["decorators"]:
        return []
    builder = _VersionBuilder(kernel, parts, sizes)
    proved, checked = builder.find_aligned_arguments()
    versions = [builder.build_version(proved, checked, is_narrow=True)]
    if checked:
        versions.append(builder.build_version(proved, frozenset(), is_narrow=True))
    if versions[-1].int32_arguments:
        versions.append(builder.build_version(proved, frozenset(), is_narrow=False))
    return versions
