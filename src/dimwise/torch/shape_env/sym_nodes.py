"""SymNodes that hold a `CachedExpr`, and compute their sympy form only when it is read."""

from typing import Any

from torch.fx.experimental import sym_node

from dimwise.expr.node import BOOL, FLOAT, INT
from dimwise.torch.shape_env.adapter import get_adapter
from dimwise.torch.shape_env.cached_expr import CachedExpr
from dimwise.torch.shape_env.caches import Cache, CacheLifetime

SymNode: Any = sym_node.SymNode
_TEXTS: Cache[CachedExpr, str] = Cache("printed sizes", CacheLifetime.REPLACEMENT)


class Node(SymNode):  # type: ignore[misc]
    """A SymNode that is created without `__init__`. It keeps working after `uninstall()`."""

    term: CachedExpr
    constant: Any = None
    fx_node: Any = False

    @property
    def _expr(self) -> Any:
        """Returns the sympy form before replacements."""
        return self.term.to_sympy()

    @property
    def expr(self) -> Any:
        """Returns the sympy form after replacements."""
        return self.term.current.to_sympy()

    def _graph_repr(self) -> str:
        """Returns the text of the expression in a printed graph."""
        cached = self.term.current
        texts: dict[CachedExpr, str] = cached.adapter.caches.get_table(_TEXTS)
        if cached not in texts:  # each printing of a graph formats every size again
            texts[cached] = str(cached.to_sympy())
        return texts[cached]

    def is_nested_int(self) -> bool:
        """Returns False, as the sizes of nested tensors use torch's own SymNode."""
        return False

    def maybe_as_int(self) -> int | None:
        """Returns the value if the expression is an integer constant, and None otherwise."""
        return self.term.current.value

    def __reduce_ex__(self, protocol: object) -> Any:
        """Returns the pickle recipe of torch's own SymNode, for any `protocol`."""
        plain = SymNode(self._expr, self.shape_env, self.pytype, sym_node._NO_HINT, self.constant)
        plain._hint = self._hint
        return object.__new__, (SymNode,), vars(plain)


class IntNode(Node):
    """The node of a `SymInt`."""

    pytype = int


class BoolNode(Node):
    """The node of a `SymBool`."""

    pytype = bool


class FloatNode(Node):
    """The node of a `SymFloat`."""

    pytype = float

    def maybe_as_int(self) -> int | None:
        """Returns the result of torch's original `maybe_as_int`."""
        return SymNode.maybe_as_int(self)  # type: ignore[no-any-return]


NODE_CLASSES: dict[int, Any] = {INT: IntNode, BOOL: BoolNode, FLOAT: FloatNode}


def make_node(cached: CachedExpr, hint: Any) -> Any:
    """Returns a new SymNode for `cached`, with `hint` as its value in the traced call."""
    node = object.__new__(NODE_CLASSES[cached.node.sort])
    node.term = cached
    node.shape_env = cached.adapter.env
    node._hint = hint if hint is None else node.pytype(hint)
    return node


def get_cached_expr(node: Any) -> CachedExpr | None:
    """Returns the `CachedExpr` of any SymNode `node`, or None if torch must handle it.

    The result is stored in `node.term`.
    """
    if not isinstance(node, SymNode):
        return None
    cached: CachedExpr | None = node.term
    if cached is None:
        adapter = get_adapter(node.shape_env)
        cached = None if adapter is None else adapter.read_sympy(node._expr)
        if cached is None or NODE_CLASSES[cached.node.sort].pytype is not node.pytype:
            return None
        node.term = cached
    return cached
