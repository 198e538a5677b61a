"""Dynamo caches bound methods on first use, which may precede `install()`."""

import torch
from torch._dynamo.variables import BuiltinVariable

import dimwise.torch


def test_an_identity_test_is_guarded_after_a_compile_without_the_plugin():
    def compare_identity(x):
        view = x[:, 2:]
        return view + (1 if view.contiguous() is view else 2)

    BuiltinVariable._binop_handlers.cache_clear()
    BuiltinVariable.call_function_handler_cache.clear()
    torch.compile(compare_identity, backend="eager")(torch.ones(3, 4))
    torch._dynamo.reset()
    with dimwise.torch.enabled():
        compiled = torch.compile(compare_identity, backend="eager", dynamic=True)
        for x in torch.ones(3, 4), torch.ones(1, 4):
            torch.testing.assert_close(compiled(x), compare_identity(x))
    torch._dynamo.reset()
