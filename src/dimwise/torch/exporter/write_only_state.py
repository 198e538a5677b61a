"""Shows that Python state which keeps changing, such as a counter or a log, is never read.

No number of calls would show that `if self.step > 10_000` is harmless. So each such value is
replaced by one that can only be added to, and the model must then run as before.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise.torch.domain.model_state import StateSnapshot
from dimwise.torch.domain.state_cells import Variable
from dimwise.torch.source_locations import is_model_file

_READERS = """bool len iter next contains getitem call hash eq ne lt le gt ge int float index str
repr format neg abs mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow rsub and rand or
ror matmul rmatmul array""".split()


class WriteOnlyValue:
    """Stands for the value of the variable `name`, and records whether the model reads it."""

    def __init__(self, name: str) -> None:
        """Creates a value for the variable `name`, which is not read yet."""
        self._variable_name, self._is_read = name, False

    def _add_operand(self, operand: Any) -> WriteOnlyValue:
        """Returns this value, which stands for its sum with `operand`."""
        return self

    def _store_item(self, *item: Any) -> None:
        """Discards `item`."""

    def _record_read(self, *args: Any, **kwargs: Any) -> Any:
        """Raises for a read with any `args` and `kwargs`. The model may catch the error."""
        self._is_read = True
        raise TypeError(f"{self._variable_name} is read")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """This class. The model's own `isinstance` is a read."""
        self._is_read |= is_model_file(sys._getframe(1).f_code.co_filename)
        return type(self)

    __add__ = __radd__ = __sub__ = _add_operand
    __setitem__ = append = extend = add = _store_item

    def __getattr__(self, name: str) -> Any:
        """Records a read of the attribute `name`, unless a library only probes for a protocol."""
        if name.startswith("__"):
            raise AttributeError(name)
        return self._record_read()


for _name in _READERS:
    setattr(WriteOnlyValue, f"__{_name}__", WriteOnlyValue._record_read)


def _is_equal_state(left: Any, right: Any) -> bool:
    """Returns whether the pytrees `left` and `right` have equal tensors and constants."""
    (left_leaves, structure), (right_leaves, other) = map(pytree.tree_flatten, (left, right))

    def is_equal_leaf(a: Any, b: Any) -> bool:
        """Returns whether the leaves `a` and `b` are known to be equal."""
        if a is b or type(a) is not type(b):
            return a is b
        if isinstance(a, torch.Tensor):
            return a.layout == b.layout == torch.strided and a.dtype == b.dtype and a.equal(b)
        return isinstance(a, (int, float, str, set, torch.dtype, torch.device)) and a == b

    return structure == other and all(map(is_equal_leaf, left_leaves, right_leaves))


def _list_unsettled_variables(snapshot: StateSnapshot) -> list[Variable]:
    """Returns the variables whose values differ from those in `snapshot`.

    A changed container that no variable holds is listed with no `write`.
    """
    cells = snapshot.list_cells()
    variables = [variable for cell in cells for variable in cell.list_variables()]
    unsettled = [v for v in variables if not _is_equal_state(v.saved_value, v.value)]
    for cell in cells:
        if (pair := cell.find_changed_container()) and not _is_equal_state(*pair):
            holders = [variable for variable in variables if variable.value is pair[0]]
            unsettled += holders or [Variable(cell.name, pair[1], pair[0], None)]
    return unsettled


def find_read_state(
    model: torch.nn.Module, run_calls: Callable[[], object], *, can_reach_all: bool
) -> list[str]:
    """Returns the names of the state of `model` that keeps changing, and that a call may read.

    `run_calls` makes the same calls each time, which with `can_reach_all` take each branch. The
    caller restores the state.
    """
    run_calls()
    snapshot = StateSnapshot(model, values=False, attributes=True, shared=True)
    run_calls()
    carried_names = {f"self.{name}" for name in model._buffers}
    variables = [v for v in _list_unsettled_variables(snapshot) if v.name not in carried_names]
    names = [variable.name for variable in variables]
    if not (variables and can_reach_all and all(variable.write for variable in variables)):
        return names
    values = list(map(WriteOnlyValue, names))
    for variable, value in zip(variables, values):
        variable.write(value)
    try:
        run_calls()
    except Exception:  # an operator or a built-in function has rejected one of the values
        return [value._variable_name for value in values if value._is_read] or names
    return [value._variable_name for value in values if value._is_read]
