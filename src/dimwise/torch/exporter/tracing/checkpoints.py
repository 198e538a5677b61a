"""Returns a trace to the start of a region, so that the region can run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, SymNumberMemoDescriptor

from dimwise.torch.exporter.tracing.state import TraceState
from dimwise.torch.install.scopes import patch_in_scope
from dimwise.torch.patches.shapes.aliasing import save_conditional_copies
from dimwise.torch.shape_env.checkpoints import ShapeEnvCheckpoint


class Checkpoint:
    """All that torch and the tracer know at one time, without the model's Python objects."""

    def __init__(self, state: TraceState) -> None:
        """Saves `state`."""
        state.recorder.read_new_nodes()
        self._state, self._env = state, ShapeEnvCheckpoint(state.symbols.env)
        self.scope, self.point = state.scope, state.symbols.point
        self._tracker = state.recorder.tracer.tensor_tracker
        self.proxies = self._tracker.data.copy()
        """torch's record of each tensor that existed."""
        self._sizes, self._copies = dict(state.symbols.sizes), list(state.copies)
        self._undo_count, self._reshaped_count = len(state.undo_log), len(state.reshaped_tensors)
        self._write_count = state.write_count
        self._restore_copies = save_conditional_copies(state.symbols.env)
        self._is_grad_enabled = torch.is_grad_enabled()
        self._default_dtype = torch.get_default_dtype()
        self._call_counts = dict(state.recorder.tracer.num_calls)

    def has_tensor(self, tensor: torch.Tensor) -> bool:
        """Returns whether `tensor` existed at the checkpoint, or is a constant."""
        return self._tracker.ref_type(tensor) in self.proxies or not isinstance(tensor, FakeTensor)

    def has_global_effects(self) -> bool:
        """Returns whether the grad mode, default dtype or shape of an earlier tensor changed."""
        reshaped = self._state.reshaped_tensors[self._reshaped_count :]
        return (
            torch.is_grad_enabled() != self._is_grad_enabled
            or torch.get_default_dtype() != self._default_dtype
            or any(map(self.has_tensor, reshaped))
        )

    def restore_trace(self) -> None:
        """Forgets what was traced since the checkpoint."""
        state = self._state
        with state.recorder.discard_nodes():
            if torch.is_grad_enabled() != self._is_grad_enabled:
                torch.set_grad_enabled(self._is_grad_enabled)
        if torch.get_default_dtype() != self._default_dtype:
            torch.set_default_dtype(self._default_dtype)
        while len(state.undo_log) > self._undo_count:
            state.undo_log.pop()()
        del state.reshaped_tensors[self._reshaped_count :]
        for reference, slot in self.proxies.items():
            if (tensor := reference()) is not None:
                self._tracker.data[reference] = slot
                if slot.constant is not None and state.write_count > self._write_count:
                    slot.constant = tensor.constant = None  # torch has run the write on it
        self._env.restore_facts(state.count_valid_results(self.scope))
        self._restore_copies()
        state.recorder.tracer.num_calls = dict(self._call_counts)
        state.scope, state.copies = self.scope, list(self._copies)
        state.symbols.sizes = dict(self._sizes)
        state.symbols.move_hints(self.point)


@contextmanager
def log_memos(state: TraceState) -> Iterator[None]:
    """Lets a checkpoint of `state` forget the symbol that a fake tensor stores for its `item()`."""

    def wrap_set(original: Any) -> Any:
        """Returns the descriptor's `original` method, with an entry in the undo log."""

        def set_memo(descriptor: Any, tensor: Any, value: Any) -> None:
            """Stores `value` in `tensor`."""
            original(descriptor, tensor, value)
            if value is not None:
                state.undo_log.append(lambda: original(descriptor, tensor, None))

        return set_memo

    with patch_in_scope(SymNumberMemoDescriptor, "__set__", wrap_set):
        yield
