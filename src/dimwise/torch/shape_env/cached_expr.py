"""The expressions of one ShapeEnv, in the engine's form."""

from typing import Any

from torch.utils._sympy.functions import ModularIndexing
from torch.utils._sympy.singleton_int import SingletonInt

from dimwise.expr.node import CONST, INT, Expr
from dimwise.expr.traversal import symbols_of
from dimwise.sympy.reader import ConversionError, Reader
from dimwise.sympy.torch_writer import require_torch_form


class CachedExpr:
    """One expression of one ShapeEnv, with its cached query results.

    It hashes by identity, which is several times faster than hashing an `Expr`.
    """

    __slots__ = "adapter answer choice current decided_epoch hinted node sympy_form value".split()

    def __init__(self, adapter: Any, node: Expr) -> None:
        """Wraps the engine expression `node`, which belongs to `adapter`."""
        self.adapter = adapter
        self.node = node
        self.current = self
        """The expression after torch's replacements."""
        self.value: int | None = node.const if node.op == CONST and node.sort == INT else None
        self.answer: bool | None = None
        """The truth value of a predicate, once it has been proved."""
        self.choice: bool | None = None
        """The outcome of a branch on the predicate, where that is fixed but not proved."""
        self.decided_epoch = -1
        """The adapter's `epoch` at the last attempt to decide the predicate."""
        self.hinted: bool | None = None
        self.sympy_form: Any = None

    def to_sympy(self) -> Any:
        """Returns the sympy form, which is computed on first use."""
        if self.sympy_form is None:
            self.sympy_form = self.adapter.writer.write(self.node)
        return self.sympy_form

    def has_floats(self) -> bool:
        """Returns whether the expression contains a float symbol."""
        return any(symbol.sort != INT for symbol in symbols_of(self.node))

    def __reduce__(self) -> Any:
        """Returns the pickle recipe of None, so that a copied SymNode does not refer to dimwise."""
        return type(None), ()


class EnvReader(Reader):
    """Converts the sympy expressions of a ShapeEnv, and rejects those that torch must handle."""

    def __init__(self, env: Any) -> None:
        """Creates a reader for the ShapeEnv `env`."""
        super().__init__()
        self.env = env

    def read_symbol(self, original: Any) -> Expr:
        """Returns the engine symbol for the sympy symbol `original`, or raises ConversionError."""
        if isinstance(self.env.backed_var_to_val.get(original), SingletonInt):
            raise ConversionError("the size of a nested tensor")
        if not original.is_real:
            raise ConversionError("a symbol that is neither an integer nor a float")
        return super().read_symbol(original)

    def read(self, expression: Any) -> Expr:
        """Returns the engine form of the sympy `expression`, or raises ConversionError."""
        # Inductor's kernels use C's remainder here, and Inductor also queries the ShapeEnv itself.
        if type(expression) is ModularIndexing and expression not in self.nodes:
            if not all(arg.is_nonnegative for arg in expression.args):
                raise ConversionError("a ModularIndexing that may be negative")
        node = super().read(expression)
        require_torch_form(node)  # expressions built from it must convert back to sympy
        return node
