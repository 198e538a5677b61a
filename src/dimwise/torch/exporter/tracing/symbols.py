"""Relates the symbols of one ShapeEnv to the symbols of the IR."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges

from dimwise import DimwiseError, Expr, Range
from dimwise.expr.node import SYMBOL
from dimwise.expr.operators import as_expr
from dimwise.torch.domain.shape_spec import DynamicShapeSpec
from dimwise.torch.domain.size_set import Point, evaluate_at_point
from dimwise.torch.exporter.ir.arithmetic import compute_expression
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.install.scopes import patch_in_scope
from dimwise.torch.shape_env import tables
from dimwise.torch.shape_env.adapter import read_expression
from dimwise.torch.shape_env.checkpoints import set_hints
from dimwise.torch.shape_env.sym_nodes import SymNode, get_cached_expr
from dimwise.torch.shape_env.tracing_mode import use_declared_minimums

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def create_value_range(lower: int | None, upper: int | None) -> Any:
    """Returns torch's range from `lower` to `upper`, where None is no bound."""
    return ValueRanges(-int_oo if lower is None else lower, int_oo if upper is None else upper)


def apply_function(function: Any, *args: Any) -> Any:
    """Returns `function(*args)`."""
    return function(*args)


class Symbols:
    """The meaning of the symbols of a ShapeEnv, and the point that gives their hints."""

    def __init__(self, env: Any, leaves: list[Any], spec: DynamicShapeSpec, point: Point) -> None:
        """Reads the fake inputs `leaves`, which `env` created for `spec` at `point`."""
        self.env, self.point, self._spec, self._leaves = env, point, spec, leaves
        self._meanings: dict[Expr, Expr] = {}
        self._backed: dict[Any, Expr] = {}
        self._expressions: dict[Any, Expr] = {}
        self._hints: dict[Expr, Any] = {}
        self._hint_patch: PatchSet | None = None
        self.exit_stack = ExitStack()
        """Undoes the changes to torch that `move_hints` makes."""
        self.sizes: dict[Expr, Any] = {}
        """The SymInt or int for each symbol of the IR that the trace can compute with."""
        self.assumptions: list[Expr] = []
        """What torch assumed when it created the inputs."""
        for axis, expression in spec.axes.items():
            size = axis.get_size(leaves)
            if expression.op == SYMBOL:
                self.sizes.setdefault(expression, size)
            if not isinstance(size, torch.SymInt):
                self.assumptions.append(expression == size)
            elif (known := self.read(size)) is not None:
                self.assumptions.append(expression == known)
            else:
                self.define_symbol(size.node._expr, expression)
                if (lower := tables.get_ranges(env)[size.node._expr].lower).is_Integer:
                    self.assumptions.append(expression >= int(lower))

    def define_symbol(self, original: Any, meaning: Expr) -> None:
        """Records that the sympy symbol `original` stands for `meaning`."""
        cached = self._intern_sympy(original)
        assert cached is not None
        self._meanings[cached.node] = meaning
        if tables.has_hint(self.env, original):
            self._backed[original] = meaning

    def create_backed_size(self, symbol: Expr, bounds: Range) -> Any:
        """Returns a new SymInt that stands for `symbol`, which is in `bounds` and in the point."""
        hint = self.point[symbol.name]
        original = self.env.create_symbol(
            hint,
            torch._dynamo.source.ConstantSource(symbol.name),
            DimDynamic.DYNAMIC,
            positive=True if bounds.lower and hint else None,
            do_not_specialize_zero_one=True,
        )
        self.env._update_var_to_range(original, create_value_range(bounds.lower or 0, bounds.upper))
        self.define_symbol(original, symbol)
        self.sizes[symbol] = self.env.create_symintnode(original, hint=hint)
        return self.sizes[symbol]

    def tie_sizes(self) -> None:
        """Replaces each input size that is declared in terms of others by that expression."""
        for axis, expression in self._spec.axes.items():
            size = axis.get_size(self._leaves)
            if isinstance(size, torch.SymInt) and set(expression.free_symbols) <= self.sizes.keys():
                value = self.compute_size(expression)
                if value is not size and size.node.expr.is_Symbol:
                    target = value.node.expr if isinstance(value, torch.SymInt) else value
                    if target != size.node.expr:
                        self.env._set_replacement(size.node.expr, sympy.sympify(target), "declared")

    def compute_size(self, expression: Expr) -> Any:
        """Returns `expression` as a SymInt or a number."""
        return compute_expression(expression, dict(self.sizes), apply_function)

    def read(self, value: Any) -> Expr | None:
        """Returns a number, symbolic value or sympy expression as IR; None for unknown symbols."""
        if isinstance(value, SYMBOLIC_TYPES):
            return self.read_cached(
                get_cached_expr(value.node) or self._intern_sympy(value.node._expr)
            )
        if isinstance(value, sympy.Basic):
            return self.read_cached(self._intern_sympy(value))
        return as_expr(value)

    def _intern_sympy(self, original: Any) -> Any:
        """Returns the adapter's form of the sympy `original`, with unbacked floats as reals."""
        floats = [s for s in original.free_symbols if symbol_is_type(s, SymT.UNBACKED_FLOAT)]
        reals = {s: sympy.Symbol(f"{s.name}_real", real=True) for s in floats}
        return read_expression(self.env, original.xreplace(reals) if reals else original)

    def read_cached(self, cached: Any) -> Expr | None:
        """Returns the adapter's expression `cached` as IR, if possible before replacements."""
        for form in (cached, cached.current) if cached is not None else ():
            if form in self._expressions:
                return self._expressions[form]
            if all(symbol in self._meanings for symbol in form.node.free_symbols):
                try:
                    return self._expressions.setdefault(form, form.node.substitute(self._meanings))
                except DimwiseError:
                    break
        return None

    def evaluate_hint(self, expression: Expr) -> Any:
        """Returns the value of `expression` at the current point; None if it has none."""
        if expression not in self._hints:
            has_values = all(symbol.name in self.point for symbol in expression.free_symbols)
            self._hints[expression] = (
                evaluate_at_point(expression, self.point) if has_values else None
            )
        return self._hints[expression]

    def move_hints(self, point: Point) -> None:
        """Makes `point` the sizes at which each SymNode of this ShapeEnv is evaluated."""
        previous, self.point = self.point, point
        if previous == point:
            return
        self._hints = {}
        hints = {
            original: self.evaluate_hint(meaning) for original, meaning in self._backed.items()
        }
        set_hints(
            self.env, {original: hint for original, hint in hints.items() if hint is not None}
        )
        if self._hint_patch is None:
            self._hint_patch = PatchSet()
            self._hint_patch.set(SymNode, "_hint", property(self._get_hint, self._set_hint))
            self.exit_stack.callback(self._hint_patch.revert)
            self._hint_patch.apply()

    def _get_hint(self, node: Any) -> Any:
        """Returns the value of the SymNode `node` at the current point, and not at its creation."""
        stored = vars(node)["_hint"]
        if stored is None or node.shape_env is not self.env or node.constant is not None:
            return stored
        expression = self.read_cached(node.term or get_cached_expr(node))
        hint = None if expression is None else self.evaluate_hint(expression)
        return stored if hint is None else node.pytype(hint)

    @staticmethod
    def _set_hint(node: Any, hint: Any) -> None:
        """Stores `hint` in the SymNode `node`."""
        vars(node)["_hint"] = hint


@contextmanager
def use_declared_ranges() -> Iterator[None]:
    """Starts the symbol of each `Dim` at its declared minimum, 0 and 1 included, in the block."""

    def wrap_create_symbol(original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `original` without its assumption that a size is positive."""
        signature = inspect.signature(original)

        def create_symbol(*args: Any, **kwargs: Any) -> Any:
            """Returns the symbol for `args` and `kwargs`."""
            call = signature.bind(*args, **kwargs)
            declared = getattr(call.arguments.get("constraint_dim"), "vr", None)
            if declared is not None and declared.lower == 0 and call.arguments["val"] > 0:
                call.arguments.update(positive=None, do_not_specialize_zero_one=True)
            return original(*call.args, **call.kwargs)

        return create_symbol

    with use_declared_minimums(), patch_in_scope(ShapeEnv, "create_symbol", wrap_create_symbol):
        yield
