"""Converts Inductor's sympy expressions and loop ranges to the engine's form."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import ModularIndexing
from torch.utils._sympy.symbol import SymT, symbol_is_type

from dimwise import Context
from dimwise.errors import DimwiseError
from dimwise.expr.division import floordiv, mod
from dimwise.expr.logic import at_least, select
from dimwise.expr.node import FLOAT, INT, SYMBOL, Expr
from dimwise.expr.operators import absolute, negative
from dimwise.expr.traversal import symbols_of
from dimwise.sympy.reader import ConversionError, Reader
from dimwise.torch.install.statistics import CrossCheckError, statistics
from dimwise.torch.shape_env.adapter import ShapeEnvAdapter, get_adapter
from dimwise.torch.shape_env.caches import Cache, CacheLifetime


class IndexReader(Reader):
    """Reads `ModularIndexing` as kernels compute it: a remainder has its operand's sign."""

    def __init__(self, adapter: ShapeEnvAdapter) -> None:
        """Creates a reader that shares its symbols with `adapter`."""
        super().__init__()
        self.adapter = adapter
        self.symbols = adapter.reader.symbols

    def read_symbol(self, original: Any) -> Expr:
        """Returns the engine's symbol for sympy's `original`, which must not be a float."""
        if original.is_real is None and symbol_is_type(original, SymT.TMP):
            return super().read_symbol(original)  # a loaded index, which may lack assumptions
        symbol = self.adapter.reader.read(original)
        if symbol.sort == FLOAT:  # torch keeps ranges for these, and the engine does not
            raise ConversionError("an index contains a float symbol")
        return symbol

    def read(self, expression: Any) -> Expr:
        """Returns the engine's node for the sympy `expression`, or raises `ConversionError`."""
        if type(expression) is not ModularIndexing or expression in self.nodes:
            if not isinstance(expression, (sympy.Basic, int)):
                raise ConversionError(f"unsupported index type {type(expression).__name__}")
            return super().read(expression)
        x, d, m = (self.read_integer(arg) for arg in expression.args)
        quotient, modulus = floordiv(x, d), m if self._is_nonnegative(m) else absolute(m)
        node = mod(quotient, modulus)
        if not self._is_nonnegative(quotient):
            node = select(at_least(quotient, 0), node, negative(mod(negative(quotient), modulus)))
        self.nodes[expression] = node
        return node

    def read_integer(self, expression: Any) -> Expr:
        """Returns the node for `expression`; raises `ConversionError` unless it is an integer."""
        node = self.read(expression)
        if node.sort != INT:
            raise ConversionError("an index is not an integer")
        return node

    def read_variable(self, expression: Any) -> Expr:
        """Returns the node for `expression`; raises `ConversionError` unless it is a symbol."""
        node = self.read_integer(expression)
        if node.op != SYMBOL:
            raise ConversionError("a loop variable is not a symbol")
        return node

    def _is_nonnegative(self, e: Expr) -> bool:
        """Returns whether the enforced ranges prove `e >= 0`."""
        lower = self.adapter.enforced_ranges.compute_rough_bounds(e).lower
        return lower is not None and lower >= 0


_READER: Cache[None, IndexReader] = Cache("the index reader", CacheLifetime.REPLACEMENT)


def get_index_reader(adapter: ShapeEnvAdapter) -> IndexReader:
    """Returns the cached `IndexReader` of `adapter`."""
    cache = adapter.caches.get_table(_READER)
    if None not in cache:
        cache[None] = IndexReader(adapter)
    return cache[None]


def get_code_context(adapter: ShapeEnvAdapter, *expressions: Expr) -> Context:
    """Returns a context with the facts on `expressions` that `QueryPurpose.CODE` allows."""
    return adapter.fact_store.guarded.get_context(*expressions)


def get_current_env() -> Any:
    """Returns the ShapeEnv of the graph being lowered, or None."""
    return getattr(getattr(V.graph, "sizevars", None), "shape_env", None)


def cache_per_shape_env[Result](
    lifetime: CacheLifetime,
) -> Callable[[Callable[..., Result]], Callable[..., Result | None]]:
    """Returns a decorator that turns `f(adapter, *args)` into a cached `f(shape_env, *args)`.

    Entries expire according to `lifetime`. The new function returns None where the engine cannot
    handle the call, and its caller then falls back to torch.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result | None]:
        """Returns the cached form of `function`."""
        cache: Cache[tuple[Any, ...], Result | None] = Cache(function.__name__, lifetime)

        @wraps(function)
        def get_or_compute(env: Any, *args: Any) -> Any:
            """Returns the result for `args` in the ShapeEnv `env`, computing it on a miss."""
            adapter = get_adapter(env)
            if adapter is None:
                return None
            table = adapter.caches.get_table(cache)
            try:
                return table[args]
            except KeyError:
                pass
            except TypeError:  # a SymInt cannot be hashed
                return None
            try:
                table[args] = function(adapter, *args)
            except CrossCheckError:
                raise
            except DimwiseError as error:
                statistics.record_fallback(error)
                table[args] = None
            return table[args]

        return get_or_compute

    return decorate


def find_loop_extents(
    adapter: ShapeEnvAdapter, ranges: Mapping[Any, Any], *expressions: Expr
) -> dict[Expr, Expr]:
    """Returns the extent in `ranges` of each loop variable that occurs in `expressions`.

    The other loops are omitted because they may have no iterations.
    """
    reader = get_index_reader(adapter)
    used = {
        adapter.reader.symbols.get(symbol)
        for expression in expressions
        for symbol in symbols_of(expression)
    }
    return {
        reader.read_variable(read_variable): adapter.apply_replacements(reader.read_integer(extent))
        for read_variable, extent in ranges.items()
        if read_variable in used
    }


@contextmanager
def enter_loops(
    adapter: ShapeEnvAdapter, loops: dict[Expr, Expr], *expressions: Expr
) -> Iterator[Context]:
    """Yields the code context for `expressions`, with each of `loops` within its extent."""
    context = get_code_context(adapter, *expressions, *loops.values())
    with context.prover.scope(loops=loops) as is_live:
        if not is_live:
            raise ConversionError("a loop has no iterations")
        yield context
