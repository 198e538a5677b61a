"""Tells an eager error that the sizes cause from one that the values of the inputs may cause."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dimwise.torch.domain.shape_spec import Inputs

_VALUE_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _get_storages(tree: Any) -> set[torch.UntypedStorage]:
    """Returns the storage of each dense tensor in the pytree `tree`."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(tree))
    return {x.untyped_storage() for x in tensors if x.layout == torch.strided}


def _is_rejected_on_meta(operator: Any, args: Any, kwargs: Any) -> bool:
    """Returns whether `operator` raises for the shapes of `args` and `kwargs` alone."""
    try:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        operator(*args, **kwargs)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return False


class _TaintTracker(TorchDispatchMode):
    """Tracks the tensors that are computed from the values of the inputs."""

    def __init__(self, inputs: Inputs) -> None:
        """Marks the tensors in `inputs` as tainted."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._tainted = _get_storages(inputs)
        self.is_value_dependent = False
        """Whether the values of the inputs affect the control flow, or the operator that raised."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Returns `func(*args, **kwargs)`, and taints the result if an operand is tainted.

        It ignores `types`.
        """
        kwargs = kwargs or {}
        is_tainted = not self._tainted.isdisjoint(_get_storages((args, kwargs)))
        try:
            result = func(*args, **kwargs)
        except Exception:
            # Generated integers do not exceed the example's, so only a size overflows a table.
            if not is_tainted or func is torch.ops.aten.embedding.default:
                self.is_value_dependent = False
            elif not _is_rejected_on_meta(func, args, kwargs):
                self.is_value_dependent = True
            raise
        if is_tainted:
            self._tainted |= _get_storages(result)
            self.is_value_dependent |= not _VALUE_READING_TAGS.isdisjoint(func.tags)
        return result


def is_rejected_for_sizes(model: Callable[..., Any], inputs: Inputs) -> bool:
    """Returns whether `model`, which raises for `inputs`, would do so for any values in them.

    This holds for an empty input, for an operator such as `table[arange(n)]` that reads no input,
    and for one that fails on meta tensors too.
    """
    if any(torch.is_tensor(x) and x.numel() == 0 for x in pytree.tree_leaves(inputs)):
        return True
    with suppress(Exception), (tracker := _TaintTracker(inputs)):
        model(*inputs[0], **inputs[1])
        return False
    return not tracker.is_value_dependent
