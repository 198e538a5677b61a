"""The patch's entries in ExecuTorch's table of scalar operators last until uninstall."""

import sys
from types import SimpleNamespace

import pytest
import torch

import dimwise.torch
from dimwise.torch.patches.tracing import edge_verifier
from support.torch_models import export

EXTREMA = {torch.sym_min, torch.sym_max}


@pytest.mark.parametrize("is_permanent", [False, True])
@pytest.mark.parametrize("initial", [set(), {torch.sym_min}], ids=["empty", "has_sym_min"])
def test_uninstall_removes_only_the_operators_that_the_patch_added(
    monkeypatch, initial, is_permanent
):
    operators = set(initial)
    registry = SimpleNamespace(_EXECUTORCH_SYM_OPS=operators)
    monkeypatch.setitem(sys.modules, edge_verifier._REGISTRY, registry)
    with dimwise.torch.enabled():
        export(torch.neg, torch.ones(3))
        assert operators == EXTREMA
        if is_permanent:
            edge_verifier.register_extrema_operators()
    assert operators == (EXTREMA if is_permanent else initial)
