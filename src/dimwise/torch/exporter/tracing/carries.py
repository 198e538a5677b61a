"""Describes how one iteration of a loop changes the Python state, for any iteration.

The description is an induction hypothesis. From it the tracer builds the state before step `i`,
runs the body, and widens it until the state afterwards is the one that it gives for `i + 1`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dimwise import Expr
from dimwise.expr.node import INT
from dimwise.expr.operators import as_expr
from dimwise.torch.exporter.ir.nodes import Block, Loop, Shape, Value
from dimwise.torch.exporter.ir.rewriting import TensorType, create_filled
from dimwise.torch.exporter.tracing.conditionals import load_scalar, store_scalar
from dimwise.torch.exporter.tracing.heap import list_tensor_attributes
from dimwise.torch.exporter.tracing.merging import FILLER
from dimwise.torch.exporter.tracing.placeholders import create_number, create_tensor, find_dim_order
from dimwise.torch.exporter.tracing.sequences import is_symbolic_list
from dimwise.torch.exporter.tracing.state import LoopConflict, ShapeConflict, TraceState

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


@dataclass(eq=False)
class Carry:
    """A leaf of the state that each iteration replaces: a tensor, or a number of `sort`."""

    initial: Any
    """The leaf before the loop, or `FILLER` if the first iteration does not read it."""
    like: Value | None = None
    """For a tensor, a value of the same type, shape and layout."""
    requires_grad: bool = False
    sort: int = INT
    step: Expr | None = None
    """What each iteration adds to an integer that needs no carry."""
    current: Any = None
    """The traced object in the iteration that is being traced."""


@dataclass(eq=False)
class Tree:
    """A pytree whose leaves are carries, or objects that no iteration replaces."""

    structure: Any
    leaves: list[Any] = field(default_factory=list)

    def build_value(self, objects: dict[Carry, Any] | None = None) -> Any:
        """Returns the pytree with the `objects` of its carries, by default their current ones."""
        leaves = [
            (objects[x] if objects else x.current) if type(x) is Carry else x for x in self.leaves
        ]
        return pytree.tree_unflatten(leaves, self.structure)


def _is_same_leaf(left: Any, right: Any) -> bool:
    """Returns whether the leaves `left` and `right` are the same object or an equal constant."""
    is_constant = type(left) is type(right) and type(left) in (int, float, str, bool, torch.device)
    return left is right or (is_constant and repr(left) == repr(right))


class CarryAnalysis:
    """Creates and checks the carries of `loop` against the trace of its body."""

    def __init__(self, state: TraceState, loop: Loop) -> None:
        """Works on `loop` within `state`."""
        self._state, self._loop = state, loop
        self.outer_symbols = {*state.scope.ranges, *state.symbols.sizes}
        self.is_widened = False
        """Whether the description has changed since the body was traced."""
        self.next_values: dict[Carry, Any] = {}

    def find_invariant(self, size: Expr) -> Expr | None:
        """Returns `size` in terms that hold outside the loop, or None if it varies."""
        if self._loop.index in set(size.free_symbols):
            first = self._state.scope.simplify_expression(size.substitute({self._loop.index: 0}))
            size = first if self._state.scope.can_prove_equal(size, first) else size
        return size if self.outer_symbols.issuperset(size.free_symbols) else None

    def _read_tensor(self, tensor: torch.Tensor) -> tuple[Value, Shape]:
        """Returns the value of `tensor`, and its shape in every iteration."""
        is_plain = tensor.layout == torch.strided and not list_tensor_attributes(tensor)
        if not is_plain or (value := self._state.recorder.find_value(tensor)) is None:
            raise LoopConflict(
                "it passes on a tensor that is sparse, has attributes, or is not in the graph"
            )
        shape: Any = tuple(map(self.find_invariant, value.shape or ()))
        if any(size is None for size in shape):
            raise ShapeConflict(
                "the shape of a tensor that it passes on is not the same in each iteration"
            )
        return value, shape

    def create_carry(self, initial: Any, updated: Any) -> Carry:
        """Returns the carry for a leaf that an iteration changes from `initial` to `updated`."""
        self.is_widened, state = True, self._state
        tensors = [x for x in (initial, updated) if x is not FILLER]
        if all(isinstance(x, torch.Tensor) for x in tensors):
            value, shape = self._read_tensor(updated)
            order = find_dim_order(state, [(x, state.scope, None) for x in tensors])
            carry = Carry(
                initial, Value(value.example, shape, order), any(x.requires_grad for x in tensors)
            )
            if initial is not FILLER:
                self._check_tensor(carry, initial)
            return carry
        numbers: Any = [state.symbols.read(x) if type(x) in _NUMBERS else None for x in tensors]
        if any(number is None or number.sort != numbers[0].sort for number in numbers):
            raise LoopConflict(
                f"it replaces a {type(initial).__name__} by another {type(updated).__name__}"
            )
        is_counter = (
            len(numbers) == 2 and numbers[0].sort == INT and self._loop.trip_count is not None
        )
        step = self.find_invariant(numbers[1] - numbers[0]) if is_counter else None
        return Carry(initial, sort=numbers[0].sort, step=step)

    def _check_tensor(self, carry: Carry, tensor: Any) -> Value:
        """Returns the value of `tensor`, which must have the type and shape of `carry`."""
        if not isinstance(tensor, torch.Tensor):
            raise LoopConflict(f"it replaces a tensor by a {type(tensor).__name__}")
        (value, shape), like = self._read_tensor(tensor), carry.like
        assert like is not None and like.shape is not None
        if value.kind != like.kind or not all(
            map(self._state.scope.can_prove_equal, shape, like.shape)
        ):
            raise LoopConflict("it changes the shape or dtype of a tensor that it passes on")
        return value

    def _record_next(self, carry: Carry, updated: Any) -> None:
        """Records `updated` as the value of `carry` in the next iteration."""
        state = self._state
        if carry.like is not None:
            self.next_values[carry] = self._check_tensor(carry, updated)
            order = find_dim_order(
                state, [(x, state.scope, None) for x in (carry.current, updated) if x is not None]
            )
            carry.like.dim_order = carry.like.dim_order if order is not None else None
            self.is_widened |= updated.requires_grad and not carry.requires_grad
            carry.requires_grad |= updated.requires_grad
            return
        number = state.symbols.read(updated) if type(updated) in _NUMBERS else None
        if number is None or number.sort != carry.sort:
            raise LoopConflict(f"it replaces a number by a {type(updated).__name__}")
        self.next_values[carry] = number
        if carry.step is not None and carry.current is not None:
            if not state.scope.can_prove_equal(
                number, state.symbols.read(carry.current) + carry.step
            ):
                carry.step, self.is_widened = None, True

    def widen_tree(self, tree: Tree | None, initial: Any, updated: Any) -> Tree:
        """Returns `tree`, or one for `initial`, so that it covers the value `updated` as well."""
        leaves, structure = pytree.tree_flatten(updated, is_symbolic_list)
        if tree is None:
            tree = (
                Tree(structure, [FILLER] * len(leaves))
                if initial is FILLER
                else Tree(*pytree.tree_flatten(initial, is_symbolic_list)[::-1])
            )
            self.is_widened = True
        if structure != tree.structure:
            raise LoopConflict("it changes the structure of a value that it passes on")
        for index, (old, new) in enumerate(zip(tree.leaves, leaves)):
            if old is FILLER and not isinstance(new, (torch.Tensor, torch.SymInt, torch.SymFloat)):
                if type(new) not in (int, float, bool, str, type(None), torch.dtype, torch.device):
                    raise LoopConflict(f"it passes on a {type(new).__name__}")
                tree.leaves[index] = new
            elif type(old) is Carry or not _is_same_leaf(old, new):
                tree.leaves[index] = old if type(old) is Carry else self.create_carry(old, new)
                self._record_next(tree.leaves[index], new)
        return tree

    def begin_iteration(self, carries: list[Carry]) -> None:
        """Creates the traced object of each of `carries` at the start of the body."""
        state, loop = self._state, self._loop
        self.is_widened, self.next_values, loop.carries = False, {}, []
        for carry in carries:
            if carry.step is not None:
                carry.current = create_number(
                    state, state.symbols.read(carry.initial) + carry.step * loop.index
                )
                continue
            loop.carries.append(value := self._create_value(carry))
            carry.current = self._create_object(carry, value)

    def _create_value(self, carry: Carry) -> Value:
        """Returns a new value of the type of `carry`."""
        if carry.like is None:
            return Value(
                TensorType(
                    torch.int64 if carry.sort == INT else torch.float64, torch.device("cpu")
                ),
                (),
            )
        return Value(carry.like.example, carry.like.shape, carry.like.dim_order)

    def _create_object(self, carry: Carry, value: Value) -> Any:
        """Returns the traced tensor or number for `carry` that reads `value`."""
        state = self._state
        if carry.like is None:
            state.recorder.read_new_nodes()
            return create_number(state, load_scalar(state.recorder.nodes, value, carry.sort))
        tensor = create_tensor(state, value, requires_grad=carry.requires_grad)
        state.add_copy(
            tensor, carry.initial if torch.is_tensor(carry.initial) else tensor, self._loop.site
        )
        if value.dim_order is None:
            state.recorder.uncertain_layouts[value] = self._loop.site
        return tensor

    def finish_loop(
        self, carries: list[Carry], stacked: list[Carry]
    ) -> tuple[dict[Carry, Any], dict[Carry, Any]]:
        """Appends the loop to the trace. Returns the final `carries`, and the rows of `stacked`.

        Those of `carries` that the body did not read come last. The trace is as before the loop.
        """
        state, loop = self._state, self._loop
        outer, final = Block(state.recorder.nodes, [], state.scope), {}
        passed = [carry for carry in carries if carry.step is None]
        loop.carries += map(self._create_value, passed[len(loop.carries) :])
        for carry, parameter in zip(passed, loop.carries):
            if carry.initial is FILLER:
                outer.nodes.append(create_filled(parameter.shape or (), 0, parameter.example))
                initial: Any = outer.nodes[-1].results[0]
            elif carry.like is None:
                initial = store_scalar(outer, as_expr(state.symbols.read(carry.initial)))
            else:
                initial = state.recorder.find_value(carry.initial)
            loop.initial.append(initial)
            if carry.like is None and carry.sort == INT:
                loop.integer_carries.add(parameter)
            updated = self.next_values[carry]
            loop.body.results.append(
                store_scalar(loop.body, updated) if carry.like is None else updated
            )
        loop.results = list(map(self._create_value, passed))
        for carry in stacked:
            if carry.like is None or loop.trip_count is None:
                raise LoopConflict(
                    "it appends a number to a list, or appends for as long as data says"
                )
            loop.body.results.append(self.next_values[carry])
            loop.results.append(
                Value(carry.like.example, (loop.trip_count, *(carry.like.shape or ())))
            )
        outer.nodes.append(loop)
        for carry, result in zip(passed, loop.results):
            final[carry] = self._create_object(carry, result)
        for carry in carries:
            if carry.step is not None:
                final[carry] = create_number(
                    state, state.symbols.read(carry.initial) + carry.step * loop.trip_count
                )
        rows = zip(stacked, loop.results[len(passed) :])
        return final, {
            carry: create_tensor(state, value, requires_grad=carry.requires_grad)
            for carry, value in rows
        }
