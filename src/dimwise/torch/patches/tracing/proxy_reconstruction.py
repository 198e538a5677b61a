"""Lets the proxy tracer reconstruct a size whose computation it did not trace, as in DTensor.

The tracer uses the sympy form, and the engine writes forms for which the tracer has no operator.
Remove this patch when torch handles long products, integer powers and `PythonMod` there.
"""

import importlib
import operator
from typing import Any

import sympy
from torch.fx.experimental import proxy_tensor
from torch.utils._sympy.functions import PythonMod

from dimwise.torch.install.patch_set import PatchSet


def register_patches(patches: PatchSet) -> None:
    """Adds the replacement of torch's proxy reconstruction to `patches`."""
    # torch imports this inside the first traced operator. Under an import hook such as pytest's,
    # the result of a factory function then loses its proxy.
    importlib.import_module("torch._inductor.compiler_bisector")
    original = patches.original(proxy_tensor, "_build_proxy_for_sym_expr")
    register = patches.original(proxy_tensor, "_sym_register")

    @patches.replace(proxy_tensor)
    def _build_proxy_for_sym_expr(tracer: Any, expr: Any, out: Any = None) -> Any:
        """Returns the proxy of `expr` in `tracer`.

        A product, power or remainder is recorded as binary operations. `out` is as in torch's
        original.
        """
        if isinstance(expr, sympy.Mul) and len(expr.args) > 2:
            function, parts = operator.mul, expr.as_two_terms()
        elif isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 1:
            function, parts = operator.mul, (expr.base, expr.base ** (expr.exp - 1))
        elif isinstance(expr, PythonMod):
            function, parts = operator.mod, expr.args
        else:
            return original(tracer, expr, out)
        left, right = (_build_proxy_for_sym_expr(tracer, part) for part in parts)
        if left is None or right is None:
            return None
        if out is None:
            return function(left, right)
        register(tracer, function, (left, right), out)
        return out
