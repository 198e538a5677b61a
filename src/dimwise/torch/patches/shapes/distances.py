"""`cdist` and `pdist` take data-dependent sizes: ATen's kernels test for emptiness at run time."""

from typing import Any

import torch
from torch import _meta_registrations
from torch._decomp import decomposition_table
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dimwise.torch.install.operator_tables import (
    COMPOSITE,
    set_decomposition,
    set_entry,
    set_kernel,
)
from dimwise.torch.install.patch_set import PatchSet
from dimwise.torch.shape_env.tracing_mode import get_guard_elision_env, get_hint

aten: Any = torch.ops.aten
_broadcast_shapes: Any = torch.broadcast_shapes
_MAX_DIRECT_ROWS = 25
"""By default, ATen computes Euclidean distances of more rows with a matrix product."""
_ALWAYS_MATMUL = 1
"""A value of `compute_mode`."""


def _is_data_dependent(size: Any) -> bool:
    """Returns whether `size` is symbolic, has no hint, and is subject to the rules."""
    return get_hint(size) is None and get_guard_elision_env(size) is not None


def _uses_matmul(x1: Any, x2: Any, p: float, compute_mode: int | None) -> bool:
    """Returns whether ATen is known to use a matrix product for nonempty `x1` and `x2`.

    `p` and `compute_mode` are the arguments of `cdist`.
    """
    is_large = any(statically_known_true(x.shape[-2] > _MAX_DIRECT_ROWS) for x in (x1, x2))
    return p == 2 and (compute_mode == _ALWAYS_MATMUL or (not compute_mode and is_large))


def _has_data_dependent_branch(x1: Any, x2: Any, p: float, compute_mode: int | None) -> bool:
    """Returns whether the composite `cdist(x1, x2, p, compute_mode)` would branch on data."""
    if x1.ndim < 2 or x2.ndim < 2:
        return False
    is_matmul = _uses_matmul(x1, x2, p, compute_mode)
    for x in x1, x2:
        for dim, size in enumerate(x.shape, -x.ndim):
            if not _is_data_dependent(size):
                continue
            if not statically_known_true(size > (1 if dim < -2 else 0)):
                return True
            if dim == -2 and p == 2 and not compute_mode and not is_matmul:
                if not statically_known_true(size <= _MAX_DIRECT_ROWS):
                    return True
    return False


def _compute_pairwise_norms(x1: Any, x2: Any, p: float) -> Any:
    """Returns the `p`-norm of the difference of each row of `x1` and each row of `x2`."""
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _decompose_cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: int | None = None) -> Any:
    """Returns `cdist(x1, x2, p, compute_mode)`, with no branch on a data-dependent size."""
    if not _has_data_dependent_branch(x1, x2, p, compute_mode):
        return aten.cdist.default._op_dk(COMPOSITE, x1, x2, p, compute_mode)
    if not torch.onnx.is_in_onnx_export():
        # The backward kernel returns an operand's own shape and strides if an input is empty, and
        # otherwise the broadcast, contiguous ones. This makes them the same.
        batch = _broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        x1, x2 = (x.expand(*batch, -1, -1).contiguous() for x in (x1, x2))
        return aten._cdist_forward(x1, x2, p, compute_mode)
    # ONNX has no translation of `_cdist_forward`, whose meta function has the argument checks.
    _meta_registrations.meta_cdist_forward(x1, x2, p, compute_mode)
    if _uses_matmul(x1, x2, p, compute_mode):
        return aten._euclidean_dist(x1, x2)
    return _compute_pairwise_norms(x1, x2, p)


def _compute_fake_cdist_gradient(mode: Any, _: Any, grad: Any, x1: Any, x2: Any, *args: Any) -> Any:
    """Returns a fake gradient for `x1`, without the test for emptiness in the meta function.

    `mode` is the fake tensor mode; `grad`, `x2` and `args` are as in `_cdist_backward`.
    """
    if not any(map(_is_data_dependent, (*x1.shape, *x2.shape))):
        return NotImplemented
    with mode:
        return x1.new_empty((*grad.shape[:-2], *x1.shape[-2:]))


def _compute_pdist_elementwise(x: Any, p: float) -> Any:
    """Returns `pdist(x, p)` in operators that ONNX has, for any number of rows."""
    row_count = x.shape[0]
    pair_count = row_count * (row_count - 1) // 2
    columns = torch.arange(row_count, device=x.device)
    rows = columns.unsqueeze(1)
    # The pairs go to positions 1 and up. The other entries go to position 0, which is dropped.
    positions = rows * (2 * row_count - 1 - rows) // 2 + columns - rows
    positions = torch.where(columns > rows, positions, 0).flatten()
    distances = _compute_pairwise_norms(x, x, p).flatten()
    return distances.new_zeros(pair_count + 1).scatter(0, positions, distances)[1:].clone()


def _decompose_pdist(x: Any, p: float = 2) -> Any:
    """Returns `pdist(x, p)`: in ONNX export elementwise, and otherwise by ATen's kernel."""
    is_valid = x.ndim == 2 and x.is_floating_point() and p >= 0
    if is_valid and get_guard_elision_env(x.shape[0]) and torch.onnx.is_in_onnx_export():
        return _compute_pdist_elementwise(x, p)
    return aten.pdist.default._op_dk(COMPOSITE, x, p)


def register_patches(patches: PatchSet) -> None:
    """Adds the kernels of `cdist` and `pdist` to `patches`."""
    set_kernel(patches, aten.cdist.default, COMPOSITE, _decompose_cdist)
    set_entry(
        patches, op_implementations_dict, aten._cdist_backward.default, _compute_fake_cdist_gradient
    )
    original_pdist = decomposition_table[aten.pdist.default]

    def pdist(x: Any, p: float = 2) -> Any:
        """Returns `pdist(x, p)`. torch's decomposition would specialize the rows of `x`."""
        return (
            _decompose_pdist(x, p) if get_guard_elision_env(*x.shape[:1]) else original_pdist(x, p)
        )

    set_decomposition(patches, aten.pdist.default, original_pdist, pdist)
    set_kernel(patches, aten.pdist.default, COMPOSITE, _decompose_pdist)
